"""Open mode against peers that know only MQTT."""

import json
import re
import sys
from pathlib import Path

import pytest

from conduit.bridges.open_mqtt.receiver import MAX_UNREAD_MESSAGES
from tests.support.nodes import wait_until
from tests.support.plain_peer import build_envelope

needs_mosquitto = pytest.mark.needs("mosquitto")


def read_docs_example(name):
    page = (Path(__file__).parents[3] / "docs/open-mode.md").read_text()
    return re.search(rf"# {name}\n(.*?)```", page, re.S)[1]


def get_failed_checks(node, *args):
    checks = node.json("doctor", *args, expect=None)["checks"]
    return {
        check["name"]: f"{check['detail']} {check['fix']}" for check in checks if not check["ok"]
    }


def get_drop_counts(node):
    return node.call("node")["links"][0]["dropped"]


@needs_mosquitto
@pytest.mark.needs("mosquitto_sub")
def test_the_shell_peer_in_the_docs(hub, lab, peer):
    port = {"PORT": str(hub.port)}
    asking = lab.spawn("-ec", read_docs_example("ask.sh"), program="sh", env=port)
    assert json.loads(asking.communicate()[0].splitlines()[-1])["result"] == "HELLO"
    lab.spawn("-ec", read_docs_example("answer.sh"), program="sh", env=port)
    peer.subscribe("vader/card")
    peer.receive()
    assert lab.run("ask", "--open", "--to", "vader", "hello").stdout == "hello, lab\n"


@needs_mosquitto
def test_the_python_peer_in_the_docs(hub, lab):
    port = {"PORT": str(hub.port)}
    adder = lab.spawn("-c", read_docs_example("peer.py"), program=sys.executable, env=port)
    assert "answered HI\n" in adder.stdout
    add = ("--open", "--to", "adder", "--method", "add", "--params", "[17, 23]")
    assert lab.json("ask", *add)["result"] == 40
    adder.kill()
    wait_until(lambda: not lab.call("agents", name="adder@open")["online"])


def test_envelope_is_published_to_the_topic_in_the_card(peer, nodes):
    laptop = nodes("laptop")
    peer.publish_card("Dusk", topics={"request": "hermes/agents/Dusk/from/+"})
    peer.subscribe("Dusk/from/+")
    send = ("--open", "--to", "Dusk", "hi", "--id", "r1", "--until", "accepted")
    assert laptop.json("send", *send)["state"] == "accepted"
    sent = peer.receive()
    assert sent == build_envelope(sender="laptop", to="Dusk", ts=sent["ts"])
    assert peer.topic == "Dusk/from/laptop"
    peer.publish("Dusk/laptop/res", {"request_id": "r1", "error": "no such luck"})
    assert laptop.json("wait", "r1", expect=1)["error"]["message"] == "no such luck"

    for topic in ("factory/valves/{from}", "hermes/agents/#"):
        peer.publish_card("sly", topics={"request": topic})
        assert (
            laptop.run_expecting_error("send", "--open", "--to", "sly", "hi")["code"]
            == "invalid_card"
        )


def test_envelope_format_variants_are_accepted(peer, nodes):
    lab = nodes("lab")
    lab.run("register", "dusk", "--open")
    peer.subscribe("dusk/+/res")
    peer.subscribe("dusk/card")
    peer.receive(drops_duplicates=True)
    stamps = [1767528000, 1767528000000, "2026-01-04T13:00:00+01:00", "2026-01-04T12:00:00Z"]
    for id, ts in enumerate(stamps):
        body = build_envelope(id, "Vader", ts=ts, trace="t", verified=True, error=7)
        saved = "\ufeff" + json.dumps(body, indent=2).replace("\n", "\r\n")
        peer.publish("Vader/dusk/msg", saved.encode())
        assert peer.receive(request_id=id)["state"] == "delivered"
    assert peer.topic == "dusk/Vader/res"
    assert len(lab.agent("dusk").inbox(peek=True)) == 4
    assert "from vader@open (unverified)" in lab.run("inbox", "--as", "dusk", "--peek").stdout
    messages = lab.json("inbox", "--as", "dusk")
    seen = [(m["from"], m["ts"], m["trace"], m["verified"]) for m in messages]
    assert seen == [("vader@open", 1767528000, "t", False)] * 4


def test_a_duplicate_is_answered_again_and_not_run_again(lab, peer):
    peer.subscribe("dusk/vader/res")
    peer.publish("vader/dusk/msg", build_envelope())
    peer.receive(result="HI")
    lab.down()
    wait_until(lambda: lab.json("status")["links"][0]["up"])
    peer.publish("vader/dusk/msg", build_envelope())
    peer.receive(result="HI")
    peer.publish("vader/dusk/msg", build_envelope(text="other"))
    assert peer.receive(state="failed")["error"]["code"] == "id_conflict"
    assert lab.list_runs() == ["r1 vader@open false"]


def test_only_a_peer_that_drops_duplicates_gets_resends(peer, nodes):
    laptop = nodes("laptop")
    peer.publish_card("once", online=False)
    peer.publish_card("again", drops_duplicates=True)
    peer.subscribe("laptop/+/msg")
    for name in ("once", "again"):
        laptop.run("send", "--open", "--to", name, "hi", "--id", name, "--timeout", 0, expect=3)
    assert peer.receive()["to"] == "again"
    assert laptop.call("status", request_id="once")["state"] == "queued"
    peer.publish_card("once")
    peer.receive(to="once")
    laptop.call("send", to="bare@open", unchecked=True, until="accepted")
    peer.receive(to="bare")
    laptop.down()
    laptop.run("up")
    assert [peer.receive()["to"], peer.receive()["to"]] == ["again", "again"]


