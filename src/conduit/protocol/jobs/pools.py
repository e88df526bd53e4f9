"""Assigning the messages for `any:NAME` to workers, and moving those that a worker cannot run."""

import math
from collections import deque
from functools import partial
from itertools import islice

from msgspec import Struct

from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.cards import DirectoryEntry
from conduit.model.message import (
    ATTEMPT_INCREMENT,
    ErrorInfo,
    MessageRecord,
    PendingItem,
    SendRequest,
)
from conduit.model.schemas import ValidationPending
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.mailboxes import Mailboxes
from conduit.protocol.delivery.outcomes import RESTORED
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.environment import Environment
from conduit.protocol.jobs.failover import Failover
from conduit.protocol.jobs.held import HeldMessages
from conduit.protocol.jobs.pool_workers import PoolWorkers, WorkerKey, get_worker_key
from conduit.protocol.transport.peers import PeerTable

_CHECK_INTERVAL_SECONDS = 0.25
_UNREAD_SECONDS = 0.25  # A job that is unread for this long may move to a free worker.
_OFFLINE_SECONDS = 10.0  # For a restart, after the peer timeout or the node's own notice.
_LOOKAHEAD = 32  # How far a job may overtake those that no free worker accepts.

type _QueueKey = tuple[str, str, str]  # The pool, the sender and the method.


class _Assignment(Struct):
    """A pool's message, and the worker that it was given to."""

    message: MessageRecord
    worker: WorkerKey
    assigned_at: float
    offline_since: float = math.inf


