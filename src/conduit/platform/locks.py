"""Advisory file locks. The kernel releases one when the last process that holds it exits.

The CLI imports this module on every run, so it uses only the standard library.
"""

import os
lazy import fcntl

from conduit.platform.clocks import get_boot_id


def acquire_lock(path: str, *, wait: bool) -> int | None:
    """Return a descriptor that holds the exclusive lock on `path` until it is closed.

    Without `wait`, return None if another process holds the lock.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BaseException as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor


def wait_for_lock(path: str) -> int:
    """Block until the exclusive lock on `path` is acquired, and return its descriptor."""
    descriptor = acquire_lock(path, wait=True)
    assert descriptor is not None
    return descriptor


def is_lock_released(path: str, *, wait: bool) -> bool:
    """Return whether `path` exists and is unlocked. Concurrent callers do not block each other."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
    except FileNotFoundError, BlockingIOError:
        return False
    return True


class LockHolder:
    """The process that a lock file names. It tells a local holder from one on another machine."""

    def __init__(self, hostname: str, boot_id: str, pid: int) -> None:
        self.hostname = hostname
        self.boot_id = boot_id
        self.pid = pid

    @property
    def is_on_another_host(self) -> bool:
        """False for a container on this kernel, and for this machine before it rebooted."""
        is_same_boot = bool(self.boot_id) and self.boot_id == get_boot_id()
        return not is_same_boot and self.hostname != os.uname().nodename

    @property
    def is_running_locally(self) -> bool:
        if self.is_on_another_host or self.boot_id != get_boot_id():
            return False
        try:
            os.kill(self.pid, 0)
        except OSError:
            return False
        return True


def record_lock_holder(descriptor: int) -> None:
    """Write this process's identity to the lock file that `descriptor` holds."""
    record = f"{os.uname().nodename}\n{get_boot_id()}\n{os.getpid()}\n".encode()
    try:
        os.pwrite(descriptor, record, 0)
        os.ftruncate(descriptor, len(record))
    except OSError:
        return  # The record only improves an error message, so a full disk must not be fatal.


def read_lock_holder(path: str) -> LockHolder | None:
    """Return the last process that called `record_lock_holder` on `path`, if any did."""
    try:
        with open(path, encoding="utf-8") as file:
            hostname, boot_id, pid = file.read().splitlines()
        return LockHolder(hostname, boot_id, int(pid))
    except OSError, ValueError:
        return None
