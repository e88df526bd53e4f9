"""Delivers one message to an outside agent at most once, and tracks its task to the end."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing, suppress
from hashlib import blake2b
from itertools import groupby

import msgspec
from a2a import types as a2a
from a2a.types import Part, Role, Task, TaskState, TaskStatus

from conduit.bridges.a2a import parts
from conduit.bridges.a2a.artifact_stream import ArtifactStream
from conduit.bridges.a2a.call_errors import (
    AgentRejectedError,
    NotAcceptedError,
    OutcomeUnknownError,
)
from conduit.bridges.a2a.remote_agent import RemoteAgent
from conduit.bridges.base import BridgeContext
from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import iter_backoff_delays
from conduit.model import states
from conduit.model.cards import TEXT_METHOD
from conduit.model.message import ErrorInfo, MessageRecord

_MAX_POLL_INTERVAL_SECONDS = 30.0  # A stream can stall silently, so the task is also polled.
_CANCELLED = ErrorInfo(ErrorCode.CANCELLED, "Cancelled by the sender.")
_TASK_MISSING_CODES = (ErrorCode.UNKNOWN_TASK, ErrorCode.NOT_SUPPORTED)
_FAILURES = {
    TaskState.TASK_STATE_FAILED: (ErrorCode.HANDLER_FAILED, "The agent's task failed"),
    TaskState.TASK_STATE_REJECTED: (ErrorCode.NOT_ALLOWED, "The agent rejected the task"),
    TaskState.TASK_STATE_CANCELED: (ErrorCode.INTERRUPTED, "The agent cancelled the task"),
    TaskState.TASK_STATE_AUTH_REQUIRED: (
        ErrorCode.NOT_ALLOWED,
        "The agent requires further credentials",
    ),
}
_STOPPED_STATES = {*_FAILURES, TaskState.TASK_STATE_COMPLETED, TaskState.TASK_STATE_INPUT_REQUIRED}


class RemoteTaskRef(msgspec.Struct, omit_defaults=True):
    """The agent's identifiers for a message's task, stored as the message's `bridge_state`."""

    task_id: str = msgspec.field(name="task", default="")
    context_id: str = msgspec.field(name="context", default="")
    # The digest of a question that was returned as the result. A reply continues the task.
    open_question: str = msgspec.field(name="asks", default="")
    answered_question: str = msgspec.field(name="answers", default="")  # Also a status digest.
    answer_count: int = 0
    is_answer_in_flight: bool = False

    @classmethod
    def load(cls, message: MessageRecord) -> RemoteTaskRef:
        return msgspec.json.decode(message.bridge_state or "{}", type=cls)

    def save(self, context: BridgeContext, message: MessageRecord) -> None:
        context.set_bridge_state(message, msgspec.json.encode(self).decode())


