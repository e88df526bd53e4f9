"""Whether a peer is alive, its round-trip time, and the offset of its clock.

Every frame echoes the recipient's own node time. That dates the frame by a clock that the
recipient trusts, so a stored or replayed frame never counts as a sign of life.
"""

import math

from conduit.protocol.clock import Clock
from conduit.protocol.wire.items import Header

KEEPALIVE_SECONDS = 10.0
PEER_TIMEOUT_SECONDS = 25.0
_MAX_FRESH_AGE_SECONDS = 20.0
_MAX_DRIFT_SECONDS = 2.0
_CLONE_MEMORY_SECONDS = 60.0
_OFFSET_SAMPLE_SECONDS = 60.0
_MAX_RETIRED_BOOTS = 16


class LivenessTracker:
    """What the headers of one peer's frames show. All times are in this node's node time."""

    def __init__(self, clock: Clock, clock_offset: float | None) -> None:
        self._clock = clock
        self.alive_at = -math.inf
        """The latest time at which the peer provably ran."""
        self.last_received_at = -math.inf
        self.rtt = 0.0
        self.boot_id = 0
        """Of the last fresh frame."""
        self._clock_offset = clock_offset
        self._offset_error = math.inf
        self._offset_measured_at = -math.inf
        self._last_header: Header | None = None
        self._cloned_until = -math.inf
        self._boot_seen_at = clock.now  # A frame from an earlier pairing is not fresh.
        self._retired_boots: dict[int, float] = {}

    @property
    def is_cloned(self) -> bool:
        """Whether two machines were recently heard with the peer's key."""
        return self._cloned_until > self._clock.now

    @property
    def clock_offset(self) -> float:
        """The peer's node time minus this node's. Until measured, system clocks count as equal."""
        return self._get_skew() if self._clock_offset is None else self._clock_offset

    @property
    def unix_offset(self) -> float:
        """The peer's Unix time minus this node's."""
        return self.clock_offset - self._get_skew()

    def get_echo(self) -> tuple[int, float]:
        """Return `echoed_boot_id` and `echoed_node_time` for a frame to the peer."""
        if header := self._last_header:
            return header.boot_id, header.node_time + (self._clock.now - self.last_received_at)
        return 0, 0.0

    def process_header(self, header: Header, own_boot_id: int) -> bool:
        """Return whether the frame is fresh, which shows that the peer is running now."""
        last, now = self._last_header, self._clock.now
        if last and header.boot_id == last.boot_id and header.node_time < last.node_time:
            return False
        self._last_header, self.last_received_at = header, now
        created_at = header.echoed_node_time  # At the earliest.
        age = now - created_at
        if header.echoed_boot_id != own_boot_id:
            return False
        if not -_MAX_DRIFT_SECONDS < age < _MAX_FRESH_AGE_SECONDS:
            return False
        if header.boot_id != self.boot_id and not self._accept_restart(header.boot_id, created_at):
            return False
        self.rtt = rtt = max(age, 0.0)
        self.alive_at = max(self.alive_at, now - rtt)
        self._add_offset_sample(header.node_time + rtt / 2 - now, rtt / 2)
        return True

    def _get_skew(self) -> float:
        """Return what `clock_offset` would be if the two system clocks agreed."""
        header, clock = self._last_header, self._clock
        if header is None:
            return 0.0
        return (header.node_time - header.unix_time) - (clock.now - clock.unix_time)

    def _accept_restart(self, boot_id: int, created_at: float) -> bool:
        now = self._clock.now
        if created_at < self._boot_seen_at:
            return False  # It may be a delayed frame from before the current boot.
        if boot_id in self._retired_boots:
            if created_at < self._retired_boots[boot_id] + _MAX_DRIFT_SECONDS:
                return False
            self._cloned_until = now + _CLONE_MEMORY_SECONDS  # A boot that ended is still sending.
        self._retired_boots[self.boot_id] = now
        if len(self._retired_boots) > _MAX_RETIRED_BOOTS:
            del self._retired_boots[next(iter(self._retired_boots))]
        self.boot_id, self._boot_seen_at = boot_id, now
        return True

    def _add_offset_sample(self, offset: float, error: float) -> None:
        """Keep the most precise recent sample, unless the new one contradicts it."""
        now = self._clock.now
        if (
            error <= self._offset_error
            or now - self._offset_measured_at > _OFFSET_SAMPLE_SECONDS
            or abs(offset - self.clock_offset) > error + self._offset_error
        ):
            self._clock_offset, self._offset_error, self._offset_measured_at = offset, error, now
