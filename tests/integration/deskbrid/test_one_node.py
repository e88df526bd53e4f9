"""The socket's behaviour for a client that was written for Deskbrid's daemon."""

import os
import socket
import time
from functools import partial

from tests.support.nodes import wait_until


def test_framing_and_errors_match_deskbrid(node, client):
    connection = client(node)
    assert (connection.greeting["type"], connection.greeting["id"], connection.greeting["seq"]) == (
        "connected",
        "server",
        0,
    )
    assert (
        connection.greeting["data"].items()
        >= {"protocol": "deskbrid-v2", "session": "default"}.items()
    )
    connection.write({"type": "ping"}, "", {"type": "agent.mailbox", "id": 7})
    assert connection.read() == {"type": "pong", "id": "ping", "seq": 1}
    empty = {"messages": [], "count": 0}
    assert connection.read() == {
        "type": "response",
        "id": "?",
        "seq": 3,
        "status": "ok",
        "data": empty,
    }

    invalid_requests = ["{", "[]", {"id": "a"}, {"type": "agent.fly"}, {"type": "connect"}]
    invalid_requests += [{"type": "agent.message"}, {"type": "agent.message", "to_session": 5}]
    invalid_requests += [
        {"type": f"agent.{verb}", "name": " "} for verb in ("register", "get", "heartbeat")
    ]
    invalid_requests.append({"type": "connect", "session": "x" * 1001})
    connection.write(*invalid_requests)
    assert [connection.read()["error"]["code"] for _ in invalid_requests] == [
        "INVALID_PARAMS"
    ] * len(invalid_requests)
    assert connection.get_error("agent.heartbeat", name="x") == {
        "code": "INTERNAL_ERROR",
        "message": "agent 'x' is not registered",
    }
    assert connection.call("agent.get", name="x") == {"agent": None, "found": False}

    assert connection.call("agent.register", name="x", dry_run=True, timeout_ms=5) == {
        "dry_run": True,
        "would_execute": True,
        "action_type": "agent.register",
        "timeout_ms": 5,
        "permissions": {"allowed": True},
    }
    refusal = connection.get_error("agent.register", name="x", require_confirmation=True)
    assert refusal["code"] == "PERMISSION_DENIED"
    connection.write({"type": "disconnect"}, {"type": "agent.register", "name": "x"})
    assert connection.read().items() >= {"type": "disconnected", "id": "dc"}.items()
    assert connection.read() is None
    assert client(node).get_agent("x") is None


def test_a_message_keeps_every_field_and_is_delivered_once(node, client):
    alice, bob = client(node, "Alice"), client(node, "Bob the Builder")
    sent = alice.send("Bob the Builder", [1, None], subject="two\nlines" * 40, ttl_ms=30_000)
    assert sent.items() >= {"status": "sent", "to": "Bob the Builder", "id": 1}.items()
    assert sent["state"] == "delivered"
    assert bob.call("agent.mailbox", peek=True)["count"] == 1
    [message] = bob.collect_messages()
    expected = {"id": 1, "from_session": "Alice", "to_session": "Bob the Builder", "reply_to": None}
    expected |= {"subject": "two\nlines" * 40, "body": [1, None], "ttl_ms": 30_000}
    assert message.items() >= expected.items()
    assert abs(message["received_at"] / 1000 - time.time()) < 60
    assert bob.collect_messages() == []
    assert node.call("status", request_id=sent["request_id"])["state"] == "read"

    assert alice.get_agent("bob the\u00a0builder")["name"] == "Bob the Builder"

    for link in (1, "1", sent["request_id"]):
        bob.send("alice", reply_to=link)
    bob.send("Alice", reply_to="my-own-token", subject=5, ttl_ms="soon")
    bob.send("Alice", ttl_ms=2**64 - 1)
    replies = alice.collect_messages()
    assert [message["reply_to"] for message in replies] == ["1", "1", "1", "my-own-token", None]
    assert (replies[3]["subject"], replies[3]["body"], replies[3]["ttl_ms"]) == ("", None, None)

    refusal = alice.get_error("agent.message", to_session="alicia")
    assert (refusal["code"], "alice@laptop" in refusal["message"]) == ("unknown_agent", True)
    assert (
        "'Bob the Baker'" in alice.get_error("agent.message", to_session="Bob the Baker")["message"]
    )

    expired = alice.send("Alice", ttl_ms=0)
    assert expired["state"] == "expired"
    data = alice.call("agent.mailbox")
    assert (data["messages"], data["count"]) == ([], 0)
    assert [(failure["id"], failure["state"]) for failure in data["failures"]] == [
        (expired["id"], "expired")
    ]


