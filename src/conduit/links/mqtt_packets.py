"""Encoding and decoding of the MQTT 5 and 3.1.1 packets that a QoS 0 and 1 client needs.

This replaces a general client library on the hot path, where paho-mqtt costs about 30 Python
calls and 3 `recv` calls for each packet. The tests check it against three brokers.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from conduit.links.base import MAX_INCOMING_BYTES

PUBLISH_OVERHEAD_BYTES = 16
"""The maximum size that a PUBLISH packet adds to its topic and payload."""

PINGREQ = b"\xc0\x00"
DISCONNECT = b"\xe0\x00"


class MqttVersion(IntEnum):
    """The protocol level in CONNECT."""

    V3_1_1 = 4
    V5 = 5


class PacketType(IntEnum):
    """The packet types that a broker sends."""

    CONNACK = 2
    PUBLISH = 3
    PUBACK = 4
    SUBACK = 9
    UNSUBACK = 11
    PINGRESP = 13
    DISCONNECT = 14


class Property(IntEnum):
    """The MQTT 5 properties that this client reads or writes."""

    SESSION_EXPIRY = 0x11
    SERVER_KEEPALIVE = 0x13
    RECEIVE_MAXIMUM = 0x21
    MAXIMUM_QOS = 0x24
    RETAIN_AVAILABLE = 0x25
    MAXIMUM_PACKET_SIZE = 0x27


# The size of each integer property of CONNACK. The others are length-prefixed strings.
_INTEGER_PROPERTY_SIZES = frozendict(
    {0x11: 4, 0x13: 2, 0x21: 2, 0x22: 2, 0x24: 1, 0x25: 1, 0x27: 4, 0x28: 1, 0x29: 1, 0x2A: 1}
)
_USER_PROPERTY = 0x26
_V3_CONNACK_CODES = frozendict({0: 0, 1: 0x84, 2: 0x85, 3: 0x88, 4: 0x86, 5: 0x87})


class MalformedPacketError(ValueError):
    """The server sent bytes that are not valid MQTT."""


@dataclass(frozen=True)
class Will:
    """The message that the broker publishes, retained, if the connection is lost."""

    topic: str
    payload: bytes
    qos: int = 1


@dataclass(frozen=True)
class MqttOptions:
    """The parameters of a client's connections. Durations are in seconds."""

    client_id: str
    session_expiry: int = 7 * 24 * 3600
    """How long the broker should queue messages for an offline client. 0 is a clean session."""
    max_incoming: int = MAX_INCOMING_BYTES
    will: Will | None = None
    keepalive: int = 20
    timeout: float = 5.0
    """The timeout of each step of connecting."""
    coalesce_writes: bool = False
    """Whether the packets of one event loop iteration share one write."""


@dataclass(frozen=True)
class Connack:
    """A decoded CONNACK. `reason_code` is an MQTT 5 code in either version."""

    reason_code: int
    session_present: bool
    properties: dict[int, int]


type Packet = tuple[int, bytes, int, int]
"""A packet's first byte, the buffer that contains its body, and the body's start and end."""


class PacketReader:
    """Splits a byte stream into packets, without copying a packet that arrives in one read.

    A body longer than `max_size` is truncated to that size, and its remainder is discarded.
    """

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._partial = bytearray()
        self._required_size = 0
        self._discard_count = 0

    def feed(self, data: bytes) -> list[Packet]:
        if self._partial:
            self._partial += data
            if len(self._partial) < self._required_size:
                return []
            data = self._partial.take_bytes()
        packets = []
        offset, size = self._discard_count, len(data)
        while offset < size:
            try:
                length, start = data[offset + 1], offset + 2
                if length > 0x7F:
                    length, start = _decode_varint(data, offset + 1)
            except IndexError:  # The length field is incomplete.
                length, start = 0, size + 1
            end = start + (length if length < self._max_size else self._max_size)
            if end > size:
                self._partial += memoryview(data)[offset:]
                self._required_size, offset = end - offset, size
                break
            packets.append((data[offset], data, start, end))
            offset = start + length
        self._discard_count = offset - size
        return packets


def encode_connect(
    version: MqttVersion, options: MqttOptions, username: str | None, password: str | None
) -> bytes:
    is_v5 = version is MqttVersion.V5
    flags = 0x02 if options.session_expiry == 0 else 0
    payload = _encode_string(options.client_id)
    if will := options.will:
        flags |= 0x24 | will.qos << 3
        payload += b"\0" * is_v5 + _encode_string(will.topic) + _encode_string(will.payload)
    if username is not None:
        flags |= 0x80
        payload += _encode_string(username)
        if password is not None:
            flags |= 0x40
            payload += _encode_string(password)
    header = _encode_string("MQTT") + struct.pack("!BBH", version, flags, options.keepalive)
    if is_v5:
        properties = struct.pack(
            "!BIBHBI",
            *(Property.SESSION_EXPIRY, options.session_expiry),
            *(Property.RECEIVE_MAXIMUM, 0xFFFF),
            *(Property.MAXIMUM_PACKET_SIZE, options.max_incoming),
        )
        header += _encode_varint(len(properties)) + properties
    return _encode_packet(0x10, header + payload)


