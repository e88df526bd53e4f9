"""The recipients of a broadcast, and the statuses that its sender gets."""

import json

from tests.support.nodes import wait_until
from tests.support.socket_client import SocketHandler


def get_states(data):
    return {status["to"]: status["state"] for status in data["recipients"]}


def test_a_broadcast_delivers_one_copy_to_each_agent_including_offline_ones(pair, nodes):
    laptop, lab = pair
    attic, guest = nodes("attic"), nodes("guest")
    attic.join(laptop)
    invitation = laptop.call("invite", listen="127.0.0.1:0", agents=["laptop"])
    guest.call("join", code=invitation["code"])
    lab.call("inbox", agent_name="passer-by")
    lab.call("register", name="scout", capabilities=["web"])
    lab.serve("strict", "--method", "research", "--", "cat")
    laptop.wait_for_agent("strict@lab")
    laptop.wait_for_agent("attic@attic")
    attic.down()
    laptop.wait_for_agent("attic@attic", online=False)

    for _ in range(2):
        data = laptop.json("broadcast", "news", "--id", "n1", "--timeout", 0.5, expect=3)
    assert get_states(data).pop("attic@attic") == "queued"
    assert {status["to"] for status in data["recipients"] if status["state"] != "skipped"} == {
        "attic@attic",
        "lab@lab",
        "laptop@laptop",
        "scout@lab",
    }
    [skipped] = [status for status in data["recipients"] if status["state"] == "skipped"]
    assert (skipped["to"], skipped["error"]["code"]) == ("strict@lab", "unknown_method")

    short_lived = laptop.agent().broadcast(
        "brief", exclude_self=True, ttl=0.2, until="read", timeout=30
    )
    assert {status.state for status in short_lived} == {"expired", "skipped"}
    for node, name in ((attic, ""), (lab, ""), (lab, "scout")):
        assert [message.text for message in node.agent(name).inbox(wait=30)] == ["news"]
    assert [message.text for message in laptop.agent().inbox() if message.kind == "request"] == [
        "news"
    ]
    assert guest.agent().inbox() == lab.agent("passer-by").inbox() == []

    filtered = laptop.json("broadcast", "hi", "--capability", " WEB ")
    assert (filtered["ok"], get_states(filtered)) == (True, {"scout@lab": "delivered"})
    assert (
        laptop.run_expecting_error("broadcast", "hi", "--capability", "none")["code"]
        == "unknown_agent"
    )


def test_a_broadcast_collects_answers_and_excludes_the_sending_handler(pair):
    laptop, lab = pair
    lab.serve("echo", "--", "cat")
    lab.serve("herald", "--", "conduit", "broadcast", "--json", "--capability", "crew", "hear ye")
    for name in ("echo", "herald", "mute"):
        lab.call("register", name=name, capabilities=["crew"])
    laptop.wait_for_agent("mute@lab")

    nested_broadcast = laptop.agent().ask("herald", "go")
    assert set(get_states(nested_broadcast)) == {"echo@lab", "mute@lab"}

    lab.call("register", name="herald")
    wait_until(lambda: len(laptop.call("agents", capability="crew")) == 2)
    options = ("--capability", "crew", "--until", "answered", "--timeout", 2, "--json")
    data = json.loads(laptop.run("broadcast", "ping", *options, expect=3).stdout)
    assert get_states(data) == {"echo@lab": "answered", "mute@lab": "delivered"}
    assert (data["ok"], data["recipients"][0]["result"]) == (False, "ping")

    [*_, question] = lab.agent("mute").inbox()
    lab.agent("mute").reply(question, "late")
    assert [message.result for message in laptop.agent().inbox(wait=30)] == ["late"]


def test_plain_text_to_everyone_skips_agents_that_a_plain_command_serves(pair, tmp_path):
    laptop, lab = pair
    build = ("sh", "-c", 'echo "$CONDUIT_METHOD" >> "$0"', tmp_path / "builds")
    lab.serve("builder", "--capability", "build", "--", *build)
    with SocketHandler(lab, "assistant") as assistant:
        laptop.wait_for_agent("assistant@lab")
        for sender in pair:
            states = get_states(sender.call("broadcast", params={"text": "hello all"}))
            assert states["builder@lab"] == "skipped"
            assert assistant.answer_requests(1)[0]["params"] == {"text": "hello all"}
    assert not (tmp_path / "builds").exists()

    assert laptop.call("broadcast", params={"text": "go"}, capability="build", until="answered")[
        "ok"
    ]
    laptop.call("broadcast", method="rebuild")
    wait_until(lambda: (tmp_path / "builds").read_text() == "message\nrebuild\n")
