"""Choosing the path of a frame.

Messages follow the path on which the peer was last heard. While a peer is silent, probes try every
path that the team's profiles suggest. A frame is never copied on its way, so loops add no traffic.
"""

from collections import defaultdict

from conduit import limits
from conduit.model.transport import Transport
from conduit.protocol.discovery.profiles import ProfileStore
from conduit.protocol.membership.team import Membership, Role
from conduit.protocol.storage import RecordKind, Storage
from conduit.protocol.transport.connection import Path, PeerConnection
from conduit.protocol.transport.peers import PeerTable

_MAX_RELAYS_TRIED = 3
_RELAY_OVERHEAD_BYTES = 400


class Router:
    """Knows this node's open transports, and the team's topology from its profiles."""

    def __init__(
        self, storage: Storage, membership: Membership, profiles: ProfileStore, peers: PeerTable
    ) -> None:
        self._storage = storage
        self._membership = membership
        self._profiles = profiles
        self._peers = peers
        # With the id of the node at the remote end, once that is known.
        self._point_to_point: dict[Transport, str] = {}
        self._broker_transports: dict[Transport, str] = {}  # With the broker's id.
        self.automatic_transports: set[Transport] = set()
        """The direct paths that nodes find by themselves. No profile lists them as links."""
        self.broker_ids: list[str] = []
        self.direct_peer_ids = set(storage.get_records(RecordKind.DIRECT_PEER))
        self.frame_limit = limits.FRAME_BYTES
        self.revision = 0
        """Increases when one of the three attributes above changes."""
        self._distances: dict[str, dict[str, int]] = {}
        self._distances_revision: tuple[int, int] | None = None

    def set_brokers(self, broker_ids: list[str]) -> None:
        """Set the brokers that this node is configured to use, connected or not."""
        self.broker_ids = sorted(broker_ids)
        self.revision += 1

    def set_direct_peer(self, node_id: str, is_direct: bool) -> None:
        if is_direct != (node_id in self.direct_peer_ids):
            self.direct_peer_ids ^= {node_id}
            self._storage.put_record(RecordKind.DIRECT_PEER, node_id, b"" if is_direct else None)
            self.revision += 1

    def add_transport(self, transport: Transport, endpoint_id: str) -> None:
        """`endpoint_id` is a broker's id, the id of the expected remote node, or empty."""
        table = self._broker_transports if transport.shared else self._point_to_point
        table[transport] = endpoint_id
        if transport.max_frame < self.frame_limit:
            self.frame_limit = transport.max_frame
            self.revision += 1

    def add_automatic_transport(self, transport: Transport) -> None:
        self.automatic_transports.add(transport)

    def is_unvalidated(self, transport: Transport) -> bool:
        return transport in self.automatic_transports and transport not in self._point_to_point

    def confirm_automatic_transport(self, transport: Transport, node_id: str) -> None:
        if self.is_unvalidated(transport):
            self._point_to_point[transport] = node_id

    def remove_transport(self, transport: Transport) -> None:
        self.automatic_transports.discard(transport)
        self._broker_transports.pop(transport, None)
        self._point_to_point.pop(transport, None)

    def is_open(self, path: Path) -> bool:
        if path.relay_node_id:
            return self._get_relay_transport(path.relay_node_id) is not None
        return path.transport in self._broker_transports or path.transport in self._point_to_point

    def record_direct_path(self, node_id: str, transport: Transport) -> None:
        """Note that `node_id` was heard on `transport`, with no relay."""
        if transport in self.automatic_transports:
            return
        if transport in self._point_to_point:
            self._point_to_point[transport] = node_id
            self.set_direct_peer(node_id, True)
        elif broker_ids := self._profiles.get_routes(node_id).broker_ids:
            # Two spellings of one broker's address look like two brokers, until this shows a path.
            broker_id = self._broker_transports.get(transport)
            if broker_id not in broker_ids:
                self.set_direct_peer(node_id, True)

    def get_best_path(self, peer: PeerConnection, avoided_relay_id: str = "") -> Path | None:
        """Return the live path, or else the one most likely to hold a frame for `peer`."""
        if peer.path and (not avoided_relay_id or peer.path.relay_node_id != avoided_relay_id):
            return peer.path
        paths = self._list_direct_paths(peer) or self._list_relayed_paths(peer, avoided_relay_id)
        return paths[0] if paths else None

    def list_paths(self, peer: PeerConnection) -> list[Path]:
        """Return every path to probe."""
        paths = self._list_direct_paths(peer)
        paths += [*map(Path, self._broker_transports), *self._list_relayed_paths(peer)]
        if peer.last_path and self.is_open(peer.last_path):
            paths.append(peer.last_path)
        return list(dict.fromkeys(paths))

    def get_max_frame_size(self, path: Path) -> int:
        if not path.relay_node_id:
            return path.transport.max_frame
        routes = map(self._profiles.get_routes, self._membership.member_ids)
        team_limit = min(self.frame_limit, *(route.frame_limit for route in routes))
        return max(team_limit, 2 * limits.KIB) - _RELAY_OVERHEAD_BYTES

    def has_route(self, node_id: str, without_node_id: str = "") -> bool:
        """Return whether some chain of configured links, up or not, leads to `node_id`."""
        if self._membership.nodes[node_id].role != Role.MEMBER:
            return bool(self.broker_ids) or node_id in self.direct_peer_ids
        if without_node_id:
            distances = self._compute_distances(node_id, without_node_id)
        else:
            distances = self._get_distances(node_id)
        return self._membership.identity.node_id in distances

    def _get_relay_transport(self, node_id: str) -> Transport | None:
        """Only a peer that is online on a direct path can be the first relay."""
        peer = self._peers.connections.get(node_id)
        return peer.path.transport if peer and peer.path and not peer.path.relay_node_id else None

    def _list_direct_paths(self, peer: PeerConnection) -> list[Path]:
        routes = self._profiles.get_routes(peer.node_id)
        transports = [
            transport
            for transport, node_id in reversed(self._point_to_point.items())
            if node_id == peer.node_id
        ]
        # A non-member's profile shows no links, and a new member has no profile yet.
        is_unknown = not (
            routes.broker_ids or routes.direct_peer_ids or peer.node_id in self.direct_peer_ids
        )
        transports += [
            transport
            for transport, broker_id in self._broker_transports.items()
            if is_unknown or broker_id in routes.broker_ids
        ]
        return list(map(Path, transports))

    def _list_relayed_paths(self, peer: PeerConnection, avoided_relay_id: str = "") -> list[Path]:
        peer_broker_ids = self._profiles.get_routes(peer.node_id).broker_ids
        paths = []
        for node_id in self._get_distances(peer.node_id):  # Nearest first.
            transport = self._get_relay_transport(node_id)
            if transport is None or node_id in (peer.node_id, avoided_relay_id):
                continue
            # A node whose only link is a broker that both ends use adds no path.
            routes = self._profiles.get_routes(node_id)
            has_other_links = routes.direct_peer_ids or len(routes.broker_ids) > 1
            if has_other_links or self._broker_transports.get(transport) not in peer_broker_ids:
                paths.append(Path(transport, node_id))
        return paths[:_MAX_RELAYS_TRIED]

    def _get_distances(self, destination_id: str) -> dict[str, int]:
        revision = (self._membership.revision, self._profiles.routes_revision)
        if revision != self._distances_revision:
            self._distances_revision, self._distances = revision, {}
        if destination_id not in self._distances:
            self._distances[destination_id] = self._compute_distances(destination_id)
        return self._distances[destination_id]

    def _compute_distances(self, destination_id: str, without_node_id: str = "") -> dict[str, int]:
        """Return each member's hop count to `destination_id`, never passing through this node."""
        own_id, member_ids = self._membership.identity.node_id, self._membership.member_ids
        linked_to: dict[str, list[str]] = defaultdict(list)  # By node id or broker id.
        for node_id in (own_id, *member_ids):
            routes = self._profiles.get_routes(node_id)
            if node_id != without_node_id:
                for endpoint_id in (*routes.direct_peer_ids, *routes.broker_ids):
                    linked_to[endpoint_id].append(node_id)
        distances = {destination_id: 0}
        frontier = [destination_id] if destination_id in member_ids else []
        for node_id in frontier:
            endpoint_ids = sorted({node_id, *self._profiles.get_routes(node_id).broker_ids})
            for other_id in [*linked_to.pop(endpoint_id, ()) for endpoint_id in endpoint_ids]:
                if other_id not in distances:
                    distances[other_id] = distances[node_id] + 1
                    if other_id != own_id:
                        frontier.append(other_id)
        return distances
