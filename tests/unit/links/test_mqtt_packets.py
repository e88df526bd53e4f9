"""The MQTT codec, with paho-mqtt as the reference."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from conduit.links import mqtt_packets
from conduit.links.mqtt_packets import MqttVersion, PacketReader, Property

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@seeded
@given(
    sizes=st.lists(st.sampled_from([0, 1, 121, 127, 128, 999, 1000, 20_000]), max_size=5),
    chunk_size=st.sampled_from([1, 2, 3, 130, 100_000]),
    is_v5=st.booleans(),
)
def test_reader_splits_any_chunking_and_truncates_oversized_packets(sizes, chunk_size, is_v5):
    stream = b"".join(
        mqtt_packets.encode_publish_header(is_v5, "t", size, index + 1, False) + b"x" * size
        for index, size in enumerate(sizes)
    )
    reader = PacketReader(max_size=1000)
    decoded = [
        mqtt_packets.decode_publish(is_v5, packet)
        for offset in range(0, len(stream), chunk_size)
        for packet in reader.feed(stream[offset : offset + chunk_size])
    ]
    assert decoded == [
        ("t", b"x" * min(size, 995 - is_v5), bytes([0x40, 2, 0, index + 1]))
        for index, size in enumerate(sizes)
    ]


@seeded
@given(st.binary(max_size=40), st.booleans())
def test_decoders_raise_only_malformed_packet_error(data, is_v5):
    for decode in (
        lambda: PacketReader(100).feed(data),
        lambda: mqtt_packets.decode_publish(is_v5, (0x32, data, 0, len(data))),
        lambda: mqtt_packets.decode_connack(MqttVersion(4 + is_v5), data),
        lambda: mqtt_packets.decode_subscription_ack(is_v5, data),
    ):
        with contextlib.suppress(mqtt_packets.MalformedPacketError):
            assert decode() is not None


def test_connack_properties_are_read_past_strings_and_user_properties():
    properties = Properties(PacketTypes.CONNACK)
    properties.AssignedClientIdentifier = "x" * 200
    properties.ReasonString = "ok"
    properties.UserProperty = ("key", "value")
    properties.SessionExpiryInterval = 7200
    properties.MaximumPacketSize = 5000
    connack = mqtt_packets.decode_connack(MqttVersion.V5, b"\1\0" + properties.pack())
    expected = {Property.SESSION_EXPIRY: 7200, Property.MAXIMUM_PACKET_SIZE: 5000}
    assert connack == mqtt_packets.Connack(0, True, expected)


def test_publish_properties_are_skipped():
    properties = Properties(PacketTypes.PUBLISH)
    properties.ContentType = "x" * 200
    body = b"\0\1t" + properties.pack() + b"payload"
    assert mqtt_packets.decode_publish(True, (0x30, body, 0, len(body))) == ("t", b"payload", b"")


@seeded
@given(
    st.lists(st.sampled_from("ab+"), min_size=1, max_size=3),
    st.sampled_from(["", "/#"]),
    st.lists(st.sampled_from("ab"), min_size=1, max_size=4),
)
def test_topic_matching_agrees_with_paho(patterns, suffix, levels):
    arguments = "/".join(patterns) + suffix, "/".join(levels)
    assert mqtt_packets.topic_matches(*arguments) == topic_matches_sub(*arguments)
