"""Conversion between messages and text. Hermes carries only text, even for calls and errors."""

import re
from typing import Annotated, Any, NamedTuple
from zlib import crc32

import msgspec

from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import TEXT_METHOD, Card, DirectoryEntry
from conduit.model.message import Envelope
from conduit.model.schemas import example

AGENT_TYPE = "hermes"
MAX_TEXT_LENGTH = 16_000
NO_REPLY_MARKER = "[no reply needed] "

_MAX_DESCRIPTION_LENGTH = 160
_MAX_TITLE_LENGTH = 30
_MAX_EXAMPLES = 8
_HANDLE = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_SENDER_PREFIX = re.compile(r"\AMessage from 🤖 .+? \(@[\w@-]+\): ")
# Hermes appends these lines for `message_agent`'s `constraints` and `expecting` arguments.
_INSTRUCTIONS = re.compile(r"\n\n(?=(?:Constraints|Reply needed): )")
# `@diff`, `@file:x` and similar, also when split by a paste marker, which Hermes would remove.
_REFERENCE = re.compile(r"(?<![\w/])@(?=diff\b|staged\b|[\w-]+:\S|[\w\x1b^\[]{0,16}~)")
_REASON_SUFFIX = re.compile(r" \[reason: (\w+)\]$")

type RelayReply = dict[str, str]
"""The params of `bot_relay.reply` besides `id`: `reply`, or `error` and `reason`."""


class BotMessage(NamedTuple):
    """The meaning of the text that a bot sent. `instructions` are lines that followed a call."""

    method: str
    params: bytes
    no_reply: bool
    instructions: str = ""


class _JsonCall(msgspec.Struct, forbid_unknown_fields=True):
    """A bot's message that is exactly a method call in JSON."""

    method: Annotated[str, msgspec.Meta(min_length=1)]
    params: msgspec.Raw = msgspec.Raw(b"{}")


def escape_references(text: str) -> str:
    """Insert a word joiner after the `@` of each reference, so that Hermes treats it as text.

    Hermes replaces `@file:PATH` with that file's content, as if its owner had asked for it.
    """
    return _REFERENCE.sub("@\N{WORD JOINER}", text)


def encode_handle(name: str) -> str:
    """Return a valid Hermes handle. The checksum distinguishes `a.b` from a real `a-b`."""
    if _HANDLE.fullmatch(name):
        return name
    stem = name.replace(".", "-").lstrip("-_")[:55] or "agent"
    return f"{stem}-{crc32(name.encode()):08x}"


def encode_target(address: str) -> str:
    """Return `address` in the form that `message_agent` takes."""
    return "@".join(map(encode_handle, address.split("@")))


def format_sender_prefix(address: str, directory: list[DirectoryEntry], *, verified: bool) -> str:
    """Return the prefix that tells a bot that a teammate wrote the text, and how to address it."""
    name = address.partition("@")[0]
    matches = [entry for entry in directory if entry.name == name]
    card = next((entry.card for entry in matches if entry.address == address), None)
    title = re.sub(r"[^\w .'-]", "", _get_title(card))[:_MAX_TITLE_LENGTH].strip()
    title = title or name[:_MAX_TITLE_LENGTH]
    handle = encode_target(name if card and len(matches) == 1 and verified else address)
    return f"Message from 🤖 {title}{'' if verified else ', unverified'} (@{handle}): "


def format_post(envelope: Envelope, text: str) -> str:
    """Return a post that mentions a bot, after the posts that the bot has missed."""
    missed = (envelope.extra or {}).get("missed", ())
    lines = [f"> {post['from']}: {' '.join(post['text'].split())}" for post in missed]
    return "\n".join([f"[In {envelope.thread}. Your reply is posted there.]", *lines, text])


def format_request(method: str, params: bytes) -> str:
    if method == TEXT_METHOD:
        return str(msgspec.json.decode(params)["text"])
    return _format_call(method, msgspec.Raw(params))


