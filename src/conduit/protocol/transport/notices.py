"""The reports and cancels that wait for one peer. Unlike requests, they have no order."""

from collections import OrderedDict
from collections.abc import Iterator

from conduit.model import states
from conduit.model.message import MessageRecord, PendingItem
from conduit.protocol.environment import Environment
from conduit.protocol.transport.streams import MAX_CACHED_MESSAGES
from conduit.protocol.transport.uploads import UploadQueue, get_reply_prefix
from conduit.protocol.transport.window import ACK_DELAY_SECONDS, WINDOW_BYTES, SendWindow
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire

_REPORT_OVERHEAD_BYTES = 300  # A mailbox, the numbers, and the array headers.
_HISTORY_ENTRY_BYTES = 24
_MAX_HISTORY_ENTRIES = 32
_FRAGMENTED_REPORT_COST = WINDOW_BYTES // 8  # Bounds how many are held in memory at once.


class NoticeQueue:
    """The messages with one kind of pending item, and the window for that kind."""

    def __init__(self, environment: Environment, item: PendingItem) -> None:
        self._environment = environment
        self._item = item
        self.waiting: OrderedDict[int, MessageRecord | None] = OrderedDict()  # None: not cached.
        self.window = SendWindow()

    def enqueue(self, message: MessageRecord) -> None:
        """Send the item as it is now, in place of any earlier version that is in flight."""
        self.window.remove(message.row_id)
        self.waiting[message.row_id] = message if len(self.waiting) < MAX_CACHED_MESSAGES else None

    def restore(self, row_id: int) -> None:
        self.waiting[row_id] = None

    def remove(self, message: MessageRecord) -> None:
        self.window.remove(message.row_id)
        self.waiting.pop(message.row_id, None)

    def requeue_inflight(self) -> None:
        for row_id, item in reversed(list(self.window.inflight.items())):
            self.window.remove(row_id)
            self.waiting[row_id] = item.message
            self.waiting.move_to_end(row_id, last=False)

    def _dequeue(self) -> Iterator[MessageRecord]:
        """Yield while the window has capacity. The caller adds each message to the window."""
        while self.waiting and self.window.has_capacity:
            row_id, message = self.waiting.popitem(last=False)
            message = message or self._environment.storage.get_message(row_id)
            if message and message.pending_item == self._item:
                yield message


class CancelQueue(NoticeQueue):
    """The cancels for one peer."""

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment, PendingItem.CANCEL)

    def dequeue_cancels(self) -> Iterator[wire.Cancel]:
        for message in self._dequeue():
            self.window.add(message, 0, self._environment.clock.now)
            envelope, is_cancel = message.envelope, message.cancel_requested
            is_move = bool(envelope.pool) and not is_cancel and message.state != states.EXPIRED
            yield wire.Cancel(
                envelope.sender,
                envelope.id,
                envelope.digest,
                envelope.recipient,
                envelope.method,
                expired=not (is_cancel or is_move),
                only_if_unread=is_move,
            )


class ReportQueue(NoticeQueue):
    """The reports for one peer."""

    def __init__(self, environment: Environment, uploads: UploadQueue) -> None:
        super().__init__(environment, PendingItem.REPORT)
        self._uploads = uploads
        self._delayed: dict[int, tuple[MessageRecord, float]] = {}  # With the time it is due.

    def enqueue_report(self, message: MessageRecord) -> bool:
        """Return whether the report is due now. A receipt can wait for the reply to replace it."""
        row_id, clock = message.row_id, self._environment.clock
        if self._uploads.uploads:
            self._uploads.remove(row_id)
        can_wait = message.envelope.delay_ack and not message.cancel_requested
        if not can_wait or message.state in states.TERMINAL_STATES:
            self._delayed.pop(row_id, None)
            self.enqueue(message)
            return True
        if row_id not in self._delayed:
            self._delayed[row_id] = (message, clock.now + ACK_DELAY_SECONDS)
            clock.schedule_timer(clock.now + ACK_DELAY_SECONDS)
        return False

    def release_delayed(self, now: float) -> None:
        for row_id, (message, due_at) in list(self._delayed.items()):
            if due_at > now:
                self._environment.clock.schedule_timer(due_at)
                return
            del self._delayed[row_id]
            self.enqueue(message)

    def dequeue_batches(
        self, max_item_size: int, *, is_member: bool
    ) -> tuple[list[wire.ReportBatch], bool]:
        """Return all that the window allows, and whether every report is an agent's reply.

        Only a member is sent the text of a handler's error.
        """
        storage, now = self._environment.storage, self._environment.clock.now
        batches: list[wire.ReportBatch] = []
        remaining, has_only_replies = 0, True
        for message in self._dequeue():
            envelope, inbound, files = message.envelope, message.inbound, message.reply_attachments
            assert inbound
            report = wire.StatusReport(
                envelope.sender,
                envelope.id,
                envelope.digest,
                message.row_id,
                inbound.revision,
                message.history[-_MAX_HISTORY_ENTRIES:],  # type: ignore[arg-type]
                cancel_requested=message.cancel_requested,
                attempt_count=inbound.delivery_count,
            )
            size = 4 * len(envelope.id) + _HISTORY_ENTRY_BYTES * len(report.history)
            size += _REPORT_OVERHEAD_BYTES
            if message.state == states.ANSWERED:
                report.result = storage.get_result(message)
                size += len(report.result)
                if not inbound.delivery_count:  # The node may have answered it as it stored it.
                    has_only_replies = False
            else:
                has_only_replies = False
                report.error = message.error if is_member else message.public_error
                size += len(codec.encode(report.error))
            if files:
                report.files = files.files
                size += len(codec.encode(files.files))
                prefix = get_reply_prefix(envelope.sender, envelope.id)
                self._uploads.add_files(prefix, files, message.row_id)
            if size > max_item_size and self._fragment(report, max_item_size):
                self.window.add(message, _FRAGMENTED_REPORT_COST, now, is_reserved=True)
                has_only_replies = False
                continue
            if size > remaining:
                batches.append(wire.ReportBatch([]))
                remaining = max_item_size
            remaining -= size
            batches[-1].reports.append(report)
            self.window.add(message, size, now)
        return batches, has_only_replies

    def _fragment(self, report: wire.StatusReport, max_item_size: int) -> bool:
        data = codec.encode(wire.ReportBatch([report]))
        if len(data) > max_item_size:
            key = f"{self._environment.boot_id}/{report.row_id}/{report.revision}/{len(data)}"
            self._uploads.add_fragmented_item(key, data, report.row_id)
        return len(data) > max_item_size
