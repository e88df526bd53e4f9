"""Rewrites OpenAPI 3.0 and older JSON Schema keywords in the draft that a schema is read as."""

import re
from typing import Any
from urllib.parse import quote

_DATA_KEYWORDS = {"const", "default", "enum", "example", "examples"}
_SCHEMA_MAP_KEYWORDS = {
    "$defs",
    "definitions",
    "dependencies",
    "dependentSchemas",
    "patternProperties",
    "properties",
}
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
# An escape, a character class, a quantifier, or else a literal brace or bracket as group 1.
_PATTERN_TOKEN = re.compile(
    r"\\[pPux]\{[^{}]*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\{\d+,?\d*\}|([{}\]])", re.DOTALL
)
# A class escape with an adjacent hyphen, or else any other escape.
_CLASS_TOKEN = re.compile(r"(\\[dDsSwW])-|-(\\[dDsSwW])-?|\\.", re.DOTALL)


def normalize_schema(schema: Any, dialect: str = "2020-12") -> Any:
    """Return a copy of `schema` without `nullable`, or forms that its draft would reject.

    `dialect` is the `$schema` of the enclosing schema.
    """
    if isinstance(schema, list):
        return [normalize_schema(subschema, dialect) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    dialect = str(schema.get("$schema", dialect))
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[keyword] = {key: normalize_schema(item, dialect) for key, item in value.items()}
        else:
            is_data = keyword in _DATA_KEYWORDS
            result[keyword] = value if is_data else normalize_schema(value, dialect)
    if isinstance(reference := result.get("$ref"), str) and reference.startswith("#/"):
        # Generators leave names such as `Partial<User>` unescaped.
        result["$ref"] = "#" + quote(reference[1:], safe="%/~!$&'()*+,;=:@?")
    if isinstance(pattern := result.get("pattern"), str):
        result["pattern"] = _escape_literals(pattern)
    if isinstance(patterns := result.get("patternProperties"), dict):
        result["patternProperties"] = {_escape_literals(key): patterns[key] for key in patterns}
    if "draft-04" not in dialect:
        _convert_exclusive_bounds(result)
    if "2020-12" in dialect:
        _convert_tuple(result)
    if result.get("nullable") is True:
        _allow_null(result)
    return result


def _escape_literals(pattern: str) -> str:
    r"""Escape what JavaScript reads literally and the validator rejects: `{name}` and `[\w-.]`."""

    def escape_hyphens(match: re.Match[str]) -> str:
        return match[0].replace("-", r"\-") if match.lastindex else match[0]

    def escape_token(match: re.Match[str]) -> str:
        if match[0].startswith("["):
            return _CLASS_TOKEN.sub(escape_hyphens, match[0])
        return "\\" + match[0] if match[1] else match[0]

    return _PATTERN_TOKEN.sub(escape_token, pattern)


def _convert_exclusive_bounds(schema: dict[str, Any]) -> None:
    for keyword, bound in _EXCLUSIVE_BOUNDS.items():
        if isinstance(schema.get(keyword), bool) and schema.pop(keyword) and bound in schema:
            schema[keyword] = schema.pop(bound)


def _convert_tuple(schema: dict[str, Any]) -> None:
    if isinstance(schema.get("items"), list) and "prefixItems" not in schema:
        if prefix_items := schema.pop("items"):
            schema["prefixItems"] = prefix_items
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")


def _allow_null(schema: dict[str, Any]) -> None:
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    for keyword, null in (("type", "null"), ("enum", None)):
        if isinstance(schema.get(keyword), list) and null not in schema[keyword]:
            schema[keyword] = [*schema[keyword], null]
    if applicators := {key: schema.pop(key) for key in _APPLICATORS if key in schema}:
        schema["anyOf"] = [applicators, {"type": "null"}]