class PoolScheduler:
    """Holds each job until a worker is free. The local senders take turns."""

    def __init__(
        self,
        environment: Environment,
        directory: Directory,
        peers: PeerTable,
        state_machine: MessageStateMachine,
        mailboxes: Mailboxes,
        dispatcher: Dispatcher,
        workers: PoolWorkers,
        held: HeldMessages,
        failover: Failover,
    ) -> None:
        self._environment = environment
        self._clock = environment.clock
        self._storage = environment.storage
        self._directory = directory
        self._peers = peers
        self._state_machine = state_machine
        self._mailboxes = mailboxes
        self._dispatcher = dispatcher
        self._workers = workers
        self._held = held
        self._failover = failover
        self._queues: dict[_QueueKey, deque[int]] = {}  # Row ids.
        self._assignments: dict[int, _Assignment] = {}
        self._refusals: set[tuple[int, WorkerKey]] = set()  # Cached contract checks.
        self._checked_row_ids: set[int] = set()  # Those that `_find_params_error` has passed.
        self._refusals_revision = -1
        self._validating: set[int] = set()  # The row ids that have a slow check in progress.
        self._next_check_at = math.inf
        for message in self._storage.list_assigned_pool_jobs():
            self.add_assignment(message)

    def select_worker(self, pool: str, request: SendRequest) -> DirectoryEntry | None:
        """Return the worker for a new job, or None if it must be held. Raise if none can ever."""
        if request.defers_validation:
            return None
        call = (request.sender, request.method, request.params, request.verified)
        if not (request.delay or self._queues):
            for entry in self._workers.list_free(pool):
                if not self._workers.get_error(entry, *call):
                    return entry
        self._workers.check_call(pool, *call)
        return None

    def hold(self, message: MessageRecord) -> None:
        """Take a held message that is new, or was loaded at start-up."""
        envelope = message.envelope
        if envelope.pool and envelope.not_before <= self._clock.now:
            self._get_queue(message).append(message.row_id)
        else:
            self._held.delay(message)

    def add_assignment(self, message: MessageRecord) -> None:
        key, now = self._workers.add_job(message), self._clock.now
        self._assignments[message.row_id] = _Assignment(message, key, now)
        self._next_check_at = min(self._next_check_at, now + _CHECK_INTERVAL_SECONDS)
        self._clock.schedule_timer(self._next_check_at)

    def assign(self, message: MessageRecord, entry: DirectoryEntry) -> None:
        digest = message.envelope.digest + ATTEMPT_INCREMENT
        self._held.release(message, entry.node, entry.card.name, digest)
        self.add_assignment(message)

    def requeue(
        self,
        message: MessageRecord,
        *,
        may_be_running: bool = False,
        is_confirmed_unread: bool = False,
    ) -> None:
        """Take a job back from its worker, and put it at the head of its queue."""
        if assignment := self._assignments.pop(message.row_id, None):
            self._workers.remove_job(assignment.worker, was_finished=False)
        if may_be_running:
            self._failover.abandon(message)
        else:
            self._held.reclaim(message, is_confirmed_unread=is_confirmed_unread)
        if message.is_restored and not may_be_running:  # It may have moved once already, and run.
            self._state_machine.transition_to(message, states.FAILED, RESTORED)
        else:
            self._get_queue(message).appendleft(message.row_id)

    def can_run_again(self, message: MessageRecord) -> bool:
        """Return whether a job may go to another worker with no word from its present one."""
        card = self._directory.find_card(message.destination_node_id, message.envelope.recipient)
        is_safe = not message.transmitted or (card is not None and card.retry_safe)
        return is_safe and message.is_active

    def assign_to_lender(self, message: MessageRecord) -> None:
        """Let a held job that is awaited pass its queue, if a waiting ancestor can lend a slot."""
        is_due = message.envelope.not_before <= self._clock.now
        if message.pending_item == PendingItem.HELD and message.envelope.pool and is_due:
            for entry in self._list_lenders(message):
                if self.accepts(entry, message):
                    self.assign(message, entry)
                    return

    def handle_change(self, message: MessageRecord) -> None:
        is_over = message.state in states.TERMINAL_STATES or message.is_finished
        if is_over and (assignment := self._assignments.pop(message.row_id, None)):
            self._workers.remove_job(assignment.worker, was_finished=bool(self._queues))

    def schedule(self) -> None:
        """Assign every held job for which a worker is free."""
        has_assigned = bool(self._queues)
        while has_assigned:
            has_assigned = False
            for key, queue in list(self._queues.items()):
                if self._assign_next(key[0], queue):
                    has_assigned = True
                    self._queues[key] = self._queues.pop(key)  # Its turn is over.
                if not queue:
                    del self._queues[key]
            if not self._queues:
                self._workers.clear_credits()
                self._refusals.clear()
                self._checked_row_ids.clear()

    def handle_timer(self) -> None:
        for message in self._held.take_due():
            if message.envelope.pool:
                self.hold(message)
            else:
                route = (message.destination_node_id, message.envelope.recipient)
                self._held.release(message, *route, message.envelope.digest)
        if self._clock.now >= self._next_check_at:
            self._check_assignments()
            interval = _CHECK_INTERVAL_SECONDS if self._assignments else math.inf
            self._next_check_at = self._clock.now + interval
        self._clock.schedule_timer(self._next_check_at)
        self._failover.handle_timer()

    def _assign_next(self, pool: str, queue: deque[int]) -> bool:
        """Return whether a job left `queue`."""
        free = self._workers.list_free(pool)
        if not (free or self._dispatcher.has_waits):
            return False
        for row_id in islice(queue, _LOOKAHEAD if free else 1):
            message = self._storage.get_message(row_id)
            if message is None or message.pending_item != PendingItem.HELD:
                queue.remove(row_id)
                return True
            for entry in free or self._list_lenders(message):
                if self.accepts(entry, message):
                    queue.remove(row_id)
                    self.assign(message, entry)
                    return True
            if row_id in self._validating:
                return False
            if free and (error := self._find_params_error(message)):
                queue.remove(row_id)
                self._state_machine.transition_to(message, states.FAILED, error)
                return True
        return False

    def _find_params_error(self, message: MessageRecord) -> ErrorInfo | None:
        """Return an error if each worker that takes the sender and method refuses the params.

        A job that was sent before its workers were known must not block the jobs behind it.
        """
        self._expire_contract_checks()
        if message.row_id in self._checked_row_ids:
            return None
        self._checked_row_ids.add(message.row_id)
        envelope, params_error = message.envelope, None
        call = (envelope.sender, envelope.method, self._storage.get_params(message))
        for entry in self._workers.list_workers(envelope.pool):
            try:
                if not (error := self._workers.get_error(entry, *call, envelope.verified)):
                    return None
            except ValidationPending as pending:
                self._checked_row_ids.discard(message.row_id)
                self._defer(message, pending)
                return None
            if error.code == ErrorCode.INVALID_PARAMS:
                params_error = params_error or ErrorInfo.of(error)
        return params_error

    def _defer(self, message: MessageRecord, pending: ValidationPending) -> None:
        self._validating.add(row_id := message.row_id)
        self._environment.defer(
            ("pool", row_id), pending, partial(self._validating.discard, row_id)
        )

    def _expire_contract_checks(self) -> None:
        if self._refusals_revision != self._directory.revision:
            self._refusals_revision = self._directory.revision
            self._refusals, self._checked_row_ids = set(), set()

    def _list_lenders(self, message: MessageRecord) -> list[DirectoryEntry]:
        """Return the local workers on which an ancestor of `message` waits, with its slot idle."""
        return [
            entry
            for entry in self._workers.list_online(message.envelope.pool)
            if not entry.node and self._dispatcher.has_idle_lender(entry.card.name, message)
        ]

    def accepts(self, entry: DirectoryEntry, message: MessageRecord) -> bool:
        key, envelope = (message.row_id, get_worker_key(entry)), message.envelope
        self._expire_contract_checks()
        if key in self._refusals or message.row_id in self._validating:
            return False
        if self._failover.has_attempt(message, entry.node):
            return False
        call = (envelope.sender, envelope.method, self._storage.get_params(message))
        try:
            if self._workers.get_error(entry, *call, envelope.verified):
                self._refusals.add(key)
        except ValidationPending as pending:
            self._defer(message, pending)
            return False
        return key not in self._refusals

    def _check_assignments(self) -> None:
        """Move assigned jobs off workers that are offline or do not start them."""
        now, claimed_count = self._clock.now, 0
        for assignment in list(self._assignments.values()):
            message, (node_id, mailbox) = assignment.message, assignment.worker
            if not message.is_active:
                continue
            if node_id and not self._peers.is_online(node_id):
                assignment.offline_since = min(assignment.offline_since, now)
                is_due = now >= assignment.offline_since + _OFFLINE_SECONDS * message.transmitted
                if is_due and self.can_run_again(message) and self._list_alternatives(assignment):
                    self.requeue(message, may_be_running=True)
                continue
            assignment.offline_since = math.inf
            card = self._directory.find_card(node_id, mailbox)
            if not (card and card.online):
                can_move = message.state != states.READ or (card and card.retry_safe)
                if can_move and self._list_alternatives(assignment):
                    self._withdraw(message)
            elif (
                message.state == states.DELIVERED
                and now >= assignment.assigned_at + _UNREAD_SECONDS
                and not (message.error or self._queues)
            ):
                counts = map(self._workers.count_free_slots, self._list_alternatives(assignment))
                if sum(max(count, 0) for count in counts) > claimed_count:
                    claimed_count += 1
                    self._withdraw(message)

    def _list_alternatives(self, assignment: _Assignment) -> list[DirectoryEntry]:
        return [
            entry
            for entry in self._workers.list_online(assignment.message.envelope.pool)
            if get_worker_key(entry) != assignment.worker
            and self.accepts(entry, assignment.message)
        ]

    def _withdraw(self, message: MessageRecord) -> None:
        """Take a job back if it is unread. Another node confirms that in a report."""
        if not message.destination_node_id:
            if self._mailboxes.is_withdrawable(message):
                self.requeue(message)
        elif not message.pending_item:
            self._state_machine.set_pending_item(message, PendingItem.CANCEL)
            self._peers.connections[message.destination_node_id].outbox.enqueue_cancel(message)

    def _get_queue(self, message: MessageRecord) -> deque[int]:
        envelope = message.envelope
        return self._queues.setdefault((envelope.pool, envelope.sender, envelope.method), deque())
