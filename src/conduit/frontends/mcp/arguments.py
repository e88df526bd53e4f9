"""Converting a model's tool arguments to their declared types.

Models fill unused arguments with empty values, and some hosts send every value as a string.
"""

from contextlib import suppress
from typing import Any

from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.mcp.definitions import define_tools
from conduit.model.exact_json import ExactNumber, decode_json, encode_json
from conduit.model.names import format_list, quote_text
from conduit.presentation.prompts import Json

SCHEMAS = frozendict({tool.name: tool.input_schema for tool in define_tools()})

_EXPECTED = {
    "string": "a string",
    "number": "a number of 0 or more",
    "boolean": "true or false",
    "array": "a list of strings",
}
_KEYWORDS = {"true": True, "false": False, "null": None, "none": None}


def normalize_arguments(tool_name: str, arguments: Json) -> Json:
    """Return the non-empty `arguments` in their declared types, or raise a usage error."""
    if tool_name not in SCHEMAS:
        cause = f"There is no tool {quote_text(tool_name)}."
        raise ConduitError(ErrorCode.USAGE, cause, hint=f"The tools: {format_list(SCHEMAS)}.")
    properties = SCHEMAS[tool_name]["properties"]
    converted = {}
    for key, value in arguments.items():
        if key in properties:
            converted[key] = _convert_value(tool_name, key, value)
        elif not _is_empty(value):
            raise _create_usage_error(tool_name, f"There is no argument {quote_text(key)}.")
    normalized = {key: value for key, value in converted.items() if not _is_empty(value)}
    for key in SCHEMAS[tool_name].get("required", ()):
        if key not in normalized:
            raise _create_usage_error(tool_name, f"{key} is required.")
    # An empty value is the answer if it is the only one of the three that was given.
    answer_keys = [key for key in ("message", "result", "error") if arguments.get(key) is not None]
    if tool_name == "reply" and answer_keys in (["message"], ["result"]):
        normalized[answer_keys[0]] = converted[answer_keys[0]]
    return normalized


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def _convert_value(tool_name: str, key: str, value: Any) -> Any:
    """Convert a model's argument to the type in the tool's schema, or raise a usage error."""
    expected_type = SCHEMAS[tool_name]["properties"][key]["type"]
    if isinstance(value, str) and expected_type != "string":
        value = _parse_string(value, expected_type)
    if _is_empty(value):
        return value
    match expected_type, value:
        case "string", str() if choices := SCHEMAS[tool_name]["properties"][key].get("enum"):
            if (choice := value.strip().lower()) in choices:
                return choice
            raise _create_usage_error(tool_name, f"{key} must be one of: {', '.join(choices)}.")
        case "string", str():
            return value
        case "string", False:
            return None
        case "string", int() | float():
            return encode_json(value)
        case "string", dict() | list() if key in ("message", "error"):
            return encode_json(value, ensure_ascii=False)
        case "object", _:
            return value  # Any JSON is valid, but hosts require each property to have one type.
        case "number", ExactNumber() if float(value.text) >= 0:
            return float(value.text)
        case "number", int() | float() if value >= 0:
            return value
        case "boolean", 0 | 1:
            return bool(value)
        case "array", str():
            return [value]
        case "array", list() if all(isinstance(item, str | None) for item in value):
            return [item for item in value if item]
    shown = quote_text(encode_json(value).strip('"'))
    raise _create_usage_error(tool_name, f"{key} must be {_EXPECTED[expected_type]}, not {shown}.")


def _parse_string(text: str, expected_type: str) -> Any:
    stripped = text.strip()
    if not stripped or stripped == "null":
        return None
    is_scalar = expected_type in ("number", "boolean")
    if is_scalar and stripped.lower() in _KEYWORDS:
        return _KEYWORDS[stripped.lower()]
    if is_scalar or stripped.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return decode_json(stripped)
    return text


def _create_usage_error(tool_name: str, cause: str) -> ConduitError:
    schema = SCHEMAS[tool_name]
    names = (key + "?" * (key not in schema.get("required", ())) for key in schema["properties"])
    return ConduitError(
        ErrorCode.USAGE, cause, hint=f"The form is {tool_name}({', '.join(names)})."
    )
