"""Breaking cycles of handlers that wait for each other, on one node or across the team.

Each node tells the members what its handlers have been waiting for. A running job waits for the
messages that it awaits. An unread one waits for the queue of its recipient, and a queue with no
free slot waits for the jobs that occupy the slots. One with a free slot can still wait for the
queue of another method, since a sender's requests start in order.
"""

import math
from collections.abc import Iterator
from itertools import islice

from conduit import limits
from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.cards import Card
from conduit.model.message import LOCAL_NODE_ID, ErrorInfo, MessageRecord, PendingItem, UnreadKind
from conduit.protocol.delivery.chains import ChainTracker, compute_key
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.job_queue import is_dispatchable
from conduit.protocol.delivery.receiver import Receiver
from conduit.protocol.delivery.workers import Worker
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.environment import Environment
from conduit.protocol.jobs.pool_workers import PoolWorkers
from conduit.protocol.jobs.pools import PoolScheduler
from conduit.protocol.jobs.wait_graph import Graph, find_cycle, find_stuck
from conduit.protocol.membership.team import Membership
from conduit.protocol.transport.connection import PeerConnection
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.wire.items import MAX_WAIT_VERTICES, WaitReport, WaitVertex

_INTERVAL_SECONDS = 1.0
_REPORT_LIFETIME_SECONDS = 2.5
_CONFIRMATION_COUNT = 4  # More intervals than a stale report lasts.
_MAX_SCANNED_REQUESTS = 1000
_OTHER_METHODS = ""


