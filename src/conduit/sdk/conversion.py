"""JSON Schemas and decoders for Python types.

msgspec handles a type unless it involves Pydantic. Pydantic is imported only for such a type, whose
author has it installed, so it is not a dependency.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from operator import or_
from pathlib import PurePath
from typing import Any, get_args, get_origin

import msgspec
from msgspec import Raw

from conduit.sdk.type_hints import get_union_members, walk_hint
from conduit.sdk.values import Reply
lazy from conduit.sdk import pydantic_types

type JsonSchema = dict[str, Any]

_JSON_BASE_CLASSES = (dict, list, tuple, set, frozenset, str, int, float)


def uses_pydantic(hint: Any) -> bool:
    return any(map(is_pydantic_object, walk_hint(hint)))


def is_pydantic_object(value: Any) -> bool:
    """Return whether `value` is a model, a `Field`, a validator or a constraint of Pydantic's."""
    cls = value if isinstance(value, type) else type(value)
    return (
        cls.__module__.partition(".")[0] in ("pydantic", "pydantic_core", "annotated_types")
        or hasattr(cls, "__get_pydantic_core_schema__")
        or hasattr(cls, "__pydantic_validator__")
    )


def create_msgspec_decoder(hint: Any) -> Callable[[Raw], Any]:
    return msgspec.json.Decoder(hint, dec_hook=_decode_custom_type, float_hook=float).decode


def create_msgspec_schema(hint: Any) -> JsonSchema:
    """Return the schema of `hint`. Raises TypeError if JSON cannot be decoded into it."""
    with _hiding_path_defaults(hint):
        return _inline_root(msgspec.json.schema(hint, schema_hook=_get_custom_schema))


def get_result_decoder(result_type: Any) -> Callable[[Raw], Any]:
    """Return a function that decodes a result as `result_type`, or raises ValueError."""
    is_hashable = not any(type(part).__hash__ is None for part in get_args(result_type))
    return (_get_cached_decoder if is_hashable else _create_result_decoder)(result_type)


def _create_result_decoder(result_type: Any) -> Callable[[Raw], Any]:
    try:
        if uses_pydantic(result_type):
            decode = pydantic_types.create_result_decoder(result_type)
            return lambda result: decode(bytes(result))
        create_msgspec_schema(result_type)
        return create_msgspec_decoder(result_type)
    except (TypeError, NameError, RuntimeError) as error:
        raise TypeError(f"result_type={result_type!r} is not supported: {error}") from None


_get_cached_decoder = lru_cache(256)(_create_result_decoder)


def create_result_schema(hint: Any) -> JsonSchema | None:
    """Return the schema of a handler's return type, or None if it allows any JSON.

    Raises TypeError if a value of that type cannot be encoded.
    """
    members = get_union_members(hint)
    if any(member in (Any, Reply, object) for member in members):
        return None
    if any(get_origin(member) is Reply for member in members):
        members = [get_args(m)[0] if get_origin(m) is Reply else m for m in members]
        hint = reduce(or_, members)
    if uses_pydantic(hint):
        return pydantic_types.create_result_schema(hint)
    with _hiding_path_defaults(hint):
        # msgspec describes only what it can decode, which excludes a union of two dataclasses.
        for alternatives in ([hint], members):
            try:
                schemas, definitions = msgspec.json.schema_components(
                    alternatives, schema_hook=_get_custom_result_schema
                )
            except _UnsupportedTypeError:
                raise
            except TypeError:
                continue
            schema = schemas[0] if len(schemas) == 1 else {"anyOf": list(schemas)}
            return _inline_root(schema | ({"$defs": definitions} if definitions else {}))
    return None


@contextmanager
def _hiding_path_defaults(hint: Any) -> Iterator[None]:
    """Present each `Path` default of a dataclass as an equivalent `default_factory`.

    msgspec puts a plain default in the schema, and has no hook for encoding it.
    """
    classes = [cls for cls in walk_hint(hint) if dataclasses.is_dataclass(cls)]
    fields = [*dataclasses.fields(cls) for cls in classes]
    defaults = {field: field.default for field in fields if isinstance(field.default, PurePath)}
    for field, default in defaults.items():
        field.default, field.default_factory = dataclasses.MISSING, partial(type(default), default)
    try:
        yield
    finally:
        for field, default in defaults.items():
            field.default, field.default_factory = default, dataclasses.MISSING


def _inline_root(schema: JsonSchema) -> JsonSchema:
    """Replace a top-level `$ref` with its definition, which tools for models require."""
    if "$ref" not in schema:
        return schema
    reference, definitions = schema["$ref"], schema["$defs"]
    name = reference.rpartition("/")[2]
    root: JsonSchema = definitions[name]
    if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
        del definitions[name]
    return root | ({"$defs": definitions} if definitions else {})


class _UnsupportedTypeError(TypeError):
    """A class that has no JSON form."""


def _get_custom_schema(cls: type) -> JsonSchema:
    if isinstance(cls, type) and issubclass(cls, PurePath):
        return {"type": "string", "format": "path"}
    if cls is object:
        return {"description": "Any JSON value."}
    raise _UnsupportedTypeError(f"{getattr(cls, '__name__', cls)} has no JSON form")


def _get_custom_result_schema(cls: type) -> JsonSchema:
    """Also accept a class whose instances can be encoded, though not decoded."""
    is_interface = inspect.isabstract(cls) or getattr(cls, "_is_protocol", False)
    if is_interface or (isinstance(cls, type) and issubclass(cls, _JSON_BASE_CLASSES)):
        return {"description": cls.__name__}
    return _get_custom_schema(cls)


def _decode_custom_type(cls: type, value: Any) -> Any:
    if cls is object:
        return value
    if issubclass(cls, PurePath) and isinstance(value, str):
        return cls(value)
    raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
