"""Calls that take time: staging attachments, and showing progress on a terminal."""

import shutil
import sys
lazy from typing import Any

from conduit.client.connection import Connection
from conduit.errors import ConduitError
from conduit.presentation.formatting import describe_status, format_one_line
lazy from conduit import staging

_BAR_WIDTH = 24


class StatusLine:
    """One line on stderr, which each update overwrites. Create it only for a terminal."""

    def __init__(self) -> None:
        self._state = ""
        self._copied_bytes = 0
        self._is_visible = False

    def show_copy_progress(self, block_size: int) -> None:
        self._copied_bytes += block_size
        self.show(f"copying files: {self._copied_bytes / 1e6:,.0f} MB")

    def show_event(self, name: str, data: dict[str, Any]) -> None:
        if name == "status":
            self._state = data["state"]
            self.show(describe_status(data))
        elif name == "progress" and "total" in data:
            amount = f"{data['done'] / 1e6:,.0f} of {data['total'] / 1e6:,.0f} MB"
            self.show(f"sending files {format_bar(data['done'], data['total'])} {amount}")
        elif name == "progress":
            self.show(f"{self._state}: {data['text'].strip()[-200:]}")

    def show(self, text: str) -> None:
        width = shutil.get_terminal_size().columns - 1
        sys.stderr.write(f"\r\x1b[2K\x1b[2m{format_one_line(text, width)[:width]}\x1b[0m")
        sys.stderr.flush()
        self._is_visible = bool(text)

    def clear(self) -> None:
        if self._is_visible:
            self.show("")


def format_bar(done: int, total: int) -> str:
    return f"[{'#' * (_BAR_WIDTH * done // max(total, 1)):.<{_BAR_WIDTH}}]"


def call_with_attachments(
    connection: Connection,
    operation: str,
    fields: dict[str, Any],
    paths: list[str],
    line: StatusLine | None,
) -> Any:
    """Stage `paths`, showing the progress on `line`, and make the call with them."""
    on_progress = line.show_copy_progress if line else None

    def offer_files(bundle: dict[str, Any]) -> None:
        if operation == "send":
            connection.call("offer_files", fields | {"bundle": bundle})

    try:
        bundle = staging.stage_files(connection.home, paths, on_progress, offer_files)
    finally:
        if line:
            line.clear()
    try:
        return connection.call(operation, fields | {"bundle": bundle})
    except ConduitError as error:
        staging.discard_files(connection.home, bundle, error)
        raise
