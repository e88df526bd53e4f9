"""One room, with the agent `member` of each node. Every member must see one order of posts."""

from functools import partial

import msgspec

from conduit import limits
from conduit.model import states
from conduit.model.cards import TEXT_METHOD, Card
from conduit.model.message import SendRequest, UnreadKind
from conduit.model.rooms import RoomAction
from conduit.protocol import events
from tests.simulation.node import NodeObserver
from tests.simulation.tracking import SECRET, require


class SimulatedRoom:
    def __init__(self, nodes):
        """The first of `nodes` hosts the room. They must all be members of its team."""
        self.post_ids = {}  # By sequence number, as the first node to show one reported it.
        self.members = [RoomMember(self, node) for node in nodes]
        nodes[0].call(lambda engine: engine.create_room("hall", "member"))

    def record_post(self, sequence, post_id):
        """An author's ids are `NODE-NUMBER`, with increasing numbers."""
        require(self.post_ids.setdefault(sequence, post_id) == post_id, "room order", post_id)
        author = post_id.partition("-")[0]
        own_ids = [key for _, key in sorted(self.post_ids.items()) if key.startswith(author)]
        require(own_ids == sorted(set(own_ids)), "room order", own_ids)

    def get_divergence(self, node_ids):
        for member in self.members:
            if member.node_id in node_ids and (divergence := member.get_divergence()):
                return f"the room member on {member.node} {divergence}"
        return None


class RoomMember(NodeObserver):
    def __init__(self, room, node):
        self._room = room
        self.node, self.node_id = node, node.id
        self._request_count = 0
        self._pending_ids = set()
        self._joined_at_sequence = None
        self.received_sequences = []
        node.observers.append(self)
        node.call(lambda engine: engine.put_card(Card("member")))

    def join_or_post(self):
        self._request_count += 1
        request_id = f"{self.node.name}-{self._request_count:03}"
        params = msgspec.json.encode({"text": f"{SECRET.decode()} {request_id}"})
        request = SendRequest("member", "room:hall", TEXT_METHOD, params, request_id, True)
        action = RoomAction.JOIN if self._joined_at_sequence is None else RoomAction.POST
        self.node.call(partial(self._send, request, action))

    def _send(self, request, action, engine):
        if engine.node_id == self.node_id and not engine.send_to_room(request, action).is_finished:
            self._pending_ids.add(request.id)

    def on_start(self):
        self._collect()

    def on_event(self, event):
        node = self.node
        for record in event.messages if isinstance(event, events.MessagesChanged) else ():
            envelope = record.envelope
            if envelope.sender == "member" and record.outbound and record.is_finished:
                result = record.state == states.ANSWERED and node.storage.get_result(record)
                self._pending_ids.discard(envelope.id)
                node.call_after_commit(partial(self._on_finished, envelope, result))
            elif envelope.recipient == "member" and record.unread_kind == UnreadKind.REQUEST:
                node.call_after_commit(self._collect)

    def _on_finished(self, envelope, result):
        if not result:
            return
        sequence = msgspec.json.decode(result)["sequence"]
        if envelope.room.action == RoomAction.POST:
            self._room.record_post(sequence, envelope.id)
        elif self._joined_at_sequence is None:
            self._joined_at_sequence = sequence

    def _collect(self):
        for record in self.node.engine.collect("member", self, 100):
            is_redelivered = record.delivery_count > 1
            self.node.call_after_commit(partial(self._read, record, is_redelivered))

    def _read(self, record, is_redelivered):
        header, received = record.envelope.room, self.received_sequences
        is_post = header.action == RoomAction.COPY and header.sequence
        if is_post and not (is_redelivered and header.sequence in received):
            require(header.sequence > max(received, default=0), "room order", header, received)
            params = self.node.storage.get_params(record)
            require(header.post_id.encode() in params, "request is unaltered", header)
            self._room.record_post(header.sequence, header.post_id)
            received.append(header.sequence)
        self.node.engine.confirm_leases(self, [record.row_id])

    def get_divergence(self):
        if self._pending_ids:
            return f"has no result for {sorted(self._pending_ids)}"
        # A full mailbox gets no copy, since the room's history has the post.
        if self._joined_at_sequence is None or limits.UNREAD_MESSAGES == 1:
            return None
        missing = [
            sequence
            for sequence, post_id in self._room.post_ids.items()
            if sequence > self._joined_at_sequence
            and sequence not in self.received_sequences
            and not post_id.startswith(self.node.name)
        ]
        return f"lacks the posts {missing}" if missing else None
