"""Open mode with conduit at both ends."""

import json
import os
import signal
import socket

import pytest

from conduit.model.names import sanitize_name
from tests.support.brokers import broker
from tests.support.nodes import wait_until
from tests.support.plain_peer import connect_plain_peer

SCHEMA = '{"type": "object", "required": ["topic"]}'
RESEARCH = ("--to", "dusk", "--method", "research", "--params", '{"topic": "tides"}')


def test_first_request_needs_no_setup_and_is_validated(hub, nodes):
    lab, laptop = nodes("lab"), nodes("laptop")
    lab.serve("dusk", "--open", "--method", "research", "--schema", SCHEMA, "--", "cat")
    status = laptop.json("ask", "--open", *RESEARCH, env={"CONDUIT_NODE": ""})
    assert (status["result"], status["verified"]) == ({"topic": "tides"}, False)
    assert status["from"].partition("@")[0] == sanitize_name(socket.gethostname().partition(".")[0])

    error = laptop.run_expecting_error("send", "--open", "--to", "dusk", "--method", "reserch")
    assert "Did you mean 'research'" in error["message"]
    assert laptop.run_expecting_error("send", "--open", *RESEARCH[:4])["code"] == "invalid_params"
    assert laptop.run_expecting_error("send", *RESEARCH)["code"] == "unknown_agent"
    assert "dusk@open" not in laptop.run("agents").stdout
    assert [card["address"] for card in laptop.json("agents", "--open")] == ["dusk@open"]
    assert len(laptop.json("log")) == 1

    laptop.run("connect", "--open")
    laptop.down()
    assert laptop.json("ask", *RESEARCH)["to"] == "dusk@open"
    assert laptop.call("agents", name="dusk")["address"] == "dusk@open"
    assert laptop.call("sent", to="dusk")["total"] == 2
    laptop.call("register", name="dusk")
    assert laptop.call("send", to="dusk")["to"] == f"dusk@{laptop.call('node')['node']}"


def test_a_bare_name_on_two_open_connections_is_ambiguous(hub, lab, nodes):
    laptop = nodes("laptop")
    for name in ("east", "west"):
        laptop.call("open.connect", name=name, open={"broker": hub.url})
    laptop.call("open.agents", name="dusk@east")
    assert laptop.call("agents", name="dusk")["address"] == "dusk@east"
    laptop.call("open.agents", name="dusk@west")
    error = laptop.run_expecting_error("send", "--to", "dusk", "hi")
    assert error["code"] == "ambiguous_agent"
    assert "dusk@west" in error["message"]


def test_nodes_with_different_templates_interoperate(lab, nodes):
    laptop = nodes("laptop")
    ask = ("ask", "--open", "--topic", "hermes/agents/{to}/inbox", "--to")
    assert laptop.run(*ask, "dusk", "hi").stdout == "HI\n"
    laptop.serve("Dawn.2", "--open", "--", "rev")
    assert lab.run("ask", "--open", "--to", "dawn.2", "abc").stdout == "cba\n"


def test_requests_for_offline_node_run_once_in_order(lab, nodes):
    laptop = nodes("laptop")
    laptop.run("agents", "--open", "dusk")
    lab.down()
    wait_until(lambda: not laptop.call("agents", name="dusk@open")["online"])
    for id in "abc":
        sent = laptop.call("send", to="dusk@open", request_id=id, params={"text": id}, timeout=0)
        assert sent["state"] == "queued"
    laptop.kill()
    lab.run("up")
    assert laptop.json("wait", "c")["result"] == "C"
    assert lab.list_runs() == [f"{id} laptop@open false" for id in "abc"]


def test_request_and_reply_survive_broker_data_loss(hub, nodes):
    lab, laptop = nodes("lab"), nodes("laptop")
    lab.run("register", "dusk", "--open")
    laptop.run("agents", "--open", "dusk")
    os.kill(pid := lab.pid, signal.SIGSTOP)
    laptop.call("send", to="dusk@open", request_id="r1", until="accepted")
    hub.kill()
    os.kill(pid, signal.SIGKILL)
    hub.start()
    lab.run("up")
    laptop.run("wait", "r1", "--until", "delivered")

    laptop.down()
    assert [item["request_id"] for item in lab.json("inbox", "--as", "dusk")] == ["r1"]
    lab.run("reply", "r1", "late", "--as", "dusk")
    lab.down()
    hub.kill()
    hub.start()
    lab.run("up")
    assert laptop.json("wait", "r1")["result"] == "late"


