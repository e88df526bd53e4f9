"""Deriving a method's contract and its handler from a Python function."""

import asyncio
import contextvars
import inspect
from annotationlib import Format
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import NoneType
from typing import Annotated, Any

import msgspec
from msgspec import Raw
from msgspec.structs import asdict
lazy import pydantic

from conduit.api.responses import Message
from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import Method
from conduit.sdk import conversion
from conduit.sdk.conversion import JsonSchema
from conduit.sdk.type_hints import evaluate_hint, get_union_members, walk_hint
from conduit.sdk.values import WorkItem
lazy from conduit.sdk import pydantic_types

type Handler = Callable[[WorkItem], Awaitable[Any]]

# The node enforces the concurrency limit. A small pool could deadlock handlers that ask each other.
_handler_threads = ThreadPoolExecutor(10_000, thread_name_prefix="conduit-handler")
_decode_object = msgspec.json.Decoder(dict[str, Any], float_hook=float).decode
_NO_DEFAULT = inspect.Parameter.empty


def create_method(function: Callable[..., Any]) -> tuple[Handler, Method]:
    """Return a handler that calls `function` with a request's params, and its contract.

    Raises TypeError, naming the parameter, if the signature cannot be served.
    """
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = _Parameters(function, signature)
    call_function = make_awaitable(function)
    decode_params, complete_arguments = parameters.decode, parameters.complete_arguments
    is_complete = parameters.is_complete_after_decoding

    def handle(work: WorkItem) -> Awaitable[Any]:
        try:
            arguments = asdict(decode_params(work.params))
            if not is_complete:
                arguments = complete_arguments(arguments, work)
        except ValueError as error:
            raise ConduitError(
                ErrorCode.INVALID_PARAMS, f"The params do not match the signature: {error}."
            ) from None
        return call_function(**arguments)

    result_schema = _create_result_schema(function, signature.return_annotation)
    return handle, Method(inspect.getdoc(function) or "", parameters.schema, result_schema)


def create_message_handler(function: Callable[[Message], Any]) -> Handler:
    call_function = make_awaitable(function)
    return lambda work: call_function(work.decode_message())


