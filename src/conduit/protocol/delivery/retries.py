"""Running a request again, after a temporary failure or the loss of its handler."""

import heapq

from conduit import limits
from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord
from conduit.protocol.delivery import outcomes
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.environment import Environment

_FIRST_DELAY_SECONDS = 1.0
_MAX_DOUBLINGS = 8


class RetrySchedule:
    """A request waits for its next attempt in its mailbox, unread."""

    def __init__(self, environment: Environment, state_machine: MessageStateMachine) -> None:
        self._clock = environment.clock
        self._storage = environment.storage
        self._state_machine = state_machine
        self._deadlines: list[tuple[float, int]] = []  # A heap, with row ids.
        self._deferred_row_ids: set[int] = set()

    def begin_backoff(self, job: MessageRecord, delay: float | None, max_attempts: int) -> None:
        """Without a `delay` of the handler's own, it doubles with each attempt."""
        assert job.inbound
        retry_count = job.inbound.retry_count
        if delay is None:
            delay = _FIRST_DELAY_SECONDS * 2 ** min(retry_count, _MAX_DOUBLINGS)
        text = (
            f"Attempt {retry_count + 1} of {max_attempts} failed temporarily. "
            f"The next starts after {delay:g} s."
        )
        self._state_machine.schedule_retry(job, delay, ErrorInfo(ErrorCode.RETRY_LATER, text))

    def requeue_interrupted(self, message: MessageRecord, *, was_started: bool) -> None:
        """Return a job whose handler has gone to its queue, or end it if it may not run again."""
        assert message.inbound
        inbound = message.inbound
        can_retry = inbound.retry_safe and inbound.run_count < limits.HANDLER_ATTEMPTS
        if inbound.is_detached:
            return
        if reason := inbound.stop_reason:
            self._state_machine.transition_to(message, outcomes.get_stop_state(reason), reason)
        elif message.cancel_requested:
            error = outcomes.CANCELLED_WHILE_RUNNING
            self._state_machine.transition_to(message, states.CANCELLED, error)
        elif was_started and not can_retry:
            self._state_machine.transition_to(message, states.FAILED, outcomes.INTERRUPTED)
        else:
            self._state_machine.unassign(message, was_started=was_started)

    def defer(self, message: MessageRecord) -> bool:
        """Return whether `message` must still wait. If so, `take_due` will return it."""
        retry_at = message.inbound.retry_at if message.inbound else 0.0
        if retry_at > self._clock.now and message.row_id not in self._deferred_row_ids:
            self._deferred_row_ids.add(message.row_id)
            heapq.heappush(self._deadlines, (retry_at, message.row_id))
            self._clock.schedule_timer(retry_at)
        return retry_at > self._clock.now

    def take_due(self) -> list[MessageRecord]:
        row_ids = []
        while self._deadlines and self._deadlines[0][0] <= self._clock.now:
            row_ids.append(heapq.heappop(self._deadlines)[1])
        if self._deadlines:
            self._clock.schedule_timer(self._deadlines[0][0])
        self._deferred_row_ids.difference_update(row_ids)
        return list(filter(None, map(self._storage.get_message, row_ids)))
