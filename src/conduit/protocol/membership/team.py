"""Who is trusted: a set of pairings and removals that only grows, so that two copies merge."""

import math
from collections import Counter
from enum import StrEnum

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from conduit.errors import ConduitError, ErrorCode
from conduit.model.names import format_list
from conduit.protocol.environment import Environment
from conduit.protocol.membership.records import (
    create_guest_revocation,
    create_removal,
    derive_team,
    get_node_ids,
    get_record_id,
    get_remover_id,
    revokes_pairing,
    sign_attestation,
    verify_guest_revocation,
    verify_pairing,
)
from conduit.protocol.storage import RecordKind
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.crypto import Identity, get_node_id
from conduit.protocol.wire.items import Attestation, GuestRevocation, Pairing, Removal

_TEAM_RECORD_KINDS = (
    RecordKind.PAIRING,
    RecordKind.REMOVAL,
    RecordKind.GUEST_REVOCATION,
    RecordKind.NON_MEMBER,
    RecordKind.PROFILE,
    RecordKind.PROFILE_ENTRY,
    RecordKind.CLOCK_OFFSET,
    RecordKind.DIRECT_PEER,
    RecordKind.PEER_PREKEY,
    RecordKind.PEER_PROTOCOL,
)


class Role(StrEnum):
    """Another node's relation to this one. The values are persisted."""

    MEMBER = "member"
    GUEST = "guest"  # It may call some agents of this node.
    HOST = "host"  # This node is its guest.
    FORMER = "former"


class NodeInfo(Struct, frozen=True):
    """Another node. The field names are persisted."""

    key: bytes
    name: str
    role: Role
    agents: list[str] = []  # What a guest may reach.
    expires_at: float = 0.0  # In node time: when a guest's access ends. Zero for never.

    def has_rights_of(self, other: NodeInfo) -> bool:
        """Return whether this guest may reach all that `other` may, for at least as long."""
        lasts_as_long = (self.expires_at or math.inf) >= (other.expires_at or math.inf)
        return lasts_as_long and set(self.agents) >= set(other.agents)


