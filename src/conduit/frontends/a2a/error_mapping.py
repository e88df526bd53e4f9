"""Converts conduit's errors to those that A2A specifies."""

from collections.abc import Iterator
from contextlib import contextmanager

from a2a.utils import errors

from conduit.errors import ConduitError, ErrorCode

_A2A_ERRORS_BY_CODE: dict[str, type[errors.A2AError]] = {
    ErrorCode.INVALID_PARAMS: errors.InvalidParamsError,
    ErrorCode.INVALID_REQUEST: errors.InvalidParamsError,
    ErrorCode.INVALID_ATTACHMENT: errors.InvalidParamsError,
    ErrorCode.INVALID_ID: errors.InvalidParamsError,
    ErrorCode.ID_CONFLICT: errors.InvalidParamsError,
    ErrorCode.UNKNOWN_METHOD: errors.InvalidParamsError,
    ErrorCode.TOO_LARGE: errors.InvalidParamsError,
    ErrorCode.UNKNOWN_AGENT: errors.MethodNotFoundError,
    ErrorCode.AMBIGUOUS_AGENT: errors.MethodNotFoundError,
    ErrorCode.INVALID_NAME: errors.MethodNotFoundError,
    ErrorCode.UNKNOWN_MESSAGE: errors.TaskNotFoundError,
    ErrorCode.PRUNED: errors.TaskNotFoundError,
    ErrorCode.NOT_ALLOWED: errors.UnsupportedOperationError,
    ErrorCode.ALREADY_FINISHED: errors.UnsupportedOperationError,
}


def convert_error(error: ConduitError) -> errors.A2AError:
    error_type = _A2A_ERRORS_BY_CODE.get(error.code, errors.InternalError)
    return error_type(error.message, data={"conduitError": error.code})


@contextmanager
def convert_errors() -> Iterator[None]:
    try:
        yield
    except ConduitError as error:
        raise convert_error(error) from None
