"""Replacing and stopping handlers, and what that means for requests that are already stored."""

import json
import os
import shutil
import signal

import pytest

from conduit import ConduitError
from tests.support.machines import advance_time
from tests.support.nodes import TIMEOUT_SECONDS, wait_until
from tests.support.socket_client import SocketHandler


@pytest.fixture(scope="module")
def lab(shared_nodes):
    return shared_nodes("lab")


def get_refusal_code(node, **fields):
    with pytest.raises(ConduitError) as refusal:
        node.call("send", **fields)
    return refusal.value.code


def test_a_second_detached_serve_replaces_the_command_variables_schema_and_callers(lab):
    def serve(version, required, *options):
        schema = json.dumps({"type": "object", "required": [required]})
        options = ("--method", "run", "--schema", schema, "--env", "SETTING", *options)
        command = ("sh", "-c", f"echo command-{version} $SETTING")
        env = {"SETTING": f"setting-{version}"}
        lab.run("serve", "tool", "--detach", *options, "--", *command, env=env)

    serve(1, "old", "--allow", "kept", "--allow", "dropped")
    assert lab.agent("dropped").ask("tool", "run", {"old": 1}) == "command-1 setting-1"
    serve(2, "new", "--allow", "kept")
    for _ in ("before a restart", "after a restart"):
        caller = lab.agent("kept")
        assert {caller.ask("tool", "run", {"new": 1}) for _ in range(3)} == {"command-2 setting-2"}
        request = {"to": "tool", "method": "run"}
        assert get_refusal_code(lab, agent_name="dropped", params={"new": 1}, **request) == (
            "not_allowed"
        )
        assert get_refusal_code(lab, agent_name="kept", params={"old": 1}, **request) == (
            "invalid_params"
        )
        lab.down()


def test_a_second_detached_serve_uses_the_recreated_directory(lab, tmp_path):
    directory = tmp_path / "checkout"
    for version in ("first", "second"):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        (directory / "version").write_text(version)
        lab.run("serve", "reader", "--detach", "--", "cat", "version", cwd=directory)
        assert lab.agent().ask("reader", "read") == version


def test_a_replaced_handler_finishes_its_running_request_first(lab, tmp_path):
    started, release = tmp_path / "started", tmp_path / "release"
    script = 'touch "$0"; until [ -e "$1" ]; do sleep 0.05; done; echo old'
    lab.serve("busy", "--", "sh", "-c", script, started, release)
    sender = lab.agent()
    sender.send("busy", "work", id="running")
    wait_until(started.exists)
    options = ("--detach", "--description", "replacement")
    replacing = lab.spawn("serve", "busy", *options, "--", "echo", "new")
    wait_until(lambda: sender.card("busy").description == "replacement")
    sender.send("busy", "work", id="queued")
    assert [sender.status(name).state for name in ("running", "queued")] == ["read", "delivered"]
    release.touch()
    assert replacing.wait(TIMEOUT_SECONDS) == 0
    assert [sender.wait(name).result for name in ("running", "queued")] == ["old", "new"]


@pytest.mark.parametrize("restart", [False, True], ids=["running", "after_restart"])
def test_stored_requests_are_checked_against_the_current_card_at_dispatch(lab, restart):
    name = f"strict-{restart}".lower()
    lab.call("register", name=name)
    requests = {
        "not_allowed": {"agent_name": "dropped"},
        "invalid_params": {"params": {}},
        "unknown_method": {"method": "other", "agent_name": "kept-too"},
        "valid": {},
    }
    for code, fields in requests.items():
        valid = {"agent_name": "kept", "method": "run", "params": {"key": 1}}
        assert lab.call("send", to=name, request_id=f"{name}-{code}", **valid | fields)["ok"]
    if restart:
        lab.kill()
    methods = {"run": {"params": {"type": "object", "required": ["key"]}}}
    with SocketHandler(lab, name, methods=methods, allow=["kept", "kept-too"]) as handler:
        assert handler.answer_requests(1)[0]["request_id"] == f"{name}-valid"
        advance_time(lab, 40 if restart else 20)  # A handler for "other" has 10 s to attach.
        for code in list(requests)[:-1]:
            status = lab.call("wait", request_id=f"{name}-{code}", timeout=TIMEOUT_SECONDS)
            assert (status["state"], status["error"]["code"]) == ("failed", code)


def test_stopping_a_suspended_handler_is_not_reported_as_success(lab, tmp_path):
    handler = lab.spawn("serve", "suspended", "--", "touch", tmp_path / "ran")
    lab.wait_for_agent("suspended@lab")
    os.kill(handler.pid, signal.SIGSTOP)
    request_id = lab.call("send", to="suspended")["request_id"]

    stop = lab.run("serve", "suspended", "--stop", expect=None)
    assert stop.returncode != 0 and "Stopped" not in stop.stdout, stop
    assert lab.call("status", request_id=request_id)["state"] == "delivered"
    assert not (tmp_path / "ran").exists()

    os.kill(handler.pid, signal.SIGCONT)
    assert handler.wait(TIMEOUT_SECONDS) == 0
    assert lab.call("status", request_id=request_id)["state"] == "delivered"
    assert not (tmp_path / "ran").exists()
    with SocketHandler(lab, "suspended") as successor:
        assert successor.read_request()["request_id"] == request_id


def test_every_request_over_the_budget_reports_it_until_the_budget_is_raised(lab):
    def list_error_codes():
        statuses = [lab.call("status", request_id=f"budget-{index}") for index in (2, 3, 4)]
        return [status["error"] and status["error"]["code"] for status in statuses]

    with SocketHandler(lab, "metered", budget=1) as handler:
        for index in range(4):
            lab.call("send", to="metered", request_id=f"budget-{index}")
        handler.answer_requests(1)
        lab.call("send", to="metered", request_id="budget-4")
        assert list_error_codes() == ["turn_budget"] * 3
    with SocketHandler(lab, "metered", budget=10) as handler:
        assert handler.read_request()["request_id"] == "budget-1"
        assert list_error_codes() == [None] * 3


def test_a_repeated_temporary_failure_does_not_end_a_request_that_has_attempts_left(lab):
    with SocketHandler(lab, "flaky", max_attempts=2) as handler:
        request_id = lab.call("send", to="flaky")["request_id"]
        reply = {"agent_name": "flaky", "request_id": handler.read_request()["request_id"]}
        error = {"code": "handler_failed", "message": "Busy."}
        for _ in range(2):
            handler.call("reply", **reply, error=error, is_temporary=True, retry_after=600)
        assert lab.call("status", request_id=request_id)["error"]["code"] == "retry_later"
