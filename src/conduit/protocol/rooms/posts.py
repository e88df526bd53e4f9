"""A member node's part: keeping each numbered post, and giving its members their copies."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.cards import TEXT_METHOD, Card, check_call, check_caller
from conduit.model.message import (
    LOCAL_NODE_ID,
    Envelope,
    ErrorInfo,
    InboundState,
    MessageRecord,
    OutboundState,
)
from conduit.model.names import ROOM_PREFIX
from conduit.model.rooms import Room, RoomAction, RoomHeader, find_mentions, get_post_key, get_text
from conduit.model.schemas import ValidationPending
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.outcomes import RESTORED
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.environment import Environment
from conduit.protocol.membership.team import Membership
from conduit.protocol.rooms.catalog import Replica, RoomCatalog

_MAX_MISSED_POSTS = 20
_MAX_MISSED_CHARACTERS = 800  # Of each post.
_MAX_SESSION_BACKLOG = 50
_MAX_HISTORY_GAP = 1000  # Consecutive absent posts after which the older ones count as pruned.
_SKIPPED = ErrorInfo(ErrorCode.EXPIRED, "Newer posts replaced it. It is in the room's history.")


class PostDistributor:
    """A member that collects gets every post. A handler or a bridge gets only its mentions."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        directory: Directory,
        state_machine: MessageStateMachine,
        dispatcher: Dispatcher,
        catalog: RoomCatalog,
    ) -> None:
        self._environment = environment
        self._storage = environment.storage
        self._membership = membership
        self._directory = directory
        self._state_machine = state_machine
        self._dispatcher = dispatcher
        self._catalog = catalog

    def iter_posts(
        self, node_id: str, name: str, before: int, after: int = 0
    ) -> Iterator[MessageRecord]:
        """Yield the posts between two sequence numbers, newest first, skipping deleted ones."""
        own_id = self._membership.identity.node_id
        absent_count = 0
        replica = self._catalog.get_replica(node_id, name)
        sequence = min(before, replica.last_sequence + 1)
        while (sequence := replica.gaps.get(sequence, sequence - 1)) > after:
            post = self._storage.find_message(
                node_id, ROOM_PREFIX + name, get_post_key(sequence, own_id)
            )
            absent_count = 0 if post else absent_count + 1
            if absent_count > _MAX_HISTORY_GAP:
                return
            if post and not post.is_pruned:
                yield post

    def handle_post(self, post: MessageRecord, header: RoomHeader) -> None:
        """Take an unread post from the room's node."""
        node_id, name = post.source_node_id, post.envelope.recipient.removeprefix(ROOM_PREFIX)
        replica = self._catalog.get_replica(node_id, name)
        replica.add_post(header.sequence)
        self._state_machine.transition_to(post, states.READ)
        params = self._storage.get_params(post)
        mentions = find_mentions(get_text(params)) if header.recipients else set()
        for mailbox in header.recipients:
            if not (card := self._directory.find_card(LOCAL_NODE_ID, mailbox)):
                continue
            address = self._directory.get_address(LOCAL_NODE_ID, mailbox)
            is_mentioned = address in mentions or address.partition("@")[0] in mentions
            if _takes_only_mentions(card) and not is_mentioned:
                continue
            refusal, missed = self._find_refusal(card, post.envelope, params), None
            if post.is_restored and "@" in mailbox:  # A bridge cannot mark it.
                refusal = RESTORED
            if refusal and not is_mentioned:
                continue  # The history has it.
            if _takes_only_mentions(card) and not refusal:
                missed = self._summarize_missed(post, replica, mailbox, address)
            copy_header = replace(
                header, action=RoomAction.COPY, recipients=[], is_mention=is_mentioned
            )
            envelope = replace(post.envelope, room=copy_header, extra=missed or None)
            self._deliver_copy(card, envelope, params, refusal, is_restored=post.is_restored)
        self._catalog.put_replica(node_id, name, replica)

    def announce_closures(self) -> None:
        """Tell the local members of each room whose node has left the team, once."""
        for room in self._catalog.list_rooms():
            if room.is_closed and not self._catalog.get_replica(room.node_id, room.name).is_closed:
                self._announce_closure(room)

    def _announce_closure(self, room: Room) -> None:
        replica = replace(self._catalog.get_replica(room.node_id, room.name), is_closed=True)
        self._catalog.put_replica(room.node_id, room.name, replica)
        text = f"{self._catalog.describe_closure(room)} Its history stays on this node."
        params, now = msgspec.json.encode({"text": text}), self._environment.clock.unix_time
        header = RoomHeader(RoomAction.COPY, 0, room.mailbox, f"{room.name}-closed")
        envelope = Envelope("", "", room.mailbox, TEXT_METHOD, now, len(params), room=header)
        for mailbox in room.members.get(LOCAL_NODE_ID, ()):
            card = self._directory.find_card(LOCAL_NODE_ID, mailbox)
            if card and not (
                _takes_only_mentions(card) or self._find_refusal(card, envelope, params)
            ):
                self._deliver_copy(card, envelope, params, None)

    def _find_refusal(self, card: Card, post: Envelope, params: bytes) -> ErrorInfo | None:
        """Return why the agent of `card` does not accept `post`, or None if it does."""
        assert post.room
        address = self._directory.get_address(LOCAL_NODE_ID, card.name)
        try:
            check_caller(card, address, post.room.author, is_teammate=True)
            if card.methods:
                with suppress(ValidationPending):  # Each copy is checked again at its hand-over.
                    check_call(card, address, post.method, params)
            self._state_machine.check_capacity(card.name, address, post.size)
        except ConduitError as error:
            return ErrorInfo(error.code, error.cause)
        return None

    def _deliver_copy(
        self,
        card: Card,
        post: Envelope,
        params: bytes,
        refusal: ErrorInfo | None,
        *,
        is_restored: bool = False,
    ) -> None:
        """With `refusal`, the copy fails at once, which the engine then reports to the room."""
        assert post.room
        if card.wakeable or card.connection_bound:
            self._drop_oldest_post(card.name)
        envelope = replace(
            post,
            id=post.room.post_id,
            sender=f"{post.room.author}/{post.recipient}",
            recipient=card.name,
            thread=post.recipient,
            no_reply="@" not in card.name,  # A bridge returns no answer to a notification.
        )
        outbound = OutboundState(self._environment.boot_id)
        copy = MessageRecord(
            envelope, LOCAL_NODE_ID, LOCAL_NODE_ID, outbound, InboundState(), params
        )
        copy.is_restored = is_restored
        self._state_machine.insert(copy, states.QUEUED if copy.is_bridged else states.DELIVERED)
        if refusal:
            self._state_machine.transition_to(copy, states.FAILED, refusal)
        else:
            self._dispatcher.enqueue(copy)

    def _drop_oldest_post(self, mailbox: str) -> None:
        """A model's next turn must not begin with an unbounded backlog."""
        if self._state_machine.get_unread_count(mailbox) >= _MAX_SESSION_BACKLOG:
            unread = islice(self._storage.iter_unread_requests(mailbox), 4 * _MAX_SESSION_BACKLOG)
            if oldest := next((m for m in unread if m.envelope.is_passive_post), None):
                self._state_machine.transition_to(oldest, states.EXPIRED, _SKIPPED)

    def _summarize_missed(
        self, post: MessageRecord, replica: Replica, mailbox: str, address: str
    ) -> dict[str, Any]:
        """Return the extra fields that show a member the posts since its last mention."""
        assert post.envelope.room
        name, sequence = (
            post.envelope.recipient.removeprefix(ROOM_PREFIX),
            post.envelope.room.sequence,
        )
        after, replica.cursors[mailbox] = replica.cursors.get(mailbox, 0), sequence
        posts = list(
            islice(self.iter_posts(post.source_node_id, name, sequence, after), _MAX_MISSED_POSTS)
        )
        missed = [
            {
                "from": header.author,
                "text": get_text(self._storage.get_params(earlier))[:_MAX_MISSED_CHARACTERS],
            }
            for earlier in reversed(posts)
            if (header := earlier.envelope.room) and header.author != address
        ]
        omitted_count = max(replica.count_between(after, sequence) - len(posts), 0)
        return {"missed": missed, "omitted_count": omitted_count} if missed else {}


def _takes_only_mentions(card: Card) -> bool:
    return card.has_handler or "@" in card.name
