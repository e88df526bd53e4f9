"""Writing a backup of a store that is in use. The functions block, so run them in a thread.

SQLite gives a snapshot of the database. The payloads and files that it refers to never change, so
they can be copied afterwards, provided that the caller lets nothing delete them meanwhile.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import msgspec

from conduit.limits import MIB
from conduit.model.backups import MANIFEST_NAME, STORE_NAME, BackupManifest
from conduit.platform.files import sync_file
from conduit.protocol.storage import RecordKind
from conduit.store.history import HistoryReader
from conduit.store.payload_log import PayloadLog
from conduit.store.storage import SqliteStorage


def write_backup(
    store_path: Path, output_path: Path, manifest: BackupManifest, is_cancelled: Callable[[], bool]
) -> None:
    """Write the archive `output_path`. Its directory must be private, and is used for scratch."""
    home, snapshot_path = store_path.parent, output_path.with_name(STORE_NAME)
    directory_names = _take_snapshot(store_path, snapshot_path, manifest.created_at)
    payloads = PayloadLog(home / "payloads")
    segments = HistoryReader(snapshot_path, payloads).list_referenced_segments()
    paths = [payloads.get_path(segment) for segment in sorted(segments)]
    paths += [*sorted((home / "files" / name).glob("*")) for name in directory_names]
    members = {STORE_NAME: snapshot_path} | {str(p.relative_to(home)): p for p in paths}
    with open(output_path, "xb") as output:
        os.fchmod(output.fileno(), 0o600)
        with ZipFile(output, "w") as archive:
            archive.writestr(MANIFEST_NAME, msgspec.json.encode(manifest))
            for name, path in members.items():
                if is_cancelled():
                    return
                if name.startswith("files/") and not path.is_file():
                    continue  # A recipient has put a directory beside its attachments.
                info = ZipInfo.from_file(path, name, strict_timestamps=False)
                with path.open("rb") as source, archive.open(info, "w") as member:
                    shutil.copyfileobj(source, member, MIB)
        output.flush()
        sync_file(output.fileno())


def _take_snapshot(store_path: Path, snapshot_path: Path, unix_time: float) -> list[str]:
    """Copy the database, and mark the copy as a backup. Return its attachment directories."""
    with closing(sqlite3.connect(f"{store_path.as_uri()}?mode=ro", uri=True)) as source:
        source.execute("VACUUM INTO ?", (str(snapshot_path),))  # It omits the free pages.
    with closing(sqlite3.connect(snapshot_path, isolation_level=None)) as db:
        snapshot = SqliteStorage(db)
        snapshot.put_record(RecordKind.RESTORATION, "backup", b"%f" % unix_time)
        snapshot.commit()
        return [name for (name,) in db.execute("SELECT DISTINCT name FROM attachment_directories")]
