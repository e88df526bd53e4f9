"""Unpacking a backup into an empty home. The node does the rest of a restore when it starts."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.model.backups import DIRECTORY_NAMES, STORE_NAME, BackupManifest, read_manifest
from conduit.platform.files import sync_directory, sync_file
from conduit.platform.locks import acquire_lock, wait_for_lock


def restore_backup(path: str, home: Home) -> BackupManifest:
    """Restore the backup at `path`, without starting the node. After an error, `home` is empty."""
    try:
        manifest = read_manifest(path)
    except OSError as error:
        cause = f"Cannot read {path}: {error.strerror}."
        raise ConduitError(ErrorCode.INVALID_BACKUP, cause) from None
    if manifest is None:
        raise _create_damage_error(path, "is not a conduit backup, or is truncated")
    _check_empty(home)
    home.create()
    staging_directory = Path(home.path, "restoring")
    with ExitStack() as stack:
        stack.callback(os.close, wait_for_lock(home.start_lock))
        if (node_lock := acquire_lock(home.node_lock, wait=False)) is None:
            raise _create_occupied_error(home)
        stack.callback(os.close, node_lock)
        _check_empty(home)
        shutil.rmtree(staging_directory, ignore_errors=True)
        stack.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        _extract_archive(path, staging_directory)
        for name in (*DIRECTORY_NAMES, STORE_NAME):  # The store comes last, as the commit.
            if (source := staging_directory / name).exists():
                source.replace(Path(home.path, name))
                sync_directory(home.path)
    return manifest


def _check_empty(home: Home) -> None:
    directories = (Path(home.path, name) for name in DIRECTORY_NAMES)
    if any(Path(home.path).glob(f"{STORE_NAME}*")) or any(any(d.glob("*")) for d in directories):
        raise _create_occupied_error(home)


def _extract_archive(path: str, directory: Path) -> None:
    """`ZipFile.extractall` checks each member's CRC, and keeps it inside `directory`."""
    try:
        with ZipFile(path) as archive:
            archive.getinfo(STORE_NAME)
            archive.extractall(directory)
    except (BadZipFile, KeyError, EOFError, NotImplementedError, RuntimeError) as error:
        raise _create_damage_error(path, f"is damaged ({error})") from None
    for parent, _, names in directory.walk():
        parent.chmod(0o700)
        for name in names:
            with (parent / name).open("rb") as file:
                os.fchmod(file.fileno(), 0o600)
                sync_file(file.fileno())
        sync_directory(parent)


def _create_damage_error(path: str, reason: str) -> ConduitError:
    hint = "Nothing was restored. Use a file that `conduit backup` wrote."
    return ConduitError(ErrorCode.INVALID_BACKUP, f"{path} {reason}.", hint=hint)


def _create_occupied_error(home: Home) -> ConduitError:
    return ConduitError(
        ErrorCode.HOME_EXISTS,
        f"{home.path} already holds a node, so nothing was restored.",
        hint="Run `conduit down` and move that directory away, or set CONDUIT_HOME to a new one.",
    )
