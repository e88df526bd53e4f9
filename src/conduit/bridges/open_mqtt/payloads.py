"""The JSON payloads of open mode: envelopes, responses and cards. All input is untrusted."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.cards import TEXT_METHOD, Card, Method
from conduit.model.message import ErrorInfo, MessageRecord
from conduit.model.names import check_id, is_mailbox

MAX_PAYLOAD_BYTES = 1_000_000
MAX_CARD_BYTES = 64 * limits.KIB

PROBE_METHOD = "conduit.probe"
CANCEL_METHOD = "conduit.cancel"
PROBED_STATE = "probed"

_PREDECESSOR_FIELD = "conduit.after"
_DELAY_ACK_FIELD = "conduit.delay_ack"
_MAX_UNIX_SECONDS = 253402300799  # The end of the year 9999.
_CONTRACT_FIELDS = (
    "description",
    "agent_type",
    "capabilities",
    "metadata",
    "methods",
    "any_method",
)

encode = msgspec.json.Encoder().encode


class MalformedPayloadError(Exception):
    """A payload does not have the format that its topic requires."""


class OpenHeader(Struct, frozen=True):
    """A request's id and parties, in the sender's letter case, on which its topics depend."""

    request_id: str | int
    sender: str = field(name="from")
    to: str


class OpenEnvelope(OpenHeader, frozen=True):
    """A request. Only a peer whose card has `keeps_order` is sent the last two fields."""

    method: str = TEXT_METHOD
    params: Raw = Raw(b"{}")
    ts: float | str | None = None
    reply_to: str | None = None
    predecessor_id: str = field(default="", name=_PREDECESSOR_FIELD)
    delay_ack: bool = field(default=False, name=_DELAY_ACK_FIELD)

    @property
    def header(self) -> OpenHeader:
        return OpenHeader(self.request_id, self.sender, self.to)

    @property
    def unix_time(self) -> float | None:
        """`ts` in seconds, or None if it is invalid, which does not reject the request."""
        if self.ts is None:
            return None
        if isinstance(self.ts, str):
            try:
                parsed = datetime.fromisoformat(self.ts.strip())
                return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
            except ValueError, OverflowError:
                return None
        seconds = self.ts / 1000 if self.ts > _MAX_UNIX_SECONDS else self.ts  # Milliseconds.
        return seconds if 0 < seconds <= _MAX_UNIX_SECONDS else None


_ENVELOPE_FIELDS = frozenset(OpenEnvelope.__struct_encode_fields__)


class OpenResponse(Struct):
    """A receipt or an outcome."""

    request_id: str
    state: str = ""
    result: Raw = Raw()
    error: Any = None

    def get_error_info(self) -> ErrorInfo | None:
        if not self.error:
            return None
        error = self.error if isinstance(self.error, dict) else {"message": self.error}
        text = error.get("message", error)
        text = text if isinstance(text, str) else encode(text).decode()
        return ErrorInfo.of(ConduitError(str(error.get("code", ErrorCode.HANDLER_FAILED)), text))

    def get_state(self) -> str:
        """Return `state`, or else the state that `error` or `result` implies."""
        implied = states.FAILED if self.error else states.ANSWERED if self.result else ""
        return self.state.strip().lower() or implied


class CardTopics(Struct, frozen=True):
    """The topics that a card advertises. An empty one is not stated."""

    request: str = ""
    response: str = ""
    presence: str = ""


class OpenCard(Struct, frozen=True):
    """The retained description of an open agent. docs/open-mode.md defines each field."""

    name: str = ""
    description: str = ""
    agent_type: str | None = None
    capabilities: list[str] = []
    metadata: Any = {}
    methods: dict[str, Method] = {}
    any_method: bool = False
    online: bool = True
    topics: CardTopics = CardTopics()
    drops_duplicates: bool = False
    answers_probes: bool = False
    keeps_order: bool = False


def get_contract_fields(card: Card | OpenCard) -> dict[str, Any]:
    """Return the fields that both kinds of card share."""
    return {name: getattr(card, name) for name in _CONTRACT_FIELDS}


_get_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)


def decode[T](payload: bytes | Raw, payload_type: type[T]) -> T:
    try:
        value: T = _get_decoder(payload_type).decode(str(payload, "utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise MalformedPayloadError(str(error)[:200]) from None
    return value


@lru_cache(maxsize=1024)
def _is_bare_name(name: str) -> bool:
    return "@" not in name and name.isascii() and is_mailbox(name.lower())


def decode_envelope(payload: bytes) -> tuple[OpenEnvelope, dict[str, Any]]:
    """Return the envelope, and the unknown fields, which are passed on to the recipient."""
    fields = decode(payload, dict[str, Raw])
    if "method" not in fields and "params" not in fields:
        raise MalformedPayloadError("it has neither method nor params")
    envelope = decode(payload, OpenEnvelope)
    for name in (envelope.sender, envelope.to):
        if len(name) > limits.NAME_LENGTH or not _is_bare_name(name):
            raise MalformedPayloadError("from and to must be bare names")
    try:
        check_id(str(envelope.request_id))
    except ConduitError as error:
        raise MalformedPayloadError(error.cause) from None
    extra = {key: value for key, value in fields.items() if key not in _ENVELOPE_FIELDS}
    return envelope, decode(encode(extra), dict[str, Any]) if extra else {}


def compact_json(value: Raw) -> bytes:
    return msgspec.json.format(bytes(value) or b"null", indent=-1)


def encode_envelope(
    header: OpenHeader,
    method: str,
    params: bytes = b"{}",
    *,
    timestamp: float | None = None,
    extra: dict[str, Any] | None = None,
    protocol_fields: dict[str, Any] | None = None,
) -> bytes:
    """Return a request. Keys of `extra` that the envelope defines are left out."""
    fields = {
        "request_id": header.request_id,
        "from": header.sender,
        "to": header.to,
        "method": method,
        "params": Raw(params),
        "ts": timestamp or time.time(),
        **(protocol_fields or {}),
    }
    if extra:
        reserved = {*fields, _PREDECESSOR_FIELD, _DELAY_ACK_FIELD}
        fields |= {key: value for key, value in extra.items() if key not in reserved}
    return encode(fields)


def encode_request(
    message: MessageRecord, recipient: str, params: bytes, predecessor_id: str | None = None
) -> bytes:
    """Return `message` as a request. A `predecessor_id`, even an empty one, means pipelining."""
    envelope = message.envelope
    fields: dict[str, Any] = {"reply_to": envelope.reply_to} if envelope.reply_to else {}
    if predecessor_id:
        fields[_PREDECESSOR_FIELD] = predecessor_id
    if predecessor_id is not None and envelope.delay_ack:
        fields[_DELAY_ACK_FIELD] = True
    return encode_envelope(
        OpenHeader(envelope.id, envelope.sender, recipient),
        envelope.method,
        params,
        timestamp=envelope.created_at,
        extra=envelope.extra,
        protocol_fields=fields,
    )


def encode_response(
    request: OpenHeader, state: str, result: bytes | None = None, error: ErrorInfo | None = None
) -> bytes:
    fields = {"request_id": request.request_id, "from": request.to, "to": request.sender}
    body: dict[str, Any] = {"state": state}
    if result is not None:
        body["result"] = Raw(result)
    elif error:
        body["error"] = error
    return encode({**fields, **body, "ts": time.time()})
