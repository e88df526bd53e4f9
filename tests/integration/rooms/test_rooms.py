import json

import pytest

from conduit import ConduitError
from tests.support.brokers import broker
from tests.support.nodes import wait_until
from tests.support.socket_client import SocketClient, SocketHandler


def list_texts(messages):
    return [message["params"]["text"] for message in messages]


def read_history(node, agent_name=""):
    return node.call("room.history", name="plan", agent_name=agent_name)


def join_remote_room(node, agent_name=""):
    """`room.join` itself waits only briefly for a new room's announcement."""
    wait_until(lambda: node.call("room.list"))
    node.call("room.join", name="plan", agent_name=agent_name)


def peek(node, agent_name):
    return node.call("inbox", agent_name=agent_name, peek=True)["messages"]


def test_every_member_sees_one_order_and_a_late_joiner_reads_the_history(pair, nodes, tmp_path):
    laptop, lab = pair
    assert "Created room:plan" in laptop.run("room", "create", "Plan", "--as", "ann").stdout
    assert lab.json("room", "join", "plan", "--as", "bob")["members"] == ["ann@laptop", "bob@lab"]
    for node, name in ((laptop, "cat"), (lab, "dan")):
        node.call("room.join", name="room:plan", agent_name=name)
    (tmp_path / "notes.txt").write_text("notes")
    first = lab.json(
        "send", "--as", "bob", "--to", "room:plan", "--attach", tmp_path / "notes.txt", "files"
    )
    assert (first["to"], first["result"]) == ("room:plan", {"sequence": 1})
    with SocketClient(laptop) as local, SocketClient(lab) as remote:
        for index in range(30):
            for client, name in ((local, "ann"), (remote, "bob")):
                client.call(
                    "send", agent_name=name, to="room:plan", text=f"{name}{index}", timeout=0
                )
    wait_until(lambda: len(peek(lab, "dan")) == 61)
    order = list_texts(read_history(laptop))
    assert order == list_texts(peek(lab, "dan")) == list_texts(peek(laptop, "cat"))
    assert list_texts(peek(lab, "bob")) == [f"ann{index}" for index in range(30)]

    box = nodes("box")
    box.join(laptop)
    with pytest.raises(ConduitError, match="not a member"):
        wait_until(lambda: box.call("room.list")) and read_history(box)
    box.call("room.join", name="plan")
    history = box.json("room", "history", "plan")
    assert list_texts(history) == order
    assert [history[0][key] for key in ("request_id", "from", "to")] == [
        first["request_id"],
        "bob@lab",
        "room:plan",
    ]
    with open(history[0]["attachments"][0]["path"]) as file:
        assert file.read() == "notes"
    assert peek(box, "") == []

    lab.call("room.leave", name="plan", agent_name="dan")
    box.call("send", to="room:plan", text="late", reply_to=first["request_id"])
    assert wait_until(lambda: peek(lab, "bob")[30:])[0]["reply_to"] == first["request_id"]
    assert len(peek(lab, "dan")) == 61


def test_post_waits_for_the_rooms_node_and_a_removal_closes_the_room(pair):
    laptop, lab = pair
    lab.call("room.create", name="plan")
    join_remote_room(laptop)
    lab.down()
    wait_until(lambda: not laptop.call("room.list")[0]["online"])
    status = laptop.call("send", to="room:plan", text="first", request_id="first", timeout=0)
    assert (status["state"], status["reason"]) == (
        "queued",
        "lab is offline. It numbers the posts of room:plan.",
    )
    assert laptop.run("room", "join", "plan", "--as", "bob", expect=3)
    checks = {check["name"]: check for check in laptop.call("doctor", to="room:plan")["checks"]}
    assert checks["room"]["ok"] and not checks["probe"]["ok"]
    lab.call("node")
    assert laptop.call("wait", request_id="first")["ok"]
    assert laptop.call("send", to="room:plan", text="first", request_id="first")["ok"]
    wait_until(lambda: "bob@laptop" in laptop.call("room.list")[0]["members"])

    laptop.call("remove", node="lab")
    assert "is closed, because its node lab" in list_texts(peek(laptop, "bob"))[-1]
    assert (
        "is closed" in laptop.run_expecting_error("send", "--to", "room:plan", "again")["message"]
    )
    assert list_texts(read_history(laptop)) == ["first"]
    assert not laptop.call("room.create", name="plan")["closed"]


