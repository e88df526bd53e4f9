"""Parsing and formatting names, addresses and ids."""

import re
from collections.abc import Iterable
from functools import lru_cache
from posixpath import splitext
lazy import difflib

from conduit import limits
from conduit.errors import ConduitError, ErrorCode

OPEN_NAMESPACE = "open"
_TYPO_SIMILARITY = 0.75  # That of a transposition in a name of four letters.

_NAME_PATTERN = re.compile(rf"[A-Za-z0-9._-]{{1,{limits.NAME_LENGTH}}}")


POOL_PREFIX = "any:"
ROOM_PREFIX = "room:"


def quote_text(text: str, max_length: int = 80) -> str:
    """Return untrusted `text`, truncated and escaped for use in an error message."""
    return repr(text if len(text) <= max_length else text[:max_length] + "...")


def sanitize_name(text: str) -> str:
    """Return the nearest valid name to `text`, such as a host name."""
    name = re.sub(r"[^a-z0-9._-]+", "-", text.lower()).strip("-")
    return name[: limits.NAME_LENGTH] or "node"


@lru_cache(maxsize=4096)
def parse_name(text: str) -> str:
    """Return the canonical form of an agent or node name: lowercase, with no leading `@`."""
    name = text.strip().removeprefix("@")
    if not _NAME_PATTERN.fullmatch(name):
        raise ConduitError(
            ErrorCode.INVALID_NAME,
            f"{quote_text(text)} is not a name.",
            hint=f"Use 1 to {limits.NAME_LENGTH} letters, digits, '.', '_' or '-', "
            f"such as '{sanitize_name(name)}'.",
        )
    return name.lower()


def parse_address(text: str) -> tuple[str, str]:
    """Split `agent@namespace`. The namespace is a node or a bridge, and empty for a bare name."""
    name, separator, namespace = text.strip().removeprefix("@").partition("@")
    return parse_name(name), parse_name(namespace) if separator else ""


def is_room_address(text: str) -> bool:
    return text.lstrip()[: len(ROOM_PREFIX)].lower() == ROOM_PREFIX


def parse_pool(text: str) -> str:
    """Return the canonical form of the address `any:NAME`, or "" if `text` is another address."""
    text = text.strip().lower()
    if not text.startswith(POOL_PREFIX):
        return ""
    name = text.removeprefix(POOL_PREFIX).strip()
    if not (0 < len(name) <= limits.METHOD_LENGTH and name.isprintable()) or "@" in name:
        raise ConduitError(
            ErrorCode.INVALID_NAME,
            f"{quote_text(text)} is not a pool.",
            hint="Use any:NAME, with an agent's name or a capability, and no node.",
        )
    return POOL_PREFIX + name


@lru_cache(maxsize=4096)
def is_mailbox(text: str) -> bool:
    """Return whether `text` is a node's canonical name for an agent: `name` or `name@bridge`."""
    return text == text.lower() and all(map(_NAME_PATTERN.fullmatch, text.split("@", 1)))


def check_id(text: str) -> str:
    if not (0 < len(text) <= limits.ID_LENGTH and text.isprintable()):
        raise ConduitError(
            ErrorCode.INVALID_ID,
            f"{quote_text(text)} is not an id.",
            hint=f"Use 1 to {limits.ID_LENGTH} printable characters.",
        )
    return text


def reserve_file_name(requested_name: str, used_names: set[str]) -> str:
    """Return a printable file name that is not in `used_names`, ignoring case, and add it there."""
    name = "".join(character if character.isprintable() else "_" for character in requested_name)
    (stem, suffix), number = splitext(name), 1
    while name.casefold() in used_names:
        number += 1
        name = f"{stem}-{number}{suffix}"
    used_names.add(name.casefold())
    return name


def find_near_matches(text: str, choices: Iterable[str]) -> list[str]:
    spellings = {choice.lower(): choice for choice in choices}
    return [spellings[match] for match in difflib.get_close_matches(text.lower(), spellings)]


def find_misspelled(name: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` that `name` is probably a typo of, if any.

    Names that differ only in a number or a one-letter suffix are a series, and not typos.
    """

    def get_stem(text: str) -> str:
        return re.sub(r"[-_.]?\d+|[-_.][a-z]$", "", text)

    candidates = [other for other in names if get_stem(other) != get_stem(name)]
    return next(iter(difflib.get_close_matches(name, candidates, 1, _TYPO_SIMILARITY)), None)


def format_list(names: Iterable[str], max_count: int = 10) -> str:
    """Return up to `max_count` of `names`, sorted, followed by the number omitted."""
    ordered = sorted(names)
    remainder = f" and {len(ordered) - max_count} more" if len(ordered) > max_count else ""
    return ", ".join(ordered[:max_count]) + remainder