def make_awaitable(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Return `function` if it is a coroutine function, or else a wrapper that uses a thread."""
    if inspect.iscoroutinefunction(function):
        return function
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):

        async def create_generator(*args: Any, **kwargs: Any) -> Any:
            generator = function(*args, **kwargs)
            return generator if inspect.isasyncgen(generator) else _iterate_in_thread(generator)

        return create_generator

    async def call_in_thread(*args: Any, **kwargs: Any) -> Any:
        call = partial(contextvars.copy_context().run, function, *args, **kwargs)
        future = asyncio.get_running_loop().run_in_executor(_handler_threads, call)
        try:
            result = await asyncio.shield(future)
        except asyncio.CancelledError:
            result = await future  # A thread cannot be cancelled, so report its actual outcome.
        if inspect.isgenerator(result):  # A decorator hid that `function` is a generator.
            return _iterate_in_thread(result)
        return await result if inspect.iscoroutine(result) else result

    return call_in_thread


async def _iterate_in_thread(generator: Generator[Any, Any, Any]) -> AsyncGenerator[Any]:
    # Every step shares one context, so that a variable or a span set before a `yield` outlasts it.
    run_step = make_awaitable(contextvars.copy_context().run)
    end, task = object(), asyncio.current_task()
    try:
        while (item := await run_step(next, generator, end)) is not end:
            if task and task.cancelling():  # Unlike a function, it can stop between two items.
                raise asyncio.CancelledError
            yield item
    finally:
        await run_step(generator.close)


class _Parameters:
    """The parameters of one function: their schema, and how params become its arguments."""

    def __init__(self, function: Callable[..., Any], signature: inspect.Signature) -> None:
        self._message_names: list[str] = []
        self._accepts_extra_params = False
        self._struct_fields: list[tuple[Any, ...]] = []
        self._pydantic_fields: dict[str, Any] = {}
        for parameter in signature.parameters.values():
            with _naming_errors(function, f"the parameter `{parameter.name}`"):
                self._add_parameter(function, parameter)
        self.schema = conversion.create_msgspec_schema(self._define_struct([]))
        del self.schema["title"]
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        placeholders = self._add_pydantic_schema() if self._pydantic_fields else []
        self.decode = conversion.create_msgspec_decoder(self._define_struct(placeholders))
        self.is_complete_after_decoding = not (
            self._adapter or self._accepts_extra_params or self._message_names
        )

    def complete_arguments(self, decoded: dict[str, Any], work: WorkItem) -> dict[str, Any]:
        """Add the Pydantic, extra and `Message` arguments to those that msgspec `decoded`."""
        arguments = {name: decoded[name] for name, *_ in self._struct_fields}
        if self._adapter:
            arguments |= self._adapter.validate_json(bytes(work.params))
        if self._accepts_extra_params:
            params = _decode_object(work.params)
            extra = {key: params[key] for key in params if key not in self.schema["properties"]}
            arguments = extra | arguments
        if self._message_names:
            arguments |= dict.fromkeys(self._message_names, work.decode_message())
        return arguments

    def _add_parameter(self, function: Callable[..., Any], parameter: inspect.Parameter) -> None:
        if parameter.kind is parameter.VAR_KEYWORD:
            self._accepts_extra_params = True
            return
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            raise TypeError("params are passed by name, and it takes only positional arguments")
        name, default = parameter.name, parameter.default
        is_annotated = parameter.annotation is not parameter.empty
        hint = evaluate_hint(parameter.annotation, function) if is_annotated else Any
        if [member for member in get_union_members(hint) if member is not NoneType] == [Message]:
            self._message_names.append(name)
        elif any(part is Message for part in walk_hint(hint)):
            raise TypeError("a caller could forge it. Use `Message` or `Message | None` by itself")
        elif conversion.uses_pydantic(hint) or conversion.is_pydantic_object(default):
            self._add_pydantic_field(name, hint, default)
        else:
            conversion.create_msgspec_schema(hint)  # Raises for this parameter alone.
            self._struct_fields.append((name, hint, *_create_struct_default(default)))

    def _add_pydantic_field(self, name: str, hint: Any, default: Any) -> None:
        if default is not _NO_DEFAULT:
            is_field = isinstance(default, pydantic.fields.FieldInfo)
            hint = Annotated[hint, default if is_field else pydantic.Field(default=default)]
        if any(isinstance(part, msgspec.Meta) for part in walk_hint(hint)):
            raise TypeError("Pydantic would ignore its `msgspec.Meta`. Use `Field` instead")
        # This raises for this parameter alone.
        pydantic_types.create_params_schema(pydantic_types.create_params_adapter({name: hint}))
        self._pydantic_fields[name] = hint

    def _add_pydantic_schema(self) -> list[tuple[Any, ...]]:
        """Merge Pydantic's schema into `schema`. Return struct fields that admit its keys."""
        self._adapter = pydantic_types.create_params_adapter(self._pydantic_fields)
        schema, prefix = pydantic_types.create_params_schema(self._adapter), ""
        if schema.get("$defs", {}).keys() & self.schema.get("$defs", {}).keys():
            prefix = "pydantic."
            schema = pydantic_types.create_params_schema(self._adapter, prefix)
        self.schema["properties"] |= schema["properties"]
        self.schema["required"] = [*self.schema.get("required", ()), *schema.get("required", ())]
        for name, definition in schema.get("$defs", {}).items():
            self.schema.setdefault("$defs", {})[prefix + name] = definition
        return [
            (f"_pydantic_{index}", Raw, msgspec.field(default=None, name=key))
            for index, key in enumerate(schema["properties"])
        ]

    def _define_struct(self, placeholders: list[tuple[Any, ...]]) -> type[msgspec.Struct]:
        return msgspec.defstruct(
            "_Params",
            [*self._struct_fields, *placeholders],
            kw_only=True,
            forbid_unknown_fields=not self._accepts_extra_params,
        )


def _create_struct_default(default: Any) -> tuple[Any, ...]:
    """Return a struct field's default. One that is mutable or not JSON stays out of the schema."""
    if default is _NO_DEFAULT:
        return ()
    try:
        hash(default)
        msgspec.to_builtins(default)
    except TypeError:
        return (msgspec.field(default_factory=lambda: _copy_container(default)),)
    return (default,)


def _copy_container(value: Any) -> Any:
    return value.copy() if isinstance(value, list | dict | set) else value


def _create_result_schema(function: Callable[..., Any], hint: Any) -> JsonSchema | None:
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
        return {"type": "string"}
    if hint is inspect.Signature.empty:
        return None
    with _naming_errors(function, "the return type"):
        try:
            return conversion.create_result_schema(evaluate_hint(hint, function))
        except NameError:
            return None  # Encoding a result does not depend on its hint.


@contextmanager
def _naming_errors(function: Callable[..., Any], subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, NameError, RuntimeError, ImportError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        if isinstance(error, RecursionError):
            reason = "an alias refers to itself. Use a recursive dataclass, or `Any`"
        raise TypeError(f"{function.__name__}: {subject} is not supported: {reason}.") from None
