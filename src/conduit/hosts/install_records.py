"""What `install --remove` needs in order to restore a config file byte for byte.

Deleting conduit's entries restores most files. A record stores only the remaining difference, and
never a copy of the file, which can contain secrets.
"""

import hashlib
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import msgspec

from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.hosts.config.syntax import KeyPath
from conduit.hosts.settings import RemovableSetting, parse_document
from conduit.platform.user_files import read_text, replace_text

type Fragment = str | tuple[int, int]  # Literal text, or a span of the text being edited.
type Splice = tuple[int, int, list[Fragment]]  # Start, end and replacement.


class ReplacedValue(msgspec.Struct):
    """A key that `install` set to `installed`. `original` is UNSET if the key did not exist."""

    key_path: KeyPath
    installed: Any
    original: Any = msgspec.UNSET


class InstallRecord(msgspec.Struct, omit_defaults=True):
    """How one file differed before the first `install`.

    `empty_values` were empty containers that conduit added entries to. If the text without
    conduit's entries has the hash `digest`, then `splices` give the
    original text, or with `was_created` there was no file.
    """

    empty_values: list[tuple[KeyPath, Any]] = []
    replaced_values: list[ReplacedValue] = []
    digest: str = ""
    splices: list[Splice] = []
    was_created: bool = False


class InstalledFile:
    """One config file, and all the settings that conduit can have in it."""

    def __init__(self, path: Path, settings: Sequence[RemovableSetting]) -> None:
        self._path = path
        self._settings = settings

    def restore_text(self, text: str | None, record: InstallRecord) -> str | None:
        """Return `text` as it would be without conduit, or None if there would be no file."""
        if text is None:
            return None
        text = self._remove_entries(text, record)
        if _hash_text(text) != record.digest:
            return text
        source = text
        for start, end, fragments in reversed(record.splices):
            replacement = "".join(f if isinstance(f, str) else source[slice(*f)] for f in fragments)
            text = text[:start] + replacement + text[end:]
        return None if record.was_created else text

    def create_record(
        self, original_text: str | None, text: str, opt_in_paths: Sequence[KeyPath]
    ) -> InstallRecord:
        """Return the record with which `restore_text` turns `text` into `original_text`."""
        original, installed = (parse_document(t, self._path) for t in (original_text, text))
        record = InstallRecord(was_created=original_text is None)
        for path in original.list_empty_paths():
            if installed.get(path) != original.get(path) and path not in opt_in_paths:
                record.empty_values.append((path, original.get(path)))
        for path in opt_in_paths:
            if installed.get(path) != original.get(path):
                value = original.get(path) if original.has_key(path) else msgspec.UNSET
                record.replaced_values.append(ReplacedValue(path, installed.get(path), value))
        remainder = self._remove_entries(text, record)
        if remainder != original_text:
            record.digest = _hash_text(remainder)
            record.splices = _compute_splices(remainder, original_text or "")
        return record

    def _remove_entries(self, text: str, record: InstallRecord) -> str:
        document = parse_document(text, self._path)
        unedited_text = document.text
        document.preserved_paths = [path for path, _ in record.empty_values]
        for replaced in record.replaced_values:
            if document.get(replaced.key_path) != replaced.installed:
                continue  # The user has changed it since.
            if replaced.original is msgspec.UNSET:
                document.remove(replaced.key_path)
            else:
                document.set(replaced.key_path, replaced.original)
        for setting in self._settings:
            if setting.is_in(document):
                setting.remove(document)
        if document.text == unedited_text:
            return text
        for path, value in record.empty_values:
            if not document.get(path):
                document.set(path, value)
        return document.text


class InstallRecordStore:
    """The records by file path, in `install.json`."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._path = Path(home.path, "install.json")
        try:
            text = read_text(self._path) or "{}"
            self._records = msgspec.json.decode(text, type=dict[str, InstallRecord])
        except ValueError:
            raise ConduitError(
                ErrorCode.BAD_HOME, f"{self._path} is damaged.", hint="Delete it, and run again."
            ) from None

    def get_record(self, path: Path) -> InstallRecord:
        return self._records.get(str(path), InstallRecord())

    def save_record(self, path: Path, record: InstallRecord) -> None:
        if record == self.get_record(path):
            return
        self._records[str(path)] = record
        if record == InstallRecord():
            del self._records[str(path)]
        if self._records:
            self._home.create()
            replace_text(self._path, msgspec.json.encode(self._records).decode())
        else:
            self._path.unlink()


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _compute_splices(source: str, target: str) -> list[Splice]:
    """Compare by lines, and trim the text that each changed block has in common."""
    source_lines, target_lines = source.splitlines(True), target.splitlines(True)
    splices = []
    for tag, i, i_end, j, j_end in SequenceMatcher(None, source_lines, target_lines).get_opcodes():
        if tag != "equal":
            old, new = "".join(source_lines[i:i_end]), "".join(target_lines[j:j_end])
            prefix = _count_common_characters(old, new)
            suffix = _count_common_characters(old[prefix:][::-1], new[prefix:][::-1])
            offset = sum(map(len, source_lines[:i]))
            replacement = _encode_fragments(new[prefix : len(new) - suffix], source)
            splices.append((offset + prefix, offset + len(old) - suffix, replacement))
    return splices


def _encode_fragments(text: str, source: str) -> list[Fragment]:
    """Refer to each word that `source` contains by its span, so that no secret is copied."""
    fragments: list[Fragment] = []
    for word, separator in re.findall(r"(\w+)|(\W+)", text):
        offset = source.find(word) if word else -1
        fragments.append(word + separator if offset < 0 else (offset, offset + len(word)))
    return fragments


def _count_common_characters(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