def test_receiver_reports_near_miss_topics(lab, peer):
    peer.subscribe("dusk/vader/res")
    for topic in ("vader/dusk/req", "dusk/vader/msg", "vader/Dusk/msg"):
        peer.publish(topic, build_envelope(topic))
        error = peer.receive(request_id=topic)["error"]
        assert error["code"] == "wrong_topic"
        for report in (
            error["message"],
            get_failed_checks(lab)["bridge open: topics"],
            lab.run("log").stdout,
        ):
            assert f"hermes/agents/{topic}" in report
            assert "hermes/agents/vader/dusk/msg" in report
    assert lab.list_runs() == []
    peer.publish("vader/dusk/msg", build_envelope("vader/dusk/req"))
    peer.receive(result="HI")
    assert get_failed_checks(lab) == {}


@needs_mosquitto
def test_sender_reports_topic_mismatch(lab, peer, nodes):
    vader = nodes("vader")
    vader.run("register", "vader", "--open", "--topic", "hermes/agents/{from}/{to}/req")
    peer.subscribe("+/dawn/msg")
    error = vader.run_expecting_error("send", "--open", "--to", "dawn", "hi")["message"]
    assert "hermes/agents/dawn/card" in error
    assert "--unchecked" in error
    output = vader.run("send", "--open", "--unchecked", "--to", "dawn", "hi", expect=1).stdout
    assert '"No matching subscribers" for hermes/agents/vader/dawn/req' in output
    assert set(get_failed_checks(vader, "--open", "--to", "dawn")) == {
        "bridge open: topics",
        "card",
    }
    assert vader.run_expecting_error("send", "--to", "dawn@open", "hi")["code"] == "unknown_agent"

    report = vader.json("ask", "--open", "--unchecked", "--to", "dusk", "hi", expect=1)
    assert "dusk listens on hermes/agents/vader/dusk/msg" in report["error"]["message"]
    checks = vader.json("doctor", "--open", "--to", "dusk", expect=1)["checks"]
    topics, probe = checks[-2:]
    assert "dusk/msg, as its card says, and not to hermes/agents/vader/dusk/req" in topics["detail"]
    assert probe["detail"].startswith("answered in")
    assert lab.list_runs() == []


@needs_mosquitto
def test_request_stays_queued_while_topic_has_no_subscriber(peer, nodes):
    laptop = nodes("laptop")
    peer.publish_card(
        "dusk", topics={"request": "hermes/agents/{from}/dusk/req"}, answers_probes=True
    )
    peer.subscribe("+/dusk/msg")
    laptop.run("send", "--open", "--to", "dusk", "hi", "--id", "r1", "--timeout", 0, expect=3)
    error = wait_until(lambda: laptop.call("status", request_id="r1")["error"])
    assert error["code"] == "no_subscribers"
    assert "laptop/dusk/req" in get_failed_checks(laptop, "--to", "dusk@open")["probe"]
    peer.publish_card("dusk")
    peer.receive(request_id="r1")


def test_only_agents_opened_by_name_are_listed_or_reachable(lab, peer):
    lab.run("register", "secret")
    lab.serve("picky", "--open", "--allow", "vader", "--", "cat")
    peer.subscribe("+/vader/res")
    peer.publish("vader/secret/msg", build_envelope(to="secret"))
    peer.publish("vader/dusk/msg", build_envelope(to="secret"))
    peer.publish("vader/dusk/msg", build_envelope(sender="vader@laptop"))
    peer.publish("vader/picky/msg", build_envelope(to="picky"))
    assert peer.receive()["error"]["code"] == "not_allowed"
    assert lab.json("log") == []

    lab.run("serve", "picky", "--stop")
    lab.serve("picky", "--", "cat")
    assert [card["name"] for card in lab.json("agents", "--open")] == ["dusk"]
    lab.run("disconnect", "open")
    assert lab.json("agents", "--open") == []


def test_malformed_and_excess_requests_are_dropped_and_counted(peer, nodes):
    lab = nodes("lab")
    lab.run("register", "dusk", "--open")
    peer.subscribe("dusk/card")
    peer.receive()
    malformed = [
        b"",
        b"\xff",
        b"[]",
        b"[" * 100_000,
        build_envelope(sender="a/+/#"),
        build_envelope(id=""),
    ]
    for payload in [*malformed, build_envelope(text="x" * 1_000_000)]:
        peer.publish("vader/dusk/msg", payload)
    for id in range(MAX_UNREAD_MESSAGES + 5):
        peer.publish("vader/dusk/msg", build_envelope(id))
    wait_until(lambda: get_drop_counts(lab).get("flooding", 0) >= 5)
    assert get_drop_counts(lab)["junk"] >= len(malformed)
    assert get_drop_counts(lab)["oversized"] >= 1
    assert lab.call("agents", name="dusk")["unread"] == MAX_UNREAD_MESSAGES
    assert "flooding" in lab.run("doctor").stdout
