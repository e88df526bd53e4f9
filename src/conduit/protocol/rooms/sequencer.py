"""The host node's part: keeping a room's members, and numbering and distributing its posts."""

import math
from itertools import islice

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.message import (
    ATTEMPT_INCREMENT,
    LOCAL_NODE_ID,
    Envelope,
    ErrorInfo,
    InboundState,
    MessageRecord,
    OutboundState,
    PendingItem,
)
from conduit.model.names import ROOM_PREFIX
from conduit.model.rooms import RoomAction, RoomHeader, create_non_member_error, get_post_key
from conduit.protocol.delivery.outcomes import RESTORED
from conduit.protocol.delivery.receiver import Receiver
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.environment import Environment
from conduit.protocol.gossip.synchronizer import Synchronizer
from conduit.protocol.membership.team import Membership
from conduit.protocol.rooms.catalog import ENTRY_PREFIX
from conduit.protocol.rooms.posts import PostDistributor
from conduit.protocol.storage import RecordKind
from conduit.protocol.transport.peers import PeerTable

_MAX_POSTS_PER_SECOND = 10_000  # More than any node can number.


class _HostedRoom(Struct):
    """The field names are persisted. This node's own id is LOCAL_NODE_ID."""

    members: dict[str, list[str]] = {}
    sent_through: dict[str, int] = {}  # The last post sent to each node that has no member now.
    min_sequence: int = 0  # Of the next post, after a restore.


