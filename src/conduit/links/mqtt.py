"""The link through an MQTT broker, with one topic for each node."""

from collections.abc import Callable
from functools import partial

from conduit import limits
from conduit.errors import ConduitError
from conduit.links.base import MAX_BUFFERED_BYTES, Link, LinkEvents
from conduit.links.broker_url import parse_broker
from conduit.links.mqtt_connection import MqttConnection
from conduit.links.mqtt_errors import FIRST_FAILURE_CODE, QUOTA_EXCEEDED, create_publish_error
from conduit.links.mqtt_packets import PUBLISH_OVERHEAD_BYTES, MqttOptions
from conduit.links.mqtt_probe import PROBE_PREFIX, RoundTripProbe
from conduit.links.mqtt_session import MqttSession

TOPIC_PREFIX = "conduit/1/"

_ALWAYS_ACCEPTED_BYTES = 2048
_EARLY_FRAME_OVERHEAD_BYTES = 64


class PayloadSizeLimit:
    """Discovers a size limit that a broker enforces by disconnecting, and does not announce.

    If two consecutive connections end after publishing more than `confirmed_size`, the largest
    acknowledged size, then `max_size` is halved.
    """

    def __init__(self, max_size: int = limits.FRAME_BYTES) -> None:
        self.max_size = max_size
        self.confirmed_size = _ALWAYS_ACCEPTED_BYTES
        self._attempted_size = 0
        self._failure_count = 0

    def record_attempt(self, size: int) -> None:
        self._attempted_size = max(self._attempted_size, size)

    def record_ack(self, size: int) -> None:
        self.confirmed_size = max(self.confirmed_size, size)

    def record_disconnect(self) -> None:
        was_unconfirmed = self._attempted_size > self.confirmed_size
        self._failure_count = self._failure_count + 1 if was_unconfirmed else 0
        if self._failure_count >= 2:
            self.max_size = max(self._attempted_size // 2, self.confirmed_size)
        self._attempted_size = 0


class MqttTransport:
    """The `Transport` of one MQTT connection."""

    shared = True

    def __init__(
        self, link: MqttLink, connection: MqttConnection, size_limit: PayloadSizeLimit
    ) -> None:
        self._link = link
        self._connection = connection
        self._size_limit = size_limit
        self.max_frame = size_limit.max_size
        if connection.max_packet:
            max_payload = connection.max_packet - len(link.topic) - PUBLISH_OVERHEAD_BYTES
            self.max_frame = min(self.max_frame, max_payload)

    def send(self, to: str, frame: bytes, accepted: Callable[[], None] | None = None) -> None:
        size = len(frame)
        if size > self.max_frame or not to.isalnum():
            return
        topic = TOPIC_PREFIX + to
        if accepted is None and size <= self._size_limit.confirmed_size:
            self._connection.publish(topic, frame)
        else:
            self._size_limit.record_attempt(size)
            self._connection.publish(topic, frame, partial(self._handle_ack, topic, size, accepted))

    def _handle_ack(
        self, topic: str, size: int, accepted: Callable[[], None] | None, reason_code: int
    ) -> None:
        self._size_limit.record_ack(size)
        if reason_code < FIRST_FAILURE_CODE:
            self._link.set_publish_error(None)
            if accepted and self._link.queues_offline_messages:
                accepted()
        elif reason_code != QUOTA_EXCEEDED:  # The protocol treats that as congestion loss.
            label = self._connection.label
            self._link.set_publish_error(create_publish_error(label, topic, reason_code))


class MqttLink(Link):
    """Subscribes to this node's topic, and opens a transport once a probe has returned."""

    kind = "mqtt"

    def __init__(self, events: LinkEvents, url: str, node_id: str, client_id: str) -> None:
        self.broker = parse_broker(url)
        super().__init__(self.broker.label, events)
        self.topic = TOPIC_PREFIX + node_id
        self.session = MqttSession(self.broker, MqttOptions(client_id), self)
        self.queues_offline_messages = False
        self._probe = RoundTripProbe()
        self._size_limit = PayloadSizeLimit()
        self._transport: MqttTransport | None = None
        self._early_frames: list[bytes] = []
        self._early_byte_count = 0

    async def run(self) -> None:
        await self.session.run()

    def handle_resume(self) -> None:
        self.session.handle_resume()

    def set_publish_error(self, error: ConduitError | None) -> None:
        """Record the result of a publish. The link stays up."""
        self.last_error = error

    async def verify_round_trip(self, connection: MqttConnection) -> None:
        await self._probe.verify_round_trip(connection, self.topic)

    async def prepare_connection(self, connection: MqttConnection) -> None:
        granted_qos = await connection.subscribe(self.topic)
        self.queues_offline_messages = granted_qos > 0 and connection.queues_offline_messages
        await self.verify_round_trip(connection)

    def handle_connected(self, connection: MqttConnection) -> None:
        transport = self._transport = MqttTransport(self, connection, self._size_limit)
        self.set_status(None)
        self.events.opened(self, transport)
        early_frames, self._early_frames, self._early_byte_count = self._early_frames, [], 0
        for frame in early_frames:
            self.events.received(transport, frame)

    def handle_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if payload.startswith(PROBE_PREFIX):
            self._probe.handle_payload(payload)
        elif self._transport:
            self.events.received(self._transport, payload)
        elif self._early_byte_count < MAX_BUFFERED_BYTES:
            self._early_frames.append(payload)
            self._early_byte_count += len(payload) + _EARLY_FRAME_OVERHEAD_BYTES

    def handle_disconnected(self, connection: MqttConnection) -> None:
        transport, self._transport = self._transport, None
        self.up = False
        self._size_limit.record_disconnect()
        if transport:
            self.events.closed(transport)
