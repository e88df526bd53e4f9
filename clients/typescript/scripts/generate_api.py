"""Prints src/api.ts: the types of `conduit.api`, and the constants that the clients share."""

import inspect
import json

import msgspec
from msgspec import inspect as types

from conduit import __version__, limits
from conduit.api import framing, requests, responses
from conduit.client import retry
from conduit.client.requests import MAX_LINE_BYTES
from conduit.errors import ErrorCode
from conduit.model import states

CONSTANTS = {
    "VERSION": __version__,
    "MAX_LINE_BYTES": MAX_LINE_BYTES,
    "MAX_ERROR_LENGTH": limits.ERROR_LENGTH,
    "ANSWER_TIMEOUT_SECONDS": limits.ANSWER_TIMEOUT_SECONDS,
    "RETRY_DELAY_SECONDS": retry.RETRY_DELAY_SECONDS,
    "RETRY_TIMEOUT_SECONDS": retry.RETRY_TIMEOUT_SECONDS,
}
SCALAR_NAMES = {
    types.StrType: "string",
    types.IntType: "number",
    types.FloatType: "number",
    types.BoolType: "boolean",
    types.NoneType: "null",
    types.AnyType: "unknown",
    types.RawType: "unknown",
}


class TypeScriptWriter:
    """Formats msgspec types, and collects an interface for each struct that they refer to."""

    def __init__(self) -> None:
        self.interfaces: dict[str, str] = {}

    def format_type(self, info: types.Type) -> str:
        match info:
            case types.Metadata():
                return self.format_type(info.type)
            case types.UnionType():
                return " | ".join(dict.fromkeys(map(self.format_type, info.types)))
            case types.LiteralType():
                return format_union(info.values)
            case types.EnumType():
                return format_union(member.value for member in info.cls)
            case types.CollectionType():
                return f"Array<{self.format_type(info.item_type)}>"
            case types.DictType():
                return f"Record<string, {self.format_type(info.value_type)}>"
            case types.StructType():
                return self.add_interface(info)
        return SCALAR_NAMES[type(info)]

    def add_interface(self, info: types.StructType) -> str:
        name, config = info.cls.__name__, info.cls.__struct_config__
        if name not in self.interfaces:
            self.interfaces[name] = ""  # Ends the recursion of a struct that contains itself.
            summary = inspect.cleandoc(info.cls.__doc__ or "").partition("\n")[0]
            lines = [f"/** {summary} */"] if summary else []
            lines.append(f"export interface {name} {{")
            if info.tag is not None:
                lines.append(f"  {info.tag_field}: {json.dumps(info.tag)};")
            unset_names = {
                field.name
                for field in msgspec.structs.fields(info.cls)
                if field.default is msgspec.UNSET
            }
            for field in info.fields:
                is_optional = field.name in unset_names or (
                    config.omit_defaults and not field.required
                )
                key = field.encode_name + "?" * is_optional
                lines.append(f"  {key}: {self.format_type(field.type)};")
            self.interfaces[name] = "\n".join([*lines, "}"])
        return name


def format_union(values) -> str:
    return " | ".join(map(json.dumps, values))


def list_structs(module) -> list[type]:
    return [
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, msgspec.Struct)
        and value.__module__.startswith(module.__name__)
    ]


def generate_source() -> str:
    writer = TypeScriptWriter()
    # A base class has its own name as its tag, and is not a request.
    calls = [
        struct
        for struct in list_structs(requests)
        if struct.__struct_config__.tag not in (None, struct.__name__)
    ]
    for struct in (*calls, *list_structs(responses), *list_structs(framing)):
        writer.format_type(types.type_info(struct))
    error_codes = "".join(f"\n  | {json.dumps(code)}" for code in ErrorCode)
    call_names = "".join(f"\n  | {struct.__name__}" for struct in calls)
    terminal_states = json.dumps(sorted(states.TERMINAL_STATES))
    sections = [
        "// Generated from conduit.api by `make typescript-api`. Do not edit.",
        "\n".join(f"export const {key} = {json.dumps(value)};" for key, value in CONSTANTS.items()),
        f"export const TERMINAL_STATES: ReadonlySet<string> = new Set({terminal_states});",
        f"export type ErrorCode ={error_codes};",
        f"export type SocketCall ={call_names};",
        *writer.interfaces.values(),
    ]
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(generate_source())
