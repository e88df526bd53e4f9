"""Keeping the membership records and the profiles equal on every node.

A change is pushed once to the peers that are online. Every frame also carries a digest of all that
its sender knows. When two digests differ, the nodes exchange summaries and then what is missing.
"""

import math

import msgspec

from conduit.protocol.discovery.profiles import (
    CARD_PREFIX,
    PREKEY_KEY,
    ROUTES_KEY,
    EntryChanges,
    ProfileStore,
    Routes,
)
from conduit.protocol.discovery.registry import Registry
from conduit.protocol.environment import Environment
from conduit.protocol.membership.team import Membership
from conduit.protocol.transport.connection import PeerConnection
from conduit.protocol.transport.monitor import PeerMonitor
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.transport.routing import Router
from conduit.protocol.transport.window import ACK_DELAY_SECONDS
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.keyring import Keyring

_SUMMARY_INTERVAL_SECONDS = 1.0
_MAX_VERSION = 2**62


class Synchronizer:
    """Publishes this node's profile, and exchanges profiles and membership records with peers."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        registry: Registry,
        profiles: ProfileStore,
        keyring: Keyring,
        peers: PeerTable,
        router: Router,
        monitor: PeerMonitor,
    ) -> None:
        self._clock = environment.clock
        self._membership = membership
        self._registry = registry
        self._profiles = profiles
        self._keyring = keyring
        self._peers = peers
        self._router = router
        self._monitor = monitor
        self._synchronized_ids: set[str] = set()
        self._summary_sent_at: dict[str, float] = {}
        self._published_state: object = None
        self._min_version = 1

    def is_synchronized(self, node_id: str) -> bool:
        """Return whether the peer is online, and its last frame showed the same knowledge."""
        return node_id in self._synchronized_ids and self._peers.is_online(node_id)

    def force_new_version(self) -> None:
        """Make every peer fetch this node's profile again, as after a guest's rights changed."""
        self._min_version, self._published_state = self._profiles.own.version + 1, None

    def publish_changes(self) -> None:
        """Bring this node's profile up to date, and push the change to the online peers."""
        membership, router, own = self._membership, self._router, self._profiles.own
        prekey = self._keyring.get_current() if self._peers.connections else None
        state = (self._registry.revision, router.revision, membership.revision, prekey)
        if state == self._published_state:
            return
        mailboxes = self._registry.take_changed_mailboxes()
        if self._published_state is None:
            mailboxes |= own.cards.by_mailbox.keys()
        self._published_state = state
        routes = Routes(
            router.broker_ids,
            sorted(router.direct_peer_ids.intersection(membership.member_ids)),
            membership.removed_ids,
            router.frame_limit,
        )
        entries = {
            ROUTES_KEY: msgspec.json.encode(routes),
            PREKEY_KEY: codec.encode(prekey) if prekey else None,
        }
        for mailbox in sorted(mailboxes):
            card = self._registry.cards.get(mailbox)
            is_published = card is not None and not card.private
            entries[CARD_PREFIX + mailbox] = msgspec.json.encode(card) if is_published else None
        self.publish_entries(entries)

    def publish_entries(self, entries: EntryChanges) -> None:
        """Change entries of this node's profile, and push the change to the online peers."""
        base_version = self._profiles.own.version
        if self._profiles.publish(entries, self._min_version):
            for peer in self._peers.connections.values():
                if peer.path:
                    self._push_own_profile(peer, base_version)

    def announce_membership(self, known_record_ids: set[str]) -> None:
        """Tell the members of a join or removal made here. Any that miss it learn it later."""
        if update := self._membership.get_update(known_record_ids):
            for node_id in self._membership.member_ids:
                self._peers.connections[node_id].enqueue_items(update)

    def compare_digests(
        self, peer: PeerConnection, header: wire.Header, has_returned: bool
    ) -> None:
        """Act on the digest of a fresh frame."""
        node_id, now = peer.node_id, self._clock.now
        if has_returned:
            self._summary_sent_at.pop(node_id, None)
            self._synchronized_ids.discard(node_id)
        if header.sync_digest == self._profiles.get_sync_digest(node_id):
            if node_id not in self._synchronized_ids:
                self._synchronized_ids.add(node_id)
                self._membership.record_synchronization(node_id)
                peer.schedule_keepalive(now + ACK_DELAY_SECONDS)  # So that it learns so too.
            return
        self._synchronized_ids.discard(node_id)
        next_summary_at = self._summary_sent_at.get(node_id, -math.inf) + _SUMMARY_INTERVAL_SECONDS
        if now >= next_summary_at:
            self._summary_sent_at[node_id] = now
            peer.enqueue_items(self._profiles.create_summary(node_id))
        else:
            peer.schedule_keepalive(next_summary_at + ACK_DELAY_SECONDS)

    def handle_summary(self, peer: PeerConnection, summary: wire.SyncSummary) -> None:
        """Send `peer` whatever its summary lacks."""
        membership, own = self._membership, self._profiles.own
        is_member = membership.is_member(peer.node_id)
        peer_version = summary.versions.get(membership.identity.node_id, 0)
        if is_member and own.version < peer_version < _MAX_VERSION:  # This home is an old backup.
            self._min_version, self._published_state = peer_version + 1, None
        self.publish_changes()
        if peer.outbox.is_sending_control_item:
            return
        if is_member and (update := membership.get_update(set(summary.record_ids))):
            peer.enqueue_items(update)
        if peer_version < own.version:
            self._push_own_profile(peer, peer_version)
        for node_id in membership.member_ids if is_member else ():
            profile, version = self._profiles.get_profile(node_id), summary.versions.get(node_id, 0)
            if node_id != peer.node_id and version < profile.version:
                peer.enqueue_items(profile.create_update(node_id, version))

    def handle_profile_update(self, source: PeerConnection, update: wire.ProfileUpdate) -> None:
        node_id, previous = update.node_id, self._profiles.get_profile(update.node_id)
        old_routes, is_first = previous.routes, not previous.version
        if not self._profiles.apply_update(update, source.node_id):
            return
        profile, peer = self._profiles.get_profile(node_id), self._peers.connections[node_id]
        if profile.prekey:
            peer.learn_prekey(profile.prekey)
        if peer.path and not peer.path.relay_node_id and not old_routes.broker_ids:
            # Its brokers can now be compared with the one on which it was heard.
            self._router.record_direct_path(node_id, peer.path.transport)
        if is_first or profile.routes != old_routes:
            self._monitor.probe_offline_peers()
        is_new_direct_peer = is_first and peer is source and node_id in self._router.direct_peer_ids
        if is_new_direct_peer and self._membership.is_member(node_id):
            # Only this node can reach it, until the other members have its profile.
            for member_id in self._membership.member_ids:
                if member_id != node_id and self._peers.is_online(member_id):
                    self._peers.connections[member_id].enqueue_items(update)

    def _push_own_profile(self, peer: PeerConnection, base_version: int) -> None:
        if not peer.outbox.is_sending_control_item:
            if update := self._profiles.create_own_update(peer.node_id, base_version):
                peer.enqueue_items(update)
        else:
            peer.schedule_keepalive(self._clock.now + _SUMMARY_INTERVAL_SECONDS)
