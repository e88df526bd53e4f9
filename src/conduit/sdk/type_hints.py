"""Evaluating and inspecting the type hints of a handler function."""

import ast
import collections.abc
import dataclasses
import inspect
import pathlib
import typing
from annotationlib import Format, call_evaluate_function, get_annotations
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, TypeAliasType, get_args, get_origin

import msgspec

from conduit.api.responses import Message
from conduit.sdk.values import Reply

# For a function with no source file, as in a notebook.
_FALLBACK_NAMES = frozendict(
    {name: getattr(collections.abc, name) for name in ("Mapping", "Sequence")}
    | {"Any": Any, "Message": Message, "Path": pathlib.Path, "Reply": Reply}
)


def evaluate_hint(hint: Any, function: Callable[..., Any]) -> Any:
    """Return `hint` with no forward reference and no outer alias. Raises NameError if it cannot.

    A name that the function's module imports only for type checking is imported now.
    """
    function = inspect.unwrap(getattr(function, "func", function))
    module_names = getattr(function, "__globals__", {})
    imported_names: dict[str, Any] = {}
    while True:
        holder = SimpleNamespace(__annotations__={"hint": hint})
        try:
            hints = typing.get_type_hints(holder, module_names, imported_names, include_extras=True)
        except NameError as error:
            if not error.name or error.name in imported_names:
                raise
            imported_names[error.name] = _import_name(error.name, function, module_names)
            continue
        hint = hints["hint"]
        if not isinstance(hint, TypeAliasType):
            return hint
        with suppress(NameError):
            _ = hint.__value__
            return hint
        hint = call_evaluate_function(hint.evaluate_value, Format.FORWARDREF)


def _import_name(name: str, function: Callable[..., Any], module_names: dict[str, Any]) -> Any:
    """Execute the import statement for `name` in the source of `function`, and return its value."""
    try:
        source_lines, _ = inspect.findsource(function)
    except OSError, TypeError:
        source_lines = []
    for node in ast.walk(ast.parse("".join(source_lines))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [a for a in node.names if (a.asname or a.name.partition(".")[0]) == name]
            if node.names:
                namespace = dict(module_names)
                with suppress(ImportError):
                    exec(compile(ast.Module([node], []), "<type hint>", "exec"), namespace)
                    return eval(name, namespace)
    if name in _FALLBACK_NAMES:
        return _FALLBACK_NAMES[name]
    raise NameError(f"the name {name!r} cannot be resolved at run time", name=name)


def get_union_members(hint: Any) -> list[Any]:
    """Return the alternatives of `hint`, without aliases and `Annotated` metadata."""
    if isinstance(hint, TypeAliasType):
        return get_union_members(hint.__value__)
    if get_origin(hint) is Annotated:
        return get_union_members(get_args(hint)[0])
    if get_origin(hint) is UnionType:
        return [*get_union_members(member) for member in get_args(hint)]
    return [NoneType if hint is None else hint]


def walk_hint(hint: Any) -> Iterator[Any]:
    """Yield `hint`, and every type and metadata object within it or within its fields."""
    pending, visited = [hint], {}
    while pending:
        if id(current := pending.pop()) in visited:
            continue
        visited[id(current)] = current  # Keeping it alive keeps its id unique.
        yield current
        if origin := get_origin(current):
            pending += [origin, *get_args(current)]
        elif isinstance(current, TypeAliasType):
            pending.append(current.__value__)
        elif isinstance(current, typing.NewType):
            pending.append(current.__supertype__)
        elif isinstance(current, type) and _has_fields(current):
            try:
                pending += typing.get_type_hints(current, include_extras=True).values()
            except NameError:
                pending += get_annotations(current, format=Format.FORWARDREF).values()


def _has_fields(cls: type) -> bool:
    if hasattr(cls, "__pydantic_validator__"):
        return False  # Pydantic handles all of a class of its own.
    return dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct | dict | tuple)
