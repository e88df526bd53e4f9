"""The output that a job has produced so far, which its sender's node fetches by polling.

Nothing is stored: a handler sends its output again after a restart, and the result holds all of it.
A reader names its position by an `OutputCursor`, and has one poll open at a time. So a lost or
repeated item causes no gap or repeat, and a slow reader causes no backlog.
"""

import math
from zlib import crc32

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.message import MessageRecord
from conduit.model.output import OutputCursor
from conduit.protocol.environment import Environment
from conduit.protocol.events import OutputReceived
from conduit.protocol.transport.connection import PeerConnection
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.wire import items as wire

_CHUNK_BYTES = 96 * limits.KIB
_MAX_CURSORS = 16
_SWEEP_SECONDS = 15.0  # A failed job's output stays available for at least this long.


class _Buffer:
    """The output of one run of a job."""

    def __init__(self, message: MessageRecord) -> None:
        self.message = message
        self.run = _get_run(message)
        self.data = bytearray()
        self.polls: dict[OutputCursor, None] = {}  # An ordered set of those that await output.
        self.is_stale = False
        self._valid_cursors: list[OutputCursor] = []  # They spare `read` a checksum of all data.

    def read(self, cursor: OutputCursor) -> tuple[int, str]:
        """Return the offset and text after `cursor`, or from 0 if that is of different output."""
        start = cursor
        if cursor.offset > len(self.data):
            return cursor.offset, ""
        is_known = cursor in self._valid_cursors
        if not is_known and crc32(memoryview(self.data)[: cursor.offset]) != cursor.checksum:
            start = OutputCursor()
        # The end of the slice may split a character, which the next chunk then has.
        text = self.data[start.offset : start.offset + _CHUNK_BYTES].decode(errors="ignore")
        self._valid_cursors = [*self._valid_cursors[-_MAX_CURSORS:], start.advance(text)]
        return start.offset, text


class OutputStreams:
    """Buffers the output of local jobs, and polls for the output of the messages sent from here."""

    def __init__(self, environment: Environment, peers: PeerTable) -> None:
        self._environment = environment
        self._peers = peers
        self._buffers: dict[int, _Buffer] = {}
        self._next_sweep_at = math.inf

    def append(self, message: MessageRecord, text: str, offset: int) -> int:
        """Add what is new of `text`, which begins at byte `offset`. Return the output's size."""
        buffer, data = self._get_buffer(message), text.encode(errors="replace")
        if offset + len(data) > limits.PARAMS_BYTES:
            cause = "Streamed output may be 8 MiB, since the result must hold all of it."
            raise ConduitError(ErrorCode.TOO_LARGE, cause, hint="Send large output as a file.")
        if offset <= len(buffer.data):
            buffer.data += data[len(buffer.data) - offset :]
            for cursor in list(buffer.polls):
                self._serve(buffer, cursor, can_wait=True)
        return len(buffer.data)

    def discard(self, message: MessageRecord) -> None:
        """`message` is answered, so its result replaces its output."""
        self._buffers.pop(message.row_id, None)

    def poll(self, message: MessageRecord, cursor: OutputCursor, *, can_wait: bool) -> None:
        """Ask for an `OutputReceived`. It may be lost. Without `can_wait`, it may be empty."""
        if not message.destination_node_id:
            self._serve(self._get_buffer(message), cursor, can_wait=can_wait)
        elif self._peers.is_online(message.destination_node_id):
            item = wire.OutputRequest(
                message.envelope.sender, message.envelope.id, cursor, can_wait
            )
            self._peers.connections[message.destination_node_id].enqueue_items(item)

    def handle_request(self, peer: PeerConnection, item: wire.OutputRequest) -> None:
        message = self._environment.storage.find_message(peer.node_id, item.sender, item.id)
        if message and item.cursor.offset >= 0:
            self._serve(self._get_buffer(message), item.cursor, can_wait=item.can_wait)

    def handle_chunk(self, peer: PeerConnection, chunk: wire.OutputChunk) -> None:
        message = self._environment.storage.find_message("", chunk.sender, chunk.id)
        if message and message.destination_node_id == peer.node_id:
            self._environment.emit(OutputReceived(message, chunk.cursor, chunk.offset, chunk.text))

    def handle_timer(self) -> None:
        clock = self._environment.clock
        if clock.now >= self._next_sweep_at:
            for row_id, buffer in list(self._buffers.items()):
                if buffer.is_stale:
                    del self._buffers[row_id]
                message = buffer.message
                buffer.is_stale = message.state in states.TERMINAL_STATES or not message.inbound
            self._next_sweep_at = clock.now + _SWEEP_SECONDS if self._buffers else math.inf
        clock.schedule_timer(self._next_sweep_at)

    def _serve(self, buffer: _Buffer, cursor: OutputCursor, *, can_wait: bool) -> None:
        message, (offset, text) = buffer.message, buffer.read(cursor)
        buffer.polls.pop(cursor, None)
        if can_wait and not text:
            buffer.polls[cursor] = None
            if len(buffer.polls) > _MAX_CURSORS:
                del buffer.polls[next(iter(buffer.polls))]
        elif not message.source_node_id:
            self._environment.emit(OutputReceived(message, cursor, offset, text))
        elif self._peers.is_online(message.source_node_id):
            chunk = wire.OutputChunk(
                message.envelope.sender, message.envelope.id, cursor, offset, text
            )
            self._peers.connections[message.source_node_id].enqueue_items(chunk)

    def _get_buffer(self, message: MessageRecord) -> _Buffer:
        buffer = previous = self._buffers.get(message.row_id)
        if buffer is None or buffer.run != _get_run(message):
            buffer = self._buffers[message.row_id] = _Buffer(message)
            buffer.polls = previous.polls if previous else {}
            clock = self._environment.clock
            self._next_sweep_at = min(self._next_sweep_at, clock.now + _SWEEP_SECONDS)
            clock.schedule_timer(self._next_sweep_at)
        return buffer


def _get_run(message: MessageRecord) -> tuple[int, int]:
    return message.envelope.digest, message.inbound.delivery_count if message.inbound else 0
