"""Searching past messages, for people.

These queries can scan the whole store, so they run in a thread, on a read-only connection of their
own. That connection sees only what is committed and applied to the tables.
"""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from conduit.errors import ConduitError, ErrorCode
from conduit.model.message import MessageRecord
from conduit.model.names import ROOM_PREFIX
from conduit.model.rooms import RoomHeader
from conduit.store import search_index
from conduit.store.errors import IO_ERRORS, translate_error
from conduit.store.message_query import (
    IS_UNFINISHED,
    LAST_CHANGED_AT,
    MessageQuery,
    StatementBuilder,
)
from conduit.store.payload_log import REFERENCE_PREFIX, PayloadLog, parse_reference
from conduit.store.row_codec import RECORD_COLUMNS, StoredEnvelope, StoredProgress, decode_row
from conduit.store.search_index import SearchDocument
from conduit.store.search_text import extract_text, parse_terms

_IN_JSON_ARRAY = "IN (SELECT value FROM json_each(?))"
_QUESTIONS_INDEX = StoredProgress.__struct_fields__.index("question_row_ids")
_FILTER_STATE = f"""CASE
    WHEN state = 'cancelled' AND json_extract(progress, '$[1].code') = 'unconfirmed'
        THEN 'unconfirmed'
    WHEN state = 'read' AND json_array_length(progress, '$[{_QUESTIONS_INDEX}]')
        THEN 'input_required'
    ELSE state END"""
_STORED_AT = "json_extract(progress, '$[0][0][1]')"  # The time of the first state.
_POST_ID_PATH = (
    f"$[{StoredEnvelope.__struct_fields__.index('room')}]"
    f"[{RoomHeader.__struct_fields__.index('post_id')}]"
)
_TEXT_COLUMNS = f"params, result, {RECORD_COLUMNS}"
_MAX_INDEX_BATCH_ROWS = 200


class SentMessageQuery(Struct, kw_only=True):
    """The filters of `sent`. `api.requests.SentCall` describes them."""

    limit: int = 50
    cursor: str = ""
    prefix: str = ""
    thread: str = ""
    states: list[str] | None = None
    since: float = 0


