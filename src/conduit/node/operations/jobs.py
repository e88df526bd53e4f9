"""What a running job asks of its node, and sending a finished message again."""

from typing import Any
from uuid import uuid7

from conduit import limits
from conduit.api.requests import OutputCall, RequestInputCall, RetryCall, WaitOptions
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model import states
from conduit.model.message import SendRequest
from conduit.model.names import quote_text
from conduit.node.client_connection import Call
from conduit.node.operation_table import operation
from conduit.node.operations.mailbox import find_received_message
from conduit.node.operations.sending import (
    find_parent,
    find_sent_message,
    get_default_target,
    wait_for_message,
)
from conduit.node.serializer import Json
from conduit.node.validation import repeat_after_validation
from conduit.store import retention


@operation(OutputCall)
def append_output(call: Call, request: OutputCall) -> Json:
    job = find_received_message(call, request)
    return {"size": call.runtime.engine.append_output(job, request.text, request.offset)}


@operation(RequestInputCall)
@repeat_after_validation
def request_input(call: Call, request: RequestInputCall) -> Any:
    job, question_id = find_received_message(call, request), request.question_id or uuid7().hex
    question = call.runtime.engine.request_input(
        job, question_id, request.text, request.choices, request.approver
    )
    timeout = limits.LONGEST_WAIT_SECONDS if request.timeout is None else request.timeout
    options = WaitOptions(timeout=timeout, collect=True)  # Or the reply would reach the inbox too.
    return wait_for_message(call, question, options, states.ANSWERED, job)


@operation(RetryCall)
@repeat_after_validation
def retry_message(call: Call, request: RetryCall) -> Any:
    """Send the content of a finished message again, under a new id."""
    runtime, earlier = call.runtime, find_sent_message(call, request)
    envelope, label = earlier.envelope, quote_text(earlier.envelope.id)
    if not earlier.is_finished:
        raise ConduitError(
            ErrorCode.NOT_FINISHED,
            f"{label} may still run, so sending it again could run it twice.",
            hint="Wait for it, or cancel it first.",
            example=Example("wait", envelope.id),
        )
    if earlier.is_pruned:
        raise ConduitError(ErrorCode.PRUNED, f"The content of {label} was deleted from this node.")
    files = envelope.attachments
    if files and not retention.is_directory_referenced(runtime.storage, files.directory_name):
        cause = f"The files of {label} were deleted when it was cancelled."
        raise ConduitError(ErrorCode.PRUNED, cause, hint="Send it again, with its files.")
    if envelope.question or "@" in envelope.sender:
        cause = f"{label} is a question or came through a bridge, so only its source can repeat it."
        raise ConduitError(ErrorCode.NOT_ALLOWED, cause)
    is_awaited = request.until == states.ANSWERED and not envelope.no_reply
    send_request = SendRequest(
        envelope.sender,
        envelope.pool
        or runtime.engine.get_address(earlier.destination_node_id, envelope.recipient),
        envelope.method,
        runtime.storage.get_params(earlier),
        request.new_id or uuid7().hex,
        is_awaited=is_awaited,
        ttl=envelope.ttl,
        parent=find_parent(runtime, envelope.sender, request),
        no_reply=envelope.no_reply,
        traceparent=request.traceparent,
        reply_to=envelope.reply_to,
        thread=envelope.thread,
        attachments=envelope.attachments,
        extra=envelope.extra,
    )
    message = runtime.engine.send(send_request)
    target_state = request.until or get_default_target(message)
    return wait_for_message(call, message, request, target_state, send_request.parent)