def test_cancellation_and_handler_failure_are_reported(hub, nodes):
    lab, laptop = nodes("lab"), nodes("laptop")
    lab.serve("dusk", "--open", "--", "sh", "-c", "read x; sleep $x; echo broke >&2; exit 3")
    laptop.run("send", "--open", "--to", "dusk", "100", "--id", "slow", "--until", "read")
    assert laptop.json("cancel", "slow")["state"] == "cancelled"
    failed = laptop.json("ask", "--open", "--to", "dusk", "0", expect=1)
    assert failed["error"]["code"] == "handler_failed"
    assert "broke" not in failed["error"]["message"]


def test_open_peer_cannot_impersonate_paired_agent(lab, pair, peer):
    laptop, _ = pair
    laptop.run("connect", "--open")
    laptop.wait_for_agent("dusk@lab")
    peer.publish_card("ghost")
    assert laptop.json("ask", "--to", "dusk@open", "hi")["verified"] is False
    assert laptop.json("ask", "--to", "dusk", "hi")["to"] == "dusk@lab"
    assert laptop.run_expecting_error("send", "--to", "ghost", "hi")["code"] == "unknown_agent"
    assert laptop.run_expecting_error("send", "--open", "--to", "dusk@lab", "hi")["code"] == "usage"

    lab.down()
    laptop.call("send", to="dusk", request_id="paired", timeout=0)
    peer.publish("dusk/laptop/res", {"request_id": "paired", "result": "forged"})
    laptop.run("doctor", expect=1)  # Its round trip follows the forgery through the broker.
    assert laptop.call("status", request_id="paired")["state"] == "queued"


def test_public_broker_requires_allow_anyone(hub, nodes):
    # Loopback, in a spelling that conduit does not know for it.
    lab, public = nodes("lab"), f"mqtt://127.1:{hub.port}"
    error = lab.run_expecting_error(
        "serve", "dusk", "--open", "--broker", public, "--detach", "--", "cat"
    )
    assert "--allow-anyone" in error["message"]
    assert lab.json("status")["links"] == []

    lab.serve("dusk", "--open", "--", "cat")
    assert lab.run_expecting_error("connect", "--open", "--broker", public)["code"] == "not_allowed"
    assert lab.run_expecting_error("send", "--open", "--broker", public, "--to", "x", "hi")[
        "code"
    ] == ("open_conflict")
    assert lab.json("connect", "--open", "--broker", public, "--allow-anyone")["exposed"] == [
        "dusk"
    ]


@pytest.mark.needs("mosquitto")
def test_a_password_stays_out_of_argv_and_output(tmp_path, nodes):
    lab, laptop = nodes("lab"), nodes("laptop")
    with broker(tmp_path, users={"me": "hunter2"}, max_packet_size=4000) as server:
        login = ("--open", "--broker", server.url.replace("//", "//me:hunter2@"))
        lab.serve("dusk", *login, "--", "sh", "-c", "read n; head -c $n /dev/zero | tr '\\0' x")
        assert laptop.run("ask", *login, "--to", "dusk", "3").stdout == "xxx\n"
        assert (
            laptop.run_expecting_error("send", "--to", "dusk@open", "x" * 5000)["code"]
            == "too_large"
        )
        failed = laptop.json("ask", "--to", "dusk@open", "5000", expect=1)
        assert failed["error"]["code"] == "too_large"
        outputs = [lab.json("status"), lab.json("doctor"), lab.log]
        assert "hunter2" not in json.dumps([outputs, [item.cmdline() for item in lab.processes()]])


def test_the_sdk_opens_an_agent(hub, nodes):
    dusk, laptop = nodes("lab").agent("dusk"), nodes("laptop")
    dusk.open()
    dusk.register()
    laptop.run("send", "--open", "--to", "dusk", "hi")
    assert [(item.text, item.verified) for item in dusk.inbox()] == [("hi", False)]


