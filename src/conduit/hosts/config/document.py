"""A config file being edited. Each edit is parsed again, and rejected if other data changed."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from conduit.hosts.config import jsonc, toml, yaml
from conduit.hosts.config.syntax import KeyPath, Syntax

SYNTAXES: dict[str, Syntax] = {".json": jsonc, ".jsonc": jsonc, ".toml": toml, ".yaml": yaml}


class Document:
    """The text and data of one file. Raises ValueError if it cannot be read or edited safely."""

    def __init__(self, text: str, suffix: str) -> None:
        self.preserved_paths: Collection[KeyPath] = ()
        """Containers that `remove` keeps when it empties them."""
        self._syntax = SYNTAXES[suffix]
        self._newline = "\r\n" if 0 < text.count("\n") == text.count("\r\n") else "\n"
        self._text = text.replace(self._newline, "\n")
        self._data = self._syntax.load(self._text)
        if not isinstance(self._data, dict):
            raise ValueError("it does not hold a table of settings")

    @property
    def text(self) -> str:
        return self._text.replace("\n", self._newline)

    def get(self, key_path: KeyPath) -> Any:
        """Return the value at `key_path`, or None."""
        return _lookup(self._data, key_path)

    def has_key(self, key_path: KeyPath) -> bool:
        container = self.get(key_path[:-1])
        return isinstance(container, dict) and key_path[-1] in container

    def list_empty_paths(self, key_path: KeyPath = ()) -> list[KeyPath]:
        """Return the paths below `key_path` of the keys whose value is null, `{}` or `[]`."""
        value = self.get(key_path)
        if isinstance(value, dict) and value:
            return [path for key in value for path in self.list_empty_paths((*key_path, key))]
        return [key_path] if key_path and value in (None, {}, []) else []

    def set(self, key_path: KeyPath, value: Any) -> None:
        """Store `value` at `key_path`, creating any missing container."""
        if self.get(key_path) == value and (value is not None or self.has_key(key_path)):
            return
        parent, key = key_path[:-1], key_path[-1]
        container = self.get(parent)
        if container is None:
            self.set(parent, {key: value} if isinstance(key, str) else [value])
            return
        if not isinstance(container, dict if isinstance(key, str) else list):
            expected_type = "a table" if isinstance(key, str) else "a list"
            raise ValueError(f"`{_format_path(parent)}` is not {expected_type}")
        if isinstance(container, dict) and key in container:
            if parent and len(container) == 1:
                self.set(parent, {key: value})
                return
            self._delete(key_path)

        def change(data: Any) -> None:
            if isinstance(key, str):
                _lookup(data, parent)[key] = value
            else:
                _lookup(data, parent).append(value)

        self._commit_edit(self._syntax.insert(self._text, key_path, value), key_path, change)

    def append(self, key_path: KeyPath, value: Any) -> None:
        elements = self.get(key_path)
        self.set((*key_path, len(elements) if isinstance(elements, list) else 0), value)

    def remove(self, key_path: KeyPath) -> None:
        """Delete the value at `key_path`, and each container that this empties."""
        while len(key_path) > 1 and len(self.get(key_path[:-1])) == 1:
            if key_path[:-1] in self.preserved_paths:
                with suppress(ValueError):  # A YAML block mapping cannot be empty.
                    self._delete(key_path)
                    return
            key_path = key_path[:-1]
        self._delete(key_path)

    def _delete(self, key_path: KeyPath) -> None:
        edited = self._syntax.delete(self._text, key_path)
        self._commit_edit(
            edited, key_path, lambda data: _lookup(data, key_path[:-1]).pop(key_path[-1])
        )

    def _commit_edit(self, text: str, key_path: KeyPath, change: Callable[[Any], object]) -> None:
        expected = _copy_without_aliases(self._data)
        change(expected)
        try:
            is_exact = self._syntax.load(text) == expected
        except ValueError:
            is_exact = False
        if not is_exact:
            raise ValueError(
                f"changing `{_format_path(key_path)}` in place would alter other settings"
            )
        self._text, self._data = text, expected


def _lookup(data: Any, key_path: KeyPath) -> Any:
    for key in key_path:
        if isinstance(data, dict):
            data = data.get(key)
        elif isinstance(data, list) and isinstance(key, int) and key < len(data):
            data = data[key]
        else:
            return None
    return data


def _copy_without_aliases(data: Any) -> Any:
    """Return a deep copy in which a YAML alias is no longer the same object as its anchor."""
    if isinstance(data, dict):
        return {key: _copy_without_aliases(value) for key, value in data.items()}
    return [_copy_without_aliases(element) for element in data] if isinstance(data, list) else data


def _format_path(key_path: KeyPath) -> str:
    return ".".join(map(str, key_path))
