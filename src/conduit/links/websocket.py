"""Point-to-point links over WebSocket, with one frame in each message."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, cast

lazy from websockets.exceptions import InvalidURI
lazy from websockets.http11 import Request
lazy from websockets.uri import parse_uri

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.links.base import MAX_BUFFERED_BYTES, MAX_INCOMING_BYTES, Link, LinkEvents
from conduit.links.broker_url import format_host_port
from conduit.links.dialing import open_connection
from conduit.links.retry import Reconnector, classify_connect_error
lazy from conduit.links.tls import create_client_context
lazy from conduit.links.websocket_stream import WebSocketStream

MAX_CONNECTIONS = 200
HANDSHAKE_TIMEOUT_SECONDS = 4.0
DEFAULT_RESPONSE_TIMEOUT_SECONDS = 20.0

_IDLE_PING_SECONDS = 20.0
_CLOSE_TIMEOUT_SECONDS = 1.0
_CHECKS_PER_TIMEOUT = 4


class WebSocketTransport(asyncio.Protocol):
    """One WebSocket connection between two nodes, which it reports to `link.events`.

    The connection is aborted if the peer sends nothing for `response_timeout` seconds after this
    side sent a frame or a ping. The timeout is counted in timer callbacks, not by the clock, so a
    stall of the local event loop does not trigger it.
    """

    shared = False
    max_frame = limits.FRAME_BYTES

    def __init__(
        self, link: Link, response_timeout: float = DEFAULT_RESPONSE_TIMEOUT_SECONDS
    ) -> None:
        self.response_timeout = response_timeout
        self.sent_frame_count = 0
        self._link = link
        self._loop = asyncio.get_running_loop()
        self.established: asyncio.Future[None] = self._loop.create_future()
        self.authenticated: asyncio.Future[None] = self._loop.create_future()
        self.closed: asyncio.Future[Exception | None] = self._loop.create_future()
        self._stream: WebSocketStream | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_idle = True
        self._silent_check_count = 0
        self._counts_at_last_check = (0, 0)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._stream = cast(WebSocketStream, transport)
        self._stream.enable_heartbeats()
        self._counts_at_last_check = (0, self._stream.received_byte_count)
        self._schedule_check(is_idle=True)
        self.established.set_result(None)
        self._link.events.opened(self._link, self)

    def data_received(self, data: bytes) -> None:
        self._link.events.received(self, data)

    def connection_lost(self, exc: Exception | None) -> None:
        stream, self._stream = self._stream, None
        if self._timer:
            self._timer.cancel()
        if not self.closed.done():
            self.closed.set_result(exc)
        if stream:
            self._link.events.closed(self)

    def send(self, to: str, frame: bytes, accepted: Callable[[], None] | None = None) -> None:
        stream = self._stream
        if stream and stream.get_write_buffer_size() < MAX_BUFFERED_BYTES:
            if self._is_idle:
                self._counts_at_last_check = (self.sent_frame_count, stream.received_byte_count)
                self._schedule_check(is_idle=False)
            self.sent_frame_count += 1
            stream.write(frame)

    def mark_authenticated(self) -> None:
        """Record that the peer has proved its identity on this connection."""
        if not self.authenticated.done():
            self.authenticated.set_result(None)

    def get_address(self, side: Literal["sockname", "peername"]) -> str:
        """Return the local or the remote IP address, or an empty string after closing."""
        address = self._stream.get_extra_info(side) if self._stream else None
        return str(address[0]).removeprefix("::ffff:") if address else ""

    async def close(self) -> None:
        """Flush and close the connection, or abort it if the peer has stopped reading."""
        if stream := self._stream:
            try:
                stream.close()
                await asyncio.wait([self.closed], timeout=_CLOSE_TIMEOUT_SECONDS)
            finally:
                self.abort()

    def abort(self) -> None:
        if stream := self._stream:
            stream.abort()
            self.connection_lost(None)

    def _schedule_check(self, *, is_idle: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._is_idle = is_idle
        delay = _IDLE_PING_SECONDS if is_idle else self.response_timeout / _CHECKS_PER_TIMEOUT
        self._timer = self._loop.call_later(delay, self._check_liveness)

    def _check_liveness(self) -> None:
        stream = self._stream
        assert stream
        previous_sent, previous_received = self._counts_at_last_check
        self._counts_at_last_check = (self.sent_frame_count, stream.received_byte_count)
        if stream.received_byte_count != previous_received:
            self._silent_check_count = 0
            self._schedule_check(is_idle=self.sent_frame_count == previous_sent)
            return
        self._silent_check_count += 1
        if self._silent_check_count >= _CHECKS_PER_TIMEOUT:
            self.abort()
            return
        if self._silent_check_count == 1:
            stream.send_ping()
        self._schedule_check(is_idle=False)


async def connect_websocket(
    url: str, transport: WebSocketTransport, *, label: str, use_proxy: bool = True
) -> None:
    """Connect `transport` to `url`, and return after the opening handshake."""
    try:
        uri = parse_uri(url)
    except (InvalidURI, ValueError) as error:
        raise classify_connect_error(error, label) from None
    stream = WebSocketStream.create_client(url, transport, MAX_INCOMING_BYTES)
    await open_connection(
        stream,
        uri.host,
        uri.port,
        label=label,
        timeout=HANDSHAKE_TIMEOUT_SECONDS,
        tls_context=create_client_context() if uri.secure else None,
        use_proxy=use_proxy,
    )
    outcomes: list[asyncio.Future[Exception | None] | asyncio.Future[None]]
    outcomes = [transport.established, transport.closed]
    try:
        await asyncio.wait(
            outcomes, timeout=HANDSHAKE_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
    except BaseException:
        stream.abort()
        raise
    if not transport.established.done():
        stream.abort()
        cause = (transport.closed.result() or EOFError()) if transport.closed.done() else None
        raise classify_connect_error(cause or TimeoutError(), label)


class WebSocketListener(Link):
    """Accepts connections on `host` and `port`. With port 0, the kernel chooses one.

    If `authorize` is given, a request that it rejects is closed without a response, and so is a
    connection that is not marked as authenticated in time.
    """

    kind = "listen"

    def __init__(
        self,
        events: LinkEvents,
        host: str,
        port: int,
        *,
        authorize: Callable[[Request], bool] | None = None,
        response_timeout: float = DEFAULT_RESPONSE_TIMEOUT_SECONDS,
    ) -> None:
        self.host = host.strip("[]")
        self.port = port
        super().__init__(self._format_url(), events)
        self._authorize = authorize
        self._response_timeout = response_timeout
        self._connections: dict[WebSocketTransport, WebSocketStream] = {}

    async def run(self) -> None:
        await Reconnector().run(self._bind_and_serve, self.set_status)

    def handle_resume(self) -> None:
        for stream in list(self._connections.values()):
            stream.abort()

    async def serve(self, listening_socket: socket.socket) -> None:
        """Accept connections on `listening_socket` until cancelled, and then close them."""
        self.port = listening_socket.getsockname()[1]
        self.label = self._format_url()
        loop = asyncio.get_running_loop()
        server = await loop.create_server(self._accept_connection, sock=listening_socket)
        try:
            self.set_status(None)
            await loop.create_future()
        finally:
            self.up = False
            server.close()
            await asyncio.gather(*(transport.close() for transport in self._connections))
            for stream in list(self._connections.values()):
                stream.abort()

    def _format_url(self) -> str:
        return f"ws://{format_host_port(self.host, self.port)}"

    async def _bind_and_serve(self) -> None:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listening_socket = await asyncio.to_thread(
                socket.create_server, (self.host, self.port), family=family
            )
        except (OSError, OverflowError, TypeError) as error:
            errno = getattr(error, "errno", None) or 0
            reason = os.strerror(errno) if errno > 0 else "no such address"
            raise ConduitError(
                ErrorCode.LISTEN_FAILED,
                f"Cannot listen on {self.label} ({reason}).",
                hint="Choose a free port and an address of this machine.",
            ) from None
        await self.serve(listening_socket)

    def _accept_connection(self) -> WebSocketStream:
        """Count a connection from the TCP accept, so that incomplete handshakes are bounded."""
        pending = [other for other in self._connections if not other.authenticated.done()]
        if len(pending) >= MAX_CONNECTIONS:
            # The node sends frames to its peers, so the least used connection is not a peer's.
            least_used = min(pending, key=lambda t: (t.sent_frame_count, t.established.done()))
            self._connections.pop(least_used).abort()
        transport = WebSocketTransport(self, self._response_timeout)
        stream = WebSocketStream.create_server(transport, MAX_INCOMING_BYTES, self._authorize)
        self._connections[transport] = stream
        timer = asyncio.get_running_loop().call_later(HANDSHAKE_TIMEOUT_SECONDS, stream.abort)

        def remove_connection(_: object) -> None:
            timer.cancel()
            self._connections.pop(transport, None)

        admitted = transport.authenticated if self._authorize else transport.established
        admitted.add_done_callback(lambda _: timer.cancel())
        transport.closed.add_done_callback(remove_connection)
        return stream


class WebSocketDialer(Link):
    """Maintains one connection to the first of `urls` that accepts it."""

    kind = "direct"

    def __init__(self, events: LinkEvents, urls: Sequence[str]) -> None:
        if not urls:
            raise ConduitError(
                ErrorCode.INVALID_LINK, "A direct link needs at least one ws:// address."
            )
        super().__init__(",".join(urls), events)
        self._urls = deque(urls)
        self._reconnector = Reconnector()

    async def run(self) -> None:
        await self._reconnector.run(self._run_connection, self.set_status)

    def handle_resume(self) -> None:
        self._reconnector.handle_resume()

    async def _run_connection(self) -> None:
        transport = await self._connect_to_any_url()
        self._reconnector.mark_connected()
        try:
            self.set_status(None)
            await asyncio.wait([transport.closed])
        finally:
            self.up = False
            await transport.close()
        raise ConduitError(
            ErrorCode.LINK_LOST, f"The connection to {self._urls[0]} ended. It will be retried."
        )

    async def _connect_to_any_url(self) -> WebSocketTransport:
        errors = []
        for _ in range(len(self._urls)):
            transport = WebSocketTransport(self)
            try:
                await connect_websocket(self._urls[0], transport, label=self._urls[0])
            except ConduitError as error:
                errors.append(error)
                self._urls.rotate(-1)
            else:
                return transport
        raise errors[0]