class Membership:
    """This node's identity, and the nodes that it trusts."""

    def __init__(self, environment: Environment, initial_name: str) -> None:
        self._environment = environment
        self._storage = storage = environment.storage
        own = storage.get_records(RecordKind.IDENTITY)
        if not own:
            own = {"seed": environment.get_random_bytes(32), "name": initial_name.encode()}
            for key, value in own.items():
                storage.put_record(RecordKind.IDENTITY, key, value)
        self.identity = Identity(own["seed"])
        self.name = own["name"].decode()
        self.pairings = self._load(RecordKind.PAIRING, Pairing)
        self.removals = self._load(RecordKind.REMOVAL, Removal)
        self._guest_revocations = self._load(RecordKind.GUEST_REVOCATION, GuestRevocation)
        self._awaits_revocations = bool(storage.get_record(RecordKind.RESTORATION, "guests"))
        self._non_members = self._load(RecordKind.NON_MEMBER, NodeInfo)
        former_names = storage.get_records(RecordKind.FORMER_PEER_NAME)
        self._former_names = {node_id: name.decode() for node_id, name in former_names.items()}
        self.nodes: dict[str, NodeInfo] = {}
        """Every other node that was ever paired, under a name that no current node shares."""
        self.member_ids: list[str] = []
        self.worker_ids: set[str] = set()
        """The members that cannot invite or remove, which may include this node."""
        self.removal_notice = own.get("removal notice", b"").decode()
        self._full_ids: set[str] = set()
        self.revision = 0
        self._derive_nodes()

    @property
    def removed_ids(self) -> list[str]:
        return sorted({removal.node for removal in self.removals.values()})

    @property
    def record_ids(self) -> set[str]:
        return {*self.pairings, *self.removals, *self._guest_revocations}

    @property
    def is_alone(self) -> bool:
        return all(node.role == Role.FORMER for node in self.nodes.values())

    @property
    def are_guests_suspended(self) -> bool:
        """Whether this node was restored, and has members, none of which it has heard since."""
        return self._awaits_revocations and bool(self.member_ids)

    def suspend_guests(self) -> None:
        """This node was restored, and its members may hold revocations that it lacks."""
        self._awaits_revocations = bool(self.member_ids)
        self._storage.put_record(
            RecordKind.RESTORATION, "guests", b"1" if self.member_ids else None
        )

    def record_synchronization(self, node_id: str) -> None:
        """The peer `node_id` was seen to have no record that this node lacks."""
        if self._awaits_revocations and self.is_member(node_id):
            self._awaits_revocations = False
            self._storage.put_record(RecordKind.RESTORATION, "guests", None)

    def is_member(self, node_id: str) -> bool:
        node = self.nodes.get(node_id)
        return node is not None and node.role == Role.MEMBER

    def check_full_member(self, action: str) -> None:
        if self.identity.node_id in self.worker_ids:
            names = [self.get_name(id) for id in self.member_ids if id not in self.worker_ids]
            raise ConduitError(
                ErrorCode.NOT_ALLOWED,
                f"This node is a worker, so it cannot {action}.",
                hint=f"Do that on a full member: {format_list(names) or 'none is left'}.",
            )

    def set_removal_notice(self, text: str) -> None:
        if text != self.removal_notice:
            self.removal_notice = text
            self._storage.put_record(RecordKind.IDENTITY, "removal notice", text.encode())

    def get_name(self, node_id: str) -> str:
        if not node_id or node_id == self.identity.node_id:
            return self.name
        node = self.nodes.get(node_id)
        return node.name if node else self._former_names.get(node_id, node_id[:8])

    def find_node_id(self, name: str) -> str | None:
        """Return the id of the current node with this name."""
        for node_id, node in self.nodes.items():
            if node.name == name and node.role != Role.FORMER:
                return node_id
        return None

    def get_update(self, known_record_ids: set[str]) -> wire.MembershipUpdate | None:
        """Return the records that are not among `known_record_ids`, if there are any."""

        def list_unknown[T](records: dict[str, T]) -> list[T]:
            return [record for key, record in records.items() if key not in known_record_ids]

        if self.record_ids <= known_record_ids:
            return None
        return wire.MembershipUpdate(
            list_unknown(self.pairings),
            list_unknown(self.removals),
            list_unknown(self._guest_revocations),
        )

    def get_revocation_records(self, node_id: str) -> list[Removal]:
        """Return what proves to a former member that it is one."""
        removals, pairings = self.removals.values(), self.pairings.items()
        if own := [removal for removal in removals if removal.node == node_id]:
            return own[:1]
        if not any(node_id in get_node_ids(pairing) for _, pairing in pairings):
            return []
        return [
            removal
            for removal in removals
            if any(revokes_pairing(removal, *pair) for pair in pairings)
        ]

    def is_expired_guest(self, node_id: str) -> bool:
        """Return whether `node_id` is a former guest whose access duration elapsed."""
        node = self._non_members.get(node_id)
        return node is not None and node.role == Role.FORMER and node.expires_at > 0

    def describe_removal(self, node_id: str) -> str:
        name = self.get_name(node_id)
        if self.is_expired_guest(node_id) and node_id not in self.removed_ids:
            return f"The access of the guest {name} has expired."
        if node_id in self.removed_ids or node_id in self._non_members:
            return f"{name} was removed."
        return f"{name} is no teammate now: the node that introduced it was removed."

    def rename(self, name: str) -> None:
        self.name = name
        self._storage.put_record(RecordKind.IDENTITY, "name", name.encode())
        self._derive_nodes()

    def create_attestation(self, other_key: bytes, name: str, worker_name: str = "") -> Attestation:
        now = self._environment.clock.unix_time
        unsigned = Attestation(self.identity.public_key, name, other_key, now, b"", worker_name)
        return sign_attestation(self.identity, unsigned)

    def merge_update(self, source_id: str, update: wire.MembershipUpdate) -> None:
        """Take a member's records. From a worker, only those that a full member signed count."""
        pairings, removals = update.pairings, update.removals
        if source_id in self.worker_ids:
            remover_ids = self._full_ids.difference(self.removed_ids)
            pairings = [p for p in pairings if not self._full_ids.isdisjoint(get_node_ids(p))]
            removals = [r for r in removals if get_remover_id(r) in remover_ids]
        self.merge(pairings, removals)
        for revocation in update.guest_revocations:
            is_new = get_record_id(revocation) not in self._guest_revocations
            if is_new and verify_guest_revocation(revocation):
                self._store_guest_revocation(revocation)
                guest = self._non_members.get(revocation.guest_id)
                # This node can lack a record of its own only if it signed that after its backup.
                is_own = revocation.host_key == self.identity.public_key
                if is_own and guest and guest.role == Role.GUEST:
                    self._store_non_member(NodeInfo(guest.key, guest.name, Role.FORMER))

    def merge(self, pairings: list[Pairing], removals: list[Removal]) -> None:
        record_count = len(self.pairings) + len(self.removals)
        for pairing in pairings:
            if (key := get_record_id(pairing)) not in self.pairings and verify_pairing(pairing):
                self.pairings[key] = pairing
                self._storage.put_record(RecordKind.PAIRING, key, codec.encode(pairing))
        for removal in removals:
            if (key := get_record_id(removal)) not in self.removals:
                self.removals[key] = removal
                self._storage.put_record(RecordKind.REMOVAL, key, codec.encode(removal))
        if len(self.pairings) + len(self.removals) > record_count:
            self._derive_nodes()

    def put_non_member(self, node: NodeInfo) -> None:
        """Add a guest or a host, or replace its role and rights."""
        node_id = get_node_id(node.key)
        previous = self._non_members.get(node_id)
        is_expiry = node.role == Role.FORMER and node.expires_at  # A backup has that time too.
        keeps_rights = previous is None or node.has_rights_of(previous)
        if previous and previous.role == Role.GUEST and not (is_expiry or keeps_rights):
            nonce = self._environment.get_random_id()
            self._store_guest_revocation(create_guest_revocation(self.identity, node_id, nonce))
        self._store_non_member(node)

    def _store_guest_revocation(self, revocation: GuestRevocation) -> None:
        key = get_record_id(revocation)
        self._guest_revocations[key] = revocation
        self._storage.put_record(RecordKind.GUEST_REVOCATION, key, codec.encode(revocation))
        self.revision += 1

    def _store_non_member(self, node: NodeInfo) -> None:
        node_id = get_node_id(node.key)
        self._non_members[node_id] = node
        self._storage.put_record(RecordKind.NON_MEMBER, node_id, codec.encode(node))
        self._derive_nodes()

    def remove(self, node_id: str) -> None:
        node = self.nodes[node_id]
        if node.role == Role.MEMBER:
            pairings = self.pairings.items()
            retained = [key for key, pairing in pairings if node_id in get_node_ids(pairing)]
            self.merge([], [create_removal(self.identity, node_id, sorted(retained))])
        else:
            expired_at = node.expires_at if node.expires_at <= self._environment.clock.now else 0.0
            self.put_non_member(NodeInfo(node.key, node.name, Role.FORMER, expires_at=expired_at))

    def reset_identity(self) -> None:
        """Forget the team that removed this node. The next engine has a new key."""
        storage = self._storage
        names = format_list(map(self.get_name, self.member_ids))
        self.set_removal_notice(f"This node was removed from its team, of {names}.")
        for node_id, node in self.nodes.items():
            self._former_names[node_id] = node.name
            storage.put_record(RecordKind.FORMER_PEER_NAME, node_id, node.name.encode())
        self.nodes, self.member_ids, self.worker_ids = {}, [], set()
        self.revision += 1
        for kind in _TEAM_RECORD_KINDS:
            for key in storage.get_records(kind):
                storage.put_record(kind, key, None)
        storage.put_record(RecordKind.IDENTITY, "seed", self._environment.get_random_bytes(32))

    def _load[T](self, kind: RecordKind, record_type: type[T]) -> dict[str, T]:
        records = self._storage.get_records(kind).items()
        return {key: msgspec.msgpack.decode(value, type=record_type) for key, value in records}

    def _derive_nodes(self) -> None:
        attestations = [*(pairing.inviter, pairing.joiner) for pairing in self.pairings.values()]
        attestations.sort(key=lambda attestation: (attestation.at, attestation.name))
        nodes = {
            get_node_id(attestation.key): NodeInfo(attestation.key, attestation.name, Role.FORMER)
            for attestation in attestations  # The latest one gives the name.
        }
        removed_ids = set(self.removed_ids)
        team = derive_team(self.identity.node_id, self.pairings, self.removals.values())
        self._full_ids, self.worker_ids = team
        members = {
            node_id: replace(nodes[node_id], role=Role.MEMBER)
            for node_id in sorted(((team.full_ids | team.worker_ids) - removed_ids) & nodes.keys())
        }
        # A guest that became a member is not a guest again once it is removed.
        nodes |= {
            node_id: replace(node, role=Role.FORMER) if node_id in removed_ids else node
            for node_id, node in self._non_members.items()
        }
        nodes |= members
        nodes.pop(self.identity.node_id, None)
        self.nodes = self._disambiguate_names(nodes)
        self.member_ids = sorted(filter(self.is_member, self.nodes))
        self.revision += 1

    def _disambiguate_names(self, nodes: dict[str, NodeInfo]) -> dict[str, NodeInfo]:
        """Two nodes can take one name during a partition. Each then gets a suffix from its id."""
        current = {node_id: node for node_id, node in nodes.items() if node.role != Role.FORMER}
        member_names = [node.name for node in current.values() if node.role == Role.MEMBER]
        member_counts = Counter([self.name, *member_names])
        all_counts = Counter([self.name, *(node.name for node in current.values())])
        for node_id, node in current.items():
            if (member_counts if node.role == Role.MEMBER else all_counts)[node.name] > 1:
                nodes[node_id] = replace(node, name=f"{node.name[:55]}-{node_id[:8]}")
        return nodes
