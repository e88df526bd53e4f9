"""Choosing the handler for a request, so that requests start in order across processes."""

from conduit.model.message import MessageRecord
from conduit.protocol.clock import Clock
from conduit.protocol.delivery.admission import Admission
from conduit.protocol.delivery.workers import Worker

type Orphans = dict[str, dict[int, MessageRecord]]
"""The jobs of handlers that are not attached, and may still be running, by token and row id."""

_HANDOVER_SECONDS = 0.25
"""A request starts this long after its predecessor in another process, or when that ends."""
_SIBLING_GRACE_SECONDS = 10.0
"""After a handler attaches, requests for other methods wait this long for their own handler."""


class WorkerSelector:
    """Selects among one agent's handlers, and tracks the queues that wait for a timer."""

    def __init__(self, clock: Clock, admission: Admission) -> None:
        self._clock = clock
        self._admission = admission
        self._attached_at: dict[str, float] = {}
        self._timed_mailboxes: dict[str, None] = {}  # An ordered set.

    def record_attach(self, mailbox: str) -> None:
        self._attached_at[mailbox] = self._clock.now

    def remove_mailbox(self, mailbox: str) -> None:
        """The last handler of `mailbox` has disconnected."""
        del self._attached_at[mailbox]

    def take_timed_mailboxes(self) -> dict[str, None]:
        """Return the mailboxes whose next request was deferred until a timer."""
        mailboxes, self._timed_mailboxes = self._timed_mailboxes, {}
        return mailboxes

    def select_worker(
        self,
        message: MessageRecord,
        workers: list[Worker],
        free_slots: dict[Worker, int],
        orphans: Orphans,
    ) -> Worker | None:
        """Return the least loaded handler that may start `message` now."""
        method = message.envelope.method
        if orphans and self._must_follow_orphan(message, orphans):
            return None
        if len(workers) == 1 and workers[0].accepts(method):
            return workers[0]
        others = [worker for worker in workers if not worker.accepts(method)]
        if len(others) == len(workers):
            # Its handler may be about to attach too. If not, the card may no longer take it.
            if not self._wait_for_sibling(message):
                self._admission.recheck(message)
            return None
        if any(self._must_follow(message, other) for other in others):
            return None
        candidates = (worker for worker in free_slots if worker.accepts(method))
        return min(candidates, key=lambda worker: len(worker.jobs), default=None)

    def _must_follow(self, message: MessageRecord, other: Worker) -> bool:
        """Return whether `message` could overtake a job that another process has just taken."""
        for job in other.jobs.values():
            if _is_same_stream(job, message):
                started_at = other.started_at.get(job.row_id)
                if started_at is None:
                    return True
                if self._wait_until(message, started_at + _HANDOVER_SECONDS - self._clock.now):
                    return True
        return False

    def _must_follow_orphan(self, message: MessageRecord, orphans: Orphans) -> bool:
        """A job of a handler that is not attached may never have reached it."""
        jobs = (job for jobs in orphans.values() for job in jobs.values())
        return any(
            _is_same_stream(job, message) and job.envelope.method != message.envelope.method
            for job in jobs
        ) and self._wait_for_sibling(message)

    def _wait_for_sibling(self, message: MessageRecord) -> bool:
        deadline = self._attached_at[message.envelope.recipient] + _SIBLING_GRACE_SECONDS
        return self._wait_until(message, deadline - self._clock.now)

    def _wait_until(self, message: MessageRecord, delay: float) -> bool:
        """If `delay` is positive, look at `message`'s queue again after it, and return True."""
        if delay > 0:
            self._timed_mailboxes[message.envelope.recipient] = None
            self._clock.schedule_timer(self._clock.now + delay)
        return delay > 0


def _is_same_stream(first: MessageRecord, second: MessageRecord) -> bool:
    return (first.source_node_id, first.envelope.sender, first.envelope.recipient) == (
        second.source_node_id,
        second.envelope.sender,
        second.envelope.recipient,
    )
