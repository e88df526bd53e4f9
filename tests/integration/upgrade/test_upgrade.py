"""Homes that the protocol 1 release wrote open whole, and their messages in flight run once."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.integration.upgrade.make_fixture import ATTACHMENT, FIXTURE_DIRECTORY
from tests.integration.upgrade.snapshot import take_snapshot
from tests.support.brokers import broker
from tests.support.nodes import TIMEOUT_SECONDS, wait_until

MANIFEST = json.loads((FIXTURE_DIRECTORY / "manifest.json").read_text())


def restore_home(node, server):
    """Copy the fixture's home for `node`, and point its connections at `server`."""
    shutil.copytree(FIXTURE_DIRECTORY / node.name, node.home)
    addresses = (MANIFEST["broker_address"], server.url.removeprefix("mqtt://"))
    with closing(sqlite3.connect(node.home / "store.db")) as database, database:
        database.execute(
            "UPDATE records SET value = CAST(replace(value, ?, ?) AS BLOB) "
            "WHERE kind = 'connection'",
            addresses,
        )
    Path(f"{node.home}.upgraded").touch()


def read_attachments(message):
    return [Path(file.path).read_bytes() for file in message.attachments]


def test_a_team_opens_whole_and_runs_each_message_in_flight_once(nodes, tmp_path):
    team = laptop, lab, visitor = nodes("laptop"), nodes("lab"), nodes("visitor")
    server = broker(tmp_path)
    for node in team:
        restore_home(node, server)
        node.spawn("up")
    for node in team:
        assert take_snapshot(node) == MANIFEST[node.name]

    sender, recipient = laptop.agent(), lab.agent()

    def wait_for(request_id, until="answered"):
        return sender.wait(request_id, until=until, timeout=TIMEOUT_SECONDS)

    with server:
        for request_id in ("answer-unreported", "unsent-1", "unsent-2", "behind-running"):
            assert wait_for(request_id).result == request_id
        assert wait_for("running").error.code == "interrupted"
        assert wait_for("running-retry-safe").result == "running-retry-safe"
        late_reply = wait_for("reply-in-flight")
        assert (late_reply.result, read_attachments(late_reply)) == ("late", [ATTACHMENT])
        assert read_attachments(sender.status("answered")) == [ATTACHMENT]
        assert wait_for("unsent-with-file", "delivered").ok
        assert wait_for("receipt-unreported", "delivered").ok
        wait_until(lambda: recipient.status("cancel-in-flight").state == "cancelled")
        assert sender.cancel("cancel-in-flight").ok

        inbox = [(message.request_id, read_attachments(message)) for message in recipient.inbox()]
        assert inbox == [
            ("delivered", [ATTACHMENT]),
            ("long-ttl", []),
            ("receipt-unreported", []),
            ("unsent-with-file", [ATTACHMENT]),
        ]
        assert recipient.wait("reverse-unsent", until="delivered", timeout=TIMEOUT_SECONDS).ok
        requests = [message.request_id for message in sender.inbox() if message.kind == "request"]
        assert requests == ["reverse-unsent"]
        recipient.reply("read", "after the upgrade")
        assert wait_for("read").result == "after the upgrade"

        guest = visitor.agent()
        assert guest.wait("guest-unsent", timeout=TIMEOUT_SECONDS).result == "guest-unsent"
        assert [card.name for card in guest.agents() if card.node == "lab"] == ["recorder"]
        assert sender.send("lab", "answered", id="answered").result == {"metres": 4.5}
        assert sender.ask("recorder", "new", id="new") == "new"
        wait_until(lambda: all(link["up"] for link in lab.call("node")["links"]))

    runs = Path(f"{lab.home}.runs").read_text().split()
    assert {"answer-unreported", "running"} <= set(MANIFEST["runs"])
    expected_runs = ["unsent-1", "unsent-2", "behind-running", "running-retry-safe"]
    assert sorted(runs) == sorted([*expected_runs, "guest-unsent", "new"])
    assert runs.index("unsent-1") < runs.index("unsent-2")


def test_messages_wait_with_upgrade_required_for_a_silent_protocol_1_node(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    with broker(tmp_path) as server:
        for node in (laptop, lab):
            restore_home(node, server)
        error = laptop.call("status", request_id="unsent-1")["error"]
        assert error["code"] == "upgrade_required"
        advice = "last known protocol is 1. Upgrade conduit on lab, or if that is done, bring it"
        assert advice in error["message"]
        assert advice in laptop.run("nodes").stdout
        checks = laptop.json("doctor", "--to", "recorder@lab", expect=1)["checks"]
        failures = {check["name"]: check["detail"] for check in checks if not check["ok"]}
        assert advice in failures["version"]
        assert advice in failures["route"]

        lab.run("up")
        assert laptop.agent().wait("unsent-1", timeout=TIMEOUT_SECONDS).result == "unsent-1"
        assert advice not in laptop.run("nodes").stdout
