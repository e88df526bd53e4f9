"""agent.message, agent.broadcast and agent.mailbox."""

import heapq
import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from operator import attrgetter
from typing import Any
from uuid import uuid7

from msgspec import Raw

from conduit import limits
from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.cards import DirectoryEntry
from conduit.model.message import LOCAL_NODE_ID, ErrorInfo, MessageRecord, SendRequest, UnreadKind
from conduit.node.adapters.deskbrid.actions import (
    Action,
    ResponseSizeLimit,
    action,
    get_encoded_size,
    get_if_type,
    parse_milliseconds,
    require_text,
)
from conduit.node.adapters.deskbrid.bindings import SessionBinding, begin_action
from conduit.node.adapters.deskbrid.names import (
    DEFAULT_SESSION,
    find_entry,
    get_mailbox,
    resolve_name,
)
from conduit.node.adapters.deskbrid.serializer import (
    FROM_DEFAULT_SESSION,
    DeskbridSerializer,
    is_from_default_session,
)
from conduit.node.client_connection import Call
from conduit.node.operation_table import DEFERRED
from conduit.node.operations.broadcast import get_copy_id, select_recipients, send_to_all
from conduit.node.runtime import Runtime
from conduit.node.serializer import Json
from conduit.node.validation import run_when_ready
from conduit.node.waiters import has_settled

_NUMBER_PATTERN = re.compile(r"[0-9]{1,18}")
_RECEIPT_TIMEOUT_SECONDS = 2.0  # Short, since the connection's later requests wait behind it.


class ContentAction(Action, kw_only=True):
    """The fields of a message."""

    subject: Any = None
    body: Raw = Raw(b"null")
    ttl_ms: Any = None
    request_id: str = ""


class MessageAction(ContentAction, kw_only=True, tag="agent.message"):
    """Sends a message to the session or agent `to_session`."""

    to_session: str
    reply_to: Any = None


class BroadcastAction(ContentAction, kw_only=True, tag="agent.broadcast"):
    """Sends a message to every agent, or to those with `capability`."""

    exclude_self: Any = None
    capability: str = ""


class MailboxAction(Action, kw_only=True, tag="agent.mailbox"):
    """Collects the unread messages of the connection's session."""

    peek: bool = False
    lease: bool = False  # The client will `confirm`, as after a native `inbox`.


@action(MessageAction)
def send_message(call: Call, request: MessageAction) -> Any:
    to, binding = require_text(request.to_session, "to_session"), begin_action(call, request)
    if get_mailbox(to) == DEFAULT_SESSION:
        default = SessionBinding(call.runtime.engine, DEFAULT_SESSION)
        default.create_session(connection_bound=True, is_implicit=True)
    return run_when_ready(call.runtime, lambda: _send(call, request, binding))


def _send(call: Call, request: MessageAction, binding: SessionBinding) -> Any:
    runtime, send_request = call.runtime, _create_send_request(request, binding)
    entry = resolve_name(runtime.engine, request.to_session)
    reference = str(request.reply_to) if type(request.reply_to) in (str, int) else ""
    earlier = _find_referenced(runtime, binding, reference) if reference else None
    sent = {"status": "sent", "to": request.to_session}
    if earlier and _is_from(earlier, entry):
        if _answer(runtime, earlier, send_request):
            state = states.QUEUED if earlier.source_node_id else states.DELIVERED
            return sent | {"id": earlier.row_id, "request_id": earlier.envelope.id, "state": state}
        entry = find_entry(runtime.engine, earlier.source_node_id, earlier.envelope.sender) or entry
    send_request.to = entry.address
    send_request.reply_to = earlier.envelope.id if earlier else reference
    message = runtime.engine.send(send_request, entry)

    def create_response() -> Json:
        return DeskbridSerializer(runtime).create_outcome(message) | sent | {"id": message.row_id}

    return _respond_after_receipts(call, request, [message], create_response)


