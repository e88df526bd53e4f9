"""JSON, with or without comments and trailing commas."""

import json
import re
from typing import Any

from conduit.hosts.config.brackets import Brackets
from conduit.hosts.config.syntax import KeyPath

STRING = r'"(?:[^"\\\n]|\\.)*+"'
COMMENT = re.compile(rf"({STRING})|//[^\n]*|/\*(?s:.*?)\*/")
TRAILING_COMMA = re.compile(rf"({STRING})|,(?=\s*[}}\]])")
SEPARATORS = re.compile(r"[\s,:]*")
DECODER = json.JSONDecoder()


def load(text: str) -> Any:
    strict = _blank_matches(TRAILING_COMMA, _blank_matches(COMMENT, text))
    return json.loads(strict) if strict.strip() else {}


def insert(text: str, key_path: KeyPath, value: Any) -> str:
    if not _blank_matches(COMMENT, text).strip():
        text = f"{text.rstrip()}\n{{}}\n".lstrip()
    container, _ = _find_container(text, key_path)
    return container.append(key_path[-1], value)


def delete(text: str, key_path: KeyPath) -> str:
    container, indexes = _find_container(text, key_path)
    index = indexes[key_path[-1]]
    start, end = container.items[index]
    # A comment inside the item is the user's, so it is preserved.
    comments = [match[0] for match in COMMENT.finditer(text, start, end) if not match[1]]
    if comments:
        for comment in comments:
            text = text[:start] + comment + "\n" + text[start:]
            start += len(comment) + 1
        container, _ = _find_container(text, key_path)
    return container.remove(index)


def _blank_matches(pattern: re.Pattern[str], text: str) -> str:
    """Replace the matches of `pattern` outside strings with spaces, preserving offsets."""
    return pattern.sub(lambda match: match[1] or re.sub(r".", " ", match[0]), text)


def _find_container(text: str, key_path: KeyPath) -> tuple[Brackets, dict[str | int, int]]:
    """Return the container of the last key in `key_path`, and the index of each of its keys."""
    code = _blank_matches(COMMENT, text)
    strict = _blank_matches(TRAILING_COMMA, code)

    def skip_separators(offset: int) -> int:
        separators = SEPARATORS.match(strict, offset)
        return separators.end() if separators else offset

    opening = skip_separators(0)
    for depth, path_key in enumerate(key_path, 1):
        items: list[tuple[int, int]] = []
        indexes: dict[str | int, int] = {}
        values: dict[str | int, int] = {}
        start = skip_separators(opening + 1)
        while strict[start] not in "]}":
            key: str | int = len(items)
            value_start = start
            if strict[opening] == "{":
                key, key_end = DECODER.raw_decode(strict, start)
                value_start = skip_separators(key_end)
            _, end = DECODER.raw_decode(strict, value_start)
            indexes[key], values[key] = len(items), value_start
            items.append((start, end))
            start = skip_separators(end)
        if depth < len(key_path):
            opening = values[path_key]
    return Brackets(text, code, opening, start, items), indexes
