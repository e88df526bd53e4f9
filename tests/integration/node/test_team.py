"""Pairing, relays, removal and guests, between real nodes."""

import queue

import msgspec
import paho.mqtt.client as paho

from conduit.model.invitation_code import parse_invitation_code
from tests.support.brokers import broker
from tests.support.nodes import wait_until

LISTEN = ("--listen", "127.0.0.1:0")


def list_node_names(node):
    return [peer["name"] for peer in node.call("nodes")]


def test_join_names_the_defect_of_an_invalid_code(nodes):
    laptop, lab, third = nodes("laptop"), nodes("lab"), nodes("third")
    code = laptop.run("invite", *LISTEN).stdout.strip()
    forged = str(msgspec.structs.replace(parse_invitation_code(code), secret=b"x" * 16))
    assert lab.run_expecting_error("join", "hello")["code"] == "invalid_code"
    assert lab.run_expecting_error("join", code[:-3])["code"] == "mangled_code"
    assert lab.run_expecting_error("join", forged)["code"] == "wrong_code"
    assert laptop.run_expecting_error("join", code)["code"] == "invalid_code"
    assert lab.json("status")["links"] == []
    lab.run("join", "-", input=f"\ufeff {code[:40].upper()}\r\n  {code[40:]}\r\n")
    assert third.run_expecting_error("join", code)["code"] == "used_code"
    assert list_node_names(laptop) == ["laptop", "lab"]


def test_join_refuses_a_node_name_that_is_in_use(pair, nodes):
    laptop, lab = pair
    duplicate = nodes("lab", "twin")
    code = laptop.json("invite")["code"]
    refusal = duplicate.run_expecting_error("join", code)
    assert refusal["code"] == "name_taken" and "--name" in refusal["message"]
    assert duplicate.json("join", code, "--name", "Lab2")["node"] == "lab2"
    laptop.run("send", "--to", "lab", "for the first")
    assert (len(lab.json("inbox")), duplicate.json("inbox")) == (1, [])


def test_a_relay_connects_different_link_kinds_and_survives_a_kill(pair, nodes, tmp_path):
    relay, near = pair
    far = nodes("far")
    with broker(tmp_path) as mqtt:
        far.join_via_broker(relay, mqtt.url)
        far.serve("shout", "--", "tr", "a-z", "A-Z")
        near.wait_for_agent("shout@far")
        assert near.json("ask", "--to", "shout", "psst")["result"] == "PSST"
        assert near.call("nodes")[1]["links"] == ["via laptop"]
        assert relay.call("log") == []
        assert [link["kind"] for link in near.call("node")["links"]] == ["direct"]

        relay.kill()
        request_id = near.json("send", "--to", "shout", "again", "--timeout", 0.2, expect=3)[
            "request_id"
        ]
        relay.run("up")
        assert near.json("wait", request_id, "--timeout", 40)["result"] == "AGAIN"


def test_a_relay_stores_messages_for_nodes_that_are_never_up_together(pair, nodes):
    relay, one = pair
    other = nodes("other")
    other.join(relay)
    one.wait_for_agent("other@other")
    other.down()
    one.wait_for_agent("other@other", online=False)
    request_id = one.json("send", "--to", "other", "hi", "--until", "accepted", "--timeout", 30)[
        "request_id"
    ]
    assert one.json("status", request_id, expect=3)["state"] == "accepted"
    one.down()
    assert other.json("inbox", "--wait", 30)[0]["request_id"] == request_id


def test_a_removal_is_enforced_by_a_member_that_was_offline(nodes, tmp_path):
    laptop, lab, lost = nodes("laptop"), nodes("lab"), nodes("lost")
    with broker(tmp_path) as mqtt:
        lab.join_via_broker(laptop, mqtt.url)
        lost.join_via_broker(lab, mqtt.url)
        laptop.wait_for_agent("lost@lost")
        lost.down()
        pending_id = laptop.call("send", to="lost", until="queued")["request_id"]
        lab.down()
        laptop.wait_for_agent("lab@lab", online=False)
        assert laptop.json("remove", "lost")["unconfirmed"] == ["lab"]
        assert laptop.json("status", pending_id, expect=1)["state"] == "failed"

        wait_until(lambda: list_node_names(lab) == ["lab", "laptop"])
        assert laptop.json("remove", "lost")["unconfirmed"] == []
        assert lost.run("send", "--to", "lab", "let me in", expect=None).returncode in (1, 2, 3)
        wait_until(lambda: list_node_names(lost) == ["lost"])
        assert lab.json("inbox") == []

        lost.run("join", laptop.json("invite")["code"])
        lost.wait_for_agent("lab@lab")
        lost.run("send", "--to", "lab", "back under my old name")


