"""`conduit agent.* JSON`, and the Python client."""

import json
import os
import sys

import pytest

from conduit.deskbrid import Deskbrid, DeskbridError

EXAMPLE = """
from conduit.deskbrid import Deskbrid

client = Deskbrid()
client.agent_register(name="my-agent", capabilities=["input"], heartbeat_interval_ms=30000)
print([a["name"] for a in client.agent_list()])
client.agent_message(to_session="other", subject="ping", body={"n": 1})
for msg in client.agent_mailbox():
    print(msg["from_session"], msg["subject"])
"""


def test_a_deskbrid_program_runs_with_only_its_import_changed(node):
    def run_example():
        return node.spawn("-c", EXAMPLE, program=sys.executable).communicate(timeout=60)

    assert "There is no agent 'other'" in run_example()[1]
    with Deskbrid("other", home=node.home) as other:
        assert other.agent_message("my-agent", "while away")["state"] == "delivered"
        assert run_example() == (
            "['default', 'laptop', 'my-agent', 'other']\nother while away\n",
            "",
        )
        [message] = other.agent_mailbox()
        assert (message["from_session"], message["body"]) == ("default", {"n": 1})


def test_the_client_keeps_its_session_and_names_over_a_restart(node):
    with Deskbrid("Ops", home=node.home) as ops, Deskbrid(home=node.home) as worker:
        worker.agent_register("w", metadata=[1], heartbeat_interval_ms=60_000)
        ops.agent_message("w", body="x" * 100_000)
        node.kill()
        ops.agent_broadcast("news", exclude_self=True)
        assert [m["from_session"] for m in worker.agent_mailbox()] == ["Ops", "Ops"]
        assert worker.agent_mailbox() == ops.agent_mailbox() == []
        assert worker.agent_heartbeat("w")["ok"]
        assert (ops.agent_get("w")["metadata"], ops.agent_get("nobody")) == ([1], None)
        with pytest.raises(DeskbridError, match="not registered"):
            ops.agent_heartbeat("nobody")


def test_each_action_is_available_as_a_command(node):
    def run_action(action, fields=None, *args, **options):
        arguments = [] if fields is None else [json.dumps(fields)]
        return json.loads(node.run(f"agent.{action}", *arguments, *args, **options).stdout)

    for name in ("w1", "w2"):
        assert run_action("register", {"name": name, "heartbeat_interval_ms": 60_000})["registered"]
    assert run_action("heartbeat", {"name": "w1"})["ok"]
    assert run_action("get", {"name": "w1"})["agent"]["heartbeat_interval_ms"] == 60_000
    assert (
        run_action("message", {"to_session": "w1", "body": 1}, "--as", "boss")["state"]
        == "delivered"
    )
    assert run_action("broadcast", {"body": 2, "exclude_self": True}, "--as", "boss")["count"] == 3
    assert [card["name"] for card in run_action("list")["agents"]] == ["boss", "laptop", "w1", "w2"]

    reader, writer = os.pipe()
    os.close(reader)
    assert node.spawn("agent.mailbox", stdout=writer).wait(60) == 1
    os.close(writer)
    messages = run_action("mailbox")["messages"]
    assert [(message["from_session"], message["body"]) for message in messages] == [
        ("boss", 1),
        ("boss", 2),
    ]
    assert [
        message["body"] for message in run_action("mailbox", None, "--as", "w2")["messages"]
    ] == [2]

    assert node.run_expecting_error("agent.message", "[]")["code"] == "usage"
    assert node.run_expecting_error("agent.heartbeat", '{"name": "w3"}')["code"] == "unknown_agent"
    assert run_action("message", {"to_session": "w1", "ttl_ms": 0}, expect=1)["state"] == "expired"
