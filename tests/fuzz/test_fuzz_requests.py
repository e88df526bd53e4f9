"""No socket line and no open-mode payload raises a bug. Nothing here opens a connection."""

import asyncio
import json
import tempfile
from itertools import starmap
from pathlib import Path
from unittest.mock import Mock, patch

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from conduit.bridges.open_mqtt import payloads
from conduit.bridges.open_mqtt.bridge import OpenBridge
from conduit.errors import ConduitError
from conduit.home import Home
from conduit.model import states
from conduit.model.cards import Card, Method
from conduit.node.adapters import load_adapters
from conduit.node.bridge_context import EngineBridgeContext
from conduit.node.client_connection import ClientConnection
from conduit.node.connections import Connections
from conduit.node.operation_table import OPERATIONS
from conduit.node.operations import load_operations
from conduit.node.runtime import Runtime
from conduit.node.supervisor import Supervisor
from conduit.protocol.events import MessagesChanged
from tests.fuzz.arbitrary import (
    JSON,
    SCHEMAS,
    TEXT,
    choose_biased,
    corrupt_sometimes,
    create_fuzz_settings,
    generate_values,
)
from tests.simulation.invariants import list_records
from tests.support.protocol_harness import EventRecorder, ProtocolHarness, list_unread

load_operations()
load_adapters()

# Not those that start a process, open a connection or close this one.
_NATIVE_OPERATIONS = """send wait status cancel broadcast node configure config register heartbeat
    activity unregister agents inbox confirm release reply progress log sent stuck serve started
    leave nodes remove ping subscribe unsubscribe retry output request_input handlers room.create
    room.join room.leave room.list room.history"""
REQUEST_TYPES = {request_type.__struct_config__.tag: request_type for request_type in OPERATIONS}
NAMES = [
    *_NATIVE_OPERATIONS.split(),
    *(name for name in REQUEST_TYPES if name.startswith("agent.")),
]
METHODS = generate_values(Method, {"params": SCHEMAS}).map(lambda method: {"work": method})
HINTS = {
    **dict.fromkeys(
        ("to", "to_session", "name", "agent_name", "sender", "agent"),
        ("desk", "desk", "node", "desk@node", "any:desk", "room:desk"),
    ),
    **dict.fromkeys(("request_id", "reply_to", "parent", "thread"), ("m1", "m2")),
    **dict.fromkeys(("row_ids", "active_row_ids", "started_row_ids"), st.lists(st.integers(1, 3))),
    "row_id": [0, 1],
    "method": ["work"],
    "methods": METHODS,
    "token": ["a-handler"],
    "detached_as": [""],
    "folder": ["0" * 32],
}
SETUP_LINES = [
    b'{"type": "register", "name": "desk"}',
    b'{"type": "send", "to": "desk", "request_id": "m1"}',
]


def generate_lines(name):
    def encode_line(request, overrides):
        fields = msgspec.json.decode(msgspec.json.encode(request))
        fields = {key: value for key, value in (fields | overrides).items() if key != "open"}
        return msgspec.json.encode(fields | {"type": name, "id": "x"})

    request_type = REQUEST_TYPES[name]
    keys = st.sampled_from(request_type.__struct_encode_fields__)
    overrides = choose_biased(st.just({}), st.dictionaries(keys, JSON, max_size=1))
    return st.builds(encode_line, generate_values(request_type, HINTS), overrides)


async def exchange_lines(home, lines):
    """Send `lines`, one last request and EOF to a new node. Return all that it writes."""
    runtime = Runtime(home, "node", Supervisor(home, Mock()), Mock(), Mock())
    connection, written, closed = ClientConnection(lambda: runtime), bytearray(), asyncio.Event()
    # As in asyncio, `is_closing` is true before `connection_lost`, which discards queued output.
    transport = Mock(write=written.extend, close=closed.set, is_closing=closed.is_set)
    connection.connection_made(transport)
    for line in (*lines, b'{"type": "node", "id": "last"}'):
        connection.data_received(line + b"\n")
        await asyncio.sleep(0)
    connection.eof_received()
    await asyncio.wait_for(closed.wait(), 30)
    connection.connection_lost(None)
    runtime.shut_down()
    await runtime.wait_closed()
    return [json.loads(line) for line in written.removesuffix(b"\n").split(b"\n")]


