"""No frame, authentic or not, makes a node raise, or leaves it unable to start or to work."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from conduit.errors import ConduitError
from conduit.model import states
from conduit.model.cards import Card, Method, create_example
from conduit.model.invitation_code import PREFIX, InvitationCode, parse_invitation_code
from conduit.model.message import ErrorInfo
from conduit.protocol.delivery.workers import WorkerConfig
from conduit.protocol.discovery.profiles import Profile, Routes
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.crypto import FrameKind
from tests.fuzz.arbitrary import (
    JSON_TEXT,
    SCHEMAS,
    choose_biased,
    corrupt_sometimes,
    create_fuzz_settings,
    generate_values,
)
from tests.simulation.files import MemoryAttachmentStorage
from tests.simulation.invariants import list_records
from tests.simulation.node import EPOCH
from tests.support.protocol_harness import (
    ProtocolHarness,
    dump_storage,
    get_identity,
    list_member_names,
    list_unread,
)


class FuzzFixture(ProtocolHarness):
    """A node with messages in progress to and from its peers, whose own engines are cut off."""

    def __init__(self):
        super().__init__(max_frame=4096)
        self.node = node = self.add_node("node")
        self.peers = {"member": self.add_node("member", node)}
        self.peers["guest"] = self.add_node("guest", node, is_guest=True)
        self.peers["host"] = host = self.add_node("host")
        self.join(node, self.invite(host, is_guest=True))
        self.peers["unpaired"] = unpaired = self.add_node("unpaired")
        self.send(self.peers["member"], "desk@node")
        self.send(self.peers["guest"], "desk@node")
        self.run_for(0.05)
        node.engine.create_room("hall", "desk")
        node.engine.attach_handler(WorkerConfig("token", "desk"), set())
        for peer in self.peers.values():
            self.get_link(peer).blackhole_count = 1
        self.sent = [
            self.send(node, "desk@member", attachments=node.files.stage([b"data"]), ttl=1),
            self.send(node, "member@member", b'"%s"' % (b"x" * 9000)),
            self.send(node, "desk@host"),
        ]
        self.secret = self.invite(node).secret
        self.attempt_id = node.engine.begin_join(self.invite(unpaired), "node").request.attempt
        self.run_for(0.01)

    def assert_node_works(self):
        node = self.node
        self.run_for(1.2)
        node.shut_down(0)
        self.run_for(0.01)
        for entry in node.engine.list_directory():
            create_example(entry.card, entry.address)
            for method in entry.card.methods if entry.node else ():
                try:
                    self.send(node, entry.address, method=method)
                except ConduitError as error:
                    assert error.message
        assert self.send(node, "desk@node") in list_unread(node)
        self.run_for(0.01)


SAMPLE = FuzzFixture()  # Every fixture has the same ids, so this one supplies meaningful values.
NODE_IDS = [SAMPLE.node.id, *(peer.id for peer in SAMPLE.peers.values())]
RECORDS = list_records(SAMPLE.node)
MEMBERSHIP = SAMPLE.node.engine._membership
CONNECTIONS = SAMPLE.node.engine._peers.connections.values()
DOWNLOAD_KEYS = ["request/desk/new//0", *(f"answer/desk/{r.envelope.id}/0" for r in RECORDS)]
STATES = st.sampled_from([states.ANSWERED, *states.TRANSITIONS])
HINTS = {
    "sender": ["desk", "desk", "bot@bridge", "room:hall"],
    "parent_id": [record.envelope.id for record in RECORDS],
    "recipients": [["desk"]],
    "recipient": ["desk", "node", "nobody", "room:hall"],
    "id": ["new", *(record.envelope.id for record in RECORDS)],
    "predecessor_id": [""],
    "transfer_id": ["", "0" * 32],
    "hops": [0, 8, 17],
    "digest": sorted({record.envelope.digest for record in RECORDS}),
    "created_at": [EPOCH],
    **dict.fromkeys(("Request.params", "StatusReport.result", "extra"), JSON_TEXT),
    "files": [None, *(MemoryAttachmentStorage().stage([data]).files for data in (b"", b"data"))],
    "history": st.lists(st.tuples(STATES, st.just(EPOCH)), min_size=1, max_size=3),
    "error": [None, ErrorInfo(states.UNCONFIRMED, "")],
    "RequestNack.error": [ErrorInfo("mailbox_full", "")],
    "ReportAck.reports": [
        [(r.row_id, r.inbound.revision, r.envelope.digest)] for r in RECORDS if r.inbound
    ],
    **dict.fromkeys(("Chunk.key", "TransferAbort.key"), DOWNLOAD_KEYS),
    "ChunkAck.key": [*peer.outbox._uploads.uploads for peer in CONNECTIONS],
    **dict.fromkeys(("offset", "total_size"), (0, 4)),
    "data": [b"data"],
    **dict.fromkeys(("to", "node", "node_id"), NODE_IDS),
    "frame": SAMPLE.list_frames_to(SAMPLE.node),
    "versions": st.dictionaries(st.sampled_from(NODE_IDS), st.sampled_from([0, 2**61, 2**63 - 1])),
    "pairings": [[], list(MEMBERSHIP.pairings.values())],
    "retained_pairing_ids": [[], list(MEMBERSHIP.pairings)],
    "secret": [SAMPLE.secret],
    "attempt": [SAMPLE.attempt_id],
    "name": ["unpaired", "desk", "bot@bridge", "node"],
    "attestation": [
        SAMPLE.peers["unpaired"].engine._membership.create_attestation(
            MEMBERSHIP.identity.public_key, "unpaired"
        )
    ],
    "prekey": [peer.engine._keyring.get_current() for peer in SAMPLE.peers.values()],
    "prekey_id": [SAMPLE.node.engine._keyring.get_current().id],
    "Prekey.id": [bytes(8)],
    "methods": generate_values(Method, {"params": SCHEMAS}).map(lambda method: {"work": method}),
    "broker_ids": [[], ["broker"], NODE_IDS],
    "direct_peer_ids": [[], NODE_IDS],
}


def generate_items_about(record):
    """Return a strategy for items that name a stored message, which chance would seldom do."""
    envelope = record.envelope
    hints = HINTS | {"sender": ["desk"], "id": [envelope.id], "digest": [envelope.digest]}
    if record.source_node_id:
        return generate_values(wire.Cancel | wire.RequestBatch, hints)
    return generate_values(wire.StatusReport, hints).map(lambda report: wire.ReportBatch([report]))


CARDS = generate_values(Card, HINTS).map(msgspec.json.encode)
PROFILE_ENTRIES = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(("card/desk", "card/bot@bridge", "card/", "room/hall", "guests"), CARDS),
        "routes": generate_values(Routes, HINTS).map(msgspec.json.encode),
        "prekey": generate_values(wire.Prekey, HINTS).map(codec.encode),
    },
)
DATA_ITEMS = generate_values(codec.DataItem, HINTS)
ITEMS_BY_RECORD = {record: generate_items_about(record) for record in RECORDS}
HEADERS = generate_values(wire.Header, {})
STATIC_KEY_ITEMS = generate_values(codec.StaticKeyItem, HINTS).map(codec.encode)


@st.composite
def generate_item(draw, sender):
    kind = draw(st.sampled_from(["any", "any", "related", "related", "fragmented", "profile"]))
    if kind == "profile":
        entries, version = draw(PROFILE_ENTRIES), draw(st.sampled_from([2**50, 2**63 - 1]))
        body = Profile().get_signed_body(version, entries)
        signature = get_identity(sender).sign(b"conduit profile 2", body)
        return wire.ProfileUpdate(sender.id, version, 0, entries, signature)
    own_items = [
        items
        for record, items in ITEMS_BY_RECORD.items()
        if sender.id in (record.source_node_id, record.destination_node_id)
    ]
    related_items = choose_biased(st.one_of(own_items), st.one_of(*ITEMS_BY_RECORD.values()))
    item = draw(DATA_ITEMS if kind == "any" else related_items)
    if kind == "fragmented":
        return wire.Chunk("fragment", 0, len(data := codec.encode(item)), data)
    return item


@create_fuzz_settings(50)
@given(st.sampled_from(["member", "member", "guest", "host"]), st.data())
def test_arbitrary_items_from_a_peer_leave_the_node_working(role, data):
    fixture = FuzzFixture()
    node, peer = fixture.node, fixture.peers[role]
    unrelated = [message for message in fixture.sent if message.destination_node_id != peer.id]
    for _ in range(data.draw(st.integers(1, 4))):
        headers = choose_biased(st.just(fixture.create_header(peer, node)), HEADERS)
        frames = st.tuples(headers, st.lists(generate_item(peer), min_size=1, max_size=4))
        plaintext = data.draw(corrupt_sometimes(frames.map(codec.encode)))
        fixture.deliver(node, fixture.encrypt_data_frame(peer, node, plaintext))
        fixture.run_for(data.draw(st.sampled_from([0, 0.03])))
    assert not any(states.has_reached(message.state, states.DELIVERED) for message in unrelated)
    if role != "member":
        assert list_member_names(node) == ["member"]
        assert not list_unread(node, "node")
    fixture.assert_node_works()


@create_fuzz_settings(40)
@given(
    st.sampled_from(sorted(SAMPLE.peers)),
    st.lists(corrupt_sometimes(STATIC_KEY_ITEMS), min_size=1, max_size=3),
)
def test_arbitrary_handshake_and_key_frames_leave_the_node_working(role, plaintexts):
    fixture = FuzzFixture()
    node, peer = fixture.node, fixture.peers[role]
    for plaintext in plaintexts:
        for kind in (FrameKind.HANDSHAKE, FrameKind.KEY):
            fixture.deliver(node, fixture.encrypt_static_frame(peer, node, plaintext, kind))
    fixture.assert_node_works()


@create_fuzz_settings(200)
@given(st.sampled_from(HINTS["frame"]), st.integers(0, 100), st.binary(max_size=200))
def test_unauthenticated_bytes_change_nothing(frame, prefix_length, suffix):
    before = dump_storage(SAMPLE.node)
    if (altered := frame[:prefix_length] + suffix) != frame:
        SAMPLE.deliver(SAMPLE.node, altered)
    assert dump_storage(SAMPLE.node) == before


@create_fuzz_settings(200)
@given(generate_values(InvitationCode, {}), st.data())
def test_invitation_code_is_parsed_exactly_or_refused(code, data):
    assert parse_invitation_code(f" '{str(code).upper()}'\n") == code
    noise = st.text().map(lambda text: (PREFIX + text).encode())
    text = data.draw(corrupt_sometimes(st.just(str(code).encode())) | noise)
    try:
        assert parse_invitation_code(text.decode(errors="replace")) == code
    except ConduitError as error:
        assert error.code in ("invalid_code", "mangled_code")
