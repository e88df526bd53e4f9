"""The calling half of `AsyncAgent`: sending messages, following them, and using rooms."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeForm

import msgspec
from msgspec import UNSET, Raw

from conduit.api import requests as calls
from conduit.api.requests import TargetState
from conduit.api.responses import BroadcastResult, Message, Outcome, RoomView, Status
from conduit.client.encoding import encode_body
from conduit.client.node_client import Follower, NodeClient
from conduit.client.requests import generate_id
from conduit.errors import ErrorCode
from conduit.home import Home
from conduit.model.cards import TEXT_METHOD
from conduit.model.tracing import TRACEPARENT_VARIABLE, is_tracing_configured
from conduit.sdk.questions import InputCallback, answer_questions
from conduit.sdk.runtime import current_request
from conduit.sdk.values import Unanswered, create_unanswered_error
lazy from conduit.client.output_directory import copy_to_directory, create_output_directory
lazy from conduit.client.streamed_output import StreamedOutput
lazy from conduit.sdk.conversion import get_result_decoder
lazy from conduit.sdk.iteration import iterate_completed, iterate_output
lazy from conduit.sdk.tracing import trace_send

type FilePath = str | os.PathLike[str]

NO_PARAMS: Any = sentinel("NO_PARAMS")


class _RawOutcome(Outcome):
    """An outcome whose result is decoded later, as the caller's `result_type`."""

    result: Raw = Raw(b"null")


_decode_outcome = msgspec.json.Decoder(_RawOutcome).decode
_decode_any_result = msgspec.json.Decoder(float_hook=float).decode


