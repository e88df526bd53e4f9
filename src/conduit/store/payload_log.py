"""Large params and results, in append-only segment files.

SQLite would write such a payload three times: to the commit log, to its write-ahead log and to the
table. Here it is written once, and its row holds a reference: `@SEGMENT:OFFSET:LENGTH`. JSON text
never begins with `@`.
"""

import os
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from mmap import PAGESIZE
from pathlib import Path

from conduit.limits import KIB, MIB
from conduit.platform.files import start_writeback, sync_directory, sync_file
from conduit.platform.positional_io import read_at, write_at

MIN_LOGGED_BYTES = 16 * KIB
REFERENCE_PREFIX = b"@"
_SEGMENT_BYTES = 32 * MIB
_CACHE_BYTES = 6 * MIB
_WRITEBACK_BYTES = 192 * KIB


def parse_reference(reference: bytes) -> tuple[int, int, int]:
    """Return the segment, offset and length."""
    segment, offset, length = map(int, reference[1:].split(b":"))
    return segment, offset, length


def get_payload_size(stored: bytes) -> int:
    return parse_reference(stored)[2] if stored.startswith(REFERENCE_PREFIX) else len(stored)


def _zero_range(descriptor: int, start: int, stop: int) -> None:
    if start < stop and read_at(descriptor, stop - start, start).strip(b"\0"):
        write_at(descriptor, bytes(stop - start), start)


class PayloadLog:
    """The segments in `directory`. Each process appends to a new one."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.active_segment = max(self._list_segments(), default=0) + 1
        self._descriptor: int | None = None
        self._size = self._writeback_offset = 0
        self._is_dirty = False
        # A payload is usually read once, just after it was written.
        self._recent: dict[bytes, bytes] = {}
        self._recent_bytes = 0

    @property
    def end(self) -> tuple[int, int]:
        """The segment and offset of the next payload."""
        return self.active_segment, self._size

    def append(self, payload: bytes) -> bytes:
        """Write `payload`, which is durable after `sync`, and return its reference."""
        if self._size >= _SEGMENT_BYTES:
            self.sync()
            self.close()
            self.active_segment += 1
            self._size = self._writeback_offset = 0
        if self._descriptor is None:
            self._descriptor = self._create_segment()
        offset, remaining = self._size, memoryview(payload)
        while remaining:
            remaining = remaining[os.write(self._descriptor, remaining) :]
        self._size += len(payload)
        self._is_dirty = True
        if self._size - self._writeback_offset >= _WRITEBACK_BYTES:
            stop = self._size - self._size % PAGESIZE  # The last page is still being filled.
            start_writeback(self._descriptor, self._writeback_offset, stop)
            self._writeback_offset = stop
        reference = b"@%d:%d:%d" % (self.active_segment, offset, len(payload))
        self._recent[reference] = payload
        self._recent_bytes += len(payload)
        while self._recent_bytes > _CACHE_BYTES:
            self._recent_bytes -= len(self._recent.pop(next(iter(self._recent))))
        return reference

    def sync(self) -> None:
        if self._is_dirty and self._descriptor is not None:
            sync_file(self._descriptor)
            self._is_dirty, self._writeback_offset = False, self._size

    def read(self, reference: bytes) -> bytes:
        if payload := self._recent.pop(reference, None):
            self._recent_bytes -= len(payload)
            return payload
        segment, offset, length = parse_reference(reference)
        if segment == self.active_segment and self._descriptor is not None:
            return read_at(self._descriptor, length, offset)
        return self.read_from_file(reference)

    def read_from_file(self, reference: bytes) -> bytes:
        """Like `read`, but it uses no shared descriptor, so any thread may call it."""
        segment, offset, length = parse_reference(reference)
        with self.get_path(segment).open("rb", buffering=0) as file:
            payload = read_at(file.fileno(), length, offset)
        if len(payload) != length:
            raise OSError(f"{self.get_path(segment)} is truncated")
        return payload

    def delete_segments(self, referenced: Container[int], below: int) -> None:
        """Delete the segments numbered under `below` that are not `referenced`. Thread-safe."""
        for segment in self._list_segments():
            if segment < below and segment not in referenced:
                self.get_path(segment).unlink(missing_ok=True)

    def erase(self, references: Iterable[bytes]) -> None:
        """Overwrite payloads with zeros, once their deletion is committed. Thread-safe."""
        for segment, offset, length in map(parse_reference, references):
            with suppress(FileNotFoundError), self.get_path(segment).open("r+b") as file:
                write_at(file.fileno(), bytes(length), offset)
                sync_file(file.fileno())

    def erase_unreferenced(self, references: Iterable[bytes], end: tuple[int, int]) -> None:
        """Durably zero all that precedes `end` and is not in `references`. Thread-safe.

        That includes a payload whose transaction a crash undid, to which no row ever referred.
        """
        extents: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for segment, offset, length in map(parse_reference, references):
            extents[segment].append((offset, offset + length))
        for segment in self._list_segments():
            if segment <= end[0]:
                with self.get_path(segment).open("r+b", buffering=0) as file:
                    size = end[1] if segment == end[0] else file.seek(0, os.SEEK_END)
                    gap_start = 0
                    for start, stop in sorted([*extents[segment], (size, size)]):
                        _zero_range(file.fileno(), gap_start, min(start, size))
                        gap_start = stop
                    sync_file(file.fileno())

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _create_segment(self) -> int:
        self._directory.mkdir(0o700, exist_ok=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        descriptor = os.open(self.get_path(self.active_segment), flags, 0o600)
        sync_directory(self._directory)
        sync_directory(self._directory.parent)
        return descriptor

    def _list_segments(self) -> list[int]:
        return [int(path.stem) for path in self._directory.glob("*.log") if path.stem.isdecimal()]

    def get_path(self, segment: int) -> Path:
        return self._directory / f"{segment}.log"
