"""Converting what a command prints and leaves in CONDUIT_REPLY_DIR into a reply."""

import codecs
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self
lazy import tarfile

from conduit import limits
from conduit.client.encoding import compact_json
from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
lazy from conduit.staging import stage_files


class StdoutCollector:
    """Holds a command's stdout: in memory if it is UTF-8, and otherwise in the file `path`.

    With `on_text`, the output is streamed for as long as it is UTF-8.
    """

    def __init__(self, path: Path, on_text: Callable[[str], None] | None = None) -> None:
        self._path = path
        self._on_text = on_text
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")()
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._file:
            self._file.close()

    @property
    def is_binary(self) -> bool:
        return self._file is not None

    def append(self, data: bytes) -> None:
        """Add `data`. Raises `ConduitError` past the size limit, or if the disk is full."""
        self._buffer += data
        if self._on_text and not self._file:
            try:
                self._on_text(self._decoder.decode(data))
            except UnicodeDecodeError:
                self._write_buffer()
        if self._file or len(self._buffer) > limits.PARAMS_BYTES:
            if not self._file and _is_utf8_prefix(self._buffer):
                raise ConduitError(
                    ErrorCode.TOO_LARGE,
                    "The handler printed more than 8 MiB of text.",
                    hint="It can leave files in $CONDUIT_REPLY_DIR.",
                )
            self._write_buffer()

    def finish(self) -> Any:
        """Return the result, or None if it is not UTF-8. Streamed output is returned unchanged."""
        if not self._file:
            with suppress(UnicodeDecodeError):
                text = self._buffer.decode("utf-8-sig")
                return text if self._on_text else _parse_result(text)
        self._write_buffer()
        return None

    def save(self) -> None:
        """Write text output to `path` too, if the disk has space."""
        if not self._file:
            with suppress(OSError):
                self._path.write_bytes(self._buffer)

    def _write_buffer(self) -> None:
        try:
            self._file = self._file or self._path.open("wb")
            self._file.write(self._buffer.take_bytes())
            self._file.flush()
        except OSError as error:
            cause = f"The handler's output cannot be stored: {error.strerror}."
            raise ConduitError(ErrorCode.HANDLER_FAILED, cause) from None
        if self._file.tell() > limits.ATTACHMENT_BYTES:
            raise ConduitError(ErrorCode.TOO_LARGE, "The handler printed more than 1 GiB.")


def _is_utf8_prefix(data: bytearray) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError:
        return False
    return True


def _parse_result(text: str) -> Any:
    """Return a JSON object or array as such, and other text without its final newline."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ConduitError):
            return compact_json(text)
    return text.removesuffix("\n").removesuffix("\r") if text.endswith("\n") else text


def stage_reply(home: Home, scratch_directory: Path) -> dict[str, Any] | None:
    """Stage the file `stdout` and the entries of `reply` in `scratch_directory`, as a bundle.

    A subdirectory becomes NAME.tar. Entries past the limit on attachments share `files.tar`.
    """
    stdout_path, reply_directory = scratch_directory / "stdout", scratch_directory / "reply"
    paths = [stdout_path] if stdout_path.exists() else []
    archive_directory = scratch_directory / "archives"
    try:
        entries = sorted(reply_directory.iterdir()) if reply_directory.is_dir() else []
        entries = [entry for entry in entries if _has_content(entry)]
        archive_directory.mkdir()
        overflow: list[Path] = []
        if len(paths) + len(entries) > limits.ATTACHMENTS:
            split_index = limits.ATTACHMENTS - len(paths) - 1
            entries, overflow = entries[:split_index], entries[split_index:]
        for entry in entries:
            archive_path = archive_directory / f"{entry.name}.tar"
            paths.append(_create_archive(archive_path, [entry]) if entry.is_dir() else entry)
        if overflow:
            paths.append(_create_archive(scratch_directory / "files.tar", overflow))
    except OSError as error:
        raise ConduitError(ErrorCode.INVALID_ATTACHMENT, f"{error}.") from None
    return stage_files(home, paths)


def _has_content(path: Path) -> bool:
    """Return False for an empty directory, a socket, a FIFO or a dangling symlink."""
    return path.is_file() or (path.is_dir() and bool(os.listdir(path)))


def _create_archive(archive_path: Path, entries: list[Path]) -> Path:
    with tarfile.open(archive_path, "w") as archive:
        for entry in entries:
            archive.add(entry.resolve(), entry.name)
    return archive_path
