"""The backup file: a ZIP archive of a home's store, payloads and files, with a manifest."""

from zipfile import BadZipFile, ZipFile

import msgspec

MANIFEST_NAME = "conduit-backup.json"
STORE_NAME = "store.db"
DIRECTORY_NAMES = ("payloads", "files")


class BackupAccess(msgspec.Struct):
    """Who could reach the node when the backup was taken. The field names are persisted."""

    members: list[str] = []
    guests: dict[str, list[str]] = {}  # With the agents that each may call.
    allowed_callers: dict[str, list[str]] = {}  # By agent, for those that have `--allow`.
    open_agents: list[str] = []  # They take messages from plain MQTT peers.


class BackupManifest(msgspec.Struct):
    """What a backup is of. The field names are persisted."""

    node: str
    fingerprint: str
    version: str
    created_at: float  # A Unix time.
    access: BackupAccess = msgspec.field(default_factory=BackupAccess)


def read_manifest(path: str) -> BackupManifest | None:
    """Return the manifest of the backup at `path`, or None if that file is no complete backup."""
    try:
        with ZipFile(path) as archive:
            return msgspec.json.decode(archive.read(MANIFEST_NAME), type=BackupManifest)
    except BadZipFile, KeyError, ValueError:
        return None
