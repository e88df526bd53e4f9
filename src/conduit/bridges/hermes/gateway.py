"""The open connections to one gateway, its dialect and its profiles."""

import asyncio
import enum
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from conduit.bridges.hermes.http_endpoint import HttpEndpoint
from conduit.bridges.hermes.local_endpoint import DEFAULT_PROFILE, LocalEndpoint
from conduit.bridges.hermes.rpc import METHOD_NOT_FOUND, CallRejectedError, RpcConnection
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.names import sanitize_name

DEFAULT_HANDLE = "hermes"

_BOT_MODE_KEY = "hermes-bots"
_MISSING_PARAMS = 4090
_UNKNOWN_PROFILE = 4092

type GatewayEndpoint = HttpEndpoint | LocalEndpoint


class Dialect(enum.StrEnum):
    """The protocol in which a gateway runs a turn."""

    CHAT = "chat"
    BLOCKING = "blocking"
    RECEIPTS = "receipts"


class HermesProfile(msgspec.Struct):
    """One row of `profiles.list`. Each profile is one bot."""

    name: str
    path: str | None = None
    description: str | None = None
    display_name: str | None = None
    ui_meta: dict[str, Any] | None = None

    @property
    def has_bot_mode(self) -> bool:
        return _BOT_MODE_KEY in (self.ui_meta or {})

    @property
    def title(self) -> str:
        metadata = (self.ui_meta or {}).get(_BOT_MODE_KEY)
        title = metadata.get("title") if isinstance(metadata, dict) else None
        return str(title or self.display_name or "")


def get_handle(profile: str, all_profiles: Collection[str]) -> str:
    """The default profile is `hermes`, unless another profile has that name. Hermes agrees."""
    if profile == DEFAULT_PROFILE and DEFAULT_HANDLE not in all_profiles:
        return DEFAULT_HANDLE
    return sanitize_name(profile)


class Gateway:
    """Owns the connections to a gateway: one per profile if it is local, and otherwise one.

    Attributes:
        connections: By profile name. A single shared connection is under `default`.
        connection_errors: Why a profile that the gateway serves has no connection.
        disconnected: Set when any connection closes.
    """

    def __init__(self, endpoint: GatewayEndpoint) -> None:
        self.endpoint = endpoint
        self.dialect = Dialect.CHAT
        self.connections: dict[str, RpcConnection] = {}
        self.connection_errors: dict[str, ConduitError] = {}
        self.disconnected = asyncio.Event()
        self._profile_names: set[str] = set()

    @property
    def has_relay(self) -> bool:
        return self.dialect is not Dialect.CHAT

    @property
    def is_local(self) -> bool:
        return isinstance(self.endpoint, LocalEndpoint)

    def get_handle(self, profile: str) -> str:
        return get_handle(profile, self._profile_names)

    def get_connection_key(self, profile: str) -> str:
        """Return the key in `connections` of the connection that carries `profile`'s calls."""
        return profile if self.is_local else DEFAULT_PROFILE

    def get_connection(self, profile: str) -> RpcConnection | None:
        return self.connections.get(self.get_connection_key(profile))

    async def open(self) -> None:
        if isinstance(self.endpoint, HttpEndpoint):
            self._add_connection(DEFAULT_PROFILE, await self.endpoint.connect())
        else:
            await self.connect_new_profiles()
        if not self.connections:
            cause = f"The Hermes gateway for {self.endpoint.label} serves no profile."
            no_profile_error = ConduitError(ErrorCode.GATEWAY_UNREACHABLE, cause)
            raise next(iter(self.connection_errors.values()), no_profile_error)
        self.dialect = await _detect_dialect(self._get_any_connection(), self.endpoint.label)

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self.connections.values()))

    async def connect_new_profiles(self) -> None:
        """Connect to each served profile that has no connection. One failure stops no other."""
        if isinstance(self.endpoint, LocalEndpoint):
            errors = {}
            for profile in await self.endpoint.list_served_profiles():
                if profile not in self.connections:
                    try:
                        self._add_connection(profile, await self.endpoint.connect(profile))
                    except ConduitError as error:
                        errors[profile] = error
            self.connection_errors = errors

    async def list_profiles(self) -> list[HermesProfile]:
        """Return every profile on disk, whether or not the gateway serves it."""
        try:
            params = {"include_sessions": False}
            listing = await self._get_any_connection().call("profiles.list", params)
        except CallRejectedError as error:
            if error.rpc_code != METHOD_NOT_FOUND or isinstance(self.endpoint, LocalEndpoint):
                raise
            listing = await self.endpoint.fetch_json("/api/profiles")
        try:
            profiles = msgspec.convert(listing.get("profiles"), list[HermesProfile])
        except msgspec.ValidationError as error:
            raise _create_unsupported_error("profiles.list", str(error)) from None
        self._profile_names = {profile.name for profile in profiles}
        return profiles

    async def enable_bot_mode(self) -> None:
        """Marking one profile enables all. Marking a marked profile would erase its title."""
        profiles = await self.list_profiles()
        if not any(profile.has_bot_mode for profile in profiles):
            for profile in profiles:
                if connection := self.get_connection(profile.name):
                    params = {"name": profile.name, "ui_meta": {_BOT_MODE_KEY: {}}}
                    await connection.call("profiles.configure", params)
                    return

    def _get_any_connection(self) -> RpcConnection:
        return self.connections.get(DEFAULT_PROFILE) or next(iter(self.connections.values()))

    def _add_connection(self, profile: str, connection: RpcConnection) -> None:
        self.connections[profile] = connection
        connection.add_close_callback(self.disconnected.set)


