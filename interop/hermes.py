"""Starts real Hermes gateways and the mock model, and reads what they stored."""

import contextlib
import itertools
import json
import os
import socket
import sqlite3
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
from websockets.sync.client import connect

RIG = Path(__file__).parent / "rig"
ENVIRONMENTS = Path(__file__).parent.parent / ".venv-interop"
RELEASE = ENVIRONMENTS / "release/bin/hermes"
FORK = ENVIRONMENTS / "fork/bin/hermes"
PASSWORD = "a password for the rig"
SIGN_IN = (
    *("--host", "127.0.0.2"),
    *("--env", "HERMES_DASHBOARD_BASIC_AUTH_USERNAME=admin"),
    *("--env", f"HERMES_DASHBOARD_BASIC_AUTH_PASSWORD={PASSWORD}"),
)
FORK_ALLOWED = os.environ.get("INTEROP_RELAY_FORK") == "1"


@contextlib.contextmanager
def _run_script(script, *arguments):
    """Run a rig script, and yield the JSON line that it prints when ready."""
    command = [sys.executable, RIG / script, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line, f"{script} did not start"
            yield json.loads(line)
        finally:
            process.terminate()


@dataclass
class MockModel:
    url: str
    log: Path

    def list_requests(self):
        """Return every chat request so far, with its prompt and tools."""
        return [json.loads(line) for line in self.log.read_text().splitlines()]


@contextlib.contextmanager
def start_mock_model(directory):
    log = directory / "model.jsonl"
    log.touch()
    with _run_script("mock_model.py", "--log", log) as ready:
        yield MockModel(ready["url"], log)


class OwnerClient:
    """The gateway's owner, on a socket of their own, with none of conduit's code in between."""

    def __init__(self, connection):
        self._connection = connection
        self._ids = itertools.count()
        self._events = []

    def call(self, method, **params):
        request = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        self._connection.send(json.dumps(request))
        while (frame := self._receive()).get("id") != request["id"]:
            self._events.append(frame)
        assert "error" not in frame, frame
        return frame["result"]

    def wait_for_event(self, event_type, containing=""):
        """Return the payload of the next matching event."""
        while True:
            params = (self._events.pop(0) if self._events else self._receive())["params"]
            if params.get("type") == event_type and containing in json.dumps(params.get("payload")):
                return params.get("payload")

    def open_bot_chat(self, profile):
        """Return a function that submits a prompt to the chat."""
        session = self.call("session.create", profile=profile, title="Bot Chat")["session_id"]
        return lambda text: self.call("prompt.submit", session_id=session, text=text, queued=True)

    def _receive(self):
        return json.loads(self._connection.recv(120))


@dataclass
class Hermes:
    executable: Path
    home: Path
    url: str
    token: str

    @property
    def token_file(self):
        return self.home / "token"

    @property
    def environment(self):
        """For running a command as this gateway's owner."""
        return {
            "HOME": str(self.home),
            "HERMES_HOME": str(self.get_profile_home("default")),
            "PATH": f"{self.executable.parent}{os.pathsep}{os.defpath}",
            "LANG": "C.UTF-8",
        }

    def get_profile_home(self, profile):
        root = self.home / "hermes"
        return root if profile == "default" else root / "profiles" / profile

    def run(self, *arguments):
        """Return the output of `hermes ARGUMENTS`."""
        return subprocess.check_output(
            [self.executable, *arguments],
            env=self.environment,
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )

    @contextlib.contextmanager
    def connect_owner(self):
        url = f"ws{self.url.removeprefix('http')}/api/ws?token={self.token}"
        with connect(url, proxy=None, max_size=None, max_queue=None) as connection:
            yield OwnerClient(connection)

    def connect_node(self, node, name, *options):
        arguments = ("--hermes", self.url, "--token-file", self.token_file, "--name", name)
        return node.json("connect", *arguments, *options)

    def read_history(self, profile):
        """Return the (role, text) rows of a bot's chats, from Hermes's own database."""
        with contextlib.closing(
            sqlite3.connect(self.get_profile_home(profile) / "state.db")
        ) as database:
            return database.execute("SELECT role, content FROM messages ORDER BY id").fetchall()


@contextlib.contextmanager
def start_gateway(executable, home, model, *profiles, options=()):
    """Run a gateway with the bots `profiles`. `options` go to rig/gateway.py."""
    if executable == FORK:
        interfaces = [name for _, name in socket.if_nameindex()]
        assert FORK_ALLOWED and interfaces == ["lo"], "run the fork only through interop/run"
    arguments = ["--hermes", executable, "--home", home, "--model-url", model.url, *options]
    try:
        with _run_script("gateway.py", *arguments, "--profiles", *profiles) as ready:
            hermes = Hermes(executable, home, ready["http"], ready["token"])
            hermes.token_file.write_text(hermes.token)
            yield hermes
    finally:
        _kill_reply_waiters(home)


def _kill_reply_waiters(home):
    """A bot's reply waiter outlives its gateway. TMPDIR identifies those of this gateway."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(home / "scratch"):
                process.kill()
