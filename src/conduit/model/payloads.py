"""Checking and comparing JSON payloads: params, results, cards and extra fields."""

from decimal import Decimal
from typing import Any

import msgspec

from conduit import limits
from conduit.errors import ConduitError, ErrorCode, Example

_decode = msgspec.json.Decoder(float_hook=float).decode  # The hook admits numbers such as 1e999.
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode
_encode_canonically = msgspec.json.Encoder(order="sorted", decimal_format="number").encode

_SMALL_PAYLOAD_BYTES = 2048
_CONTAINER_TYPES = frozenset({dict, list})
_ATTACH_EXAMPLE = Example("send", to="AGENT", attach="FILE")


def parse_body(text: bytes, label: str = "params") -> Any:
    """Decode `text`, which must be within the limits and fit on one line of the socket."""
    size = len(text)
    if size > limits.PARAMS_BYTES:
        raise ConduitError(
            ErrorCode.TOO_LARGE,
            f"The {label} would be {size:,} bytes, and the limit is 8 MiB.",
            hint="Send the data as a file.",
            example=_ATTACH_EXAMPLE,
        )
    try:
        value = _decode(text)
        is_shallow = type(value) is str or not _is_too_deep(text, value)
    except RecursionError:
        is_shallow = False
    except ValueError as error:
        cause = f"The {label} must be JSON: {error}."
        raise ConduitError(ErrorCode.INVALID_PARAMS, cause) from None
    if not is_shallow:
        raise ConduitError(
            ErrorCode.TOO_LARGE,
            f"The {label} may nest {limits.PARAMS_DEPTH} levels deep at most.",
            hint="Flatten the data, or send it as a file.",
            example=_ATTACH_EXAMPLE,
        )
    if b"\n" in text:
        raise ConduitError(ErrorCode.INVALID_PARAMS, f"The {label} must be JSON on a single line.")
    return value


def is_same_json(first: bytes, second: bytes) -> bool:
    """Return whether two valid JSON texts differ only in white space, escapes and key order."""
    if first == second:
        return True
    first_value, second_value = _decode_exactly(first), _decode_exactly(second)
    return _encode_canonically(first_value) == _encode_canonically(second_value)


def _is_too_deep(text: bytes, value: Any) -> bool:
    if type(value) is dict and _CONTAINER_TYPES.isdisjoint(map(type, value.values())):
        return False
    if (
        len(text) < _SMALL_PAYLOAD_BYTES
        and text.count(b"{") + text.count(b"[") <= limits.PARAMS_DEPTH
    ):
        return False
    level = [value] if type(value) in _CONTAINER_TYPES else []
    for _ in range(limits.PARAMS_DEPTH):
        if not level:
            break
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in _CONTAINER_TYPES
        ]
    return bool(level)
