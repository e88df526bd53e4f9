"""Every agent that this node can address, and the resolution of an address to one of them."""

from collections.abc import Iterator

from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.cards import Card, DirectoryEntry
from conduit.model.message import LOCAL_NODE_ID
from conduit.model.names import (
    OPEN_NAMESPACE,
    find_near_matches,
    format_list,
    parse_address,
    quote_text,
)
from conduit.protocol.discovery.card_table import CardTable
from conduit.protocol.discovery.profiles import ProfileStore
from conduit.protocol.discovery.registry import Registry
from conduit.protocol.membership.team import Membership, Role

_MAX_CACHED_ADDRESSES = 10_000


class Directory:
    """A view over the local cards and the profiles of members and hosts."""

    def __init__(self, membership: Membership, registry: Registry, profiles: ProfileStore) -> None:
        self._membership = membership
        self._registry = registry
        self._profiles = profiles
        self._cache_revision = -1
        self._resolved: dict[str, DirectoryEntry] = {}
        self._entries: list[DirectoryEntry] | None = None

    @property
    def revision(self) -> int:
        return self._membership.revision + self._registry.revision + self._profiles.revision

    def get_address(self, node_id: str, mailbox: str) -> str:
        if "@" in mailbox or ":" in mailbox:
            # The sender of a post's copy is AUTHOR/room:NAME.
            return mailbox.partition("/room:")[0]
        return f"{mailbox}@{self._membership.get_name(node_id)}"

    def create_entry(self, node_id: str, card: Card) -> DirectoryEntry:
        name, _, bridge = card.name.partition("@")
        namespace = bridge or self._membership.get_name(node_id)
        return DirectoryEntry(name, namespace, f"{name}@{namespace}", node_id, card)

    def find_card(self, node_id: str, mailbox: str) -> Card | None:
        table = self._profiles.get_profile(node_id).cards if node_id else self._registry.table
        return table.by_mailbox.get(mailbox)

    def list_entries(self) -> list[DirectoryEntry]:
        """Return every agent, sorted by name."""
        self._expire_cache()
        if self._entries is None:
            entries = (
                self.create_entry(node_id, card)
                for node_id, table in self._iter_tables()
                for card in table.by_mailbox.values()
            )
            genuine = (entry for entry in entries if not self._is_spoofed(entry))
            self._entries = sorted(genuine, key=lambda entry: entry.name)
        return self._entries

    def is_namespace(self, name: str) -> bool:
        """Return whether a node or a bridge has this name."""
        return self._is_reserved(name) or any(
            entry.namespace == name for entry in self.list_entries()
        )

    def is_authorized_for_bridge(self, node_id: str, bridge: str) -> bool:
        """Return whether `node_id` may send messages from agents behind a bridge named `bridge`."""
        if not self._membership.is_member(node_id) or self._is_reserved(bridge):
            return False
        host_ids = {entry.node for entry in self.list_entries() if entry.namespace == bridge}
        return not host_ids or node_id in host_ids

    def resolve(self, address: str, label: str = "") -> DirectoryEntry:
        """Return the agent at `address`. An error calls the address `label`, if that is given."""
        self._expire_cache()
        entry = self._resolved.get(address)
        if entry is None:
            entry = self._look_up(*parse_address(address), label)
            if len(self._resolved) < _MAX_CACHED_ADDRESSES:
                self._resolved[address] = entry
        return entry

    def list_named(self, name: str) -> list[DirectoryEntry]:
        """Return the agents with this name, in any namespace."""
        entries = (
            self.create_entry(node_id, card)
            for node_id, table in self._iter_tables()
            for card in table.by_name.get(name, {}).values()
        )
        return [entry for entry in entries if not self._is_spoofed(entry)]

    def is_teammate(self, entry: DirectoryEntry) -> bool:
        """Return whether `entry` is an agent of a member node itself, and not behind a bridge."""
        is_on_member = not entry.node or self._membership.is_member(entry.node)
        return is_on_member and "@" not in entry.card.name

    def _look_up(self, name: str, namespace: str, label: str) -> DirectoryEntry:
        matches = self.list_named(name)
        if namespace:
            matches = [entry for entry in matches if entry.namespace == namespace]
        else:
            matches = self._select_for_bare_name(matches)
        if not matches:
            raise self._create_unknown_agent_error(name, namespace, label)
        if len(matches) > 1:
            raise ConduitError(
                ErrorCode.AMBIGUOUS_AGENT,
                f"Several agents are '{name}'.",
                hint=f"Use one of: {format_list(entry.address for entry in matches)}",
            )
        return matches[0]

    def _select_for_bare_name(self, entries: list[DirectoryEntry]) -> list[DirectoryEntry]:
        """Prefer declared agents to implicit ones, but never a non-member to a member."""
        entries = [entry for entry in entries if not entry.card.private]
        best = [entry for entry in entries if not entry.card.is_implicit] or entries
        if any(map(self.is_teammate, best)):
            return best
        return [*best, *filter(self.is_teammate, entries)]

    def _create_unknown_agent_error(self, name: str, namespace: str, label: str) -> ConduitError:
        address = label or (f"{name}@{namespace}" if namespace else name)
        names = {*table.by_name for _, table in self._iter_tables()}
        near_names = [name] if name in names else find_near_matches(name, sorted(names))
        addresses = [entry.address for near in near_names for entry in self.list_named(near)]
        hints, example = [f"Did you mean {format_list(addresses)}?"] if addresses else [], None
        if notice := self._membership.removal_notice:
            hints += [f"{notice} To return, it needs a new invitation."]
        elif self._membership.is_alone:
            hints += [
                "This node has no peers yet: serve the agent here, or invite the other machine "
                "and join from there."
            ]
            example = Example("invite")
        elif not addresses:
            hints += [f"The agents are: {format_list(e.address for e in self.list_entries())}."]
        cause = f"There is no agent {quote_text(address, 140)}."
        return ConduitError(ErrorCode.UNKNOWN_AGENT, cause, hint=" ".join(hints), example=example)

    def _iter_tables(self) -> Iterator[tuple[str, CardTable]]:
        yield LOCAL_NODE_ID, self._registry.table
        for node_id, node in sorted(self._membership.nodes.items()):
            if node.role in (Role.MEMBER, Role.HOST):
                yield node_id, self._profiles.get_profile(node_id).cards

    def _is_reserved(self, name: str) -> bool:
        membership = self._membership
        return name in (membership.name, OPEN_NAMESPACE) or bool(membership.find_node_id(name))

    def _is_spoofed(self, entry: DirectoryEntry) -> bool:
        """Only a member may publish a bridge, and not under the name of a node."""
        if not entry.node or "@" not in entry.card.name:
            return False
        return self._is_reserved(entry.namespace) or not self._membership.is_member(entry.node)

    def _expire_cache(self) -> None:
        if (revision := self.revision) != self._cache_revision:
            self._cache_revision, self._resolved, self._entries = revision, {}, None
