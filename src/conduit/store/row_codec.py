"""The mapping between a `MessageRecord` and a row of the table `messages`.

This module defines the stored format: the order of the values here is persisted, and attribute
names are not. A field is added by appending it, with a default, to an array below.
"""

from typing import Any

import msgspec
from msgspec import Struct

from conduit.model.message import (
    AttachmentSet,
    Envelope,
    ErrorInfo,
    InboundState,
    MessageRecord,
    OutboundState,
    PendingItem,
    Question,
    UnreadKind,
)
from conduit.model.rooms import RoomHeader
from conduit.model.states import State

type Row = tuple[Any, ...]

FIXED_COLUMNS = (
    "row_id",
    "id",
    "source_node_id",
    "sender",
    "destination_node_id",
    "recipient",
    "method",
    "created_at",
    "thread",
    "chain",
    "size",
    "envelope",
)
ROUTE_COLUMNS = ("destination_node_id", "recipient", "envelope")
"""The fixed columns that change after all, when a held message is released or recalled."""
MUTABLE_COLUMNS = (
    "state",
    "pending_item",
    "unread_kind",
    "worker_token",
    "expires_at",
    "updated_at",
    "progress",
)
RECORD_COLUMNS = ", ".join((*FIXED_COLUMNS, *MUTABLE_COLUMNS, "params IS NULL"))
"""The columns that `decode_row` takes. A pruned message has no params."""


class StoredEnvelope(Struct, array_like=True, omit_defaults=True, gc=False):
    """The column `envelope`: the immutable fields that no query needs."""

    digest: int
    boot_id: int
    sequence: int
    is_awaited: bool = False
    delay_ack: bool = False
    retain_id: bool = False
    verified: bool = True
    ttl: float | None = None
    reply_to: str = ""
    parent_id: str = ""
    hops: int = 0
    ancestors: tuple[int, ...] = ()
    attachments: AttachmentSet | None = None
    extra: dict[str, Any] | None = None
    is_broadcast: bool = False
    no_reply: bool = False
    traceparent: str = ""
    pool: str = ""
    not_before: float = 0.0
    question: Question | None = None
    room: RoomHeader | None = None


class StoredProgress(Struct, array_like=True, omit_defaults=True, gc=False):
    """The column `progress`: the mutable fields that no index needs."""

    history: list[tuple[str, float]]
    error: ErrorInfo | None = None
    transmitted: bool = False
    revision: int = 0  # The recipient's revision, or on another node the next one expected.
    request_delivery_count: int = 0
    reply_delivery_count: int = 0
    retry_safe: bool = False
    cancel_requested: bool = False
    is_error_private: bool = False
    reply_attachments: AttachmentSet | None = None
    bridge_state: str = ""
    assigned_at: float = 0.0
    retry_count: int = 0
    retry_at: float = 0.0
    stop_reason: ErrorInfo | None = None
    dependent_row_ids: tuple[int, ...] = ()
    question_row_ids: tuple[int, ...] = ()
    paused_at: float = 0.0
    paused_seconds: float = 0.0
    is_restored: bool = False
    has_earlier_run: bool = False
    lender_row_id: int = 0


_encode = msgspec.json.Encoder().encode
_decode_envelope = msgspec.json.Decoder(StoredEnvelope).decode
_decode_progress = msgspec.json.Decoder(StoredProgress).decode

_NO_INBOUND = InboundState()
_NO_OUTBOUND = OutboundState(0)
# sqlite3 and msgspec handle exact ints and strings several times faster than enum members.
_STATE_VALUES = {state: state.value for state in State}
_REPORT = PendingItem.REPORT.value


def encode_fixed_columns(message: MessageRecord) -> Row:
    """Return the values of the columns that an insert sets and no update changes."""
    envelope, inbound = message.envelope, message.inbound or _NO_INBOUND
    stored = StoredEnvelope(
        envelope.digest,
        message.outbound.boot_id if message.outbound else inbound.source_boot_id,
        message.outbound.sequence if message.outbound else inbound.sequence,
        envelope.is_awaited,
        envelope.delay_ack,
        envelope.retain_id,
        envelope.verified,
        envelope.ttl,
        envelope.reply_to,
        envelope.parent_id,
        envelope.hops,
        envelope.ancestors,
        envelope.attachments,
        envelope.extra,
        envelope.is_broadcast,
        envelope.no_reply,
        envelope.traceparent,
        envelope.pool,
        envelope.not_before,
        envelope.question,
        envelope.room,
    )
    return (
        message.row_id,
        envelope.id,
        message.source_node_id,
        envelope.sender,
        message.destination_node_id,
        envelope.recipient,
        envelope.method,
        envelope.created_at,
        envelope.thread,
        envelope.chain,
        envelope.size,
        _encode(stored).decode(),
    )


