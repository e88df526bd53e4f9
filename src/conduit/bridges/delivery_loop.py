"""Ordered delivery of one bridged mailbox's pending messages, shared by every bridge."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from conduit.bridges.base import BridgeContext
from conduit.errors import ConduitError
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord

RATE_LIMIT_RETRY_SECONDS = 30.0

type Completion = Callable[[], Awaitable[object]]
"""The part of a delivery that may overlap later messages, such as waiting for an ack."""

type DeliverCallback = Callable[[MessageRecord], Awaitable[Completion | None]]


@dataclass
class _DeliveryQueue:
    """Messages that must be delivered in order, and the error that blocks them, if any."""

    row_ids: deque[int] = field(default_factory=deque)
    blocking_error: ErrorInfo | None = None


class DeliveryLoop:
    """Calls `deliver` for each pending message of `mailbox`, oldest first.

    The next call starts after the previous call returns. If `deliver` returns a `Completion`, the
    completion runs concurrently with later deliveries; completions start in message order. A
    `ConduitError` from either fails that message. Any other exception ends `run`.

    Args:
        max_in_flight: The maximum number of messages in `deliver` or in a completion.
        per_sender: Keep order only within each sender, so that no sender blocks another.
        hourly_limit: The maximum number of deliveries per sender and hour, or 0 for no limit.
            A limit implies `per_sender`.
    """

    def __init__(
        self,
        context: BridgeContext,
        mailbox: str,
        deliver: DeliverCallback,
        *,
        max_in_flight: int = 1,
        per_sender: bool = False,
        hourly_limit: int = 0,
    ) -> None:
        self._context = context
        self._mailbox = mailbox
        self._deliver = deliver
        self._per_sender = per_sender or hourly_limit > 0
        self._hourly_limit = hourly_limit
        self._slots = asyncio.Semaphore(max_in_flight)
        self._queues: dict[tuple[str, str], _DeliveryQueue] = {}
        self._wakeup = asyncio.Event()
        self._is_rewinding = False
        self._tasks = asyncio.TaskGroup()

    def notify(self) -> None:
        """Signal a possible new message. Call this from `Bridge.handle_message_change`."""
        self._wakeup.set()

    def rewind(self) -> None:
        """Retransmit in order (go-back-N).

        No delivery starts until all in-flight deliveries have ended. The loop then restarts at the
        oldest message that is still pending.
        """
        self._is_rewinding = True
        self._wakeup.set()

    async def run(self, resumed: Iterable[tuple[MessageRecord, Completion]] = ()) -> None:
        """Deliver until cancelled. `resumed` lists deliveries that a restart interrupted."""
        try:
            while True:
                self._is_rewinding = False
                async with asyncio.TaskGroup() as self._tasks:
                    for message, completion in resumed:
                        await self._slots.acquire()
                        self._tasks.create_task(self._run_completion(message, completion))
                    resumed = ()
                    await self._enqueue_pending()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None  # The node detects a store failure by its type.

    async def _enqueue_pending(self) -> None:
        last_row_id = 0
        while not self._is_rewinding:
            self._wakeup.clear()
            for message in self._context.iter_pending(self._mailbox, last_row_id):
                last_row_id = max(last_row_id, message.row_id)
                if self._per_sender:
                    self._enqueue_by_sender(message)
                    await asyncio.sleep(0)
                else:
                    await self._deliver_message(message)
                if self._is_rewinding:
                    return
            await self._wakeup.wait()

    def _enqueue_by_sender(self, message: MessageRecord) -> None:
        sender = (message.source_node_id, message.envelope.sender)
        queue = self._queues.get(sender)
        if queue is None:
            queue = self._queues[sender] = _DeliveryQueue()
            self._tasks.create_task(self._drain_queue(sender, queue))
        queue.row_ids.append(message.row_id)
        if queue.blocking_error:
            self._context.transition_to(message, message.state, queue.blocking_error)

    async def _drain_queue(self, sender: tuple[str, str], queue: _DeliveryQueue) -> None:
        while queue.row_ids and not self._is_rewinding:
            message = self._context.get_message(queue.row_ids[0])
            if message is None or not self._is_pending(message):
                queue.row_ids.popleft()
                await asyncio.sleep(0)
            elif self._context.consume_rate_limit(message, self._hourly_limit):
                queue.row_ids.popleft()
                queue.blocking_error = None
                await self._deliver_message(message)
            else:
                self._block_queue(queue, message.error)
                await asyncio.sleep(RATE_LIMIT_RETRY_SECONDS)
        del self._queues[sender]

    def _block_queue(self, queue: _DeliveryQueue, error: ErrorInfo | None) -> None:
        """Show `error` on each queued message, so that its sender sees the cause of the delay."""
        if queue.blocking_error is None:
            queue.blocking_error = error
            for row_id in queue.row_ids:
                message = self._context.get_message(row_id)
                if message and message.error != error and self._is_pending(message):
                    self._context.transition_to(message, message.state, error)

    def _is_pending(self, message: MessageRecord) -> bool:
        return message.state not in states.TERMINAL_STATES and self._context.is_available(message)

    async def _deliver_message(self, message: MessageRecord) -> None:
        completion = None
        await self._slots.acquire()
        try:
            # The message may have been cancelled, or have expired, while it waited for a slot.
            if not self._is_rewinding and self._is_pending(message):
                completion = await self._deliver(message)
        except ConduitError as error:
            self._context.transition_to(message, states.FAILED, ErrorInfo.of(error))
        finally:
            if completion is None:
                self._slots.release()
        if completion is None:
            await asyncio.sleep(0)  # A long backlog must not starve the event loop.
        else:
            self._tasks.create_task(self._run_completion(message, completion))

    async def _run_completion(self, message: MessageRecord, completion: Completion) -> None:
        try:
            await completion()
        except ConduitError as error:
            self._context.transition_to(message, states.FAILED, ErrorInfo.of(error))
        finally:
            self._slots.release()