class AsyncCaller:
    """Sends as the agent `name`. Programs use its subclass, `AsyncAgent`."""

    def __init__(self, name: str | None, home: FilePath | None) -> None:
        self.name = name or os.environ.get("CONDUIT_AGENT", "")
        self.client = NodeClient(Home(home))
        """For the socket's operations that have no method here."""
        self._inherited_parent = os.environ.get("CONDUIT_REQUEST_ID", "")
        self._inherited_traceparent = os.environ.get(TRACEPARENT_VARIABLE, "")

    async def ask[T = Any](
        self,
        to: str,
        method: str,
        params: Any = NO_PARAMS,
        *,
        result_type: TypeForm[T] | None = None,
        timeout: float | None = None,
        ttl: float | None = None,
        id: str | None = None,
        reply_to: str = "",
        attach: Sequence[FilePath] = (),
        delay: float = 0,
        on_input: InputCallback | None = None,
        output_directory: FilePath | None = None,
    ) -> T:
        """Call `method` with `params`, and return the result. Without params, it is plain text.

        Raises `Unanswered` if the message was sent and there is no result, or the result is not a
        `result_type`. Raises any other `ConduitError` if the message was refused.
        """
        decode = _decode_any_result if result_type is None else get_result_decoder(result_type)
        request = calls.SendCall(to=to, reply_to=reply_to, delay=delay, brief=True)
        self._set_content(request, method, params, "answered", timeout, ttl, id)
        client = self.client
        if output_directory:
            create_output_directory(output_directory)
        if attach or is_tracing_configured():
            outcome = await self._send(_RawOutcome, request, attach=to_paths(attach))
        else:
            future = client.submit(request, _decode_outcome)
            try:
                outcome = await future
            except asyncio.CancelledError:
                client.abandon(future)
                raise
        if outcome.question:
            wait_request = self._create_wait_request(request.request_id, timeout)
            wait = partial(client.call_as, _RawOutcome)
            outcome = await answer_questions(client, outcome, on_input, wait_request, wait)
        if output_directory and outcome.ok:
            status = await self.status(request.request_id)
            status.leased = outcome.leased
            await self._collect(status, output_directory)
        else:
            client.ack_leases(outcome.leased)
        if not outcome.ok:
            raise create_unanswered_error(to, outcome)
        try:
            result: T = decode(outcome.result)
        except ValueError as error:
            text = (
                f"The result from {to} does not match result_type: {error}. "
                f"status({request.request_id!r}).result has it as JSON."
            )
            code = ErrorCode.INVALID_RESULT
            raise Unanswered(code, text, request.request_id, outcome.state) from None
        return result

    def stream(
        self,
        to: str,
        method: str,
        params: Any = NO_PARAMS,
        *,
        timeout: float | None = None,
        ttl: float | None = None,
        id: str | None = None,
        reply_to: str = "",
        attach: Sequence[FilePath] = (),
        on_input: InputCallback | None = None,
        on_restart: Callable[[], object] | None = None,
    ) -> AsyncGenerator[str]:
        """Like `ask`, but iterate over the answer's text as the handler produces it.

        If a rerun of the handler produces different text, `on_restart` is called and the text
        starts again. Without `on_restart`, that raises `Unanswered`.
        """
        request = calls.SendCall(to=to, reply_to=reply_to, stream=True)
        self._set_content(request, method, params, "answered", timeout, ttl, id)
        wait_request = self._create_wait_request(request.request_id, timeout)

        async def send(on_event: Follower, output: StreamedOutput) -> Status:
            async def wait(request: calls.WaitCall) -> Status:
                request.stream, request.cursor = True, output.cursor
                return await self.client.call(request, follow=on_event)

            status = await self._send(Status, request, attach=to_paths(attach), follow=on_event)
            return await answer_questions(self.client, status, on_input, wait_request, wait)

        return iterate_output(self.client, request.request_id, send, on_restart)

    async def send(
        self,
        to: str,
        method: str,
        params: Any = NO_PARAMS,
        *,
        until: TargetState | None = None,
        timeout: float | None = None,
        ttl: float | None = None,
        id: str | None = None,
        reply_to: str = "",
        attach: Sequence[FilePath] = (),
        delay: float = 0,
        no_reply: bool = False,
        output_directory: FilePath | None = None,
    ) -> Status:
        """Send a message, and wait for the state `until`. Raises only if it was refused.

        `until` is by default "delivered", and for a pool or with `delay` "queued".
        """
        request = calls.SendCall(to=to, reply_to=reply_to, delay=delay, no_reply=no_reply)
        self._set_content(request, method, params, until, timeout, ttl, id)
        if output_directory:
            create_output_directory(output_directory)
        status = await self._send(Status, request, attach=to_paths(attach))
        return await self._collect(status, output_directory)

    async def retry(
        self, request_id: str, *, until: TargetState | None = None, timeout: float | None = None
    ) -> Status:
        """Like `send`, with the content of the finished message `request_id` and a new id."""
        request = calls.RetryCall(agent_name=self.name, request_id=request_id, new_id=generate_id())
        request.until, request.collect, request.timeout = until, until == "answered", timeout
        work = current_request.get()
        request.traceparent = (work.traceparent or "") if work else self._inherited_traceparent
        return await self._collect(await self._send(Status, request))

    async def broadcast(
        self,
        method: str,
        params: Any = NO_PARAMS,
        *,
        capability: str = "",
        exclude_self: bool = False,
        until: TargetState = "delivered",
        timeout: float | None = None,
        ttl: float | None = None,
    ) -> list[Status]:
        """Send to every agent, or to those with `capability`, and return a status for each."""
        request = calls.BroadcastCall(capability=capability, exclude_self=exclude_self)
        self._set_content(request, method, params, until, timeout, ttl, None)
        response = await self._send(BroadcastResult, request)
        self.client.ack_leases(response.leased)
        return response.recipients

    async def wait(
        self,
        request_id: str,
        *,
        until: TargetState = "answered",
        timeout: float | None = None,
        on_input: InputCallback | None = None,
        output_directory: FilePath | None = None,
    ) -> Status:
        """Wait until a sent message reaches the state `until`, or `timeout` elapses."""
        if output_directory:
            create_output_directory(output_directory)
        request = self._create_wait_request(request_id, timeout, until)
        return await self._collect(await self._wait(request, on_input), output_directory)

    def as_completed(
        self,
        messages: Iterable[Status | str],
        *,
        timeout: float | None = None,
        on_input: InputCallback | None = None,
    ) -> AsyncGenerator[Status]:
        """Iterate over the statuses of sent `messages`, or their ids, in the order that they end.

        One that is unfinished at `timeout`, or has a question and no `on_input`, is not `ok`.
        """
        request_ids = (m if isinstance(m, str) else m.request_id for m in messages)
        requests = [
            self._create_wait_request(id, timeout) for id in dict.fromkeys(request_ids) if id
        ]
        return iterate_completed(self.client, (partial(self._wait, r, on_input) for r in requests))

    async def status(self, request_id: str) -> Status:
        return await self.client.call(calls.StatusCall(agent_name=self.name, request_id=request_id))

    async def cancel(self, request_id: str, *, timeout: float | None = None) -> Status:
        """Cancel a message. `ok` is true only if it never left, or the recipient confirmed."""
        request = calls.CancelCall(agent_name=self.name, request_id=request_id, timeout=timeout)
        return await self.client.call(request)

    async def create_room(self, name: str) -> RoomView:
        """Create a room, with this agent as its first member. To post, `send` to `room:NAME`."""
        request = calls.RoomCreateCall(agent_name=self.name, name=name)
        return await self.client.call_as(RoomView, request)

    async def join_room(self, name: str) -> RoomView:
        """Join a room. `ok` is false while the request waits for the room's node."""
        request = calls.RoomJoinCall(agent_name=self.name, name=name)
        return await self.client.call_as(RoomView, request)

    async def leave_room(self, name: str) -> RoomView:
        """Leave a room. `ok` is false while the request waits for the room's node."""
        request = calls.RoomLeaveCall(agent_name=self.name, name=name)
        return await self.client.call_as(RoomView, request)

    async def rooms(self) -> list[RoomView]:
        """Return the team's rooms."""
        return await self.client.call_as(list[RoomView], calls.RoomListCall())

    async def room_history(self, name: str, *, limit: int = 1000, before: int = 0) -> list[Message]:
        """Return the newest `limit` posts, up to 16 MiB, oldest first.

        For older posts, pass the `sequence` of the first one as `before`.
        """
        request = calls.RoomHistoryCall(agent_name=self.name, name=name, limit=limit, before=before)
        return await self.client.call_as(list[Message], request)

    async def _send[T](
        self,
        response_type: type[T],
        request: calls.SendCall | calls.BroadcastCall | calls.RetryCall,
        **options: Any,
    ) -> T:
        call = self.client.call_as(response_type, request, **options)
        return await (trace_send(request, call) if is_tracing_configured() else call)

    def _set_content(
        self,
        request: calls.MessageOptions,
        method: str,
        params: Any,
        until: TargetState | None,
        timeout: float | None,
        ttl: float | None,
        request_id: str | None,
    ) -> None:
        if params is NO_PARAMS:
            method, params = TEXT_METHOD, {"text": method}
        request.agent_name = self.name
        request.method, request.params = method, encode_body(params)
        request.request_id, request.retain_id = request_id or generate_id(), bool(request_id)
        request.until, request.collect = until, until == "answered"
        request.timeout, request.ttl = timeout, ttl
        work = current_request.get()
        request.parent = work.request_id if work else self._inherited_parent
        request.traceparent = (work.traceparent or "") if work else self._inherited_traceparent

    def _create_wait_request(
        self, request_id: str, timeout: float | None, until: TargetState = "answered"
    ) -> calls.WaitCall:
        request = calls.WaitCall(agent_name=self.name, request_id=request_id, timeout=timeout)
        request.until, request.collect = until, until == "answered"
        work = current_request.get()
        request.parent = work.request_id if work else self._inherited_parent
        return request

    async def _wait(self, request: calls.WaitCall, on_input: InputCallback | None) -> Status:
        wait = partial(self.client.call_as, Status)
        return await answer_questions(self.client, await wait(request), on_input, request, wait)

    async def _collect(self, status: Status, output_directory: FilePath | None = None) -> Status:
        """Copy the answer's files, and then mark it as read."""
        try:
            for file in status.attachments if output_directory else ():
                file.path = await asyncio.to_thread(
                    copy_to_directory, file.path, output_directory or ""
                )
        except BaseException:
            self.client.release_leases(status.leased)
            raise
        self.client.ack_leases(status.leased)
        status.leased = UNSET
        return status


def to_paths(attach: Sequence[FilePath] | os.PathLike[str]) -> Sequence[FilePath]:
    if isinstance(attach, str | os.PathLike):
        return [attach] if attach else []
    return attach
