"""Fitting text into a host's output limit. Text that does not fit is saved in a file."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
lazy import tempfile

from conduit.home import Home
from conduit.presentation.prompts import Json, quote_message

RETENTION_SECONDS = 7 * 24 * 3600


def truncate_text(text: str, max_length: int, home: Home, *, keep_end: bool = False) -> str:
    """Return at most `max_length` characters. A cut text has a line that names a full copy."""
    if _count_characters(text) <= max_length:
        return text
    try:
        location = f"All of it is in {_save_text(text, home)}"
    except OSError as error:
        location = f"The rest cannot be saved ({error.strerror}). `conduit log --json` has it."
    if keep_end:
        # The cut can be inside a peer's text, so what follows it is indented.
        notice = f"This is only the end of {len(text):,} characters. {location}\n  ..."
        suffix = text[-max_length:].encode("utf-16-le", "replace")[
            -2 * (max_length - len(notice)) :
        ]
        return notice + suffix.decode("utf-16-le", "ignore")
    notice = f"\nThis is only the start of {len(text):,} characters. {location}"
    prefix = text[:max_length].encode("utf-16-le", "replace")[: 2 * (max_length - len(notice))]
    return prefix.decode("utf-16-le", "ignore") + notice


def quote_messages(messages: Sequence[Json], max_length: int, home: Home) -> list[str]:
    """Quote the leading `messages` that fit in `max_length`. Only the first can be truncated."""
    quotes: list[str] = []
    for message in messages:
        quote = quote_message(message)
        if not quotes:
            quote = truncate_text(quote, max_length, home)
        elif _count_characters(quote) > max_length:
            break
        quotes.append(quote)
        max_length -= _count_characters(quote) + len("\n\n")
    return quotes


def _count_characters(text: str) -> int:
    """Count UTF-16 code units, as the hosts that are written in JavaScript do."""
    return len(text.encode("utf-16-le", "replace")) // 2


def _save_text(text: str, home: Home) -> str:
    directory = Path(home.results)
    directory.mkdir(0o700, exist_ok=True)
    for old_file in directory.iterdir():
        with suppress(OSError):  # Another process may have deleted it.
            if old_file.stat().st_mtime < time.time() - RETENTION_SECONDS:
                os.unlink(old_file)
    descriptor, path = tempfile.mkstemp(".txt", "", directory)
    with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
        file.write(text)
    return path
