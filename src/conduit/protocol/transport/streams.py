"""The requests that wait for one peer, in order for each pair of agents."""

from collections import deque
from collections.abc import Callable

import msgspec

from conduit.model.message import MessageRecord, PendingItem
from conduit.protocol.environment import Environment
from conduit.protocol.transport.uploads import UploadQueue, get_request_prefix
from conduit.protocol.transport.window import InflightItem, SendWindow
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire

MAX_CACHED_MESSAGES = 1024
"""A longer queue holds only row ids, so that a backlog costs little memory."""

_NACK_DELAY_SECONDS = 1.0
_BATCH_OVERHEAD_BYTES = 800  # Two mailboxes and an id, at up to four bytes a character.
_REQUEST_OVERHEAD_BYTES = 64

type BatchWithMessages = tuple[wire.RequestBatch, list[MessageRecord]]


class OrderedStream:
    """The requests from one agent to another, which must arrive in order."""

    def __init__(self) -> None:
        self.waiting: deque[MessageRecord | int] = deque()
        self.inflight: dict[int, MessageRecord] = {}
        self.is_exclusive = False  # The request in flight needs a transfer, and travels alone.
        self.paused_until = 0.0
        # A withdrawn request may still be on its way, and must not arrive after a later one.
        self.withdrawn_row_ids: set[int] = set()


class RequestQueue:
    """The streams to one peer, which share one window."""

    def __init__(
        self,
        environment: Environment,
        uploads: UploadQueue,
        on_transmit: Callable[[MessageRecord], None],
    ) -> None:
        self._environment = environment
        self._uploads = uploads
        self._on_transmit = on_transmit
        self._streams: dict[tuple[str, str], OrderedStream] = {}
        self.window = SendWindow()
        self.has_backlog = False
        """Whether requests wait for an acknowledgement before they can be sent."""

    @property
    def is_empty(self) -> bool:
        return not self._streams

    def enqueue(self, message: MessageRecord) -> None:
        waiting = self._get_stream(message.envelope.sender, message.envelope.recipient).waiting
        waiting.append(message if len(waiting) < MAX_CACHED_MESSAGES else message.row_id)

    def restore(self, row_id: int, item: PendingItem, sender: str, recipient: str) -> None:
        stream = self._get_stream(sender, recipient)
        if item == PendingItem.REQUEST:
            stream.waiting.append(row_id)
        else:
            stream.withdrawn_row_ids.add(row_id)

    def withdraw(self, message: MessageRecord) -> None:
        """Hold back the later requests of `message`'s stream until its cancel is acknowledged."""
        stream = self._get_stream(message.envelope.sender, message.envelope.recipient)
        if message.row_id in stream.inflight:
            self._requeue_stream(stream)  # Those behind it name it as their predecessor.
        stream.withdrawn_row_ids.add(message.row_id)

    def remove(self, message: MessageRecord) -> None:
        """Forget `message`, whose order among the others does not matter."""
        if stream := self._streams.get((message.envelope.sender, message.envelope.recipient)):
            if message.row_id in stream.inflight:
                self._requeue_stream(stream)
            stream.withdrawn_row_ids.discard(message.row_id)
            stream.waiting = deque(m for m in stream.waiting if m not in (message, message.row_id))

    def pause(self, message: MessageRecord) -> None:
        """The recipient has no space. Retry `message`'s stream shortly, one request at first."""
        stream = self._get_stream(message.envelope.sender, message.envelope.recipient)
        self._requeue_stream(stream)
        stream.paused_until = self._environment.clock.now + _NACK_DELAY_SECONDS
        self._environment.clock.schedule_timer(stream.paused_until)

    def handle_ack(self, message: MessageRecord) -> InflightItem | None:
        """The peer has reported on `message`'s request or cancel."""
        if stream := self._streams.get((message.envelope.sender, message.envelope.recipient)):
            if stream.inflight.pop(message.row_id, None):
                stream.is_exclusive = False
            elif stream.withdrawn_row_ids:
                stream.withdrawn_row_ids.discard(message.row_id)
        return self.window.remove(message.row_id)

    def requeue_inflight(self) -> None:
        for stream in self._streams.values():
            self._requeue_stream(stream)

    def clear(self) -> None:
        self.requeue_inflight()
        self._streams.clear()

    def schedule_timers(self) -> None:
        clock = self._environment.clock
        for stream in self._streams.values():
            if stream.paused_until > clock.now:
                clock.schedule_timer(stream.paused_until)

    def dequeue_batches(self, max_item_size: int) -> list[BatchWithMessages]:
        """Return all that the window allows, in batches of up to `max_item_size` bytes."""
        batches: list[BatchWithMessages] = []
        self.has_backlog = False
        for key, stream in list(self._streams.items()):
            if not self.window.has_capacity:
                self.has_backlog = True
                break
            # Each stream goes last after its turn, so that none can keep the window to itself.
            del self._streams[key]
            is_blocked = stream.is_exclusive or stream.withdrawn_row_ids
            if stream.waiting and not is_blocked:
                self._dequeue_stream(key, stream, max_item_size, batches)
            self.has_backlog |= bool(stream.waiting or stream.withdrawn_row_ids)
            if stream.waiting or stream.inflight or stream.withdrawn_row_ids:
                self._streams[key] = stream
        return batches

    def _dequeue_stream(
        self,
        key: tuple[str, str],
        stream: OrderedStream,
        max_item_size: int,
        batches: list[BatchWithMessages],
    ) -> None:
        """Append to `batches` the waiting requests of `stream` that the window admits."""
        storage, now = self._environment.storage, self._environment.clock.now
        waiting, inflight, window = stream.waiting, stream.inflight, self.window
        capacity = max_item_size - _BATCH_OVERHEAD_BYTES
        remaining = 0  # Of the last batch's capacity.
        while waiting and window.has_capacity and stream.paused_until <= now:
            head = waiting.popleft()
            message = storage.get_message(head) if isinstance(head, int) else head
            if message is None or message.pending_item != PendingItem.REQUEST:
                continue
            request, size = _create_request(message, storage.get_params(message))
            is_large = size > capacity
            is_exclusive = bool(is_large or message.envelope.attachments or stream.paused_until)
            if (is_exclusive and inflight) or (is_large and self._uploads.is_at_fragment_limit):
                waiting.appendleft(message)
                return
            if size > remaining:
                predecessor_id = next(reversed(inflight.values())).envelope.id if inflight else ""
                batches.append((wire.RequestBatch(*key, predecessor_id, []), []))
                remaining = capacity
            remaining -= size
            # A frame carries a broadcast's params once.
            is_shared = message.envelope.is_broadcast and len(batches) > 1 and not batches[-1][1]
            is_shared = is_shared and batches[-2][0].requests[-1].params == request.params
            shared_size = len(request.params or b"") if is_shared else 0
            batch, messages = batches[-1]
            batch.requests.append(request)
            messages.append(message)
            inflight[message.row_id] = message
            self._on_transmit(message)
            # Fragments occupy the transfer window instead.
            window.add(message, 0 if is_large else size - shared_size, now)
            if is_exclusive:
                stream.is_exclusive, stream.paused_until = True, 0.0
                if self._start_transfers(message, batch, max_item_size):
                    batches.pop()
                return

    def _start_transfers(
        self, message: MessageRecord, batch: wire.RequestBatch, max_item_size: int
    ) -> bool:
        """Return whether `batch` had to be fragmented."""
        envelope = message.envelope
        if envelope.attachments:
            prefix = get_request_prefix(
                envelope.sender, envelope.id, envelope.attachments.directory_name
            )
            self._uploads.add_files(prefix, envelope.attachments, message.row_id)
        data = codec.encode(batch)
        if len(data) > max_item_size:
            key = f"{self._environment.boot_id}/{message.row_id}/{len(data)}"
            self._uploads.add_fragmented_item(key, data, message.row_id)
        return len(data) > max_item_size

    def _requeue_stream(self, stream: OrderedStream) -> None:
        for row_id in stream.inflight:
            self.window.remove(row_id)
            if stream.is_exclusive:
                self._uploads.remove(row_id)
        stream.waiting.extendleft(reversed(stream.inflight.values()))
        stream.inflight, stream.is_exclusive = {}, False

    def _get_stream(self, sender: str, recipient: str) -> OrderedStream:
        key = (sender, recipient)
        return self._streams.get(key) or self._streams.setdefault(key, OrderedStream())


