"""Delivery between real nodes, through the CLI."""

import json
import os
import subprocess

import pytest

from tests.support.brokers import broker
from tests.support.nodes import CONDUIT, wait_until

# The default timeout is 1 s while the recipient is offline.
UNTIL_ACCEPTED = ("--until", "accepted", "--timeout", 30)


def list_states(status):
    return [step["state"] for step in status["history"]]


def test_a_message_enters_each_state_only_after_its_event(pair):
    laptop, lab = pair
    sent = laptop.json("send", "--to", "@LAB", "hello", "--as", "Scout")
    request_id = sent["request_id"]
    assert (sent["ok"], sent["state"], sent["from"]) == (True, "delivered", "scout@laptop")
    assert laptop.json("wait", request_id, "--timeout", 0.05, expect=3)["state"] == "delivered"

    assert len(lab.json("inbox", "--peek")) == 1
    [message] = lab.json("inbox")
    assert message.items() >= {"request_id": request_id, "params": {"text": "hello"}}.items()
    assert (message["verified"], message["redelivered"]) == (True, False)
    assert laptop.json("wait", request_id, "--until", "read")["state"] == "read"
    assert lab.json("inbox") == []
    assert [message["request_id"] for message in lab.json("inbox", "--unanswered")] == [request_id]

    lab.run("reply", request_id, "--result", '{"n": 1}')
    answered = laptop.json("wait", request_id)
    assert answered["result"] == {"n": 1}
    assert list_states(answered) == ["queued", "delivered", "read", "answered"]
    assert laptop.json("inbox", "--as", "scout") == []
    assert lab.run_expecting_error("reply", request_id, "again")["code"] == "already_finished"


def test_an_answer_after_the_timeout_arrives_in_the_inbox(pair):
    laptop, lab = pair
    request_id = laptop.json("ask", "--to", "lab", "hi", "--timeout", 0.05, expect=3)["request_id"]
    lab.json("inbox", "--wait", 30)
    lab.run("reply", request_id, "late")
    [answer] = laptop.json("inbox", "--wait", 30)
    assert (answer["kind"], answer["reply_to"], answer["result"]) == ("answer", request_id, "late")


