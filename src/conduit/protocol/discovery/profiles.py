"""What each node publishes about itself: its cards, its links and its prekey.

A profile is a map of entries, with a version. The node signs the version and a hash of all the
entries. So a change sends and stores only the entries that it touches, and any member can pass it
on.
"""

from collections.abc import Mapping
from contextlib import suppress
from hashlib import blake2b

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from conduit import limits
from conduit.model.cards import Card
from conduit.model.names import is_mailbox
from conduit.protocol.discovery.card_table import CardTable
from conduit.protocol.environment import Environment
from conduit.protocol.membership.team import Membership, Role
from conduit.protocol.storage import RecordKind
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.crypto import verify_signature

CARD_PREFIX = "card/"
ROUTES_KEY = "routes"
PREKEY_KEY = "prekey"
GUESTS_KEY = "guests"
BROKER_MOVE_KEY = "broker"
_SIGNATURE_PURPOSE = b"conduit profile 2"
_MAX_RETAINED_DELETIONS = 1000

type EntryChanges = Mapping[str, bytes | None]


class Routes(Struct, frozen=True, omit_defaults=True):
    """The entry `routes`: how to reach a node. The encoded field names are part of the protocol."""

    broker_ids: list[str] = field(name="brokers", default=[])
    direct_peer_ids: list[str] = field(name="neighbours", default=[])
    removed_ids: list[str] = field(name="removed", default=[])  # The removals that it knows of.
    frame_limit: int = limits.FRAME_BYTES


class Guest(Struct, frozen=True):
    """One element of the entry `guests`, which only members see."""

    node_id: str
    name: str
    agents: list[str]
    expires: float | None  # A Unix time.


class Profile:
    """The local copy of one node's profile. Version 0 is unsigned, and is not passed on."""

    def __init__(self, version: int = 0, signature: bytes = b"") -> None:
        self.version = version
        self.signature = signature
        self.entries: dict[str, bytes] = {}
        self.cards = CardTable()
        self.routes = Routes()
        self.prekey: wire.Prekey | None = None
        self.needs_snapshot = False  # A delta did not match its signature.
        self._hashes: dict[str, bytes] = {}
        self._changed_in: dict[str, int] = {}  # The version that last changed each key.
        self._oldest_base_version = version  # `_changed_in` is complete from this version on.

    def get_signed_body(self, version: int, changes: EntryChanges) -> bytes:
        """Return what the node signs for `version`, which is this profile with `changes`."""
        hashes = self._hashes.copy()
        for key, value in changes.items():
            hashes.pop(key, None)
            if value is not None:
                hashes[key] = _hash_entry(key, value)
        return version.to_bytes(8) + blake2b(b"".join(sorted(hashes.values()))).digest()

    def apply(self, version: int, signature: bytes, changes: EntryChanges) -> None:
        if len(self._changed_in) > len(self.entries) + _MAX_RETAINED_DELETIONS:
            self._changed_in, self._oldest_base_version = {}, self.version
        self.version, self.signature, self.needs_snapshot = version, signature, False
        for key, value in changes.items():
            self._changed_in[key] = version
            self.set_entry(key, value)

    def set_entry(self, key: str, value: bytes | None) -> None:
        """An entry that is unknown or malformed is kept and passed on, but not used."""
        mailbox = key.removeprefix(CARD_PREFIX)
        if mailbox != key:
            self.cards.remove(mailbox)
        if value is None:
            self.entries.pop(key, None)
            self._hashes.pop(key, None)
            return
        self.entries[key], self._hashes[key] = value, _hash_entry(key, value)
        with suppress(*codec.DECODE_ERRORS):
            if key == ROUTES_KEY:
                self.routes = msgspec.json.decode(value, type=Routes)
            elif key == PREKEY_KEY:
                self.prekey = msgspec.msgpack.decode(value, type=wire.Prekey)
            elif mailbox != key and is_mailbox(mailbox):
                self.cards.put(replace(msgspec.json.decode(value, type=Card), name=mailbox))

    def create_update(self, node_id: str, base_version: int) -> wire.ProfileUpdate:
        """Return the changes since `base_version`, or every entry if those are not known."""
        entries: dict[str, bytes | None]
        if 0 < base_version >= self._oldest_base_version:
            changed = (key for key, version in self._changed_in.items() if version > base_version)
            entries = {key: self.entries.get(key) for key in changed}
        else:
            entries, base_version = {**self.entries}, 0
        return wire.ProfileUpdate(node_id, self.version, base_version, entries, self.signature)


_EMPTY_PROFILE = Profile()


