"""Gateways that have the relay calls. The only build to be had is a third party's fork."""

import json
import secrets

import pytest

from interop.hermes import PASSWORD, SIGN_IN
from tests.support.nodes import wait_until
from tests.support.text_messages import send_text, wait_for_unread


@pytest.fixture(scope="module")
def a(start_fork):
    return start_fork("scout", "clerk", "planner")


@pytest.fixture(scope="module")
def b(start_fork):
    return start_fork("ops")


@pytest.fixture
def hub(nodes, a, b):
    hub = nodes("hub")
    assert a.connect_node(hub, "a")["dialect"] == b.connect_node(hub, "b")["dialect"] == "blocking"
    wait_for_roster_row(a, "ops")
    return hub


def wait_for_roster_row(gateway, handle):
    roster = gateway.get_profile_home("default") / "bot_relay/roster.json"
    wait_until(lambda: roster.exists() and f'"{handle}"' in roster.read_text())


def test_scout_on_a_asks_ops_on_b(hub, a, b):
    codeword = f"Codeword {secrets.token_hex(4)}"
    question = f"{codeword}: what is 17*23?"
    with a.connect_owner() as owner:
        owner.open_bot_chat("scout")(f"TELL ops@b: {question}")
        envelope = owner.wait_for_event("tool.complete")["result"]["delivery_id"]
        completion = owner.wait_for_event("message.complete", "Reply from @ops")
    assert f"{codeword}: 391" in completion["text"]
    reply = json.loads(
        (a.get_profile_home("default") / f"bot_relay/replies/{envelope}.json").read_text()
    )
    assert (reply["reply"], reply["error"]) == (f"{codeword}: 391", "")
    assert ("user", f"Message from 🤖 Scout (@scout): {question}") in b.read_history("ops")
    print(f"envelope {envelope}: {reply['reply']}")


def test_bot_calls_a_served_method_and_is_woken_by_a_refusal(hub, a, model):
    hub.serve("dusk", "--method", "research", "--", "cat")
    wait_for_roster_row(a, "dusk")
    with a.connect_owner() as owner:
        submit_prompt = owner.open_bot_chat("clerk")
        submit_prompt('TELL dusk: {"method": "research", "params": {"topic": "tides"}}')
        assert '"tides"' in owner.wait_for_event("message.complete", "Reply from @dusk")["text"]
        submit_prompt("TELL dusk: just text")
        refusal = owner.wait_for_event("message.complete", "Delivery to @dusk")["text"]
    form = '{"method": "research", "params": {}}'
    assert "[reason: unknown_method]" in refusal
    assert form in refusal
    assert form in model.list_requests()[-1]["messages"][0]["content"]


def test_nested_send_returns_and_a_cycle_does_not_stall(hub):
    assert "391" in send_text(hub, "planner", "TELL ops@b: what is 17*23?")["result"]
    cycle = send_text(hub, "planner", "TELL ops@b: TELL planner@a: SAY too soon")
    assert "target_busy" in cycle["result"]


def test_message_to_the_waiting_caller_does_not_deadlock(hub):
    assert (
        "whole answer"
        in send_text(hub, "ops", "TELL vader: All green", agent_name="vader")["result"]
    )


def test_failed_turn_keeps_its_reason(hub):
    assert "provider_auth_or_access" in send_text(hub, "hermes@b", "FAIL 401")["error"]["message"]


def test_bot_mode_and_password_sign_in_let_a_bot_reach_the_official_release(
    nodes, start_fork, start_release
):
    hub, old = nodes("hub"), start_release("ops")
    remote = start_fork("scout", options=(*SIGN_IN, "--no-bot-mode"))
    # An older plugin wrote this heading into prompts, and those profiles once lost the tool.
    (remote.get_profile_home("scout") / "SOUL.md").write_text("## Messaging other agents\n")
    old.connect_node(hub, "old")
    sign_in = ("--hermes", remote.url, "--user", "admin", "--password-file", "-")
    assert "--bot-mode" in hub.run("connect", *sign_in, input=PASSWORD).stderr
    assert hub.json("connect", *sign_in, "--bot-mode", input=PASSWORD)["bot_mode"]
    assert "391" in send_text(hub, "scout", "TELL ops@old: what is 17*23?")["result"]


def test_message_to_an_offline_node_is_not_a_failure_and_its_late_reply_wakes_the_bot(
    pair, start_fork
):
    laptop, lab = pair
    gateway = start_fork("scout")
    gateway.connect_node(laptop, "a")
    wait_for_roster_row(gateway, "lab")
    lab.down()
    laptop.wait_for_agent("lab@lab", online=False)
    with gateway.connect_owner() as owner:
        owner.open_bot_chat("scout")("TELL lab: Is the build green?")
        notice = owner.wait_for_event("message.complete", "lab@lab is offline")["text"]
        assert "failed" not in notice
        lab.run("up")
        request_id = wait_for_unread(lab)["request_id"]
        lab.call("reply", request_id=request_id, result="All green")
        late_reply = owner.wait_for_event("message.complete", "All green")["text"]
    assert f"(@lab): Reply to your earlier message {request_id}" in late_reply
    assert [(entry["from"], entry["to"]) for entry in laptop.call("log")] == [
        ("scout@a", "lab@lab")
    ]

    laptop.run("disconnect", "a")
    roster = gateway.get_profile_home("default") / "bot_relay/roster.json"
    wait_until(lambda: not json.loads(roster.read_text())["agents"])


def test_profile_named_hermes_is_distinct_from_the_default(nodes, start_fork):
    gateway, hub = start_fork("hermes"), nodes("hub")
    assert gateway.connect_node(hub, "c")["agents"] == ["default@c", "hermes@c"]
    for profile in ("hermes", "default"):
        assert send_text(hub, f"{profile}@c", f"SAY I am {profile}")["result"] == f"I am {profile}"
        assert ("assistant", f"I am {profile}") in gateway.read_history(profile)