def test_messages_survive_restarts_of_both_nodes_and_the_broker(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    with broker(tmp_path) as mqtt:
        lab.join_via_broker(laptop, mqtt.url)
        lab.down()
        for n in range(20):
            laptop.call("send", to="lab", params=n, until="queued")
        accepted = laptop.json("send", "--to", "lab", "--params", 20, *UNTIL_ACCEPTED)
        assert accepted["state"] == "accepted"
        assert laptop.json("status", accepted["request_id"], expect=3)["ok"] is False
        laptop.kill()
        mqtt.kill()
        mqtt.start()
        lab.run("up")
        laptop.run("wait", accepted["request_id"], "--until", "delivered", "--timeout", 30)
        assert [message["params"] for message in lab.json("inbox")] == list(range(21))


@pytest.mark.needs("mosquitto")
def test_a_broker_session_delivers_between_nodes_that_are_never_up_together(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    with broker(tmp_path) as mqtt:
        lab.join_via_broker(laptop, mqtt.url)
        lab.down()
        request_id = laptop.json("send", "--to", "lab", "ping", *UNTIL_ACCEPTED)["request_id"]
        laptop.down()
        assert lab.json("inbox", "--wait", 30)[0]["request_id"] == request_id
        lab.run("reply", request_id, "pong")
        lab.down()
        assert laptop.json("wait", request_id, "--timeout", 30)["result"] == "pong"


@pytest.mark.needs("mosquitto")
def test_maximum_size_params_pass_a_broker_with_a_packet_limit(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    with broker(tmp_path, max_packet_size=256_000) as mqtt:
        lab.join_via_broker(laptop, mqtt.url)
        lab.serve("echo", "--", "cat")
        laptop.wait_for_agent("echo@lab")
        largest = [os.urandom(4 * 2**20 - 2).hex()]
        answered = laptop.json("ask", "--to", "echo", "--params", "-", input=json.dumps(largest))
        assert answered["result"] == largest
        oversized = json.dumps([largest[0] + "x"])
        refusal = laptop.run_expecting_error(
            "send", "--to", "echo", "--params", "-", input=oversized
        )
        assert refusal["code"] == "too_large" and "--attach" in refusal["message"]


def test_a_request_id_is_idempotent_and_scoped_to_its_sender(pair):
    laptop, lab = pair
    send = ("send", "--to", "lab", "--id", "job-1", "--params")
    laptop.run(*send, '{"a": 1, "b": 2}')
    laptop.run(*send, '{"b": 2, "a": 1}')
    assert laptop.run_expecting_error(*send, '{"a": 3}')["code"] == "id_conflict"
    laptop.run(*send, '{"a": 3}', "--as", "other")
    assert [message["params"] for message in lab.json("inbox")] == [{"a": 1, "b": 2}, {"a": 3}]
    assert "--from other@laptop" in lab.run_expecting_error("reply", "job-1", "done")["message"]
    lab.run("reply", "job-1", "done", "--from", "other")
    assert laptop.json("wait", "job-1", "--as", "other")["result"] == "done"
    assert laptop.json("status", "job-1")["state"] == "read"


def test_expiry_or_cancel_before_transmission_is_final_and_blocks_no_successor(pair):
    laptop, lab = pair
    lab.down()
    laptop.wait_for_agent("lab@lab", online=False)
    send = ("send", "--to", "lab", "--until", "queued", "--id")
    laptop.run(*send, "a", "a", "--ttl", 0.1)
    laptop.run(*send, "b", "b")
    laptop.run(*send, "c", "c")
    assert laptop.json("wait", "a", expect=1)["error"]["code"] == "expired"
    assert laptop.json("cancel", "b")["state"] == "cancelled"
    assert [message["request_id"] for message in lab.json("inbox", "--wait", 30)] == ["c"]


def test_the_recipient_confirms_an_unconfirmed_cancellation(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    with broker(tmp_path) as mqtt:
        lab.join_via_broker(laptop, mqtt.url)
        lab.down()
        laptop.run("send", "--to", "lab", *UNTIL_ACCEPTED, "--id", "x", "x")
        unconfirmed = laptop.json("cancel", "x", expect=1)
        assert (unconfirmed["state"], unconfirmed["error"]["code"]) == ("cancelled", "unconfirmed")
        lab.run("up")
        wait_until(
            lambda: (
                laptop.call("status", request_id="x")["error"] not in (None, unconfirmed["error"])
            )
        )
        assert laptop.json("cancel", "x")["error"]["code"] == "cancelled"
        assert lab.json("inbox") == []


def test_a_delivered_message_can_expire_or_be_cancelled(pair):
    laptop, lab = pair
    expired = laptop.json("ask", "--to", "lab", "soon", "--ttl", 0.5, expect=1)
    assert (expired["state"], expired["error"]["code"]) == ("expired", "expired")
    request_id = laptop.json("send", "--to", "lab", "never mind")["request_id"]
    assert laptop.json("cancel", request_id)["ok"]
    assert lab.json("inbox") == []


def test_a_message_is_redelivered_if_inbox_cannot_print_it(nodes):
    solo = nodes("solo")
    solo.run("send", "--to", "solo", "hello")
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([CONDUIT, "inbox"], env=solo.env, stdout=writer).returncode == 1
    os.close(writer)
    [message] = solo.json("inbox", "--wait", 30)
    assert message["redelivered"]


def test_waiting_collectors_each_receive_a_different_message(nodes):
    solo = nodes("solo").start()
    collectors = [solo.spawn("inbox", "--json", "--wait", 60, "--limit", 1) for _ in range(4)]
    for n in range(4):
        solo.call("send", to="solo", params=n)
    received = [json.loads(process.communicate()[0])[0]["params"] for process in collectors]
    assert sorted(received) == [0, 1, 2, 3]


def test_a_reply_to_a_mistyped_id_is_refused(pair):
    laptop, _ = pair
    first = laptop.json("send", "--to", "lab", "one")["request_id"]
    refusal = laptop.run_expecting_error("send", "--to", "lab", "two", "--reply-to", first[:-1])
    assert refusal["code"] == "unknown_message"
    assert [status["request_id"] for status in laptop.json("log")] == [first]


def test_the_log_shows_a_thread(pair):
    laptop, lab = pair
    first = laptop.json("send", "--to", "lab", "one")["request_id"]
    laptop.run("send", "--to", "lab", "unrelated")
    second = lab.json("send", "--to", "laptop", "two", "--reply-to", first)["request_id"]
    laptop.run("send", "--to", "lab", "three", "--reply-to", second)
    for node in pair:
        thread = node.json("log", "--thread", second)
        assert [status["params"]["text"] for status in thread] == ["one", "two", "three"]
    follower = laptop.spawn("log", "--follow", "--search", "one")
    assert first in follower.stdout.readline()
    lab.run("reply", first, "done")
    assert "answered" in follower.stdout.readline()


def test_control_characters_never_reach_the_terminal(nodes):
    solo = nodes("solo")
    control_text = "a\x1b[2J\x07\x9b\rb\u202e"
    solo.serve("echo", "--description", control_text, "--", "cat")
    solo.run("send", "--to", "solo", control_text)
    for command in (
        ("ask", "--to", "echo", control_text),
        ("inbox",),
        ("log",),
        ("agents", "echo"),
    ):
        output = solo.run(*command).stdout
        assert "\\x1b[2J" in output
        assert not set(output) & set("\x1b\x07\x9b\r\u202e")
    assert solo.json("ask", "--to", "echo", control_text)["result"] == control_text


def test_an_agent_cannot_cancel_the_message_of_another_agent(nodes):
    lab = nodes("lab")
    lab.call("send", agent_name="alice", to="lab", request_id="job")
    assert "--as alice" in lab.run_expecting_error("cancel", "job", "--as", "bob")["message"]
    assert lab.json("status", "job")["state"] == "delivered"
    assert lab.json("cancel", "job")["state"] == "cancelled"
