"""Deskbrid's actions between machines, and between them and the native commands."""

import json

from tests.support.nodes import wait_until


def test_sessions_exchange_messages_across_nodes(pair, client):
    laptop, lab = pair
    laptop.call("send", to="laptop")  # So that the two nodes number their messages differently.
    alice = client(laptop, "Alice")
    alice.call("subscribe", events=["*"])
    bob = client(lab, "Bob Smith")
    assert alice.read_event().items() >= {"event": "agent.connected", "name": "Bob Smith"}.items()
    bob.call("agent.register", name="Scribe", capabilities=["notes"])
    assert wait_until(lambda: alice.get_agent("scribe"))["session_id"] == "Bob Smith"

    alice.write({"type": "agent.message", "to_session": "Scribe"}, {"type": "ping"})
    assert alice.read_event()["name"] == "Scribe"
    sent, pong = alice.read()["data"], alice.read()
    assert (sent["state"], pong["type"]) == ("delivered", "pong")
    [first] = bob.collect_messages()
    assert (first["from_session"], first["id"], sent["id"]) == ("Alice", 1, 2)
    reply = bob.send(first["from_session"], "hello", reply_to="1")
    second = alice.wait_for_message()
    assert (second["from_session"], second["reply_to"]) == ("Bob Smith", "2")
    alice.send("Bob Smith@lab", reply_to=second["id"])
    assert bob.wait_for_message()["reply_to"] == str(reply["id"])
    assert len(lab.call("log", thread=reply["request_id"])) == 3

    local, remote = client(laptop), client(lab)
    remote.send("Alice")
    assert alice.wait_for_message()["from_session"] == "default@lab"
    alice.send("default", "near")
    alice.send("default@lab", "far")
    assert (local.collect_bodies(), remote.wait_for_message()["body"]) == (["near"], "far")

    lab.down()
    laptop.wait_for_agent("lab@lab", online=False)
    assert alice.send("Scribe", "later")["state"] == "queued"
    assert laptop.json("agent.message", '{"to_session": "Scribe"}', expect=3)["state"] == "queued"
    lab.call("node")
    bob, received = client(lab, "Bob Smith"), []
    wait_until(lambda: received.extend(bob.collect_bodies()) or len(received) == 2)
    assert "later" in received


def test_a_session_gets_each_broadcast_once(pair, client):
    laptop, lab = pair
    alice, bob = client(laptop, "alice"), client(lab, "bob")
    alice.call("agent.register", name="a1")
    for name in ("b1", "b2"):
        bob.call("agent.register", name=name, capabilities=["gpu"])
    laptop.wait_for_agent("b2@lab")

    sent = alice.call("agent.broadcast", subject="roll", body=1)
    assert (sent["status"], sent["state"], sent["exclude_self"]) == (
        "broadcast",
        "delivered",
        False,
    )
    assert {status["to"] for status in sent["recipients"]} == {"alice", "bob", "lab", "laptop"}
    [own], [copy] = alice.collect_messages(), bob.collect_messages()
    assert (own["id"], own["to_session"], copy["to_session"]) == (sent["id"], None, None)
    bob.send("alice", "here", reply_to=str(copy["id"]))
    assert alice.wait_for_message()["reply_to"] == str(sent["id"])

    assert alice.call("agent.broadcast", body=2, exclude_self=True)["exclude_self"] is True
    laptop.call("broadcast", params=3)
    assert len(laptop.call("broadcast", params=4, capability="gpu")["recipients"]) == 1
    assert (alice.collect_bodies(), bob.collect_bodies()) == ([3], [2, 3, 4])


def test_deskbrid_and_native_clients_collect_and_answer_each_others_messages(pair, client):
    laptop, lab = pair
    alice = client(laptop, "alice")
    lab.wait_for_agent("alice@laptop")
    sent = alice.send("lab", {"n": 1}, subject="count")
    [message] = lab.agent().inbox()
    assert (message.sender, message.method, message.params) == ("alice@laptop", "count", {"n": 1})
    lab.agent().reply(message, 2)
    answer = alice.wait_for_message()
    expected = {"from_session": "lab", "subject": "count", "body": 2, "reply_to": str(sent["id"])}
    assert answer.items() >= expected.items()

    notification = lab.agent().send("alice", "hello")
    alice.send("lab", "hi", subject="re", reply_to=str(alice.wait_for_message()["id"]))
    [reply] = lab.agent().inbox(wait=30)
    assert (reply.kind, reply.method, reply.reply_to) == ("request", "re", notification.request_id)

    asking = lab.spawn("ask", "--to", "alice", "six sevens?")
    question = alice.wait_for_message()
    for _ in range(2):  # As a client does whose node restarted in the middle of the call.
        alice.send("lab", 42, reply_to=str(question["id"]), request_id="once")
    assert (asking.communicate(timeout=60)[0], asking.returncode) == ("42\n", 0)

    alice.call("agent.register", name="voter", capabilities=["v"])
    lab.wait_for_agent("voter@laptop")
    polling = lab.spawn("broadcast", "vote", "--until", "answered", "--json", "--capability", "v")
    alice.send("lab", "aye", reply_to=str(alice.wait_for_message()["id"]))
    [vote] = json.loads(polling.communicate(timeout=60)[0])["recipients"]
    assert vote["result"] == "aye"
    assert lab.agent().inbox() == []
