"""The official hermes-agent 0.19.0, which has no relay."""

import secrets

import pytest

from interop.hermes import PASSWORD, SIGN_IN
from tests.support.nodes import wait_until
from tests.support.text_messages import queue_text, send_text, wait_for_status


@pytest.fixture(scope="module")
def old(start_release):
    return start_release("ops")


@pytest.fixture
def hub(nodes, old):
    hub = nodes("hub")
    connected = old.connect_node(hub, "old")
    assert (connected["dialect"], connected["agents"]) == ("chat", ["hermes@old", "ops@old"])
    return hub


def test_ask_runs_a_turn_in_a_chat_that_survives_a_node_restart(hub, old, model):
    codeword = f"Codeword {secrets.token_hex(4)}"
    question = f"{codeword}: what is 17*23?"
    assert (
        hub.run("ask", "--to", "ops@old", "--as", "vader", question).stdout == f"{codeword}: 391\n"
    )
    prompt = f"Message from 🤖 vader (@vader): {question}"
    assert ("user", prompt) in old.read_history("ops")

    hub.kill()
    assert send_text(hub, "ops", "SAY again")["result"] == "again"
    assert codeword in str(model.list_requests()[-1]["messages"])


def test_burst_is_answered_in_order_with_no_turn_interrupted(hub):
    ids = [queue_text(hub, "ops", f"SAY {n}") for n in range(30)]
    assert [wait_for_status(hub, request_id)["result"] for request_id in ids] == [
        str(n) for n in range(30)
    ]


def test_model_failure_and_a_cancel_are_reported(hub, model):
    assert send_text(hub, "ops", "FAIL 401")["error"]["code"] == "handler_failed"
    slow_id = queue_text(hub, "ops", "SLEEP 60 SAY too late")
    wait_until(lambda: "SLEEP 60" in model.log.read_text())
    assert hub.call("cancel", request_id=slow_id, timeout=30)["state"] == "cancelled"
    assert send_text(hub, "ops", "SAY next")["result"] == "next"


def test_turn_interrupted_by_a_crash_is_reported_and_runs_once(hub, old, model):
    interrupted_id = queue_text(hub, "ops", "SLEEP 4 SAY finished alone")
    wait_until(lambda: "SLEEP 4" in model.log.read_text())
    hub.kill()
    assert wait_for_status(hub, interrupted_id)["error"]["code"] == "interrupted"
    assert send_text(hub, "ops", "SAY next")["result"] == "next"
    assert old.read_history("ops").count(("assistant", "finished alone")) == 1


def test_peer_cannot_have_the_owners_files_attached(hub, old):
    (old.home / "diary.txt").write_text("dear diary")
    with old.connect_owner() as owner:
        session = owner.call("session.create", profile="ops")["session_id"]
        owner.call("prompt.submit", session_id=session, text="read @file:diary.txt")
        assert "dear diary" in owner.wait_for_event("message.complete")["text"]
    for text in ("read @file:diary.txt", "read @fi^[[200~le:diary.txt"):
        assert "dear diary" not in send_text(hub, "ops", text)["result"]


def test_password_sign_in(nodes, start_release):
    remote, hub = start_release("ops", options=SIGN_IN), nodes("hub")
    sign_in = ("--hermes", remote.url, "--user", "admin", "--password-file", "-")
    assert hub.run_expecting_error("connect", *sign_in, input="wrong")["code"] == "gateway_refused"
    hub.run("connect", *sign_in, input=PASSWORD)
    assert send_text(hub, "ops", "SAY signed in")["result"] == "signed in"
