"""The stored format is positional. To move or drop a value takes a migration."""

import json

from msgspec.structs import astuple

from conduit.model.message import (
    Attachment,
    AttachmentSet,
    ErrorInfo,
    InboundState,
    OutboundState,
    UnreadKind,
)
from conduit.model.states import State
from conduit.store.row_codec import decode_row, encode_fixed_columns, encode_mutable_columns
from tests.support.records import create_record

FILES = AttachmentSet("a" * 32, [Attachment("a.txt", 3, "hash")])
STORED_FILES = {"folder": "a" * 32, "files": [{"name": "a.txt", "size": 3, "sha256": "hash"}]}


def create_full_record():
    message = create_record(
        "id",
        None,
        size=2,
        digest=3,
        is_awaited=True,
        retain_id=True,
        ttl=4.5,
        thread="thread",
        reply_to="earlier",
        chain="chain",
        parent_id="parent",
        hops=5,
        ancestors=(6,),
        attachments=FILES,
        extra={"key": 9},
        is_broadcast=True,
        traceparent="trace",
    )
    message.row_id, message.state, message.unread_kind = 1, State.FAILED, UnreadKind.REPLY
    message.outbound = OutboundState(7, next_revision=8, delivery_count=10, sequence=11)
    message.inbound = InboundState(7, 11, False, 8, 12, "token", retry_safe=True)
    message.history, message.error = [("queued", 1.5)], ErrorInfo("code", "text")
    message.expires_at, message.updated_at, message.cancel_requested = 13.0, 14.0, True
    message.reply_attachments, message.bridge_state = FILES, "bridge"
    return message


def test_column_values_are_pinned():
    message = create_full_record()
    *fixed, envelope = encode_fixed_columns(message)
    *mutable, progress = encode_mutable_columns(message)
    assert fixed == [1, "id", "", "from", "", "to", "method", 1.5, "thread", "chain", 2]
    assert mutable == ["failed", 0, 2, "token", 13.0, 14.0]
    assert json.loads(envelope)[:17] == [
        *(3, 7, 11, True, False, True, True, 4.5, "earlier", "parent", 5, [6], STORED_FILES),
        *({"key": 9}, True, False, "trace"),
    ]
    assert json.loads(progress)[:11] == [
        *([["queued", 1.5]], {"code": "code", "message": "text"}, False, 8, 12, 10, True, True),
        *(False, STORED_FILES, "bridge"),
    ]


def test_decoding_restores_every_field():
    message = create_full_record()
    row = (*encode_fixed_columns(message), *encode_mutable_columns(message), False)
    assert astuple(decode_row(row)) == astuple(message)
