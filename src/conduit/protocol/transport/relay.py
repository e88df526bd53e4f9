"""Carrying frames between members that share no link. A relay cannot decrypt them."""

from collections import defaultdict

from conduit import limits
from conduit.protocol.membership.team import Membership
from conduit.protocol.transport.connection import Path, PeerConnection
from conduit.protocol.transport.frames import FrameBuilder
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.transport.routing import Router
from conduit.protocol.wire.items import Forward, ForwardAck

_MAX_HOPS = 8
_MAX_SPOOLED_FRAMES = 500
_MAX_SPOOLED_BYTES = 8 * limits.MIB


class Relay:
    """Forwards members' frames, and holds some in memory for a destination with no path."""

    def __init__(
        self, membership: Membership, peers: PeerTable, router: Router, frames: FrameBuilder
    ) -> None:
        self._membership = membership
        self._peers = peers
        self._router = router
        self._frames = frames
        self._spools: dict[str, list[Forward]] = defaultdict(list)

    def forward(self, source: PeerConnection, item: Forward) -> None:
        destination = self._peers.connections.get(item.to)
        if not (destination and self._membership.is_member(item.to)) or item.hops >= _MAX_HOPS:
            return
        onward = Forward(item.to, item.hops + 1, item.store_and_forward, 0, item.frame)
        if path := self._router.get_best_path(destination, avoided_relay_id=source.node_id):
            self._send(destination, path, onward)
        elif not (item.store_and_forward and self._spool(onward)):
            return
        if item.token:
            source.enqueue_items(ForwardAck(item.token))

    def release_spool(self, destination: PeerConnection) -> None:
        if destination.path:
            for item in self._spools.pop(destination.node_id, ()):
                self._send(destination, destination.path, item)

    def _send(self, destination: PeerConnection, path: Path, item: Forward) -> None:
        next_hop = self._peers.connections[path.relay_node_id or destination.node_id]
        self._frames.send_forward(next_hop, item, is_early=False)

    def _spool(self, item: Forward) -> bool:
        spool = self._spools[item.to]
        size = sum(len(held.frame) for held in spool) + len(item.frame)
        if len(spool) >= _MAX_SPOOLED_FRAMES or size > _MAX_SPOOLED_BYTES:
            return False
        spool.append(item)
        return True
