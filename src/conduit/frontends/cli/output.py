"""Printing. Control characters are escaped, so that a peer's text cannot drive the terminal."""

import sys
lazy from collections.abc import Sequence
lazy from typing import Any, TextIO

lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

from conduit.errors import ConduitError
from conduit.model import states
from conduit.model.exact_json import encode_json
from conduit.presentation.formatting import escape_control_characters, format_one_line

OK, FAILED, REFUSED, PENDING = 0, 1, 2, 3

_COLOURS = {"online": "green", "up": "green", "answered": "green", "offline": "dim", "down": "red"}
_COLOURS |= {"failed": "red", "expired": "red", "queued": "yellow", "accepted": "yellow"}


def print_text(text: str, stream: TextIO | None = None) -> None:
    print(escape_control_characters(text), file=stream or sys.stdout, flush=True)


def print_stderr(text: str) -> None:
    print_text(text, sys.stderr)


def print_json(value: Any) -> None:
    print(encode_json(value, indent=2 if sys.stdout.isatty() else None), flush=True)


def print_result(args: Any, value: Any, text: str) -> int:
    """Print `value` with --json, or else `text`. Return the exit status OK."""
    if args.json:
        print_json(value)
    else:
        print_text(text)
    return OK


def print_error(error: ConduitError, as_json: bool) -> None:
    if as_json:
        print_json({"ok": False, "error": error.as_json()})
    else:
        print_stderr(f"conduit: {error.message}")


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [[format_one_line(cell) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        lines = [[heading.upper() for heading in headings], *cells]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print_text(
            "\n".join(
                "  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines
            )
        )
        return
    table = Table(box=None, header_style="bold", pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading.upper(), no_wrap=index == 0, overflow="fold")
    for row in cells:
        table.add_row(*(Text(cell, style=_COLOURS.get(cell, "")) for cell in row))
    Console().print(table)


def get_exit_status(status: dict[str, Any]) -> int:
    if status["ok"]:
        return OK
    return FAILED if status["state"] in states.TERMINAL_STATES else PENDING
