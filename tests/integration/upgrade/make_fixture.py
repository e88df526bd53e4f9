"""Writes the homes of a team that lost power, with messages at every stage of delivery.

Usage: python -m tests.integration.upgrade.make_fixture CONDUIT, where CONDUIT is the executable of
the release to upgrade from. Only that executable starts nodes. The keys serve no other purpose.
"""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tests.integration.upgrade.snapshot import take_snapshot
from tests.support.brokers import broker
from tests.support.nodes import TIMEOUT_SECONDS, Node, wait_until
from tests.support.socket_client import SocketClient

FIXTURE_DIRECTORY = Path(__file__).with_name("protocol-1")
ATTACHMENT = b"high water at six\n"
_RECORD_RUN = 'echo "$CONDUIT_REQUEST_ID" >> "$CONDUIT_HOME.runs"'
_STALL = '[ -e "$CONDUIT_HOME.upgraded" ] || sleep 600'


class ReleasedNode(Node):
    """A node that runs `executable`, and that the client in this checkout never contacts."""

    def __init__(self, name, directory, executable):
        super().__init__(name, directory / name)
        self._executable = executable

    def run(self, *args):
        env = {"PATH": "/usr/bin:/bin", "HOME": str(self.home.parent), "CONDUIT_NODE": self.name}
        env |= {"CONDUIT_HOME": str(self.home), "CONDUIT_BROKER": "mqtt://127.0.0.1:1"}
        argv = [self._executable, *map(str, args)]
        subprocess.run(argv, env=env, cwd="/", check=True, stdout=subprocess.DEVNULL)

    def call(self, operation, **fields):
        with SocketClient(self, socket_path=str(self.home / "node.sock")) as client:
            return client.call(operation, **fields)

    def send(self, to, request_id, until="delivered", **fields):
        request = {"to": to, "request_id": request_id, "params": {"text": request_id}} | fields
        assert self.call("send", until=until, timeout=TIMEOUT_SECONDS, **request)["ok"], request_id

    def wait_for_state(self, request_id, state):
        wait_until(lambda: self.call("status", request_id=request_id)["state"] == state)


def configure_team(laptop, lab, visitor, broker_url):
    for node in (laptop, lab, visitor):
        node.run("up")
    lab.call("join", code=laptop.call("invite", broker=broker_url)["code"])
    lab.call("register", name="clerk", capabilities=["files"], metadata={"floor": 2})
    schema = json.dumps({"type": "object", "required": ["text"]})
    contract = ("--method", "message", "--schema", schema, "--allow", "*@laptop")
    contract += ("--allow", "*@visitor", "--allow", "*@lab")
    lab.run("serve", "recorder", "--detach", *contract, "--", "sh", "-c", f"{_RECORD_RUN}; cat")
    stalling_command = ("--", "sh", "-c", f"{_RECORD_RUN}; {_STALL}; cat")
    lab.run("serve", "stalled", "--detach", *stalling_command)
    lab.run("serve", "retrying", "--detach", "--retry-safe", *stalling_command)
    lab.run("connect", "--open", "--broker", broker_url)
    visitor.call("join", code=lab.call("invite", agents=["recorder"])["code"])
    laptop.wait_for_agent("retrying@lab")
    visitor.wait_for_agent("recorder@lab")


def store_settled_messages(laptop, lab, visitor, attachment_path):
    """Store messages on whose state both nodes agree."""
    for request_id in ("answered", "answer-unread", "failed", "read", "reply-in-flight"):
        laptop.send("lab", request_id, pinned=True)
    lab.run("inbox")
    lab.run("reply", "answered", "--result", '{"metres": 4.5}', "--attach", attachment_path)
    laptop.run("wait", "answered")
    lab.run("reply", "answer-unread", "Grüße")
    lab.run("reply", "failed", "--error", "No tables today.")
    laptop.send("lab", "cancelled")
    laptop.run("cancel", "cancelled")
    laptop.send("lab", "expired", ttl=1)
    laptop.wait_for_state("expired", "expired")
    options = ("--id", "delivered", "--reply-to", "read", "--attach", attachment_path)
    laptop.run("send", "--to", "lab", *options, "see the file")
    laptop.send("lab", "long-ttl", ttl=9 * 365 * 24 * 3600)
    laptop.send("lab", "cancel-in-flight")
    visitor.send("recorder", "guest-answered", "answered")
    laptop.send("stalled", "running", "read")
    laptop.send("stalled", "behind-running")
    laptop.send("retrying", "running-retry-safe", "read")
    wait_until(lambda: len(Path(f"{lab.home}.runs").read_text().split()) == 3)


def store_messages_in_flight(laptop, lab, visitor, attachment_path, server):
    """Store requests, reports and cancels that one end has and the other has not acknowledged."""
    os.kill(lab_pid := lab.pid, signal.SIGSTOP)
    laptop.send("recorder", "answer-unreported", "accepted")
    laptop.send("lab", "receipt-unreported", "accepted")
    laptop.destroy()
    os.kill(lab_pid, signal.SIGCONT)
    wait_until(lambda: "receipt-unreported" in str(lab.call("log")))
    lab.wait_for_state("answer-unreported", "answered")
    server.kill()

    lab.run("reply", "reply-in-flight", "late", "--attach", attachment_path)
    lab.send("laptop", "reverse-unsent", "queued")
    lab.destroy()
    visitor.send("recorder", "guest-unsent", "queued")
    visitor.destroy()
    laptop.run("up")
    laptop.call("cancel", request_id="cancel-in-flight", timeout=0)
    options = ("--id", "unsent-with-file", "--until", "queued", "--attach", attachment_path)
    laptop.run("send", "--to", "lab", *options, "see the file")
    for request_id in ("unsent-1", "unsent-2"):
        laptop.send("recorder", request_id, "queued")
    laptop.destroy()


def save_home(node):
    """Copy what an upgrade finds in the home. The commit log `recent` is left unapplied."""
    target = FIXTURE_DIRECTORY / node.name
    ignored = shutil.ignore_patterns("node.*", "start.lock", "handler-*", "work-*")
    shutil.copytree(node.home, target, ignore=ignored)
    with closing(sqlite3.connect(target / "store.db")) as database:
        assert database.execute("SELECT count(*) FROM recent").fetchone()[0], node.name
        database.execute("VACUUM")
    for path in filter(Path.is_file, target.rglob("*")):
        assert os.fsencode(node.home.parent) not in path.read_bytes(), path


def main():
    shutil.rmtree(FIXTURE_DIRECTORY, ignore_errors=True)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(broker(directory))
        team = [ReleasedNode(name, directory, sys.argv[1]) for name in ("laptop", "lab", "visitor")]
        for node in team:
            stack.callback(node.destroy)
        (attachment_path := directory / "tides.txt").write_bytes(ATTACHMENT)
        configure_team(*team, server.url)
        store_settled_messages(*team, attachment_path)
        store_messages_in_flight(*team, attachment_path, server)

        manifest = {
            "broker_address": server.url.removeprefix("mqtt://"),
            "runs": (directory / "lab.runs").read_text().split(),
        }
        for node in team:
            save_home(node)
            node.run("up")
            manifest[node.name] = take_snapshot(node)
    (FIXTURE_DIRECTORY / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    main()
