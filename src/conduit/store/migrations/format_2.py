"""Format 2, of conduit 0.2. The statements here describe the current tables."""

import sqlite3
from hashlib import blake2b
from typing import Any

import msgspec

from conduit.store.migrations import execute_statements

_TABLES = """
    -- The table `records` is unchanged: keys, team, cards and connections, by kind and key.
    ALTER TABLE messages RENAME TO format_1_messages;
    DROP INDEX by_id;
    DROP INDEX unanswered;
    DROP INDEX awaited;
    DROP INDEX deadlines;
    DROP INDEX threads;
    DROP INDEX chains;

    -- One row a message. row_codec.py defines the JSON arrays `envelope` and `progress`.
    -- `params` and `result` hold JSON text, or a reference into the payload log.
    CREATE TABLE messages (
        row_id INTEGER PRIMARY KEY,
        id TEXT NOT NULL,
        source_node_id TEXT NOT NULL,
        sender TEXT NOT NULL,
        destination_node_id TEXT NOT NULL,
        recipient TEXT NOT NULL,
        method TEXT NOT NULL,
        created_at REAL NOT NULL,
        thread TEXT NOT NULL,
        chain TEXT NOT NULL,
        size INTEGER NOT NULL,
        envelope TEXT NOT NULL,
        state TEXT NOT NULL,
        pending_item INTEGER NOT NULL,
        unread_kind INTEGER NOT NULL,
        worker_token TEXT NOT NULL,
        expires_at REAL NOT NULL,
        updated_at REAL NOT NULL,
        progress TEXT NOT NULL,
        params BLOB,
        result BLOB
    );
    INSERT INTO messages
    SELECT row, id, origin, sender, target, recipient, method, ts, thread, chain, size,
        convert_envelope(detail), state, errand, unread, worker, expires, updated,
        convert_progress(detail, unread, state),
        (SELECT CAST(json AS BLOB) FROM bodies WHERE slot = 2 * row),
        (SELECT CAST(json AS BLOB) FROM bodies WHERE slot = 2 * row + 1)
    FROM format_1_messages;
    DROP TABLE format_1_messages;
    DROP TABLE bodies;

    -- Apart from `by_id`, an index holds no finished message, so history slows nothing down.
    CREATE INDEX by_id ON messages (id);
    CREATE INDEX pending ON messages (row_id) WHERE pending_item > 0;
    CREATE INDEX unread_requests ON messages (recipient) WHERE unread_kind = 1;
    CREATE INDEX unread_replies ON messages (sender) WHERE unread_kind = 2;
    CREATE INDEX unanswered ON messages (recipient)
        WHERE state = 'read' AND destination_node_id = '';
    CREATE INDEX assigned ON messages (row_id) WHERE worker_token != '';
    CREATE INDEX awaited ON messages (row_id)
        WHERE state IN ('delivered', 'read') AND unread_kind = 0;
    CREATE INDEX deadlines ON messages (expires_at) WHERE expires_at > 0;
    CREATE INDEX threads ON messages (thread) WHERE thread != '';
    CREATE INDEX chains ON messages (chain) WHERE chain != '';

    -- One row: the generation of the entries in the file `store.db-commits` that `messages` lacks.
    DROP TABLE recent;
    CREATE TABLE commit_log (generation BLOB NOT NULL);
    INSERT INTO commit_log VALUES (randomblob(8));

    -- The attachment directories that messages refer to.
    ALTER TABLE folders RENAME TO attachment_directories;
    ALTER TABLE attachment_directories RENAME COLUMN row TO row_id;
    CREATE INDEX directories_by_name ON attachment_directories (name);

    -- The highest pruned sequence number of each stream, which detects a late duplicate.
    ALTER TABLE marks RENAME TO dedup_watermarks;
    ALTER TABLE dedup_watermarks RENAME COLUMN origin TO source_node_id;
    ALTER TABLE dedup_watermarks RENAME COLUMN boot TO boot_id;
    ALTER TABLE dedup_watermarks RENAME COLUMN seq TO sequence;

    -- The full-text index, which search_index.py describes. Its rowid is the message's row_id.
    CREATE VIRTUAL TABLE search_index USING fts5 (
        words, tokenize = 'trigram case_sensitive 1', detail = none, columnsize = 0
    );
    CREATE TABLE search_pending (row_id INTEGER PRIMARY KEY, is_oversize INTEGER NOT NULL);

    UPDATE records SET key = 'chain_limit' WHERE kind = 'setting' AND key = 'chain limit';
    DELETE FROM records WHERE kind = 'setting' AND key = 'last doctor';
    UPDATE records SET key = substr(kind, 8) || '/' || key, kind = 'bridge state'
        WHERE kind GLOB 'bridge *';

    -- Every known peer was last heard on protocol 1, until its prekey arrives. One that listens, or
    -- is behind a relay, sends this node no frame that would show its version.
    INSERT INTO records
    SELECT DISTINCT 'protocol', key, CAST('1' AS BLOB) FROM records
        WHERE kind IN ('profile', 'outsider');
"""