def encode_route_columns(message: MessageRecord) -> Row:
    """Return the values of ROUTE_COLUMNS."""
    return (
        message.destination_node_id,
        message.envelope.recipient,
        encode_fixed_columns(message)[-1],
    )


def encode_mutable_columns(message: MessageRecord) -> Row:
    """Return the values of the columns that change with the state of `message`."""
    inbound, outbound = message.inbound or _NO_INBOUND, message.outbound or _NO_OUTBOUND
    stored = StoredProgress(
        message.history,
        message.error,
        message.transmitted,
        inbound.revision or outbound.next_revision,
        inbound.delivery_count or outbound.attempt_count,
        outbound.delivery_count,
        inbound.retry_safe,
        message.cancel_requested,
        inbound.is_error_private,
        message.reply_attachments,
        message.bridge_state,
        inbound.assigned_at if inbound.worker_token else 0.0,
        inbound.retry_count,
        inbound.retry_at,
        inbound.stop_reason,
        message.dependent_row_ids,
        message.question_row_ids,
        inbound.paused_at,
        inbound.paused_seconds,
        message.is_restored,
        message.has_earlier_run,
        inbound.lender_row_id,
    )
    return (
        _STATE_VALUES[message.state],
        _REPORT if inbound.report_pending else int(outbound.pending_item),
        int(message.unread_kind),
        inbound.worker_token,
        message.expires_at,
        message.updated_at,
        _encode(stored).decode(),
    )


def decode_row(row: Row) -> MessageRecord:
    """Return the record for a row of RECORD_COLUMNS. Its payloads are loaded on demand."""
    row_id, request_id, source, sender, destination, recipient, method, created_at = row[:8]
    thread, chain, size, envelope_json, state, pending_item, unread_kind = row[8:15]
    worker_token, expires_at, updated_at, progress_json, is_pruned = row[15:]
    stored, progress = _decode_envelope(envelope_json), _decode_progress(progress_json)
    envelope = Envelope(
        id=request_id,
        sender=sender,
        recipient=recipient,
        method=method,
        created_at=created_at,
        size=size,
        digest=stored.digest,
        is_awaited=stored.is_awaited,
        delay_ack=stored.delay_ack,
        retain_id=stored.retain_id,
        verified=stored.verified,
        ttl=stored.ttl,
        thread=thread,
        reply_to=stored.reply_to,
        chain=chain,
        parent_id=stored.parent_id,
        hops=stored.hops,
        ancestors=stored.ancestors,
        attachments=stored.attachments,
        extra=stored.extra,
        is_broadcast=stored.is_broadcast,
        no_reply=stored.no_reply,
        traceparent=stored.traceparent,
        pool=stored.pool,
        not_before=stored.not_before,
        question=stored.question,
        room=stored.room,
    )
    outbound = inbound = None
    if not source:
        outbound = OutboundState(
            stored.boot_id,
            PendingItem(pending_item),
            progress.revision,
            progress.reply_delivery_count,
            progress.request_delivery_count if destination else 0,
            stored.sequence,
        )
    if not destination:
        inbound = InboundState(
            source_boot_id=stored.boot_id,
            sequence=stored.sequence,
            report_pending=pending_item == _REPORT,
            revision=progress.revision,
            delivery_count=progress.request_delivery_count,
            worker_token=worker_token,
            lender_row_id=progress.lender_row_id,
            retry_safe=progress.retry_safe,
            is_error_private=progress.is_error_private,
            assigned_at=progress.assigned_at,
            paused_at=progress.paused_at,
            paused_seconds=progress.paused_seconds,
            retry_count=progress.retry_count,
            retry_at=progress.retry_at,
            stop_reason=progress.stop_reason,
        )
    return MessageRecord(
        envelope,
        source,
        destination,
        outbound,
        inbound,
        expires_at=expires_at,
        row_id=row_id,
        state=State(state),
        history=progress.history,
        error=progress.error,
        unread_kind=UnreadKind(unread_kind),
        updated_at=updated_at,
        transmitted=progress.transmitted,
        cancel_requested=progress.cancel_requested,
        is_pruned=bool(is_pruned),
        reply_attachments=progress.reply_attachments,
        bridge_state=progress.bridge_state,
        dependent_row_ids=progress.dependent_row_ids,
        question_row_ids=progress.question_row_ids,
        is_restored=progress.is_restored,
        has_earlier_run=progress.has_earlier_run,
    )