@create_fuzz_settings(120)
@given(st.lists(corrupt_sometimes(st.one_of(*map(generate_lines, NAMES))), min_size=1, max_size=6))
@example([b'{"type": "log"}', *[b'{"type": "sent", "to": "desk"}'] * 2])  # They end after "last".
def test_arbitrary_socket_lines_are_answered_or_refused(lines):
    logged_errors = []
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(Connections, "_start", side_effect=ConduitError("not_allowed", "No network.")),
        patch(
            "logging.Logger.error",
            lambda _, text, *__, exc_info=None: logged_errors.append(exc_info or text),
        ),
    ):
        home = Home(directory)
        home.create()
        responses = asyncio.run(exchange_lines(home, SETUP_LINES + lines))
    assert not logged_errors
    assert any(line["id"] == "last" and line["status"] == "ok" for line in responses)


OPEN_HINTS = {
    "request_id": ["m0", "new"],
    "sender": ["far"],
    "to": ["desk"],
    "method": ["work", payloads.PROBE_METHOD, payloads.CANCEL_METHOD],
    "state": sorted(states.TRANSITIONS),
    "methods": METHODS,
    "error": [None, {"code": states.UNCONFIRMED}, {"code": "wrong_topic"}],
}
OPEN_TOPICS = {
    "hermes/agents/far/desk/msg": payloads.OpenEnvelope,
    "hermes/agents/desk/inbox": payloads.OpenEnvelope,
    "hermes/agents/far/desk/res": payloads.OpenResponse,
    "hermes/agents/far/card": payloads.OpenCard,
}


def generate_publications(topic, payload_type):
    def encode_payload(value, overrides):
        if getattr(value, "result", None) == msgspec.Raw():
            value.result = msgspec.Raw(b"null")
        return msgspec.json.encode(msgspec.json.decode(msgspec.json.encode(value)) | overrides)

    keys = st.sampled_from(payload_type.__struct_encode_fields__) | TEXT
    overrides = choose_biased(st.just({}), st.dictionaries(keys, JSON, max_size=2))
    encodings = st.builds(encode_payload, generate_values(payload_type, OPEN_HINTS), overrides)
    topics = choose_biased(st.just(topic), TEXT.map("hermes/agents/{}".format))
    return st.tuples(topics, corrupt_sometimes(encodings))


@create_fuzz_settings(150)
@given(st.lists(st.one_of(*starmap(generate_publications, OPEN_TOPICS.items())), max_size=5))
def test_arbitrary_open_payloads_are_stored_unverified_or_dropped(publications):
    harness = ProtocolHarness()
    node = harness.add_node("node")
    node.engine.put_card(Card("desk", adapter_data={"open": True}))
    context = EngineBridgeContext("open", node.engine, node.storage, None, Path())
    context.put_state("sender/desk", b"")
    bridge = OpenBridge(context, {"url": "mqtt://127.0.0.1:1"})  # It is never run.
    bridge.exposure.add_consent("desk", allow_anyone=False)
    bridge.peers.add_unchecked("far")
    context.set_bridge_state(harness.send(node, "far@open"))
    first_payload = b'{"request_id": 1, "from": "far", "to": "desk", "params": {}}'

    async def publish_all():  # The bridge sets timers, so it needs an event loop.
        for topic, payload in [("hermes/agents/far/desk/msg", first_payload), *publications]:
            recorder = EventRecorder(node)
            bridge.handle_message(topic, payload, False)
            harness.run_for(0.01)
            for message in [*event.messages for event in recorder.list_events(MessagesChanged)]:
                bridge.handle_message_change(message)

    asyncio.run(publish_all())
    node.shut_down(0)
    harness.run_for(0.01)
    received = [r.envelope for r in list_records(node) if r.envelope.sender != "desk"]
    assert received
    assert all(envelope.recipient == "desk" and not envelope.verified for envelope in received)
    assert not list_unread(node, "node")
