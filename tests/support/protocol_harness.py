"""Real engines on a simulated broker with no faults, for tests that arrange each step."""

import itertools
import random

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from conduit.limits import FRAME_BYTES
from conduit.model.cards import Card
from conduit.model.message import SendRequest
from conduit.protocol.delivery.workers import WorkerConfig
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.crypto import FrameKind
from conduit.protocol.wire.keyring import wrap_key
from tests.simulation.invariants import list_records
from tests.simulation.network import Broker, Network
from tests.simulation.node import NodeObserver, SimulatedNode
from tests.simulation.scheduler import EventScheduler

_TABLES = ("records", "messages", "attachment_directories", "dedup_watermarks")


class EventRecorder(NodeObserver):
    """Records a node's events from now on."""

    def __init__(self, node):
        self._events = []
        node.observers.append(self)

    def on_event(self, event):
        self._events.append(event)

    def list_events(self, event_type):
        return [event for event in self._events if isinstance(event, event_type)]


class ProtocolHarness:
    def __init__(self, max_frame=FRAME_BYTES):
        self.scheduler = EventScheduler(random.Random(0))
        self.network = Network(self.scheduler)
        self.broker = Broker("broker", max_frame)
        self._message_numbers = itertools.count()
        self._traffic_keys = {}

    def run_for(self, seconds=0.2):
        self.scheduler.run_for(seconds)

    def add_node(self, name, inviter=None, *, is_guest=False, is_direct=False):
        """Return a node with the agent `desk`, joined to `inviter` if that is given.

        It uses the broker or, with `is_direct`, only a direct link to `inviter`.
        """
        node = SimulatedNode(name, self.network)
        node.engine.put_card(Card("desk"))
        if is_direct:
            link = node.connect_to_node(inviter, self.broker.max_frame)
        else:
            link = node.connect_to_broker(self.broker)
        if inviter:
            assert self.join(node, self.invite(inviter, is_guest=is_guest), link) is None
        return node

    def invite(self, inviter, *, is_guest=False):
        return inviter.engine.create_invitation("", [], ["desk"] if is_guest else [])

    def join(self, node, code, link=None, *, merge=False):
        """Return the error code of the refusal, or None."""
        results = []
        node.join(code, link or node.connect_to_broker(self.broker), results.append, merge)
        self.run_for(1.5)
        return results[0] and results[0].code

    def send(self, node, to, params=b"{}", method="work", sender="desk", **options):
        message_id = f"m{next(self._message_numbers)}"
        return node.engine.send(SendRequest(sender, to, method, params, message_id, **options))

    def serve(self, node, mailbox="bot", card_fields=(), token="", **config_fields):
        """Attach a handler that runs nothing by itself. Return a function that lists its jobs."""
        token = token or mailbox
        node.engine.put_card(Card(mailbox, has_handler=True, **dict(card_fields)))
        node.engine.attach_handler(WorkerConfig(token, mailbox, **config_fields), set())
        self.run_for()
        return lambda: node.engine.list_jobs(token)

    def remove(self, node, other):
        node.engine.remove_node(other.id)
        self.run_for()

    def get_link(self, node):
        return self.broker.subscribers[node.id]

    def set_connected(self, node, is_connected):
        link = self.get_link(node)
        link.outage_count = int(not is_connected)
        link.update_state()

    def list_frames_to(self, node):
        return [frame.data for frame in self.network.captured_frames if frame.to == node.id]

    def count_frames(self, sender, start_time=0.0, min_size=0):
        return sum(
            frame.sender is sender and frame.time >= start_time and len(frame.data) >= min_size
            for frame in self.network.captured_frames
        )

    def deliver(self, node, frame):
        """Give a node any bytes, as its broker could."""
        self.broker.publish(node.id, frame, is_persistent=False)

    def create_static_cipher(self, sender, recipient):
        public_key = get_identity(recipient).public_key
        return get_identity(sender).create_cipher(public_key, self.scheduler.rng.randbytes)

    def encrypt_static_frame(self, sender, recipient, plaintext, kind=FrameKind.HANDSHAKE):
        return self.create_static_cipher(sender, recipient).encrypt_frame(kind, plaintext)

    def encrypt_data_frame(self, sender, recipient, plaintext):
        """Encrypt as `sender`, with a traffic key that the first call offers to `recipient`."""
        get_random_bytes, pair = self.scheduler.rng.randbytes, (sender.id, recipient.engine)
        if pair not in self._traffic_keys:
            cipher = self.create_static_cipher(sender, recipient)
            key_id, secret = get_random_bytes(8), get_random_bytes(32)
            prefix = cipher.get_prefix(FrameKind.DATA) + key_id
            prekey = recipient.engine._keyring.get_current()
            offer = wire.TrafficKeyOffer(key_id, prekey.id, wrap_key(secret, prekey, prefix[2:]))
            self.deliver(recipient, cipher.encrypt_frame(FrameKind.KEY, codec.encode(offer)))
            self._traffic_keys[pair] = (prefix, AESGCM(secret))
        (prefix, key), nonce = self._traffic_keys[pair], get_random_bytes(12)
        return prefix + nonce + key.encrypt(nonce, plaintext, prefix)

    def create_header(self, sender, recipient):
        """Return the header of a fresh frame."""
        own, peer = sender.engine._environment, recipient.engine._environment
        for environment in (own, peer):
            environment.clock.refresh()
        times = (own.clock.now, own.clock.unix_time)
        return wire.Header(own.boot_id, *times, peer.boot_id, peer.clock.now, b"", False, False)

    def create_data_frame(self, sender, recipient, *items):
        plaintext = codec.encode((self.create_header(sender, recipient), items))
        return self.encrypt_data_frame(sender, recipient, plaintext)

    def inject_items(self, sender, recipient, *items):
        """Deliver a fresh, authentic frame with items that `sender`'s engine did not create."""
        self.deliver(recipient, self.create_data_frame(sender, recipient, *items))
        self.run_for()


def get_identity(node):
    return node.engine._membership.identity


def create_request_batch(request_id="injected", sender="desk", recipient="desk"):
    request = wire.Request(request_id, 1, "work", b"{}", 0, 1, 1)
    return wire.RequestBatch(sender, recipient, "", [request])


def dump_storage(node):
    """Return all that a node's storage and attachment files hold."""
    node.storage.apply_commit_log()
    rows = [node.storage.read(f"SELECT * FROM {table}") for table in _TABLES]
    return rows, dict(node.files.contents)


def list_unread(node, mailbox="desk"):
    return list(node.storage.iter_unread_requests(mailbox))


def list_states(node):
    return [record.state for record in list_records(node)]


def list_member_names(node):
    engine = node.engine
    return sorted(map(engine.get_node_name, filter(engine.is_member, engine.list_peer_ids())))
