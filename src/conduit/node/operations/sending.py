"""Sending a message, and following one that was sent."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from uuid import uuid7

import msgspec
from msgspec.structs import replace

from conduit import limits
from conduit.api.framing import Response
from conduit.api.requests import (
    AgentCall,
    CancelCall,
    MessageOptions,
    OfferFilesCall,
    SendCall,
    SentMessageCall,
    StatusCall,
    WaitCall,
    WaitOptions,
)
from conduit.api.responses import Status
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model import states
from conduit.model.cards import TEXT_METHOD
from conduit.model.message import (
    LOCAL_NODE_ID,
    AttachmentSet,
    MessageRecord,
    SendRequest,
    UnreadKind,
)
from conduit.model.names import format_list, is_room_address, quote_text
from conduit.model.output import OutputCursor
from conduit.model.schemas import ValidationPending
from conduit.node.client_connection import Call
from conduit.node.hooks import SEND_HOOKS
from conduit.node.maintenance import discard_if_unused
from conduit.node.operation_table import DEFERRED, operation
from conduit.node.output_follower import OutputFollower
from conduit.node.runtime import Runtime
from conduit.node.serializer import LazyPayload
from conduit.node.spooling import create_spooled_line
from conduit.node.validation import retry_until_validated
from conduit.node.waiters import OFFLINE_TIMEOUT_SECONDS, Follower, has_settled
lazy from conduit.staging import StartCallback, stage_files

_RECEIPT_TIMEOUT_SECONDS = 10.0
_SLOW_BYTES_PER_SECOND = 1e6
_STALE_CARD_CODES = (
    ErrorCode.UNKNOWN_AGENT,
    ErrorCode.UNKNOWN_ROOM,
    ErrorCode.UNKNOWN_METHOD,
    ErrorCode.INVALID_PARAMS,
    ErrorCode.NOT_ALLOWED,
)


@operation(SendCall)
def send_message(call: Call, request: SendCall) -> Any:
    runtime, send_request = call.runtime, create_send_request(call, request, request.to)
    if request.reply_to or request.thread:
        send_request.reply_to, send_request.thread = request.reply_to.strip(), request.thread
        _check_reply_to(runtime, send_request)
    send_request.attachments, send_request.extra = request.attachments, request.extra
    send_request.delay = request.delay
    if request.attach:
        return _await_in_order(
            call, request, send_request, _send_with_files(call, request, send_request)
        )
    for hook in SEND_HOOKS:
        if queueing := hook(runtime, request, send_request):
            return _await_in_order(call, request, send_request, queueing)
    try:
        message = runtime.engine.send(send_request)
    except ValidationPending:
        return _await_in_order(call, request, send_request, _send_after_sync(runtime, send_request))
    except ConduitError as error:
        if error.code not in _STALE_CARD_CODES or not runtime.startup_sync_remaining:
            raise
        return _await_in_order(call, request, send_request, _send_after_sync(runtime, send_request))
    return _follow_sent(call, request, send_request, message)


@operation(OfferFilesCall)
def offer_files(call: Call, request: OfferFilesCall) -> Any:
    _offer_files(call, request, create_send_request(call, request, request.to), request.attachments)
    return {}


def _offer_files(
    call: Call, request: SendCall, send_request: SendRequest, attachments: AttachmentSet | None
) -> None:
    if not (request.open or request.delay):
        call.runtime.engine.offer_files(replace(send_request, attachments=attachments))


def _await_in_order(
    call: Call, request: SendCall, send_request: SendRequest, queueing: Awaitable[MessageRecord]
) -> Awaitable[Any]:
    """Hold back the connection's later requests, so that none of them overtakes this message."""

    async def queue_and_follow() -> Any:
        message = await queueing
        call.connection.unblock_input(call)
        return _follow_sent(call, request, send_request, message)

    call.connection.block_input(call)
    return queue_and_follow()


async def _send_after_sync(runtime: Runtime, send_request: SendRequest) -> MessageRecord:
    """A node that has just started may be about to learn the very card that is needed."""
    await runtime.wait_for_startup_sync()
    return await retry_until_validated(partial(runtime.engine.send, send_request))


async def _send_with_files(
    call: Call, request: SendCall, send_request: SendRequest
) -> MessageRecord:
    runtime, scheduler = call.runtime, call.runtime.scheduler

    def offer_from_thread(bundle: dict[str, Any]) -> None:
        arguments = (call, request, send_request, msgspec.convert(bundle, AttachmentSet))
        scheduler.loop.call_soon_threadsafe(scheduler.call_guarded, _offer_files, *arguments)

    attachments = send_request.attachments = await copy_files(
        runtime, request.attach or [], request.attachments, offer_from_thread
    )
    try:
        for hook in SEND_HOOKS:
            if queueing := hook(runtime, request, send_request):
                return await queueing
        return await _send_after_sync(runtime, send_request)
    except ConduitError:
        await discard_if_unused(runtime, attachments)
        raise


