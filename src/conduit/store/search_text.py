"""What a search matches: the terms of a query, and the searchable text of a message."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import msgspec

from conduit.model.message import MessageRecord

_TERM = re.compile(r'"([^"]+)"|([^\s"]+)')
_decode = msgspec.json.Decoder(float_hook=str).decode


def parse_terms(query: str) -> list[str]:
    """Return the substrings that a match must contain: each word, and each quoted phrase."""
    terms = [normalize_text(phrase or word) for phrase, word in _TERM.findall(query)]
    return list(filter(None, terms)) or [normalize_text(query)]


def normalize_text(text: str) -> str:
    """Fold case and Unicode forms, and collapse each run of whitespace to one space."""
    return " ".join(unicodedata.normalize("NFC", text.casefold()).replace("\0", " ").split())


def extract_text(message: MessageRecord, params: bytes, result: bytes) -> str:
    """Return what a person sees of `message`, normalized, apart from the names of nodes."""
    envelope = message.envelope
    parts = [envelope.id, envelope.thread, envelope.sender, envelope.recipient]
    parts += [*_extract_payload(params), *_extract_payload(result)]
    if envelope.method != "message":
        parts.append(envelope.method)
    if message.error:
        parts += [message.error.code, message.error.message]
    for attachments in filter(None, (envelope.attachments, message.reply_attachments)):
        parts += [file.name for file in attachments.files]
    return normalize_text(" ".join(parts))


def _extract_payload(payload: bytes) -> Iterator[str]:
    """Yield plain text decoded. Yield other JSON as written, and decoded too if it has escapes."""
    try:
        value = _decode(payload)
    except msgspec.DecodeError:
        return  # It is absent, or a concurrent deletion has overwritten it.
    match value:
        case str():
            yield value
        case {"text": str(text)} if len(value) == 1:
            yield text
        case _:
            yield payload.decode()
            if b"\\" in payload:
                yield from _iter_strings(value)


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for child in value if isinstance(value, list) else (*value, *value.values()):
            yield from _iter_strings(child)
