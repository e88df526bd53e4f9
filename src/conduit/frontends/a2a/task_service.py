"""The node calls behind A2A's task operations."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import msgspec

from conduit.api import requests as calls
from conduit.api.framing import OutputEvent
from conduit.api.responses import CardView, LogEntry, SentPage, Status
from conduit.bridges.a2a.parts import encode_json, round_to_doubles
from conduit.client.node_client import Follower, NodeClient
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.a2a import task_mapping
from conduit.model import states
from conduit.model.names import parse_address, quote_text

_WAIT_TIMEOUT_SECONDS = (
    15.0  # Waits are repeated, so that the node drops those of departed callers.
)
_CANCEL_TIMEOUT_SECONDS = 3.0  # The SDK's client times out after 5 s.
_MAX_CACHED_ANSWER_IDS = 10_000


class ProgressText(NamedTuple):
    """A handler's progress line, and the status at that time."""

    status: Status
    text: str


type TaskUpdate = Status | ProgressText | OutputEvent


class TaskService:
    """Sends and tracks messages as the agent `sender_name`, and caches the team's cards."""

    def __init__(self, client: NodeClient, sender_name: str) -> None:
        self.home = client.home
        self.sender_name = sender_name
        self._client = client
        self._cards: dict[str, CardView] = {}
        self._call_timeouts: set[asyncio.Timeout] = set()
        self._is_stopped = False
        self._answer_ids: dict[tuple[str | None, str], None] = {}  # Oldest first.
        for event_name in ("roster", "connected", "disconnected"):
            client.listeners[event_name] = self._invalidate_cards

    def stop(self) -> None:
        """End every running and later call with the error `stopped`."""
        self._is_stopped = True
        for timeout in self._call_timeouts:
            timeout.reschedule(0)

    def _invalidate_cards(self, _event: object) -> None:
        self._cards = {}

    @asynccontextmanager
    async def _end_on_stop(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(0 if self._is_stopped else None) as timeout:
                self._call_timeouts.add(timeout)
                yield
        except TimeoutError:
            raise ConduitError(
                ErrorCode.STOPPED,
                "This server is stopping. Its tasks continue.",
                hint="Repeat the same request later.",
            ) from None
        finally:
            self._call_timeouts.discard(timeout)

    async def _call_for_status(
        self, request: calls.SendCall | calls.SentMessageCall, follow: Follower | None = None
    ) -> Status:
        request.agent_name, request.collect = self.sender_name, True
        async with self._end_on_stop():
            status = await self._client.call(request, follow=follow)
        self._client.ack_leases(status.leased)
        return status

    async def get_card(self, address: str) -> CardView:
        cards = self._cards  # An invalidation during the call discards this dict, with the result.
        if address not in cards:
            async with self._end_on_stop():
                card = await self._client.get_card(address)
            cards[address] = msgspec.convert(round_to_doubles(card), CardView)
        return cards[address]

    async def list_cards(self) -> list[CardView]:
        async with self._end_on_stop():
            return await self._client.call(calls.AgentsCall())

    async def list_tasks(self, query: calls.SentCall) -> SentPage:
        query.agent_name, query.prefix = self.sender_name, task_mapping.TASK_ID_PREFIX
        async with self._end_on_stop():
            return await self._client.call(query)

    async def get_task(self, address: str, task_id: str) -> LogEntry:
        """Return a task of the agent `address`, even if that agent no longer has a card."""
        name, namespace = parse_address(address)
        page = await self.list_tasks(calls.SentCall(request_id=task_id)) if task_id else None
        for entry in page.messages if page else ():
            recipient = parse_address(entry.to)
            if recipient == (name, namespace or recipient[1]):
                _check_not_pruned(entry)
                if entry.unread:  # Otherwise the answer would stay in an inbox that nobody reads.
                    await self.wait(entry, timeout=0)
                return entry
        raise _build_unknown_task_error(task_id)

    async def send(self, request: calls.SendCall, *, blocking: bool) -> Status:
        request.until, request.timeout = "answered", _WAIT_TIMEOUT_SECONDS if blocking else 0
        status = await self._call_for_status(request)
        _check_not_pruned(status)
        return status

    async def cancel(self, task_id: str) -> Status:
        request = calls.CancelCall(request_id=task_id, timeout=_CANCEL_TIMEOUT_SECONDS)
        return await self._call_for_status(request)

    async def answer_question(self, status: Status, message_id: str, answer: Any) -> Status | None:
        """Answer the task's open question, and return its status. Return None if it has none.

        A repeated `message_id` answers nothing, since the task may have asked another question.
        """
        key = (status.request_id, message_id)
        if key in self._answer_ids:
            return status
        if status.question is None:
            return None
        reply = calls.ReplyCall(agent_name=self.sender_name, request_id=status.question.request_id)
        reply.result = msgspec.Raw(encode_json(answer))
        async with self._end_on_stop():
            await self._client.call(reply)
        self._answer_ids[key] = None
        if len(self._answer_ids) > _MAX_CACHED_ANSWER_IDS:
            del self._answer_ids[next(iter(self._answer_ids))]
        return await self.wait(status, timeout=0)

    async def wait(
        self,
        status: Status,
        follow: Follower | None = None,
        timeout: float = _WAIT_TIMEOUT_SECONDS,
        output_cursor: str | None = None,
    ) -> Status:
        """Return the status when the task has ended or has a new question, or after `timeout`.

        If `output_cursor` is given, `follow` also receives the output from that position.
        """
        # `wait` returns at once on an unconfirmed cancel, and `cancel` waits for its confirmation.
        is_unconfirmed = task_mapping.get_state_key(status) == states.UNCONFIRMED
        call_type = calls.CancelCall if is_unconfirmed else calls.WaitCall
        request = call_type(
            request_id=status.request_id or "",
            timeout=timeout,
            after_question=status.question.request_id if status.question else "",
            follow=follow is not None,
            stream=output_cursor is not None,
            cursor=output_cursor or "",
        )
        return await self._call_for_status(request, follow)

    async def iter_updates(self, status: Status, *, stream: bool) -> AsyncGenerator[TaskUpdate]:
        """Yield each change until the task has ended. Output is included only with `stream`."""
        events: asyncio.Queue[tuple[str, dict[str, Any]] | None] = asyncio.Queue()
        cursor = "" if stream else None
        while not task_mapping.is_terminal(status):
            waiter = asyncio.create_task(
                self.wait(status, lambda *event: events.put_nowait(event), output_cursor=cursor)
            )
            waiter.add_done_callback(lambda _: events.put_nowait(None))
            try:
                while True:
                    previous = status
                    match event := await events.get():
                        case "status", data:
                            status = msgspec.convert(data, Status)
                        case "progress", {"text": text}:
                            yield ProgressText(status, text)
                        case "output", data:
                            cursor = data["cursor"]
                            yield msgspec.convert(data, OutputEvent)
                        case None:
                            status = waiter.result()
                    if (status.state, status.error) != (previous.state, previous.error):
                        yield status
                    if event is None:
                        break
            finally:
                waiter.cancel()


def _check_not_pruned(status: Status) -> None:
    if task_mapping.has_error(status, ErrorCode.PRUNED):
        raise _build_unknown_task_error(status.request_id or "")


def _build_unknown_task_error(task_id: str) -> ConduitError:
    return ConduitError(ErrorCode.UNKNOWN_MESSAGE, f"This agent has no task {quote_text(task_id)}.")
