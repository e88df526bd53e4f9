"""The interface that each file format implements."""

from typing import Any, Protocol

# The keys and list indexes that lead from the root of a file to one value.
type KeyPath = tuple[str | int, ...]


class Syntax(Protocol):
    """Each function raises ValueError, naming the line, for text that it cannot handle."""

    def load(self, text: str) -> Any:
        """Return the file's data as dicts and lists."""

    def insert(self, text: str, key_path: KeyPath, value: Any) -> str:
        """Return `text` with `value` appended to an existing container."""

    def delete(self, text: str, key_path: KeyPath) -> str:
        """Return `text` without the item at `key_path`."""
