"""JSON Schemas, which may come from other nodes, and so run within time and memory limits.

jsonschema-rs has no step limit and cannot be interrupted. A validation whose cost is small in the
worst case runs in this process. Every other one runs in a sandbox process, `schema_worker`.
If it is slow there, a caller that must not block gets `ValidationPending`.
"""

import re
from functools import cache
from typing import Any
from urllib.parse import unquote
lazy from concurrent.futures import Future
lazy from hashlib import blake2b

import msgspec
lazy import jsonschema_rs

from conduit.errors import ConduitError, ErrorCode
from conduit.model.schema_dialects import normalize_schema
lazy from conduit.model import schema_validator
lazy from conduit.platform.sandbox import Outcome, ResourceLimitError, Sandbox

CPU_LIMIT_SECONDS = 2.0
_BYTES_PER_EXTRA_LIMIT = 2**22  # A value gets CPU_LIMIT_SECONDS more for each this many bytes.
_DESCRIBE_CPU_FRACTION = 0.25

# Without references or the keywords below, each subschema applies to each value at most once.
# The cost is then proportional to the schema's size times the value's, at a few ns per unit.
_INLINE_COST_LIMIT = 2**24
_MAX_INLINE_SCHEMA_BYTES = 2**16
_MAX_EXPANDED_SCHEMA_BYTES = 2**19  # Each reference can at most double the expanded size.
_COSTLY_KEYWORDS = re.compile(
    rb'"(?:pattern|patternProperties|regex|multipleOf|uniqueItems|unevaluated\w+|\$\w+Ref)"'
)
_DESCRIBE_COST_FACTOR = 256  # To describe a failed `anyOf`, every error of every branch is kept.

_MAX_EXAMPLE_BYTES = 200
_MAX_EXAMPLE_DEPTH = 6


_MAX_SLOW_OUTCOMES = 1024
_slow_outcomes: dict[bytes, Future[Outcome]] = {}  # By the hash of the request, oldest first.


class ValidationPending(Exception):
    """A slow validation continues in the background. Repeat the call once `future` is done."""

    def __init__(self, future: Future[Outcome]) -> None:
        self.future = future


class Schema:
    """A compiled schema. The constructor raises `invalid_schema` if `source` cannot be used.

    Without `is_blocking`, a slow validation raises `ValidationPending`, and a costly schema is
    compiled only by `check_compilation` or by a validation.
    """

    def __init__(self, source: Any, *, is_blocking: bool = True) -> None:
        self._is_blocking = is_blocking
        try:
            schema = normalize_schema(source)
            self._text = msgspec.json.encode(schema)
            self._max_inline_size = _get_max_inline_size(schema, self._text)
            self._is_compiled = self._max_inline_size >= 0
            if self._is_compiled:
                self._validator = schema_validator.compile_schema(schema)
        except RecursionError:
            raise _create_compilation_error() from None
        if is_blocking:
            self.check_compilation()

    def check_compilation(self) -> None:
        """Raise `invalid_schema` if the schema cannot be used. This always blocks."""
        if not self._is_compiled:
            try:
                self._call_worker("compile", None, CPU_LIMIT_SECONDS, is_blocking=True)
            except ResourceLimitError:
                raise _create_compilation_error() from None
            self._is_compiled = True

    def get_validation_error(self, value: Any, size: int) -> str | None:
        """Return why `value`, whose JSON text has `size` bytes, is invalid, or else None."""
        if size <= self._max_inline_size and self._validator.is_valid(value):
            return None
        if (mismatch := self.find_mismatch(value, size)) is None:
            return None
        path, text = mismatch
        separator = " " if text == schema_validator.MISSING_FIELD_TEXT else ": "
        return ".".join(map(str, path))[-240:] + separator + text if path else text

    def find_mismatch(self, value: Any, size: int) -> tuple[list[str | int], str] | None:
        """Like `get_validation_error`, but return the invalid field's path and error separately."""
        if size * _DESCRIBE_COST_FACTOR <= self._max_inline_size:
            return schema_validator.find_mismatch(self._validator, value)
        cpu_seconds = CPU_LIMIT_SECONDS * (1 + size / _BYTES_PER_EXTRA_LIMIT)
        error = (
            f"validation exceeded its limit of {cpu_seconds:.2g} s or 1 GiB; "
            "send less data, or attach it as a file"
        )
        try:
            if self._call_worker("validate", value, cpu_seconds, is_blocking=self._is_blocking):
                return None
            error = "the value does not match the schema"
            cpu_seconds = CPU_LIMIT_SECONDS * _DESCRIBE_CPU_FRACTION
            path, error = self._call_worker(
                "describe", value, cpu_seconds, is_blocking=self._is_blocking
            )
        except ResourceLimitError:
            path = []
        return path, error

    def _call_worker(
        self, operation: str, value: Any, cpu_seconds: float, *, is_blocking: bool
    ) -> Any:
        request = msgspec.json.encode((operation, msgspec.Raw(self._text), value))
        if is_blocking:
            outcome = _get_sandbox().submit(request, cpu_seconds, is_blocking=True).result()
        else:
            outcome = _poll_outcome(request, cpu_seconds)
        if isinstance(outcome, ResourceLimitError):
            raise ResourceLimitError
        if isinstance(outcome, OSError):
            raise ConduitError(
                ErrorCode.OS_ERROR,
                f"The schema validation process failed: {outcome}.",
                hint="Check this machine's process and memory limits, and try again.",
            )
        result, error = msgspec.json.decode(outcome)
        if error:
            raise ConduitError.from_json(error)
        return result


