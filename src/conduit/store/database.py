"""One SQLite connection, its open transaction and the table `records`."""

import sqlite3
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from conduit.protocol.storage import RecordKind
from conduit.store.errors import IO_ERRORS, translate_error


class Database:
    """Runs statements, and translates their errors to `StorageError`."""

    def __init__(self, db: sqlite3.Connection, path: Path | None) -> None:
        self.path = path
        self.sync_required = False
        self._db = db
        self._is_closed = False
        self._has_written = False  # The open transaction holds a write.

    def _begin(self, *, is_write: bool = False) -> sqlite3.Connection:
        """Open the transaction. Reads join it too, which saves four locking calls for each."""
        if self._is_closed:
            raise sqlite3.OperationalError("the storage is closed")
        if not self._db.in_transaction:
            if self._has_written:  # SQLite rolled back after an error.
                raise sqlite3.OperationalError("an earlier write failed")
            self._db.execute("BEGIN")
        self._has_written |= is_write
        return self._db

    def read(self, query: str, values: Sequence[object] = ()) -> list[Any]:
        """Run a query. For the other modules of this package."""
        try:
            db = self._db if self._db.in_transaction else self._begin()
            return db.execute(query, values).fetchall()
        except IO_ERRORS as error:
            raise translate_error(self.path, error) from None

    def try_read(
        self, query: str, values: Mapping[str, object], max_steps: int
    ) -> list[Any] | None:
        """Like `read`, but stop and return None within `max_steps` SQLite instructions."""
        try:
            db = self._begin()
            # A cached statement keeps its count, so the first call may come early. It returns 0.
            db.set_progress_handler(count().__next__, max_steps // 2)
            try:
                return db.execute(query, values).fetchall()
            finally:
                db.set_progress_handler(None, 0)
        except IO_ERRORS as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_INTERRUPT":
                return None  # Interrupting a SELECT leaves the transaction open.
            raise translate_error(self.path, error) from None

    def write(self, statement: str, values: Sequence[object] = ()) -> None:
        """Run a statement in the open transaction. For the other modules of this package."""
        try:
            self._begin(is_write=True).execute(statement, values)
        except IO_ERRORS as error:
            raise translate_error(self.path, error) from None
        self.sync_required = True

    def _get(self, query: str, *values: object) -> Any:
        rows = self.read(f"{query} LIMIT 1", values)
        return rows[0][0] if rows else None

    # Records

    def get_records(self, kind: RecordKind, prefix: str = "") -> dict[str, bytes]:
        query = (
            "SELECT key, value FROM records WHERE kind = ?1 AND key >= ?2 "
            "AND key < ?2 || char(1114111) ORDER BY rowid"
        )
        return dict(self.read(query, (kind, prefix)))

    def get_record(self, kind: RecordKind, key: str) -> bytes | None:
        value: bytes | None = self._get(
            "SELECT value FROM records WHERE kind = ? AND key = ?", kind, key
        )
        return value

    def put_record(self, kind: RecordKind, key: str, value: bytes | None) -> None:
        if value is None:
            self.write("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
        else:
            upsert = "INSERT INTO records VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3"
            self.write(upsert, (kind, key, value))
