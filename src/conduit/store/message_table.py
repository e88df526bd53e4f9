"""The table `messages`, with its records in memory and their commits."""

import heapq
import math
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from conduit.model import states
from conduit.model.message import AttachmentSet, MessageRecord
from conduit.protocol.storage import RecordKind
from conduit.store.commit_log import Changes, CommitLog, LogFile
from conduit.store.database import Database
from conduit.store.errors import IO_ERRORS, create_damage_error, translate_error
from conduit.store.payload_log import MIN_LOGGED_BYTES, REFERENCE_PREFIX, PayloadLog
from conduit.store.queries import Query
from conduit.store.row_codec import (
    RECORD_COLUMNS,
    Row,
    decode_row,
    encode_fixed_columns,
    encode_mutable_columns,
    encode_route_columns,
)

type _MessageKey = tuple[str, str, str]  # The source node id, the sender and the request id.

_SELECT = f"SELECT {RECORD_COLUMNS} FROM messages"
_FIND = f"{_SELECT} INDEXED BY by_id WHERE source_node_id = ? AND sender = ? AND id = ?"
_FIND_BATCH = (
    f"{_SELECT} INDEXED BY by_id WHERE source_node_id = ? AND sender = ? "
    "AND id IN (SELECT value FROM json_each(?))"
)
_GENERATED_ID_LIMIT = "1"
"""Generated ids are UUIDv7s, so they increase and sort below this. A new one needs no query."""
_PAGE_SIZES = (4, 64)  # The first page is small, since many callers need only one message.
_get_row_id = attrgetter("row_id")


