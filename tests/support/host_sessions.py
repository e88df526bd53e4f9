"""Sessions of fake agent hosts, in which real conduit commands run."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.nodes import wait_until


class FakeHostSession:
    """A process named `program`, which runs commands as its children. See fake_host.py."""

    def __init__(self, node, scratch_directory, program, directory, arguments, env):
        script = scratch_directory / program
        if not script.exists():
            script.symlink_to(Path(__file__).with_name("fake_host.py"))
        self.node, self.program = node, program
        self.directory = node.home.parent / directory
        self.directory.mkdir(parents=True, exist_ok=True)
        self.arguments = [str(script), *arguments]
        self.env = {"COMMAND_SOCKET": str(scratch_directory / os.urandom(4).hex()), **env}

    def open(self):
        self.process = self.node.spawn(
            *self.arguments, program=sys.executable, env=self.env, cwd=self.directory
        )
        return self

    def close(self):
        self.process.kill()
        self.process.wait()

    def run_shell(self, command, input="", **env):
        with socket.socket(socket.AF_UNIX) as connection:
            wait_until(lambda: connection.connect_ex(self.env["COMMAND_SOCKET"]) == 0)
            request = {"command": command, "input": input, "env": env}
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile() as response:
                return subprocess.CompletedProcess(command, *json.load(response))

    def get_name(self, **env):
        return self.run_shell("conduit whoami", **env).stdout.strip()

    def run_hook(self, event_name, command=None, env=None, **fields):
        event = json.dumps({"hook_event_name": event_name, **fields})
        return self.run_shell(command or f"conduit hook {self.program}", event, **env or {})


def send_text(node, to, text, sender="ops", **fields):
    node.call("activity", agent_name=to)
    return node.call("send", agent_name=sender, to=to, params={"text": text}, **fields)[
        "request_id"
    ]


def get_state(node, request_id):
    return node.call("status", request_id=request_id)["state"]


def wait_for_card(node, name, **expected):
    def find_card():
        cards = (card for card in node.call("agents") if card["name"] == name)
        return next((card for card in cards if expected.items() <= card.items()), None)

    return wait_until(find_card)


@pytest.fixture
def lab(nodes):
    return nodes("lab").start()


@pytest.fixture
def create_session(lab):
    """`create_session("claude").open()` runs on the node `lab`, in a directory called `app`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # A socket's path must be short.

        def create(program, *arguments, directory="app", **env):
            return FakeHostSession(lab, Path(scratch), program, directory, arguments, env)

        yield create
