"""The file that holds a node's private prekeys."""

import os
from contextlib import suppress
from pathlib import Path

from conduit.platform.files import sync_directory, sync_file
from conduit.store.errors import translate_error


class FilePrekeyStorage:
    """The protocol's `PrekeyStorage`. Losing the file loses no message: peers encrypt again."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._path.read_bytes()
        return None

    def save(self, data: bytes) -> None:
        temporary_path = self._path.with_suffix(".new")
        try:
            with open(temporary_path, "wb", opener=_open_private) as file:
                file.write(data)
                file.flush()
                sync_file(file.fileno())
            with open(self._path, "a+b", opener=_open_private) as previous:
                size = previous.tell()
            with open(self._path, "r+b", buffering=0) as previous:
                temporary_path.replace(self._path)
                sync_directory(self._path.parent)
                previous.write(bytes(size))
                sync_file(previous.fileno())
        except OSError as error:
            raise translate_error(self._path, error) from None


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
