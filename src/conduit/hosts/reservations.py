"""The table of agent names that host sessions have reserved, stored in `windows.json`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path

from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.hosts.processes import ProcessInfo
from conduit.platform.locks import wait_for_lock
from conduit.platform.user_files import read_text, replace_text

_MAX_SESSION_IDS = 100


@dataclass(frozen=True)
class NameReservation:
    """The last holder of a name. The field names are stored, with `directory` as "folder".

    `stem` is the name without its number, and `directory` the working one. `pid` and `started`
    identify the host's process. `session` identifies the holder within a process that runs several
    sessions. `session_id` is the host's id of the holder's conversation, once a hook has reported
    it, and `session_ids` lists the conversations that get the name back when they are resumed.
    """

    stem: str
    directory: str
    pid: int
    started: float
    session: str
    host: str = ""
    session_id: str = ""
    session_ids: list[str] = field(default_factory=list)

    @property
    def holder(self) -> object:
        return self.session or (self.pid, self.started)

    def as_json(self) -> dict[str, object]:
        fields = asdict(self)
        fields["folder"] = fields.pop("directory")
        return fields

    def is_live(self) -> bool:
        return bool(self.pid) and ProcessInfo(self.pid).start_time == self.started


class ReservationTable:
    """The reservations by name, as of when the table was loaded."""

    def __init__(self, home: Home) -> None:
        self._path = _get_table_path(home)
        try:
            records = json.loads(read_text(self._path) or "{}")
            self._entries = {
                name: NameReservation(directory=record.pop("folder"), **record)
                for name, record in records.items()
            }
        except ValueError, TypeError, KeyError, AttributeError:
            raise ConduitError(
                ErrorCode.BAD_HOME,
                f"{self._path} is damaged.",
                hint="Delete it, and restart any host session that is open.",
            ) from None

    @classmethod
    @contextmanager
    def edit(cls, home: Home) -> Iterator[ReservationTable]:
        """Yield the table under its lock, and save any change."""
        home.create()
        lock = wait_for_lock(f"{home.run}/windows.lock")
        try:
            table = cls(home)
            original = dict(table._entries)
            yield table
            if table._entries != original:
                replace_text(
                    table._path, json.dumps(table._entries, default=NameReservation.as_json)
                )
        finally:
            os.close(lock)

    def find_by_process(self, process: ProcessInfo) -> tuple[str, NameReservation] | None:
        for name, entry in self._entries.items():
            if entry.pid == process.pid and entry.started == process.start_time:
                return name, entry
        return None

    def find_held_name(self, candidate: NameReservation) -> str | None:
        """Return the name that the holder of `candidate` has reserved and not released."""
        entries = self._entries.items()
        return next((n for n, e in entries if e.pid and e.holder == candidate.holder), None)

    def reserve(self, candidate: NameReservation) -> str:
        """Return the name of a resumed conversation, else the one already held, else a free one."""
        held_name = self.find_held_name(candidate)
        name = self._find_resumed_name(candidate) or held_name or self._find_free_name(candidate)
        if held_name and held_name != name:
            self.release(held_name)
        previous = self._entries.get(name, candidate)
        session_ids = previous.session_ids
        if candidate.session_id and candidate.session_id not in session_ids:
            self._remove_session_id(candidate.session_id)
            session_ids = [*session_ids, candidate.session_id][-_MAX_SESSION_IDS:]
        session_id = candidate.session_id or (previous.session_id if name == held_name else "")
        self._entries[name] = replace(
            candidate, directory=previous.directory, session_id=session_id, session_ids=session_ids
        )
        return name

    def record_explicit_name(self, name: str, candidate: NameReservation) -> None:
        """Record the first live holder of a name that the user chose. Later holders share it."""
        if name not in self._entries or not self._entries[name].is_live():
            self._entries[name] = replace(candidate, stem=name, session_id="")

    def release(self, name: str) -> None:
        self._entries[name] = replace(self._entries[name], pid=0, session_id="")

    def _find_resumed_name(self, candidate: NameReservation) -> str | None:
        for name, entry in self._entries.items():
            if candidate.session_id in entry.session_ids:
                # A holder with no session_id may itself be a resumed session whose hook is due.
                is_in_use = entry.session_id and entry.holder != candidate.holder
                return None if is_in_use and entry.is_live() else name
        return None

    def _find_free_name(self, candidate: NameReservation) -> str:
        """Return an unused name, or that of a closed session in the same directory."""
        names = (candidate.stem + (f"-{number}" if number > 1 else "") for number in count(1))
        return next(
            name
            for name in names
            if (entry := self._entries.get(name)) is None
            or (entry.directory == candidate.directory and not entry.is_live())
        )

    def _remove_session_id(self, session_id: str) -> None:
        for name, entry in self._entries.items():
            if session_id in entry.session_ids:
                remaining = [other for other in entry.session_ids if other != session_id]
                self._entries[name] = replace(entry, session_ids=remaining)


def get_table_version(home: Home) -> tuple[int, int] | None:
    """Return a value that changes whenever the table is saved."""
    try:
        status = os.stat(_get_table_path(home))
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _get_table_path(home: Home) -> Path:
    return Path(home.path, "windows.json")
