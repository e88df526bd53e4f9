"""Offsets the clocks of a process by the seconds in two files, which it reads on every call.

$CONDUIT_HOME.clock steps the wall clock alone. $CONDUIT_HOME.elapsed advances every clock.
"""

import os
import time


def _read_offset(suffix):
    try:
        with open(os.environ["CONDUIT_HOME"] + suffix) as file:
            return float(file.read())
    except KeyError, FileNotFoundError:
        return 0


def _add_offsets(read_clock, *suffixes):
    return lambda *clock_id: read_clock(*clock_id) + sum(map(_read_offset, suffixes))


time.time = _add_offsets(time.time, ".clock", ".elapsed")
time.monotonic = _add_offsets(time.monotonic, ".elapsed")
time.clock_gettime = _add_offsets(time.clock_gettime, ".elapsed")
