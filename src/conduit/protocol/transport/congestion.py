"""Congestion control for bulk data to one peer.

A broker enforces its limits in one of two ways. If it stops reading, delay grows, and the window
shrinks until the queue is short. If it drops the excess, the loss starts pacing. Its token bucket
is empty at each loss, so the bytes that arrive between two losses measure its rate.

A timeout cannot distinguish a slow path from a loss. So when acknowledgements stall, the sender
sends a small `LossProbe` and no data. Paths deliver in order, so if the probe is acknowledged
before the data that preceded it, that data was lost.
"""

import math
from collections import deque

from conduit import limits
from conduit.protocol.clock import Clock
from conduit.protocol.transport.window import WINDOW_BYTES
from conduit.protocol.wire.items import LossProbe, LossProbeAck

BULK_BYTES = 16 * limits.KIB
"""With less than this in flight, only the retransmission timer applies."""

MIN_WINDOW_BYTES = 2 * limits.FRAME_BYTES
_TARGET_DELAY_SECONDS = 2.0
_MIN_PROBE_DELAY_SECONDS = 0.2
_SLOWEST_BYTES_PER_SECOND = 16 * limits.KIB
_INITIAL_FRAMES_PER_SECOND = 8
_MAX_PACED_BYTES_PER_SECOND = 256 * limits.MIB
_MIN_LOSS_INTERVAL_SECONDS = 1.0
_MAX_LOSS_INTERVAL_SECONDS = 30.0


class Pacer:
    """The sending rate after a loss, which increases until the next loss."""

    def __init__(self, now: float, rate: float, *, is_measured: bool) -> None:
        self._started_at = self.next_send_at = now
        self._initial_rate = max(rate, _SLOWEST_BYTES_PER_SECOND)
        self._is_measured = is_measured

    def get_rate(self, now: float) -> float:
        """Return bytes per second. A measured rate is held for a while, and a guess is not."""
        elapsed = min(now - self._started_at, 100.0)
        exponent = (0.05 * elapsed + (elapsed / 8) ** 2) if self._is_measured else 2 * elapsed
        return self._initial_rate * math.exp2(exponent)

    def record_sent(self, byte_count: int, now: float) -> None:
        interval = byte_count / self.get_rate(now)
        # A timer that fired late is made up for, by up to one interval.
        self.next_send_at = max(self.next_send_at, now - interval) + interval


