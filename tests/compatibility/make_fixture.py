"""Writes two homes in the current store format, and their contents, for later releases to open.

Run it once for each new format, and keep the older ones: python -m tests.compatibility.make_fixture
The keys in the homes serve no other purpose.
"""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from conduit.store.schema import MIGRATIONS
from soak.environment import create_isolated_environment
from tests.support.brokers import broker
from tests.support.nodes import wait_until
from tests.support.socket_client import SocketHandler

ATTACHMENT = b"high water at six\n"
LARGE_TEXT = "tide " * 4000  # Enough for the payload log.
_YEAR = 365 * 24 * 3600
_VOLATILE_FIELDS = {"online", "recipient_online", "unread", "path", "reason"}
_VOLATILE_FIELDS |= {"activity", "activity_since", "queue_depth", "wakeable"}


def get_contents(node):
    """Return all that a node can show, without what depends on the moment or the machine."""
    contents = {
        "mail": node.call("log", limit=1000),
        "cards": node.call("agents"),
        "team": {peer["name"]: peer["fingerprint"] for peer in node.call("nodes")},
        "inbox": node.call("inbox", peek=True)["messages"],
        "rooms": [
            [room, node.call("room.history", name=room["name"])] for room in node.call("room.list")
        ],
        "settings": node.call("config", key="retention_days"),
    }

    def drop_volatile_fields(pairs):
        return {key: value for key, value in pairs if key not in _VOLATILE_FIELDS}

    return json.loads(json.dumps(contents), object_pairs_hook=drop_volatile_fields)


def configure_team(laptop, lab, server):
    for node in (laptop, lab):
        node.call("config", key="direct_paths", value=False)
        node.call("config", key="retention_days", value=45)
    lab.join(laptop, server.url)
    lab.call("register", name="clerk", capabilities=["files"], metadata={"floor": 2})
    args = ["echo", "--method", "say", "--schema", "-", "--", "cat"]
    schema = json.dumps({"type": "object", "required": ["word"]})
    environment = {"PATH": "/usr/bin:/bin"}
    lab.call("detach", agent="echo", args=args, stdin=schema, cwd="/", env=environment)
    laptop.wait_for_agent("echo@lab")


def store_jobs_and_posts(laptop, lab):
    """Store a room, an open question, a delayed message, and a pool job that has no worker."""
    laptop.call("room.create", name="harbour", agent_name="poster")
    lab.call("room.join", name="harbour", agent_name="clerk")
    laptop.call(
        "send", agent_name="poster", to="room:harbour", text="@clerk hello", request_id="post"
    )
    wait_until(lambda: lab.call("room.history", name="harbour"))
    laptop.call("send", agent_name="jobs", to="clerk", text=LARGE_TEXT, request_id="large")
    lab.call("inbox", agent_name="clerk")
    question = {"text": "Which port?", "choices": ["east", "west"], "question_id": "question"}
    lab.call("request_input", agent_name="clerk", request_id="large", timeout=0, **question)
    assert laptop.call("wait", agent_name="jobs", request_id="large")["question"]
    laptop.call("send", agent_name="jobs", to="clerk", request_id="delayed", delay=9 * _YEAR)
    SocketHandler(laptop, "pooled").close()
    laptop.wait_for_agent("pooled@laptop", online=False)
    laptop.call("send", agent_name="jobs", to="any:pooled", request_id="held")
    lab.wait_for_agent("pooled@laptop", online=False)


def store_each_state(directory, laptop, lab, server):
    """Store one message in each state, with that state as its id."""
    sender, recipient, attachments = laptop.agent(), lab.agent(), [directory / "tides.txt"]
    attachments[0].write_bytes(ATTACHMENT)
    for request_id in ("answered", "failed", "read"):
        sender.send("lab", "Grüße", id=request_id)
    recipient.inbox()
    recipient.reply("answered", {"metres": 4.5}, attach=attachments)
    recipient.reply("failed", error="No tables today.")
    sender.send("lab", "never mind", id="cancelled")
    sender.cancel("cancelled")
    sender.send("lab", "too late", id="expired", ttl=0.5)
    sender.send("lab", "see the file", id="delivered", reply_to="read", attach=attachments)
    wait_until(lambda: (error := sender.status("expired").error) and error.code == "expired")
    lab.down()
    sender.send("echo", "say", {"word": "ebb"}, id="accepted", until="accepted")
    server.kill()
    wait_until(lambda: not laptop.call("node")["links"][0]["up"])
    sender.send("echo", "say", {"word": "flood"}, id="queued", until="queued")
    laptop.kill()  # So that its last message is only in the commit log.
    with closing(sqlite3.connect(laptop.home / "store.db")) as db:
        assert not db.execute("SELECT * FROM messages WHERE id = 'queued'").fetchall()
        db.execute("VACUUM")


def main():
    target = Path(__file__).with_name(f"format-{len(MIGRATIONS)}")
    shutil.rmtree(target, ignore_errors=True)
    with create_isolated_environment() as (directory, nodes), broker(directory) as server:
        team = nodes("laptop"), nodes("lab")
        configure_team(*team, server)
        store_jobs_and_posts(*team)
        store_each_state(directory, *team, server)
        manifest = {"made": time.time(), "broker": server.url}
        for node in team:
            ignored = shutil.ignore_patterns("run", "logs", "node.*")
            shutil.copytree(node.home, target / node.name, ignore=ignored)
            manifest[node.name] = get_contents(node)
            node.down()
        for path in filter(Path.is_file, target.rglob("*")):
            assert bytes(directory) not in path.read_bytes(), path
    (target / "contents.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    main()