class RoomSequencer:
    """Each post becomes one message to this node, and one to every other node with a member."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        directory: Directory,
        peers: PeerTable,
        synchronizer: Synchronizer,
        state_machine: MessageStateMachine,
        receiver: Receiver,
        posts: PostDistributor,
    ) -> None:
        self._environment = environment
        self._storage = storage = environment.storage
        self._membership = membership
        self._directory = directory
        self._peers = peers
        self._synchronizer = synchronizer
        self._state_machine = state_machine
        self._receiver = receiver
        self._posts = posts
        records = storage.get_records(RecordKind.ROOM)
        self._rooms = {key: msgspec.json.decode(v, type=_HostedRoom) for key, v in records.items()}
        for name in self._rooms:
            self._publish(name)

    def create_room(self, name: str, mailbox: str) -> None:
        self._rooms[name] = _HostedRoom({LOCAL_NODE_ID: [mailbox]})
        self._save(name)

    def skip_used_sequences(self, backup_age: float) -> None:
        """After a restore, skip every number that members can have received since the backup."""
        skipped_count = math.ceil((max(backup_age, 0) + 1) * _MAX_POSTS_PER_SECOND)
        for name, room in self._rooms.items():
            room.min_sequence = (
                max(self._get_last_sequence(name), room.min_sequence) + skipped_count
            )
            self._save(name)

    def handle_request(self, message: MessageRecord, action: RoomAction) -> None:
        """Apply and answer a member's unread post, join or leave."""
        name = message.envelope.recipient.removeprefix(ROOM_PREFIX)
        try:
            if name not in self._rooms:
                raise ConduitError(ErrorCode.UNKNOWN_ROOM, f"There is no room '{name}' there.")
            if action == RoomAction.POST:
                if message.is_restored:  # The members may have it under another number.
                    raise ConduitError(RESTORED.code, RESTORED.message)
                self._post(name, message)
            elif action == RoomAction.JOIN:
                self._join(name, message.source_node_id, message.envelope.sender)
            else:
                self._leave(name, message.source_node_id, message.envelope.sender)
        except ConduitError as error:
            self._receiver.end(message, states.FAILED, ErrorInfo.of(error))
        else:
            self._receiver.reply(message, b'{"sequence":%d}' % self._get_last_sequence(name))

    def _post(self, name: str, message: MessageRecord) -> None:
        """Give `message` the room's next sequence number, and send it to the members' nodes."""
        envelope, members = message.envelope, self._rooms[name].members
        author = self._directory.get_address(message.source_node_id, envelope.sender)
        if envelope.sender not in members.get(message.source_node_id, ()):
            raise create_non_member_error(author, envelope.sender, name)
        sequence = max(self._get_last_sequence(name) + 1, self._rooms[name].min_sequence)
        self._storage.put_record(RecordKind.COUNTER, ROOM_PREFIX + name, b"%d" % sequence)
        post = Envelope(
            "",
            envelope.recipient,
            envelope.recipient,
            envelope.method,
            self._environment.clock.unix_time,
            envelope.size,
            envelope.digest % ATTEMPT_INCREMENT,
            reply_to=envelope.reply_to,
            chain=envelope.chain_key,
            parent_id=envelope.parent_id,
            hops=envelope.hops,
            attachments=envelope.attachments,
            no_reply=True,
            traceparent=envelope.traceparent,
        )
        params = self._storage.get_params(message)
        for node_id in dict.fromkeys((LOCAL_NODE_ID, *members)):
            recipients = [
                mailbox
                for mailbox in members.get(node_id, ())
                if (node_id, mailbox) != (message.source_node_id, envelope.sender)
            ]
            header = RoomHeader(RoomAction.DISTRIBUTE, sequence, author, envelope.id, recipients)
            self._send_post(node_id, post, header, params)

    def _send_post(self, node_id: str, post: Envelope, header: RoomHeader, params: bytes) -> None:
        if node_id and not self._membership.is_member(node_id):
            return
        key = get_post_key(header.sequence, node_id or self._membership.identity.node_id)
        item = PendingItem.REQUEST if node_id else PendingItem.NONE
        message = MessageRecord(
            replace(post, id=key, room=header),
            LOCAL_NODE_ID,
            node_id,
            OutboundState(self._environment.boot_id, item),
            None if node_id else InboundState(),
            params,
        )
        self._state_machine.insert(message, states.QUEUED if node_id else states.DELIVERED)
        if node_id:
            self._peers.connections[node_id].outbox.enqueue_request(message)

    def _join(self, name: str, node_id: str, mailbox: str) -> None:
        room = self._rooms[name]
        if mailbox in room.members.get(node_id, ()):
            return
        if sum(map(len, room.members.values())) >= limits.ROOM_MEMBERS:
            cause = f"A room takes {limits.ROOM_MEMBERS:,} members."
            raise ConduitError(ErrorCode.TOO_LARGE, cause)
        if node_id and node_id not in room.members:
            self._send_history(name, node_id, room.sent_through.pop(node_id, 0))
        room.members.setdefault(node_id, []).append(mailbox)
        self._save(name)

    def _send_history(self, name: str, node_id: str, after: int) -> None:
        posts = self._posts.iter_posts(
            LOCAL_NODE_ID, name, self._get_last_sequence(name) + 1, after
        )
        for post in reversed(list(islice(posts, limits.ROOM_BACKLOG))):
            if header := post.envelope.room:
                params = self._storage.get_params(post)
                self._send_post(node_id, post.envelope, replace(header, recipients=[]), params)

    def _leave(self, name: str, node_id: str, mailbox: str) -> None:
        room = self._rooms[name]
        if mailbox in room.members.get(node_id, ()):
            room.members[node_id].remove(mailbox)
            if not room.members[node_id]:
                del room.members[node_id]
                room.sent_through[node_id] = self._get_last_sequence(name)
            self._save(name)

    def _get_last_sequence(self, name: str) -> int:
        return int(self._storage.get_record(RecordKind.COUNTER, ROOM_PREFIX + name) or 0)

    def _save(self, name: str) -> None:
        self._storage.put_record(RecordKind.ROOM, name, msgspec.json.encode(self._rooms[name]))
        self._publish(name)

    def _publish(self, name: str) -> None:
        own_id, members = self._membership.identity.node_id, self._rooms[name].members
        entry = msgspec.json.encode({key or own_id: value for key, value in members.items()})
        self._synchronizer.publish_entries({ENTRY_PREFIX + name: entry})
