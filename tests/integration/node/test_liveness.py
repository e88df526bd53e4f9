"""Registering, finding and unregistering agents, and their online status."""

import os
import signal
import time

import pytest

from conduit import ConduitError
from tests.support.nodes import wait_until


def test_a_card_is_found_across_the_team_by_its_capability(pair):
    laptop, lab = pair
    options = ("--type", "worker", "--capability", " GPU ", "--metadata", '{"v": 1}')
    assert lab.json("register", "Trainer", *options)["address"] == "trainer@lab"
    scout = lab.agent("scout", description="Finds things")
    assert scout.register(capabilities=["web"]).description == "Finds things"
    laptop.wait_for_agent("scout@lab")

    [card] = laptop.json("agents", "--capability", "gpu")
    expected = {"agent_type": "worker", "capabilities": ["GPU"], "metadata": {"v": 1}}
    assert card.items() >= (expected | {"address": "trainer@lab", "online": True}).items()
    assert [card.name for card in laptop.agent().agents(capability="web")] == ["scout"]
    assert laptop.json("agents", "--capability", "none") == []

    assert lab.run_expecting_error("register", "two words")["code"] == "invalid_name"
    assert "'scout'" in lab.run_expecting_error("heartbeat", "scuot")["message"]
    assert lab.run_expecting_error("unregister", "lab")["code"] == "not_allowed"
    with pytest.raises(ConduitError, match="256 KiB"):
        scout.register(metadata="x" * 300_000)
    assert scout.card("scout").capabilities == ["web"]


def test_capabilities_given_as_a_string_are_refused(nodes):
    with pytest.raises(ConduitError, match="capabilities"):
        nodes("lab").agent("scout").register(capabilities="web")


def test_three_missed_heartbeats_mark_an_agent_offline_until_the_next(pair):
    laptop, lab = pair
    started_at = time.monotonic()
    lab.agent("scout").register(heartbeat=0.4)
    laptop.wait_for_agent("scout@lab", online=False)
    assert time.monotonic() - started_at >= 1.2
    assert laptop.call("send", to="scout")["state"] == "delivered"

    lab.down()
    assert lab.call("agents", name="scout")["online"] is False
    assert lab.json("heartbeat", "scout")["online"] is True

    def is_online_after_heartbeat():
        lab.call("heartbeat", name="scout")  # The last one lapses within 1.2 s.
        return laptop.call("agents", name="scout")["online"]

    wait_until(is_online_after_heartbeat)
    assert len(lab.agent("scout").inbox()) == 1


def test_heartbeats_cause_no_commit_on_either_node(pair):
    laptop, lab = pair
    scout = lab.agent("scout")
    scout.register(heartbeat=60)
    laptop.wait_for_agent("scout@lab")

    def is_round_free_of_commits():
        commit_counts = [node.call("node")["commits"] for node in pair]
        for _ in range(200):
            scout.heartbeat()
        return [node.call("node")["commits"] for node in pair] == commit_counts

    wait_until(is_round_free_of_commits)  # The pairing's last commits may fall in the first round.


def test_an_agent_is_online_while_it_serves_and_may_then_register(pair):
    laptop, lab = pair
    lab.call("register", name="echo", heartbeat=0.01)
    laptop.wait_for_agent("echo@lab", online=False)
    handler = lab.spawn("serve", "echo", "--", "cat")
    laptop.wait_for_agent("echo@lab")
    assert lab.call("register", name="echo", heartbeat=0.01)["served"] is True
    assert laptop.agent().ask("echo", "hi") == "hi"
    assert laptop.call("agents", name="echo")["online"] is True
    handler.kill()
    laptop.wait_for_agent("echo@lab", online=False)

    assert lab.call("register", name="echo")["online"] is True
    laptop.wait_for_agent("echo@lab")


def test_a_killed_or_suspended_node_is_offline_within_30_seconds(pair):
    laptop, lab = pair
    lab.call("register", name="scout")
    laptop.wait_for_agent("scout@lab")
    lab.kill()
    laptop.wait_for_agent("scout@lab", online=False)
    pid = lab.pid
    laptop.wait_for_agent("scout@lab")

    os.kill(pid, signal.SIGSTOP)
    suspended_at = time.monotonic()
    laptop.wait_for_agent("scout@lab", online=False)
    assert time.monotonic() - suspended_at < 30
    os.kill(pid, signal.SIGCONT)
    laptop.wait_for_agent("scout@lab")


def test_unregister_fails_unread_messages_and_notifies_their_senders(pair):
    laptop, lab = pair
    scout, local_sender, remote_sender = lab.agent("scout"), lab.agent(), laptop.agent()
    scout.register()
    laptop.wait_for_agent("scout@lab")
    for sender in (local_sender, remote_sender):
        sender.send("scout", "hello")
    assert lab.json("unregister", "scout")["failed"] == 2
    for sender in (local_sender, remote_sender):
        [notice] = sender.inbox(wait=30)
        assert (notice.kind, notice.error.code) == ("answer", "unknown_agent")
    wait_until(lambda: len(remote_sender.agents()) == 2)

    scout.register()
    assert scout.inbox() == []
    scout.unregister()
    assert lab.run_expecting_error("send", "--to", "scout", "hello")["code"] == "unknown_agent"
