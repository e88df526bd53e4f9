"""An unexpected exception in the engine undoes the changes since the last commit."""

import json
import os
from contextlib import suppress

import pytest

from conduit import ConduitError
from conduit.home import Home
from tests.support.nodes import wait_until
from tests.support.socket_client import SocketClient

# Makes a method of the state machine raise once, after it has changed the message "poison".
FAULT_INJECTOR = """
import os
from conduit.protocol.delivery.state_machine import MessageStateMachine

method = getattr(MessageStateMachine, {method_name!r})

def call_then_raise(self, message, *args):
    method(self, message, *args)
    if message.envelope.id == "poison" and not os.path.exists({marker!r}):
        open({marker!r}, "x").close()
        raise RuntimeError("injected fault")

setattr(MessageStateMachine, {method_name!r}, call_then_raise)
"""


@pytest.mark.parametrize("method_name", ["insert", "assign"], ids=["in a call", "in a step"])
def test_an_exception_in_the_engine_rolls_back_and_the_node_continues(nodes, tmp_path, method_name):
    injector = FAULT_INJECTOR.format(method_name=method_name, marker=str(tmp_path / "raised"))
    (tmp_path / "sitecustomize.py").write_text(injector)
    lab = nodes("lab")
    lab.run("up", env={"PYTHONPATH": str(tmp_path)})
    pid, runs_path = lab.pid, tmp_path / "runs"
    lab.serve("worker", "--", "sh", "-c", f"echo $CONDUIT_REQUEST_ID >> {runs_path}")
    assert lab.call("send", to="worker", request_id="before", until="answered")["ok"]

    with SocketClient(lab) as client:
        line = b'{"type":"send","id":"1","to":"worker","request_id":"poison"}'
        assert json.loads(client.exchange_line(line))["status"] == "error"
    wait_until(lambda: "injected fault" in lab.log)
    os.truncate(Home(lab.home).log, 0)  # The fixture fails on any other traceback.

    def list_request_ids():
        with suppress(ConduitError):  # Calls are refused until the engine has restarted.
            return [status["request_id"] for status in lab.call("log")]

    assert wait_until(list_request_ids) == ["before"]
    assert lab.call("send", to="worker", request_id="poison", until="answered", timeout=30)["ok"]
    assert runs_path.read_text().split() == ["before", "poison"]
    assert lab.pid == pid
