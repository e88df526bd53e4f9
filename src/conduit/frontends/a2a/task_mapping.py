"""Converts the status of a conduit message to an A2A task."""

import asyncio
from hashlib import blake2b
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
from google.protobuf.timestamp_pb2 import Timestamp

from conduit.api.responses import Status
from conduit.bridges.a2a import parts
from conduit.errors import ErrorCode
from conduit.model import states
from conduit.presentation.formatting import describe_status

TASK_ID_PREFIX = "a2a-"
"""Distinguishes tasks from the other messages of the agent that the front end sends as."""

ORIGIN_KEY = "a2a"
"""The key of a message's `extra` that holds the caller's `messageId` and `metadata`."""

BARE_MESSAGE_KEY = "a2a_message"
"""A result that has only this key is returned as a message, and not as an artifact."""

ANSWER_ARTIFACT_ID = "answer"

TASK_STATES: dict[str, TaskState] = {
    states.QUEUED: TaskState.TASK_STATE_SUBMITTED,
    states.ACCEPTED: TaskState.TASK_STATE_SUBMITTED,
    states.DELIVERED: TaskState.TASK_STATE_SUBMITTED,
    # A terminal task must never change, and this message may still be read and answered.
    states.UNCONFIRMED: TaskState.TASK_STATE_SUBMITTED,
    states.READ: TaskState.TASK_STATE_WORKING,
    ErrorCode.INPUT_REQUIRED: TaskState.TASK_STATE_INPUT_REQUIRED,
    states.ANSWERED: TaskState.TASK_STATE_COMPLETED,
    states.FAILED: TaskState.TASK_STATE_FAILED,
    states.EXPIRED: TaskState.TASK_STATE_FAILED,
    states.CANCELLED: TaskState.TASK_STATE_CANCELED,
}
"""The task state for each value of the `states` filter of the socket's `sent`."""


def derive_task_id(address: str, message_id: str) -> str:
    """Return the same id for a repeated `message_id`, so that the node sends it only once."""
    return TASK_ID_PREFIX + _digest_text(f"{address} {message_id}")


def is_task_id(text: str) -> bool:
    return text.startswith(TASK_ID_PREFIX)


def has_error(status: Status, code: ErrorCode) -> bool:
    return status.error is not None and status.error.code == code


def get_state_key(status: Status) -> str:
    """Return the key of `status` in `TASK_STATES`."""
    if has_error(status, ErrorCode.INPUT_REQUIRED) and status.question:
        return ErrorCode.INPUT_REQUIRED
    is_unconfirmed = status.state == states.CANCELLED and not status.finished
    return states.UNCONFIRMED if is_unconfirmed else status.state


def is_terminal(status: Status) -> bool:
    return get_state_key(status) in states.TERMINAL_STATES


def ends_turn(status: Status) -> bool:
    """Return whether a blocking send or a stream ends at `status`."""
    return is_terminal(status) or status.question is not None


def convert_lower_bound(timestamp: Timestamp) -> float:
    """Return a Unix time no later than any that is reported as `timestamp`, despite rounding."""
    return timestamp.ToNanoseconds() / 1e9 - 1e-6


def build_task(status: Status) -> Task:
    """Return the task without its history and artifacts."""
    return Task(
        id=status.request_id,
        context_id=status.thread,
        status=build_task_status(status),
        metadata=build_metadata(status),
    )


def build_task_status(status: Status, progress: str = "") -> TaskStatus:
    task_status = TaskStatus(state=TASK_STATES[get_state_key(status)])
    task_status.timestamp.FromMilliseconds(int(status.history[-1].ts * 1000))
    question = status.question
    if question and not progress:
        choices = {"choices": question.choices} if question.choices else None
        message_parts = [Part(text=question.text), *parts.build_result_parts(choices)]
    elif is_bare_message(status):
        message_parts = parts.build_result_parts(status.result[BARE_MESSAGE_KEY])
    elif progress or status.error or task_status.state == TaskState.TASK_STATE_SUBMITTED:
        message_parts = [
            Part(text=progress or describe_status(msgspec.to_builtins(status, enc_hook=float)))
        ]
    else:
        return task_status
    task_status.message.CopyFrom(
        Message(
            message_id=_digest_text(f"{(question or status).request_id} {message_parts[0].text}"),
            task_id=status.request_id,
            context_id=status.thread,
            role=Role.ROLE_AGENT,
            parts=message_parts,
        )
    )
    return task_status


def build_metadata(status: Status) -> dict[str, Any]:
    return {"conduitState": status.state, "conduitError": status.error and status.error.code}


def build_request_message(status: Status, params: Any, extra: Any) -> Message:
    """Return the message that created the task, as the agent received it but without files."""
    origin = (extra or {}).get(ORIGIN_KEY, {})  # Pruning can remove `extra` from an open task.
    return Message(
        message_id=origin.get("messageId", status.request_id),
        task_id=status.request_id,
        context_id=status.thread,
        role=Role.ROLE_USER,
        parts=parts.build_request_parts(params),
        metadata=parts.round_to_doubles(origin.get("metadata")),
    )


def is_bare_message(status: Status) -> bool:
    result = status.result
    return (
        isinstance(result, dict) and len(result) == 1 and result.get(BARE_MESSAGE_KEY) is not None
    )


async def build_artifacts(status: Status, agent_url: str, *, inline: bool = True) -> list[Artifact]:
    """Return the answer. Files that are not `inline`, or are too large, become URL parts."""
    answer_parts = [] if is_bare_message(status) else parts.build_result_parts(status.result)
    files = status.attachments
    if files and inline and sum(file.size for file in files) <= parts.MAX_INLINE_FILE_BYTES:
        answer_parts += await asyncio.to_thread(
            parts.read_file_parts, [Path(f.path) for f in files]
        )
    else:
        for file in files:
            url = f"{agent_url}/files/{status.request_id}/{quote(file.name, safe='')}"
            media_type = parts.guess_media_type(file.name)
            answer_parts.append(Part(url=url, filename=file.name, media_type=media_type))
    return [Artifact(artifact_id=ANSWER_ARTIFACT_ID, parts=answer_parts)] if answer_parts else []


def _digest_text(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()