def test_only_a_mention_starts_a_handler_and_its_answer_is_posted(nodes):
    lab = nodes("lab")
    lab.call("room.create", name="plan")
    with SocketHandler(lab, "scout") as scout, SocketClient(lab) as client:
        lab.call("room.join", name="plan", agent_name="scout")
        texts = [
            *(f"note {index}" for index in range(29)),
            "write to team@scout.example",
            "Well, @Scout?",
        ]
        client.call_many("send", [{"to": "room:plan", "text": text} for text in texts])
        (request,) = scout.take_requests()
        assert (request["from"], request["room"], request["mentioned"]) == (
            "lab@lab",
            "room:plan",
            True,
        )
        assert [post["text"] for post in request["missed"]] == texts[10:30]
        assert request["omitted_count"] == 10
        scout.reply(request, "All green.")
    (answer,) = peek(lab, "")
    assert (answer["from"], answer["params"], answer["reply_to"]) == (
        "scout@lab",
        {"text": "All green."},
        request["request_id"],
    )


def test_agents_that_mention_each_other_stop_at_the_chain_limit(pair):
    laptop, lab = pair
    laptop.call("room.create", name="plan")
    with SocketHandler(laptop, "ping") as ping, SocketHandler(lab, "pong") as pong:
        laptop.call("room.join", name="plan", agent_name="ping")
        join_remote_room(lab, "pong")
        laptop.call("send", to="room:plan", text="@ping")
        for index in range(17):
            handler, other = (pong, "@ping") if index % 2 else (ping, "@pong")
            status = handler.reply(handler.read_request(), other)
    assert status["error"]["code"] == "hop_limit"
    *posts, notice = list_texts(read_history(laptop))
    assert len(posts) == 17 and notice.startswith("Failed (hop_limit): ")


def test_bad_requests_are_refused_and_guests_are_not_members(nodes):
    lab, guest = nodes("lab"), nodes("guest")
    lab.call("room.create", name="plan")
    lab.call("room.create", name="ops")
    lab.call("send", to="lab", text="hello", request_id="private")
    lab.call("send", to="room:ops", text="hello", request_id="elsewhere")
    for args, code in [
        (("room", "create", "plan", "--as", "other"), "name_taken"),
        (("room", "create", "two words"), "invalid_name"),
        (("room", "join", "plann"), "unknown_room"),
        (("room", "join", "plan", "--limit", "3"), "usage"),
        (("room", "leave", "plan", "--as", "other"), "not_allowed"),
        (("send", "--to", "room:", "hello"), "invalid_name"),
        (("send", "--as", "other", "--to", "room:plan", "hello"), "not_allowed"),
        (("send", "--to", "room:plan", "--reply-to", "absent", "hello"), "unknown_message"),
        (("send", "--to", "room:plan", "--reply-to", "private", "hello"), "unknown_message"),
        (("send", "--to", "room:plan", "--reply-to", "elsewhere", "hello"), "unknown_message"),
    ]:
        assert json.loads(lab.run(*args, "--json", expect=2).stdout)["error"]["code"] == code
    guest.call("join", code=lab.call("invite", listen="127.0.0.1:0", agents=["lab"])["code"])
    guest.wait_for_agent("lab@lab")
    assert guest.call("room.list") == []
    assert guest.run_expecting_error("send", "--to", "room:plan", "hello")["code"] == "unknown_room"


def test_offline_member_gets_each_post_once_when_it_returns(nodes, tmp_path):
    laptop, lab = nodes("laptop"), nodes("lab")
    with broker(tmp_path) as server:
        lab.join_via_broker(laptop, server.url)
        laptop.call("room.create", name="plan")
        join_remote_room(lab)
        lab.kill()
        texts = [f"post {index}" for index in range(5)]
        for text in texts:
            assert laptop.call("send", to="room:plan", text=text)["ok"]
        wait_until(lambda: len(peek(lab, "")) >= len(texts))
        assert lab.call("send", to="room:plan", text="back", until="answered")["ok"]
        assert list_texts(peek(lab, "")) == texts
