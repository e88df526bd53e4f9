"""File ownership, permissions and durability."""

import os
import stat
import sys
lazy import fcntl


def is_owned_by_another_user(path: str) -> bool:
    return os.path.exists(path) and os.stat(path).st_uid != os.getuid()


def create_private_directory(path: str) -> bool:
    """Create `path` with mode 0700. Return False if it is another user's, or is a symlink."""
    os.makedirs(path, 0o700, exist_ok=True)
    status = os.lstat(path)
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        return False
    if status.st_mode & 0o077:
        os.chmod(path, 0o700)
    return True


def sync_file(descriptor: int) -> None:
    """Make a file's content and size durable. On macOS, fsync alone leaves them in a cache."""
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


def start_writeback(descriptor: int, start: int, stop: int) -> None:
    """Begin writing a range to the disk, so that a later `sync_file` has less to wait for."""
    if sys.platform == "linux":  # This advice evicts no page that is dirty or being written.
        os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)


def sync_directory(path: str | os.PathLike[str]) -> None:
    """Make the entries of the directory `path` durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
