"""The protocol's `Storage`, in SQLite."""

import heapq
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from operator import attrgetter
from pathlib import Path

from conduit.model.message import MessageRecord, PendingItem
from conduit.model.names import POOL_PREFIX
from conduit.platform.durable_file import DurableFile
from conduit.store import queries, schema
from conduit.store.errors import IO_ERRORS, translate_error
from conduit.store.message_query import MessageQuery, StatementBuilder
from conduit.store.message_table import MessageTable
from conduit.store.payload_log import MIN_LOGGED_BYTES, PayloadLog
from conduit.store.row_codec import RECORD_COLUMNS

_MAX_BLOCKING_QUERY_STEPS = 40_000  # About a millisecond, or a few thousand rows.
_SELECT_WITH_PAYLOADS = (
    f"SELECT iif(length(params) < {MIN_LOGGED_BYTES}, params, NULL), "
    f"iif(state = 'answered' AND length(result) < {MIN_LOGGED_BYTES}, result, NULL), "
    f"{RECORD_COLUMNS} FROM messages WHERE row_id IN (SELECT value FROM json_each(?))"
)


class SqliteStorage(MessageTable):
    """One engine's storage, with its named queries.

    After `close`, whatever was not committed is lost, as in a crash.
    """

    @classmethod
    def open(cls, path: Path) -> SqliteStorage:
        """Open or create the store at `path`, and migrate it to the current format."""
        try:
            with ExitStack() as stack:
                db = stack.enter_context(closing(schema.connect(path)))
                log_file = stack.enter_context(closing(DurableFile(Path(f"{path}-commits"))))
                storage = cls(db, log_file, path, PayloadLog(path.with_name("payloads")))
                storage.checkpoint()  # The last process may have died before an fsync.
                stack.pop_all()
        except IO_ERRORS as error:
            raise translate_error(path, error) from None
        return storage

    def try_search(self, query: MessageQuery, node_names: Mapping[str, str]) -> list[int] | None:
        """Return what `HistoryReader.search` would, or None if that needs a thread."""
        if query.search:
            return None
        self.apply_commit_log()
        builder = StatementBuilder(query, node_names, [])
        rows = self.try_read(builder.build(""), builder.values, _MAX_BLOCKING_QUERY_STEPS)
        return None if rows is None else sorted(row_id for (row_id,) in rows)

    def load_messages(self, row_ids: Sequence[int]) -> list[MessageRecord | None]:
        """Like `get_message` for each of `row_ids`, in one query that also loads small payloads."""
        messages = {key: self._unapplied.get(key) or self._loaded.get(key) for key in row_ids}
        missing_ids = [row_id for row_id, message in messages.items() if message is None]
        for row in self.read(_SELECT_WITH_PAYLOADS, (json.dumps(missing_ids),)):
            message = messages[row[2]] = self._load(row[2:])
            message.stored_params, message.stored_result = row[:2]
        return [messages[row_id] for row_id in row_ids]

    def list_messages_with_id(self, request_id: str) -> list[MessageRecord]:
        return list(self.iter_matches(queries.WITH_ID, request_id))

    def iter_unread_requests(self, mailbox: str, after: int = 0) -> Iterator[MessageRecord]:
        return self.iter_matches(queries.UNREAD_REQUESTS, mailbox, after)

    def iter_unread_replies(self, mailbox: str) -> Iterator[MessageRecord]:
        return self.iter_matches(queries.UNREAD_REPLIES, mailbox)

    def iter_bridge_replies(self, bridge: str) -> Iterator[MessageRecord]:
        return self.iter_matches(queries.BRIDGE_REPLIES, bridge)

    def iter_unanswered(self, mailbox: str) -> Iterator[MessageRecord]:
        return self.iter_matches(queries.UNANSWERED, mailbox)

    def iter_assigned(self) -> Iterator[MessageRecord]:
        return self.iter_matches(queries.ASSIGNED, "")

    def iter_unfinished(self, node_id: str) -> Iterator[MessageRecord]:
        return self.iter_matches(queries.UNFINISHED, node_id)

    def iter_chain(self, chain: str) -> Iterator[MessageRecord]:
        return self.iter_matches(queries.IN_CHAIN, chain)

    def iter_thread(self, thread: str) -> Iterator[MessageRecord]:
        return self.iter_matches(queries.IN_THREAD, thread)

    def list_expiring(self, limit: int) -> list[MessageRecord]:
        # Each unapplied record can make one selected row stale.
        clause = "WHERE expires_at > 0 ORDER BY expires_at LIMIT ?"
        stored = self.select(clause, (limit + len(self._unapplied),))
        candidates = {message.row_id: message for message in stored} | self._unapplied
        expiring = (message for message in candidates.values() if message.expires_at)
        return heapq.nsmallest(limit, expiring, key=attrgetter("expires_at", "row_id"))

    def iter_unread_keys(self, mailbox: str) -> Iterator[tuple[int, str, str]]:
        unapplied = [
            (row_id, message.source_node_id, message.envelope.sender)
            for row_id, message in self._unapplied.items()
            if queries.UNREAD_REQUESTS.matches(message, mailbox)
        ]
        return heapq.merge(sorted(unapplied), self._iter_stored_unread_keys(mailbox))

    def _iter_stored_unread_keys(self, mailbox: str) -> Iterator[tuple[int, str, str]]:
        statement = (
            "SELECT row_id, source_node_id, sender FROM messages INDEXED BY unread_requests "
            f"WHERE {queries.UNREAD_REQUESTS.condition} AND row_id > ?2 ORDER BY row_id LIMIT 10000"
        )
        after = 0
        while page := self.read(statement, (mailbox, after)):
            yield from (key for key in page if key[0] not in self._unapplied)
            after = page[-1][0]

    def load_unread_totals(self) -> Iterable[tuple[str, int, int]]:
        query = "SELECT recipient, count(*), sum(size) FROM messages WHERE unread_kind = 1"
        return self.read(f"{query} GROUP BY 1")

    def load_pending_items(self) -> Iterable[tuple[int, PendingItem, str, str, str]]:
        query = (
            "SELECT row_id, pending_item, source_node_id || destination_node_id, sender, recipient "
            "FROM messages INDEXED BY pending WHERE pending_item > 0 AND row_id > ? "
            "ORDER BY row_id LIMIT 10000"
        )
        self.apply_commit_log()  # Starting from a backup has changed messages.
        after = 0
        while page := self.read(query, (after,)):
            for row_id, item, node_id, sender, recipient in page:
                yield row_id, PendingItem(item), node_id, sender, recipient
            after = page[-1][0]

    def list_assigned_pool_jobs(self) -> list[MessageRecord]:
        candidates = [
            *self.select(f"WHERE {condition} AND instr(envelope, ?)", (f'"{POOL_PREFIX}',))
            for condition in queries.ASSIGNED_POOL_JOB_CONDITIONS
        ]
        return [m for m in dict.fromkeys(candidates) if m.envelope.pool and not m.is_finished]

    def count_pending_requests(self) -> int:
        """Return how many messages have no receipt yet."""
        query = "SELECT row_id FROM messages WHERE pending_item > 0 AND pending_item = 1"
        stored = sum(row_id not in self._unapplied for (row_id,) in self.read(query))
        return stored + sum(m.pending_item == PendingItem.REQUEST for m in self._unapplied.values())

    def get_stored_bytes(self, source_node_id: str, overhead: int) -> int:
        query = "SELECT total(size + ?) FROM messages WHERE source_node_id = ?"
        return int(self._get(query, overhead, source_node_id)) + sum(
            message.envelope.size + overhead
            for message in self._unapplied_keys.values()
            if message.source_node_id == source_node_id
        )

    def was_pruned(
        self, source_node_id: str, sender: str, recipient: str, boot_id: int, sequence: int
    ) -> bool:
        query = (
            "SELECT sequence >= ? FROM dedup_watermarks "
            "WHERE source_node_id = ? AND sender = ? AND recipient = ? AND boot_id = ?"
        )
        return self._has_watermarks and bool(
            self._get(query, sequence, source_node_id, sender, recipient, boot_id)
        )
