"""The calls that wait: for messages to reach a state, or for a mailbox to have something unread."""

import asyncio
import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from conduit.api.framing import ProgressEvent
from conduit.model import states
from conduit.model.message import MessageRecord, UnreadKind
from conduit.node.scheduler import Scheduler
from conduit.node.serializer import Serializer
from conduit.node.subscriptions import EventSink
from conduit.protocol.engine import Engine

OFFLINE_TIMEOUT_SECONDS = 1.0
"""How long to wait for a receipt from a recipient that is known to be offline."""

_MAX_FINISHED_IN_HEAP = 1024


class Follower(NamedTuple):
    """A call that is sent `status` and `progress` events while it waits."""

    sink: EventSink
    call_id: str


class Waiter:
    """One wait. `on_done` is None once it has finished."""

    __slots__ = (
        "follower",
        "job",
        "known_question",
        "mailbox",
        "messages",
        "on_done",
        "poll",
        "shortens",
        "target",
    )

    def __init__(self, on_done: Callable[[], None]) -> None:
        self.on_done: Callable[[], None] | None = on_done
        # For a state: the messages that have yet to reach `target`, by row id.
        self.messages: dict[int, MessageRecord] = {}
        self.target = ""
        self.follower: Follower | None = None
        self.job: MessageRecord | None = None  # The request whose handler is blocked.
        self.shortens = False
        self.known_question = 0
        # For a mailbox:
        self.mailbox = ""
        self.poll: Callable[[], bool] | None = None


def has_settled(message: MessageRecord, target_state: str, known_question: int = 0) -> bool:
    """Return whether a wait for `target_state` is over, whether or not it was reached.

    An open question ends a wait for the answer, unless it has the row id `known_question`.
    """
    if message.state in states.TERMINAL_STATES:
        return target_state != states.CANCELLED or not message.is_unconfirmed
    if message.envelope.no_reply and target_state == states.ANSWERED:
        target_state = states.READ
    if message.question_row_ids and target_state == states.ANSWERED:
        return message.question_row_ids[0] != known_question
    return states.has_reached(message.state, target_state)


