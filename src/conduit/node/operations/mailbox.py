"""Collecting messages, and answering them."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

from conduit.api.requests import (
    ConfirmCall,
    InboxCall,
    ProgressCall,
    ReceivedMessageCall,
    ReleaseCall,
    ReplyCall,
    RowsCall,
)
from conduit.errors import TEXT_PLACEHOLDER, ConduitError, ErrorCode, Example
from conduit.model import states
from conduit.model.message import LOCAL_NODE_ID, AttachmentSet, MessageRecord, UnreadKind
from conduit.model.names import find_misspelled, format_list, parse_address, quote_text
from conduit.model.questions import select_choice
from conduit.node.client_connection import Call
from conduit.node.maintenance import discard_if_unused
from conduit.node.operation_table import DEFERRED, operation
from conduit.node.operations.sending import copy_files
from conduit.node.serializer import Json
from conduit.node.validation import wait_for_validation
from conduit.protocol.engine import MAX_BATCH_BYTES


@operation(InboxCall)
def collect_inbox(call: Call, request: InboxCall) -> Any:
    """Respond with an agent's unread messages, waiting up to `timeout` for the first."""
    runtime, mailbox = call.runtime, call.get_agent(request)
    cards = runtime.engine.local_cards
    if request.check_name and mailbox not in cards and (match := find_misspelled(mailbox, cards)):
        warning = (
            f"This node has no agent '{mailbox}'. Did you mean '{match}'? "
            f"To create it anyway: conduit register {mailbox}"
        )
        return {"messages": [], "leased": [], "warning": warning}
    runtime.engine.register_implicit_agent(mailbox)
    serializer = runtime.serializer

    def respond_if_available() -> bool:
        leased = []
        if request.unanswered:
            read = runtime.storage.iter_unanswered(mailbox)
            messages = _take_page(
                call, (m for m in read if not (m.worker_token or m.is_finished)), request
            )
        elif request.peek:
            messages = _take_page(call, runtime.engine.iter_unread(mailbox), request)
        else:
            messages = _lease_messages(call, mailbox, request)
            leased = [message.row_id for message in messages]
        if messages:
            create_view = (
                serializer.create_request if request.unanswered else serializer.create_unread
            )
            call.respond({"messages": list(map(create_view, messages)), "leased": leased})
        return bool(messages)

    def respond_with_nothing() -> None:
        call.respond({"messages": [], "leased": []})

    async def respond_after_validation() -> Any:
        while not respond_if_available():
            if (pending := runtime.engine.get_pending_validation(mailbox)) is None:
                respond_with_nothing()
                break
            await wait_for_validation(pending)
        return DEFERRED

    if respond_if_available():
        return DEFERRED
    if request.timeout:
        call.waiter = runtime.waiters.wait_for_mailbox(
            mailbox, request.timeout, respond_if_available, respond_with_nothing
        )
    elif runtime.engine.get_pending_validation(mailbox):
        return respond_after_validation()
    else:
        respond_with_nothing()
    return DEFERRED


def _lease_messages(call: Call, mailbox: str, request: InboxCall) -> list[MessageRecord]:
    engine = call.runtime.engine
    if request.row_ids is None:
        return engine.collect(mailbox, call.connection, request.limit, request.budget)

    def is_in_mailbox(message: MessageRecord) -> bool:
        is_reply = message.unread_kind == UnreadKind.REPLY
        return mailbox == (message.envelope.sender if is_reply else message.envelope.recipient)

    messages = filter(None, map(call.runtime.storage.get_message, request.row_ids))
    leased = (m for m in messages if is_in_mailbox(m) and engine.lease(m, call.connection))
    return _take_page(call, leased, request)


def _take_page(
    call: Call, messages: Iterable[MessageRecord], request: InboxCall
) -> list[MessageRecord]:
    page, size = [], 0
    for message in islice(messages, request.limit):
        page.append(message)
        size += len(call.runtime.engine.get_unread_payload(message))
        if size >= MAX_BATCH_BYTES:
            break
    return page


@operation(ConfirmCall)
def confirm_leases(call: Call, request: ConfirmCall) -> Any:
    call.runtime.engine.confirm_leases(call.connection, request.row_ids)
    return acknowledge(call, request)


@operation(ReleaseCall)
def release_leases(call: Call, request: ReleaseCall) -> Any:
    call.runtime.engine.release_leases(call.connection, request.row_ids, unseen=request.unseen)
    return acknowledge(call, request)


def acknowledge(call: Call, request: RowsCall) -> Any:
    if not request.no_response:
        return {}
    call.connection.finish_call(call, None)
    return DEFERRED


@operation(ReplyCall)
def reply(call: Call, request: ReplyCall) -> Any:
    return _reply_with_files(call, request) if request.attach else _reply(call, request)


async def _reply_with_files(call: Call, request: ReplyCall) -> Any:
    request.attachments = await copy_files(call.runtime, request.attach or [], request.attachments)
    try:
        return _reply(call, request)
    except ConduitError:
        await discard_if_unused(call.runtime, request.attachments)
        raise


