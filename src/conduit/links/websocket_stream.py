"""WebSocket framing as an asyncio protocol, built on the sans-I/O layer of `websockets`.

The library's own asyncio layer passes each message through a queue and a task. This adapter
delivers it from the socket's read callback.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, cast

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

# Any host can reach a listener, so the library's warnings about clients are not logged.
_SILENT_LOGGER = logging.Logger("conduit.websocket", logging.CRITICAL)
_MAX_REQUEST_BYTES = 8 * 1024
_HEARTBEAT_INTERVAL_SECONDS = 0.5
_UNCONNECTED = asyncio.Transport()


class WebSocketStream(asyncio.Protocol, asyncio.Transport):
    """The protocol of a TCP connection, and the transport of `application`.

    `application.connection_made` is called after the opening handshake, and `data_received` once
    for each message. `connection_lost` is called even if the handshake fails. Each `write` sends
    one binary message.
    """

    def __init__(
        self,
        state_machine: ClientProtocol | ServerProtocol,
        application: asyncio.Protocol,
        authorize: Callable[[Request], bool] | None = None,
    ) -> None:
        asyncio.Transport.__init__(self)
        self.received_byte_count = 0
        self._machine = state_machine
        self._application = application
        self._authorize = authorize
        self._fragments: list[bytes] = []
        self._transport: asyncio.Transport = _UNCONNECTED
        self._is_aborted = False
        self._heartbeat_at = math.inf

    @classmethod
    def create_client(
        cls, url: str, application: asyncio.Protocol, max_size: int, subprotocol: str = ""
    ) -> WebSocketStream:
        subprotocols = [Subprotocol(subprotocol)] if subprotocol else None
        machine = ClientProtocol(
            parse_uri(url), subprotocols=subprotocols, max_size=max_size, logger=_SILENT_LOGGER
        )
        return cls(machine, application)

    @classmethod
    def create_server(
        cls,
        application: asyncio.Protocol,
        max_size: int,
        authorize: Callable[[Request], bool] | None = None,
    ) -> WebSocketStream:
        """With `authorize`, a request that it rejects is closed without any response."""
        # Browsers always send an Origin header, so no web page can reach a node on loopback.
        machine = ServerProtocol(origins=[None], max_size=max_size, logger=_SILENT_LOGGER)
        return cls(machine, application, authorize)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._is_aborted:
            self._transport.abort()
        elif isinstance(self._machine, ClientProtocol):
            self._machine.send_request(self._machine.connect())
            self._flush()

    def data_received(self, data: bytes) -> None:
        machine = self._machine
        self.received_byte_count += len(data)
        is_request = machine.state is State.CONNECTING and isinstance(machine, ServerProtocol)
        if is_request and self.received_byte_count > _MAX_REQUEST_BYTES:
            self.abort()
            return
        machine.receive_data(data)
        if not machine.events and time.monotonic() > self._heartbeat_at:
            self._send_heartbeat()
        for event in machine.events_received():
            if type(event) is Frame:
                self._handle_frame(event)
            elif isinstance(event, Request):
                self._handle_request(event)
            elif machine.handshake_exc is None:
                self._application.connection_made(self)
        if machine.handshake_exc is not None and (self._authorize or not is_request):
            self.abort()
        elif machine.writes:
            self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._application.connection_lost(exc or self._machine.handshake_exc)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._machine.state is State.OPEN and not self._transport.is_closing():
            self._machine.send_binary(data)
            self._flush()

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        self.write(b"".join(list_of_data))

    def enable_heartbeats(self) -> None:
        """Send pongs while a message arrives slowly, as the sender's ping is queued behind it."""
        self._heartbeat_at = 0.0

    def send_ping(self) -> None:
        if self._machine.state is State.OPEN:
            self._machine.send_ping(b"")
            self._flush()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        """Send a close frame, and close the connection after the write buffer is flushed."""
        if self._machine.state is State.OPEN:
            self._machine.send_close()
            self._flush()
        self._transport.close()

    def abort(self) -> None:
        """Close immediately. A listener may call this before `connection_made`."""
        self._is_aborted = True
        if self._transport is not _UNCONNECTED:
            self._transport.abort()

    def _send_heartbeat(self) -> None:
        self._heartbeat_at = time.monotonic() + _HEARTBEAT_INTERVAL_SECONDS
        if self._machine.state is State.OPEN:
            self._machine.send_pong(b"")

    def _handle_request(self, request: Request) -> None:
        assert isinstance(self._machine, ServerProtocol)
        if self._authorize and not self._authorize(request):
            self.abort()
            return
        self._machine.send_response(self._machine.accept(request))
        if self._machine.state is State.OPEN:
            self._flush()
            self._application.connection_made(self)

    def _handle_frame(self, frame: Frame) -> None:
        if frame.opcode > Opcode.BINARY:  # The state machine responds to control frames.
            if frame.opcode is Opcode.CLOSE:
                self._flush()
                self._transport.close()
            return
        if self._transport.is_closing():
            return
        data = frame.data.take_bytes() if type(frame.data) is bytearray else bytes(frame.data)
        if self._fragments or not frame.fin:
            if data:
                self._fragments.append(data)
            if not frame.fin:
                return
            data, self._fragments = b"".join(self._fragments), []
        self._application.data_received(data)

    def _flush(self) -> None:
        for data in self._machine.data_to_send():
            if self._transport.is_closing():
                return
            if data:
                self._transport.write(data)
            else:
                self._transport.close()
