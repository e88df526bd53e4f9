"""Attachment files, in one directory for each request or reply."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
lazy import shutil

from conduit.limits import MIB
from conduit.model.message import Attachment, AttachmentSet
from conduit.platform.files import start_writeback, sync_directory, sync_file
from conduit.platform.positional_io import read_at

_SYNC_INTERVAL_BYTES = 64 * MIB  # One fsync of a whole gigabyte would delay other transfers.
_WRITEBACK_BYTES = 4 * MIB
_MAX_PARTIAL_HASHES = 1024
_ORPHAN_SECONDS = 2 * 24 * 3600


class FileAttachmentStorage:
    """The protocol's `AttachmentStorage`, under `root`. One thread calls `write` and `finish`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # The length and hash of what was written to each partial file, to avoid reading it again.
        self._hashes: dict[Path, tuple[int, hashlib._Hash]] = {}
        self._orphans: dict[str, float] = {}  # With the time of their last modification.

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self.root.parent).free

    def get_sizes(self, attachments: AttachmentSet) -> list[int]:
        paths = (self.root / attachments.directory_name / file.name for file in attachments.files)
        return [path.stat().st_size if path.exists() else 0 for path in paths]

    def read(self, directory_name: str, file: Attachment, offset: int, length: int) -> bytes:
        with (self.root / directory_name / file.name).open("rb", buffering=0) as stream:
            return read_at(stream.fileno(), length, offset)

    def write(self, directory_name: str, file: Attachment, offset: int, data: bytes) -> None:
        path = self.root / directory_name / file.name
        hashed_length, digest = self._hashes.pop(path, (0, hashlib.sha256()))
        if not hashed_length:
            path.parent.mkdir(parents=True, exist_ok=True)
        end = offset + len(data)
        with path.open("r+b" if offset else "wb") as stream:
            stream.seek(offset)
            stream.write(data)
            if end // _SYNC_INTERVAL_BYTES > offset // _SYNC_INTERVAL_BYTES:
                sync_file(stream.fileno())
            elif end // _WRITEBACK_BYTES > offset // _WRITEBACK_BYTES:
                stop = end - end % _WRITEBACK_BYTES
                start_writeback(stream.fileno(), offset - offset % _WRITEBACK_BYTES, stop)
        if hashed_length == offset:
            digest.update(data)
            self._hashes[path] = (end, digest)
            if len(self._hashes) > _MAX_PARTIAL_HASHES:
                del self._hashes[next(iter(self._hashes))]

    def finish(self, attachments: AttachmentSet) -> Attachment | None:
        directory = self.root / attachments.directory_name
        directory.mkdir(parents=True, exist_ok=True)
        for file in attachments.files:
            with (directory / file.name).open("a+b") as stream:
                hashed_length, digest = self._hashes.pop(directory / file.name, (-1, None))
                if digest is None or hashed_length != stream.tell():
                    stream.seek(0)
                    digest = hashlib.file_digest(stream, "sha256")
                if digest.hexdigest() != file.sha256:
                    self.delete(attachments.directory_name)
                    return file
                sync_file(stream.fileno())
        for path in (directory, self.root, self.root.parent):
            sync_directory(path)
        return None

    def delete(self, directory_name: str) -> None:
        shutil.rmtree(self.root / directory_name, ignore_errors=True)

    def delete_orphans(self, is_in_use: Callable[[str], bool], unix_time: float) -> None:
        """Delete the directories that are not in use, and were last modified two days ago.

        Each must also be unchanged since the last call, so that a clock step alone deletes nothing.
        """
        candidates, self._orphans = self._orphans, {}
        for directory in self.root.glob("*"):
            with suppress(OSError):  # Its owner may be deleting it too.
                if not is_in_use(directory.name):
                    paths = (directory, *directory.glob("*"))
                    modified_at = max(path.lstat().st_mtime for path in paths)
                    self._orphans[directory.name] = modified_at
                    is_old = modified_at + _ORPHAN_SECONDS < unix_time
                    if is_old and candidates.get(directory.name) == modified_at:
                        self.delete(directory.name)