class TaskDelivery:
    """The delivery of `message`: `send`, and then `track_task` if the agent created a task."""

    def __init__(self, context: BridgeContext, agent: RemoteAgent, message: MessageRecord) -> None:
        self.message = message
        self._context = context
        self._agent = agent
        self._ref = RemoteTaskRef.load(message)
        self._task: Task | None = None
        self._wait_timeout: asyncio.Timeout | None = None
        self._cancel_sent = False
        self._changed = asyncio.Event()
        self._stream = ArtifactStream(self._append_output)

    @property
    def has_task(self) -> bool:
        return bool(self._ref.task_id)

    def notify(self) -> None:
        """Signal that the message or a question about it has changed."""
        self._changed.set()
        if self._needs_cancel and self._wait_timeout and not self._wait_timeout.expired():
            self._wait_timeout.reschedule(0)

    @property
    def _needs_cancel(self) -> bool:
        return self.message.cancel_requested and not self._cancel_sent

    async def send(self) -> None:
        """Send the message unless it has ended. Call this again after `NotAcceptedError`."""
        context, message = self._context, self.message
        earlier = context.list_earlier_in_thread(message)
        predecessor = next((record for record in earlier if record.bridge_state), None)
        previous_ref = RemoteTaskRef.load(predecessor) if predecessor else RemoteTaskRef()
        try:
            request = await self._build_request(previous_ref)
            if message.state in states.TERMINAL_STATES or not context.is_available(message):
                return
            context.set_bridge_state(message)
            context.put_state(str(message.row_id), b"")
            await context.wait_for_commit()
            response = await self._agent.send_message(request, message.envelope.traceparent)
        except NotAcceptedError:
            self._mark_not_transmitted()
            raise
        except OutcomeUnknownError as error:
            self.fail_as_interrupted(error.message)
            return
        except ConduitError as error:
            if error.code in _TASK_MISSING_CODES:  # Else every later message in the thread fails.
                _close_question(context, predecessor)
            self._fail(error)
            return
        task_id = response.id if isinstance(response, Task) else ""
        self._ref = RemoteTaskRef(
            task_id, response.context_id, answered_question=previous_ref.open_question
        )
        self._ref.save(context, message)
        _close_question(context, predecessor)
        if not isinstance(response, Task):
            await self._store_reply(response.parts)
        elif task_id:
            self._task = response
            self._apply_status(response.status)
        else:
            self.fail_as_interrupted("The agent created a task with no id.")

    async def _build_request(self, previous_ref: RemoteTaskRef) -> a2a.Message:
        """Return the A2A message for the request, with its attachments inline."""
        envelope = self.message.envelope
        params = parts.decode_json(self._context.get_params(self.message))
        has_only_files = envelope.attachments and params == {}
        request_parts = [] if has_only_files else parts.build_request_parts(params)
        if attachments := envelope.attachments:
            if sum(file.size for file in attachments.files) > parts.MAX_INLINE_FILE_BYTES:
                raise ConduitError(
                    ErrorCode.TOO_LARGE,
                    "An A2A agent takes at most 16 MiB of files in one message.",
                    hint="Send it a URL instead.",
                )
            directory = self._context.files / attachments.directory_name
            paths = [directory / file.name for file in attachments.files]
            request_parts += await asyncio.to_thread(parts.read_file_parts, paths)
        request = a2a.Message(
            message_id=self._derive_message_id(),
            role=Role.ROLE_USER,
            parts=request_parts,
            context_id=previous_ref.context_id,
        )
        if previous_ref.open_question:
            request.task_id = previous_ref.task_id
        elif previous_ref.task_id:
            request.reference_task_ids.append(previous_ref.task_id)
        if envelope.method != TEXT_METHOD:
            request.metadata[parts.METHOD_KEY] = envelope.method
        return request

    def _derive_message_id(self) -> str:
        """Each sender chooses its own ids, and the agent needs one that is unique among all."""
        node_id, envelope = self.message.source_node_id, self.message.envelope
        identity = (node_id, envelope.sender, envelope.id, envelope.created_at)
        return blake2b(msgspec.json.encode(identity), digest_size=16).hexdigest()

    def _mark_not_transmitted(self) -> None:
        """Record that the agent never got the message, which confirms a cancel or an expiry."""
        context, message = self._context, self.message
        context.set_bridge_state(message, transmitted=False)
        context.put_state(str(message.row_id), None)
        if message.is_unconfirmed:
            error = ErrorInfo(message.state, "The message never reached the agent.")
            context.transition_to(message, message.state, error)

    def fail_as_interrupted(self, cause: str) -> None:
        if not self.message.is_unconfirmed:  # `unconfirmed` already says that the work may be done.
            text = f"{cause} The agent may have done the work, so the message was not sent again."
            self._fail(ConduitError(ErrorCode.INTERRUPTED, text))

    async def track_task(self) -> None:
        """Follow the task to its end, retrying while the agent is down, and store its outcome."""
        backoff, has_polled = iter_backoff_delays(0.02), False
        while True:
            try:
                if (task := self._task) and self._has_stopped(task.status):
                    self._task, has_polled = None, False
                    if task.status.state != TaskState.TASK_STATE_INPUT_REQUIRED:
                        return await self._store_outcome(task)
                    if not await self._relay_question(task):
                        return None
                    backoff = iter_backoff_delays(0.02)
                if self._needs_cancel:
                    await self._cancel_task()
                elif has_polled:  # A quick task has ended by the first poll, and needs no stream.
                    await self._wait_for_update(next(backoff))
                self._task, has_polled = await self._agent.get_task(self._ref.task_id), True
                self._apply_status(self._task.status)
                if self._task.status.state != TaskState.TASK_STATE_COMPLETED:
                    self._stream.apply_snapshot(self._task.artifacts)
            except ConduitError as error:
                if error.code in (*_TASK_MISSING_CODES, ErrorCode.TOO_LARGE):
                    return self.fail_as_interrupted(f"The task's outcome cannot be read. {error}")
                self._context.transition_to(self.message, self.message.state, ErrorInfo.of(error))
                await self._agent.wait_before_retry(error, backoff)

    async def _cancel_task(self) -> None:
        with suppress(AgentRejectedError):  # The task's state shows whether it worked.
            await self._agent.cancel_task(self._ref.task_id)
        self._cancel_sent = True

    async def _relay_question(self, task: Task) -> bool:
        """Ask the sender the task's question, and pass on the answer. False ends the tracking."""
        context, message, ref = self._context, self.message, self._ref
        if message.cancel_requested:
            await self._cancel_task()
            context.transition_to(message, states.CANCELLED, _CANCELLED)
            return False
        if ref.is_answer_in_flight:
            if _digest_status(task.status) == ref.answered_question:
                self.fail_as_interrupted("The call that answered the agent's question broke off.")
                return False
            self._record_answer_sent()
        context.transition_to(message, states.READ)
        question_id = f"{self._derive_message_id()}-{ref.answer_count}"
        question_parts = task.status.message.parts or _get_last_agent_parts(task)
        try:
            text, choices = _parse_question(question_parts)
            question = context.request_input(message, text, question_id, choices)
        except ConduitError:  # This sender cannot be asked, so the question becomes the result.
            await self._store_outcome(task)
            return False
        with suppress(TimeoutError):  # The agent may end the task meanwhile, so it is still polled.
            async with asyncio.timeout(_MAX_POLL_INTERVAL_SECONDS):
                while question.state not in states.TERMINAL_STATES and message.is_active:
                    self._changed.clear()
                    await self._changed.wait()
        if message.cancel_requested or question.state not in states.TERMINAL_STATES:
            return message.cancel_requested or message.is_active
        if error := question.error:
            await self._cancel_task()
            self._fail(ConduitError(error.code, f"The question was not answered: {error.message}"))
            return False
        return await self._send_answer(task, question)

    async def _send_answer(self, task: Task, question: MessageRecord) -> bool:
        """Continue `task` with the reply to `question`, at most once. False ends the tracking."""
        context, ref = self._context, self._ref
        answer_parts = parts.build_request_parts(parts.decode_json(context.get_result(question)))
        request = a2a.Message(
            message_id=question.envelope.id,
            role=Role.ROLE_USER,
            parts=answer_parts,
            task_id=ref.task_id,
            context_id=ref.context_id,
        )
        ref.answered_question, ref.is_answer_in_flight = _digest_status(task.status), True
        ref.save(context, self.message)
        await context.wait_for_commit()
        try:
            response = await self._agent.send_message(request, self.message.envelope.traceparent)
        except NotAcceptedError:
            ref.answered_question, ref.is_answer_in_flight = "", False
            ref.save(context, self.message)
            raise
        except AgentRejectedError as error:
            self._fail(error)
            return False
        self._record_answer_sent()
        if not isinstance(response, Task):
            await self._store_reply(response.parts)
        return isinstance(response, Task)

    def _record_answer_sent(self) -> None:
        self._ref.answer_count += 1
        self._ref.is_answer_in_flight = False
        self._ref.save(self._context, self.message)

    async def _wait_for_update(self, poll_delay: float) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_MAX_POLL_INTERVAL_SECONDS) as self._wait_timeout:
                    if not (self._agent.supports_streaming and await self._consume_events()):
                        await asyncio.sleep(max(poll_delay, self._agent.get_retry_after()))
        finally:
            self._wait_timeout = None

    async def _consume_events(self) -> bool:
        """Apply the task's events. Return True if it stopped, and False if the stream failed."""
        with suppress(ConduitError):
            async with aclosing(self._agent.iter_task_events(self._ref.task_id)) as events:
                async for event in events:
                    if (kind := event.WhichOneof("payload")) == "artifact_update":
                        update = event.artifact_update
                        self._stream.apply_update(update.artifact, update.append)
                    elif kind in ("task", "status_update"):
                        status = getattr(event, kind).status
                        if self._has_stopped(status):
                            return True
                        self._apply_status(status)
                        if kind == "task":
                            self._stream.apply_snapshot(event.task.artifacts)
        return False

    def _has_stopped(self, status: TaskStatus) -> bool:
        # Just after it receives an answer, a task may still show the question.
        is_identifiable = bool(status.message.message_id) or status.HasField("timestamp")
        is_stale = is_identifiable and _digest_status(status) == self._ref.answered_question
        return status.state in _STOPPED_STATES and (self._ref.is_answer_in_flight or not is_stale)

    def _apply_status(self, status: TaskStatus) -> None:
        context, message = self._context, self.message
        is_working = status.state == TaskState.TASK_STATE_WORKING
        is_read = is_working or message.state == states.READ
        context.transition_to(message, states.READ if is_read else states.DELIVERED)
        if is_working and (text := _get_status_text(status)):
            context.send_progress(message, text)

    def _append_output(self, text: str, offset: int) -> None:
        self._context.transition_to(self.message, states.READ)
        with suppress(ConduitError):  # Past the size limit, the result fails in the same way.
            self._context.append_output(self.message, text, offset)

    async def _store_outcome(self, task: Task) -> None:
        status = task.status
        if status.state == TaskState.TASK_STATE_CANCELED and self.message.cancel_requested:
            self._context.transition_to(self.message, states.CANCELLED, _CANCELLED)
        elif status.state in _FAILURES:
            code, summary = _FAILURES[status.state]
            text = _get_status_text(status)
            self._fail(ConduitError(code, f"{summary}: {text}" if text else f"{summary}."))
        else:
            output = [part for artifact in task.artifacts for part in _join_text(artifact.parts)]
            final_parts = status.message.parts or _get_last_agent_parts(task)
            if status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
                self._ref.open_question = _digest_status(status)
                self._ref.save(self._context, self.message)
                await self._store_reply([*output, *final_parts])
            else:
                await self._store_reply(output or final_parts)

    async def _store_reply(self, reply_parts: Iterable[Part]) -> None:
        context, attachments = self._context, None
        try:
            content = parts.PartContent.from_parts(reply_parts)
            if content.files:
                attachments = await asyncio.to_thread(
                    parts.store_files, context.files, content.files
                )
        except ConduitError as error:
            self._fail(ConduitError(error.code, f"The agent's answer cannot be stored. {error}"))
            return
        result = content.to_result()
        if self._ref.open_question:
            result = {"input_required": result, "reply_to": self.message.envelope.id}
        context.store_reply(self.message, parts.encode_json(result), attachments)

    def _fail(self, error: ConduitError) -> None:
        self._context.transition_to(self.message, states.FAILED, ErrorInfo.of(error))