def _create_send_request(request: ContentAction, binding: SessionBinding) -> SendRequest:
    subject = get_if_type(request.subject, str) or ""
    method = "".join(c if c.isprintable() else " " for c in subject[: limits.METHOD_LENGTH])
    sender = binding.sender
    extra: Json = {} if method == subject else {"subject": subject}
    if sender != binding.session:
        extra[FROM_DEFAULT_SESSION] = True
    request_id, ttl = request.request_id or uuid7().hex, parse_milliseconds(request.ttl_ms)
    return SendRequest(sender, "", method, bytes(request.body), request_id, ttl=ttl, extra=extra)


def _find_referenced(
    runtime: Runtime, binding: SessionBinding, reference: str
) -> MessageRecord | None:
    """Return the session's own message that `reference`, a number or a request id, means."""
    storage, mailboxes = runtime.storage, binding.mailboxes
    numbered = storage.get_message(int(reference)) if _NUMBER_PATTERN.fullmatch(reference) else None
    for message in [numbered] if numbered else storage.list_messages_with_id(reference):
        envelope = message.envelope
        if envelope.is_broadcast and (copy := _find_own_copy(runtime, mailboxes, message)):
            return copy
        is_recipient = message.inbound and envelope.recipient in mailboxes
        if is_recipient or (message.outbound and envelope.sender in mailboxes):
            return message
    return None


def _find_own_copy(
    runtime: Runtime, mailboxes: list[str], copy: MessageRecord
) -> MessageRecord | None:
    """Of the copies of one broadcast, return the first that came to one of `mailboxes`."""
    stem = copy.envelope.id.rpartition("-")[0]
    for mailbox in mailboxes:
        copy_id = get_copy_id(stem, runtime.engine.get_address(LOCAL_NODE_ID, mailbox))
        if own := runtime.storage.find_message(copy.source_node_id, copy.envelope.sender, copy_id):
            return own
    return None


def _is_from(message: MessageRecord, entry: DirectoryEntry) -> bool:
    senders = (message.envelope.sender, DEFAULT_SESSION if is_from_default_session(message) else "")
    return (
        bool(message.inbound)
        and message.source_node_id == entry.node
        and entry.card.name in senders
    )


def _answer(runtime: Runtime, question: MessageRecord, reply: SendRequest) -> bool:
    """Deskbrid has no answers. So that `ask` works, a reply to an awaited message answers it."""
    is_taken = (
        question.state in states.TERMINAL_STATES or question.worker_token or question.is_bridged
    )
    if question.envelope.is_awaited and not is_taken:
        runtime.engine.reply(question, reply.params)
        # The reply's id identifies a retry of this call.
        runtime.engine.set_bridge_state(question, reply.id, transmitted=question.transmitted)
    return question.bridge_state == reply.id


@action(BroadcastAction)
def broadcast(call: Call, request: BroadcastAction) -> Any:
    binding = begin_action(call, request)
    return run_when_ready(call.runtime, lambda: _broadcast(call, request, binding))


def _broadcast(call: Call, request: BroadcastAction, binding: SessionBinding) -> Any:
    runtime, send_request = call.runtime, _create_send_request(request, binding)
    exclude_self = request.exclude_self is True
    entries = select_recipients(
        runtime, send_request.sender, request.capability, exclude_self=exclude_self
    )
    if exclude_self and binding.session == DEFAULT_SESSION:  # It would collect that copy itself.
        entries = [entry for entry in entries if entry.node or entry.card.name != DEFAULT_SESSION]
    sent, skipped = send_to_all(runtime, send_request, entries, request.capability)

    def create_response() -> Json:
        recipients = list(map(DeskbridSerializer(runtime).create_outcome, sent))
        recipients += ({"to": s.to, "state": s.state, "error": s.error} for s in skipped)
        return {
            "status": "broadcast",
            "id": sent[0].row_id if sent else 0,
            "exclude_self": exclude_self,
            "request_id": send_request.id,
            "state": min((message.state for message in sent), key=_get_rank, default="skipped"),
            "count": len(recipients),
            "recipients": list(takewhile(ResponseSizeLimit(request).try_add, recipients)),
        }

    return _respond_after_receipts(call, request, sent, create_response)


