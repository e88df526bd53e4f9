"""Changes that are committed, but not yet applied to the table `messages`.

A message changes several times within milliseconds, and each change to its row would write a page
of every affected index. So a commit that changes only messages is one write to a log file, and
`messages` later receives each row once. An entry starts on a block of its own:

    generation (8) | length (4) | CRC-32 (4) | `Changes`, in MessagePack

The database holds the current generation. The transaction that applies the entries also replaces
it, which retires them all at once, and the file is then overwritten from its start.
"""

import os
import sqlite3
import struct
from itertools import batched
from typing import Protocol
from zlib import crc32

import msgspec
from msgspec import Struct

from conduit.limits import MIB
from conduit.platform.durable_file import BLOCK_BYTES
from conduit.store.row_codec import FIXED_COLUMNS, MUTABLE_COLUMNS, ROUTE_COLUMNS, Row

_HEADER = struct.Struct("<8sII")
_MAX_ENTRY_BYTES = MIB  # Of all entries. Applying this much blocks the node for about 10 ms.
_MAX_FILE_BYTES = 4 * MIB

_COLUMNS = (*FIXED_COLUMNS, "params", *MUTABLE_COLUMNS, "result")
_VALUES = f"({', '.join('?' * len(_COLUMNS))})"
_INSERT = f"INSERT INTO messages ({', '.join(_COLUMNS)}) VALUES {_VALUES}"
_BULK_ROW_COUNT = 32  # Each statement opens every index, so one with many rows is faster.
_BULK_INSERT = _INSERT + f", {_VALUES}" * (_BULK_ROW_COUNT - 1)
_UPDATE = (
    f"UPDATE messages SET {' = ?, '.join(MUTABLE_COLUMNS)} = ?, result = coalesce(?, result) "
    "WHERE row_id = ?"
)
_REROUTE = f"UPDATE messages SET {' = ?, '.join(ROUTE_COLUMNS)} = ? WHERE row_id = ?"


class LogFile(Protocol):
    """The file of a commit log. See `platform.durable_file.DurableFile`."""

    def read(self) -> bytes: ...

    def write(self, offset: int, data: bytes) -> int: ...

    def truncate(self) -> None: ...

    def close(self) -> None: ...


class Changes(Struct, array_like=True):
    """Changes to messages, by row id. The encoded form is one entry of the log."""

    inserts: dict[int, Row] = {}  # FIXED_COLUMNS, and then the params.
    updates: dict[int, Row] = {}  # MUTABLE_COLUMNS. Every inserted row has one too.
    results: dict[int, bytes] = {}
    routes: dict[int, Row] = {}  # ROUTE_COLUMNS.

    def merge(self, later: Changes) -> None:
        self.inserts |= later.inserts
        self.updates |= later.updates
        self.results |= later.results
        self.routes |= later.routes


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Changes).decode


class CommitLog:
    """The log's file, and the merged changes that it holds. The caller owns the transaction."""

    def __init__(self, db: sqlite3.Connection, file: LogFile | None) -> None:
        """Load the entries that an earlier process left. Raises ValueError if one is corrupt.

        Without `file`, the log is always full.
        """
        self._db = db
        self._file = file
        self._changes = Changes()
        (self._generation,) = db.execute("SELECT generation FROM commit_log").fetchone()
        self._offset = self._entry_bytes = 0
        if file:
            self._load_entries(file.read())

    @property
    def is_empty(self) -> bool:
        return not self._offset

    @property
    def is_full(self) -> bool:
        is_over_limit = self._entry_bytes >= _MAX_ENTRY_BYTES or self._offset >= _MAX_FILE_BYTES
        return is_over_limit or not self._file

    def append(self, changes: Changes) -> None:
        """Make `changes` durable. The transaction of the last `apply` must be committed."""
        assert self._file
        entry = _encode(changes)
        header = _HEADER.pack(self._generation, len(entry), crc32(entry))
        self._offset = self._file.write(self._offset, header + entry)
        self._entry_bytes += len(entry)
        self._changes.merge(changes)

    def apply(self, latest: Changes) -> None:
        """Write the logged changes and then `latest` to `messages`, and empty the log."""
        changes, self._changes = self._changes, Changes()
        changes.merge(latest)
        updates, get_result = changes.updates, changes.results.get
        rows = [
            (*fixed, *updates.pop(row_id), get_result(row_id))
            for row_id, fixed in changes.inserts.items()
        ]
        for batch in batched(rows, _BULK_ROW_COUNT, strict=False):
            if len(batch) == _BULK_ROW_COUNT:
                self._db.execute(_BULK_INSERT, [*row for row in batch])
            else:
                self._db.executemany(_INSERT, batch)
        if updates:
            rows = [(*values, get_result(row_id), row_id) for row_id, values in updates.items()]
            self._db.executemany(_UPDATE, rows)
        if changes.routes:
            rows = [(*values, row_id) for row_id, values in changes.routes.items()]
            self._db.executemany(_REROUTE, rows)
        if self._offset:
            self._generation, self._offset, self._entry_bytes = os.urandom(8), 0, 0
            self._db.execute("UPDATE commit_log SET generation = ?", (self._generation,))

    def erase(self) -> None:
        """Remove the retired entries from the disk. The log must be applied and committed."""
        assert self.is_empty
        if self._file:
            self._file.truncate()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _load_entries(self, content: bytes) -> None:
        """Only the last entry can be torn, since each is durable before the next is written."""
        expected_offset = 0
        for offset in range(0, len(content) - _HEADER.size, BLOCK_BYTES):
            generation, length, checksum = _HEADER.unpack_from(content, offset)
            if generation != self._generation:
                continue
            self._offset = _MAX_FILE_BYTES  # Nothing may be appended behind a torn entry.
            if offset != expected_offset:
                raise ValueError(f"the entry at byte {expected_offset} is corrupt")
            end = offset + _HEADER.size + length
            entry = content[offset + _HEADER.size : end]
            if length and crc32(entry) == checksum:
                self._changes.merge(_decode(entry))
                expected_offset = end + -end % BLOCK_BYTES