def _poll_outcome(request: bytes, cpu_seconds: float) -> Outcome:
    """Return the outcome of `request`, or raise `ValidationPending` while it is running."""
    key = blake2b(request).digest()
    future = _slow_outcomes.get(key) or _get_sandbox().submit(
        request, cpu_seconds, is_blocking=False
    )
    if not future.done():
        _slow_outcomes[key] = future
        if len(_slow_outcomes) > _MAX_SLOW_OUTCOMES:
            del _slow_outcomes[next(iter(_slow_outcomes))]
        raise ValidationPending(future)
    if isinstance(outcome := future.result(), OSError):
        _slow_outcomes.pop(key, None)  # The next attempt may succeed.
    return outcome


def _create_compilation_error() -> ConduitError:
    return ConduitError(
        ErrorCode.INVALID_SCHEMA,
        "The schema exceeds the depth, time or memory limit for compilation.",
        hint="Simplify its nesting and its patterns.",
    )


@cache
def _get_sandbox() -> Sandbox:
    return Sandbox("conduit.model.schema_worker")


def _get_max_inline_size(schema: Any, text: bytes) -> int:
    """Return the size of the largest value that is safe to validate in this process, or -1."""
    reference_count = text.count(b'"$ref"')
    if (
        len(text) > _MAX_INLINE_SCHEMA_BYTES
        or len(text) << reference_count > _MAX_EXPANDED_SCHEMA_BYTES
        or _COSTLY_KEYWORDS.search(text)
    ):
        return -1
    if reference_count:
        try:
            text = msgspec.json.encode(jsonschema_rs.dereference(schema, offline=True))
        except ValueError, jsonschema_rs.ReferencingError:
            return -1
        if b'"$ref"' in text or _COSTLY_KEYWORDS.search(text):  # Recursive, or a meta-schema.
            return -1
    return _INLINE_COST_LIMIT // len(text)


def example(schema: Any) -> Any:
    """Return a small value in the shape of `schema`, for a command that is ready to run."""
    try:
        root = normalize_schema(schema)
    except RecursionError:
        return {}
    return _build_example(root, root, 1)


def _build_example(schema: Any, root: Any, depth: int) -> Any:
    if not isinstance(schema, dict) or depth > _MAX_EXAMPLE_DEPTH + 1:
        return {}
    try:
        return _build_from_keywords(schema, root, depth)
    except LookupError, TypeError, ValueError, AttributeError:
        return {}  # A peer's schema has not necessarily been validated.


def _build_from_keywords(schema: dict[str, Any], root: Any, depth: int) -> Any:
    """Return an example value for `schema`, whose references point into `root`."""

    def build_child(subschema: Any) -> Any:
        return _build_example(subschema, root, depth + 1)

    if "$ref" in schema:
        return build_child(_resolve_pointer(root, schema["$ref"]))
    for keyword in ("const", "default"):
        if keyword in schema:
            return _elide_if_long(schema[keyword])
    if choices := schema.get("examples") or schema.get("enum"):
        return _elide_if_long(choices[0])
    if (branches := schema.get("anyOf") or schema.get("oneOf")) and "properties" not in schema:
        return build_child(branches[0])
    types = schema.get("type", "object")
    match types[0] if isinstance(types, list) else types:
        case "string":
            return "text".ljust(min(schema.get("minLength", 0), 80), "x")[: schema.get("maxLength")]
        case "integer" | "number":
            minimum = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
            return min(minimum, schema.get("maximum", minimum))
        case "boolean":
            return True
        case "null":
            return None
        case "array" if "prefixItems" in schema:
            return [build_child(item) for item in schema["prefixItems"][:3]]
        case "array":
            return [build_child(schema.get("items"))] * min(schema.get("minItems", 1), 3)
    properties = schema.get("properties", {})
    names = schema.get("required", [])[: 24 // depth**2 + 1]
    return {name: build_child(properties.get(name, {"type": "string"})) for name in names}


def _resolve_pointer(root: Any, reference: str) -> Any:
    """Return the subschema at a reference such as `#/$defs/name`, or None for any other form."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    for token in unquote(reference).split("/")[1:]:
        key = token.replace("~1", "/").replace("~0", "~")
        root = root[int(key)] if isinstance(root, list) else root[key]
    return root


def _elide_if_long(value: Any) -> Any:
    return value if len(msgspec.json.encode(value)) <= _MAX_EXAMPLE_BYTES else "..."