def _get_rank(state: str) -> int:
    return states.PROGRESS.index(state) if state in states.PROGRESS else -1


def _respond_after_receipts(
    call: Call, request: Action, sent: list[MessageRecord], create_response: Callable[[], Json]
) -> object:
    """Respond once every node that is online has said that it has its message."""
    is_online = call.runtime.serializer.is_online
    awaited = [m for m in sent if is_online(m) and not has_settled(m, states.DELIVERED)]
    if not awaited:
        return create_response()
    timeout = min(request.timeout, _RECEIPT_TIMEOUT_SECONDS)
    call.waiter = call.runtime.waiters.wait_for_state(
        awaited, states.DELIVERED, timeout, lambda: call.respond(create_response())
    )
    return DEFERRED


@action(MailboxAction)
def collect_mailbox(call: Call, request: MailboxAction) -> object:
    """Respond with as many unread messages as fit the response size limit."""
    runtime, connection, binding = call.runtime, call.connection, begin_action(call, request)
    serializer, size_limit = DeskbridSerializer(runtime), ResponseSizeLimit(request)
    data: Json = {"messages": []}
    row_ids: list[int] = []
    for message in _iter_unread(runtime, binding.mailboxes):
        # Deskbrid tells nobody of a failure, so its clients would take one for a message.
        is_failure = message.unread_kind == UnreadKind.REPLY and message.state != states.ANSWERED
        outcome = serializer.create_outcome(message) | {"id": serializer.get_number(message)}
        view = outcome if is_failure else serializer.create_unread(message)
        if (size := get_encoded_size(view)) > request.max_bytes:
            _refuse_oversized(runtime, message, size, request.max_bytes, outcome, data)
        elif size_limit.try_add(view):
            data.setdefault("failures" if is_failure else "messages", []).append(view)
            if not request.peek and runtime.engine.lease(message, connection):
                row_ids.append(message.row_id)
        else:
            data["more"] = True
            break
    if request.lease:
        data["leased"] = row_ids
    call.respond(data | {"count": len(data["messages"])})
    if row_ids and not request.lease:
        confirm = runtime.engine.confirm_leases
        connection.after_write(lambda: runtime.scheduler.call_guarded(confirm, connection, row_ids))
    return DEFERRED


def _refuse_oversized(
    runtime: Runtime, message: MessageRecord, size: int, max_bytes: int, outcome: Json, data: Json
) -> None:
    """Leave unread what would break the client's connection, and tell the sender and the client."""
    error = ErrorInfo(
        ErrorCode.TOO_LARGE,
        f"It is unread: it has {size:,} bytes, and the Deskbrid client that collects it takes "
        f"{max_bytes:,}. Cancel it and send less, or have that client raise most_bytes.",
    )
    if message.unread_kind == UnreadKind.REQUEST:
        runtime.engine.transition_to(message, message.state, error)
    if len(oversized := data.setdefault("oversized", [])) < 10:
        oversized.append({"id": outcome["id"], "request_id": outcome["request_id"], "size": size})


def _iter_unread(runtime: Runtime, mailboxes: list[str]) -> Iterator[MessageRecord]:
    """Yield the unread messages of several agents, oldest first, with each broadcast once."""
    for message in heapq.merge(
        *map(runtime.engine.iter_unread, mailboxes), key=attrgetter("row_id")
    ):
        is_copy = message.unread_kind == UnreadKind.REQUEST and message.envelope.is_broadcast
        if not is_copy or _find_own_copy(runtime, mailboxes, message) in (message, None):
            yield message