_NO_OPTIONS = wire.RequestOptions()


def _create_request(message: MessageRecord, params: bytes) -> tuple[wire.Request, int]:
    """Return the wire form of `message`, and an upper bound on its encoded size."""
    envelope = message.envelope
    assert message.outbound
    options = wire.RequestOptions(
        envelope.ttl,
        message.expires_at,
        envelope.thread,
        envelope.reply_to,
        envelope.chain,
        envelope.parent_id,
        envelope.hops,
        envelope.ancestors,
        envelope.attachments.files if envelope.attachments else None,
        msgspec.json.encode(envelope.extra) if envelope.extra else None,
        envelope.is_broadcast,
        envelope.no_reply,
        envelope.traceparent,
        envelope.pool,
        envelope.question,
        envelope.room,
        message.has_earlier_run and (message.is_restored or not envelope.pool),
        envelope.attachments.directory_name if envelope.attachments else "",
    )
    request = wire.Request(
        envelope.id,
        envelope.digest,
        envelope.method,
        params,
        envelope.created_at,
        message.outbound.boot_id,
        message.sequence,
        envelope.is_awaited,
        envelope.delay_ack,
    )
    size = len(params) + 4 * (len(envelope.id) + len(envelope.method)) + _REQUEST_OVERHEAD_BYTES
    if options != _NO_OPTIONS:
        request.options = options
        size += len(codec.encode(options))
    return request, size