def parse_bot_message(message: str) -> BotMessage:
    """Parse an envelope's text. It is a call only if the bot wrote nothing but that call."""
    text = _SENDER_PREFIX.sub("", message)
    no_reply = text.startswith(NO_REPLY_MARKER)
    text = text.removeprefix(NO_REPLY_MARKER)
    body, *instructions = _INSTRUCTIONS.split(text, maxsplit=1)
    try:
        call = msgspec.json.decode(body, type=_JsonCall)
        params = msgspec.json.format(call.params, indent=-1)
    except ValueError, RecursionError:
        return BotMessage(TEXT_METHOD, msgspec.json.encode({"text": text}), no_reply)
    return BotMessage(call.method, params, no_reply, "".join(instructions))


def format_roster_row(entry: DirectoryEntry, *, is_online: bool) -> dict[str, Any]:
    handle = encode_handle(entry.name)
    return {
        "profile": handle,
        "handle": handle,
        "connection_id": encode_handle(entry.namespace),
        "connection_label": entry.namespace,
        "title": _get_title(entry.card) or entry.name,
        "description": _format_description(entry.card),
        # With `false`, Hermes would refuse messages that conduit can queue for an offline agent.
        **({"online": True} if is_online else {}),
    }


def format_result(result: bytes) -> str:
    value = msgspec.json.decode(result)
    return value if isinstance(value, str) else "" if value is None else result.decode()


def truncate_text(text: str, request_id: str) -> str:
    """Cut `text` to `MAX_TEXT_LENGTH`. Hermes would silently drop the start of a longer text."""
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    suffix = f"\n[Cut from {len(text):,} characters. For the rest: conduit status {request_id}]"
    return text[: MAX_TEXT_LENGTH - len(suffix)] + suffix


def format_notice(text: str) -> RelayReply:
    """Return a status from conduit as a `reply`. Hermes shows an `error` as a failed delivery."""
    return {"reply": f"[Notice from conduit, not a reply] {text}"}


def create_turn_error(code: ErrorCode, cause: str, reason: object) -> ConduitError:
    """Encode Hermes's `reason` as a suffix, in which it reaches a bridge on another node."""
    return ConduitError(code, f"{cause} [reason: {reason}]" if reason else cause)


def format_failure(code: str, text: str, recipient: DirectoryEntry | None) -> RelayReply:
    """Return a failure for a bot. A contract violation also shows calls that are valid."""
    reason = code
    if match := _REASON_SUFFIX.search(text):
        text, reason = text[: match.start()], match[1]
    is_contract_violation = code in (ErrorCode.UNKNOWN_METHOD, ErrorCode.INVALID_PARAMS)
    if is_contract_violation and recipient and recipient.card.methods:
        methods = list(recipient.card.methods)[:_MAX_EXAMPLES]
        examples = " or ".join(_format_example(recipient.card, method) for method in methods)
        text = f"{text} Send as your whole message: {examples}"
    return {"error": escape_references(text)[:MAX_TEXT_LENGTH], "reason": reason}


def _get_title(card: Card | None) -> str:
    if card and card.agent_type == AGENT_TYPE and isinstance(card.metadata, dict):
        return str(card.metadata.get("title") or "")
    return ""


def _format_description(card: Card) -> str:
    """Put the example call first, because Hermes truncates descriptions."""
    methods = [method for method in card.methods if method != TEXT_METHOD]
    if not methods:
        return card.description[:_MAX_DESCRIPTION_LENGTH]
    call = _format_example(card, methods[0])
    if len(call) > _MAX_DESCRIPTION_LENGTH - len("Send ."):
        call = _format_call(methods[0], {})
    other_methods = f" Also: {', '.join(methods[1:])}." if methods[1:] else ""
    return f"Send {call}.{other_methods} {card.description}".strip()[:_MAX_DESCRIPTION_LENGTH]


def _format_example(card: Card, method: str) -> str:
    return _format_call(method, example(card.methods[method].params))


def _format_call(method: str, params: object) -> str:
    encoded = msgspec.json.encode({"method": method, "params": params})
    return msgspec.json.format(encoded, indent=0).decode()
