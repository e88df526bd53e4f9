"""Bots of the official 0.19.0, which send through what `conduit install hermes` sets up."""

import json

import pytest

from interop import hermes
from tests.support.nodes import CONDUIT, wait_until
from tests.support.text_messages import send_text, wait_for_unread


@pytest.fixture
def hub(nodes):
    return nodes("hub")


@pytest.fixture
def gateway(hub, model, tmp_path):
    """Hermes reads its MCP servers and plugins at start-up, so the installation precedes it."""
    home = tmp_path / "gateway-a"
    options = ("--env", f"CONDUIT_HOME={hub.home}")
    with hermes.start_gateway(hermes.RELEASE, home, model, "scout", options=options) as stopped:
        pass
    hub.run("install", "hermes", env=stopped.environment)
    options = (*options, "--keep-profiles")
    with hermes.start_gateway(hermes.RELEASE, home, model, "scout", options=options) as running:
        running.connect_node(hub, "a")
        yield running


def call_tool(hub, bot, tool, **arguments):
    return send_text(hub, bot, f"CALL {tool} {json.dumps(arguments)}")["result"]


def test_each_bot_sends_under_its_own_address_and_is_woken_by_a_late_reply(hub, gateway):
    hub.serve("calculator", "--", "echo", "391")
    for bot in ("scout@a", "hermes@a"):
        assert "391" in call_tool(hub, bot, "message_agent", to="calculator", message="17*23?")
    senders = [entry["from"] for entry in hub.call("log", agent="calculator")]
    assert sorted(senders) == ["hermes@a", "scout@a"]
    assert "scout@a" in call_tool(hub, "scout@a", "terminal", command=f"{CONDUIT} whoami")

    hub.call("register", name="reviewer")
    command = f"{CONDUIT} send --as scout@a --to reviewer 'Is the build green?'"
    call_tool(hub, "scout@a", "terminal", command=command)
    request = wait_for_unread(hub, agent_name="reviewer")
    assert request["from"] == "scout@a"
    hub.call("reply", request_id=request["request_id"], result="All green", agent_name="reviewer")
    prompt = f"(@reviewer): Reply to your earlier message {request['request_id']}: All green"
    wait_until(lambda: prompt in str(gateway.read_history("scout")))

    assert "Reply to your earlier" not in str(gateway.read_history("default"))
    names = {card["name"] for card in hub.call("agents")}
    assert names == {"calculator", "hermes", "hub", "reviewer", "scout"}
