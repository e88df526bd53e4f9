"""One MQTT connection, from CONNECT until it closes."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast
lazy import ssl

from conduit.errors import ConduitError, ErrorCode
from conduit.links import mqtt_errors, mqtt_packets
from conduit.links.base import MAX_BUFFERED_BYTES
from conduit.links.broker_url import BrokerAddress
from conduit.links.mqtt_errors import FIRST_FAILURE_CODE
from conduit.links.mqtt_packets import MqttOptions, MqttVersion, PacketType, Property
from conduit.links.retry import classify_tls_error

type AckCallback = Callable[[int], None]
"""Receives the reason code of a publish's acknowledgement."""

type MessageCallback = Callable[[str, bytes, bool], None]
"""Receives a message's topic, payload and retain flag."""

_DEFAULT_V3_WINDOW = 20  # Mosquitto's default. 3.1.1 cannot announce a Receive Maximum.
_MAX_WINDOW = 1024
_QUEUE_ENTRY_BYTES = 200
_FLUSH_TIMEOUT_SECONDS = 2.0
_MAX_TIMEOUT_EXTENSIONS = 12
_MAX_SILENT_KEEPALIVE_CHECKS = 3


class MqttConnection(asyncio.Protocol):
    """An MQTT client on one transport. `closed` resolves to the error that ended it.

    The attributes `max_packet`, `max_qos`, `session_expiry`, `retain_available` and
    `session_present` hold what the broker granted, once `logged_in` is done.
    """

    def __init__(
        self,
        address: BrokerAddress,
        options: MqttOptions,
        version: MqttVersion,
        on_message: MessageCallback,
    ) -> None:
        self.label = address.label
        self.version = version
        self.local_address = ""
        self.max_packet: int | None = None
        self.max_qos = 1
        self.session_expiry = options.session_expiry
        self.retain_available = True
        self.session_present = False
        self._loop = asyncio.get_running_loop()
        self.logged_in: asyncio.Future[None] = self._loop.create_future()
        self.closed: asyncio.Future[ConduitError] = self._loop.create_future()
        self._address = address
        self._options = options
        self._is_v5 = version is MqttVersion.V5
        self._on_message: MessageCallback | None = on_message
        self._reader = mqtt_packets.PacketReader(options.max_incoming)
        self._transport: asyncio.Transport | None = None
        self._pending_writes: list[bytes] = []
        self._window = _DEFAULT_V3_WINDOW
        self._queue: deque[tuple[str, bytes, AckCallback | None, bool]] = deque()
        self._queued_bytes = 0
        self._last_packet_id = 0
        self._unacked: dict[int, AckCallback] = {}
        self._requests: dict[int, asyncio.Future[bytes]] = {}
        self._ping_callbacks: deque[AckCallback | None] = deque()
        self._flushed = asyncio.Event()
        self._read_count = 0
        self._has_written = False
        self._keepalive_timer: asyncio.TimerHandle | None = None

    @property
    def queues_offline_messages(self) -> bool:
        """Whether the broker has agreed to queue QoS 1 messages for an offline client."""
        return self.max_qos > 0 and self.session_expiry > 0

    def publish(
        self, topic: str, payload: bytes, on_ack: AckCallback | None = None, retain: bool = False
    ) -> bool:
        """Publish in order, at QoS 1 if `on_ack` is given. Return False if it was dropped."""
        transport = self._transport
        if (
            transport is None
            or (self.max_packet and not self.fits_packet(topic, payload))
            or self._queued_bytes + transport.get_write_buffer_size() > MAX_BUFFERED_BYTES
        ):
            return False
        if self._queue or (on_ack and len(self._unacked) >= self._window):
            self._queue.append((topic, payload, on_ack, retain))
            self._queued_bytes += len(payload) + _QUEUE_ENTRY_BYTES
        else:
            self._write_publish(topic, payload, on_ack, retain)
        return True

    def fits_packet(self, topic: str, payload: bytes) -> bool:
        """Whether the packet is within `max_packet`. A larger one would end the connection."""
        size = len(topic.encode()) + len(payload) + mqtt_packets.PUBLISH_OVERHEAD_BYTES
        return self.max_packet is None or size <= self.max_packet

    async def subscribe(self, topic_filter: str, qos: int = 1, *, no_local: bool = False) -> int:
        """Subscribe, and return the granted QoS. `no_local` excludes this client's publishes."""
        packet_id = self._allocate_packet_id()
        packet = mqtt_packets.encode_subscribe(self._is_v5, packet_id, topic_filter, qos, no_local)
        codes = await self._send_request(packet_id, packet, "response to a subscription")
        code = codes[0] if codes else FIRST_FAILURE_CODE
        if code >= FIRST_FAILURE_CODE:
            raise mqtt_errors.create_subscribe_error(self.label, topic_filter, code)
        return code

    async def unsubscribe(self, filters: Sequence[str]) -> None:
        packet_id = self._allocate_packet_id()
        packet = mqtt_packets.encode_unsubscribe(self._is_v5, packet_id, filters)
        await self._send_request(packet_id, packet, "response to an unsubscription")

    async def wait_for_response[T](
        self, response: asyncio.Future[T], description: str, timeout: float | None = None
    ) -> T:
        """Wait for `response`. Incoming data restarts `timeout`, as a backlog may precede it."""
        futures: list[asyncio.Future[Any]] = [response, self.closed]
        for _ in range(_MAX_TIMEOUT_EXTENSIONS):
            read_count = self._read_count
            await asyncio.wait(
                futures,
                timeout=timeout or self._options.timeout,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if response.done():
                return response.result()
            if self.closed.done():
                raise self.closed.result()
            if read_count == self._read_count:
                break
        raise ConduitError(
            ErrorCode.BROKER_SILENT,
            f"{self.label} sent no {description}.",
            hint="Check that it is an MQTT broker, and that it is not overloaded.",
        )

    async def close(self) -> None:
        """Wait for the broker to read every publish, then disconnect without firing the will."""
        self._on_message = None  # Unacknowledged messages stay queued for the next connection.
        try:
            with contextlib.suppress(TimeoutError, ConduitError):
                async with asyncio.timeout(_FLUSH_TIMEOUT_SECONDS):
                    while self._transport and (self._queue or self._unacked):
                        self._flushed.clear()
                        await self._flushed.wait()
                    response: asyncio.Future[int] = self._loop.create_future()
                    self._send_ping(response.set_result)
                    await self.wait_for_response(response, "response to a ping")
            self._write(mqtt_packets.DISCONNECT)
            self._flush_writes()
        finally:
            self.abort()

    def abort(self, error: ConduitError | None = None) -> None:
        transport, self._transport = self._transport, None
        if not self.closed.done():
            self.closed.set_result(error or self._create_loss_error())
        if self._keepalive_timer:
            self._keepalive_timer.cancel()
        self._queue.clear()
        self._flushed.set()
        if transport:
            transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.local_address = (transport.get_extra_info("sockname") or [""])[0]
        if self.closed.done():
            self.abort()
        login = (self._address.username, self._address.password)
        self._write(mqtt_packets.encode_connect(self.version, self._options, *login))

    def connection_lost(self, exc: Exception | None) -> None:
        # TLS 1.3 reports a rejected client certificate only after the handshake.
        if exc and not self.logged_in.done() and isinstance(exc, ssl.SSLError):
            self.abort(classify_tls_error(exc, self.label))
        self.abort()

    def data_received(self, data: bytes) -> None:
        self._read_count += 1
        pubacks = []
        try:
            for packet in self._reader.feed(data):
                first_byte, buffer, start, end = packet
                if self._transport is None:
                    return
                if first_byte >> 4 != PacketType.PUBLISH:
                    self._handle_control_packet(first_byte >> 4, buffer[start:end])
                elif self._on_message:
                    topic, payload, puback = mqtt_packets.decode_publish(self._is_v5, packet)
                    if puback:
                        pubacks.append(puback)
                    try:
                        self._on_message(topic, payload, bool(first_byte & 1))
                    except Exception as error:  # Closing would make the broker redeliver it.
                        context = {"message": "An MQTT message failed", "exception": error}
                        self._loop.call_exception_handler(context)
        except mqtt_packets.MalformedPacketError:
            self.abort()
        if pubacks:
            self._write(*pubacks)
        if self._queue:
            self._drain_queue()

    def _handle_control_packet(self, packet_type: int, body: bytes) -> None:
        if packet_type == PacketType.PUBACK:
            if on_ack := self._unacked.pop(int.from_bytes(body[:2]), None):
                if not self._unacked:
                    self._flushed.set()
                on_ack(body[2] if len(body) > 2 else 0)
        elif packet_type == PacketType.PINGRESP:
            if self._ping_callbacks and (on_ack := self._ping_callbacks.popleft()):
                on_ack(0)
        elif packet_type in (PacketType.SUBACK, PacketType.UNSUBACK):
            is_v5_format = self._is_v5 and len(body) > 2
            packet_id, codes = mqtt_packets.decode_subscription_ack(is_v5_format, body)
            if response := self._requests.pop(packet_id, None):
                response.set_result(codes)
        elif packet_type == PacketType.CONNACK and not self.logged_in.done():
            self._handle_connack(mqtt_packets.decode_connack(self.version, body))
        elif packet_type == PacketType.DISCONNECT and body and body[0] > FIRST_FAILURE_CODE:
            self.abort(self._create_loss_error(f" ({mqtt_errors.format_reason(body[0])})"))
        else:
            self.abort()

    def _handle_connack(self, connack: mqtt_packets.Connack) -> None:
        if connack.reason_code:
            self.abort(mqtt_errors.create_connack_error(self._address, connack.reason_code))
            return
        granted = connack.properties
        self.session_present = connack.session_present
        self.max_packet = granted.get(Property.MAXIMUM_PACKET_SIZE)
        self.max_qos = min(granted.get(Property.MAXIMUM_QOS, 1), 1)
        self.session_expiry = granted.get(Property.SESSION_EXPIRY, self.session_expiry)
        self.retain_available = bool(granted.get(Property.RETAIN_AVAILABLE, 1))
        if self._is_v5:
            self._window = min(granted.get(Property.RECEIVE_MAXIMUM) or _MAX_WINDOW, _MAX_WINDOW)
        self.logged_in.set_result(None)
        keepalive = self._options.keepalive
        interval = min(granted.get(Property.SERVER_KEEPALIVE) or keepalive, keepalive) / 2
        self._schedule_keepalive(interval, silent_count=0)

    def _schedule_keepalive(self, interval: float, silent_count: int) -> None:
        self._has_written = False
        self._keepalive_timer = self._loop.call_later(
            interval, self._check_keepalive, interval, silent_count, self._read_count
        )

    def _check_keepalive(self, interval: float, silent_count: int, read_count: int) -> None:
        """`silent_count` is the number of consecutive intervals in which nothing was read."""
        silent_count = silent_count + 1 if read_count == self._read_count else 0
        if silent_count >= _MAX_SILENT_KEEPALIVE_CHECKS:
            self.abort(self._create_loss_error(" (the broker stopped responding)"))
            return
        if silent_count or not self._has_written:
            self._send_ping(None)
        self._schedule_keepalive(interval, silent_count)

    def _send_ping(self, on_response: AckCallback | None) -> None:
        self._ping_callbacks.append(on_response)
        self._write(mqtt_packets.PINGREQ)

    def _write_publish(
        self, topic: str, payload: bytes, on_ack: AckCallback | None, retain: bool
    ) -> None:
        packet_id = 0
        if on_ack and self.max_qos:
            packet_id = self._allocate_packet_id()
            self._unacked[packet_id] = on_ack
        size = len(payload)
        header = mqtt_packets.encode_publish_header(self._is_v5, topic, size, packet_id, retain)
        self._write(header, payload)
        if on_ack and not packet_id:
            self._send_ping(on_ack)  # QoS 0 has no PUBACK, but a broker reads packets in order.

    def _drain_queue(self) -> None:
        while self._queue and not (self._queue[0][2] and len(self._unacked) >= self._window):
            entry = self._queue.popleft()
            self._queued_bytes -= len(entry[1]) + _QUEUE_ENTRY_BYTES
            self._write_publish(*entry)

    def _write(self, *buffers: bytes) -> None:
        self._has_written = True
        if self._options.coalesce_writes:
            if not self._pending_writes:
                self._loop.call_soon(self._flush_writes)
            self._pending_writes += buffers
        elif self._transport and not self._transport.is_closing():
            self._transport.writelines(buffers)

    def _flush_writes(self) -> None:
        buffers, self._pending_writes = self._pending_writes, []
        if buffers and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(buffers))

    def _allocate_packet_id(self) -> int:
        while True:
            packet_id = self._last_packet_id = self._last_packet_id % 0xFFFF + 1
            if packet_id not in self._unacked and packet_id not in self._requests:
                return packet_id

    async def _send_request(self, packet_id: int, packet: bytes, description: str) -> bytes:
        response: asyncio.Future[bytes] = self._loop.create_future()
        self._requests[packet_id] = response
        self._write(packet)
        try:
            return await self.wait_for_response(response, description)
        finally:
            self._requests.pop(packet_id, None)

    def _create_loss_error(self, detail: str = "") -> ConduitError:
        if not self.logged_in.done():
            return mqtt_errors.VersionRefusedError(self._address)
        cause = f"The connection to {self.label} ended{detail}. It will be retried."
        return ConduitError(ErrorCode.LINK_LOST, cause)
