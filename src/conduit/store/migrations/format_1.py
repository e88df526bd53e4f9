"""Format 1, of conduit 0.1."""

import sqlite3

from conduit.store.migrations import execute_statements

_TABLES = """
    CREATE TABLE records (
        kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (kind, key)
    );
    CREATE TABLE messages (
        row INTEGER PRIMARY KEY,
        id TEXT NOT NULL,
        origin TEXT NOT NULL,
        sender TEXT NOT NULL,
        target TEXT NOT NULL,
        recipient TEXT NOT NULL,
        method TEXT NOT NULL,
        ts REAL NOT NULL,
        thread TEXT NOT NULL,
        chain TEXT NOT NULL,
        size INTEGER NOT NULL,
        state TEXT NOT NULL,
        errand INTEGER NOT NULL,
        unread INTEGER NOT NULL,
        worker TEXT NOT NULL,
        expires REAL NOT NULL,
        updated REAL NOT NULL,
        detail TEXT NOT NULL
    );
    CREATE INDEX by_id ON messages (id);
    CREATE INDEX errands ON messages (row) WHERE errand > 0;
    CREATE INDEX requests ON messages (recipient) WHERE unread = 1;
    CREATE INDEX answers ON messages (sender) WHERE unread = 2;
    CREATE INDEX unanswered ON messages (recipient) WHERE state = 'read' AND target = '';
    CREATE INDEX awaited ON messages (row) WHERE state = 'delivered' AND unread = 0;
    CREATE INDEX deadlines ON messages (expires) WHERE expires > 0;
    CREATE INDEX threads ON messages (thread) WHERE thread != '';
    CREATE INDEX chains ON messages (chain, origin) WHERE chain != '';
    CREATE TABLE bodies (slot INTEGER PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE recent (entry BLOB NOT NULL);
    CREATE TABLE folders (row INTEGER NOT NULL, name TEXT NOT NULL, PRIMARY KEY (row, name));
    CREATE TABLE marks (
        origin TEXT NOT NULL,
        sender TEXT NOT NULL,
        recipient TEXT NOT NULL,
        boot INTEGER NOT NULL,
        seq INTEGER NOT NULL,
        PRIMARY KEY (origin, sender, recipient, boot)
    ) WITHOUT ROWID;
"""


def migrate(db: sqlite3.Connection) -> None:
    execute_statements(db, _TABLES)
