"""The CLI's exit status and text for outcomes that are not plain successes."""

import json
import os
import pty
from concurrent.futures import ThreadPoolExecutor

import pytest

from conduit import Agent, Unanswered
from tests.support.scripted_node import ScriptedNode

PRUNED = {"ok": False, "request_id": "x", "state": "answered", "result": None, "to": "b@n"}
PRUNED |= {"error": {"code": "pruned", "message": "It was deleted."}, "verified": True}
PRUNED |= {"history": [{"state": "answered", "ts": 0}], "attachments": []}
UNCONFIRMED_REMOVAL = {"code": "confirmation_required", "message": "That expels lab and pi."}


@pytest.fixture
def solo(nodes):
    return nodes("solo")


@pytest.fixture
def node(solo):
    with ScriptedNode(solo.home) as scripted_node:
        yield scripted_node


@pytest.mark.parametrize(
    ("argv", "operation"),
    [(["ask", "--to", "b", "hi"], "send"), (["wait", "x"], "wait"), (["status", "x"], "status")],
)
def test_pruned_result_exits_1_and_is_not_printed_as_null(solo, node, argv, operation):
    process = solo.spawn(*argv, env={"CONDUIT_REQUEST_ID": "cause"})
    node.accept()
    request = node.receive(operation)
    node.respond(request, PRUNED)
    output = "".join(process.communicate())
    assert (process.returncode, "(pruned)" in output, "null" in output) == (1, True, False)
    assert operation == "status" or request["parent"] == "cause"


def test_sdk_raises_for_a_pruned_result(node):
    with Agent(home=node.home.path) as agent, ThreadPoolExecutor() as executor:
        result = executor.submit(agent.ask, "b", "hi")
        node.accept()
        node.respond(node.receive("send"), PRUNED)
        with pytest.raises(Unanswered) as error:
            result.result()
    assert (error.value.code, error.value.state) == ("pruned", "answered")


def test_stop_fails_if_a_handler_did_not_exit(solo, node):
    process = solo.spawn("serve", "b", "--stop")
    node.accept()
    node.respond(node.receive("unserve"), {"name": "b", "stopped": 0, "unresponsive": 1})
    output = process.communicate()[0]
    assert (process.returncode, "did not exit" in output, "Stopped" in output) == (1, True, False)


def test_remove_without_a_terminal_needs_yes(solo, node):
    process = solo.spawn("remove", "lab", "--json")
    node.accept()
    request = node.receive("remove")
    node.respond(request, error=UNCONFIRMED_REMOVAL)
    message = json.loads(process.communicate()[0])["error"]["message"]
    assert (request["confirm"], process.returncode) == (False, 2)
    assert message == "That expels lab and pi. To confirm, add --yes."


@pytest.mark.parametrize("answer", ["y", ""])
def test_remove_on_a_terminal_asks_first(solo, node, answer):
    controller, terminal = pty.openpty()
    process = solo.spawn("remove", "lab", stdin=terminal, stderr=terminal)
    node.accept()
    node.respond(node.receive("remove"), error=UNCONFIRMED_REMOVAL)
    prompt = b""
    while b"[y/N]" not in prompt:
        prompt += os.read(controller, 4096)
    assert b"lab and pi" in prompt
    os.write(controller, f"{answer}\n".encode())
    if answer:
        request = node.receive("remove")
        assert request["confirm"]
        result = {"removed": "lab", "expelled": ["lab", "pi"]}
        node.respond(request, result | {"unconfirmed": [], "open_invitations": []})
    output = process.communicate()[0]
    assert (process.returncode, output) == ((0, "Removed lab, pi.\n") if answer else (2, ""))
    os.close(controller)
    os.close(terminal)