@asynccontextmanager
async def open_gateway(endpoint: GatewayEndpoint) -> AsyncIterator[Gateway]:
    gateway = Gateway(endpoint)
    try:
        await gateway.open()
        yield gateway
    finally:
        await gateway.close()


async def _detect_dialect(connection: RpcConnection, label: str) -> Dialect:
    """Use the `session_authority` flag if it is set, and otherwise probe with invalid calls."""
    if connection.has_feature("session_authority"):
        return Dialect.RECEIPTS
    rejection = await _probe_deliver(connection, {})
    if rejection.rpc_code == METHOD_NOT_FOUND:
        return Dialect.CHAT
    if rejection.rpc_code == _MISSING_PARAMS and not rejection.reason:
        return Dialect.BLOCKING
    # No profile can have this name. A server that looks it up takes calls that have no `id`.
    params = {"profile": "conduit probe", "message": "probe"}
    if (await _probe_deliver(connection, params)).rpc_code == _UNKNOWN_PROFILE:
        return Dialect.BLOCKING
    if rejection.rpc_code != _MISSING_PARAMS:
        raise _create_unsupported_error("bot_relay.deliver", rejection.message)
    raise ConduitError(
        ErrorCode.GATEWAY_UNSUPPORTED,
        f"{label} is a `hermes serve` that cannot deliver messages: its bots run in a separate "
        "gateway process.",
        hint="Connect to that gateway from a node on its machine, with no URL. To join that node "
        "from another machine, use `conduit connect ssh://HOST`.",
        example=Example("connect", hermes=True),
    )


async def _probe_deliver(connection: RpcConnection, params: dict[str, str]) -> CallRejectedError:
    try:
        await connection.call("bot_relay.deliver", params)
    except CallRejectedError as rejection:
        return rejection
    raise _create_unsupported_error("bot_relay.deliver", "it accepted an invalid call")


def _create_unsupported_error(method: str, detail: str) -> ConduitError:
    return ConduitError(
        ErrorCode.GATEWAY_UNSUPPORTED,
        f"The gateway's {method} uses an unknown protocol ({detail}).",
        hint="Upgrade conduit.",
    )
