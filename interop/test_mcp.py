"""A real Hermes 0.19.0, set up by `conduit install`, as a teammate and as a served agent."""

import json

import pytest

from tests.support.nodes import CONDUIT, wait_until

QUESTION = "Codeword ZEBRA-9174: what is 17*23?"


@pytest.fixture(scope="module")
def release(start_release):
    return start_release()


@pytest.fixture
def hermes(release, pair):
    laptop, _ = pair
    laptop.run("install", "hermes", env=release.environment)
    yield release
    laptop.run("install", "hermes", "--remove", env=release.environment)


def run_chat(hermes, text):
    return hermes.run("chat", "--accept-hooks", "-Q", "-q", text)


def format_tool_call(tool, **arguments):
    return f"CALL {tool} {json.dumps(arguments)}"


def test_hermes_asks_an_agent_on_another_node(hermes, pair, model):
    laptop, lab = pair
    lab.serve("ops", "--", "sh", "-c", "echo $((17 * 23))")
    laptop.wait_for_agent("ops@lab")
    assert "Reply from @ops on lab: 391" in run_chat(
        hermes, format_tool_call("message_agent", to="ops", message=QUESTION)
    )
    request = model.list_requests()[-1]
    assert "Use to ask, delegate to, or answer another AI agent." in str(request["messages"][0])
    assert "Did you mean ops@lab?" in run_chat(
        hermes, format_tool_call("message_agent", to="opps", message=QUESTION)
    )


def test_its_shell_server_and_hook_share_one_mailbox(hermes, pair, model):
    laptop, lab = pair
    name = f"hermes-{hermes.home.name}"
    whoami = f"CONDUIT_HOME={laptop.home} {CONDUIT} whoami"
    assert f'"output": "{name}"' in run_chat(hermes, format_tool_call("terminal", command=whoami))
    laptop.call("register", name=name)
    wait_until(lambda: any(card["name"] == name for card in lab.call("agents")))

    ops = lab.agent("ops")
    request_id = ops.send(name, "Is the build green?").request_id
    run_chat(hermes, format_tool_call("reply", request_id=request_id, message="It is."))
    assert f"Message {request_id} from ops@lab:\\n  Is the build" in str(
        model.list_requests()[-1]["messages"]
    )
    assert ops.wait(request_id, timeout=30).result == "It is."


def test_hermes_is_served_with_prompts(hermes, pair):
    laptop, lab = pair
    command = (hermes.executable, "chat", "--accept-hooks", "-Q", "-q", "{prompt}")
    options = ("--prompt", "--detach", "--env", "HERMES_HOME")
    laptop.run("serve", "bot", *options, "--", *command, env=hermes.environment)
    lab.serve("ops", "--", "echo", "391")
    laptop.wait_for_agent("ops@lab")
    lab.wait_for_agent("bot@laptop")
    scout = lab.agent("scout")
    assert "Codeword ZEBRA-9174: 391" in scout.ask("bot", QUESTION)
    assert "391" in scout.ask(
        "bot", format_tool_call("message_agent", to="ops", message=QUESTION), id="cause"
    )
    (nested,) = lab.call("log", agent="ops")
    assert (nested["from"], nested["parent"], nested["hops"]) == ("bot@laptop", "cause", 1)
