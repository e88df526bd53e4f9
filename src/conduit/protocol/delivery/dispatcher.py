"""Assigning requests to handlers: once each, in order, and within their concurrency limits."""

from msgspec.structs import replace

from conduit.model import states
from conduit.model.message import MessageRecord, UnreadKind
from conduit.protocol.delivery import outcomes
from conduit.protocol.delivery.admission import Admission
from conduit.protocol.delivery.chains import ChainTracker
from conduit.protocol.delivery.job_queue import JobQueue, StreamKey, is_dispatchable
from conduit.protocol.delivery.mailboxes import Mailboxes
from conduit.protocol.delivery.rate_limits import RateLimiter
from conduit.protocol.delivery.retries import RetrySchedule
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.delivery.worker_selection import Orphans, WorkerSelector
from conduit.protocol.delivery.workers import ISOLATION_THRESHOLD, Worker, WorkerConfig
from conduit.protocol.environment import Environment
from conduit.protocol.events import JobCancelled, JobsAssigned
from conduit.protocol.membership.team import Membership


class Dispatcher:
    """The attached handlers, and a queue for each agent that has one."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        state_machine: MessageStateMachine,
        admission: Admission,
        rate_limiter: RateLimiter,
        mailboxes: Mailboxes,
        chains: ChainTracker,
    ) -> None:
        self._environment = environment
        self._clock = environment.clock
        self._membership = membership
        self._state_machine = state_machine
        self._admission = admission
        self._rate_limiter = rate_limiter
        self._mailboxes = mailboxes
        self._chains = chains
        self._workers: dict[str, Worker] = {}  # By token.
        self._workers_by_mailbox: dict[str, list[Worker]] = {}
        self._queues: dict[str, JobQueue] = {}
        self._selector = WorkerSelector(self._clock, admission)
        self._orphans: Orphans = {}
        for message in environment.storage.iter_assigned():
            self._orphans.setdefault(message.worker_token, {})[message.row_id] = message
        # For each blocked job, the messages that it waits for, by lineage key and once a wait.
        self._waits: dict[int, dict[int, list[MessageRecord]]] = {}
        self._retries = RetrySchedule(environment, state_machine)
        # Ordered sets: what `dispatch` must look at.
        self._dirty_mailboxes: dict[str, None] = {}
        self._dirty_chains: dict[tuple[str, str], None] = {}
        self._lent_chains: set[tuple[str, str]] = set()  # Those with a request new in this step.
        self._assigned: dict[str, list[MessageRecord]] = {}
        self._is_paused = False

    # Queries

    def list_orphan_tokens(self) -> list[str]:
        return list(self._orphans)

    def list_workers(self) -> list[Worker]:
        return list(self._workers.values())

    @property
    def has_waits(self) -> bool:
        return bool(self._waits)

    def get_awaited(self, job: MessageRecord) -> dict[int, MessageRecord]:
        """Return the messages that `job`'s handler is blocked on, by lineage key."""
        return {key: waits[0] for key, waits in self._waits.get(job.row_id, {}).items()}

    def has_idle_lender(self, mailbox: str, message: MessageRecord) -> bool:
        """Return whether `message` could start at once in the slot of a job that waits for it."""
        lineage, chain = self._chains.get_lineage(message), message.envelope.chain
        return (mailbox, chain) not in self._lent_chains and any(
            worker.can_lend(row_id) and self._waits[row_id].keys() & lineage
            for worker in self._workers_by_mailbox.get(mailbox, ())
            for row_id in worker.jobs.keys() & self._waits.keys()
        )

    def count_foreign_jobs(self, mailbox: str, node_id: str) -> tuple[int, int]:
        """Return the count and highest row id of the running jobs not from `node_id`'s pools."""
        row_ids = [
            job.row_id
            for worker in self._workers_by_mailbox.get(mailbox, ())
            for job in worker.jobs.values()
            if not (job.envelope.pool and job.source_node_id == node_id)
        ]
        return len(row_ids), max(row_ids, default=0)

    def list_jobs(self, token: str) -> list[MessageRecord]:
        worker = self._workers.get(token)
        return list((worker.jobs if worker else self._orphans.get(token, {})).values())

    def find_job(self, mailbox: str, row_id: int) -> MessageRecord | None:
        for worker in self._workers_by_mailbox.get(mailbox, ()):
            if message := worker.jobs.get(row_id):
                return message
        return None

    def infer_parent(self, mailbox: str) -> MessageRecord | None:
        """Return the deepest request that a persistent handler of `mailbox` is running."""
        workers = self._workers_by_mailbox.get(mailbox, ())
        jobs = [*worker.jobs.values() for worker in workers if worker.config.is_persistent]
        return max(jobs, key=lambda job: (job.envelope.hops, job.row_id)) if jobs else None

    def get_busy_since(self) -> dict[str, float]:
        """Return, for each agent with jobs, the node time at which the oldest was assigned."""
        busy_since: dict[str, float] = {}
        for jobs in (*(worker.jobs for worker in self._workers.values()), *self._orphans.values()):
            if (oldest := next(iter(jobs.values()), None)) and oldest.inbound:
                mailbox, since = oldest.envelope.recipient, oldest.inbound.assigned_at
                busy_since[mailbox] = min(busy_since.get(mailbox, since), since)
        return busy_since

    # Handlers

    def attach(self, config: WorkerConfig, active_row_ids: set[int]) -> None:
        """Register a handler. `active_row_ids` lists the jobs that it started before it
        reconnected. Other jobs assigned to `config.token` never reached it, and are requeued."""
        self.suspend(config.token)
        worker = self._workers[config.token] = Worker(config)
        self._workers_by_mailbox.setdefault(config.mailbox, []).append(worker)
        self._selector.record_attach(config.mailbox)
        jobs = self._orphans.pop(config.token, {}).values()
        for message in sorted(jobs, key=lambda job: (job.envelope.hops, job.row_id)):
            if message.row_id not in active_row_ids:
                self._retries.requeue_interrupted(message, was_started=False)
                continue
            worker.add_job(message, self._find_lender(worker, message))
            self._mark_started(worker, message)
            if message.is_stopping:
                self._environment.emit(JobCancelled(config.token, message))
        self._clock.schedule_timer(self._clock.now)  # For the timeouts of those jobs.
        self.reopen(config.mailbox)

    def drain(self, token: str) -> None:
        """Assign the handler nothing more."""
        if worker := self._workers.get(token):
            worker.drain()

    def pause(self) -> None:
        """From now on, serve only the agents on which a running job waits."""
        self._is_paused = True

    def suspend(self, token: str) -> None:
        """The handler disconnected. It keeps its jobs until it attaches or they are released."""
        if worker := self._workers.pop(token, None):
            mailbox = worker.config.mailbox
            self._workers_by_mailbox[mailbox].remove(worker)
            if not self._workers_by_mailbox[mailbox]:
                del self._workers_by_mailbox[mailbox], self._queues[mailbox]
                self._selector.remove_mailbox(mailbox)
            if worker.jobs:
                self._orphans[token] = worker.jobs

    def release_jobs(self, token: str, started_row_ids: set[int] | None) -> None:
        """A suspended handler exited. With no `started_row_ids`, it may have started any job."""
        mailboxes = set()
        for row_id, message in self._orphans.pop(token, {}).items():
            was_started = started_row_ids is None or row_id in started_row_ids
            self._retries.requeue_interrupted(message, was_started=was_started)
            mailboxes.add(message.envelope.recipient)
        for mailbox in sorted(mailboxes):
            self.reopen(mailbox)

    def acknowledge_start(self, token: str, row_ids: list[int]) -> None:
        if worker := self._workers.get(token):
            for row_id in row_ids:
                if message := worker.jobs.get(row_id):
                    self._mark_started(worker, message)
            self._dirty_mailboxes[worker.config.mailbox] = None

    # Requests

    def enqueue(self, message: MessageRecord) -> None:
        envelope = message.envelope
        if queue := self._queues.get(envelope.recipient):
            queue.enqueue(message)
            self._dirty_mailboxes[envelope.recipient] = None
            if envelope.chain and self._waits:
                self._dirty_chains[envelope.recipient, envelope.chain] = None
                self._lent_chains.add((envelope.recipient, envelope.chain))

    def reopen(self, mailbox: str) -> None:
        """Rebuild the queue, because requests that had left it are unread again."""
        if workers := self._workers_by_mailbox.get(mailbox):
            self._queues[mailbox] = JobQueue(self._environment.storage, mailbox, self._is_guest)
            self._dirty_mailboxes[mailbox] = None
            for job in [*worker.jobs.values() for worker in workers]:
                if job.row_id in self._waits:
                    self._dirty_chains[mailbox, job.envelope.chain_key] = None

    def finish_job(self, message: MessageRecord) -> None:
        """`message` is about to end, which frees its slot, or the head of its stream."""
        token, mailbox = message.worker_token, message.envelope.recipient
        if worker := self._workers.get(token):
            if worker.remove_job(message.row_id):
                self._dirty_chains[mailbox, message.envelope.chain] = None
        elif token in self._orphans:
            self._orphans[token].pop(message.row_id, None)
            if not self._orphans[token]:
                del self._orphans[token]
        self._dirty_mailboxes[mailbox] = None

    def cancel_job(self, message: MessageRecord) -> None:
        if message.worker_token in self._workers:
            self._environment.emit(JobCancelled(message.worker_token, message))

    def detach_job(self, message: MessageRecord) -> None:
        """Stop a running job, and let `message` move on. A copy keeps the slot until it stops."""
        assert message.inbound
        worker = self._workers.get(message.worker_token)
        jobs = worker.jobs if worker else self._orphans[message.worker_token]
        jobs[message.row_id] = replace(message, inbound=replace(message.inbound, is_detached=True))
        self.cancel_job(message)
        self._state_machine.unassign(message, was_started=True)

    def retry_later(self, job: MessageRecord, delay: float | None) -> bool:
        """Return a job that failed temporarily to its queue, unless it has no attempt left."""
        if job.inbound and job.inbound.retry_at and job.unread_kind == UnreadKind.REQUEST:
            return True  # The handler repeats a reply whose response it did not receive.
        worker = self._workers.get(job.worker_token)
        if not (worker and job.inbound) or job.is_stopping:
            return False
        if job.inbound.retry_count + 1 >= worker.config.max_attempts:
            return False
        self._mark_started(worker, job)
        self.finish_job(job)
        self._retries.begin_backoff(job, delay, worker.config.max_attempts)
        self._queues[job.envelope.recipient].enqueue_first(job)
        return True

    def begin_wait(self, job: MessageRecord, awaited: MessageRecord) -> None:
        """`job`'s handler is blocked on `awaited`, so it lends its slot to that one's lineage."""
        waits = self._waits.setdefault(job.row_id, {})
        waits.setdefault(self._chains.get_lineage_key(awaited), []).append(awaited)
        self._dirty_chains[job.envelope.recipient, job.envelope.chain_key] = None
        if self._is_paused:
            self._dirty_mailboxes[awaited.envelope.recipient] = None

    def end_wait(self, job: MessageRecord, awaited: MessageRecord) -> None:
        keys, key = self._waits[job.row_id], self._chains.get_lineage_key(awaited)
        keys[key].pop()
        if not keys[key]:
            del keys[key]
        if not keys:
            del self._waits[job.row_id]

    def handle_timer(self) -> None:
        self._dirty_mailboxes |= self._selector.take_timed_mailboxes()
        for message in self._retries.take_due():
            if queue := self._queues.get(message.envelope.recipient):
                queue.enqueue_first(message)
                self._dirty_mailboxes[message.envelope.recipient] = None
                self._dirty_chains[message.envelope.recipient, message.envelope.chain] = None

    def dispatch(self) -> None:
        """Assign every request that can start now."""
        while self._dirty_mailboxes:
            mailbox, _ = self._dirty_mailboxes.popitem()
            if self._is_paused and not self._has_awaited_request(mailbox):
                continue
            if (queue := self._queues.get(mailbox)) and queue.streams:
                self._dispatch_queue(mailbox, queue)
        while self._dirty_chains:
            (mailbox, chain), _ = self._dirty_chains.popitem()
            self._lent_chains.discard((mailbox, chain))
            if mailbox in self._queues and self._state_machine.get_unread_count(mailbox):
                self._lend_slots(mailbox, chain)
        if self._assigned:
            for token, messages in self._assigned.items():
                self._environment.emit(JobsAssigned(token, messages))
            self._assigned = {}

    def _has_awaited_request(self, mailbox: str) -> bool:
        awaited = (messages[0] for waits in self._waits.values() for messages in waits.values())
        return any(is_dispatchable(message, mailbox) for message in awaited)

    def _dispatch_queue(self, mailbox: str, queue: JobQueue) -> None:
        """Assign requests from `queue` until no slot is free or every stream is blocked."""
        workers = self._workers_by_mailbox[mailbox]
        free_slots = {
            worker: count for worker in workers if (count := self._count_free_slots(worker)) > 0
        }
        blocked: set[StreamKey] = set()
        while free_slots and (key := queue.select_stream(blocked)):
            message = queue.peek(key)
            if message is None:
                continue
            if not self._mailboxes.is_available(message):
                queue.pop(key)
                continue
            assert message.inbound
            if message.inbound.retry_at and self._retries.defer(message):
                # One slot promises that requests also finish in order. A pool promises no order.
                if message.envelope.pool or sum(w.config.concurrency for w in workers) > len(
                    workers
                ):
                    queue.pop(key)
                else:
                    blocked.add(key)
                continue
            worker = self._selector.select_worker(message, workers, free_slots, self._orphans)
            if worker and worker.jobs and message.inbound.run_count >= ISOLATION_THRESHOLD:
                del free_slots[worker]  # It must fall idle first.
            elif worker and self._assign(worker, message):
                queue.pop(key)
                free_slots[worker] -= 1
                if not (free_slots[worker] and worker.free_slots):
                    del free_slots[worker]
            elif message.unread_kind == UnreadKind.REQUEST:
                blocked.add(key)

    def _count_free_slots(self, worker: Worker) -> int:
        """The jobs of a disconnected or a replaced handler occupy the slots of its successor."""
        mailbox = worker.config.mailbox
        others = [other.jobs for other in self._workers_by_mailbox[mailbox] if other.is_draining]
        return worker.free_slots - sum(
            job.envelope.recipient == mailbox and worker.accepts(job.envelope.method)
            for jobs in (*others, *self._orphans.values())
            for job in jobs.values()
        )

    def _lend_slots(self, mailbox: str, chain: str) -> None:
        """Start the unread descendants of awaited messages, ahead of the queue if need be."""
        workers = self._workers_by_mailbox[mailbox]
        lenders = {
            row_id: worker
            for worker in workers
            for row_id in worker.jobs.keys() & self._waits.keys()
            if worker.can_lend(row_id) and worker.jobs[row_id].envelope.chain_key == chain
        }
        for message in self._environment.storage.iter_chain(chain) if lenders else ():
            if not is_dispatchable(message, mailbox) or self._retries.defer(message):
                continue
            lineage = self._chains.get_lineage(message)
            row_id = max((id for id in lenders if self._waits[id].keys() & lineage), default=0)
            if not (row_id and self._mailboxes.is_available(message)):
                continue
            # The lender's own handler may be draining, or may not take this method.
            accepting = [worker for worker in workers if worker.accepts(message.envelope.method)]
            if lenders[row_id] in accepting:
                if self._assign(lenders[row_id], message, row_id):
                    del lenders[row_id]
            elif free := [worker for worker in accepting if self._count_free_slots(worker) > 0]:
                self._assign(free[0], message)

    def _find_lender(self, worker: Worker, message: MessageRecord) -> int:
        """Return the row id of the ancestor whose slot a running `message` occupies, or 0."""
        if message.inbound and worker.can_lend(message.inbound.lender_row_id):
            return message.inbound.lender_row_id
        if worker.free_slots > 0:
            return 0
        for job in reversed(worker.jobs.values()):
            is_ancestor = self._chains.get_lineage_key(job) in message.envelope.ancestors
            if is_ancestor and worker.can_lend(job.row_id):
                return job.row_id
        return 0

    def _assign(self, worker: Worker, message: MessageRecord, lender_row_id: int = 0) -> bool:
        config = worker.config
        if message.row_id in worker.jobs or not self._admission.recheck(message):
            return False
        if message.is_restored and not config.retry_safe:
            self._state_machine.transition_to(message, states.FAILED, outcomes.RESTORED)
            return False
        if config.hourly_limit or message.error:
            followers = self._queues[config.mailbox].iter_from_tail(message)
            if not self._rate_limiter.consume_for_stream(message, followers, config.hourly_limit):
                return False
        self._state_machine.assign(message, config.token, config.retry_safe, lender_row_id)
        worker.add_job(message, lender_row_id)
        if config.timeout:
            self._clock.schedule_timer(self._clock.now + config.timeout)
        if not config.acknowledges:
            self._mark_started(worker, message)
        self._assigned.setdefault(config.token, []).append(message)
        return True

    def _mark_started(self, worker: Worker, message: MessageRecord) -> None:
        worker.record_start(message.row_id, self._clock.now)
        if message.state != states.READ and not message.is_detached:
            # The assignment is what prevents a second run, and it is already durable.
            sync = not message.envelope.delay_ack
            self._state_machine.transition_to(message, states.READ, None, sync)

    def _is_guest(self, node_id: str) -> bool:
        return bool(node_id) and not self._membership.is_member(node_id)