async def copy_files(
    runtime: Runtime,
    paths: list[str],
    bundle: AttachmentSet | None,
    on_start: StartCallback | None = None,
) -> AttachmentSet:
    """Copy the files of a request's `attach` into the home."""
    if bundle or not all(map(os.path.isabs, paths)):
        cause = "`attach` takes absolute paths, and cannot be combined with `bundle`."
        raise ConduitError(ErrorCode.INVALID_REQUEST, cause)
    staged = await asyncio.to_thread(stage_files, runtime.home, paths, on_start=on_start)
    return msgspec.convert(staged, AttachmentSet)


def _follow_sent(
    call: Call, request: SendCall, send_request: SendRequest, message: MessageRecord
) -> Any:
    if send_request.attachments and send_request.attachments != message.envelope.attachments:
        call.runtime.scheduler.spawn(discard_if_unused(call.runtime, send_request.attachments))
    target_state = request.until or get_default_target(message)
    return wait_for_message(call, message, request, target_state, send_request.parent)


def get_default_target(message: MessageRecord) -> str:
    """To be queued is all that a message asks if it waits for a pool's worker or for a delay."""
    return states.QUEUED if message.envelope.not_before else states.DELIVERED


def _check_reply_to(runtime: Runtime, request: SendRequest) -> None:
    if not (
        request.thread
        or is_room_address(request.to)
        or runtime.storage.list_messages_with_id(request.reply_to)
    ):
        raise ConduitError(
            ErrorCode.UNKNOWN_MESSAGE,
            f"This node has no message with the id {quote_text(request.reply_to)} to reply to.",
            hint="Check the id, or leave it out to begin a new thread.",
            example=Example("log"),
        )


def get_sender(call: Call, request: AgentCall) -> str:
    """Return the mailbox that `request` sends as: a local agent, or one of a willing bridge."""
    name = request.agent_name
    if "@" in name:
        mailbox = name.strip().lower()
        bridge = call.runtime.connections.bridges.get(mailbox.partition("@")[2])
        if bridge and bridge.accepts_local_senders and mailbox in call.runtime.engine.local_cards:
            return mailbox
    return call.get_agent(request)


def create_send_request(call: Call, request: MessageOptions, to: str) -> SendRequest:
    sender, method, params = get_sender(call, request), request.method, bytes(request.params)
    if request.text is not None:
        if method != TEXT_METHOD or params != b"{}":
            cause = "`text` cannot be combined with `method` or `params`."
            raise ConduitError(ErrorCode.INVALID_REQUEST, cause)
        params = msgspec.json.encode({"text": request.text})
    is_awaited = request.until == states.ANSWERED and not request.no_reply
    return SendRequest(
        sender,
        to,
        method,
        params,
        request.request_id or uuid7().hex,
        request.retain_id,
        is_awaited and not (request.follow or request.stream),
        is_awaited,
        request.ttl,
        find_parent(call.runtime, sender, request),
        request.no_reply,
        request.traceparent,
    )


def find_parent(runtime: Runtime, sender: str, request: WaitOptions) -> MessageRecord | None:
    """Return the request that `sender` is handling: the one named, or else the one inferred."""
    if parent_id := request.parent:
        received = filter(lambda m: m.inbound, runtime.storage.list_messages_with_id(parent_id))
        return max(
            received,
            key=lambda m: (bool(m.worker_token), m.envelope.recipient == sender, m.envelope.hops),
            default=None,
        )
    if not request.infer_parent:
        return None
    if "@" in sender:
        return runtime.connections.bridges[sender.partition("@")[2]].get_active_request(sender)
    return runtime.engine.infer_parent(sender)


def get_default_timeout(runtime: Runtime, message: MessageRecord, target_state: str) -> float:
    delay = runtime.engine.get_remaining_delay(message) if message.envelope.not_before else 0
    if target_state == states.ANSWERED:
        return delay + limits.ANSWER_TIMEOUT_SECONDS
    if not runtime.serializer.is_online(message):
        return max(OFFLINE_TIMEOUT_SECONDS, runtime.startup_sync_remaining)
    transfer_seconds = message.envelope.size / _SLOW_BYTES_PER_SECOND
    return (
        delay + _RECEIPT_TIMEOUT_SECONDS + (transfer_seconds if message.envelope.attachments else 0)
    )


def wait_for_message(
    call: Call,
    message: MessageRecord,
    options: WaitOptions,
    target_state: str,
    job: MessageRecord | None = None,
) -> Any:
    """Respond with `message`'s status, once it reaches `target_state` or the timeout elapses."""
    runtime, timeout = call.runtime, options.timeout
    respond: Callable[[], None] = partial(
        _respond_with_status,
        call,
        message,
        target_state,
        options.brief,
        options.collect,
        options.stream,
    )
    if options.stream:
        respond = _follow_output(call, message, OutputCursor.parse(options.cursor), respond)
    question = options.after_question and runtime.engine.get_open_question(message)
    known_question = (
        question.row_id if question and question.envelope.id == options.after_question else 0
    )
    if timeout == 0 or has_settled(message, target_state, known_question):
        respond()
        return DEFERRED
    if timeout is None:
        timeout = get_default_timeout(runtime, message, target_state)
    follower = Follower(call.connection, call.id) if options.follow else None
    call.waiter = runtime.waiters.wait_for_state(
        [message], target_state, timeout, respond, follower, job, known_question=known_question
    )
    if follower or options.stream:
        runtime.engine.request_notification(message)  # For its first event.
    return DEFERRED