class CongestionController:
    """Decides how many bytes may be in flight, and when a stall is a loss."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.window_bytes = MIN_WINDOW_BYTES
        self.in_flight_bytes = 0
        self._pacer: Pacer | None = None
        self._losses: deque[tuple[float, int]] = deque(maxlen=4)  # With `received_bytes`.
        self._smoothed_delay = 0.0
        self._acked_bytes = self._acked_bytes_at_loss = 0
        # For each send: `_acked_bytes` once it is acknowledged, its time, and the bytes in flight.
        self._sends: deque[tuple[int, float, int]] = deque()
        self._probe_at = math.inf
        self._probe_count = 0
        self._last_probe_id = 0
        self._first_valid_probe_id = 1

    @property
    def paced_until(self) -> float:
        return self._pacer.next_send_at if self._pacer else -math.inf

    @property
    def timeout_extension(self) -> float:
        """The seconds that the slowest supported path needs for a frame in flight, or paced."""
        is_paced = self.paced_until > self._clock.now
        byte_count = limits.FRAME_BYTES if is_paced else self.in_flight_bytes
        return min(byte_count, limits.FRAME_BYTES) / _SLOWEST_BYTES_PER_SECOND

    def get_pacing_budget(self, frame_size: int) -> int:
        """Return how many more bytes the pacing rate allows now."""
        pacer, now = self._pacer, self._clock.now
        if pacer is None or (rate := pacer.get_rate(now)) > _MAX_PACED_BYTES_PER_SECOND:
            self._pacer = None
            return WINDOW_BYTES
        if now < pacer.next_send_at:
            self._clock.schedule_timer(pacer.next_send_at)
            return 0
        return max(frame_size, int(rate * 0.005))  # Timers are not more precise.

    def update_in_flight(self, in_flight_bytes: int) -> None:
        """An increase since the last call counts as sent, and a decrease as acknowledged."""
        change, now = in_flight_bytes - self.in_flight_bytes, self._clock.now
        was_bulk, self.in_flight_bytes = self.in_flight_bytes >= BULK_BYTES, in_flight_bytes
        if change < 0:
            self._record_ack(-change, now)
        elif change > 0:
            self._sends.append((self._acked_bytes + in_flight_bytes, now, in_flight_bytes))
            if self._pacer:
                self._pacer.record_sent(change, now)
        if change < 0 or not was_bulk:
            self._restart_probe_timer(now)

    def take_probe(self) -> LossProbe | None:
        """Return a probe if acknowledgements have stalled, and schedule the next."""
        now = self._clock.now
        if now < self._probe_at:
            self._clock.schedule_timer(self._probe_at)
            return None
        self._probe_count += 1
        self._last_probe_id += 1
        self._probe_at = now + self._get_probe_delay() * 2 ** min(self._probe_count - 1, 5)
        self._clock.schedule_timer(self._probe_at)
        return LossProbe(self._last_probe_id)

    def handle_probe_ack(self, ack: LossProbeAck, frame_size: int) -> bool:
        """Return whether `ack` shows a loss. The caller must then retransmit."""
        if not self._first_valid_probe_id <= ack.probe_id <= self._last_probe_id:
            return False
        now = self._clock.now
        # Each is a lower bound, since the bucket may have overflowed in between.
        measured_rates = [
            (ack.received_bytes - received_bytes) / (now - lost_at)
            for lost_at, received_bytes in self._losses
            if _MIN_LOSS_INTERVAL_SECONDS < now - lost_at < _MAX_LOSS_INTERVAL_SECONDS
        ]
        rate = max(measured_rates, default=_INITIAL_FRAMES_PER_SECOND * frame_size)
        if self._pacer and (not measured_rates or self._acked_bytes == self._acked_bytes_at_loss):
            rate = min(rate, self._pacer.get_rate(now) / 2)
        self._acked_bytes_at_loss = self._acked_bytes
        self._pacer = Pacer(now, rate, is_measured=bool(measured_rates))
        self._pacer.record_sent(frame_size, now)  # The probe used the bucket's first token.
        if not self._losses or now - self._losses[-1][0] > _MIN_LOSS_INTERVAL_SECONDS:
            self._losses.append((now, ack.received_bytes))
        return True

    def reset_in_flight(self) -> None:
        """Everything in flight is being retransmitted."""
        self.window_bytes, self.in_flight_bytes = MIN_WINDOW_BYTES, 0
        self._sends.clear()
        self._restart_probe_timer(self._clock.now)

    def reset_path(self) -> None:
        """The path has changed, so no measurement applies."""
        self._pacer, self._smoothed_delay = None, 0.0
        self._losses.clear()
        self.reset_in_flight()

    def _record_ack(self, byte_count: int, now: float) -> None:
        self._acked_bytes += byte_count
        while self._sends and self._sends[0][0] <= self._acked_bytes:
            _, sent_at, in_flight_bytes = self._sends.popleft()
            delay = now - sent_at
            self._smoothed_delay += (delay - self._smoothed_delay) / 4
            if delay > _TARGET_DELAY_SECONDS:
                size = int(in_flight_bytes * _TARGET_DELAY_SECONDS / delay)
                self.window_bytes = max(min(size, self.window_bytes), MIN_WINDOW_BYTES)
            elif delay < _TARGET_DELAY_SECONDS / 2:
                self.window_bytes = min(max(2 * in_flight_bytes, self.window_bytes), WINDOW_BYTES)

    def _restart_probe_timer(self, now: float) -> None:
        self._probe_count, self._first_valid_probe_id = 0, self._last_probe_id + 1
        if self.in_flight_bytes < BULK_BYTES:
            self._probe_at = math.inf
        else:
            self._probe_at = now + self._get_probe_delay()
            self._clock.schedule_timer(self._probe_at)

    def _get_probe_delay(self) -> float:
        return max(2 * self._smoothed_delay, _MIN_PROBE_DELAY_SECONDS)
