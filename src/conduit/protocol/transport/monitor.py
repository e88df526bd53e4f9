"""Moving peers between online and offline, which can affect the peers that they relay for."""

import math

from conduit.model.transport import Transport
from conduit.protocol.environment import Environment
from conduit.protocol.transport.connection import Path, PeerConnection
from conduit.protocol.transport.liveness import KEEPALIVE_SECONDS
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.transport.relay import Relay
from conduit.protocol.transport.routing import Router
from conduit.protocol.transport.window import ACK_DELAY_SECONDS
from conduit.protocol.wire.items import Header


class PeerMonitor:
    """Keeps each connection's path consistent with the open transports and the other peers."""

    def __init__(
        self, environment: Environment, peers: PeerTable, router: Router, relay: Relay
    ) -> None:
        self._clock = environment.clock
        self._peers = peers
        self._router = router
        self._relay = relay
        self._cloned_until = -math.inf
        self.revision = 0
        """Increases when a peer comes online or goes offline, or a transport opens or closes."""

    @property
    def is_cloned(self) -> bool:
        """Whether a peer recently said that another machine has this node's key."""
        return self._cloned_until > self._clock.now

    def handle_fresh_frame(self, peer: PeerConnection, header: Header, path: Path) -> bool:
        """Update `peer`'s path. Return whether it has just come online or restarted."""
        if header.duplicate_identity:
            self._cloned_until = self._clock.now + 3 * KEEPALIVE_SECONDS
        is_new_path = (
            path != peer.path and self._router.is_open(path) and peer.prefers_path(path, header)
        )
        is_send_path = is_new_path or path == peer.path
        has_returned = peer.record_fresh_frame(header, path if is_send_path else None)
        if is_new_path and path.relay_node_id:
            self.drop_broken_paths()  # It can no longer be a first relay.
        elif is_new_path:
            self._router.record_direct_path(peer.node_id, path.transport)
        if has_returned:
            self.revision += 1
            self._relay.release_spool(peer)
            if peer.path and not peer.path.relay_node_id:  # It may be a relay that others lacked.
                self.probe_offline_peers()
        return has_returned

    def add_transport(self, transport: Transport, endpoint_id: str) -> None:
        self.revision += 1
        self._router.add_transport(transport, endpoint_id)
        for peer in self._peers.connections.values():
            if peer.path is None or peer.path.relay_node_id or peer.node_id == endpoint_id:
                peer.outbox.requeue_inflight()
                self.mark_offline(peer)

    def remove_transport(self, transport: Transport) -> None:
        self.revision += 1
        self._router.remove_transport(transport)
        self.drop_broken_paths()

    def drop_broken_paths(self) -> None:
        for peer in self._peers.connections.values():
            if peer.path and not self._router.is_open(peer.path):
                self.mark_offline(peer)

    def probe_offline_peers(self) -> None:
        """Something changed that may offer a path to the peers that are silent."""
        for peer in self._peers.connections.values():
            if peer.path is None:
                peer.restart_probing(ACK_DELAY_SECONDS)

    def mark_offline(self, peer: PeerConnection, path_hint: Path | None = None) -> None:
        was_online = peer.path is not None
        peer.mark_offline(path_hint)
        if was_online:
            self.revision += 1
            self.drop_broken_paths()

    def handle_timer(self) -> None:
        for peer in self._peers.connections.values():
            if not peer.handle_timer():
                self.mark_offline(peer)