def test_sessions_and_names_are_agents(node, client):
    watcher = client(node, "watcher")
    assert watcher.call("subscribe", events=["agent.*"]) == {}
    connection = client(node)
    assert connection.get_error("session.switch", name="Ops")["code"] == "INTERNAL_ERROR"
    assert connection.call("session.create", name="Ops") == {"ok": True, "session": "Ops"}
    assert watcher.get_agent("Ops")["online"] is False
    assert connection.call("session.switch", name="Ops") == {"ok": True, "session": "Ops"}
    fields = {"agent_type": "worker", "capabilities": ["files", 3], "metadata": {"v": 1}}
    agent = connection.call("agent.register", name=" Worker 1 ", **fields)["agent"]
    expected = fields | {"name": "Worker 1", "capabilities": ["files"], "session_id": "Ops"}
    expected |= {"uid": os.getuid(), "last_action": "agent.register", "subscriptions": 0}
    expected |= {"heartbeat_interval_ms": None, "heartbeat_timed_out": False}
    assert agent.items() >= (expected | {"terminals": [], "locked_resources": []}).items()
    assert 0 < agent["connected_at"] <= agent["last_seen"] <= time.time() * 1000 + 1
    again = connection.call("agent.register", name="Worker 1", capabilities="none")["agent"]
    assert (again["connected_at"], again["capabilities"]) == (agent["connected_at"], [])

    listed = watcher.call("agent.list")
    assert [card["name"] for card in listed["agents"]] == ["Ops", "Worker 1", "laptop", "watcher"]
    ops, *_, own = listed["agents"]
    assert (ops["agent_type"], ops["metadata"]) == ("session", {"auto_registered": True})
    assert (listed["count"], own["subscriptions"]) == (4, 1)

    connection.close()
    events = [watcher.read_event() for _ in range(4)]
    assert [(event["event"], event["name"], event["session_id"]) for event in events] == [
        ("agent.connected", "Ops", "Ops"),
        ("agent.connected", "Worker 1", "Ops"),
        ("agent.disconnected", "Ops", "Ops"),
        ("agent.disconnected", "Worker 1", "Ops"),
    ]
    watcher.call("unsubscribe", events=["agent.*"])
    for to in ("Worker 1", "Ops", "Worker 1"):
        watcher.send(to, to)
    assert watcher.events == []

    node.kill()
    node.call("node")
    watcher = client(node, "watcher")
    assert watcher.get_agent("Worker 1")["online"] is False
    assert client(node, "Ops").collect_bodies() == ["Worker 1", "Ops", "Worker 1"]
    unread = watcher.send("Worker 1")
    assert unread["id"] == 4
    assert watcher.call("session.destroy", name="Ops") == {"ok": True, "destroyed": "Ops"}
    assert watcher.get_agent("Worker 1") is None
    assert watcher.call("agent.mailbox")["failures"][0]["id"] == 4
    assert watcher.call("session.destroy", name="laptop")["ok"] is False


def test_clients_in_the_default_session_collect_only_their_own_messages(node, client):
    first, second, anonymous = client(node), client(node), client(node)
    for connection, names in ((first, ("a1", "a2")), (second, ("b",))):
        for name in names:
            connection.call("agent.register", name=name)
    asked = first.send("b", "question")
    assert first.collect_messages() == []
    [question] = second.collect_messages()
    assert question["from_session"] == "default"
    second.send("default", "reply", reply_to=str(question["id"]))
    assert second.collect_messages() == anonymous.collect_messages() == []
    assert first.wait_for_message()["reply_to"] == str(asked["id"])

    first.call("agent.broadcast", body="all")
    first.call("agent.broadcast", body="others", exclude_self=True)
    assert first.collect_bodies() == ["all"]
    assert second.collect_bodies() == ["all", "others"]
    assert anonymous.collect_bodies() == ["all"]
    assert first.collect_bodies() == second.collect_bodies() == []


def test_missed_heartbeats_set_the_timeout_flag_and_block_nothing(node, client):
    connection = client(node, "s")
    connection.call("subscribe", events=["agent.heartbeat_timeout"])
    connection.call("agent.register", name="w", heartbeat_interval_ms=100)
    event = connection.read_event()
    assert (event["event"], event["name"]) == ("agent.heartbeat_timeout", "w")
    assert time.time() * 1000 - event["last_seen"] >= 299
    assert connection.get_agent("w")["heartbeat_timed_out"] is True
    assert connection.call("session.resume", name="s")["ok"]
    beat = connection.call("agent.heartbeat", name="w")
    assert (beat["ok"], beat["agent"]["heartbeat_timed_out"]) == (True, False)

    connection.call("agent.register", name="w", heartbeat_interval_ms=60_000)
    commits = node.call("node")["commits"]
    for _ in range(20):
        transient = client(node)
        transient.call("agent.heartbeat", name="w")
        transient.close()
        connection.collect_messages()
    assert node.call("node")["commits"] == commits


def test_a_large_mailbox_is_returned_in_lines_under_64_kib(node, client):
    connection = client(node, "s")
    bodies = [f"{n:04}" * 250 for n in range(150)]
    bodies[70] = "x" * 100_000
    connection.write(
        *({"type": "agent.message", "to_session": "s", "body": body} for body in bodies)
    )
    assert [connection.read()["data"]["id"] for _ in bodies] == list(range(1, 151))
    collected = []
    while batch := connection.collect_bodies():
        assert len(connection.last_line) < 65_000
        collected += batch
    assert collected == bodies[:70] + bodies[71:]
    [oversized] = connection.call("agent.mailbox", most_bytes=200_000)["messages"]
    assert oversized["body"] == bodies[70]


def test_a_message_is_redelivered_if_its_response_was_not_written(node, client):
    sender, large_body = client(node, "sender"), "x" * 4_000_000
    client(node, "s").close()

    sender.send("s", "small")
    half_closed = client(node, "s")
    half_closed.socket.shutdown(socket.SHUT_RD)
    half_closed.write({"type": "agent.mailbox"})
    live = client(node, "s")
    wait_until(
        lambda: [m for m in live.call("agent.mailbox", peek=True)["messages"] if m["redelivered"]]
    )
    assert live.collect_bodies() == ["small"]

    sender.send("s", large_body)
    stalled = client(node, "s")
    stalled.write({"type": "agent.mailbox", "most_bytes": 5_000_000})
    stalled.socket.recv(1)
    collect_large = partial(live.call, "agent.mailbox", most_bytes=5_000_000)
    assert collect_large()["messages"] == []
    stalled.close()
    [message] = wait_until(lambda: collect_large()["messages"])
    assert message["body"] == large_body
