"""The SDK's own values. `Message`, `Status` and `Card` are the socket's types, from `api`."""

import os
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from conduit import limits
from conduit.api.responses import Message, Outcome, QuestionView
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states

_decode_params = msgspec.json.Decoder(float_hook=float).decode


class Reply[T](Struct):
    """A handler's return value that sends `files` along with its `result`."""

    result: T | None = None
    files: Sequence[str | os.PathLike[str]] = ()


class StagedReply(Struct):
    """Like `Reply`, for a handler that has already called `stage_files`."""

    result: Any
    bundle: dict[str, Any] | None


class WorkItem(Message):
    """A request as a handler receives it. `params` is undecoded, so its numbers are as written."""

    params: Raw

    def get_reference(self) -> dict[str, Any]:
        """Return the fields by which a call on the socket refers to this request."""
        agent_name = self.to.partition("@")[0]
        return {"agent_name": agent_name, "request_id": self.request_id, "row_id": self.number}

    def decode_message(self) -> Message:
        return Message(**msgspec.structs.asdict(self) | {"params": _decode_params(self.params)})


class RetryLater(Exception):
    """Raised by a handler for a temporary failure, so that `max_attempts` runs it again.

    `delay` is the seconds until the next attempt. By default it grows with each attempt.
    """

    def __init__(self, delay: float | None = None, message: str = "") -> None:
        if delay is not None and not 0 <= delay <= limits.LONGEST_WAIT_SECONDS:
            raise ValueError(f"delay={delay!r} is not a number of seconds.")
        super().__init__(message or "The handler failed temporarily.")
        self.delay = delay


class Unanswered(ConduitError):
    """A message was sent and has no result. After "timeout" or "input_required" one may come."""

    def __init__(
        self,
        code: str,
        message: str,
        request_id: str = "",
        state: str = "",
        question: QuestionView | None = None,
    ) -> None:
        super().__init__(code, message)
        self.request_id = request_id
        self.state = state
        self.question = question


def create_unanswered_error(to: str, outcome: Outcome) -> Unanswered:
    request_id, state, error = outcome.request_id or "", outcome.state, outcome.error
    if question := outcome.question:
        text = (
            f"{to} asks: {question.text!r}. Pass on_input, or answer with "
            f"reply({question.request_id!r}, ...) and continue with wait({request_id!r})."
        )
        return Unanswered(ErrorCode.INPUT_REQUIRED, text, request_id, state, question)
    if error and state in states.TERMINAL_STATES:
        return Unanswered(error.code, error.message, request_id, state)
    reason = f" {outcome.reason}" if outcome.reason else ""
    text = f"No answer yet from {to}: the message is {state}.{reason}"
    return Unanswered(
        ErrorCode.TIMEOUT, f"{text} Continue with wait({request_id!r}).", request_id, state
    )


def to_names(values: Sequence[str], parameter: str) -> list[str]:
    if isinstance(values, str):
        hint = f"Write: {parameter}=[{values!r}]"
        raise ConduitError(ErrorCode.INVALID_REQUEST, f"`{parameter}` takes a list.", hint=hint)
    return list(values)
