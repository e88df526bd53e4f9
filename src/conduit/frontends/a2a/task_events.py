"""Converts a task's updates to the events of an A2A stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from a2a.server.events import Event
from a2a.types import Artifact, Part, TaskArtifactUpdateEvent, TaskStatusUpdateEvent

from conduit.api.framing import OutputEvent
from conduit.api.responses import Status
from conduit.client.streamed_output import StreamedOutput
from conduit.frontends.a2a import task_mapping
from conduit.frontends.a2a.task_service import ProgressText, TaskService


async def iter_task_events(
    service: TaskService, status: Status, agent_url: str
) -> AsyncGenerator[Event]:
    """Yield the events after `status`, until the task has ended or asks a new question."""
    ids: dict[str, Any] = {"task_id": status.request_id, "context_id": status.thread}
    output = StreamedOutput()
    async with aclosing(service.iter_updates(status, stream=True)) as updates:
        async for update in updates:
            if isinstance(update, OutputEvent):
                is_first_chunk = output.is_empty
                text, replaces = output.add_event(msgspec.structs.asdict(update))
                if text:
                    parts = [Part(text=text)]
                    chunk = Artifact(artifact_id=task_mapping.ANSWER_ARTIFACT_ID, parts=parts)
                    is_append = not (is_first_chunk or replaces)
                    yield TaskArtifactUpdateEvent(**ids, artifact=chunk, append=is_append)
                continue
            status, progress = update if isinstance(update, ProgressText) else (update, "")
            for artifact in await task_mapping.build_artifacts(status, agent_url):
                is_append = isinstance(status.result, str) and not output.is_empty
                if is_append:
                    artifact.parts[0].text, replaces = output.add_result(status.result)
                    is_append = not replaces
                yield TaskArtifactUpdateEvent(
                    **ids, artifact=artifact, append=is_append, last_chunk=True
                )
            yield TaskStatusUpdateEvent(
                **ids,
                status=task_mapping.build_task_status(status, progress),
                metadata=task_mapping.build_metadata(status),
            )
            if not progress and task_mapping.ends_turn(status):
                return