def test_two_teams_merge_only_with_the_merge_option(pair, nodes):
    laptop, lab = pair
    east, west = nodes("east"), nodes("west")
    west.join(east)
    code = laptop.json("invite")["code"]
    refusal = east.run_expecting_error("join", code)
    assert refusal["code"] == "two_teams"
    assert all(text in refusal["message"] for text in ("lab", "west", "--merge"))
    east.run("join", code, "--merge")
    west.wait_for_agent("lab@lab")
    west.run("send", "--to", "lab", "across two relays")
    assert lab.json("inbox")[0]["from"] == "west@west"


def test_a_broker_sees_no_name_text_or_card(nodes, tmp_path):
    laptop, lab = nodes("alphanode"), nodes("betanode")
    frames = queue.SimpleQueue()
    with broker(tmp_path) as mqtt:
        subscriber = paho.Client(paho.CallbackAPIVersion.VERSION2)
        subscriber.on_subscribe = lambda *_: frames.put(b"")
        subscriber.on_message = lambda _, __, message: frames.put(
            message.topic.encode() + message.payload
        )
        subscriber.connect("127.0.0.1", mqtt.port)
        subscriber.on_connect = lambda *_: subscriber.subscribe("#")
        subscriber.loop_start()
        frames.get(timeout=30)
        lab.join_via_broker(laptop, mqtt.url)
        lab.serve("secretagent", "--method", "secretmethod", "--", "cat")
        laptop.wait_for_agent("secretagent@betanode")
        laptop.run("ask", "--to", "secretagent", "--method", "secretmethod", "secrettext")
        subscriber.publish("end", b"")
        traffic = list(iter(lambda: frames.get(timeout=30), b"end"))
        subscriber.disconnect()
        subscriber.loop_stop()
    assert len(traffic) > 6
    assert not any(text in frame for frame in traffic for text in (b"secret", b"alpha", b"beta"))


def test_a_guest_reaches_its_agent_and_nothing_else(pair, nodes):
    laptop, lab = pair
    visitor = nodes("visitor")
    laptop.serve("dusk", "--", "sh", "-c", "echo $CONDUIT_FROM")
    laptop.serve("private", "--", "cat")
    visitor.run("join", laptop.json("invite", "--guest", "--agent", "dusk")["code"])
    assert visitor.json("ask", "--to", "dusk", "hi")["result"] == "visitor@visitor"
    assert {card["address"] for card in visitor.call("agents")} == {
        "dusk@laptop",
        "visitor@visitor",
    }
    assert visitor.run_expecting_error("send", "--to", "private", "hi")["code"] == "unknown_agent"
    assert visitor.run_expecting_error("remove", "lab")["code"] == "unknown_node"
    recipients = {status["to"] for status in laptop.json("broadcast", "hello")["recipients"]}
    assert "lab@lab" in recipients and "visitor@visitor" not in recipients

    friend = nodes("friend")
    friend.join(visitor)
    assert (list_node_names(friend), list_node_names(lab)) == (
        ["friend", "visitor"],
        ["lab", "laptop"],
    )
    laptop.run("remove", "visitor")
    wait_until(lambda: list_node_names(visitor) == ["visitor", "friend"])


def test_both_nodes_report_the_outcome_of_messages_after_a_removal(pair):
    laptop, lab = pair
    assert lab.call("send", to="laptop", request_id="left")["ok"]
    laptop.run("remove", "lab")
    failed = lab.json("wait", "left", expect=1)
    assert "had been delivered" in failed["error"]["message"]
    assert "was removed" in lab.run_expecting_error("send", "--to", "laptop", "hello")["message"]
    assert laptop.json("inbox") == []
    assert "lab was removed" in laptop.run_expecting_error("reply", "left", "done")["message"]


def test_remove_needs_confirmation_if_it_would_expel_other_nodes(pair, nodes):
    laptop, lab = pair
    nodes("attic").join(lab)
    laptop.wait_for_agent("attic@attic")
    refusal = laptop.run_expecting_error("remove", "lab")
    assert refusal["code"] == "confirmation_required" and "attic" in refusal["message"]
    assert len(laptop.call("nodes")) == 3
    assert sorted(laptop.call("remove", node="lab", confirm=True)["expelled"]) == ["attic", "lab"]
    assert "lab" not in list_node_names(laptop)
