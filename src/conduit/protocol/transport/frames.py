"""Packing each peer's pending items into encrypted frames."""

from collections.abc import Callable
from functools import partial

from conduit.model.message import MessageRecord
from conduit.protocol.discovery.profiles import ProfileStore
from conduit.protocol.environment import Environment
from conduit.protocol.events import OutboundFrame
from conduit.protocol.membership.team import Membership
from conduit.protocol.transport.connection import Path, PeerConnection, PeerState
from conduit.protocol.transport.outbox import OutboundItem
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.transport.routing import Router
from conduit.protocol.transport.window import MIN_RETRANSMIT_SECONDS
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.key_exchange import DATA_FRAME_OVERHEAD

_FRAME_OVERHEAD_BYTES = DATA_FRAME_OVERHEAD + 80  # With the header.
_MAX_FORWARD_TOKENS = 2048

type _HeldRequests = list[MessageRecord] | None
"""Unless None, a broker or relay is asked to hold the frame, which carries these requests."""


class FrameBuilder:
    """Turns what the connections have queued into frames, once in each step."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        profiles: ProfileStore,
        peers: PeerTable,
        router: Router,
        on_accepted: Callable[[list[MessageRecord]], None],
    ) -> None:
        """`on_accepted` is called with requests that a broker or a relay has acknowledged."""
        self._environment = environment
        self._membership = membership
        self._profiles = profiles
        self._peers = peers
        self._router = router
        self._on_accepted = on_accepted
        self._forwarded: dict[int, list[MessageRecord]] = {}  # By `Forward.token`.
        self._early_frames: list[OutboundFrame] = []
        self._frames: list[OutboundFrame] = []

    def flush_peers(self) -> None:
        while peer := self._peers.take_send_pending():
            self._flush_peer(peer)

    def take_frames(self) -> tuple[list[OutboundFrame], list[OutboundFrame]]:
        """Return the frames that may leave before the commit, and those that may not."""
        frames = self._early_frames, self._frames
        self._early_frames, self._frames = [], []
        return frames

    def add_frame(self, frame: OutboundFrame) -> None:
        """Send a frame that is already encrypted, after the commit."""
        self._frames.append(frame)

    def handle_forward_ack(self, ack: wire.ForwardAck) -> None:
        self._on_accepted(self._forwarded.pop(ack.token, []))

    def send_forward(self, next_hop: PeerConnection, item: wire.Forward, is_early: bool) -> None:
        """Send `item` to `next_hop`, if a direct path leads there."""
        path = self._router.get_best_path(next_hop)
        if path is None or path.relay_node_id:
            return
        data = codec.encode(item)
        if len(data) + _FRAME_OVERHEAD_BYTES > path.transport.max_frame:
            next_hop.enqueue_items(item)
        else:
            is_held = item.store_and_forward and next_hop.path is None
            self._send_data(next_hop, path, [data], [] if is_held else None, is_early)

    def _flush_peer(self, peer: PeerConnection) -> None:
        for path, rejected_key_id in peer.dequeue_announcements().items():
            frame = peer.cipher.create_announcement(rejected_key_id)
            self._route(peer, path, frame, None if peer.path else [])
        if peer.state != PeerState.REVOKED:
            best_path = peer.path or self._router.get_best_path(peer)
            has_sent = False
            if best_path and peer.cipher.prepare_send_key():
                has_sent = self._send_items(peer, best_path)
            else:
                peer.dequeue_control_items(1)
            if peer.take_keepalive(has_sent_frame=has_sent):
                for path in [peer.path] if peer.path else self._router.list_paths(peer):
                    self._send_data(peer, path, [])
        for path, items in peer.dequeue_frames():
            self._send_data(peer, path, list(map(codec.encode, items)))

    def _send_items(self, peer: PeerConnection, path: Path) -> bool:
        """Return whether anything was sent."""
        outbox, clock = peer.outbox, self._environment.clock
        max_size = self._router.get_max_frame_size(path) - _FRAME_OVERHEAD_BYTES
        control_items = []
        for data in map(codec.encode, peer.dequeue_control_items(max_size)):
            if len(data) > max_size:
                outbox.enqueue_large_control_item(data)
            else:
                control_items.append(data)
        is_member = self._membership.is_member(peer.node_id)
        outbox.apply_congestion_limits(max_size, is_online=peer.path is not None)
        reports, can_be_early = outbox.dequeue_reports(max_size, is_member=is_member)
        # Two machines with one key would each run a share of the requests, and some of them twice.
        items = outbox.dequeue_items(max_size, include_requests=not peer.liveness.is_cloned)
        has_reliable_items = bool(reports or items)
        if has_reliable_items:
            clock.schedule_timer(clock.now + MIN_RETRANSMIT_SECONDS)
        # While the peer responds, its reports make a broker's acknowledgements redundant.
        is_held = not peer.path or (has_reliable_items and outbox.timer.retransmit_count > 0)
        if can_be_early and not is_held:
            self._pack(peer, path, max_size, [], reports, is_held=False, is_early=True)
        else:
            items = reports + items
        self._pack(peer, path, max_size, control_items, items, is_held=is_held, is_early=False)
        return has_reliable_items or bool(control_items)

    def _pack(
        self,
        peer: PeerConnection,
        path: Path,
        max_size: int,
        control_items: list[bytes],
        items: list[OutboundItem],
        *,
        is_held: bool,
        is_early: bool,
    ) -> None:
        """Send the items in order, in as few frames as `max_size` allows."""
        parts: list[bytes] = []
        requests: list[MessageRecord] = []
        size, last_params = 0, None
        entries: list[tuple[bytes | wire.Item, list[MessageRecord]]] = [
            *((data, []) for data in control_items),
            *items,
        ]
        for item, messages in entries:
            data = full_data = item if isinstance(item, bytes) else codec.encode(item)
            params = None
            if isinstance(item, wire.RequestBatch):
                params = item.requests[-1].params
                if item.requests[0].params == last_params:
                    item.requests[0].params = None  # A broadcast carries its params once a frame.
                    data = codec.encode(item)
            if parts and size + len(data) > max_size:
                self._send_data(peer, path, parts, requests if is_held else None, is_early)
                parts, requests, size, data, last_params = [], [], 0, full_data, None
            parts.append(data)
            requests += messages
            size += len(data)
            last_params = params or last_params
        if parts:
            self._send_data(peer, path, parts, requests if is_held else None, is_early)

    def _send_data(
        self,
        peer: PeerConnection,
        path: Path,
        encoded_items: list[bytes],
        held: _HeldRequests = None,
        is_early: bool = False,
    ) -> None:
        """Send one data frame. Without the peer's prekey, request that instead."""
        offer_frame = peer.cipher.prepare_send_key()
        if offer_frame is None:
            self._route(peer, path, peer.cipher.create_announcement(), None)
            return
        if peer.take_key_offer(offer_frame, path, is_held=held is not None):
            self._route(peer, path, offer_frame, None if held is None else [], is_early)
        clock, is_revoked = self._environment.clock, peer.state == PeerState.REVOKED
        header = wire.Header(
            self._environment.boot_id,
            clock.now,
            clock.unix_time,
            *peer.liveness.get_echo(),
            b"" if is_revoked else self._profiles.get_sync_digest(peer.node_id),
            peer.path is None,
            peer.liveness.is_cloned,
        )
        frame = peer.cipher.encrypt_frame(codec.encode_frame(header, encoded_items))
        self._route(peer, path, frame, held, is_early)

    def _route(
        self,
        peer: PeerConnection,
        path: Path,
        frame: bytes,
        held: _HeldRequests,
        is_early: bool = False,
    ) -> None:
        if not path.relay_node_id:
            if len(frame) <= path.transport.max_frame:
                on_accepted = None if held is None else partial(self._on_accepted, held)
                frames = self._early_frames if is_early else self._frames
                frames.append(OutboundFrame(path.transport, peer.node_id, frame, on_accepted))
        elif relay := self._peers.connections.get(path.relay_node_id):
            token = 0
            if held:
                token = self._environment.get_random_id()
                self._forwarded[token] = held
                if len(self._forwarded) > _MAX_FORWARD_TOKENS:
                    del self._forwarded[next(iter(self._forwarded))]
            item = wire.Forward(peer.node_id, 0, held is not None, token, frame)
            self.send_forward(relay, item, is_early)
