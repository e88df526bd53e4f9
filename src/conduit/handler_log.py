"""The recent stderr of an agent's handlers, which `conduit handlers --logs` prints."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from conduit import limits
from conduit.home import Home
from conduit.model.names import parse_name
from conduit.platform.positional_io import write_at

MAX_LOG_FILE_BYTES = limits.MIB
_HEADING = rb"^--- \d{4}-\d\d-\d\d \d\d:\d\d:\d\d (.*)\n"


class HandlerLog:
    """One file for an agent, and one older file. Several processes may append to it."""

    def __init__(self, home: Home, agent_name: str) -> None:
        self._path = f"{home.run}/stderr-{parse_name(agent_name)}.log"
        self._previous_path = self._path + ".1"
        self._last_source = ""
        self._last_size = 0
        self._is_at_line_start = True

    def append(self, source: str, data: bytes) -> None:
        """Append `data`, under a heading if the previous data had another `source`."""
        # A full disk must not fail the request.
        with suppress(OSError), open(self._path, "ab", opener=_open_private) as file:
            if (source, file.tell()) != (self._last_source, self._last_size):
                heading = f"--- {time.strftime('%Y-%m-%d %H:%M:%S')} {source}\n"
                data = (heading if self._is_at_line_start else f"\n{heading}").encode() + data
            file.write(data)
            self._last_source, self._last_size = source, file.tell()
            self._is_at_line_start = data.endswith(b"\n")
            if self._last_size > MAX_LOG_FILE_BYTES:
                os.replace(self._path, self._previous_path)

    def read(self) -> str:
        content = b""
        for path in (self._previous_path, self._path):
            with suppress(FileNotFoundError), open(path, "rb") as file:
                content += file.read()
        return content.replace(b"\0", b"").decode(errors="replace")


def erase_request_logs(home: Home, request_ids: Iterable[str]) -> None:
    """Overwrite the stderr of these requests with zeros, in place, since handlers may append."""
    sources = tuple(f"request {request_id} from ".encode() for request_id in request_ids)
    for path in Path(home.run).glob("stderr-*.log*"):
        with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
            content = file.read()
            headings = list(re.finditer(_HEADING, content, re.MULTILINE))
            ends = [*(heading.start() for heading in headings[1:]), len(content)]
            for heading, end in zip(headings, ends, strict=False):
                if heading[1].startswith(sources):
                    length = end - heading.end() - content.endswith(b"\n", heading.end(), end)
                    write_at(file.fileno(), bytes(length), heading.end())


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
