"""Everything that this node must tell one peer reliably, and when to send it again.

The storage holds the pending items themselves. The outbox only paces them, and is rebuilt from the
storage at every start.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from conduit.model.message import AttachmentSet, MessageRecord, PendingItem
from conduit.protocol.environment import Environment
from conduit.protocol.events import UploadProgressed
from conduit.protocol.transport.congestion import BULK_BYTES, CongestionController
from conduit.protocol.transport.notices import CancelQueue, ReportQueue
from conduit.protocol.transport.streams import MAX_CACHED_MESSAGES, RequestQueue
from conduit.protocol.transport.uploads import GROWING_ROW_ID, UploadQueue
from conduit.protocol.transport.window import WINDOW_BYTES, RetransmitTimer
from conduit.protocol.wire import items as wire

_CHUNK_OVERHEAD_BYTES = 750  # A transfer key holds a mailbox and an id.
_MIN_CHUNK_BYTES = 64


class OutboundItem(NamedTuple):
    """An item, and the messages whose requests it carries."""

    item: wire.Item
    messages: list[MessageRecord]


class Outbox:
    """Requests, cancels and reports have a window each.

    Reports acknowledge the other two kinds, so they must never wait behind them.
    """

    def __init__(
        self,
        environment: Environment,
        on_transmit: Callable[[MessageRecord], None],
        mark_send_pending: Callable[[], None],
    ) -> None:
        self._environment = environment
        self._mark_send_pending = mark_send_pending
        self._uploads = UploadQueue(environment, mark_send_pending)
        self._requests = RequestQueue(environment, self._uploads, on_transmit)
        self._cancels = CancelQueue(environment)
        self._reports = ReportQueue(environment, self._uploads)
        self._windows = (self._requests.window, self._cancels.window, self._reports.window)
        self.timer = RetransmitTimer()
        self._congestion = CongestionController(environment.clock)
        self._limits = (WINDOW_BYTES, WINDOW_BYTES)  # The window and the pacing budget in force.
        self._chunk_size = _MIN_CHUNK_BYTES
        self._loss_probe: wire.LossProbe | None = None

    @property
    def is_idle(self) -> bool:
        has_inflight = self._uploads.uploads or any(window.inflight for window in self._windows)
        return not (self._has_waiting_items() or has_inflight)

    @property
    def paced_until(self) -> float:
        """The time before which the pacer sends nothing."""
        return self._congestion.paced_until

    @property
    def is_sending_control_item(self) -> bool:
        return bool(self._uploads.list_uploads(0))

    def restore(self, row_id: int, item: PendingItem, sender: str, recipient: str) -> None:
        if item == PendingItem.REPORT:
            self._reports.restore(row_id)
            return
        self._requests.restore(row_id, item, sender, recipient)
        if item == PendingItem.CANCEL:
            self._cancels.restore(row_id)

    def enqueue_request(self, message: MessageRecord) -> None:
        self._requests.enqueue(message)
        self._mark_send_pending()

    def enqueue_cancel(self, message: MessageRecord) -> None:
        self._requests.withdraw(message)
        self._cancels.enqueue(message)
        self._mark_send_pending()

    def remove_request(self, message: MessageRecord) -> None:
        """Stop sending `message`'s request or cancel, since it now has another destination."""
        self._requests.remove(message)
        self._cancels.remove(message)
        self._mark_send_pending()

    def clear_requests(self) -> None:
        """Empty the streams, so that the caller can enqueue their requests again in order."""
        self.requeue_inflight()
        self._requests.clear()

    def enqueue_report(self, message: MessageRecord) -> None:
        if self._reports.enqueue_report(message):
            self._mark_send_pending()

    def enqueue_large_control_item(self, data: bytes) -> None:
        """Send an encoded item once, in fragments."""
        if len(self._uploads.uploads) < MAX_CACHED_MESSAGES:
            self._uploads.add_fragmented_item(self._environment.get_random_bytes(12).hex(), data, 0)

    def add_growing_files(self, prefix: str, attachments: AttachmentSet) -> None:
        self._uploads.add_files(prefix, attachments, GROWING_ROW_ID)

    def pause_stream(self, message: MessageRecord) -> None:
        self._requests.pause(message)

    def handle_report(self, message: MessageRecord) -> None:
        """The peer has reported on `message`, which acknowledges its request or its cancel."""
        item = self._requests.handle_ack(message) or self._cancels.window.remove(message.row_id)
        if item:
            self.timer.record_ack(item.sent_at, self._environment.clock.now)
        if self._uploads.uploads:
            self._uploads.remove(message.row_id)
        if self._requests.has_backlog or self._cancels.waiting:
            self._mark_send_pending()

    def handle_report_ack(self, message: MessageRecord) -> None:
        if item := self._reports.window.remove(message.row_id):
            self.timer.record_ack(item.sent_at, self._environment.clock.now)
        if self._uploads.uploads:
            self._uploads.remove(message.row_id)
            self._mark_send_pending()
        elif self._reports.waiting:
            self._mark_send_pending()

    def handle_chunk_ack(self, ack: wire.ChunkAck) -> None:
        upload = self._uploads.handle_ack(ack)
        if upload is None:
            return
        self._mark_send_pending()
        now = self._environment.clock.now
        self.timer.record_ack(-1, now)
        for window in self._windows:
            if item := window.inflight.get(upload.row_id):
                item.sent_at = now
                if upload.file:
                    files = self._uploads.list_uploads(upload.row_id)
                    done, total = sum(f.acked_offset for f in files), sum(f.size for f in files)
                    self._environment.emit(UploadProgressed(item.message, done, total))

    def requeue_inflight(self) -> None:
        """Treat everything that is unacknowledged as lost."""
        for queue in (self._requests, self._cancels, self._reports):
            queue.requeue_inflight()
        self._uploads.clear()
        self._congestion.reset_in_flight()
        if self._has_waiting_items():
            self._mark_send_pending()

    def handle_path_change(self) -> None:
        self.requeue_inflight()
        self._congestion.reset_path()

    def check_for_stall(self) -> None:
        """Send a loss probe if bulk data has stopped being acknowledged."""
        self._update_congestion()
        if probe := self._congestion.take_probe():
            self._loss_probe = probe
            self._mark_send_pending()

    def handle_probe_ack(self, ack: wire.LossProbeAck) -> None:
        self._update_congestion()
        if not self._congestion.handle_probe_ack(ack, self._chunk_size):
            return
        if self._uploads.get_sent_bytes():
            self._uploads.rewind()
            self._congestion.reset_in_flight()
            self._mark_send_pending()
        else:
            self.requeue_inflight()

    def get_retransmit_deadline(self, rtt: float) -> float:
        deadline = self.timer.get_deadline(
            self._iter_send_times(), rtt, self._environment.clock.now
        )
        return deadline + self._congestion.timeout_extension

    def apply_congestion_limits(self, max_item_size: int, *, is_online: bool) -> None:
        """Call this before dequeueing. A broker holds a full window for a peer that is offline."""
        self._chunk_size = max(max_item_size - _CHUNK_OVERHEAD_BYTES, _MIN_CHUNK_BYTES)
        window_bytes = budget = WINDOW_BYTES
        if is_online:
            self._update_congestion()
            window_bytes = self._congestion.window_bytes
            budget = self._congestion.get_pacing_budget(self._chunk_size)
        if budget == WINDOW_BYTES and self._limits == (window_bytes, budget):
            return
        self._limits = (window_bytes, budget)
        for window in (self._requests.window, self._reports.window):
            window.set_byte_limit(min(window_bytes, window.sent_bytes + budget))
        upload_bytes = min(window_bytes, self._uploads.get_sent_bytes() + budget)
        self._uploads.set_byte_limit(upload_bytes, min(window_bytes // 4, budget))

    def handle_timer(self, now: float) -> None:
        """Release the reports and streams whose delay ends by `now`."""
        self._reports.release_delayed(now)
        self._requests.schedule_timers()
        if self._has_waiting_items() or self._uploads.uploads:  # An upload may wait for the pacer.
            self._mark_send_pending()

    def dequeue_reports(
        self, max_item_size: int, *, is_member: bool
    ) -> tuple[list[OutboundItem], bool]:
        """Return the reports that the window allows, and whether they may precede the commit."""
        if not self._reports.waiting:
            return [], False
        batches, has_only_replies = self._reports.dequeue_batches(
            max_item_size, is_member=is_member
        )
        # The evidence for `answered` is the sender's disk. For any other state, it is this one.
        if not has_only_replies:
            self._environment.storage.require_sync()
        return [OutboundItem(batch, []) for batch in batches], has_only_replies

    def dequeue_items(self, max_item_size: int, *, include_requests: bool) -> list[OutboundItem]:
        """Return the cancels, requests and chunks that the windows allow."""
        items: list[OutboundItem] = []
        if self._cancels.waiting:
            items += (OutboundItem(cancel, []) for cancel in self._cancels.dequeue_cancels())
        if include_requests and not self._requests.is_empty:
            items += (OutboundItem(*pair) for pair in self._requests.dequeue_batches(max_item_size))
        if self._uploads.uploads:
            chunks = self._uploads.dequeue_chunks(self._chunk_size)
            items += (OutboundItem(chunk, []) for chunk in chunks)
        if self._loss_probe:
            items.append(OutboundItem(self._loss_probe, []))
            self._loss_probe = None
        self._update_congestion()
        return items

    def _update_congestion(self) -> None:
        byte_count = self._requests.window.sent_bytes + self._reports.window.sent_bytes
        if self._uploads.uploads:
            byte_count += self._uploads.get_sent_bytes()
        byte_count = byte_count if byte_count >= BULK_BYTES else 0
        if byte_count != self._congestion.in_flight_bytes:
            self._congestion.update_in_flight(byte_count)

    def _has_waiting_items(self) -> bool:
        return bool(self._reports.waiting or self._cancels.waiting or not self._requests.is_empty)

    def _iter_send_times(self) -> Iterator[float]:
        """An item with a transfer counts as sent when any transfer last made progress."""
        uploading = {upload.row_id for upload in self._uploads.uploads.values()}
        if uploading:
            yield self._uploads.last_progress_at
        for window in self._windows:
            for row_id, item in window.inflight.items():
                if row_id not in uploading:
                    yield item.sent_at
