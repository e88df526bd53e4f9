"""The `Syntax` for TOML."""

import re
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable, Item, Table

from conduit.hosts.config.syntax import KeyPath


def load(text: str) -> Any:
    try:
        return tomlkit.parse(text).unwrap()
    except TOMLKitError as error:
        raise ValueError(str(error)) from None


def insert(text: str, key_path: KeyPath, value: Any) -> str:
    document = tomlkit.parse(text)
    container = _find_table(document, key_path[:-1])
    if not isinstance(value, dict):
        container[key_path[-1]] = value
    elif isinstance(container, InlineTable):
        container[str(key_path[-1])] = inline = tomlkit.inline_table()
        inline.update(value)
    else:
        # At the end, where it cannot come between a comment and the table that it is about.
        for key in reversed(key_path):
            value = {key: value}
        return (text and text.removesuffix("\n") + "\n\n") + tomlkit.dumps(value)
    return tomlkit.dumps(document)


def delete(text: str, key_path: KeyPath) -> str:
    # To tomlkit, the comments above a table belong to the table before it, and would go with
    # that one. So a table is emptied of values first, and then loses its header line.
    document = tomlkit.parse(text)
    _delete_values(_find_table(document, key_path[:-1]), key_path[-1])
    name = r"\s*\.\s*".join(rf"""["']?{re.escape(str(key))}["']?""" for key in key_path)
    header = rf"(?:^\n)?^[ \t]*\[\s*{name}\s*(?:\.[^\]\n]+)?\][ \t]*(?:\n|\Z|(?=#))"
    document = tomlkit.parse(re.sub(header, "", tomlkit.dumps(document), flags=re.MULTILINE))
    _find_table(document, key_path[:-1]).pop(key_path[-1], None)
    return tomlkit.dumps(document)


def _find_table(table: Any, key_path: KeyPath) -> Any:
    for key in key_path:
        table = table.get(key, {})
    return table


def _delete_values(table: Any, key: str | int) -> None:
    """Delete every value at or below `key`, preserving headers and comments."""
    value = table[key]
    if isinstance(value, dict) and not isinstance(value, InlineTable):
        for child_key in list(value):
            _delete_values(value, child_key)
        return
    del table[key]
    if isinstance(value, Item) and isinstance(table, Table) and value.trivia.comment:
        table.add(tomlkit.comment(value.trivia.comment.lstrip("# ")))
