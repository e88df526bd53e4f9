"""One open socket to the node: line framing, batched writes and lease acknowledgements."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, cast

import msgspec
from msgspec import Raw

from conduit.api.requests import ConfirmCall
from conduit.platform.local_socket import enlarge_send_buffer


class SocketLine(msgspec.Struct, gc=False):
    """A response or an event. `id` is the call's id or the event's name."""

    type: str
    id: str
    data: Raw = Raw(b"null")
    error: dict[str, Any] | None = None


_decode_lines = msgspec.json.Decoder(SocketLine).decode_lines
_encode = msgspec.json.Encoder().encode


class SocketSession(asyncio.Protocol):
    """Leases, handler registrations and subscriptions last as long as one session does."""

    _transport: asyncio.Transport

    def __init__(
        self,
        on_open: Callable[[SocketSession], None],
        on_lines: Callable[[list[SocketLine]], None],
        on_close: Callable[[SocketSession], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_open = on_open
        self._on_lines = on_lines
        self._on_close = on_close
        self._partial_line: list[bytes] = []
        self._output: list[bytes] = []
        self._acked_row_ids: list[int] = []
        self._drain_callbacks: list[Callable[[], None]] = []
        self._closed: asyncio.Future[None] = self._loop.create_future()

    def write(self, line: bytes) -> None:
        """Queue `line`. All that is queued in one event loop iteration shares one system call."""
        if not (self._output or self._acked_row_ids):
            self._loop.call_soon(self._flush)
        self._output.append(line)

    def ack_leases(self, row_ids: Sequence[int]) -> None:
        """Mark leased messages as read, in one request for each event loop iteration."""
        if not (self._output or self._acked_row_ids):
            self._loop.call_soon(self._flush)
        self._acked_row_ids += row_ids

    def write_then_call(self, line: bytes, callback: Callable[[], None]) -> None:
        """Write `line` now, and call `callback` once the kernel has it, if it ever does."""
        self._output.append(line)
        self._flush()
        if self._transport.get_write_buffer_size():
            self._drain_callbacks.append(callback)
        elif not self._transport.is_closing():
            callback()

    async def wait_closed(self) -> None:
        await asyncio.shield(self._closed)

    async def close(self) -> None:
        self._flush()
        self._transport.close()
        await self.wait_closed()

    def _flush(self) -> None:
        if self._acked_row_ids:
            request = ConfirmCall(row_ids=self._acked_row_ids, no_response=True)
            self._output.insert(0, _encode(request) + b"\n")
            self._acked_row_ids = []
        if self._output and not self._transport.is_closing():
            self._transport.write(b"".join(self._output))
        self._output.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # With no high-water mark, `resume_writing` reports exactly when the buffer is empty.
        self._transport.set_write_buffer_limits(0)
        enlarge_send_buffer(transport)
        self._on_open(self)

    def resume_writing(self) -> None:
        callbacks, self._drain_callbacks = self._drain_callbacks, []
        for callback in callbacks:
            callback()

    def data_received(self, data: bytes) -> None:
        complete_lines, newline, remainder = data.rpartition(b"\n")
        if newline:
            if self._partial_line:
                complete_lines = b"".join((*self._partial_line, complete_lines))
                self._partial_line.clear()
            self._on_lines(_decode_lines(complete_lines))
        if remainder:
            self._partial_line.append(remainder)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set_result(None)
        self._on_close(self)
