"""A file of whole blocks, each write of which is on the disk when it returns."""

import errno
import fcntl
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

from conduit.platform.files import sync_directory, sync_file

BLOCK_BYTES = 4096
"""A torn write damages no other block, and direct I/O requires this alignment."""

_BUFFER_BYTES = 256 * BLOCK_BYTES


class DurableFile:
    """Bypasses the page cache where the file system allows it, which makes a write cheaper."""

    def __init__(self, path: Path) -> None:
        """Open or create the file."""
        self._path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        sync_directory(path.parent)
        self._buffer = memoryview(mmap.mmap(-1, _BUFFER_BYTES))  # Aligned to a page.
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)

    def read(self) -> bytes:
        return self._path.read_bytes()

    def write(self, offset: int, data: bytes) -> int:
        """Write `data` at a block's `offset`, padded with zeros. Return the next block's offset."""
        for start in range(0, len(data), _BUFFER_BYTES):
            part = data[start : start + _BUFFER_BYTES]
            size = len(part) + -len(part) % BLOCK_BYTES
            self._buffer[:size] = part.ljust(size, b"\0")
            if os.pwrite(self._descriptor, self._buffer[:size], offset) < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            offset += size
        sync_file(self._descriptor)
        return offset

    def truncate(self) -> None:
        os.ftruncate(self._descriptor, 0)
        sync_file(self._descriptor)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
