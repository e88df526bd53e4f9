"""Splicing an item into or out of `{...}` or `[...]`, in JSON or in YAML's flow style."""

import json
import re
import textwrap
from dataclasses import dataclass
from typing import Any

COMMA = re.compile(r"\s*,")
LINE_END = re.compile(r"[ \t,]*\n")


@dataclass(frozen=True)
class Brackets:
    """One bracketed container: its offsets in `text`, and the span of each of its items."""

    text: str
    code: str  # The text with its comments blanked out, so that offsets agree.
    opening: int
    closing: int
    items: list[tuple[int, int]]

    def append(self, key: str | int, value: Any) -> str:
        text = self.text
        indent = self._get_indent(self.opening)
        item_indent = (
            self._get_indent(self.items[-1][0]) if self.items else indent + self._get_indent_unit()
        )
        is_single_line = bool(self.items) and "\n" not in text[self.opening : self.closing]
        item = json.dumps(
            value, indent=None if is_single_line else self._get_indent_unit(), ensure_ascii=False
        )
        if isinstance(key, str):
            item = f"{json.dumps(key)}: {item}"
        item = f" {item}" if is_single_line else "\n" + textwrap.indent(item, item_indent)

        # Insert after any comment that follows the last item, so that the two stay adjacent.
        offset = len(text[: self.closing].rstrip())
        if not self.items:
            return f"{text[:offset]}{item}\n{indent}{text[self.closing :]}"
        last_end = self.items[-1][1]
        if COMMA.match(self.code, last_end):
            return f"{text[:offset]}{item},{text[offset:]}"
        return f"{text[:last_end]},{text[last_end:offset]}{item}{text[offset:]}"

    def remove(self, index: int) -> str:
        text = self.text
        start, end = self.items[index]
        before = text[:start].rstrip()
        follows_comment = before[-1] != self.code[len(before) - 1]
        if follows_comment and not LINE_END.match(text, end):
            before = text[:start]  # The comment needs its line break.
        if comma := COMMA.match(self.code, end):
            return before + text[end : comma.end() - 1] + text[comma.end() :]
        if index:
            offset = self.code.index(",", self.items[index - 1][1])
            return before[:offset] + before[offset + 1 :] + text[end:]
        if len(before) == self.opening + 1 and not text[end : self.closing].strip():
            return before + text[self.closing :]
        return before + text[end:]

    def _get_indent(self, offset: int) -> str:
        line = self.text[self.text.rfind("\n", 0, offset) + 1 : offset]
        return line[: len(line) - len(line.lstrip())]

    def _get_indent_unit(self) -> str:
        """Return the file's unit of indentation."""
        first = re.search(r'^([ \t]+)"', self.code, re.MULTILINE)
        return first[1] if first else "  "
