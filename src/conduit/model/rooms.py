"""Rooms, and the header that marks a message as part of one."""

from enum import IntEnum
from typing import Annotated
lazy import re

import msgspec
from msgspec import Meta, Struct

from conduit import limits
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.names import ROOM_PREFIX

type _Name = Annotated[str, Meta(max_length=2 * limits.ID_LENGTH)]

_MENTION_PATTERN = r"(?<![\w@./\\-])@([a-z0-9._-]{1,64}(?:@[a-z0-9._-]{1,64})?)"


class RoomAction(IntEnum):
    """The values are persisted, and are part of the protocol."""

    POST = 1  # From a member to the room's node, as are the next two.
    JOIN = 2
    LEAVE = 3
    DISTRIBUTE = 4  # A numbered post, from the room's node to a node.
    COPY = 5  # A numbered post in one member's mailbox. It never leaves its node.


class RoomHeader(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Only DISTRIBUTE and COPY use the fields after `action`."""

    action: RoomAction
    sequence: Annotated[int, Meta(ge=0, le=2**62)] = 0
    author: _Name = ""  # An address.
    post_id: _Name = ""  # The id that the author gave it.
    recipients: Annotated[list[_Name], Meta(max_length=limits.ROOM_MEMBERS)] = []
    is_mention: bool = False


class Room(Struct, frozen=True):
    """A room, and the mailboxes of its members by node id."""

    name: str
    node_id: str  # Of the node that created it, and numbers its posts.
    members: dict[str, list[str]]
    is_closed: bool

    @property
    def mailbox(self) -> str:
        return ROOM_PREFIX + self.name

    def has_local_member(self, mailbox: str) -> bool:
        return mailbox in self.members.get("", ())


class _TextParams(Struct):
    """Params that have a string member `text`."""

    text: str


def get_post_key(sequence: int, node_id: str) -> str:
    """Return the id of the message that takes a numbered post to `node_id`."""
    return f"{sequence}-{node_id[:12]}"


def get_text(params: bytes) -> str:
    """Return the member `text` of `params`, or else their JSON."""
    try:
        return msgspec.json.decode(params, type=_TextParams).text
    except msgspec.ValidationError:
        return params.decode()


def find_mentions(text: str) -> set[str]:
    """Return each `@name` and `@name@node` in lowercase, with and without final punctuation."""
    names = re.findall(_MENTION_PATTERN, text.lower()) if "@" in text else []
    return {*(name, name.rstrip("._-")) for name in names}


def escape_mentions(text: str) -> str:
    """Return `text` with a backslash before each mention, so that it mentions nobody."""
    return re.sub(_MENTION_PATTERN, r"\\\g<0>", text, flags=re.IGNORECASE)


def create_non_member_error(address: str, mailbox: str, name: str) -> ConduitError:
    return ConduitError(
        ErrorCode.NOT_ALLOWED,
        f"{address} is not a member of {ROOM_PREFIX}{name}.",
        hint="Join it first.",
        example=Example("room", "join", name, **{"as": mailbox}),
    )
