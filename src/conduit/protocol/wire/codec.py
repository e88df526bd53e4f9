"""Encoding and decoding items and frames, in MessagePack."""

from contextlib import suppress
from typing import Any

import msgspec

from conduit.protocol.wire import items
from conduit.protocol.wire.items import Header

type DataItem = (
    items.RequestBatch
    | items.ReportBatch
    | items.ReportAck
    | items.Cancel
    | items.RequestNack
    | items.Progress
    | items.OutputRequest
    | items.OutputChunk
    | items.WaitReport
    | items.Chunk
    | items.ChunkAck
    | items.FileOffer
    | items.Forward
    | items.ForwardAck
    | items.Ping
    | items.Disconnect
    | items.PeerRevoked
    | items.TransferAbort
    | items.LossProbe
    | items.LossProbeAck
    | items.PathChallenge
    | items.PathResponse
    | items.SyncSummary
    | items.MembershipUpdate
    | items.ProfileUpdate
    | items.LoadReport
)
type StaticKeyItem = (
    items.JoinRequest | items.JoinResponse | items.PrekeyAnnouncement | items.TrafficKeyOffer
)

DECODE_ERRORS: tuple[type[Exception], ...] = (ValueError, RecursionError, OverflowError)

encode = msgspec.msgpack.Encoder().encode
_decode_item = msgspec.msgpack.Decoder(DataItem).decode
_decode_static_key_item = msgspec.msgpack.Decoder(StaticKeyItem).decode
_decode_frame = msgspec.msgpack.Decoder(tuple[Header, list[DataItem]]).decode
_split_frame = msgspec.msgpack.Decoder(tuple[Header, list[msgspec.Raw]]).decode


def encode_frame(header: Header, encoded_items: list[bytes]) -> bytes:
    return encode((header, list(map(msgspec.Raw, encoded_items))))


def decode_frame(plaintext: bytes) -> tuple[Header, list[Any]] | None:
    """Return the header and the items that this release understands, or None if malformed."""
    try:
        frame: tuple[Header, list[Any]] = _decode_frame(plaintext)
    except DECODE_ERRORS:
        try:
            header, encoded_items = _split_frame(plaintext)
        except DECODE_ERRORS:
            return None
        return header, list(filter(None, map(decode_item, encoded_items)))
    return frame


def decode_item(data: bytes | bytearray | msgspec.Raw) -> Any:
    """Return the `DataItem` in `data`, or None if it is unknown or malformed."""
    with suppress(*DECODE_ERRORS):
        return _decode_item(data)
    return None


def decode_static_key_item(data: bytes | None) -> Any:
    """Return the `StaticKeyItem` in `data`, or None if it is unknown or malformed."""
    with suppress(*DECODE_ERRORS):
        return _decode_static_key_item(data or b"")
    return None
