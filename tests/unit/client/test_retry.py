"""The retry policy that both connections share."""

import pytest

from conduit.client.retry import RETRY_TIMEOUT_SECONDS, RetryPolicy
from conduit.errors import ConduitError, ErrorCode

STORE_ERROR = ConduitError(ErrorCode.STORE_UNAVAILABLE, "The disk is full.")
START_ERROR = ConduitError(ErrorCode.NODE_FAILED, "The node cannot start.")


def test_first_attempt_starts_the_node_and_reports_refusals_unchanged():
    policy = RetryPolicy({"type": "send", "request_id": "1", "timeout": 10}, started_at=100)
    assert policy.may_start_stopped_node(100)
    assert not policy.is_transient(STORE_ERROR)
    assert policy.convert_connect_error(START_ERROR) is START_ERROR
    assert policy.get_remaining_timeout(105) is None


def test_retry_never_claims_that_nothing_was_stored():
    policy = RetryPolicy({"type": "send", "request_id": "1"}, started_at=100)
    policy.record_failure(101)
    assert policy.is_transient(STORE_ERROR)
    error = policy.convert_connect_error(START_ERROR)
    assert (error.code, "conduit status 1" in error.message) == ("node_unavailable", True)


@pytest.mark.parametrize(
    ("request_fields", "timeout"),
    [
        ({"type": "inbox", "timeout": 10}, 10),
        ({"type": "send", "until": "answered"}, 300),
        ({"type": "wait"}, 300),
    ],
)
def test_waiting_call_leaves_a_stopped_node_stopped_until_its_timeout(request_fields, timeout):
    policy = RetryPolicy(request_fields, started_at=0)
    policy.record_failure(1)
    assert policy.get_remaining_timeout(4) == timeout - 4
    assert not policy.may_start_stopped_node(timeout - 1)
    assert policy.may_start_stopped_node(timeout)
    policy.record_failure(timeout + 1)
    assert not policy.is_exhausted(timeout + RETRY_TIMEOUT_SECONDS - 1)
    assert policy.is_exhausted(timeout + RETRY_TIMEOUT_SECONDS)