_DETAIL_FIELDS = (
    *("history", "error", "revision", "handed", "left", "withdrawn", "retry_safe", "patient"),
    *("pinned", "verified", "digest", "boot", "seq", "ttl", "hops", "parent", "reply_to"),
    *("bundle", "answer_bundle", "extra", "note"),
)
_UNREAD_REPLY = 2


def migrate(db: sqlite3.Connection) -> None:
    _replay_recent(db)
    db.create_function("convert_envelope", 1, _convert_envelope)
    db.create_function("convert_progress", 3, _convert_progress)
    execute_statements(db, _TABLES)
    for name, card in _select_records(db, "agent"):
        _put_record(db, "agent", name, _convert_card(msgspec.json.decode(card)))
    for key, invitation in _select_records(db, "invitation"):
        _put_record(db, "invitation", key, _convert_invitation(invitation))
    for node_id, profile in _select_records(db, "profile"):
        _split_profile(db, node_id, profile)


def _replay_recent(db: sqlite3.Connection) -> None:
    """Apply format 1's commit log, whose entries hold whole rows."""
    entry_type = tuple[list[list[Any]], bytes, list[tuple[int, bytes]]]
    for (entry,) in db.execute("SELECT entry FROM recent ORDER BY rowid").fetchall():
        rows, details, bodies = msgspec.msgpack.decode(entry, type=entry_type)
        for row, detail in zip(rows, msgspec.json.decode(details), strict=True):
            values = [*row, _encode(detail)]
            db.execute(f"REPLACE INTO messages VALUES ({', '.join('?' * len(values))})", values)
        db.executemany("REPLACE INTO bodies VALUES (?, CAST(? AS TEXT))", bodies)


def _parse_detail(text: str) -> dict[str, Any]:
    return dict(zip(_DETAIL_FIELDS, msgspec.json.decode(text), strict=True))


def _convert_envelope(text: str) -> str:
    detail = _parse_detail(text)
    extra = detail["extra"] or {}
    is_awaited = extra.pop("awaited", False) is True or detail["patient"]
    is_broadcast = extra.pop("broadcast", False) is True
    return _encode(
        [
            *(detail["digest"], detail["boot"], detail["seq"], is_awaited, detail["patient"]),
            *(detail["pinned"], detail["verified"], detail["ttl"], detail["reply_to"]),
            *(detail["parent"], detail["hops"], [], detail["bundle"], extra or None, is_broadcast),
        ]
    )


def _convert_progress(text: str, unread_kind: int, state: str) -> str:
    detail = _parse_detail(text)
    # One counter served the request and then, on the sender's node, its outcome.
    counts = (0, detail["handed"]) if unread_kind == _UNREAD_REPLY else (detail["handed"], 0)
    is_error_private = state == "failed" and detail["history"][0][0] != "failed"
    return _encode(
        [
            *(detail["history"], detail["error"], detail["left"], detail["revision"], *counts),
            *(detail["retry_safe"], detail["withdrawn"], is_error_private),
            *(detail["answer_bundle"], detail["note"]),
        ]
    )


def _convert_card(card: dict[str, Any]) -> bytes:
    """Move the fields `open` and `badge`, which is Deskbrid's, to the adapters' data."""
    if card.pop("open", False):
        card["adapter_data"] = {"open": True}
    if badge := card.pop("badge", None):
        card["owner"], card["connection_bound"] = badge.pop("holder"), badge.pop("attended")
        card.setdefault("adapter_data", {})["deskbrid"] = badge
    return msgspec.json.encode(card)


def _convert_invitation(record: bytes) -> bytes:
    """Replace the one `used_by` and its `pairing` with a map of node ids to pairing ids."""
    invitation = msgspec.msgpack.decode(record)
    node_id, pairing = invitation.pop("used_by", ""), invitation.pop("pairing", None)
    pairing_id = blake2b(msgspec.msgpack.encode(pairing), digest_size=10).hexdigest()
    invitation["joins"] = {node_id: pairing_id if pairing else ""} if node_id else {}
    return msgspec.msgpack.encode(invitation)


def _split_profile(db: sqlite3.Connection, node_id: str, record: bytes) -> None:
    """Store each card apart. The old signature does not cover this form, so its version is 0."""
    _tag, _node_id, _version, body, _signature = msgspec.msgpack.decode(record)
    routes = msgspec.json.decode(body)
    for card in routes.pop("cards", []):
        _put_record(db, "profile entry", f"{node_id}/card/{card['name']}", _convert_card(card))
    _put_record(db, "profile entry", f"{node_id}/routes", msgspec.json.encode(routes))
    _put_record(db, "profile", node_id, msgspec.msgpack.encode((0, b"")))


def _select_records(db: sqlite3.Connection, kind: str) -> list[tuple[str, bytes]]:
    return db.execute("SELECT key, value FROM records WHERE kind = ?", (kind,)).fetchall()


def _put_record(db: sqlite3.Connection, kind: str, key: str, value: bytes) -> None:
    upsert = "INSERT INTO records VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3"
    db.execute(upsert, (kind, key, value))


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
