"""Carrying out a change of membership: connections open and close, and messages end."""

import math

import msgspec

from conduit.errors import ErrorCode
from conduit.model.cards import Card
from conduit.model.transport import Transport
from conduit.protocol.delivery.receiver import Receiver
from conduit.protocol.delivery.sender import Sender
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.discovery.profiles import GUESTS_KEY, Guest
from conduit.protocol.discovery.registry import Registry
from conduit.protocol.environment import Environment
from conduit.protocol.events import IdentityReset
from conduit.protocol.gossip.synchronizer import Synchronizer
from conduit.protocol.membership.handshake import JoinHandshake
from conduit.protocol.membership.team import Membership, Role
from conduit.protocol.transport.connection import Path, PeerConnection
from conduit.protocol.transport.monitor import PeerMonitor
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.transport.routing import Router
from conduit.protocol.wire import items as wire

_REVOCATION_INTERVAL_SECONDS = 1.0


class TeamCoordinator:
    """Keeps the peer connections and the unfinished messages consistent with `Membership`."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        handshake: JoinHandshake,
        registry: Registry,
        peers: PeerTable,
        router: Router,
        monitor: PeerMonitor,
        synchronizer: Synchronizer,
        state_machine: MessageStateMachine,
        sender: Sender,
        receiver: Receiver,
    ) -> None:
        self._environment = environment
        self._membership = membership
        self._handshake = handshake
        self._registry = registry
        self._peers = peers
        self._router = router
        self._monitor = monitor
        self._synchronizer = synchronizer
        self._state_machine = state_machine
        self._sender = sender
        self._receiver = receiver
        self._revocation_sent_at: dict[str, float] = {}
        self.restart_required = False
        """The identity was reset, so this engine must send and accept nothing more."""

    def update_peers(self, removal_reason: str = "") -> None:
        """Open and close connections. `removal_reason` overrides the error of failed messages."""
        for node_id, node in self._membership.nodes.items():
            peer = self._peers.connections.get(node_id)
            if node.role == Role.FORMER and peer:
                self._remove_peer(peer, removal_reason)
            elif node.role != Role.FORMER and not peer:
                self._monitor.mark_offline(self._peers.add(node_id))
        self._publish_guests()

    def handle_timer(self) -> None:
        """Remove the guests whose access has expired."""
        clock = self._environment.clock
        for node_id, node in list(self._membership.nodes.items()):
            if node.role == Role.GUEST and node.expires_at:
                if node.expires_at <= clock.now:
                    self.remove_node(node_id)
                else:
                    clock.schedule_timer(node.expires_at)

    def _publish_guests(self) -> None:
        clock = self._environment.clock
        guests = [
            Guest(
                node_id,
                node.name,
                node.agents,
                round(node.expires_at - clock.now + clock.unix_time) if node.expires_at else None,
            )
            for node_id, node in self._membership.nodes.items()
            if node.role == Role.GUEST
        ]
        self._synchronizer.publish_entries(
            {GUESTS_KEY: msgspec.json.encode(guests) if guests else None}
        )

    def remove_node(self, node_id: str, reason: str = "") -> None:
        known_record_ids = self._membership.record_ids
        self._membership.remove(node_id)
        self.update_peers(reason)
        self._synchronizer.announce_membership(known_record_ids)

    def handle_handshake_frame(self, transport: Transport, frame: bytes) -> None:
        membership, attempt = self._membership, self._handshake.attempt
        known_record_ids, old_name = membership.record_ids, membership.name
        paired_id = self._handshake.receive_frame(transport, frame)
        if attempt and attempt.response and (error := attempt.response.error):
            is_authorized = attempt.inviter_id in set(membership.member_ids) - membership.worker_ids
            if error.code == ErrorCode.REMOVED and is_authorized:
                self._reset_identity()
        if paired_id is None:
            return
        if membership.name != old_name:
            self._rename_own_agent(old_name)
        self.update_peers()
        if peer := self._peers.connections.get(paired_id):
            self._router.record_direct_path(paired_id, transport)
            self._monitor.mark_offline(peer, Path(transport))
            self._synchronizer.force_new_version()
            self._synchronizer.announce_membership(known_record_ids)

    def handle_membership_update(self, peer: PeerConnection, update: wire.MembershipUpdate) -> None:
        membership = self._membership
        if membership.is_member(peer.node_id):
            membership.merge_update(peer.node_id, update)
            if membership.identity.node_id in membership.removed_ids:
                self._reset_identity()
            else:
                self.update_peers()

    def handle_revocation(self, peer: PeerConnection, item: wire.PeerRevoked) -> None:
        """A member goes by the removal records alone, since the sender may be the one cut off."""
        if not self._membership.is_member(peer.node_id):
            notice = ""
            if self._membership.nodes[peer.node_id].role == Role.HOST:
                name = self._membership.get_name(peer.node_id)
                notice = (
                    f"This node's access as a guest of {name} has expired."
                    if item.has_expired
                    else f"This node was removed as a guest of {name}."
                )
                self._membership.set_removal_notice(notice)
            self._monitor.mark_offline(peer)
            self.remove_node(peer.node_id, notice)

    def notify_revoked_peer(self, peer: PeerConnection, path: Path) -> None:
        """Tell a former peer that it is one, and prove it to a member."""
        now = self._environment.clock.now
        last_sent_at = self._revocation_sent_at.get(peer.node_id, -math.inf)
        if now >= last_sent_at + _REVOCATION_INTERVAL_SECONDS:
            self._revocation_sent_at[peer.node_id] = now
            proof = wire.MembershipUpdate([], self._membership.get_revocation_records(peer.node_id))
            has_expired = self._membership.is_expired_guest(peer.node_id)
            peer.enqueue_frame(path, proof, wire.PeerRevoked(has_expired))

    def _rename_own_agent(self, old_name: str) -> None:
        self._registry.put_card(Card(self._membership.name))
        is_unused = self._registry.cards.get(old_name) == Card(old_name)
        if is_unused and not self._state_machine.get_unread_count(old_name):
            self._registry.remove_card(old_name)

    def _remove_peer(self, peer: PeerConnection, reason: str) -> None:
        if peer.path:
            self.notify_revoked_peer(peer, peer.path)
        self._peers.revoke(peer.node_id)
        self._router.set_direct_peer(peer.node_id, False)
        self._monitor.drop_broken_paths()
        reason = reason or self._membership.describe_removal(peer.node_id)
        self._abandon_messages(peer, reason, stop_requests=True)

    def _reset_identity(self) -> None:
        for peer in self._peers.connections.values():
            self._abandon_messages(
                peer, "This node was removed from its team.", stop_requests=False
            )
        self._peers.clear()  # Commands may still come before the commit, and must find no route.
        self._membership.reset_identity()
        self.restart_required = True
        self._environment.emit(IdentityReset())

    def _abandon_messages(self, peer: PeerConnection, reason: str, *, stop_requests: bool) -> None:
        peer.downloads.discard_all()
        for message in self._environment.storage.iter_unfinished(peer.node_id):
            if message.outbound:
                self._sender.abandon(message, reason)
            else:
                self._receiver.abandon(message, reason if stop_requests else None)
