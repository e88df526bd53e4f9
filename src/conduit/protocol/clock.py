"""Node time: the clock of every deadline, which setting the system clock does not change."""

import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from conduit.protocol.storage import RecordKind, Storage

_STEP_THRESHOLD_SECONDS = 1.0
_MAX_ANCHOR_AGE_SECONDS = 600.0


class SystemClocks(NamedTuple):
    """The operating system's clocks."""

    get_uptime: Callable[[], float]  # Monotonic, and it includes suspension.
    get_unix_time: Callable[[], float]
    boot_id: str  # Identifies the boot that `get_uptime` counts from. Empty if unknown.


class _Anchor(msgspec.Struct, array_like=True):
    """Simultaneous readings of the clocks, from which a later engine continues node time."""

    boot_id: str
    uptime: float
    unix_time: float
    node_time: float
    unmeasured_seconds: float


class Clock:
    """Node time starts at the Unix time, and then advances with the system's uptime.

    Across a reboot, only the system clock says how long the machine was off. That interval counts
    for deadlines. It does not count for retention, so that a wrong clock deletes nothing.
    """

    def __init__(self, system: SystemClocks, storage: Storage) -> None:
        self._system = system
        self._storage = storage
        uptime, self.unix_time = system.get_uptime(), system.get_unix_time()
        record = storage.get_record(RecordKind.CLOCK, "anchor")
        anchor = msgspec.msgpack.decode(record, type=_Anchor) if record else None
        self._unmeasured_seconds = anchor.unmeasured_seconds if anchor else 0.0
        if anchor is None:
            self.now = self.unix_time
        elif system.boot_id and system.boot_id == anchor.boot_id and uptime >= anchor.uptime:
            self.now = anchor.node_time + uptime - anchor.uptime
        else:
            downtime = max(self.unix_time - anchor.unix_time, 0)
            self.now = anchor.node_time + downtime
            self._unmeasured_seconds += downtime
        self._uptime_offset = self.now - uptime
        self.retention_time = self.now - self._unmeasured_seconds
        self.next_deadline = -math.inf
        self.save_anchor()

    def refresh(self) -> None:
        """Read the system's clocks. The attributes keep their values until the next call."""
        self.now = now = self._system.get_uptime() + self._uptime_offset
        self.unix_time = self._system.get_unix_time()
        self.retention_time = now - self._unmeasured_seconds

    def was_set(self) -> bool:
        """Return whether the system clock was stepped since the last `save_anchor`."""
        return abs(self.unix_time - self.now - self._unix_offset) > _STEP_THRESHOLD_SECONDS

    def is_anchor_stale(self) -> bool:
        """After a reboot, the time since the last `save_anchor` does not count for retention."""
        return self.now - self._anchored_at > _MAX_ANCHOR_AGE_SECONDS

    def save_anchor(self) -> None:
        self._unix_offset, self._anchored_at = self.unix_time - self.now, self.now
        anchor = _Anchor(
            self._system.boot_id,
            self.now - self._uptime_offset,
            self.unix_time,
            self.now,
            self._unmeasured_seconds,
        )
        self._storage.put_record(RecordKind.CLOCK, "anchor", msgspec.msgpack.encode(anchor))

    def schedule_timer(self, deadline: float) -> None:
        """Have the engine's timer handlers run at the node time `deadline`, or earlier."""
        if deadline < self.next_deadline:
            self.next_deadline = deadline

    def take_due_timer(self) -> bool:
        """Return whether the timer is due. If so it is cleared, and each handler sets it again."""
        if self.next_deadline > self.now:
            return False
        self.next_deadline = math.inf
        return True
