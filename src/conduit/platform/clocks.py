"""A clock that neither steps nor pauses, and the boot that it counts from."""

import time
from functools import partial

# On Linux, CLOCK_MONOTONIC pauses during suspend. On macOS it does not.
get_uptime = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
"""Return the seconds since boot, including time spent suspended."""


def get_boot_id() -> str:
    """Return Linux's random id of this boot, or "" on a system that has none."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            return file.read().strip()
    except OSError:
        return ""
