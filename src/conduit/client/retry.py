"""When to repeat a call that the node did not answer. No I/O and no clock: callers pass `now`."""

lazy from collections.abc import Mapping
lazy from typing import Any

from conduit import limits
from conduit.errors import ConduitError, ErrorCode, Example

RETRY_DELAY_SECONDS = 0.1
RETRY_TIMEOUT_SECONDS = 30.0
"""How long a call keeps trying after its own timeout, or after its first failure if later."""

_MAX_SOCKET_TIMEOUT_SECONDS = 2**31 // 1000  # poll() takes an int of milliseconds.
# Their duration depends on a handler's grace period, or on the size of the store.
_OPEN_ENDED_OPERATIONS = ("unserve", "unregister", "apply", "backup", "delete")

POLICY_FIELDS = ("type", "timeout", "until", "request_id", "new_id")
"""The fields of a request that `RetryPolicy` reads."""


class RetryPolicy:
    """The retry state of one call. Every operation is idempotent, so any call may be repeated."""

    def __init__(self, request: Mapping[str, Any], started_at: float) -> None:
        self._timeout = _get_timeout(request)
        self._is_open_ended = request["type"] in _OPEN_ENDED_OPERATIONS
        self._request_id = request.get("new_id") or request.get("request_id")
        self._deadline = started_at + (self._timeout or 0)
        self._retry_deadline: float | None = None

    def record_failure(self, now: float) -> None:
        """Record that the connection closed after the request was written."""
        if self._retry_deadline is None:
            self._retry_deadline = max(self._deadline, now) + RETRY_TIMEOUT_SECONDS

    def is_exhausted(self, now: float) -> bool:
        return self._retry_deadline is not None and now >= self._retry_deadline

    def is_transient(self, error: ConduitError) -> bool:
        """Return whether to retry after `error`.

        `store_unavailable` says that nothing was stored, which an earlier attempt may make untrue.
        """
        return self._retry_deadline is not None and error.code == ErrorCode.STORE_UNAVAILABLE

    def may_start_stopped_node(self, now: float) -> bool:
        """Return whether to undo `conduit down`. A waiting call does so only at its timeout."""
        return self._retry_deadline is None or now >= self._deadline

    def get_remaining_timeout(self, now: float) -> float | None:
        """Return the `timeout` field for the next attempt, or None to leave it unchanged."""
        is_retry = self._retry_deadline is not None
        return max(self._deadline - now, 0) if is_retry and self._timeout else None

    def get_response_timeout(self, now: float) -> float | None:
        """Return how long to wait for a response before the node counts as unresponsive."""
        timeout = max(self._deadline - now, 0) + 2 * RETRY_TIMEOUT_SECONDS
        return None if self._is_open_ended or timeout >= _MAX_SOCKET_TIMEOUT_SECONDS else timeout

    def convert_connect_error(self, error: ConduitError) -> ConduitError:
        """Return what to raise if connecting fails. After an attempt, it cannot be a refusal."""
        if self._retry_deadline is None or not self._request_id:
            return error
        return self.create_unknown_outcome_error(error.message)

    def create_unknown_outcome_error(self, detail: str = "") -> ConduitError:
        cause = f"The node stopped before it responded. {detail}".rstrip()
        if not self._request_id:
            return ConduitError(ErrorCode.NODE_UNAVAILABLE, cause)
        return ConduitError(
            ErrorCode.NODE_UNAVAILABLE,
            cause,
            hint="The message may have been stored.",
            example=Example("status", self._request_id),
        )


def _get_timeout(request: Mapping[str, Any]) -> float | None:
    """Return how long the node may wait before it responds to `request`, if that is known."""
    timeout = request.get("timeout")
    if isinstance(timeout, int | float):
        return timeout
    if request["type"] == "request_input":
        return limits.LONGEST_WAIT_SECONDS
    awaits_answer = request["type"] == "wait" or request.get("until") == "answered"
    return limits.ANSWER_TIMEOUT_SECONDS if awaits_answer else None