def _close_question(context: BridgeContext, message: MessageRecord | None) -> None:
    if message and (ref := RemoteTaskRef.load(message)).open_question:
        ref.open_question = ""
        ref.save(context, message)


def _parse_question(question_parts: Iterable[Part]) -> tuple[str, list[str]]:
    """Return the text and the choices. Any other data is kept in the text, as JSON."""
    match parts.PartContent.from_parts(question_parts).to_result() or "Input is required.":
        case str(text):
            return text, []
        case {"text": str(text), "choices": list(choices), **other_fields} if not other_fields:
            return text, [str(choice) for choice in choices]
        case value:
            return parts.encode_json(value).decode(), []


def _digest_status(status: TaskStatus) -> str:
    return blake2b(status.SerializeToString(deterministic=True), digest_size=8).hexdigest()


def _get_status_text(status: TaskStatus) -> str:
    return "\n".join(part.text for part in status.message.parts if part.text)


def _get_last_agent_parts(task: Task) -> Iterable[Part]:
    last_message = task.history[-1] if task.history else None
    return last_message.parts if last_message and last_message.role == Role.ROLE_AGENT else ()


def _join_text(artifact_parts: Iterable[Part]) -> list[Part]:
    """Concatenate adjacent text parts, which in a streamed artifact may split a word."""
    joined: list[Part] = []
    for is_text, group in groupby(artifact_parts, parts.is_plain_text):
        run = list(group)
        joined += [Part(text="".join(part.text for part in run))] if is_text else run
    return joined
