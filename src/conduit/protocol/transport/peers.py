"""The connections to all peers."""

from collections.abc import Callable
from functools import partial

from conduit.model.message import MessageRecord
from conduit.protocol.environment import Environment
from conduit.protocol.membership.team import Membership
from conduit.protocol.transport.connection import PeerConnection
from conduit.protocol.wire.key_exchange import FrameCipher
from conduit.protocol.wire.keyring import Keyring


class PeerTable:
    """Creates the connections, and tracks which of them have something to send."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        keyring: Keyring,
        on_transmit: Callable[[MessageRecord], None],
        on_restored: Callable[[str], None],
    ) -> None:
        self._environment = environment
        self._membership = membership
        self._keyring = keyring
        self._on_transmit = on_transmit
        self._on_restored = on_restored
        self.connections: dict[str, PeerConnection] = {}
        """The current peers, by node id."""
        self._revoked: dict[str, PeerConnection] = {}
        self._send_pending: dict[str, None] = {}  # An ordered set of node ids.

    @property
    def send_pending_count(self) -> int:
        return len(self._send_pending)

    def is_online(self, node_id: str) -> bool:
        peer = self.connections.get(node_id)
        return peer is not None and peer.path is not None

    def add(self, node_id: str) -> PeerConnection:
        self._revoked.pop(node_id, None)
        peer = self.connections[node_id] = self._create(node_id)
        return peer

    def revoke(self, node_id: str) -> None:
        self._revoked[node_id] = self.connections.pop(node_id)
        self._revoked[node_id].revoke()

    def clear(self) -> None:
        for table in (self.connections, self._revoked, self._send_pending):
            table.clear()

    def find(self, node_id: str) -> PeerConnection | None:
        """Return the connection to a current or a former peer."""
        peer = self.connections.get(node_id) or self._revoked.get(node_id)
        if peer is None and node_id in self._membership.nodes:
            peer = self._revoked[node_id] = self._create(node_id)
            peer.revoke()
        return peer

    def take_send_pending(self) -> PeerConnection | None:
        """Return the connection that has waited longest to be flushed."""
        while self._send_pending:
            node_id = next(iter(self._send_pending))
            del self._send_pending[node_id]
            if peer := self.find(node_id):
                return peer
        return None

    def _create(self, node_id: str) -> PeerConnection:
        environment, key = self._environment, self._membership.nodes[node_id].key
        static = self._membership.identity.create_cipher(key, environment.get_random_bytes)
        assert static, "a key that signed or encrypted something is usable"
        cipher = FrameCipher(environment, self._keyring, static, key, self._on_restored)
        mark_send_pending = partial(self._send_pending.setdefault, node_id)
        return PeerConnection(environment, node_id, cipher, self._on_transmit, mark_send_pending)
