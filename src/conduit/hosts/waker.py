"""The process that waits until an idle session has unread messages, then wakes it once.

It passes the host only `WAKE_NOTICE`, and reads no message. The node decides when to wake, and
checks that the wake worked.
"""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from conduit import limits
from conduit.client.connection import Connection
from conduit.errors import ConduitError
from conduit.home import Home
from conduit.hosts.catalog import WakeRoute
from conduit.hosts.launcher import Launcher
from conduit.hosts.session import HostSession
from conduit.platform.locks import acquire_lock
from conduit.platform.spawning import get_parent_pid, start_in_background
from conduit.platform.user_files import read_text
from conduit.presentation.prompts import WAKE_NOTICE
lazy from conduit.hosts.codex import queue_codex_turn
lazy from conduit.hosts.settings import has_wake_settings

REWAKE_EXIT_STATUS = 2
_POLL_INTERVAL_SECONDS = 1.0
_TURN_START_SECONDS = 3.0
_TURN_START_POLL_SECONDS = 0.05
_CLAUDE_ACTIVITIES = {"idle": "idle", "busy": "working", "waiting": "blocked"}


def is_node_enabled(home: Home) -> bool:
    """Return False if the node has never run, or if the user stopped it."""
    return os.path.exists(home.store) and not os.path.exists(home.stopped)


class _WakerConnection(Connection):
    """Attaches the session on each connection, so that its card survives a node restart."""

    def __init__(self, home: Home, attach_request: dict[str, Any]) -> None:
        super().__init__(home)
        self._attach_request = attach_request

    def get_session_requests(self) -> list[dict[str, Any]]:
        return [self._attach_request]


class Waker:
    """Wakes `session`. A lock ensures that one waker runs for each agent name."""

    def __init__(self, session: HostSession, launcher: Launcher, budget: int) -> None:
        assert session.host
        self.session = session
        self.launcher = launcher
        self.budget = budget
        self.agent_name = session.reserve_name()
        self._host = session.host
        self._home = Home()
        self._lock_path = f"{self._home.run}/listener-{self.agent_name}.lock"

    def run(self) -> int:
        """Block until the session is woken or closed, and return the exit status."""
        route = self._host.wake_route
        threading.Thread(target=self._monitor_session, daemon=True).start()
        # A hook leaves the work to a running waker. A plugin's predecessor is about to exit.
        lock = acquire_lock(self._lock_path, wait=route is WakeRoute.PLUGIN)
        if lock is None:
            return 0
        while not is_node_enabled(self._home):
            time.sleep(_POLL_INTERVAL_SECONDS)
        attach_request = {"type": "session.attach", "id": "1", "as": self.agent_name}
        if not self.session.explicit_name:
            attach_request["description"] = self.session.description
        connection = _WakerConnection(self._home, attach_request)
        timeout = limits.LONGEST_WAIT_SECONDS  # The client repeats the call until then.
        fields = {"as": self.agent_name, "budget": self.budget, "timeout": timeout}
        while not (connection.call("session.wait", fields)["wake"] and self._is_due(connection)):
            pass
        os.close(lock)  # The turn that starts now runs the next waker.
        if route is WakeRoute.CODEX_QUEUE:
            queue_codex_turn(self.session, WAKE_NOTICE)
        elif route is WakeRoute.REWAKE_HOOK:
            print(WAKE_NOTICE, file=sys.stderr, flush=True)
            return REWAKE_EXIT_STATUS
        elif route is WakeRoute.PLUGIN:
            wake = {"notice": WAKE_NOTICE, "host_arguments": self.session.process.arguments}
            print(json.dumps(wake), flush=True)
        else:
            print(WAKE_NOTICE, flush=True)
        return 0

    def start_in_background(self) -> None:
        """Start a waker that outlives this hook, unless one is running."""
        if self._is_running():
            return
        options = ["--pid", str(self.session.process.pid), "--session", self.session.session_key]
        start_in_background(self._build_argv(*options))

    def get_background_instructions(self) -> list[str]:
        """Return the request to start a waker, for a host where only the model can start one."""
        if self._is_running() or not (
            self.session.is_interactive and has_wake_settings(self._host)
        ):
            return []
        command = self.launcher.format_command(*self._list_arguments())
        return [
            "So that conduit can notify you of messages while you are idle, run this shell command"
            f" once, with is_background=true, and do not wait for it: {command}"
        ]

    def _is_due(self, connection: Connection) -> bool:
        """Return False if a turn that Claude Code had just started has read the messages.

        Its hooks run concurrently, so the node can still hold the activity of the previous turn.
        """
        deadline = time.monotonic() + _TURN_START_SECONDS
        while (status := self._read_claude_status()) and status[0] != "idle":
            fields = {"as": self.agent_name, "peek": True, "limit": 1}
            if not connection.call("inbox", fields)["messages"]:
                return False
            if time.monotonic() > deadline:
                break
            time.sleep(_TURN_START_POLL_SECONDS)
        return True

    def _list_arguments(self) -> list[str]:
        return ["hook", self._host.name, "--wake", "--budget", str(self.budget)]

    def _build_argv(self, *options: str) -> list[str]:
        return self.launcher.build_argv(*self._list_arguments(), *options)

    def _is_running(self) -> bool:
        lock = acquire_lock(self._lock_path, wait=False)
        if lock is not None:
            os.close(lock)
        return lock is None

    def _monitor_session(self) -> None:
        """Exit when the session ends or changes its name, or the plugin that reads stdout exits."""
        is_for_plugin, parent_pid = self._host.wake_route is WakeRoute.PLUGIN, get_parent_pid()
        claude_status = self._read_claude_status()
        try:
            while self.session.process.is_running() and self.session.find_name() == self.agent_name:
                if is_for_plugin and get_parent_pid() != parent_pid:
                    break
                previous_status, claude_status = claude_status, self._read_claude_status()
                if claude_status and claude_status != previous_status:
                    self._report_activity(claude_status[0])
                time.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            os._exit(0)

    def _read_claude_status(self) -> tuple[str, object] | None:
        """Return Claude Code's activity and its timestamp. No hook reports an interrupt."""
        if self._host.name != "claude":
            return None
        path = self._host.directory / f"sessions/{self.session.process.pid}.json"
        with suppress(OSError, ValueError, LookupError, TypeError):  # The file is undocumented.
            record = json.loads(read_text(path) or "{}")
            return _CLAUDE_ACTIVITIES[record["status"]], record["statusUpdatedAt"]
        return None

    def _report_activity(self, activity: str) -> None:
        if is_node_enabled(self._home):
            with suppress(ConduitError), Connection(self._home) as connection:
                connection.call("activity", {"as": self.agent_name, "activity": activity})
