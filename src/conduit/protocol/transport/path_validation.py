"""Proving that a peer can be reached on one particular transport.

A frame's header does not identify the transport that carried it, so a copy of a recent frame is
authentic on any of them. The echo of a random nonce is not: the peer received the challenge.
"""

from conduit.model.transport import Transport
from conduit.protocol.environment import Environment
from conduit.protocol.events import PathValidated
from conduit.protocol.transport.connection import Path, PeerConnection
from conduit.protocol.transport.routing import Router
from conduit.protocol.wire import items as wire


class PathValidator:
    """Sends and answers path challenges. An automatic transport is used only after one."""

    def __init__(self, environment: Environment, router: Router) -> None:
        self._environment = environment
        self._router = router
        self._nonces: dict[Transport, dict[str, bytes]] = {}  # By node id.

    def send_challenge(self, peer: PeerConnection, transport: Transport) -> None:
        peer.enqueue_frame(Path(transport), self._create_challenge(peer, transport))

    def remove_transport(self, transport: Transport) -> None:
        self._nonces.pop(transport, None)

    def handle_challenge(self, peer: PeerConnection, challenge: wire.PathChallenge) -> None:
        path = peer.last_path
        if path and not path.relay_node_id:
            items: list[wire.Item] = [wire.PathResponse(challenge.nonce)]
            if self._router.is_unvalidated(path.transport):
                items.append(self._create_challenge(peer, path.transport))
            peer.enqueue_frame(path, *items)

    def handle_response(self, peer: PeerConnection, response: wire.PathResponse) -> None:
        path = peer.last_path
        if path is None or path.relay_node_id:
            return
        nonces = self._nonces.get(path.transport, {})
        if nonces.get(peer.node_id) == response.nonce:
            del nonces[peer.node_id]
            self._router.confirm_automatic_transport(path.transport, peer.node_id)
            self._environment.emit(PathValidated(peer.node_id, path.transport))
            if peer.path is None:
                peer.restart_probing(0)

    def _create_challenge(self, peer: PeerConnection, transport: Transport) -> wire.PathChallenge:
        nonces = self._nonces.setdefault(transport, {})
        if peer.node_id not in nonces:
            nonces[peer.node_id] = self._environment.get_random_bytes(16)
        return wire.PathChallenge(nonces[peer.node_id])
