"""What Deskbrid's actions share: their options, their lenient fields, and ordered responses."""

from collections.abc import Callable
from typing import Any

from msgspec import field

from conduit import limits
from conduit.api.requests import Number, SocketCall
from conduit.errors import ConduitError, ErrorCode
from conduit.node.client_connection import Call
from conduit.node.line_stream import encoder
from conduit.node.operation_table import operation

_DEFAULT_TIMEOUT_SECONDS = 60.0
_MAX_NAME_LENGTH = 1000


class Action(SocketCall, kw_only=True):
    """Deskbrid takes an optional field of the wrong type as absent, so such fields are `Any`."""

    timeout_ms: Any = None
    dry_run: Any = None
    require_confirmation: Any = None
    session_name: str | None = field(name="as", default=None)  # For this request alone.
    # Deskbrid's own client breaks on a line over 64 KiB.
    max_bytes: Number = field(name="most_bytes", default=60_000)

    @property
    def timeout(self) -> float:
        seconds = parse_milliseconds(self.timeout_ms)
        return _DEFAULT_TIMEOUT_SECONDS if seconds is None else seconds

    @property
    def action_type(self) -> str:
        return str(self.__struct_config__.tag)


class NamedAction(Action, kw_only=True):
    """An action on the agent or session `name`."""

    name: str


def action[A: Action](request_type: type[A]) -> Callable[[Callable[[Call, A], Any]], None]:
    """Register an operation that honours `dry_run` and `require_confirmation`."""

    def register(run: Callable[[Call, A], Any]) -> None:
        @operation(request_type, is_ordered=True)
        def run_with_options(call: Call, request: A) -> Any:
            if request.dry_run is True:
                return {
                    "dry_run": True,
                    "would_execute": True,
                    "action_type": request.action_type,
                    "timeout_ms": round(request.timeout * 1000),
                    "permissions": {"allowed": True},
                }
            if request.require_confirmation is True:
                raise ConduitError(
                    ErrorCode.PERMISSION_DENIED,
                    "conduit has nobody to confirm an action, so this one was not run.",
                    hint="Leave out require_confirmation.",
                )
            return run(call, request)

    return register


def get_if_type[T](value: Any, expected_type: type[T]) -> T | None:
    return value if type(value) is expected_type else None


def require_text(text: str, field_name: str) -> str:
    if not 0 < len(text.strip()) <= _MAX_NAME_LENGTH:
        cause = f"'{field_name}' must be 1 to {_MAX_NAME_LENGTH} characters."
        raise ConduitError(ErrorCode.INVALID_REQUEST, cause)
    return text.strip()


def parse_milliseconds(milliseconds: Any) -> float | None:
    """Return the seconds, or None unless `milliseconds` is a non-negative integer."""
    if type(milliseconds) is not int or milliseconds < 0:
        return None
    return min(milliseconds, limits.LONGEST_WAIT_SECONDS * 1000) / 1000


class ResponseSizeLimit:
    """The bytes that are left for the items of one response."""

    def __init__(self, request: Action) -> None:
        self._remaining = request.max_bytes

    def try_add(self, item: object) -> bool:
        size = get_encoded_size(item)
        if size <= self._remaining:
            self._remaining -= size
            return True
        return False


def get_encoded_size(item: object) -> int:
    return len(encoder.encode(item)) + 1