class MessageTable(Database):
    """Keeps one record for each row, and commits changes to them through the commit log."""

    def __init__(
        self,
        db: sqlite3.Connection,
        log_file: LogFile | None = None,
        path: Path | None = None,
        payloads: PayloadLog | None = None,
    ) -> None:
        """Without `log_file`, each commit writes rows. Without `payloads`, a row holds its own."""
        super().__init__(db, path)
        self.payloads = payloads
        self.commit_count = 0
        self.commit_seconds = math.inf
        """The shortest recent commit: about the disk's own part, which no batch can shrink."""
        self._uncommitted: dict[int, MessageRecord] = {}
        self._changes = Changes()  # The inserts and results of `_uncommitted`.
        # The records that differ from the table `messages`, by row id. The keys are of new ones.
        self._unapplied: dict[int, MessageRecord] = {}
        self._unapplied_keys: dict[_MessageKey, MessageRecord] = {}
        # The other records that someone may still hold and change.
        self._loaded: WeakValueDictionary[int, MessageRecord] = WeakValueDictionary()
        try:
            self._commit_log = CommitLog(db, log_file)
        except ValueError as error:
            raise create_damage_error(path, f"its commit log cannot be read: {error}") from None
        self.apply_commit_log()
        self.commit()
        last_deleted = int(self.get_record(RecordKind.COUNTER, "row_id") or 0)
        self._last_row_id: int = max(
            self._get("SELECT max(row_id) FROM messages") or 0, last_deleted
        )
        self._last_applied_id: str = (
            self._get("SELECT max(id) FROM messages WHERE id < ?", _GENERATED_ID_LIMIT) or ""
        )
        self._has_watermarks = bool(self._get("SELECT 1 FROM dedup_watermarks"))

    def close(self, *, is_damaged: bool = False) -> None:
        """Roll back, and refuse further use. A database in memory stays open, to be used again."""
        if is_damaged:
            self._db.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        self._is_closed = True
        with suppress(*IO_ERRORS):
            self._db.rollback()
        self._commit_log.close()
        if self.payloads:
            self.payloads.close()
        if self.path:
            self._db.close()

    # Transactions

    @property
    def is_dirty(self) -> bool:
        return bool(self._uncommitted or self._has_written)

    def require_sync(self) -> None:
        self.sync_required = self.is_dirty

    def commit(self) -> None:
        """Write to the commit log or to the database, but never both, so that it is atomic."""
        started_at, is_dirty = time.monotonic(), self.is_dirty
        if self._has_written or (is_dirty and self._commit_log.is_full):
            self.apply_commit_log()
        try:
            if self.payloads:
                self.payloads.sync()
            if self._has_written or self._is_closed or self._db.in_transaction:
                self._begin().execute("COMMIT")
            if self._uncommitted:
                self._commit_log.append(self._take_changes())
        except IO_ERRORS as error:
            raise translate_error(self.path, error) from None
        if is_dirty:
            self.commit_count += 1
            self.commit_seconds = min(time.monotonic() - started_at, 1.05 * self.commit_seconds)
        self.sync_required = self._has_written = False

    def apply_commit_log(self) -> None:
        """Bring the table `messages` up to date, within the open transaction."""
        if self._commit_log.is_empty and not self._unapplied:
            return
        try:
            self._begin(is_write=True)
            self._commit_log.apply(self._take_changes())
        except IO_ERRORS as error:
            raise translate_error(self.path, error) from None
        for row_id, message in self._unapplied.items():
            # An answered message with nothing left to do is not changed through an old reference.
            if message.state != states.ANSWERED or message.unread_kind or message.pending_item:
                self._loaded[row_id] = message
        generated_ids = [key[2] for key in self._unapplied_keys if key[2] < _GENERATED_ID_LIMIT]
        if generated_ids:
            self._last_applied_id = max(self._last_applied_id, *generated_ids)
        self._unapplied, self._unapplied_keys = {}, {}

    def checkpoint(self) -> None:
        """Fold the logs into the database, at an idle moment, so that no commit has to."""
        if not self.is_dirty:
            self.apply_commit_log()
            self.commit()
            try:
                self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            except IO_ERRORS as error:
                raise translate_error(self.path, error) from None

    def truncate_wal(self) -> bool:
        """Commit, and empty both logs. Return False if a reader still needs SQLite's."""
        self.apply_commit_log()
        self.commit()
        try:
            self._commit_log.erase()
            (timeout,) = self._db.execute("PRAGMA busy_timeout").fetchone()
            self._db.execute("PRAGMA busy_timeout = 0")
            is_busy = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            self._db.execute(f"PRAGMA busy_timeout = {timeout}")
        except IO_ERRORS as error:
            raise translate_error(self.path, error) from None
        return not is_busy

    def _take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        changes.updates = {
            row_id: encode_mutable_columns(message) for row_id, message in self._uncommitted.items()
        }
        self._uncommitted = {}
        return changes

    # Writing messages

    def insert_message(self, message: MessageRecord) -> None:
        message.row_id = self._last_row_id = row_id = self._last_row_id + 1
        envelope, params = message.envelope, message.stored_params or b"null"
        if len(params) >= MIN_LOGGED_BYTES:
            params = message.stored_params = self._log_payload(params)
        self._changes.inserts[row_id] = (*encode_fixed_columns(message), params)
        self._uncommitted[row_id] = self._unapplied[row_id] = message
        self._unapplied_keys[message.source_node_id, envelope.sender, envelope.id] = message
        self.sync_required = True
        if envelope.attachments:
            self._reference_directory(row_id, envelope.attachments)

    def save_message(self, message: MessageRecord, sync: bool = True) -> None:
        self._uncommitted[message.row_id] = self._unapplied[message.row_id] = message
        if sync:
            self.sync_required = True

    def save_route(self, message: MessageRecord) -> None:
        self._changes.routes[message.row_id] = encode_route_columns(message)
        self.save_message(message)

    def allocate_sequence(self) -> int:
        self._last_row_id += 1
        return self._last_row_id

    def save_result(self, message: MessageRecord, result: bytes) -> None:
        if len(result) >= MIN_LOGGED_BYTES:
            result = self._log_payload(result)
        self._changes.results[message.row_id] = message.stored_result = result
        self._uncommitted[message.row_id] = self._unapplied[message.row_id] = message
        if message.reply_attachments:
            self._reference_directory(message.row_id, message.reply_attachments)

    def delete_content(self, message: MessageRecord, retained: MessageRecord | None) -> None:
        """Delete a message's row, or replace it with `retained`, which has no payloads or files."""
        row_id = message.row_id
        self.apply_commit_log()
        self._loaded.pop(row_id, None)
        self.write("DELETE FROM attachment_directories WHERE row_id = ?", (row_id,))
        if retained:
            self.write(
                "UPDATE messages SET params = NULL, result = NULL, size = 0, envelope = ?, "
                "progress = ? WHERE row_id = ?",
                (encode_fixed_columns(retained)[-1], encode_mutable_columns(retained)[-1], row_id),
            )
            return
        self.write("DELETE FROM messages WHERE row_id = ?", (row_id,))
        self.put_record(RecordKind.COUNTER, "row_id", b"%d" % self._last_row_id)
        if message.source_node_id and (inbound := message.inbound):
            stream = (message.source_node_id, message.envelope.sender, message.envelope.recipient)
            self.write(
                "INSERT INTO dedup_watermarks VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET sequence = max(sequence, excluded.sequence)",
                (*stream, inbound.source_boot_id, inbound.sequence),
            )
            self._has_watermarks = True

    def _log_payload(self, payload: bytes) -> bytes:
        try:
            return self.payloads.append(payload) if self.payloads else payload
        except OSError as error:
            raise translate_error(self.path, error) from None

    def _reference_directory(self, row_id: int, attachments: AttachmentSet) -> None:
        self.write(
            "REPLACE INTO attachment_directories VALUES (?, ?)",
            (row_id, attachments.directory_name),
        )

    # Reading messages

    def get_params(self, message: MessageRecord) -> bytes:
        stored = message.stored_params or self.load_stored_payload(message, "params")
        return self.resolve_reference(stored) if stored[:1] == REFERENCE_PREFIX else stored

    def get_result(self, message: MessageRecord) -> bytes:
        stored = message.stored_result or self.load_stored_payload(message, "result")
        return self.resolve_reference(stored) if stored[:1] == REFERENCE_PREFIX else stored

    def load_stored_payload(self, message: MessageRecord, column: str) -> bytes:
        """Return the column `params` or `result`, which may be a reference to the payload log."""
        if column == "result" and message.state != states.ANSWERED:
            return b"null"
        return (
            self._get(f"SELECT {column} FROM messages WHERE row_id = ?", message.row_id) or b"null"
        )

    def resolve_reference(self, reference: bytes) -> bytes:
        assert self.payloads, "only a store with a payload log holds references"
        try:
            return self.payloads.read(reference)
        except OSError as error:
            raise create_damage_error(self.path, f"a payload cannot be read: {error}") from None

    def _load(self, row: Row) -> MessageRecord:
        """Return the one record for `row`, which may be newer than the row."""
        message = self._unapplied.get(row[0]) or self._loaded.get(row[0])
        if message is None:
            try:
                message = self._loaded[row[0]] = decode_row(row)
            except ValueError as error:
                raise create_damage_error(self.path, f"row {row[0]}: {error}") from None
        return message

    def select(self, clause: str, values: Sequence[object]) -> list[MessageRecord]:
        """Return the records that `clause` selects from the table, without the commit log's."""
        return [self._load(row) for row in self.read(f"{_SELECT} {clause}", values)]

    def get_message(self, row_id: int) -> MessageRecord | None:
        message = self._unapplied.get(row_id) or self._loaded.get(row_id)
        return message or next(iter(self.select("WHERE row_id = ?", (row_id,))), None)

    def find_message(
        self, source_node_id: str, sender: str, request_id: str
    ) -> MessageRecord | None:
        key = (source_node_id, sender, request_id)
        if message := self._unapplied_keys.get(key):
            return message
        if self._last_applied_id < request_id < _GENERATED_ID_LIMIT:
            return None
        rows = self.read(_FIND, key)
        return self._load(rows[-1]) if rows else None

    def find_messages(
        self, source_node_id: str, sender: str, request_ids: list[str]
    ) -> dict[str, MessageRecord]:
        matches, last_id = {}, self._last_applied_id
        if old_ids := [id for id in request_ids if id and not last_id < id < _GENERATED_ID_LIMIT]:
            values = (source_node_id, sender, msgspec.json.encode(old_ids).decode())
            matches = {row[1]: self._load(row) for row in self.read(_FIND_BATCH, values)}
        for request_id in request_ids:
            if message := self._unapplied_keys.get((source_node_id, sender, request_id)):
                matches[request_id] = message
        return matches

    def iter_matches(self, query: Query, argument: str, after: int = 0) -> Iterator[MessageRecord]:
        """Yield the messages past row id `after` that match `query`, in row order."""
        matches = query.matches
        unapplied = [message for message in self._unapplied.values() if matches(message, argument)]
        unapplied.sort(key=_get_row_id)
        stored = self._iter_stored(query, argument, after)
        for message in heapq.merge(unapplied, stored, key=_get_row_id):
            if message.row_id > after and matches(message, argument):
                after = message.row_id
                yield message

    def _iter_stored(self, query: Query, argument: str, after: int) -> Iterator[MessageRecord]:
        index = f"INDEXED BY {query.index_name}" if query.index_name else ""
        clause = f"{index} WHERE {query.condition} AND row_id > ?2 ORDER BY row_id LIMIT ?3"
        limit = _PAGE_SIZES[0]
        while True:
            page = self.select(clause, (argument, after, limit))
            yield from page
            if len(page) < limit:
                return
            after, limit = page[-1].row_id, _PAGE_SIZES[1]
