"""Opening a store of any released format, and migrating it to the current one."""

import sqlite3
from contextlib import closing
from pathlib import Path

from conduit.errors import ConduitError, ErrorCode, StorageError
from conduit.limits import MIB
from conduit.store.errors import create_damage_error
from conduit.store.migrations import format_1, format_2

APPLICATION_ID = int.from_bytes(b"cndt")
MIN_SQLITE_VERSION = (3, 35)  # For ON CONFLICT with no target.

MIGRATIONS = (format_1.migrate, format_2.migrate)
"""A store's format is the number of these that it has had. A released one is never edited."""

_MAX_FULLY_CHECKED_BYTES = 32 * MIB
_PRAGMAS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA checkpoint_fullfsync = ON;
    PRAGMA secure_delete = ON;
    PRAGMA wal_autocheckpoint = 500;
    PRAGMA journal_size_limit = 67108864;
    PRAGMA cache_size = -8000;
"""


def connect(path: Path | None) -> sqlite3.Connection:
    """Open or create a store, in memory if `path` is None. An unusable one is not modified."""
    _check_sqlite_version()
    version = _get_format(path) if path and path.exists() else 0
    db = sqlite3.connect(path or ":memory:", isolation_level=None, timeout=2)
    try:
        if path:  # Only a new file takes it. It halves the cost of applying the commit log.
            db.execute("PRAGMA page_size = 16384")
        db.executescript(_PRAGMAS)
        if version < len(MIGRATIONS):
            db.execute("BEGIN")
            for migrate in MIGRATIONS[version:]:
                migrate(db)
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
            db.execute("COMMIT")
            if version == 1:  # Its free pages can hold text, which `delete` would not reach.
                db.execute("VACUUM")
    except BaseException as error:
        db.close()
        if isinstance(error, ValueError | TypeError):
            raise create_damage_error(path, f"it cannot be migrated: {error}") from None
        raise
    return db


def _check_sqlite_version() -> None:
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        required = ".".join(map(str, MIN_SQLITE_VERSION))
        raise StorageError(
            ConduitError(
                ErrorCode.SQLITE_TOO_OLD,
                f"This Python has SQLite {sqlite3.sqlite_version}, and conduit needs {required}.",
                hint="Use a Python build with a newer SQLite, such as uv's or conda-forge's.",
            )
        )


def _get_format(path: Path) -> int:
    # A writable connection could fold the log into a store that must stay unchanged.
    mode = "mode=ro" if path.with_name(path.name + "-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as db:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if db.execute("SELECT count(*) FROM sqlite_schema").fetchone()[0] == 0:
            return 0
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise create_damage_error(path, "it is some other program's database")
        if version > len(MIGRATIONS):
            raise StorageError(
                ConduitError(
                    ErrorCode.STORE_TOO_NEW,
                    f"{path} is in format {version}, and this conduit reads up to "
                    f"{len(MIGRATIONS)}. It was left untouched.",
                    hint="Upgrade conduit.",
                )
            )
        # A full check takes too long for a large store, whose damage shows when it is read.
        scope = 1 if path.stat().st_size < _MAX_FULLY_CHECKED_BYTES else "records"
        verdict = db.execute(f"PRAGMA quick_check({scope})").fetchone()[0]
        if verdict != "ok":
            raise create_damage_error(path, " ".join(verdict.split()))
    return version
