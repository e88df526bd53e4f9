"""Writing a large line to a client without holding it in memory while the client is stalled."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO
lazy from tempfile import TemporaryFile

from conduit import limits
from conduit.node.line_stream import ChunkedLine, encoder

_CHUNK_BYTES = 256 * limits.KIB


def create_spooled_line(create_line: Callable[[], object | None], directory: str) -> ChunkedLine:
    """Return a line that calls `create_line` only once all earlier output has been written.

    What exceeds one chunk waits in an unnamed file in `directory`, so a connection has at most one
    such file. If `create_line` returns None, nothing is written.
    """
    return ChunkedLine(_iter_chunks(create_line, directory))


def _iter_chunks(create_line: Callable[[], object | None], directory: str) -> Iterator[bytes]:
    data = _encode_line(create_line())
    if len(data) > _CHUNK_BYTES and (file := _write_temporary_file(data, directory)):
        del data
        with file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
    else:
        yield data


def _encode_line(line: object | None) -> bytes:
    return b"" if line is None else encoder.encode(line) + b"\n"


def _write_temporary_file(data: bytes, directory: str) -> IO[bytes] | None:
    """Return a file positioned at the start of `data`, or None if the disk cannot hold it."""
    with suppress(OSError):
        file = TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        with suppress(OSError):
            if file.write(data) == len(data):
                file.seek(0)
                return file
        file.close()
    return None
