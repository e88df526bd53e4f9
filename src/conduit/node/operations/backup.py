"""Backing up the running node."""

import asyncio
import os
import sqlite3
import threading
import time
from pathlib import Path
lazy import glob
lazy import shutil
lazy import tempfile

from conduit import __version__
from conduit.api.requests import BackupCall
from conduit.api.responses import BackupResult
from conduit.bridges.open_mqtt import EXPOSED_FLAG
from conduit.errors import ConduitError, ErrorCode, StorageError
from conduit.node.client_connection import Call
from conduit.node.operation_table import operation
from conduit.platform.files import sync_directory
lazy from conduit.model.backups import BackupAccess, BackupManifest, read_manifest
lazy from conduit.protocol.engine import Engine
lazy from conduit.store.backup import write_backup


@operation(BackupCall)
async def create_backup(call: Call, request: BackupCall) -> BackupResult:
    runtime, engine = call.runtime, call.runtime.engine
    if not os.path.isabs(request.path) or "\0" in request.path:
        raise ConduitError(ErrorCode.INVALID_REQUEST, "`path` must be an absolute path.")
    path, cancelled = Path(os.path.realpath(request.path)), threading.Event()
    call.ends_at_eof = not call.connection.is_at_eof
    async with runtime.garbage_lock:
        runtime.storage.apply_commit_log()
        await runtime.wait_for_commit()
        manifest = BackupManifest(
            engine.node_name, engine.node_id, __version__, time.time(), _describe_access(engine)
        )
        try:
            size = await asyncio.to_thread(
                _replace_backup, Path(runtime.home.store), path, manifest, cancelled
            )
        except (OSError, sqlite3.Error, StorageError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConduitError(
                ErrorCode.BACKUP_FAILED,
                f"Cannot write the backup {path}: {reason}.",
                hint="Its directory must exist, have space, and be writable by the node.",
            ) from None
        finally:
            cancelled.set()
    return BackupResult(path=str(path), size=size, node=manifest.node)


def _describe_access(engine: Engine) -> BackupAccess:
    cards = engine.local_cards.values()
    member_ids = filter(engine.is_member, engine.list_peer_ids())
    return BackupAccess(
        sorted(map(engine.get_node_name, member_ids)),
        {g.name: g.agents for host_id, g in engine.list_guests() if host_id == engine.node_id},
        {card.name: card.allow for card in cards if card.allow},
        [card.name for card in cards if EXPOSED_FLAG in card.adapter_data],
    )


def _replace_backup(
    store_path: Path, path: Path, manifest: BackupManifest, cancelled: threading.Event
) -> int:
    """Return the backup's size. An earlier backup at `path` stays until this one is complete."""
    _check_destination(store_path.parent, path)
    prefix = f".{path.name}.partial-"
    for leftover in path.parent.glob(f"{glob.escape(prefix)}*"):  # Of a node that was killed.
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as directory:
        partial_path = Path(directory, "backup.zip")
        write_backup(store_path, partial_path, manifest, cancelled.is_set)
        if cancelled.is_set():  # Files may have been deleted during the copy.
            return 0
        partial_path.replace(path)
    sync_directory(path.parent)
    return path.stat().st_size


def _check_destination(home_path: Path, path: Path) -> None:
    if path.is_relative_to(home_path):
        cause = f"{path} is inside the node's home, and would be lost with it."
    elif not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    elif not (path.is_file() and read_manifest(str(path))):
        cause = f"{path} exists, and is not a conduit backup."
    else:
        return
    raise ConduitError(ErrorCode.BACKUP_FAILED, cause, hint="Give the path of another file.")
