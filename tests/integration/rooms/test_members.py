"""What a room's members get and are told: handlers, the SDK, and the text of commands."""

import shlex

import pytest

from conduit import ConduitError
from tests.support.nodes import wait_until
from tests.support.socket_client import SocketHandler


@pytest.fixture
def lab(nodes):
    lab = nodes("lab")
    lab.call("room.create", name="plan", agent_name="ann")
    return lab


def post(node, text, **fields):
    return node.call("send", agent_name="ann", to="room:plan", text=text, **fields)


def read_history(node):
    return [(m["from"], m["params"]["text"]) for m in node.call("room.history", name="plan")]


def test_failed_or_refused_mention_is_reported_and_the_report_mentions_nobody(lab):
    lab.serve("bad", "--", "sh", "-c", "echo ask @picky >&2; exit 4")
    lab.serve("picky", "--allow", "bob", "--", "cat")
    lab.serve("typed", "--method", "go", "--", "cat")
    for name in ("bad", "picky", "typed"):
        lab.call("room.join", name="plan", agent_name=name)
    post(lab, "no mention")
    post(lab, "@bad @picky @typed", request_id="mention")
    wait_until(lambda: len(read_history(lab)) >= 5)
    reports = lab.call("inbox", agent_name="ann")["messages"]
    assert {report["reply_to"] for report in reports} == {"mention"}
    bad, picky, typed = sorted((report["from"], report["params"]["text"]) for report in reports)
    assert bad == (
        "bad@lab",
        r"Failed (handler_failed): The handler exited with status 4: ask \@picky",
    )
    assert picky[1].startswith("Failed (not_allowed): ")
    assert typed[1].startswith("Failed (unknown_method): ")


def test_handler_gets_earlier_posts_in_its_prompt_and_does_not_run_for_them(lab, tmp_path):
    lab.call("room.join", name="plan", agent_name="model")
    post(lab, "posted before it was served")
    prompts = tmp_path / "prompts"
    script = f"cat >> {shlex.quote(str(prompts))}; printf 'done in %s' $CONDUIT_ROOM"
    lab.serve("model", "--prompt", "--", "sh", "-c", script)
    post(lab, "@model summarize")
    wait_until(lambda: ("model@lab", "done in room:plan") in read_history(lab))
    text = prompts.read_text()
    assert text.count("You are the agent") == 1
    assert "  > ann@lab: posted before it was served\n  The post:\n  @model summarize" in text
    assert "Your final message is posted to room:plan" in text


def test_unregistered_agent_leaves_its_rooms(pair):
    laptop, lab = pair
    laptop.call("room.create", name="plan", agent_name="ann")
    wait_until(lambda: lab.call("room.list"))
    lab.call("room.join", name="plan", agent_name="bob")
    post(laptop, "@bob")
    wait_until(lambda: lab.call("inbox", agent_name="bob", peek=True)["messages"])
    lab.call("unregister", name="bob")
    wait_until(lambda: laptop.call("room.list")[0]["members"] == ["ann@laptop"])
    assert "bob" not in [card["name"] for card in lab.call("agents")]


def test_private_reply_and_question_about_a_post_are_not_in_the_rooms_thread(lab):
    with SocketHandler(lab, "scout") as scout:
        lab.call("room.join", name="plan", agent_name="scout")
        post(lab, "@scout deploy", request_id="mention")
        scout.read_request()
        lab.call("send", agent_name="bob", to="ann", text="in private", reply_to="mention")
        environment = {"CONDUIT_AGENT": "scout", "CONDUIT_REQUEST_ID": "mention"}
        lab.spawn("request-input", "Where?", env=environment)
        wait_until(lambda: len(lab.call("inbox", agent_name="ann", peek=True)["messages"]) == 2)
        entries = lab.call("log", rooms=False)
        _, question = lab.call("inbox", agent_name="ann", peek=True)["messages"]
    assert sorted(entry["params"]["text"] for entry in entries) == ["Where?", "in private"]
    assert (question["reply_to"], question["question"]["is_approval"]) == ("mention", False)


def test_commands_name_the_room_and_their_examples_work(lab):
    refusal = lab.run("send", "--as", "bob", "--to", "room:plan", "hello", expect=2).stderr
    joined = lab.run(*shlex.split(refusal.partition("Try: conduit")[2])).stdout
    text = "it's `date` and $HOME, isn't it"
    command = joined.partition("To post: ")[2].replace("your text", text)
    request_id = lab.spawn("-c", command, program="sh").communicate()[0].split()[0]
    assert lab.run("wait", request_id).stdout.startswith("Posted to room:plan.")
    replied = lab.run("reply", request_id, "--as", "ann", "--error", "No.").stdout
    assert replied == "Your reply is stored, and goes to room:plan.\n"
    assert [(author, post_text.strip()) for author, post_text in read_history(lab)] == [
        ("bob@lab", text),
        ("ann@lab", "Failed (handler_failed): No."),
    ]
    with pytest.raises(ConduitError, match="no room 'plan@box'"):
        lab.call("room.join", name="plan@box")
    with pytest.raises(ConduitError, match="is a room"):
        lab.call("agents", name="room:plan")


def test_sdk_creates_joins_reads_and_leaves(lab):
    with lab.agent("bob") as bob:
        assert bob.create_room("ops").members == ["bob@lab"]
        assert bob.join_room("room:plan").members == ["ann@lab", "bob@lab"]
        assert [room.address for room in bob.rooms()] == ["room:ops", "room:plan"]
        for text in "abc":
            assert bob.send("room:plan", text).ok
        page = bob.room_history("plan", limit=2)
        assert [(m.sender, m.text) for m in page] == [("bob@lab", "b"), ("bob@lab", "c")]
        assert [m.text for m in bob.room_history("plan", before=page[0].sequence)] == ["a"]
        assert bob.leave_room("plan").members == ["ann@lab"]


def test_mentions_past_the_budget_wait(lab):
    with SocketHandler(lab, "scout", budget=2) as scout:
        lab.call("room.join", name="plan", agent_name="scout")
        for index in range(3):
            post(lab, f"@scout {index}")
        scout.answer_requests(2)
        assert scout.take_requests() == []
    (held,) = lab.call("log", recipient="scout@lab", state="delivered")
    assert (held["params"]["text"], held["error"]["code"]) == ("@scout 2", "turn_budget")
