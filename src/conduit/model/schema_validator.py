"""Compiles JSON Schemas with jsonschema-rs, and describes its errors. Nothing here is bounded."""

from typing import Any

import jsonschema_rs
import msgspec
from jsonschema_rs import ValidationError, ValidationErrorKind, Validator
lazy import regress

from conduit.errors import ConduitError, ErrorCode

MISSING_FIELD_TEXT = "is required"
_MAX_TEXT_LENGTH = 240
# Patterns run under the sandbox's CPU limit. The default step limit refuses long valid strings.
_PATTERN_OPTIONS = jsonschema_rs.FancyRegexOptions(backtrack_limit=2**40)
_HINTS_BY_KEYWORD = {
    "required": 'List the required names on the parent object, as "required": ["name"].',
    "type": "Use array, boolean, integer, null, number, object or string.",
    "pattern": "Use an ECMA-262 regular expression.",
    "examples": 'Use an array, as "examples": [VALUE].',
}

type _Path = list[str | int]


class _LongTextPattern:
    """The keyword `pattern`, for texts that may overflow the fixed stack of jsonschema-rs.

    That stack takes a million backtracking points, and only lookaround and backreferences use it.
    """

    def __init__(self, parent_schema: Any, pattern: str, schema_path: Any) -> None:
        self._pattern = pattern
        self._validator = compile_schema({"pattern": pattern})

    def validate(self, instance: Any) -> None:
        if not isinstance(instance, str) or self._validator.is_valid(instance):
            return
        kind = next(self._validator.iter_errors(instance)).kind
        if isinstance(kind, ValidationErrorKind.BacktrackLimitExceeded):
            try:
                if regress.Regex(self._pattern, "u").find(instance):
                    return
            except regress.RegressError:  # Unicode mode rejects escapes such as `\_`.
                if regress.Regex(self._pattern).find(instance):
                    return
        raise ValueError(
            f"{_truncate(_format_json(instance))} does not match {_format_json(self._pattern)}"
        )


def compile_schema(schema: Any, *, for_long_texts: bool = False) -> Validator:
    """Return a validator that never fetches a reference, or raise `invalid_schema`."""
    keywords: Any = {"pattern": _LongTextPattern} if for_long_texts else None
    try:
        return jsonschema_rs.validator_for(
            schema, offline=True, pattern_options=_PATTERN_OPTIONS, keywords=keywords
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise _describe_schema_error(error) from None


def _describe_schema_error(error: Exception) -> ConduitError:
    if isinstance(error, ValidationError) and error.instance_path:
        path, text = _find_cause(error)
        pointer = _truncate("/".join(["#", *map(str, path)]))
        cause = f"The schema is not valid JSON Schema at {pointer}: {_truncate(text)}."
        hint = _HINTS_BY_KEYWORD.get(str(path[-1]), "Correct or remove that value.")
    else:
        cause = f"The schema cannot be used: {_truncate(str(error).splitlines()[0]).rstrip('.')}."
        hint = (
            "conduit fetches nothing: copy each referenced schema into $defs, and let $schema "
            "name draft 4, 6, 7, 2019-09 or 2020-12, or omit it."
        )
    return ConduitError(ErrorCode.INVALID_SCHEMA, cause, hint=hint)


def find_mismatch(validator: Validator, value: Any) -> tuple[_Path, str] | None:
    """Return the path and error of the deepest invalid field of `value`, or None if it is valid."""
    try:
        validator.validate(value)
    except ValidationError as error:
        path, text = _find_cause(error)
        return [_truncate(key) if isinstance(key, str) else key for key in path], _truncate(text)
    return None


def _find_cause(error: ValidationError) -> tuple[_Path, str]:
    """Descend through `anyOf` and `oneOf`, into the branch that the value was meant to match."""
    kind = error.kind
    if isinstance(kind, ValidationErrorKind.Required):
        return [*error.instance_path, kind.property], MISSING_FIELD_TEXT
    if isinstance(kind, ValidationErrorKind.BacktrackLimitExceeded):
        return error.instance_path, "the text is too long for its pattern; attach it as a file"
    if not isinstance(kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid):
        return error.instance_path, error.message
    depth = len(error.instance_path)
    branches = [errors for errors in kind.context if errors]
    same_type = [errors for errors in branches if not _find_exclusion(errors, depth, depth)]
    candidates = [errors for errors in same_type if not _find_exclusion(errors, depth, depth + 1)]
    if candidates:
        causes = [(_find_cause(item), len(errors)) for errors in candidates for item in errors]
        return max(causes, key=lambda cause: _rank_cause(*cause))[0]
    exclusions = [_find_exclusion(errors, depth, depth + 1) for errors in same_type or branches]
    return _merge_exclusions(list(filter(None, exclusions)) or [error])


def _rank_cause(cause: tuple[_Path, str], branch_error_count: int) -> tuple[int, bool, int]:
    """Prefer a deeper field, then one that is present, then a branch with fewer errors."""
    path, text = cause
    return len(path), text != MISSING_FIELD_TEXT, -branch_error_count


def _find_exclusion(
    errors: list[ValidationError], depth: int, tag_depth: int
) -> ValidationError | None:
    """Return the error that rules out a whole branch: a wrong type, or a wrong constant.

    The union's value is at `depth`. A constant counts down to `tag_depth`, to include the tag of a
    discriminated union.
    """
    for error in errors:
        error_depth = len(error.instance_path)
        match error.kind:
            case ValidationErrorKind.Type() | ValidationErrorKind.Enum() if error_depth == depth:
                return error
            case ValidationErrorKind.Constant() | ValidationErrorKind.Enum([_]):
                if error_depth <= tag_depth:
                    return error
    return None


def _merge_exclusions(errors: list[ValidationError]) -> tuple[_Path, str]:
    """Describe a value that every branch rules out, by listing what the branches accept."""
    first = errors[0]
    accepted: list[str] = []
    for error in errors:
        if error.instance_path == first.instance_path:
            match error.kind:
                case ValidationErrorKind.Type(types):
                    accepted += types
                case ValidationErrorKind.Enum(options):
                    accepted += map(_format_json, options)
                case ValidationErrorKind.Constant(expected_value):
                    accepted.append(_format_json(expected_value))
    if len(accepted) < 2:
        return first.instance_path, first.message
    expected = " or ".join(dict.fromkeys(accepted))
    return first.instance_path, f"expected {expected}, not {_format_json(first.instance)}"


def _format_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _truncate(text: str) -> str:
    return text if len(text) < _MAX_TEXT_LENGTH else f"{text[:80]}...{text[-120:]}"
