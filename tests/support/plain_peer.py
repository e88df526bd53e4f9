"""A plain MQTT client, acting as an agent that does not use conduit."""

import contextlib
import json
import queue
import threading

import paho.mqtt.client as mqtt

from tests.support.nodes import TIMEOUT_SECONDS

PREFIX = "hermes/agents"


def build_envelope(id="r1", sender="vader", to="dusk", text="hi", **extra):
    fields = {"request_id": id, "from": sender, "to": to, "method": "message"}
    return fields | {"params": {"text": text}, "ts": 1767528000} | extra


class PlainPeer:
    """Topics are given without the prefix."""

    def __init__(self, port):
        self.messages = queue.Queue()
        self._subscribed = threading.Semaphore(0)
        client = self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        client.on_subscribe = lambda *_: self._subscribed.release()
        client.connect("127.0.0.1", port)
        client.loop_start()

    def subscribe(self, topic):
        # Filtered here too, since amqtt also sends what is retained for other clients' filters.
        self._client.message_callback_add(
            f"{PREFIX}/{topic}", lambda *arguments: self.messages.put(arguments[2])
        )
        self._client.subscribe(f"{PREFIX}/{topic}", 1)
        assert self._subscribed.acquire(timeout=TIMEOUT_SECONDS)

    def publish(self, topic, body, retain=False):
        payload = body if isinstance(body, bytes) else json.dumps(body)
        self._client.publish(f"{PREFIX}/{topic}", payload, 1, retain).wait_for_publish(
            TIMEOUT_SECONDS
        )

    def publish_card(self, name, **fields):
        self.publish(f"{name}/card", fields, retain=True)

    def receive(self, **expected):
        """Return the next payload with the `expected` fields, and store its topic in `topic`."""
        while True:
            message = self.messages.get(timeout=TIMEOUT_SECONDS)
            body = json.loads(message.payload or b"{}")
            if expected.items() <= body.items():
                self.topic = message.topic.removeprefix(f"{PREFIX}/")
                return body

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()


def connect_plain_peer(server):
    return contextlib.closing(PlainPeer(server.port))
