"""This machine's gateway, which is found through its control socket and entered with a ticket.

The gateway's port changes at each start, and a ticket is valid once and for one profile. So each
connection begins with `identify` and `session-ticket` on the control socket.
"""

import asyncio
import socket
from pathlib import Path
from typing import Any

import msgspec

from conduit.bridges.hermes.http_endpoint import get_websocket_url, is_loopback, parse_origin
from conduit.bridges.hermes.rpc import RpcConnection
from conduit.errors import ConduitError, ErrorCode
from conduit.platform.local_socket import connect_socket

DEFAULT_PROFILE = "default"

_TIMEOUT_SECONDS = 5.0
_MAX_RESPONSE_BYTES = 1024 * 1024
_RUNTIME_PROTOCOL = 1
_SESSION_AUTHORITY = "session-authority-v1"
_OLDER_HERMES_HINT = (
    "For a Hermes older than 0.23, run `hermes serve`, then: conduit connect --hermes URL"
)


class _ServedProfile(msgspec.Struct):
    """A Hermes profile that the local gateway serves."""

    profile_id: str
    home: str


class _GatewayIdentity(msgspec.Struct):
    """The result of `identify`. A gateway without session authority has none of these fields."""

    state: str = ""
    api_origin: str | None = None
    instance_id: str = ""
    runtime_protocol: int = 0
    capabilities: list[str] = []
    code_version: str | None = None
    served_profiles: list[_ServedProfile | str] = []


class _ControlResponse(msgspec.Struct):
    """A response line from the gateway's control socket."""

    ok: bool
    result: dict[str, Any] = {}
    error: str = ""


def get_root_home(home: Path) -> Path:
    """Return the home of the default profile, given the home of any profile."""
    return home.parent.parent if home.parent.name == "profiles" else home


class LocalEndpoint:
    """Opens one connection per profile to the gateway that serves the Hermes home `home`."""

    def __init__(self, home: Path) -> None:
        self.label = str(home)
        self.version = ""
        self._home = home
        self._instance_id = ""
        self._origin = ""
        self._profile_ids: dict[str, str] = {}

    async def list_served_profiles(self) -> list[str]:
        """Identify the running gateway, and return the names of the profiles that it serves."""
        try:
            identity = msgspec.convert(await self._call("identify"), _GatewayIdentity)
        except msgspec.ValidationError as error:
            raise self._create_protocol_error(str(error)) from None
        if identity.state not in ("", "ready"):
            raise ConduitError(
                ErrorCode.GATEWAY_UNREACHABLE,
                f"The Hermes gateway for {self.label} is in state {identity.state!r}.",
                hint="Retry when it is ready.",
            )
        if identity.runtime_protocol > _RUNTIME_PROTOCOL:
            raise self._create_protocol_error(f"runtime_protocol={identity.runtime_protocol}")
        if _SESSION_AUTHORITY not in identity.capabilities:
            raise ConduitError(
                ErrorCode.GATEWAY_UNSUPPORTED,
                f"The Hermes gateway for {self.label} issues no session tickets.",
                hint=_OLDER_HERMES_HINT,
            )
        origin = parse_origin(identity.api_origin or "")
        if not is_loopback(origin):
            raise self._create_protocol_error(f"api_origin={origin} is not on loopback")
        self._origin, self._instance_id = origin, identity.instance_id
        self.version = identity.code_version or ""
        self._profile_ids = {
            _get_profile_name(Path(profile.home)): profile.profile_id
            for profile in identity.served_profiles
            if isinstance(profile, _ServedProfile)
        }
        return list(self._profile_ids)

    async def connect(self, profile: str) -> RpcConnection:
        """Connect as `profile`, which the last `list_served_profiles` call must have returned."""
        params = {
            "profile_id": self._profile_ids[profile],
            "instance_id": self._instance_id,
            "purpose": "interactive",
        }
        ticket = (await self._call("session-ticket", params)).get("ticket")
        # A restart invalidates tickets, so this is not a wrong credential, which is retried slowly.
        auth_error = ConduitError(
            ErrorCode.GATEWAY_UNREACHABLE,
            f"The Hermes gateway for {self.label} refused the ticket for profile {profile!r}.",
        )
        subprotocols = ("hermes-gateway-v1", f"hermes-gateway-ticket.{ticket}")
        url = get_websocket_url(self._origin)
        return await RpcConnection.open(url, self.label, auth_error, subprotocols)

    async def _call(self, verb: str, params: dict[str, str] | None = None) -> dict[str, Any]:
        request = {"protocol": 1, "id": 1, "verb": verb} | ({"params": params} if params else {})
        try:
            line = await asyncio.to_thread(self._send_blocking_request, request)
        except (OSError, UnicodeError) as error:
            raise ConduitError(
                ErrorCode.GATEWAY_UNREACHABLE,
                f"No Hermes gateway responds on {self._home / 'gateway.sock'} "
                f"({getattr(error, 'strerror', None) or error}).",
                hint="Start it with `hermes gateway ensure`, or set HERMES_HOME. "
                + _OLDER_HERMES_HINT,
            ) from None
        try:
            response = msgspec.json.decode(line, type=_ControlResponse)
        except msgspec.DecodeError as error:
            raise self._create_protocol_error(str(error)) from None
        if not response.ok:
            raise ConduitError(
                ErrorCode.GATEWAY_ERROR,
                f"The Hermes gateway for {self.label} refused {verb}: {response.error}.",
                hint="The node must run as the gateway's user.",
            )
        return response.result

    def _send_blocking_request(self, request: dict[str, Any]) -> bytes:
        with socket.socket(fileno=connect_socket(str(self._find_socket())).detach()) as connection:
            connection.settimeout(_TIMEOUT_SECONDS)
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as stream:
                if line := stream.readline(_MAX_RESPONSE_BYTES):
                    return line
        raise ConnectionError("it closed the connection")

    def _find_socket(self) -> Path:
        """Hermes moves a socket whose path is too long to /tmp, and writes a pointer file."""
        path, pointer = self._home / "gateway.sock", self._home / "gateway.sock.path"
        if path.exists() or not pointer.exists():
            return path
        path = Path(pointer.read_text(encoding="utf-8").strip())
        # Another user can create the path that a stale pointer names.
        if path.stat().st_uid != pointer.stat().st_uid:
            raise PermissionError(f"{path} belongs to another user")
        return path

    def _create_protocol_error(self, detail: str) -> ConduitError:
        return ConduitError(
            ErrorCode.GATEWAY_UNSUPPORTED,
            f"The control socket in {self.label} uses an unknown protocol ({detail}).",
            hint="Upgrade conduit.",
        )


def _get_profile_name(home: Path) -> str:
    return DEFAULT_PROFILE if get_root_home(home) == home else home.name
