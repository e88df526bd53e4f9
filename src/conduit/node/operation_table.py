"""The table of the local socket's operations, and the decoding of a request line."""

from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import msgspec

from conduit.errors import ConduitError, ErrorCode
from conduit.model.names import find_near_matches, quote_text

DEFERRED = sentinel("DEFERRED")
"""What an operation returns if it responds to the call itself."""


class Operation(NamedTuple):
    """`run` takes the call and its request. It returns the data, a coroutine, or DEFERRED."""

    run: Callable[[Any, Any], Any]
    is_ordered: bool  # It is answered before the connection's next line is read.
    requires_storage: bool


OPERATIONS: dict[type, Operation] = {}
"""By request type, whose tag is the operation's name."""


def operation[F: Callable[..., Any]](
    request_type: type, *, is_ordered: bool = False, requires_storage: bool = True
) -> Callable[[F], F]:
    def register(run: F) -> F:
        OPERATIONS[request_type] = Operation(run, is_ordered, requires_storage)
        return run

    return register


def list_operation_names() -> list[str]:
    return [request_type.__struct_config__.tag for request_type in OPERATIONS]  # type: ignore[attr-defined]


@cache
def get_request_decoder() -> Callable[[bytes], Any]:
    """Return the decoder of all requests. Call this only once every operation is registered."""
    return msgspec.json.Decoder(reduce(or_, OPERATIONS)).decode


class _RequestHeader(msgspec.Struct):
    """The fields that can be read from a request that is otherwise invalid."""

    type: Any = None
    id: Any = None


def explain_bad_request(line: bytes, error: Exception) -> tuple[Any, ConduitError]:
    """Return the `id` of a line that failed to decode with `error`, and the error to send."""
    try:
        header = msgspec.json.decode(line, type=_RequestHeader)
    except (ValueError, RecursionError) as header_error:
        header, error = None, header_error
    request_id, names = header and header.id, list_operation_names()
    if isinstance(error, RecursionError):
        return request_id, ConduitError(ErrorCode.TOO_LARGE, "Bad request: it nests too deeply.")
    if header is None or header.type in names:
        return request_id, ConduitError(ErrorCode.INVALID_REQUEST, f"Bad request: {error}.")
    matches = find_near_matches(str(header.type)[:80], names)
    return request_id, ConduitError(
        ErrorCode.INVALID_REQUEST,
        f"There is no request of type {quote_text(str(header.type))}.",
        hint=f"Did you mean '{matches[0]}'?" if matches else "",
    )
