"""Encoding Python values as the JSON of params, results and request lines."""

import copy
import dataclasses
import math
import os
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw
lazy import pydantic

from conduit.api.requests import SocketCall
from conduit.client import requests
from conduit.model.exact_json import ExactNumber

_ENCODING_ERRORS = (ValueError, TypeError, RecursionError, OverflowError)
_NON_FINITE_MSGPACK_FLOAT = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_SECRET_MASK = b'"**********"'
MASKED_SECRET_TEXT = (
    "a Pydantic secret would arrive as asterisks. Exclude the field, or send get_secret_value(), "
    "which is stored like any other text"
)
_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def _convert_value(value: Any) -> Any:
    """Return a value that msgspec can encode in place of `value`, which it cannot."""
    if isinstance(value, ExactNumber):
        return Raw(value.text)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "ipaddress":
        return str(value)
    if hasattr(type(value), "__get_pydantic_core_schema__"):
        return _convert_pydantic_value(value)
    raise TypeError(f"the type {type(value).__name__} has no JSON form")


def _convert_pydantic_value(value: Any) -> Any:
    cls: type = type(value)
    adapter = _get_pydantic_adapter(cls)
    # In JSON mode, Pydantic would silently turn a NaN in an untyped field into None.
    _check_floats(python_value := adapter.dump_python(value))
    json_value = adapter.dump_python(value, mode="json", by_alias=True)
    if _SECRET_MASK in _encode_json(json_value) and any(
        hasattr(item, "get_secret_value") for item in _iterate_leaves(python_value)
    ):
        raise ValueError(MASKED_SECRET_TEXT)
    return json_value


def _convert_pydantic_dataclasses(value: Any) -> Any:
    """Return `value`, or a copy of it in which Pydantic has serialized its own dataclasses.

    msgspec encodes every dataclass itself, with no hook, and would ignore aliases and serializers.
    """
    if isinstance(value, dict | frozendict | list | tuple | set | frozenset):
        is_mapping = isinstance(value, dict | frozendict)
        items = value.values() if isinstance(value, dict | frozendict) else value
        if _SCALAR_TYPES.issuperset(map(type, items)):
            return value
        converted = [
            item if type(item) in _SCALAR_TYPES else _convert_pydantic_dataclasses(item)
            for item in items
        ]
        return dict(zip(value, converted, strict=True)) if is_mapping else converted
    if isinstance(value, msgspec.Struct):
        names, set_field = value.__struct_fields__, msgspec.structs.force_setattr
    elif not dataclasses.is_dataclass(type(value)):
        return value
    elif hasattr(value, "__pydantic_serializer__") or hasattr(value, "__pydantic_config__"):
        return _convert_pydantic_value(value)
    else:
        names = tuple(field.name for field in dataclasses.fields(value))
        set_field = object.__setattr__
    result = value
    for name in names:
        item = getattr(value, name, None)
        if (converted_item := _convert_pydantic_dataclasses(item)) is not item:
            result = copy.copy(value) if result is value else result
            set_field(result, name, converted_item)
    return result


@lru_cache(256)
def _get_pydantic_adapter(cls: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(cls)


_encode_json = msgspec.json.Encoder(enc_hook=_convert_value).encode
_encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_convert_value).encode


def encode_body(value: Any) -> Raw:
    """Return `value` as the `params` or `result` of a request.

    Accepts JSON types, dataclasses, Pydantic models, `Path`, `datetime`, `bytes` and the like.
    Raises `invalid_params` for any other type, and for NaN and infinity.
    """
    if type(value) is Raw:
        return value
    try:
        if "pydantic.dataclasses" in sys.modules and type(value) not in _SCALAR_TYPES:
            value = _convert_pydantic_dataclasses(value)
        encoded = _encode_json(value)
        if b"null" in encoded and value is not None:
            _check_finite(value)
    except _ENCODING_ERRORS as error:
        raise requests.convert_encoding_error(error) from None
    return Raw(encoded)


def compact_json(text: str | bytes) -> Raw:
    """Return the JSON `text` on one line, with its numbers as written."""
    try:
        _decode_leniently(text)
        return Raw(msgspec.json.format(text, indent=-1))
    except _ENCODING_ERRORS as error:
        raise requests.convert_encoding_error(error) from None


_decode_leniently = msgspec.json.Decoder(float_hook=float).decode


def encode_request(request: SocketCall) -> bytes:
    try:
        line = _encode_json(request) + b"\n"
    except _ENCODING_ERRORS as error:
        raise requests.convert_encoding_error(error) from None
    if len(line) > requests.MAX_LINE_BYTES:
        raise requests.create_size_error(len(line))
    return line


def _check_finite(value: Any) -> None:
    """Raise ValueError if `value` holds NaN or infinity, which msgspec's JSON writes as null."""
    try:
        # MessagePack keeps a float's bits, so one search in C clears nearly every value.
        if not _NON_FINITE_MSGPACK_FLOAT.search(_encode_msgpack(value)):
            return
    except OverflowError:
        pass  # An integer needs more than 64 bits.
    _check_floats(msgspec.to_builtins(value, str_keys=True, enc_hook=_convert_for_finite_check))


def _check_floats(value: Any) -> None:
    if any(isinstance(item, float) and not math.isfinite(item) for item in _iterate_leaves(value)):
        raise ValueError("it holds NaN or infinity. Use None or a string instead")


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _convert_for_finite_check(value: Any) -> Any:
    return None if isinstance(value, Raw | ExactNumber) else _convert_value(value)
