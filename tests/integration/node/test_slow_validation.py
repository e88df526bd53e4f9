"""A slow validation delays only its own sender, and changes no result."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from conduit import ConduitError
from tests.support.nodes import TIMEOUT_SECONDS, wait_until
from tests.support.text_messages import queue_text, send_text, wait_for_status

# The first branch takes exponential time to fail, and the second accepts a run of "a".
PATTERN = "^(?:((?=a)a+)+b|a*)(?:-[0-9]+)?$|^(?:(?!-).)*!$"
SCHEMA = {"properties": {"text": {"pattern": PATTERN}}}
SERVE_OPTIONS = ("--method", "message", "--schema", json.dumps(SCHEMA), "--capability", "strict")
SLOW_TEXT, ENDLESS_TEXT = "a" * 20, "a" * 80


def list_validators(node):
    validators = set()
    for process in node.processes():
        with suppress(psutil.NoSuchProcess):
            if "schema_worker" in " ".join(process.cmdline()):
                validators.add(process)
    return validators


def test_other_clients_are_served_during_a_validation_that_reaches_its_limit(nodes):
    lab = nodes("lab")
    lab.serve("strict", *SERVE_OPTIONS, "--", "cat")
    (busy_validator,) = list_validators(lab)
    with ThreadPoolExecutor() as executor:
        slow_call = executor.submit(send_text, lab, "strict", ENDLESS_TEXT)
        wait_until(lambda: list_validators(lab) - {busy_validator})
        with suppress(psutil.NoSuchProcess):
            busy_validator.suspend()
        assert send_text(lab, "strict", "a")["ok"]
        with suppress(psutil.NoSuchProcess):
            busy_validator.resume()
        with pytest.raises(ConduitError, match="validation exceeded its limit"):
            slow_call.result()
    assert send_text(lab, "strict", "x" * 1_600_000 + "!")["ok"]


def test_slow_params_pass_every_route_in_order(pair, tmp_path):
    (laptop, lab), runs = pair, tmp_path / "runs"
    lab.serve("strict", *SERVE_OPTIONS, "--", "sh", "-c", 'cat >> "$0"; echo >> "$0"', runs)
    laptop.wait_for_agent("strict@lab")
    texts = [f"{SLOW_TEXT}-0", "a-1", f"{SLOW_TEXT}-2", "a-3"]
    request_ids = [queue_text(laptop, "strict", text) for text in texts]
    assert wait_for_status(laptop, request_ids[-1])["ok"]
    assert runs.read_text().split() == texts
    with pytest.raises(ConduitError, match=r"text: .* does not match"):
        send_text(laptop, "strict", f"{SLOW_TEXT}?")
    assert send_text(lab, "any:strict", f"{SLOW_TEXT}-4")["ok"]
    broadcast = {"capability": "strict", "until": "answered", "timeout": TIMEOUT_SECONDS}
    assert lab.call("broadcast", text=f"{SLOW_TEXT}-5", **broadcast)["ok"]

    # A restarted node has no cached outcome, and validates again at the hand-over.
    lab.call("unserve", agent_name="strict")
    queue_text(lab, "strict", f"{SLOW_TEXT}-6")
    last_id = queue_text(lab, "strict", f"{SLOW_TEXT}-7")
    lab.down()
    page = lab.call("inbox", agent_name="strict", peek=True, limit=1)
    assert [message["params"]["text"] for message in page["messages"]] == [f"{SLOW_TEXT}-6"]
    lab.serve("strict", *SERVE_OPTIONS, "--", "cat")
    assert wait_for_status(lab, last_id)["ok"]
    laptop.down()
    assert laptop.call("retry", request_id=request_ids[0], until="answered")["ok"]