class DeadlockDetector:
    """Fails one unread request of each cycle, on the node that holds it."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        directory: Directory,
        peers: PeerTable,
        chains: ChainTracker,
        dispatcher: Dispatcher,
        receiver: Receiver,
        pool_workers: PoolWorkers,
        pools: PoolScheduler,
    ) -> None:
        self._environment = environment
        self._membership = membership
        self._directory = directory
        self._peers = peers
        self._chains = chains
        self._dispatcher = dispatcher
        self._receiver = receiver
        self._pool_workers = pool_workers
        self._pools = pools
        self._reports: dict[str, tuple[float, list[WaitVertex]]] = {}  # With the arrival time.
        self._previous_keys: set[int] = set()
        self._stuck_counts: dict[int, int] = {}
        self._next_check_at = math.inf

    def schedule_check(self) -> None:
        clock = self._environment.clock
        self._next_check_at = min(self._next_check_at, clock.now + _INTERVAL_SECONDS)
        clock.schedule_timer(self._next_check_at)

    def handle_report(self, peer: PeerConnection, report: WaitReport) -> None:
        if self._membership.is_member(peer.node_id):
            self._reports[peer.node_id] = (self._environment.clock.now, report.vertices)

    def handle_timer(self) -> None:
        clock = self._environment.clock
        if clock.now < self._next_check_at:
            clock.schedule_timer(self._next_check_at)
            return
        self._next_check_at = math.inf
        for job in [*worker.jobs.values() for worker in self._dispatcher.list_workers()]:
            for message in self._dispatcher.get_awaited(job).values():
                self._pools.assign_to_lender(message)
        current = list(islice(self._iter_vertices(), MAX_WAIT_VERTICES))
        own = [vertex for vertex in current if vertex.key in self._previous_keys]
        self._previous_keys = {vertex.key for vertex in current}
        for node_id, peer in self._peers.connections.items():
            if own and peer.path and self._membership.is_member(node_id):
                peer.enqueue_items(WaitReport(own))
        self._check(own)
        if self._dispatcher.has_waits:
            self.schedule_check()

    def _check(self, own: list[WaitVertex]) -> None:
        oldest = self._environment.clock.now - _REPORT_LIFETIME_SECONDS
        self._reports = {key: value for key, value in self._reports.items() if value[0] > oldest}
        sources = {node_id: report[1] for node_id, report in self._reports.items()}
        sources[LOCAL_NODE_ID] = own
        stuck = find_stuck({v.key: v for vertices in sources.values() for v in vertices})
        self._stuck_counts = {key: self._stuck_counts.get(key, 0) + 1 for key in stuck}
        for node_id, vertices in sources.items():
            for vertex in vertices:
                if vertex.request_id and vertex.key in stuck:
                    storage = self._environment.storage
                    message = storage.find_message(node_id, vertex.sender, vertex.request_id)
                    if message and message.inbound and self._break_cycle(stuck, vertex, message):
                        return

    def _break_cycle(self, stuck: Graph, vertex: WaitVertex, message: MessageRecord) -> bool:
        """Unblock `message`, or fail it if its cycle is confirmed. Return whether it acted."""
        if message.pending_item == PendingItem.HELD:
            # A worker on which one of its ancestors waits can run it in that one's slot.
            for entry in self._pool_workers.list_online(message.envelope.pool):
                queue = stuck.get(self._get_queue_key(entry.node, entry.card, message))
                has_lender = queue and not set(queue.successors).isdisjoint(
                    message.envelope.ancestors
                )
                if has_lender and self._pools.accepts(entry, message):
                    self._pools.assign(message, entry)
                    return True
        elif message.unread_kind != UnreadKind.REQUEST:
            return False
        if self._stuck_counts[vertex.key] < _CONFIRMATION_COUNT:
            return False
        cycle = find_cycle(stuck, vertex.key)
        if not cycle or any(self._stuck_counts[v.key] < _CONFIRMATION_COUNT for v in cycle):
            return False
        addresses = [v.address for v in cycle if v.address]
        text = (
            f"These handlers wait for each other, and have no free slot: "
            f"{' -> '.join([addresses[-1], *addresses])}. This request was failed to end that. "
            "Increase a handler's concurrency, or do not wait for the reply."
        )
        error = ErrorInfo(ErrorCode.DEADLOCK, text[: limits.ERROR_LENGTH])
        self._receiver.end(message, states.FAILED, error)
        return True

    def _iter_vertices(self) -> Iterator[WaitVertex]:
        by_mailbox: dict[str, list[Worker]] = {}
        for worker in self._dispatcher.list_workers():
            by_mailbox.setdefault(worker.config.mailbox, []).append(worker)
            for job in worker.jobs.values():
                if awaited := self._dispatcher.get_awaited(job):
                    address = self._directory.get_address(LOCAL_NODE_ID, worker.config.mailbox)
                    yield WaitVertex(self._chains.get_lineage_key(job), list(awaited), address)
                    yield from filter(None, map(self._create_request_vertex, awaited.values()))
        for mailbox, workers in by_mailbox.items():
            card = self._directory.find_card(LOCAL_NODE_ID, mailbox)
            jobs = (job for worker in workers for job in worker.jobs.values())
            if card and any(map(self._dispatcher.get_awaited, jobs)):
                yield from self._iter_queue_vertices(card, workers)

    def _iter_queue_vertices(self, card: Card, workers: list[Worker]) -> Iterator[WaitVertex]:
        """Use the same methods as `_get_queue_key`, which other nodes apply to the card."""
        blockers = self._find_blocking_queues(card) if len(workers) > 1 else {}
        for method in (_OTHER_METHODS, *card.methods):
            key = compute_key(self._membership.identity.node_id, f"{card.name}:", method)
            accepting = [worker for worker in workers if worker.accepts(method)]
            jobs = [*worker.jobs.values() for worker in accepting]
            if any(worker.free_slots > 0 for worker in accepting):
                if key in blockers:
                    yield WaitVertex(key, sorted(blockers[key]))
            elif any(map(self._dispatcher.get_awaited, jobs)):
                yield WaitVertex(key, list(map(self._chains.get_lineage_key, jobs)))

    def _find_blocking_queues(self, card: Card) -> dict[int, set[int]]:
        """Map a queue to those that hold the first unread request of one of its senders."""
        head_keys: dict[tuple[str, str], int] = {}
        blockers: dict[int, set[int]] = {}
        unread = self._environment.storage.iter_unread_requests(card.name)
        for message in islice(unread, _MAX_SCANNED_REQUESTS):
            if is_dispatchable(message, card.name):
                key = self._get_queue_key(LOCAL_NODE_ID, card, message)
                stream = (message.source_node_id, message.envelope.sender)
                if (head_key := head_keys.setdefault(stream, key)) != key:
                    blockers.setdefault(key, set()).add(head_key)
        return blockers

    def _create_request_vertex(self, message: MessageRecord) -> WaitVertex | None:
        envelope, node_id = message.envelope, message.destination_node_id
        if envelope.is_for_requester or envelope.not_before > self._environment.clock.now:
            return None
        if message.pending_item == PendingItem.HELD:
            queues = [(e.node, e.card) for e in self._pool_workers.list_online(envelope.pool)]
        elif message.state == states.DELIVERED or (
            message.error is not None and message.error.code == ErrorCode.RETRY_LATER
        ):
            card = self._directory.find_card(node_id, envelope.recipient)
            queues = [(node_id, card)] if card else []
        else:
            return None
        successors = [self._get_queue_key(*queue, message) for queue in queues]
        key = self._chains.get_lineage_key(message)
        return WaitVertex(key, successors, "", envelope.sender, envelope.id)

    def _get_queue_key(self, node_id: str, card: Card, message: MessageRecord) -> int:
        method = message.envelope.method
        return compute_key(
            node_id or self._membership.identity.node_id,
            f"{card.name}:",
            method if method in card.methods else _OTHER_METHODS,
        )
