"""The gateway of Hermes 0.23, as its fake implements it: discovery, profiles and receipts."""

import json

import pytest

from conduit.bridges.hermes.gateway import open_gateway
from conduit.bridges.hermes.local_endpoint import LocalEndpoint
from conduit.errors import ConduitError
from tests.support.nodes import wait_until
from tests.support.text_messages import queue_text, send_text, wait_for_status, wait_for_unread

DELIVER, SETTLE = "bot_relay.deliver", "bot_relay.settle"


def get_failed_checks(node):
    checks = node.json("doctor", expect=None)["checks"]
    return {
        check["name"]: f"{check['detail']} {check['fix']}"
        for check in checks
        if not check["ok"] and check["name"].startswith("bridge")
    }


def wait_for_rejections(fake, method):
    """Wait for three more calls, which shows that the bridge has retried a rejection."""
    call_count = len(fake.get_calls(method))
    fake.wait_until(lambda: len(fake.get_calls(method)) >= call_count + 3)


def test_connect_finds_the_gateway_and_follows_a_restart(hub, start_gateway):
    fake = start_gateway("ops", "parked", dialect="receipts")
    fake.unserved_profiles = {"parked"}
    env = {"HERMES_HOME": str(fake.get_profile_home("ops"))}
    result = hub.run("connect", "--hermes", "--name", "b", env=env)
    assert "Hermes 0.23.fake. Its bots: hermes@b, ops@b\n" in result.stdout
    assert "does not serve these profiles: parked" in result.stderr
    assert not fake.get_calls(DELIVER)
    (link,) = hub.call("node")["links"]
    assert link["bot_homes"][env["HERMES_HOME"]] == "ops@b"

    running_id = queue_text(hub, "ops", "HOLD x SAY survived")
    fake.wait_until(lambda: fake.turns)
    fake.unserved_profiles = {"ops"}
    fake.restart()
    assert send_text(hub, "hermes", "SAY new port")["result"] == "new port"
    assert "does not serve" in get_failed_checks(hub)["bridge b profile ops"]
    fake.unserved_profiles = set()
    fake.release_turn("x")
    assert wait_for_status(hub, running_id)["result"] == "survived"
    assert len(fake.turns) == 2


async def test_pointer_file_leads_to_the_control_socket(start_gateway, tmp_path):
    fake = start_gateway("ops", dialect="receipts")
    (tmp_path / "gateway.sock.path").write_text(f"{fake.socket_path}\n")
    async with open_gateway(LocalEndpoint(tmp_path)) as gateway:
        assert (gateway.dialect, list(gateway.connections)) == ("receipts", ["default", "ops"])


async def test_unusable_control_socket_is_explained(start_gateway, tmp_path):
    fake = start_gateway(dialect="receipts")
    for home, overrides, code, text in [
        (tmp_path, {}, "gateway_unreachable", "hermes gateway ensure"),
        (fake.home, {"state": "starting"}, "gateway_unreachable", "starting"),
        (fake.home, {"capabilities": []}, "gateway_unsupported", "--hermes URL"),
        (fake.home, {"runtime_protocol": 2}, "gateway_unsupported", "Upgrade conduit"),
        (fake.home, {"api_origin": "http://a.invalid"}, "gateway_unsupported", "not on loopback"),
    ]:
        fake.identity_overrides = overrides
        with pytest.raises(ConduitError, match=text) as caught:
            await LocalEndpoint(home).list_served_profiles()
        assert caught.value.code == code


def test_every_bot_sends_and_disconnect_clears_every_roster(hub, connect_gateway):
    fake = connect_gateway("b", "ops", "hermes", dialect="receipts")
    hub.serve("echo", "--", "cat")
    senders = {"default": "default@b", "ops": "ops@b", "hermes": "hermes@b"}
    envelope_ids = {
        profile: fake.message_agent(profile, "echo@hub", profile) for profile in senders
    }
    for profile, envelope_id in envelope_ids.items():
        assert fake.wait_for_reply(envelope_id) == {"reply": profile}
        assert hub.call("status", request_id=envelope_id)["from"] == senders[profile]

    unanswered_id = fake.message_agent("ops", "hub@hub", "hello")
    wait_for_unread(hub)
    hub.call("connect.remove", name="b")
    fake.wait_until(lambda: not any(fake.rosters.values()))
    assert "no reply will arrive" in fake.wait_for_reply(unanswered_id)["reply"]


