"""The identity of one session of a host.

The host's process starts a session's shell commands, MCP server and hooks, so they all find the
same reservation through it. A process that runs several sessions also needs a session key.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from conduit.home import Home
from conduit.hosts.catalog import Host, get_hosts
from conduit.hosts.processes import ProcessInfo, find_caller, get_current_process
from conduit.hosts.reservations import NameReservation, ReservationTable
from conduit.model.names import parse_name, sanitize_name

_MAX_STEM_LENGTH = 56
_HERMES_SERVER_COMMANDS = {"serve", "dashboard", "gateway"}
_IDENTITY_VARIABLES = ("CONDUIT_AGENT", "CONDUIT_REQUEST_ID", "CONDUIT_WARM")


@dataclass(frozen=True)
class HostSession:
    """One session. `session_key` is the host's session id, or a Hermes server's profile directory.

    `host` is None under a program that is no supported host.
    """

    process: ProcessInfo
    host: Host | None
    session_key: str = ""

    @property
    def is_hermes_server(self) -> bool:
        is_hermes = self.host is not None and self.host.name == "hermes"
        return is_hermes and not _HERMES_SERVER_COMMANDS.isdisjoint(self.process.arguments[:3])

    @property
    def is_shared_process(self) -> bool:
        """Whether the process runs several sessions, which only `session_key` distinguishes."""
        is_codex = self.host is not None and self.host.name == "codex"
        return self.is_hermes_server or (is_codex and "app-server" in self.process.arguments)

    @property
    def is_daemon(self) -> bool:
        """Whether the process outlives the session that started it, and has its variables."""
        is_listening = self.is_shared_process and "--listen" in self.process.arguments
        return self.is_hermes_server or is_listening

    @property
    def is_interactive(self) -> bool:
        """Whether the session stays open after a turn."""
        if self.host is None:
            return False
        if self.host.name == "claude":
            entry_point = os.environ.get("CLAUDE_CODE_ENTRYPOINT")
            if entry_point != "cli":  # A child `claude -p` can inherit either value.
                return entry_point == "claude-vscode" and "stream-json" in self.process.arguments
        return set(self.host.headless_arguments).isdisjoint(self.process.arguments)

    @property
    def description(self) -> str:
        if self.is_hermes_server:
            return f"Hermes, profile {self._get_label()}"
        return f"{self.host.title if self.host else 'An agent'} in {self._get_label()}"

    @property
    def explicit_name(self) -> str:
        """The name in CONDUIT_AGENT, unless it was inherited from a parent session."""
        name = _read_agent_variable(os.environ.get("CONDUIT_AGENT"))
        return "" if name and not is_served() and name == self._parent_name else name

    def reserve_name(self) -> str:
        """Return the session's agent name, reserving one if it has none."""
        explicit_name, candidate = self.explicit_name, self._build_reservation()
        if explicit_name and is_served():
            return explicit_name
        with ReservationTable.edit(Home()) as table:
            if not explicit_name:
                return table.reserve(candidate)
            table.record_explicit_name(explicit_name, candidate)
            return explicit_name

    def find_name(self) -> str | None:
        """Return the session's agent name, or None if it holds none at present."""
        candidate = self._build_reservation()
        return self.explicit_name or ReservationTable(Home()).find_held_name(candidate)

    def release_name(self) -> None:
        with ReservationTable.edit(Home()) as table:
            if name := table.find_held_name(self._build_reservation()):
                table.release(name)

    def inherit_environment(self) -> None:
        """Copy the host's CONDUIT_* variables, which hosts do not pass to MCP servers."""
        for name, value in self.process.environment.items():
            if self.is_daemon and name in _IDENTITY_VARIABLES:
                if os.environ.get(name) == value:
                    del os.environ[name]
            elif name.startswith("CONDUIT_"):
                os.environ.setdefault(name, value)

    @cached_property
    def _parent_name(self) -> str:
        """The name of the session whose agent started this one, or "" if there is none."""
        if self.is_daemon or self.host is None:
            return ""
        table, is_launcher = ReservationTable(Home()), True
        for ancestor in self.process.list_ancestors():
            if reserved := table.find_by_process(ancestor):
                return reserved[0]
            # Some hosts run themselves again with the same arguments.
            is_launcher = is_launcher and ancestor.arguments == self.process.arguments
            if ancestor.host and not is_launcher:
                return _read_agent_variable(ancestor.environment.get("CONDUIT_AGENT"))
        return ""

    @cached_property
    def _directory(self) -> Path:
        if self.is_hermes_server:
            return Path(self.session_key)
        return (get_current_process() if self.is_shared_process else self.process).get_directory()

    def _get_label(self) -> str:
        is_default_profile = self.is_hermes_server and self._directory.parent.name != "profiles"
        return "default" if is_default_profile else self._directory.name

    def _build_reservation(self) -> NameReservation:
        host_name = self.host.name if self.host else ""
        # A child has its own stem, so that it never takes over a closed session's mailbox.
        stem = f"{host_name or 'agent'}-{self._get_label()}"
        if self._parent_name:
            stem = f"{self._parent_name[: _MAX_STEM_LENGTH - 6]}-child"
        return NameReservation(
            stem=sanitize_name(stem)[:_MAX_STEM_LENGTH],
            directory=str(self._directory),
            pid=self.process.pid,
            started=self.process.start_time,
            session=self.session_key if self.is_shared_process else "",
            host=host_name,
            session_id=self.session_key,
        )


def find_enclosing_session() -> HostSession | None:
    """Return the session of the nearest host among this process's ancestors."""
    table = ReservationTable(Home())
    for process in get_current_process().list_ancestors():
        if host := _identify_host(process, table):
            return _enter_session(process, host)
    return None


def find_hook_session(host: Host, pid: int | None = None) -> HostSession | None:
    """Return the session that ran a hook for `host`, whatever its process is named.

    Return None if it is another host: some run the hooks of others, and can drop their output.
    """
    process = ProcessInfo(pid) if pid else find_caller()
    if process is None or (process.host and process.host.name != host.name):
        return None
    return _enter_session(process, host)


def find_mcp_session() -> HostSession:
    """Return the session that started this MCP server. Under other programs it is its own."""
    caller = find_caller()
    host = caller and _identify_host(caller, ReservationTable(Home()))
    if caller and host:
        return _enter_session(caller, host)
    if caller:
        _enter_session(caller, None)
    return HostSession(get_current_process(), None)


def is_served() -> bool:
    """Return whether `conduit serve` runs this host, and so passes it its messages."""
    return bool(os.environ.get("CONDUIT_REQUEST_ID") or os.environ.get("CONDUIT_WARM"))


def _enter_session(process: ProcessInfo, host: Host | None) -> HostSession:
    session = HostSession(process, host)
    session.inherit_environment()
    return session


def _identify_host(process: ProcessInfo, table: ReservationTable) -> Host | None:
    """Recognize a host by its process name, or by the reservation that its hook made."""
    if process.host:
        return process.host
    reserved = table.find_by_process(process)
    return get_hosts().get(reserved[1].host) if reserved else None


def _read_agent_variable(value: str | None) -> str:
    return parse_name(value) if value else ""