def test_bad_options_are_refused_before_the_network(nodes):
    laptop = nodes("laptop")
    for arguments, code in [
        (("--open", "--to", "a/b"), "invalid_name"),
        (("--open", "--to", "+"), "invalid_name"),
        (("--open", "--to", "dusk", "--as", "#"), "invalid_name"),
        (("--open", "--to", "dusk", "--topic", "a/#/{to}"), "invalid_topic"),
        (("--open", "--to", "dusk", "--topic", "a/b"), "invalid_topic"),
        (("--open", "--to", "dusk"), "tcp_failed"),
        (("--to", "dusk", "--unchecked"), "usage"),
        (("--to", "dusk", "--broker", "mqtt://lab"), "usage"),
        (("--to", "dusk@open"), "unknown_agent"),
    ]:
        assert laptop.run_expecting_error("send", *arguments, "hi")["code"] == code
    assert laptop.json("status")["links"] == []


def test_concurrent_commands_share_one_bridge(lab, nodes):
    laptop = nodes("laptop").start()
    asks = [laptop.spawn("ask", "--open", "--to", "dusk", f"n{n}") for n in range(8)]
    assert [item.communicate()[0] for item in asks] == [f"N{n}\n" for n in range(8)]
    assert len(lab.list_runs()) == 8


@pytest.mark.needs("mosquitto")
def test_an_acl_that_denies_a_topic_is_reported(tmp_path, nodes):
    lab = nodes("lab")
    with broker(tmp_path, acl="topic read hermes/#\n") as server:
        lab.run("register", "dusk", "--open", "--broker", server.url)
        failed = lab.json("send", "--open", "--unchecked", "--to", "x", "hi", expect=1)
        assert failed["error"]["code"] == "broker_refused"
        assert "refused a publish to hermes/agents/dusk/card" in lab.run("doctor", expect=1).stdout


def test_unacknowledged_publish_is_unconfirmed_until_late_reply(hub, nodes):
    laptop = nodes("laptop")
    laptop.run("connect", "--open")
    laptop.call("send", to="dusk", unchecked=True, until="accepted")  # Subscribes for responses.
    os.kill(hub.pid, signal.SIGSTOP)
    laptop.call("send", to="dusk", request_id="r1", unchecked=True, timeout=0.3)
    hub.kill()
    assert laptop.json("wait", "r1", expect=1)["error"]["code"] == "unconfirmed"
    hub.start()
    wait_until(lambda: laptop.call("node")["links"][0]["up"])
    with connect_plain_peer(hub) as peer:
        peer.publish("dusk/laptop/res", {"request_id": "r1", "result": 391})
    assert wait_until(lambda: laptop.call("status", request_id="r1")["result"]) == 391


def test_broadcast_excludes_open_peers(lab, nodes):
    laptop = nodes("laptop")
    laptop.run("register", "dawn")
    laptop.run("connect", "--open")
    assert laptop.run("ask", "--to", "dusk@open", "hi").stdout == "HI\n"
    recipients = laptop.json("broadcast", "for the team", "--exclude-self")["recipients"]
    assert [item["to"] for item in recipients] == ["dawn@laptop"]
    assert len(lab.list_runs()) == 1


def test_private_handler_is_refused_on_exposed_agent(lab):
    private = ("dusk", "--method", "admin", "--detach", "--", "cat")
    assert "--stop" in lab.run_expecting_error("serve", *private)["message"]
    assert lab.call("agents", name="dusk")["methods"] == {}
    lab.run("serve", "dusk", "--stop")
    lab.run("serve", *private)
    assert [item["exposed"] for item in lab.call("node")["links"]] == [[]]


def test_name_conflict_is_reported_and_card_is_restored(lab, nodes):
    def get_failure_details(node, *args):
        checks = node.json("doctor", *args, expect=None)["checks"]
        return " ".join(item["detail"] for item in checks if not item["ok"])

    other, laptop = nodes("other"), nodes("laptop")
    other.serve("dusk", "--open", "--", "rev")
    for node in (lab, other):
        wait_until(lambda node=node: "is also dusk" in get_failure_details(node))
    other.run("disconnect", "open")
    wait_until(lambda: not get_failure_details(lab))
    assert laptop.run("ask", "--open", "--to", "dusk", "hi").stdout == "HI\n"
    lab.run("unregister", "dusk")
    wait_until(
        lambda: "gone from the broker" in get_failure_details(laptop, "--open", "--to", "dusk")
    )
