"""The sockets of automatic direct paths: one listener, and one dialer for each member.

A connection passes two checks. Its HTTP request must carry a MAC under the token in the
listener's offer, or it is closed with no response. Then the protocol must identify a member on it
within `HANDSHAKE_TIMEOUT_SECONDS`, and the link's owner must call `mark_authenticated`.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
lazy from websockets.http11 import Request

from conduit.errors import ConduitError, ErrorCode
from conduit.links.base import Link, LinkEvents
from conduit.links.broker_url import format_host_port
from conduit.links.retry import STABLE_CONNECTION_SECONDS, iter_backoff_delays
from conduit.links.websocket import (
    HANDSHAKE_TIMEOUT_SECONDS,
    WebSocketListener,
    WebSocketTransport,
    connect_websocket,
)
from conduit.platform.interfaces import listen_on_all_interfaces

MAX_OFFERED_ADDRESSES = 16
RESPONSE_TIMEOUT_SECONDS = 2.4
"""A path that is silent this long after a send is closed, so that messages use the broker."""

_ATTEMPT_INTERVAL_SECONDS = 0.1
_CHALLENGE_INTERVAL_SECONDS = 0.5
_BACKOFF_SECONDS = (0.25, 60.0)


class DirectOffer(Struct, frozen=True):
    """Where a member listens. This is a profile entry, so the field names are in the protocol."""

    addresses: Annotated[list[str], Meta(max_length=MAX_OFFERED_ADDRESSES)]
    port: Annotated[int, Meta(ge=1, le=65535)]
    token: Annotated[bytes, Meta(max_length=64)]

    def list_dialable_addresses(self, *, is_loopback_only: bool) -> list[str]:
        """Return the loopback addresses if `is_loopback_only`, and otherwise the routable ones."""
        addresses = []
        for text in self.addresses:
            with contextlib.suppress(ValueError):
                ip = ipaddress.ip_address(text.partition("%")[0])
                ip = getattr(ip, "ipv4_mapped", None) or ip
                is_usable = not (ip.is_link_local or ip.is_multicast or ip.is_unspecified)
                if is_usable and ip.is_loopback == is_loopback_only:
                    addresses.append(str(ip))
        return addresses


def _create_request_path(token: bytes, nonce: str) -> str:
    return f"/{nonce}/{hmac.digest(token, nonce.encode(errors='replace'), 'sha256').hex()}"


def bind_listener(preferred_port: int, *, is_loopback_only: bool) -> socket.socket:
    """Listen on `preferred_port` if it is free, and otherwise on a port that the kernel chooses."""

    def bind(port: int) -> socket.socket:
        if is_loopback_only:
            return socket.create_server(("127.0.0.1", port))
        return listen_on_all_interfaces(port)

    with contextlib.suppress(OSError):
        return bind(preferred_port)
    try:
        return bind(0)
    except OSError as error:
        cause = f"This node cannot listen on a TCP port ({os.strerror(error.errno or 0)})."
        raise ConduitError(ErrorCode.LISTEN_FAILED, cause) from None


def create_listener(events: LinkEvents, token: bytes) -> WebSocketListener:
    def is_authorized(request: Request) -> bool:
        expected = _create_request_path(token, request.path.removeprefix("/").partition("/")[0])
        return request.path.isascii() and hmac.compare_digest(request.path, expected)

    return WebSocketListener(
        events, "", 0, authorize=is_authorized, response_timeout=RESPONSE_TIMEOUT_SECONDS
    )


class DirectDialer(Link):
    """Connects to one member's `addresses`, with backoff.

    `send_challenge` is called repeatedly with each new connection until it is authenticated.
    """

    kind = "direct path"

    def __init__(
        self,
        events: LinkEvents,
        offer: DirectOffer,
        addresses: Sequence[str],
        send_challenge: Callable[[WebSocketTransport], None],
        initial_delay: float,
    ) -> None:
        super().__init__("", events)
        self.offer = offer
        self._addresses = addresses
        self._send_challenge = send_challenge
        self._initial_delay = initial_delay
        self._is_needed = asyncio.Event()
        self._is_needed.set()
        self._retry_requested = asyncio.Event()

    def set_needed(self, is_needed: bool) -> None:
        """Pause or continue dialing. It is not needed while the member has dialed this node."""
        (self._is_needed.set if is_needed else self._is_needed.clear)()

    def handle_resume(self) -> None:
        """End the current delay, and restart the backoff."""
        self._retry_requested.set()

    async def run(self) -> None:
        loop, backoff = asyncio.get_running_loop(), iter_backoff_delays(*_BACKOFF_SECONDS)
        await asyncio.sleep(self._initial_delay)
        while True:
            await self._is_needed.wait()
            self._retry_requested.clear()
            if transport := await self._connect_to_any_address():
                connected_at = loop.time()
                self.set_status(None)
                try:
                    await asyncio.wait([transport.closed])
                finally:
                    self.up = False
                    await transport.close()
                if loop.time() - connected_at > STABLE_CONNECTION_SECONDS:
                    backoff = iter_backoff_delays(*_BACKOFF_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._retry_requested.wait(), next(backoff))
                backoff = iter_backoff_delays(*_BACKOFF_SECONDS)

    async def _connect_to_any_address(self) -> WebSocketTransport | None:
        """Race the addresses with staggered starts, and return the first that authenticates."""
        winner: WebSocketTransport | None = None
        failures: dict[str, str] = {}

        async def attempt(address: str, delay: float) -> None:
            nonlocal winner
            await asyncio.sleep(delay)
            transport = WebSocketTransport(self, RESPONSE_TIMEOUT_SECONDS)
            try:
                failure = await self._connect(transport, address)
                if failure:
                    failures[address] = f"{format_host_port(address, self.offer.port)} {failure}"
                elif winner is None:
                    winner = transport
                    attempts.cancel()
            finally:
                if transport is not winner:
                    transport.abort()

        try:
            async with asyncio.TaskGroup() as attempts:
                for index, address in enumerate(self._addresses):
                    attempts.create_task(attempt(address, index * _ATTEMPT_INTERVAL_SECONDS))
        except BaseException:
            if winner:
                winner.abort()
            raise
        if winner is None:
            details = "; ".join(failures[address] for address in self._addresses)
            self.set_status(ConduitError(ErrorCode.LINK_FAILED, details))
        return winner

    async def _connect(self, transport: WebSocketTransport, address: str) -> str:
        """Return why `address` failed, or an empty string once `transport` is authenticated."""
        authority = format_host_port(address, self.offer.port)
        url = f"ws://{authority}{_create_request_path(self.offer.token, secrets.token_hex(16))}"
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS - 1):
                await connect_websocket(url, transport, label=authority, use_proxy=False)
        except TimeoutError:
            return "timed out"
        except ConduitError as error:
            return "is unreachable" if error.code == ErrorCode.TCP_FAILED else "is another service"
        outcomes: list[asyncio.Future[Any]] = [transport.authenticated, transport.closed]
        for _ in range(int(HANDSHAKE_TIMEOUT_SECONDS / _CHALLENGE_INTERVAL_SECONDS)):
            self._send_challenge(transport)
            done, _pending = await asyncio.wait(
                outcomes, timeout=_CHALLENGE_INTERVAL_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if done:
                break
        return "" if transport.authenticated.done() else "did not prove its identity"
