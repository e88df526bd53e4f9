"""Messages that the sender's node holds back: for a delay, or until a pool has a free worker."""

import heapq
from collections.abc import Iterator

from conduit.model import states
from conduit.model.message import LOCAL_NODE_ID, MessageRecord, PendingItem, UnreadKind
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.environment import Environment
from conduit.protocol.transport.peers import PeerTable


class HeldMessages:
    """Moves messages between `PendingItem.HELD` and the ordinary delivery path."""

    def __init__(
        self,
        environment: Environment,
        peers: PeerTable,
        state_machine: MessageStateMachine,
        dispatcher: Dispatcher,
    ) -> None:
        self._environment = environment
        self._peers = peers
        self._state_machine = state_machine
        self._dispatcher = dispatcher
        self._delayed: list[tuple[float, int]] = []  # A heap of `not_before` and row id.
        self._released_to_bridges: dict[int, MessageRecord] = {}

    def delay(self, message: MessageRecord) -> None:
        heapq.heappush(self._delayed, (message.envelope.not_before, message.row_id))
        self._environment.clock.schedule_timer(message.envelope.not_before)

    def take_due(self) -> list[MessageRecord]:
        """Return the messages whose delay has ended, and that are still held."""
        clock, due = self._environment.clock, []
        while self._delayed and self._delayed[0][0] <= clock.now:
            message = self._environment.storage.get_message(heapq.heappop(self._delayed)[1])
            if message and message.pending_item == PendingItem.HELD:
                due.append(message)
        if self._delayed:
            clock.schedule_timer(self._delayed[0][0])
        return due

    def release(self, message: MessageRecord, node_id: str, recipient: str, digest: int) -> None:
        """Send a held message, behind everything that its sender has sent so far."""
        item = PendingItem.REQUEST if node_id else PendingItem.NONE
        self._state_machine.reroute(message, node_id, recipient, digest, item)
        if node_id:
            self._peers.connections[node_id].outbox.enqueue_request(message)
        else:
            self._state_machine.deliver_locally(message)
            self._dispatcher.enqueue(message)
            if message.is_bridged:
                self._released_to_bridges[message.row_id] = message

    def iter_for_bridge(self, mailbox: str, after: int) -> Iterator[MessageRecord]:
        """Yield the unread requests past row id `after`, and any since released behind it."""
        for row_id, message in list(self._released_to_bridges.items()):
            if row_id <= after and message.envelope.recipient == mailbox:
                del self._released_to_bridges[row_id]
                if message.unread_kind == UnreadKind.REQUEST:
                    yield message
        for message in self._environment.storage.iter_unread_requests(mailbox, after):
            self._released_to_bridges.pop(message.row_id, None)
            yield message

    def reclaim(self, message: MessageRecord, *, is_confirmed_unread: bool = False) -> None:
        """Take a pool's message from its worker, and hold it. The worker is not told."""
        may_have_run = message.inbound.delivery_count if message.inbound else message.transmitted
        if may_have_run and not is_confirmed_unread:
            self._state_machine.record_earlier_run(message)
        if peer := self._peers.connections.get(message.destination_node_id):
            peer.outbox.remove_request(message)
        elif message.worker_token:
            self._dispatcher.detach_job(message)
        envelope = message.envelope
        self._state_machine.reroute(
            message, LOCAL_NODE_ID, envelope.pool, envelope.digest, PendingItem.HELD
        )
        if message.state != states.QUEUED:
            self._state_machine.return_to_queued(message)
