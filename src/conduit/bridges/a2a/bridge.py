"""The bridge to one outside agent: it refreshes the card, and delivers messages in order."""

import asyncio
import logging
import time
from functools import partial
from typing import Annotated, Any

import msgspec

from conduit.bridges.a2a.agent_cards import convert_card
from conduit.bridges.a2a.call_errors import NotAcceptedError
from conduit.bridges.a2a.remote_agent import RemoteAgent
from conduit.bridges.a2a.task_delivery import TaskDelivery
from conduit.bridges.base import Bridge, BridgeContext
from conduit.bridges.delivery_loop import Completion, DeliveryLoop
from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import iter_backoff_delays
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord

MAX_OPEN_TASKS = 64
CARD_REFRESH_SECONDS = 30.0
_CARD_MAX_AGE_BEFORE_SEND_SECONDS = 1.0

# These would log each call, and the whole card on each refresh.
logging.getLogger("httpx").setLevel(logging.WARNING)
logging.getLogger("a2a").setLevel(logging.CRITICAL)


class A2ASettings(msgspec.Struct, forbid_unknown_fields=True):
    """The stored `settings` of an A2A connection."""

    url: str
    token: str = ""
    token_header: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]*\Z")] = ""


class A2ABridge(Bridge):
    """Its stored state has one key, the row id, for each message that is sent and unfinished."""

    def __init__(self, context: BridgeContext, settings: dict[str, Any]) -> None:
        super().__init__(context, settings)
        try:
            options = msgspec.convert(settings, A2ASettings)
        except msgspec.ValidationError as error:
            raise ConduitError(
                ErrorCode.INVALID_REQUEST, f"The A2A settings are invalid: {error}."
            ) from None
        self._agent = RemoteAgent(options.url, options.token, options.token_header)
        self.label = self._agent.url
        self._mailbox = f"{context.name}@{context.name}"
        self._has_card = asyncio.Event()
        self._card_fetched_at = 0.0
        self._tracked: dict[int, TaskDelivery] = {}
        self._delivery_loop = DeliveryLoop(
            context, self._mailbox, self._deliver, max_in_flight=MAX_OPEN_TASKS, per_sender=True
        )

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._delivery_loop.run(self._resume_deliveries()))
                tasks.create_task(self._refresh_card_periodically())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None  # The node detects a store failure by its type.

    async def verify_settings(self) -> None:
        convert_card(self.context.name, await self._agent.fetch_card())

    def handle_message_change(self, message: MessageRecord) -> None:
        self._delivery_loop.notify()
        if delivery := self._tracked.get(message.row_id):
            delivery.notify()
        elif message.envelope.question and message.state in states.TERMINAL_STATES:
            self.context.ack_reply(message)
            for delivery in self._tracked.values():
                delivery.notify()

    def handle_removal(self) -> None:
        for delivery in self._list_unfinished():
            delivery.fail_as_interrupted(
                f"{self.context.name} was disconnected before the agent answered."
            )

    def _list_unfinished(self) -> list[TaskDelivery]:
        messages = map(self.context.get_message, map(int, self.context.get_all_state()))
        return [TaskDelivery(self.context, self._agent, m) for m in messages if m]

    def _resume_deliveries(self) -> list[tuple[MessageRecord, Completion]]:
        resumed: list[tuple[MessageRecord, Completion]] = []
        for delivery in self._list_unfinished():
            message = delivery.message
            if delivery.has_task and message.state not in states.TERMINAL_STATES:
                resumed.append((message, partial(self._track_task, delivery)))
            else:
                delivery.fail_as_interrupted("The bridge stopped during the call.")
                self.context.put_state(str(message.row_id), None)
        return resumed

    async def _refresh_card_periodically(self) -> None:
        backoff = iter_backoff_delays()
        while True:
            try:
                await self._refresh_card()
                backoff = iter_backoff_delays()
                await asyncio.sleep(CARD_REFRESH_SECONDS)
            except NotAcceptedError as error:
                self._mark_offline(error)
                await self._agent.wait_before_retry(error, backoff)

    async def _refresh_card(self) -> None:
        if self._agent.get_retry_after() and isinstance(self.last_error, NotAcceptedError):
            raise self.last_error.with_traceback(None)
        try:
            card = await self._agent.fetch_card()
            self.context.publish_card(convert_card(self.context.name, card))
        except ConduitError as error:
            raise NotAcceptedError(error.code, error.cause, hint=error.hint) from None
        self._card_fetched_at = time.monotonic()
        self._has_card.set()
        self.set_status(None)

    def _mark_offline(self, error: ConduitError) -> None:
        self._card_fetched_at = 0.0
        self.context.set_online(self._mailbox, False)
        self.set_status(error)

    async def _deliver(self, message: MessageRecord) -> Completion | None:
        delivery, backoff = TaskDelivery(self.context, self._agent, message), iter_backoff_delays()
        while message.state not in states.TERMINAL_STATES:
            try:
                # A proxy's error makes a send's outcome unknown. Fetching the card first detects
                # most outages with a call that is safe to repeat.
                if time.monotonic() > self._card_fetched_at + _CARD_MAX_AGE_BEFORE_SEND_SECONDS:
                    await self._refresh_card()
                await delivery.send()
                break
            except NotAcceptedError as error:
                self._mark_offline(error)
                if message.state not in states.TERMINAL_STATES:
                    self.context.transition_to(message, message.state, ErrorInfo.of(error))
                await self._agent.wait_before_retry(error, backoff)
        if delivery.has_task:
            return partial(self._track_task, delivery)
        self.context.put_state(str(message.row_id), None)
        return None

    async def _track_task(self, delivery: TaskDelivery) -> None:
        row_id = delivery.message.row_id
        self._tracked[row_id] = delivery
        await self._has_card.wait()
        await delivery.track_task()
        del self._tracked[row_id]
        self.context.put_state(str(row_id), None)
