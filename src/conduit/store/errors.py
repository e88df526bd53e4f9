"""Translating SQLite's and the file system's errors into `StorageError`."""

import sqlite3
from pathlib import Path

from conduit.errors import ConduitError, ErrorCode, StorageError

IO_ERRORS = (sqlite3.Error, OSError)


def translate_error(path: Path | None, error: Exception) -> StorageError:
    if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return create_damage_error(path, str(error))
    return StorageError(
        ConduitError(
            ErrorCode.STORE_UNAVAILABLE,
            f"The node cannot write to {path} ({error}), so nothing was stored.",
            hint="If the disk is full, free some space: the node then recovers by itself.",
        )
    )


def create_damage_error(path: Path | None, reason: str) -> StorageError:
    return StorageError(
        ConduitError(
            ErrorCode.STORE_DAMAGED,
            f"{path} is damaged ({reason}). It was left untouched.",
            hint="Run `conduit down`, and move its directory away. Then run `conduit restore` "
            "with a backup, or start as a new node.",
        )
    )