class WaiterRegistry:
    """Finishes each wait once: when its condition holds, at its deadline, or on request."""

    def __init__(self, engine: Engine, scheduler: Scheduler, serializer: Serializer) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._serializer = serializer
        self._by_row_id: dict[int, list[Waiter]] = {}
        self._by_mailbox: dict[str, dict[Waiter, None]] = {}
        self._deadlines: list[tuple[float, int, Waiter]] = []  # A heap. Finished waiters linger.
        self._sequence = count()
        self._active_count = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf

    def wait_for_state(
        self,
        messages: list[MessageRecord],
        target_state: str,
        timeout: float,
        on_done: Callable[[], None],
        follower: Follower | None = None,
        job: MessageRecord | None = None,
        shortens: bool = False,
        known_question: int = 0,
    ) -> Waiter:
        """Wait until all `messages` have settled, which they have not yet.

        Meanwhile `job`, if given, lends its handler's slot. With `shortens`, the timeout becomes
        OFFLINE_TIMEOUT_SECONDS once only offline recipients are left.
        """
        waiter = Waiter(on_done)
        waiter.target, waiter.follower, waiter.job, waiter.shortens = (
            target_state,
            follower,
            job,
            shortens,
        )
        waiter.known_question = known_question
        for message in messages:
            waiter.messages[message.row_id] = message
            self._by_row_id.setdefault(message.row_id, []).append(waiter)
            if job:
                self._engine.begin_wait(job, message, target_state)
        self._active_count += 1
        self._set_deadline(waiter, timeout)
        return waiter

    def wait_for_mailbox(
        self, mailbox: str, timeout: float, poll: Callable[[], bool], on_done: Callable[[], None]
    ) -> Waiter:
        """Call `poll` whenever `mailbox` may have something new, until it returns True."""
        waiter = Waiter(on_done)
        waiter.mailbox, waiter.poll = mailbox, poll
        self._by_mailbox.setdefault(mailbox, {})[waiter] = None
        self._active_count += 1
        self._set_deadline(waiter, timeout)
        return waiter

    def finish(self, waiter: Waiter) -> None:
        on_done, waiter.on_done = waiter.on_done, None
        if on_done is None:
            return
        self._active_count -= 1
        for message in list(waiter.messages.values()) if waiter.messages else ():
            self._remove_message(waiter, message)
        if waiter.poll:
            waiter.poll = None
            del self._by_mailbox[waiter.mailbox][waiter]
            if not self._by_mailbox[waiter.mailbox]:
                del self._by_mailbox[waiter.mailbox]
        on_done()

    def handle_changes(self, messages: list[MessageRecord]) -> None:
        for message in messages:
            if waiters := self._by_row_id.get(message.row_id):
                for waiter in waiters[:]:
                    if has_settled(message, waiter.target, waiter.known_question):
                        self._settle(waiter, message)
                    elif waiter.follower:
                        self.send_status(waiter.follower, message)
        if self._by_mailbox:
            mailboxes = (
                m.envelope.sender if m.unread_kind == UnreadKind.REPLY else m.envelope.recipient
                for m in messages
                if m.unread_kind
            )
            for mailbox in dict.fromkeys(mailboxes):
                self.wake_collectors(mailbox)

    def wake_collectors(self, mailbox: str) -> None:
        """Poll the waiters in order of arrival, until nothing is left for the rest."""
        for waiter in list(self._by_mailbox.get(mailbox, ())):
            if next(self._engine.iter_unread(mailbox), None) is None:
                return
            if waiter.poll and waiter.poll():
                self.finish(waiter)

    def send_status(self, follower: Follower, message: MessageRecord) -> None:
        status = self._serializer.create_status(message)
        status.call = follower.call_id
        follower.sink.send_event("status", status)

    def report_progress(self, message: MessageRecord, **fields: Any) -> None:
        for waiter in self._by_row_id.get(message.row_id, ()):
            if follower := waiter.follower:
                follower.sink.send_event("progress", ProgressEvent(follower.call_id, **fields))

    def _settle(self, waiter: Waiter, message: MessageRecord) -> None:
        self._remove_message(waiter, message)
        if not waiter.messages:
            self.finish(waiter)
        elif waiter.shortens and not any(map(self._serializer.is_online, waiter.messages.values())):
            waiter.shortens = False
            self._set_deadline(waiter, OFFLINE_TIMEOUT_SECONDS)

    def _remove_message(self, waiter: Waiter, message: MessageRecord) -> None:
        del waiter.messages[message.row_id]
        waiters = self._by_row_id[message.row_id]
        waiters.remove(waiter)
        if not waiters:
            del self._by_row_id[message.row_id]
        if waiter.job:
            self._engine.end_wait(waiter.job, message)

    def _set_deadline(self, waiter: Waiter, timeout: float) -> None:
        if len(self._deadlines) > 2 * self._active_count + _MAX_FINISHED_IN_HEAP:
            self._deadlines = [entry for entry in self._deadlines if entry[2].on_done]
            heapq.heapify(self._deadlines)
        deadline = self._scheduler.loop.time() + timeout
        heapq.heappush(self._deadlines, (deadline, next(self._sequence), waiter))
        if deadline < self._timer_deadline:
            self._set_timer(deadline)

    def _set_timer(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_deadline = deadline
        self._timer = self._scheduler.loop.call_at(
            deadline, self._scheduler.call_guarded, self._on_timer
        )

    def _on_timer(self) -> None:
        now, self._timer_deadline = max(self._scheduler.loop.time(), self._timer_deadline), math.inf
        while self._deadlines and (
            self._deadlines[0][0] <= now or not self._deadlines[0][2].on_done
        ):
            self.finish(heapq.heappop(self._deadlines)[2])
        if self._deadlines:
            self._set_timer(self._deadlines[0][0])
