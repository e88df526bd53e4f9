"""The engine's interface for rooms."""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import islice

import msgspec
from msgspec.structs import replace

from conduit import limits
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model import states
from conduit.model.cards import TEXT_METHOD, Card, DirectoryEntry
from conduit.model.message import (
    LOCAL_NODE_ID,
    AttachmentSet,
    MessageRecord,
    SendRequest,
    UnreadKind,
)
from conduit.model.names import ROOM_PREFIX, parse_name, quote_text
from conduit.model.payloads import parse_body
from conduit.model.rooms import (
    Room,
    RoomAction,
    RoomHeader,
    create_non_member_error,
    escape_mentions,
)
from conduit.protocol.engine.parts import EngineParts

_MAX_FAILURE_CHARACTERS = 500


class RoomInterface(EngineParts):
    """To post, `send` to `room:NAME`."""

    def list_rooms(self) -> list[Room]:
        return self._room_catalog.list_rooms()

    def resolve_room(self, address: str, mailbox: str) -> Room:
        """Of several rooms with one name, this prefers that of which `mailbox` is a member."""
        return self._room_catalog.resolve(address, mailbox)

    def get_last_sequence(self, room: Room) -> int:
        """Return the number of the newest post that this node has."""
        return self._room_catalog.get_replica(room.node_id, room.name).last_sequence

    def iter_posts(self, room: Room, before: int) -> Iterator[MessageRecord]:
        """Yield the posts with sequence numbers below `before`, newest first."""
        return self._posts.iter_posts(room.node_id, room.name, before)

    def create_room(self, name: str, mailbox: str) -> None:
        """Create a room with the member `mailbox`. Repeating that changes nothing."""
        self._environment.begin_command()
        name = parse_name(name.strip().lower().removeprefix(ROOM_PREFIX))
        for room in self.list_rooms():
            if room.name == name and not room.is_closed:
                if not room.node_id and room.has_local_member(mailbox):
                    return
                cause = f"The room '{name}' exists, on {self._membership.get_name(room.node_id)}."
                raise ConduitError(
                    ErrorCode.NAME_TAKEN,
                    cause,
                    example=Example("room", "join", name, **{"as": mailbox}),
                )
        self._registry.register_implicit_agent(mailbox)
        self._sequencer.create_room(name, mailbox)

    def send_to_room(self, request: SendRequest, action: RoomAction) -> MessageRecord:
        """Send a post, a join or a leave. Its result is the room's last sequence number."""
        self._environment.begin_command()
        room = self.resolve_room(request.to, request.sender)
        is_repeat = self._storage.find_message(LOCAL_NODE_ID, request.sender, request.id)
        if not is_repeat:
            self._check_room_request(room, request, action)
        request = replace(request, to=room.mailbox, no_reply=True, room=RoomHeader(action))
        entry = DirectoryEntry(room.name, "", room.mailbox, room.node_id, Card(room.mailbox))
        message = self._sender.send(request, entry)
        self._handle_room_message(message)
        return message

    def leave_rooms(self, mailbox: str, request_id: str) -> None:
        """Leave every open room. The ids of those requests start with the unique `request_id`."""
        for index, room in enumerate(self.list_rooms()):
            if room.has_local_member(mailbox) and not room.is_closed:
                address = f"{room.mailbox}@{self._membership.get_name(room.node_id)}"
                request = SendRequest(mailbox, address, "leave", b"{}", f"{request_id}-{index}")
                self.send_to_room(request, RoomAction.LEAVE)

    def _check_room_request(self, room: Room, request: SendRequest, action: RoomAction) -> None:
        if room.is_closed:
            raise ConduitError(
                ErrorCode.UNKNOWN_ROOM,
                self._room_catalog.describe_closure(room),
                hint="Its history stays on this node, and the name is free for a new room.",
                example=Example("room", "create", room.name),
            )
        if not request.verified:
            raise ConduitError(ErrorCode.NOT_ALLOWED, "Only the team's agents can use a room.")
        if action == RoomAction.POST and not room.has_local_member(request.sender):
            address = self._directory.get_address(LOCAL_NODE_ID, request.sender)
            raise create_non_member_error(address, request.sender, room.name)
        if request.reply_to and not self._has_post(room, request.reply_to):
            raise ConduitError(
                ErrorCode.UNKNOWN_MESSAGE,
                f"This node has no post of {room.mailbox} with the id "
                f"{quote_text(request.reply_to)} to reply to.",
                hint="Check the id, or leave it out.",
                example=Example("room", "history", room.name),
            )

    def _has_post(self, room: Room, post_id: str) -> bool:
        """Return whether a local agent sent or received the post, or the recent history has it."""
        messages = self._storage.list_messages_with_id(post_id)
        if any(m.envelope.room and m.envelope.thread == room.mailbox for m in messages):
            return True
        posts = islice(self.iter_posts(room, self.get_last_sequence(room) + 1), limits.ROOM_BACKLOG)
        return any(post.envelope.room and post.envelope.room.post_id == post_id for post in posts)

    def _handle_room_message(self, message: MessageRecord) -> None:
        """What arrives for a room is handled in the same step, so it is never left unread."""
        header = message.envelope.room
        if header and message.unread_kind == UnreadKind.REQUEST:
            if header.action == RoomAction.DISTRIBUTE:
                self._posts.handle_post(message, header)
            elif header.action != RoomAction.COPY:
                self._sequencer.handle_request(message, header.action)
        elif header and header.action == RoomAction.COPY and message.state == states.FAILED:
            self._post_failure(message)

    def _post_failure(self, copy: MessageRecord) -> None:
        """Tell the room that a member refused or failed a mention, or replied with an error.

        The post mentions nobody, so it cannot start work, and it needs no parent to bound a loop.
        """
        envelope, error = copy.envelope, copy.error
        if not error or envelope.recipient not in self._registry.cards:
            return
        if not envelope.is_passive_post or error.code == ErrorCode.HANDLER_FAILED:
            text = f"Failed ({error.code}): {error.message[:_MAX_FAILURE_CHARACTERS]}"
            with suppress(ConduitError):  # The room may be closed, or the member may have left.
                request = _create_reply_request(copy, escape_mentions(text))
                self.send_to_room(request, RoomAction.POST)

    def _post_reply(self, copy: MessageRecord, result: bytes, files: AttachmentSet | None) -> None:
        """Post a member's reply to a post, unless it is empty or its handler posted by itself."""
        envelope, value = copy.envelope, parse_body(result, "result")
        text = value if isinstance(value, str) else "" if value is None else result.decode()
        has_posted = copy.worker_token and any(
            message.outbound
            and (message.envelope.sender, message.envelope.recipient)
            == (envelope.recipient, envelope.thread)
            and message.envelope.parent_id == envelope.id
            for message in self._storage.iter_chain(envelope.chain)
        )
        if (text.strip() or files) and not has_posted:
            request = replace(_create_reply_request(copy, text), parent=copy, attachments=files)
            self.send_to_room(request, RoomAction.POST)


def _create_reply_request(copy: MessageRecord, text: str) -> SendRequest:
    """Return the post that answers `copy`. Its id depends only on `copy`, so it is sent once."""
    envelope = copy.envelope
    identity = f"{envelope.sender}/{envelope.id}/{envelope.recipient}".encode()
    return SendRequest(
        envelope.recipient,
        envelope.thread,
        TEXT_METHOD,
        msgspec.json.encode({"text": text}),
        blake2b(identity, digest_size=16).hexdigest(),
        reply_to=envelope.id,
    )