def _follow_output(
    call: Call, message: MessageRecord, cursor: OutputCursor, respond: Callable[[], None]
) -> Callable[[], None]:
    """Start sending output. Return a function that sends the rest of it, and then responds."""
    followers = call.runtime.output_followers
    follower = OutputFollower(message, call.connection, call.id, cursor, call.runtime.home.run)
    followers.add(follower)
    return partial(followers.finish, follower, respond)


def _respond_with_status(
    call: Call,
    message: MessageRecord,
    target_state: str,
    is_brief: bool,
    collect: bool,
    is_stream: bool,
) -> None:
    if call.is_open:
        serializer = call.runtime.serializer
        status = (serializer.create_outcome if is_brief else serializer.create_status)(
            message, target_state
        )
        if collect and lease_reply(call, message):
            status.leased = [message.row_id]
        if is_stream and type(status.result) is LazyPayload:
            response = Response(call.id, call.seq, "ok", status)
            line = create_spooled_line(lambda: response, call.runtime.home.run)
            call.connection.finish_call(call, line)
        else:
            call.respond(status)


def lease_reply(call: Call, message: MessageRecord) -> bool:
    is_unread = message.unread_kind == UnreadKind.REPLY
    return is_unread and call.runtime.engine.lease(message, call.connection)


def find_sent_message(
    call: Call, request: SentMessageCall, *, or_received: bool = False
) -> MessageRecord:
    """Return the agent's own message with this id, or else the only one that there is."""
    storage, request_id = call.runtime.storage, request.request_id.strip()
    if own := storage.find_message(LOCAL_NODE_ID, get_sender(call, request), request_id):
        return own
    matches = storage.list_messages_with_id(request_id)
    matches = [m for m in matches if m.outbound and not m.envelope.is_post] or (
        matches if or_received else []
    )
    if not matches:
        raise ConduitError(
            ErrorCode.UNKNOWN_MESSAGE,
            f"This node sent no message with the id {quote_text(request_id)}, or has pruned it.",
            example=Example("log"),
        )
    if len(matches) > 1 and matches[0].outbound and not matches[0].envelope.is_post:
        choices = format_list(f"--as {message.envelope.sender}" for message in matches)
        cause = "Several agents used that id."
        raise ConduitError(ErrorCode.AMBIGUOUS_MESSAGE, cause, hint=f"Add one of: {choices}")
    return matches[-1]


@operation(WaitCall)
def wait_for_state(call: Call, request: WaitCall) -> Any:
    message, sender = find_sent_message(call, request), get_sender(call, request)
    request.collect &= not request.agent_name or message.envelope.sender == sender
    if request.timeout is None:
        request.timeout = get_default_timeout(call.runtime, message, states.ANSWERED)
    job = find_parent(call.runtime, sender, request)
    return wait_for_message(call, message, request, request.until or states.ANSWERED, job)


@operation(StatusCall)
def get_status(call: Call, request: StatusCall) -> Status:
    return call.runtime.serializer.create_status(find_sent_message(call, request, or_received=True))


@operation(CancelCall)
def cancel_message(call: Call, request: CancelCall) -> Any:
    agent, request_id = get_sender(call, request), request.request_id.strip()
    if job := _find_own_job(call, agent, request_id, is_named=bool(request.agent_name)):
        call.runtime.engine.cancel_received(job)
        return wait_for_message(call, job, request, states.CANCELLED)
    message = find_sent_message(call, request)
    envelope = message.envelope
    if request.agent_name and envelope.sender != agent:
        raise ConduitError(
            ErrorCode.UNKNOWN_MESSAGE,
            f"{agent} sent no message with the id {quote_text(envelope.id)}, "
            f"but {envelope.sender} did.",
            hint=f"To cancel that one, add: --as {envelope.sender}",
        )
    call.runtime.engine.cancel(message)
    return wait_for_message(call, message, request, states.CANCELLED)


def _find_own_job(
    call: Call, agent: str, request_id: str, *, is_named: bool
) -> MessageRecord | None:
    """Return the request that `agent` received, if it sent none with that id.

    A caller that named no agent means any agent of this node.
    """
    matches = call.runtime.storage.list_messages_with_id(request_id)
    if any(m.outbound and (m.envelope.sender == agent or not is_named) for m in matches):
        return None
    jobs = [m for m in matches if m.inbound and not m.is_bridged]
    jobs = [m for m in jobs if m.envelope.recipient == agent or not is_named]
    active = [m for m in jobs if m.state not in states.TERMINAL_STATES]
    if len(active) > 1:
        cause = "Several requests that this node received have that id."
        raise ConduitError(ErrorCode.AMBIGUOUS_MESSAGE, cause, hint="Have the sender cancel it.")
    return next(reversed(active or jobs), None)
