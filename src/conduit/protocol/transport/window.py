"""Flow control and retransmission timing for the items in flight to one peer."""

import math
from collections.abc import Iterable

from msgspec import Struct

from conduit import limits
from conduit.model.message import MessageRecord

# Mosquitto silently drops what it queues for a client past 1,000 frames, so stay well below that.
WINDOW_ITEMS = 400
WINDOW_BYTES = 2 * limits.MIB
ACK_DELAY_SECONDS = 0.02
MIN_RETRANSMIT_SECONDS = 1.0
_MAX_RETRANSMIT_SECONDS = 16.0


class InflightItem(Struct, gc=False):
    """The pending item of `message`, which was sent and is not yet acknowledged."""

    message: MessageRecord
    sent_at: float
    size: int
    is_reserved: bool  # `size` is reserved for a transfer, which counts its own bytes.


class SendWindow:
    """The in-flight items of one kind, by row id, in the order in which they were sent."""

    def __init__(self) -> None:
        self.inflight: dict[int, InflightItem] = {}
        self.has_capacity = True
        self.sent_bytes = 0
        self._reserved_bytes = 0
        self._max_sent_bytes = WINDOW_BYTES

    def set_byte_limit(self, max_sent_bytes: int) -> None:
        self._max_sent_bytes = max_sent_bytes
        self._update_capacity()

    def add(self, message: MessageRecord, size: int, now: float, is_reserved: bool = False) -> None:
        self.inflight[message.row_id] = InflightItem(message, now, size, is_reserved)
        if is_reserved:
            self._reserved_bytes += size
        else:
            self.sent_bytes += size
        if (
            is_reserved
            or self.sent_bytes >= self._max_sent_bytes
            or len(self.inflight) >= WINDOW_ITEMS
        ):
            self._update_capacity()

    def remove(self, row_id: int) -> InflightItem | None:
        if item := self.inflight.pop(row_id, None):
            if item.is_reserved:
                self._reserved_bytes -= item.size
            else:
                self.sent_bytes -= item.size
            if not self.has_capacity:
                self._update_capacity()
        return item

    def _update_capacity(self) -> None:
        self.has_capacity = (
            len(self.inflight) < WINDOW_ITEMS
            and self.sent_bytes < self._max_sent_bytes
            and self._reserved_bytes < WINDOW_BYTES
        )


class RetransmitTimer:
    """Decides when unacknowledged items count as lost. The timeout doubles with each loss."""

    def __init__(self) -> None:
        self.retransmit_count = 0
        """The retransmissions since nothing was last in flight."""
        self.last_retransmit_at = -math.inf
        self._last_ack_at = -math.inf
        self._newest_acked_sent_at = -math.inf

    def record_ack(self, sent_at: float, now: float) -> None:
        self._last_ack_at = now
        if sent_at > self._newest_acked_sent_at:
            self._newest_acked_sent_at = sent_at

    def record_retransmit(self, now: float) -> None:
        self.retransmit_count += 1
        self.last_retransmit_at = now

    def reset_backoff(self) -> None:
        self.retransmit_count = 0

    def get_deadline(self, send_times: Iterable[float], rtt: float, now: float) -> float:
        """Return when the first of the items sent at `send_times` times out.

        An ack restarts the timeout of the items sent no earlier than the acknowledged one, so a
        slow link that makes progress is not mistaken for a lossy one.
        """
        start = min(
            (
                sent_at if sent_at < self._newest_acked_sent_at else max(sent_at, self._last_ack_at)
                for sent_at in send_times
            ),
            default=math.inf,
        )
        if start == math.inf or now - self.last_retransmit_at > 2 * _MAX_RETRANSMIT_SECONDS:
            self.reset_backoff()
        timeout = max(MIN_RETRANSMIT_SECONDS * 2 ** min(self.retransmit_count, 4), 3 * rtt)
        return start + min(timeout, _MAX_RETRANSMIT_SECONDS)
