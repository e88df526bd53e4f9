"""The rooms that this node knows of, and the resolution of `room:NAME` to one of them."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.message import LOCAL_NODE_ID
from conduit.model.names import (
    ROOM_PREFIX,
    find_near_matches,
    format_list,
    is_mailbox,
    parse_address,
)
from conduit.model.rooms import Room
from conduit.protocol.discovery.profiles import ProfileStore
from conduit.protocol.membership.team import Membership
from conduit.protocol.storage import RecordKind, Storage

ENTRY_PREFIX = "room/"
"""A host node's profile has the entry `room/NAME`: a JSON object of mailboxes by node id."""

_decode_members = msgspec.json.Decoder(dict[str, list[str]]).decode


class Replica(Struct):
    """What this node has received of one room. The field names are persisted."""

    last_sequence: int = 0
    cursors: dict[str, int] = {}  # The last post given to each member that gets only mentions.
    is_closed: bool = False
    gaps: dict[int, int] = {}  # For a post that follows missing numbers: the post before them.

    def add_post(self, sequence: int) -> None:
        if 0 < self.last_sequence < sequence - 1:
            self.gaps[sequence] = self.last_sequence
        self.last_sequence = max(self.last_sequence, sequence)

    def count_between(self, after: int, before: int) -> int:
        """Return how many posts lie between two sequence numbers, without the gaps."""
        gaps = (end - start - 1 for end, start in self.gaps.items() if after < end <= before)
        return before - after - 1 - sum(gaps)


class RoomCatalog:
    """A view over the profiles, and the owner of the replicas."""

    def __init__(self, storage: Storage, membership: Membership, profiles: ProfileStore) -> None:
        self._storage = storage
        self._membership = membership
        self._profiles = profiles
        self._replicas = {
            key: msgspec.json.decode(record, type=Replica)
            for key, record in storage.get_records(RecordKind.ROOM_REPLICA).items()
        }
        self._revision = -1
        self._rooms: list[Room] = []

    def list_rooms(self) -> list[Room]:
        """Return the team's rooms, and the closed ones of which this node has a part."""
        if (revision := self._membership.revision + self._profiles.revision) != self._revision:
            self._revision, self._rooms = revision, self._build_rooms()
        return self._rooms

    def resolve(self, address: str, mailbox: str) -> Room:
        """Return the room `room:NAME` or `room:NAME@NODE`, which may be closed."""
        if not (text := address.strip().lower().removeprefix(ROOM_PREFIX)):
            cause = f"The address has no name after '{ROOM_PREFIX}'."
            raise ConduitError(ErrorCode.INVALID_NAME, cause, example=Example("room", "list"))
        name, node_name = parse_address(text)
        rooms = [
            room
            for room in self.list_rooms()
            if room.name == name and node_name in ("", self._membership.get_name(room.node_id))
        ]
        rooms = [room for room in rooms if not room.is_closed] or rooms[-1:]
        rooms = [room for room in rooms if room.has_local_member(mailbox)] or rooms
        if len(rooms) == 1:
            return rooms[0]
        if rooms:
            names = (f"{r.mailbox}@{self._membership.get_name(r.node_id)}" for r in rooms)
            cause = f"Several nodes created a room '{name}' while they were apart."
            raise ConduitError(
                ErrorCode.AMBIGUOUS_AGENT, cause, hint=f"Use one of: {format_list(names)}"
            )
        matches = find_near_matches(name, [room.name for room in self.list_rooms()])
        raise ConduitError(
            ErrorCode.UNKNOWN_ROOM,
            f"There is no room '{text}'.",
            hint=f"Did you mean '{matches[0]}'?" if matches else "Create it first.",
            example=Example("room", "list") if matches else Example("room", "create", name),
        )

    def describe_closure(self, room: Room) -> str:
        node_name = self._membership.get_name(room.node_id)
        return f"{room.mailbox} is closed, because its node {node_name} is no longer in the team."

    def get_replica(self, node_id: str, name: str) -> Replica:
        return self._replicas.get(f"{node_id}/{name}") or Replica()

    def put_replica(self, node_id: str, name: str, replica: Replica) -> None:
        key = f"{node_id}/{name}"
        self._replicas[key] = replica
        self._storage.put_record(RecordKind.ROOM_REPLICA, key, msgspec.json.encode(replica))

    def _build_rooms(self) -> list[Room]:
        own_id, rooms = self._membership.identity.node_id, {}
        for key in self._replicas:
            node_id, _, name = key.partition("/")
            rooms[node_id, name] = Room(name, node_id, {}, is_closed=True)
        for node_id in (LOCAL_NODE_ID, *self._membership.nodes):
            is_closed = bool(node_id) and not self._membership.is_member(node_id)
            for key, value in self._profiles.get_profile(node_id or own_id).entries.items():
                if key.startswith(ENTRY_PREFIX) and is_mailbox(
                    name := key.removeprefix(ENTRY_PREFIX)
                ):
                    with suppress(ValueError):
                        members = self._translate_members(_decode_members(value))
                        if not is_closed or LOCAL_NODE_ID in members:
                            rooms[node_id, name] = Room(name, node_id, members, is_closed)
        return sorted(rooms.values(), key=lambda room: (room.name, room.node_id))

    def _translate_members(self, members: dict[str, list[str]]) -> dict[str, list[str]]:
        own_id = self._membership.identity.node_id
        return {
            LOCAL_NODE_ID if node_id == own_id else node_id: mailboxes
            for node_id, mailboxes in members.items()
            if node_id == own_id or self._membership.is_member(node_id)
        }
