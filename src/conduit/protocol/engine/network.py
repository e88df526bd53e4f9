"""The engine's interface for transports, frames and the state of peers."""

import math
from hashlib import blake2b
from typing import Literal

from msgspec import Struct

from conduit.model.transport import Transport
from conduit.protocol.engine.parts import EngineParts
from conduit.protocol.transport.connection import Path
from conduit.protocol.wire.items import Disconnect, Ping


class PeerStatus(Struct, frozen=True):
    """A snapshot of what this node knows about one peer."""

    node_id: str
    name: str
    role: str
    path: Path | None  # None while it is offline.
    is_synchronized: bool  # It has the same membership records and profiles.
    is_cloned: bool
    protocol_version: int | None  # None if it was never heard.
    rtt: float
    unix_offset: float  # Its system clock minus this node's.
    silent_seconds: float  # Since it last provably ran.
    direct_peer_ids: list[str]

    @property
    def path_kind(self) -> Literal["direct", "broker", "relay"] | None:
        if self.path is None:
            return None
        if self.path.relay_node_id:
            return "relay"
        return "broker" if self.path.transport.shared else "direct"


class NetworkInterface(EngineParts):
    """A transport is added when it connects, and removed when it closes."""

    def set_brokers(self, broker_ids: list[str]) -> None:
        """Set the brokers that this node is configured to use, connected or not."""
        self._environment.begin_command()
        self._router.set_brokers(broker_ids)

    def add_transport(self, transport: Transport, endpoint_id: str = "") -> None:
        """`endpoint_id` is a broker's id, or the id of the node expected at the remote end."""
        self._environment.begin_command()
        self._monitor.add_transport(transport, endpoint_id)

    def add_automatic_transport(self, transport: Transport) -> None:
        """Add a direct connection that takes only members' frames, and needs `validate_path`."""
        self._router.add_automatic_transport(transport)

    def validate_path(self, node_id: str, transport: Transport) -> None:
        """Challenge a peer on `transport`. `PathValidated` is emitted if it responds there."""
        if peer := self._peers.connections.get(node_id):
            self._environment.begin_command()
            self._path_validator.send_challenge(peer, transport)

    def set_profile_entry(self, key: str, value: bytes | None) -> None:
        """Publish `value` to the members in this node's signed profile. None withdraws it."""
        if self.get_profile_entry(self._membership.identity.node_id, key) != value:
            self._environment.begin_command()
            self._synchronizer.publish_entries({key: value})

    def remove_transport(self, transport: Transport) -> None:
        self._environment.begin_command()
        self._path_validator.remove_transport(transport)
        self._monitor.remove_transport(transport)

    def remove_direct_link(self, node_id: str) -> None:
        """The last point-to-point link to `node_id` was removed from the configuration."""
        self._environment.begin_command()
        self._router.set_direct_peer(node_id, False)

    def receive_frame(self, transport: Transport, frame: bytes) -> None:
        is_automatic = transport in self._router.automatic_transports
        if is_automatic and not self._frame_handler.is_from_member(frame):
            return
        self._environment.begin_command()
        self._frame_handler.receive_frame(frame, Path(transport))

    def ping(self, node_id: str) -> None:
        self._environment.begin_command()
        self._peers.connections[node_id].enqueue_items(Ping())

    def handle_resume(self) -> None:
        """The machine was suspended, so what this node knew of its peers is stale."""
        self._environment.begin_command()
        self._environment.renew_boot_id()
        for peer in self._peers.connections.values():
            self._monitor.mark_offline(peer)
        self._environment.clock.schedule_timer(-math.inf)

    def disconnect_peers(self) -> None:
        """Send what was delayed, and then tell the online peers that this node is stopping."""
        self._environment.begin_command()
        self._storage.require_sync()
        peers = list(self._peers.connections.values())
        for peer in peers:
            peer.outbox.handle_timer(math.inf)
            peer.mark_send_pending()
        self._frames.flush_peers()
        # Relays last, since they have the other notices to forward.
        for peer in sorted(peers, key=lambda peer: not (peer.path and peer.path.relay_node_id)):
            if peer.path:
                peer.enqueue_frame(peer.path, Disconnect())

    @property
    def is_cloned(self) -> bool:
        """Whether a peer recently said that another machine has this node's key."""
        return self._monitor.is_cloned

    @property
    def send_pending_count(self) -> int:
        """The number of peers to which the next step will send."""
        return self._peers.send_pending_count

    @property
    def network_revision(self) -> int:
        """Increases when a profile, a link, the team or a peer's availability changes."""
        parts = (self._profiles, self._router, self._membership, self._monitor)
        return sum(part.revision for part in parts)

    def get_profile_entry(self, node_id: str, key: str) -> bytes | None:
        return self._profiles.get_profile(node_id).entries.get(key)

    def derive_secret(self, purpose: bytes) -> bytes:
        """Return 32 bytes that only this identity can compute. Ed25519 is deterministic."""
        signature = self._membership.identity.sign(b"conduit secret 1", purpose)
        return blake2b(signature, digest_size=32).digest()

    def list_member_ids(self) -> list[str]:
        return list(self._membership.member_ids)

    def list_team_broker_ids(self) -> set[str]:
        routes = map(self._profiles.get_routes, self._membership.member_ids)
        return {*self._router.broker_ids, *(id for route in routes for id in route.broker_ids)}

    def list_broker_peer_ids(self) -> list[str]:
        """Return the peers that may depend on a broker, as opposed to only on their own links."""

        def may_use_broker(node_id: str) -> bool:
            routes = self._profiles.get_routes(node_id)
            has_link = routes.direct_peer_ids or node_id in self._router.direct_peer_ids
            return bool(routes.broker_ids) or not has_link

        return list(filter(may_use_broker, self._peers.connections))

    def is_node_online(self, node_id: str) -> bool:
        return not node_id or self._peers.is_online(node_id)

    def is_synchronized(self, node_id: str) -> bool:
        return self._synchronizer.is_synchronized(node_id)

    def has_route(self, node_id: str) -> bool:
        """Return whether some chain of configured links, up or not, leads to a peer."""
        return self._router.has_route(node_id)

    def list_peer_ids(self) -> list[str]:
        return list(self._peers.connections)

    def list_paths(self, node_id: str) -> list[Path]:
        """Return a peer's path or, while it is offline, the paths that are being probed."""
        peer = self._peers.connections[node_id]
        return [peer.path] if peer.path else self._router.list_paths(peer)

    def get_peer_status(self, node_id: str) -> PeerStatus | None:
        """Return None unless `node_id` is a current peer."""
        peer = self._peers.connections.get(node_id)
        if peer is None:
            return None
        node, liveness = self._membership.nodes[node_id], peer.liveness
        return PeerStatus(
            node_id,
            node.name,
            node.role,
            peer.path,
            self._synchronizer.is_synchronized(node_id),
            liveness.is_cloned,
            peer.cipher.protocol_version,
            liveness.rtt,
            liveness.unix_offset,
            self._environment.clock.now - liveness.alive_at,
            self._profiles.get_routes(node_id).direct_peer_ids,
        )