class ProfileStore:
    """The profiles of this node, its teammates and its hosts."""

    def __init__(self, environment: Environment, membership: Membership) -> None:
        self._environment = environment
        self._membership = membership
        self._own_id = membership.identity.node_id
        storage = environment.storage
        self._profiles = {
            node_id: Profile(*msgspec.msgpack.decode(record))
            for node_id, record in storage.get_records(RecordKind.PROFILE).items()
        }
        for record_key, value in storage.get_records(RecordKind.PROFILE_ENTRY).items():
            node_id, _, key = record_key.partition("/")
            self._profiles[node_id].set_entry(key, value)
        self.own = self._profiles.setdefault(self._own_id, Profile())
        self.revision = 0
        self.routes_revision = 0
        """Like `revision`, but for the entry `routes` alone."""
        self._sync_digest = b""
        self._sync_digest_revision: tuple[int, int] | None = None

    def get_profile(self, node_id: str) -> Profile:
        return self._profiles.get(node_id, _EMPTY_PROFILE)

    def get_routes(self, node_id: str) -> Routes:
        return self.get_profile(node_id).routes

    def publish(self, entries: EntryChanges, min_version: int = 1) -> bool:
        """Change this node's profile. Return whether that made a new version."""
        own = self.own
        changes = {key: value for key, value in entries.items() if own.entries.get(key) != value}
        if not changes and own.version >= min_version:
            return False
        # The clock keeps a restored backup from reusing a version for other content.
        version = max(own.version + 1, min_version, int(self._environment.clock.unix_time * 1000))
        body = own.get_signed_body(version, changes)
        signature = self._membership.identity.sign(_SIGNATURE_PURPOSE, body)
        self._store(self._own_id, version, signature, changes)
        return True

    def apply_update(self, update: wire.ProfileUpdate, source_id: str) -> bool:
        """Return whether `update`, which came from `source_id`, was authentic and new."""
        membership, node = self._membership, self._membership.nodes.get(update.node_id)
        is_from_member = membership.is_member(source_id) and membership.is_member(update.node_id)
        is_from_host = node is not None and node.role == Role.HOST and source_id == update.node_id
        if node is None or not (is_from_member or is_from_host):
            return False
        profile = self._profiles.get(update.node_id) or Profile()
        is_new = update.version > profile.version or (
            update.version == profile.version and profile.needs_snapshot
        )
        if not is_new or update.base_version > profile.version:
            return False
        entries = {
            **({} if update.base_version else dict.fromkeys(profile.entries)),
            **update.entries,
        }
        changes = {
            key: value for key, value in entries.items() if profile.entries.get(key) != value
        }
        body = profile.get_signed_body(update.version, changes)
        if not verify_signature(node.key, _SIGNATURE_PURPOSE, body, update.signature):
            # A node that was restored from a backup has a different history from this copy's.
            profile.needs_snapshot |= bool(update.base_version)
            self.revision += 1
            return False
        self._store(update.node_id, update.version, update.signature, changes)
        return True

    def create_own_update(self, peer_id: str, base_version: int) -> wire.ProfileUpdate | None:
        """Return this node's profile, reduced to what `peer_id` may see."""
        own, node = self.own, self._membership.nodes[peer_id]
        if node.role == Role.MEMBER:
            return own.create_update(self._own_id, base_version)
        if node.role != Role.GUEST:
            return None
        cards = filter(None, map(own.cards.by_mailbox.get, node.agents))
        entries: dict[str, bytes | None] = {
            CARD_PREFIX + card.name: msgspec.json.encode(
                replace(card, allow=[], owner="", adapter_data={})
            )
            for card in cards
        }
        for key in (PREKEY_KEY, BROKER_MOVE_KEY):
            entries[key] = own.entries.get(key)
        body = _EMPTY_PROFILE.get_signed_body(own.version, entries)
        signature = self._membership.identity.sign(_SIGNATURE_PURPOSE, body)
        return wire.ProfileUpdate(self._own_id, own.version, 0, entries, signature)

    def create_summary(self, peer_id: str) -> wire.SyncSummary:
        membership = self._membership
        if not membership.is_member(peer_id):
            return wire.SyncSummary([], {peer_id: self._get_usable_version(peer_id)})
        node_ids = sorted([self._own_id, *membership.member_ids])
        versions = {node_id: self._get_usable_version(node_id) for node_id in node_ids}
        return wire.SyncSummary(sorted(membership.record_ids), versions)

    def get_sync_digest(self, peer_id: str) -> bytes:
        """Return a value that is equal at both ends exactly if they are synchronized."""
        role = self._membership.nodes[peer_id].role
        if role != Role.MEMBER:
            return self.get_profile(
                self._own_id if role == Role.GUEST else peer_id
            ).version.to_bytes(8)
        revision = (self._membership.revision, self.revision)
        if revision != self._sync_digest_revision:
            summary = codec.encode(self.create_summary(peer_id))
            self._sync_digest = blake2b(summary, digest_size=8).digest()
            self._sync_digest_revision = revision
        return self._sync_digest

    def _get_usable_version(self, node_id: str) -> int:
        profile = self.get_profile(node_id)
        return 0 if profile.needs_snapshot else profile.version

    def _store(self, node_id: str, version: int, signature: bytes, changes: EntryChanges) -> None:
        storage = self._environment.storage
        self._profiles.setdefault(node_id, Profile()).apply(version, signature, changes)
        storage.put_record(RecordKind.PROFILE, node_id, codec.encode((version, signature)))
        for key, value in changes.items():
            storage.put_record(RecordKind.PROFILE_ENTRY, f"{node_id}/{key}", value)
        self.revision += 1
        self.routes_revision += ROUTES_KEY in changes


def _hash_entry(key: str, value: bytes) -> bytes:
    return blake2b(codec.encode((key, value)), digest_size=32).digest()
