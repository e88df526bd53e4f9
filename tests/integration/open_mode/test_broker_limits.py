"""Open mode through a broker that loses publishes or limits subscriptions."""

import json

import pytest

from tests.support.mqtt_proxy import MqttProxy
from tests.support.nodes import wait_until

pytestmark = pytest.mark.needs("mosquitto")


def test_pipelined_requests_keep_their_order_when_one_is_lost(hub, nodes):
    published_ids = []

    def drop_first_copy_of_r2(body):
        if b"dusk/msg" not in body:
            return False
        published_ids.append(json.loads(body[body.index(b'{"request_id') :])["request_id"])
        return published_ids[-1] == "r2" and published_ids.count("r2") == 1

    lab, laptop = nodes("lab"), nodes("laptop")
    lab.run("register", "dusk", "--open")
    request_ids = [f"r{index}" for index in range(8)]
    with MqttProxy(hub.port, should_drop=drop_first_copy_of_r2) as proxy:
        laptop.run("connect", "--open", "--broker", proxy.url)
        for request_id in request_ids:
            laptop.call("send", to="dusk@open", request_id=request_id, until="accepted")
        assert "r3" in published_ids[:5]  # It left before r2 was confirmed.
        laptop.run("wait", "r7", "--until", "delivered")
    assert [message["request_id"] for message in lab.json("inbox", "--as", "dusk")] == request_ids


def test_agents_take_priority_within_a_subscription_limit(hub, nodes, peer):
    lab = nodes("lab")
    peer.subscribe("+/card")
    with MqttProxy(hub.port, max_subscriptions=10) as proxy:
        lab.call("open.connect", open={"broker": proxy.url})
        for index in range(11):
            lab.call("open.expose", name=f"agent{index}")
            lab.call("register", name=f"agent{index}", open=True)
            if index < 10:
                peer.receive(name=f"agent{index}")
        wait_until(lambda: "+/agent10/msg (Quota exceeded)" in lab.run("doctor", expect=1).stdout)
        assert peer.messages.empty()
        lab.run("unregister", "agent0")
        peer.receive(name="agent10")