def test_transient_rejection_repeats_the_identical_call(hub, connect_gateway):
    fake = connect_gateway("b", "ops", dialect="receipts")
    fake.rejections[DELIVER] = "queue_full"
    request_id = queue_text(hub, "ops", "HOLD x SAY once")
    wait_for_rejections(fake, DELIVER)
    status = hub.call("status", request_id=request_id)
    assert status["state"] == "queued"
    assert "queue_full" in status["error"]["message"]
    assert "queue_full" in get_failed_checks(hub)["bridge b delivery to ops@b"]

    fake.rejections.clear()
    wait_for_status(hub, request_id, until="read")
    fake.rejections[DELIVER] = "runtime_draining"
    wait_for_rejections(fake, DELIVER)
    assert hub.call("status", request_id=request_id)["state"] == "read"
    fake.rejections.clear()
    fake.release_turn("x")
    assert wait_for_status(hub, request_id)["result"] == "once"
    assert len({json.dumps(params) for params in fake.get_calls(DELIVER)}) == len(fake.turns) == 1


def test_final_rejection_is_settled_before_it_is_reported(hub, connect_gateway):
    fake = connect_gateway("b", "ops", dialect="receipts")
    running_id = queue_text(hub, "ops", "HOLD x SAY ran")
    wait_for_status(hub, running_id, until="read")
    fake.rejections[DELIVER] = "admission_conflict"
    fake.wait_until(lambda: fake.get_calls(SETTLE))
    fake.release_turn("x")
    assert wait_for_status(hub, running_id)["result"] == "ran"

    error = send_text(hub, "ops", "never")["error"]
    assert error["code"] == "gateway_error"
    assert "not delivered" in error["message"]
    assert fake.get_calls(SETTLE)[-1] == fake.get_calls(DELIVER)[-1]
    assert "admission_conflict" in get_failed_checks(hub)["bridge b delivery to ops@b"]

    fake.rejections = dict.fromkeys([DELIVER, SETTLE], "unknown_execution")
    assert send_text(hub, "ops", "unknown")["error"]["code"] == "interrupted"
    fake.rejections = dict.fromkeys([DELIVER, SETTLE], "permission_denied")
    assert "not delivered" in send_text(hub, "ops", "denied")["error"]["message"]
    assert len(fake.turns) == 1


def test_cancel_is_forwarded_or_settled(hub, connect_gateway):
    fake = connect_gateway("b", "ops", dialect="receipts")
    running_id = queue_text(hub, "ops", "HOLD x")
    wait_for_status(hub, running_id, until="read")
    assert hub.call("cancel", request_id=running_id, timeout=30)["state"] == "cancelled"

    fake.rejections[DELIVER] = "session_busy"
    rejected_id = queue_text(hub, "ops", "never")
    wait_for_rejections(fake, DELIVER)
    hub.call("cancel", request_id=rejected_id, timeout=0)
    wait_until(lambda: hub.call("status", request_id=rejected_id)["error"]["code"] == "cancelled")
    assert fake.get_calls(SETTLE)[-1]["message"].endswith("never")

    fake.rejections.clear()
    fake.missing_methods = {"bot_relay.cancel", SETTLE}
    uncancellable_id = queue_text(hub, "ops", "HOLD y SAY finished")
    wait_for_status(hub, uncancellable_id, until="read")
    hub.call("cancel", request_id=uncancellable_id, timeout=0)
    fake.wait_until(lambda: len(fake.get_calls("bot_relay.cancel")) == 2)
    fake.release_turn("y")
    assert wait_for_status(hub, uncancellable_id)["result"] == "finished"
    assert len(fake.turns) == 2


def test_hop_count_is_passed_in_the_author(hub, connect_gateway):
    first = connect_gateway("a", "scout")
    second = connect_gateway("b", "ops", dialect="receipts")
    assert send_text(hub, "scout", "TELL ops@b: SAY nested")["result"] == "Noted: nested"
    assert first.turns
    author = {"id": "bot:a/scout", "name": "scout", "is_bot": True, "hops": 2}
    assert second.get_calls(DELIVER)[0]["author"] == author


def test_doctor_fails_if_a_url_hides_the_named_outboxes(hub, start_gateway):
    fake = start_gateway("ops", dialect="receipts")
    assert hub.json("connect", "--hermes", fake.url)["dialect"] == "receipts"
    assert send_text(hub, "ops", "SAY received")["result"] == "received"
    failure = get_failed_checks(hub)["bridge hermes sending"]
    assert "ops@hermes cannot send" in failure
    assert failure.endswith("conduit connect --hermes --name hermes")


def test_forwarding_server_fails_doctor_and_connect(hub, connect_gateway):
    fake = connect_gateway("b", "ops")
    fake.dialect = "forwarding"  # Hermes is upgraded under an existing connection.
    fake.drop_connections()
    wait_until(lambda: "cannot deliver" in str(hub.call("node")["links"]))
    assert get_failed_checks(hub)["bridge b"].endswith("conduit connect --hermes --name b")
    error = hub.run_expecting_error("connect", "--hermes", fake.url)
    assert error["code"] == "gateway_unsupported"
    assert "separate gateway process" in error["message"]
    assert not fake.turns
