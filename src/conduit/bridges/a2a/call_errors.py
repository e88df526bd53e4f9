"""Classifies a failed call to an outside agent by whether the agent may have acted on it."""

import httpx
from a2a.utils import errors

from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import classify_connect_error

_NOT_ACCEPTED_STATUSES = (404, 405, 408, 421, 425, 429, 503)
_CODES_BY_A2A_ERROR: dict[type[BaseException], ErrorCode] = {
    errors.InvalidParamsError: ErrorCode.INVALID_PARAMS,
    errors.InvalidRequestError: ErrorCode.INVALID_PARAMS,
    errors.ContentTypeNotSupportedError: ErrorCode.INVALID_PARAMS,
    errors.TaskNotFoundError: ErrorCode.UNKNOWN_TASK,
    errors.UnsupportedOperationError: ErrorCode.NOT_SUPPORTED,
    errors.MethodNotFoundError: ErrorCode.NOT_SUPPORTED,
    errors.ExtendedAgentCardNotConfiguredError: ErrorCode.NOT_SUPPORTED,
    errors.VersionNotSupportedError: ErrorCode.NOT_SUPPORTED,
    errors.ExtensionSupportRequiredError: ErrorCode.NOT_SUPPORTED,
}


class NotAcceptedError(ConduitError):
    """The agent did not process the call, so a retry is safe."""


class AgentRejectedError(ConduitError):
    """The agent responded with an error."""


class OutcomeUnknownError(ConduitError):
    """The call was sent, and no usable response arrived."""


def classify_error(error: Exception, url: str) -> ConduitError:
    """Classify an exception from httpx, or one from the SDK that may wrap it."""
    cause = error if isinstance(error, httpx.HTTPError) else error.__cause__
    if isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout):
        failure = classify_connect_error(_find_os_error(cause), url)
        return NotAcceptedError(failure.code, failure.cause, hint=failure.hint)
    if isinstance(cause, httpx.RequestError) or isinstance(error, TimeoutError):
        return OutcomeUnknownError(
            ErrorCode.LINK_LOST, f"The connection to {url} closed or timed out."
        )
    status = cause.response.status_code if isinstance(cause, httpx.HTTPStatusError) else 200
    if status in (401, 403):
        return NotAcceptedError(
            ErrorCode.AGENT_REFUSED,
            f"{url} refused the credentials (HTTP {status}).",
            hint="Connect again with --token-file FILE. If the agent's card needs an API key too, "
            "name its header with --token-header NAME.",
        )
    code = _CODES_BY_A2A_ERROR.get(type(error))
    # Over HTTP+JSON, the SDK reports any 404 without an A2A body as a missing method.
    if code and not (status == 404 and isinstance(error, errors.MethodNotFoundError)):
        return AgentRejectedError(code, f"The agent rejected the call: {error}")
    if status in _NOT_ACCEPTED_STATUSES:
        reason = "is limiting the request rate" if status == 429 else "accepts no calls"
        return NotAcceptedError(ErrorCode.AGENT_UNREACHABLE, f"{url} {reason} (HTTP {status}).")
    if 400 <= status < 500:
        return AgentRejectedError(
            ErrorCode.INVALID_PARAMS, f"The agent rejected the call (HTTP {status})."
        )
    if isinstance(error, errors.InternalError) or (
        isinstance(error, errors.A2AError) and cause is None
    ):
        return AgentRejectedError(ErrorCode.HANDLER_FAILED, f"The agent failed: {error}")
    return OutcomeUnknownError(ErrorCode.LINK_LOST, f"{url} gave no A2A response (HTTP {status}).")


def _find_os_error(error: BaseException) -> Exception:
    """Return the innermost socket or TLS error in the exception chain of `error`."""
    os_error: Exception = OSError()
    while inner := error.__cause__ or error.__context__:
        error = inner
        if isinstance(error, OSError) and not type(error).__name__.startswith("SSLWant"):
            os_error = error
    return os_error
