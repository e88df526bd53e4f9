"""Copying attachments into the node's home, so that they cannot change or vanish in transit."""

import hashlib
import os
import shutil
import stat
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.model.names import reserve_file_name
from conduit.platform.files import sync_directory, sync_file

type FilePath = str | os.PathLike[str]
type ProgressCallback = Callable[[int], None]
type StartCallback = Callable[[dict[str, Any]], object]

_MIN_OFFERED_BYTES = 16 * limits.MIB  # Less is copied in about the time that an offer takes.
_BLOCK_BYTES = limits.MIB
_MAX_UNHASHED_BLOCKS = 8
_SYNC_INTERVAL_BYTES = 32 * limits.MIB
_MAX_CONCURRENT_SYNCS = 16


def stage_files(
    home: Home,
    paths: Iterable[FilePath],
    on_progress: ProgressCallback | None = None,
    on_start: StartCallback | None = None,
) -> dict[str, Any] | None:
    """Copy `paths` durably, and return the `bundle` field of a request, or None for no paths.

    `on_progress` receives the size of each copied block. Before a large copy, `on_start` receives
    the bundle without its hashes, for the operation `offer_files`.
    """
    sources = [(Path(path), _stat_source(Path(path))) for path in paths]
    if not sources:
        return None
    if len(sources) > limits.ATTACHMENTS:
        raise ConduitError(
            ErrorCode.TOO_LARGE,
            f"The message has {len(sources):,} files, and the limit is {limits.ATTACHMENTS} files.",
            hint="Send an archive.",
        )
    home.create()
    directory = Path(home.files, os.urandom(16).hex())
    bundle: dict[str, Any] = {"folder": directory.name, "files": []}
    reserved_names: set[str] = set()
    files = [
        {
            "name": reserve_file_name(source.name, reserved_names),
            "size": status.st_size,
            "sha256": "",
        }
        for source, status in sources
    ]
    try:
        directory.mkdir()
        if on_start and sum(status.st_size for _, status in sources) >= _MIN_OFFERED_BYTES:
            on_start(bundle | {"files": files})
        with _FileCopier(on_progress) as copier:
            for (source, _), file in zip(sources, files, strict=True):
                bundle["files"].append(copier.copy_file(source, directory / str(file["name"])))
            for source, initial_status in sources:
                _check_unchanged(source, initial_status)
        sync_directory(directory)
        sync_directory(directory.parent)
    except BaseException as error:
        discard_files(home, bundle)
        if isinstance(error, OSError):
            raise ConduitError(
                ErrorCode.INVALID_ATTACHMENT, f"Cannot copy the files into {home.files}: {error}."
            ) from None
        raise
    return bundle


def discard_files(
    home: Home, bundle: dict[str, Any] | None, error: ConduitError | None = None
) -> None:
    """Delete a staged `bundle`, unless `error` leaves open whether its message was stored."""
    may_be_stored = error and error.code in (ErrorCode.NODE_UNAVAILABLE, ErrorCode.INTERNAL_ERROR)
    if bundle and not may_be_stored:
        shutil.rmtree(Path(home.files, bundle["folder"]), ignore_errors=True)


class _FileCopier:
    """Copies on the calling thread while other threads hash and fsync. Exiting waits for them."""

    def __init__(self, on_progress: ProgressCallback | None) -> None:
        self._on_progress = on_progress
        self._hash_executor = ThreadPoolExecutor(1, "conduit-hash")
        self._sync_executor = ThreadPoolExecutor(_MAX_CONCURRENT_SYNCS, "conduit-fsync")
        self._syncs: deque[Future[None]] = deque()

    def __enter__(self) -> _FileCopier:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._hash_executor.shutdown()
        self._sync_executor.shutdown()
        if error_type is None:
            for sync in self._syncs:
                sync.result()

    def copy_file(self, source: Path, target: Path) -> dict[str, Any]:
        """Copy `source` to `target`, and return its entry in the bundle."""
        digest = hashlib.sha256()
        hash_updates: deque[Future[None]] = deque()
        size = synced_size = 0
        with source.open("rb") as reader, target.open("xb") as writer:
            while block := reader.read(_BLOCK_BYTES):
                size += len(block)
                check_file_size(source, size)
                hash_updates.append(self._hash_executor.submit(digest.update, block))
                writer.write(block)
                if len(hash_updates) > _MAX_UNHASHED_BLOCKS:
                    hash_updates.popleft().result()
                if size - synced_size >= _SYNC_INTERVAL_BYTES:
                    self._start_sync(writer)
                    synced_size = size
                if self._on_progress:
                    self._on_progress(len(block))
            self._start_sync(writer)
        for update in hash_updates:
            update.result()
        return {"name": target.name, "size": size, "sha256": digest.hexdigest()}

    def _start_sync(self, file: IO[bytes]) -> None:
        file.flush()
        if len(self._syncs) >= _MAX_CONCURRENT_SYNCS:  # This bounds the open descriptors.
            self._syncs.popleft().result()
        self._syncs.append(self._sync_executor.submit(_sync_and_close, os.dup(file.fileno())))


def _sync_and_close(descriptor: int) -> None:
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def _stat_source(path: Path) -> os.stat_result:
    try:
        status = path.stat()
    except OSError as error:
        raise ConduitError(
            ErrorCode.INVALID_ATTACHMENT, f"Cannot attach {path}: {error.strerror}."
        ) from None
    if not stat.S_ISREG(status.st_mode):
        raise ConduitError(
            ErrorCode.INVALID_ATTACHMENT,
            f"{path} is not a regular file.",
            hint="To send a directory, archive it first.",
        )
    check_file_size(path, status.st_size)
    return status


def check_file_size(path: Path | str, size: int) -> None:
    if size > limits.ATTACHMENT_BYTES:
        raise ConduitError(
            ErrorCode.TOO_LARGE,
            f"{path} is {size:,} bytes, and the limit for a file is 1 GiB.",
            hint="Split it.",
        )


def _check_unchanged(path: Path, initial_status: os.stat_result) -> None:
    status = path.stat()
    attributes = ("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
    if any(getattr(status, name) != getattr(initial_status, name) for name in attributes):
        raise ConduitError(
            ErrorCode.INVALID_ATTACHMENT,
            f"{path} changed while it was being copied, so no message was sent.",
            hint="Wait until it is completely written, or attach a copy.",
        )
