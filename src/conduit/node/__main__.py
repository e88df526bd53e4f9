"""Runs the node of CONDUIT_HOME: in the foreground, or with --detach as a daemon.

With --detach, stdout closes once the node listens, after one JSON error if it cannot start.
With --foreground SECONDS [START_LOCK FOREGROUND_LOCK], it logs to stderr too, and drains for up to
SECONDS after a signal. The locks are inherited descriptors: it releases the first once it listens,
and holds the second until it exits.
"""

# Most imports are lazy, so that `daemonize` forks a small process.
import gc
import os
import sys
lazy import json
lazy import logging
lazy from functools import partial
lazy from logging.handlers import RotatingFileHandler

from conduit.errors import ConduitError, ErrorCode, StorageError
from conduit.platform.spawning import (
    close_output,
    daemonize,
    raise_open_file_limit,
    restrict_new_files,
)
lazy from conduit.home import Home
lazy from conduit.node.daemon import run_daemon
lazy from conduit.platform.event_loop import run_event_loop
lazy from conduit.platform.locks import acquire_lock, record_lock_holder

_RESTART_STATUS = 75  # EX_TEMPFAIL of sysexits.h.


def main() -> int:
    """Run the daemon unless another holds the home's lock, and return the exit status."""
    gc.disable()  # Until the modules are loaded.
    is_detached = "--detach" in sys.argv
    if is_detached:
        daemonize()
    restrict_new_files()
    try:
        home = Home()
        home.create()
        os.chdir("/")
        if "--foreground" in sys.argv:
            seconds, *locks = sys.argv[sys.argv.index("--foreground") + 1 :]
            return _run_in_foreground(home, float(seconds), list(map(int, locks)))
        lock = acquire_lock(home.node_lock, wait=False)
        if lock is not None:
            record_lock_holder(lock)
            _configure_process(home)
            run_event_loop(run_daemon(home, close_output if is_detached else None))
        return 0
    except OSError as cause:
        error = ConduitError(ErrorCode.NODE_FAILED, f"The node cannot run: {cause}.")
    except StorageError as cause:
        error = cause.error
    except ConduitError as cause:
        error = cause
    if is_detached:
        print(json.dumps(error.as_json()), flush=True)
    else:
        print(f"conduit: {error}", file=sys.stderr)
    return 1


def _run_in_foreground(home: Home, drain_seconds: float, inherited_locks: list[int]) -> int:
    """Return the exit status, which asks for a restart if another node has replaced this one."""
    for descriptor in inherited_locks:
        os.set_inheritable(descriptor, False)
    lock = acquire_lock(home.node_lock, wait=False)
    if lock is None:
        cause = f"Another process holds {home.node_lock}."
        raise ConduitError(ErrorCode.NODE_FAILED, cause, hint="Stop it first: conduit down")
    record_lock_holder(lock)
    _configure_process(home, logging.StreamHandler())
    on_ready = partial(os.close, inherited_locks[0]) if inherited_locks else None
    was_replaced = run_event_loop(run_daemon(home, on_ready, drain_seconds))
    return _RESTART_STATUS if was_replaced else 0


def _configure_process(home: Home, *log_handlers: logging.Handler) -> None:
    log = RotatingFileHandler(home.log, maxBytes=1_000_000, backupCount=1, encoding="utf-8")
    logging.basicConfig(
        handlers=[log, *log_handlers], level=logging.WARNING, format="%(asctime)s %(message)s"
    )
    logging.getLogger("conduit").setLevel(logging.INFO)
    logging.raiseExceptions = False  # A full disk is reported where it matters.
    raise_open_file_limit()
    gc.set_threshold(20_000, 20, 20)
    sys.setswitchinterval(0.001)  # The file thread needs the interpreter briefly, and often.
    # Once glibc has freed a block this large, it keeps as much between frames. Otherwise it gives
    # each frame's memory back to the kernel, and faults it in again for the next.
    bytes(4 << 20)


if __name__ == "__main__":
    sys.exit(main())
