"""One socket of newline-delimited JSON, with flow control in both directions."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, cast

import msgspec

from conduit import limits
from conduit.node.serializer import resolve_payload
from conduit.platform.local_socket import enlarge_send_buffer

MAX_LINE_BYTES = 10 * limits.MIB
_MAX_QUEUED_LINES = 128
_WRITE_BYTES = 256 * limits.KIB

encoder = msgspec.json.Encoder(enc_hook=resolve_payload)


class AfterWrite(msgspec.Struct):
    """In the output: `callback` runs once all before it is in the kernel's hands, if it ever is."""

    callback: Callable[[], None]


class ChunkedLine(msgspec.Struct):
    """In the output: a long line that is encoded a chunk at a time, with a step between chunks."""

    chunks: Iterator[bytes]


class LineStream(asyncio.Protocol, ABC):
    """Queues incoming lines, and encodes outgoing ones only as fast as the client reads them."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.lines: deque[bytes] = deque()
        self.output: deque[Any] = deque()
        self.is_write_blocked = False
        self.is_at_eof = False
        self._partial_line: list[bytes] = []
        self._partial_bytes = 0
        self._is_reading = True
        self._raw_data_handler: Callable[[bytes], None] | None = None

    @abstractmethod
    def handle_lines(self) -> None:
        """Take as many of `lines` as is possible now."""

    @abstractmethod
    def handle_overlong_line(self) -> None: ...

    @abstractmethod
    def request_flush(self) -> None:
        """Have `write_output` called after the next step."""

    def set_raw_data_handler(self, handler: Callable[[bytes], None]) -> None:
        """Pass all further input to `handler`, instead of splitting it into lines."""
        self._raw_data_handler = handler

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)
        enlarge_send_buffer(transport)

    def data_received(self, data: bytes) -> None:
        if self._raw_data_handler:
            self._raw_data_handler(data)
            return
        start = 0
        while (end := data.find(b"\n", start)) >= 0:
            if self._partial_line:
                self.lines.append(b"".join((*self._partial_line, data[:end])))
                self._partial_line, self._partial_bytes = [], 0
            else:
                self.lines.append(data[start:end])
            start = end + 1
        if start < len(data):
            self._partial_line.append(data[start:])
            self._partial_bytes += len(data) - start
        if self._partial_bytes > MAX_LINE_BYTES:
            self._partial_line, self._partial_bytes = [], 0
            self.set_raw_data_handler(lambda _: None)
            self.handle_overlong_line()
        if start:
            self.handle_lines()

    def eof_received(self) -> bool:
        # A client that has only stopped writing, as `nc` does, is still owed its responses.
        self.is_at_eof = True
        self.handle_lines()
        return True

    def update_reading(self, *, is_stalled: bool) -> None:
        """Stop reading while lines accumulate, or `is_stalled` says that none can be handled."""
        lines = self.lines
        should_read = not lines or not (
            is_stalled or len(lines) >= _MAX_QUEUED_LINES or len(lines[-1]) > _WRITE_BYTES
        )
        if should_read != self._is_reading and not self.transport.is_closing():
            self._is_reading = should_read
            (self.transport.resume_reading if should_read else self.transport.pause_reading)()

    def write_output(self) -> None:
        output, transport = self.output, self.transport
        while output and not self.is_write_blocked and not transport.is_closing():
            head = output[0]
            if type(head) is AfterWrite:
                output.popleft().callback()
            elif type(head) is ChunkedLine:
                if chunk := next(head.chunks, None):
                    transport.write(chunk)
                    self.request_flush()
                    return
                output.popleft()
            else:
                buffer = bytearray()
                while (
                    output and len(buffer) < _WRITE_BYTES and type(output[0]) not in _CONTROL_TYPES
                ):
                    encoder.encode_into(output.popleft(), buffer, -1)
                    buffer += b"\n"
                transport.write(buffer)

    def pause_writing(self) -> None:
        self.is_write_blocked = True

    def resume_writing(self) -> None:
        self.is_write_blocked = False
        self.request_flush()

    def close(self) -> None:
        self.transport.close()


_CONTROL_TYPES = (AfterWrite, ChunkedLine)
