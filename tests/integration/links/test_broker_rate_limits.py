"""Bulk transfers through brokers that limit their clients' rates."""

import os

import pytest

from conduit.limits import FRAME_BYTES
from tests.support.brokers import broker
from tests.support.mqtt_proxy import MqttProxy

pytestmark = pytest.mark.needs("mosquitto")


def test_attachment_recovers_from_dropped_publishes(nodes, tmp_path):
    """tests/unit/links/test_congestion.py checks the rates, in simulated time."""
    laptop, lab, size = nodes("laptop"), nodes("lab"), 24 * FRAME_BYTES
    (tmp_path / "data").write_bytes(os.urandom(size))
    with (
        broker(tmp_path) as server,
        MqttProxy(server.port, publish_rate=15, drop_excess=True) as proxy,
    ):
        laptop.call("config", key="direct_paths", value=False)
        lab.join(laptop, broker=proxy.url)
        status = laptop.call("send", to="lab", attach=[str(tmp_path / "data")], timeout=60)
        assert status["state"] == "delivered"
        assert size < proxy.published_byte_count < 2 * size