def _reply(call: Call, request: ReplyCall) -> Any:
    """End a request, or schedule its next attempt. Repeating a reply has no effect."""
    runtime, message, result = (
        call.runtime,
        find_received_message(call, request),
        bytes(request.result),
    )
    is_plain_answer = request.brief and not (request.error or request.attachments)
    if is_plain_answer and message.source_node_id and message.worker_token:
        # No output waits for this response, so it can share the next request's commit.
        runtime.engine.reply(message, result, sync=False)
        runtime.call_after_next_commit(partial(call.respond, {}))
        return DEFERRED
    is_early = not request.brief and runtime.engine.find_slot_holder(message) is not None
    if is_early and message.is_detached:
        message = _get_ended_request(call, message)
    if message.state not in states.TERMINAL_STATES:
        is_temporary = request.error and request.is_temporary
        if is_early:
            with runtime.engine.retain_slot(message):
                runtime.engine.reply(message, result, request.error, request.attachments)
        elif not (is_temporary and runtime.engine.retry_later(message, request.retry_after)):
            runtime.engine.reply(message, result, request.error, request.attachments)
    elif not _is_same_reply(call, message, request):
        reason = f": {message.error.message}" if message.error else "."
        sender = runtime.engine.get_address(message.source_node_id, message.envelope.sender)
        raise ConduitError(
            ErrorCode.ALREADY_FINISHED,
            f"That message is already {message.state}{reason}",
            hint="To say more, send a new one in its thread.",
            example=Example("send", TEXT_PLACEHOLDER, to=sender, reply_to=message.envelope.id),
        )
    if request.attachments and request.attachments != message.reply_attachments:
        runtime.scheduler.spawn(discard_if_unused(runtime, request.attachments))
    if request.brief:
        return {}
    status, source_id = runtime.serializer.create_status(message), message.source_node_id
    status.ok = True
    status.sender_removed = bool(source_id) and source_id not in runtime.engine.list_peer_ids()
    return status


def _get_ended_request(call: Call, job: MessageRecord) -> MessageRecord:
    """Return the stored record of `job`, which is a copy that only occupies a slot."""
    message = call.runtime.storage.get_message(job.row_id)
    if message is None or message.state not in states.TERMINAL_STATES:
        cause = "That request was deleted, or has moved to another worker."
        raise ConduitError(ErrorCode.ALREADY_FINISHED, cause)
    return message


def _is_same_reply(call: Call, message: MessageRecord, request: ReplyCall) -> bool:
    def list_files(attachments: AttachmentSet | None) -> object:
        return attachments.files if attachments else []

    if message.is_pruned or message.error != request.error:
        return False
    result, question = bytes(request.result), message.envelope.question
    return request.error is not None or (
        call.runtime.storage.get_result(message)
        == (select_choice(question, result) if question else result)
        and list_files(message.reply_attachments) == list_files(request.attachments)
    )


@operation(ProgressCall)
def send_progress(call: Call, request: ProgressCall) -> Json:
    call.runtime.engine.send_progress(find_received_message(call, request), request.text)
    return {}


def find_received_message(call: Call, request: ReceivedMessageCall) -> MessageRecord:
    """Return the one received message that `request` identifies, or raise."""
    engine, mailbox, request_id = call.runtime.engine, call.get_agent(request), request.request_id
    job = engine.find_job(mailbox, request.row_id)
    if job and job.envelope.id == request_id:
        return job
    request_id, storage = request_id.strip(), call.runtime.storage
    matches = [
        m for m in storage.list_messages_with_id(request_id) if m.inbound and not m.is_bridged
    ]
    if request.row_id:
        matches = [message for message in matches if message.row_id == request.row_id]
    elif request.agent_name or any(message.envelope.recipient == mailbox for message in matches):
        matches = [message for message in matches if message.envelope.recipient == mailbox]
    # Only the agent that was asked may answer an approval, even if the caller named no agent.
    matches = [m for m in matches if m.envelope.recipient == mailbox or not _is_approval(m)]
    by_sender = {engine.get_address(m.source_node_id, m.envelope.sender): m for m in matches}
    if request.sender:
        name, namespace = parse_address(request.sender)
        matches = [
            message
            for address, message in by_sender.items()
            if address == f"{name}@{namespace}"
            or (not namespace and address.startswith(f"{name}@"))
        ]
    matches = [m for m in matches if m.state not in states.TERMINAL_STATES] or matches[-1:]
    if len(matches) > 1:
        raise ConduitError(
            ErrorCode.AMBIGUOUS_MESSAGE,
            f"Several senders used that id: {format_list(by_sender)}.",
            hint="Name one of them.",
            example=Example("reply", request_id, TEXT_PLACEHOLDER, **{"from": list(by_sender)[-1]}),
        )
    if matches:
        return matches[0]
    if own := storage.find_message(LOCAL_NODE_ID, mailbox, request_id):
        recipient = engine.get_address(own.destination_node_id, own.envelope.recipient)
        raise ConduitError(
            ErrorCode.UNKNOWN_MESSAGE,
            f"{mailbox} sent that message.",
            hint="To reply to its answer, continue the thread.",
            example=Example("ask", TEXT_PLACEHOLDER, to=recipient, reply_to=request_id),
        )
    raise ConduitError(
        ErrorCode.UNKNOWN_MESSAGE,
        f"{mailbox} got no message with the id {quote_text(request_id)}.",
        example=Example("inbox", unanswered=True),
    )


def _is_approval(message: MessageRecord) -> bool:
    return message.envelope.question is not None and message.envelope.question.is_approval