def encode_publish_header(
    is_v5: bool, topic: str, payload_size: int, packet_id: int, retain: bool
) -> bytes:
    """Return all of a PUBLISH packet but its payload. A `packet_id` of 0 selects QoS 0."""
    name = topic.encode()
    suffix = (packet_id.to_bytes(2) if packet_id else b"") + (b"\0" if is_v5 else b"")
    length = _encode_varint(2 + len(name) + len(suffix) + payload_size)
    first_byte = (0x32 if packet_id else 0x30) | retain
    return b"%c%b%b%b%b" % (first_byte, length, len(name).to_bytes(2), name, suffix)


def encode_subscribe(
    is_v5: bool, packet_id: int, topic_filter: str, qos: int, no_local: bool
) -> bytes:
    payload = _encode_string(topic_filter) + bytes([qos | (no_local and is_v5) << 2])
    return _encode_packet(0x82, packet_id.to_bytes(2) + b"\0" * is_v5 + payload)


def encode_unsubscribe(is_v5: bool, packet_id: int, filters: Sequence[str]) -> bytes:
    payload = b"".join(map(_encode_string, filters))
    return _encode_packet(0xA2, packet_id.to_bytes(2) + b"\0" * is_v5 + payload)


def decode_publish(is_v5: bool, packet: Packet) -> tuple[str, bytes, bytes]:
    """Return a PUBLISH packet's topic, its payload, and the PUBACK to send (empty at QoS 0)."""
    first_byte, data, start, end = packet
    puback = b""
    try:
        offset = start + 2 + (data[start] << 8 | data[start + 1])
        topic = data[start + 2 : offset].decode(errors="replace")
        if first_byte & 0x06:
            puback = b"\x40\x02" + data[offset : offset + 2]
            offset += 2
        if is_v5 and data[offset]:
            properties_size, offset = _decode_varint(data, offset)
            offset += properties_size
        elif is_v5:
            offset += 1
    except IndexError:
        raise MalformedPacketError from None
    return topic, data[offset:end], puback


def decode_connack(version: MqttVersion, body: bytes) -> Connack:
    try:
        # A server without MQTT 5 responds to a version 5 CONNECT with a 3.1.1 CONNACK.
        if version is MqttVersion.V3_1_1 or len(body) == 2 or 0 < body[1] < 0x80:
            code = body[1] if body[1] >= 0x80 else _V3_CONNACK_CODES.get(body[1], 0x80)
            return Connack(code, bool(body[0] & 1), {})
        properties = {}
        _, offset = _decode_varint(body, 2)
        while offset < len(body):
            identifier, offset = body[offset], offset + 1
            if size := _INTEGER_PROPERTY_SIZES.get(identifier):
                properties[identifier] = int.from_bytes(body[offset : offset + size])
                offset += size
            else:
                for _ in range(2 if identifier == _USER_PROPERTY else 1):
                    offset += 2 + int.from_bytes(body[offset : offset + 2])
        return Connack(body[1], bool(body[0] & 1), properties)
    except IndexError:
        raise MalformedPacketError from None


def decode_subscription_ack(is_v5: bool, body: bytes) -> tuple[int, bytes]:
    """Return the packet id and the reason codes of a SUBACK or UNSUBACK."""
    try:
        properties_size, offset = _decode_varint(body, 2) if is_v5 else (0, 2)
    except IndexError:
        raise MalformedPacketError from None
    return int.from_bytes(body[:2]), body[offset + properties_size :]


def topic_matches(topic_filter: str, topic: str) -> bool:
    """Whether `topic` matches `topic_filter`, which may contain the wildcards + and #."""
    patterns, levels = topic_filter.split("/"), topic.split("/")
    if patterns[-1] == "#":
        patterns.pop()
        levels = levels[: len(patterns)]
    return len(patterns) == len(levels) and all(
        pattern in ("+", level) for pattern, level in zip(patterns, levels, strict=True)
    )


def _encode_packet(first_byte: int, body: bytes) -> bytes:
    return bytes([first_byte]) + _encode_varint(len(body)) + body


def _encode_string(value: str | bytes) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return len(data).to_bytes(2) + data


def _encode_varint(value: int) -> bytes:
    digits = []
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])


def _decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the value and the offset after it. Raises `IndexError` if it is incomplete."""
    value = 0
    for index in range(4):
        digit = data[offset + index]
        value |= (digit & 0x7F) << 7 * index
        if digit < 0x80:
            return value, offset + index + 1
    raise MalformedPacketError