class HistoryReader:
    """Finds row ids in the store at `path`. Any thread may call it."""

    def __init__(self, path: Path, payloads: PayloadLog) -> None:
        self._path = path
        self._payloads = payloads

    def search(self, query: MessageQuery, node_names: Mapping[str, str]) -> list[int]:
        """Return the messages that match, oldest first. `node_names` maps node ids to names."""
        terms = parse_terms(query.search)

        def matches_search(*columns: Any) -> bool:
            message, text = self._read_text(columns)
            text += (
                f" {message.envelope.sender}@{node_names.get(message.source_node_id, '')}"
                f" {message.envelope.recipient}@{node_names.get(message.destination_node_id, '')}"
            )
            return all(term in text for term in terms)

        builder = StatementBuilder(query, node_names, terms)
        with self._connect() as db:
            db.create_function("matches_search", -1, matches_search)
            rows = db.execute(builder.build(_TEXT_COLUMNS), builder.values)
            return sorted(row_id for (row_id,) in rows)

    def list_unindexed(self) -> list[SearchDocument]:
        """Return the next batch for the search index: newly final messages, and then new ones."""
        columns = f"{search_index.HAS_FINAL_OUTCOME}, {_TEXT_COLUMNS}"
        statement = (
            f"SELECT {columns} FROM search_pending CROSS JOIN messages USING (row_id) "
            f"WHERE NOT is_oversize AND {search_index.HAS_FINAL_OUTCOME} "
            f"UNION ALL SELECT {columns} FROM messages WHERE row_id > {search_index.WATERMARK} "
            f"LIMIT {_MAX_INDEX_BATCH_ROWS}"
        )
        documents, length = [], 0
        with self._connect() as db:
            for is_final, *text_columns in db.execute(statement):
                message, text = self._read_text(text_columns)
                documents.append(search_index.create_document(message.row_id, text, is_final))
                if (length := length + len(text)) >= search_index.MAX_BATCH_LENGTH:
                    break
        return documents

    def list_backlogs(self) -> list[tuple[int, int]]:
        """Return the first row id and the length of each group of unfinished messages.

        A group has one sender, recipient and stage: in transit, delivered or read.
        """
        return self._read(
            f"SELECT min(row_id), count(*) FROM messages "
            f"WHERE {IS_UNFINISHED} "
            "GROUP BY source_node_id, sender, destination_node_id, recipient, "
            "state = 'delivered', state = 'read' ORDER BY 1"
        )

    def list_sent(
        self, sender: str, node_id: str, recipient: str, query: SentMessageQuery
    ) -> tuple[list[int], int]:
        """Return a page of `sender`'s messages to one agent, last changed first, and the total."""
        condition = (
            "source_node_id = '' AND sender = ? AND destination_node_id = ? AND recipient = ? "
            f"AND instr(id, ?) = 1 AND {LAST_CHANGED_AT} >= ? AND params IS NOT NULL"
        )
        values: list[object] = [sender, node_id, recipient, query.prefix, query.since]
        if query.thread:
            condition += " AND (thread != '' AND thread = ? OR id = ? AND thread = '')"
            values += [query.thread, query.thread]
        if query.states is not None:
            condition += f" AND {_FILTER_STATE} {_IN_JSON_ARRAY}"
            values.append(json.dumps(query.states))
        ((total,),) = self._read(f"SELECT count(*) FROM messages WHERE {condition}", values)
        if query.cursor:
            position = "(json_extract(?, '$[0]'), json_extract(?, '$[1]'))"
            condition += f" AND ({LAST_CHANGED_AT}, row_id) < {position}"
            values += [_parse_cursor(query.cursor)] * 2
        order = f"ORDER BY {LAST_CHANGED_AT} DESC, row_id DESC LIMIT ?"
        statement = f"SELECT row_id FROM messages WHERE {condition} {order}"
        return [row_id for (row_id,) in self._read(statement, (*values, query.limit))], total

    def list_referenced_segments(self) -> set[int]:
        """Return the segments of the payload log that hold a payload of some message."""
        return {parse_reference(reference)[0] for reference in self.list_payload_references()}

    def list_payload_references(self) -> list[bytes]:
        rows = self._read(
            "SELECT params FROM messages WHERE substr(params, 1, 1) = ?1 "
            "UNION ALL SELECT result FROM messages WHERE substr(result, 1, 1) = ?1",
            (REFERENCE_PREFIX,),
        )
        return [reference for (reference,) in rows]

    def list_post_rows(self, post_ids: Sequence[str]) -> dict[str, list[int]]:
        """Return the rows that carry each post, by the id that its author gave it."""
        rows: dict[str, list[int]] = {}
        for row_id, post_id in self._read(
            f"SELECT row_id, json_extract(envelope, '{_POST_ID_PATH}') AS post_id FROM messages "
            f"WHERE recipient GLOB '{ROOM_PREFIX}*' AND post_id {_IN_JSON_ARRAY}",
            (json.dumps(post_ids),),
        ):
            rows.setdefault(post_id, []).append(row_id)
        return rows

    def measure_unread_requests(self) -> dict[str, tuple[int, float]]:
        """Return each mailbox's count of unread requests, and the Unix time of the oldest."""
        rows = self._read(
            f"SELECT groups.recipient, row_count, {_STORED_AT} FROM ("
            "SELECT recipient, count(*) AS row_count, min(row_id) AS row_id FROM messages "
            "WHERE unread_kind = 1 GROUP BY 1) AS groups JOIN messages USING (row_id)"
        )
        return {mailbox: (count, stored_at) for mailbox, count, stored_at in rows}

    def count_unread_answers(self) -> dict[str, int]:
        """Return each mailbox's count of unread outcomes, largest first."""
        query = "SELECT sender, count(*) FROM messages WHERE unread_kind = 2 GROUP BY 1"
        return dict(self._read(f"{query} ORDER BY 2 DESC, 1"))

    def measure_outbox(self) -> tuple[int, float | None]:
        """Return how many sent messages have no receipt, and the Unix time of the oldest."""
        ((count, stored_at),) = self._read(
            f"SELECT count(*), min({_STORED_AT}) FROM messages "
            "WHERE pending_item > 0 AND pending_item = 1"
        )
        return count, stored_at

    def _read(self, query: str, values: Sequence[object] = ()) -> list[Any]:
        with self._connect() as db:
            return db.execute(query, values).fetchall()

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True)) as db:
                yield db
        except IO_ERRORS as error:
            raise translate_error(self._path, error) from None

    def _read_text(self, columns: Sequence[Any]) -> tuple[MessageRecord, str]:
        """Return the record and the searchable text of a row of `_TEXT_COLUMNS`."""
        params, result, *record_columns = columns
        message = decode_row(tuple(record_columns))
        return message, extract_text(
            message, self._read_payload(params), self._read_payload(result)
        )

    def _read_payload(self, stored: bytes | None) -> bytes:
        if not (stored and stored.startswith(REFERENCE_PREFIX)):
            return stored or b""
        try:
            return self._payloads.read_from_file(stored)
        except FileNotFoundError:
            return b""  # The message was pruned after this connection's snapshot.


def create_cursor(message: MessageRecord) -> str:
    """Return the cursor of the page of `list_sent` that follows `message`."""
    return msgspec.json.encode((message.history[-1][1], message.row_id)).hex()


def _parse_cursor(cursor: str) -> str:
    try:
        msgspec.json.decode(text := bytes.fromhex(cursor), type=tuple[float, int])
    except ValueError:
        raise ConduitError(
            ErrorCode.INVALID_PARAMS, "No page has that token.", hint="Start from the first page."
        ) from None
    return text.decode()
