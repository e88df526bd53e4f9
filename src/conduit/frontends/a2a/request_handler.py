"""A2A's operations, implemented on conduit's messages."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import msgspec
from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import validate_history_length, validate_page_size
from google.protobuf.json_format import MessageToDict
from starlette.requests import Request

from conduit import staging
from conduit.api import requests as calls
from conduit.api.responses import LogEntry, Status
from conduit.bridges.a2a import parts
from conduit.errors import ConduitError
from conduit.frontends.a2a import skills, task_mapping
from conduit.frontends.a2a.error_mapping import convert_errors
from conduit.frontends.a2a.push_notifications import PushNotifier, Webhook
from conduit.frontends.a2a.task_events import iter_task_events
from conduit.frontends.a2a.task_service import TaskService
from conduit.model import states

_DEFAULT_PAGE_SIZE = 50

type _HistoryOptions = a2a.SendMessageConfiguration | a2a.GetTaskRequest | a2a.ListTasksRequest


class CallTarget(msgspec.Struct):
    """The agent that an HTTP request addresses."""

    address: str
    url: str  # Without a final slash.
    request: Request
    is_legacy: bool  # The caller uses A2A 0.3.


def _get_target(context: ServerCallContext) -> CallTarget:
    target: CallTarget = context.state["target"]
    return target


class TeamRequestHandler(RequestHandler):
    """Serves every agent of the team. `notifier` is None if push notifications are off."""

    def __init__(
        self, service: TaskService, notifier: PushNotifier | None, features: skills.ServerFeatures
    ) -> None:
        self._service = service
        self._notifier = notifier
        self._features = features

    async def on_message_send(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> a2a.Task | a2a.Message:
        target, options = _get_target(context), params.configuration
        blocking = not options.return_immediately
        with convert_errors():
            status, request_message = await self._send_message(target, params, blocking=blocking)
            while blocking and not task_mapping.ends_turn(status):
                if await target.request.is_disconnected():
                    break
                status = await self._service.wait(status)
            task = await _build_full_task(status, request_message, target, options)
        if blocking and task_mapping.is_bare_message(status) and not task.artifacts:
            task.status.message.ClearField("task_id")
            return task.status.message
        return task

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        target = _get_target(context)
        with convert_errors():
            status, request_message = await self._send_message(target, params, blocking=False)
            yield await _build_full_task(status, request_message, target, params.configuration)
            if task_mapping.ends_turn(status):
                return
            async with aclosing(iter_task_events(self._service, status, target.url)) as events:
                async for event in events:
                    yield event

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        target = _get_target(context)
        validate_proto_required_fields(params)
        with convert_errors():
            entry = await self._service.get_task(target.address, params.id)
            if task_mapping.is_terminal(entry):
                raise errors.UnsupportedOperationError("That task has ended. Get it instead.")
            yield await _build_full_task(entry, _build_history(entry), target)
            async with aclosing(iter_task_events(self._service, entry, target.url)) as events:
                async for event in events:
                    yield event

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        target = _get_target(context)
        validate_proto_required_fields(params)
        validate_history_length(params)
        with convert_errors():
            entry = await self._service.get_task(target.address, params.id)
            return await _build_full_task(entry, _build_history(entry), target, params)

    async def on_cancel_task(
        self, params: a2a.CancelTaskRequest, context: ServerCallContext
    ) -> a2a.Task:
        target = _get_target(context)
        validate_proto_required_fields(params)
        with convert_errors():
            entry = await self._service.get_task(target.address, params.id)
            status = await self._service.cancel(params.id)
            if task_mapping.is_terminal(status) and status.state != states.CANCELLED:
                raise errors.TaskNotCancelableError(f"That task is already {status.state}.")
            return await _build_full_task(status, _build_history(entry), target)

    async def on_list_tasks(
        self, params: a2a.ListTasksRequest, context: ServerCallContext
    ) -> a2a.ListTasksResponse:
        target = _get_target(context)
        page_size = params.page_size if params.HasField("page_size") else _DEFAULT_PAGE_SIZE
        validate_page_size(page_size)
        validate_history_length(params)
        query = calls.SentCall(
            to=target.address,
            thread=params.context_id,
            since=task_mapping.convert_lower_bound(params.status_timestamp_after),
            cursor=params.page_token,
            limit=page_size,
        )
        if params.status:
            task_states = task_mapping.TASK_STATES.items()
            query.states = [key for key, state in task_states if state == params.status]
        with convert_errors():
            page = await self._service.list_tasks(query)
        response = a2a.ListTasksResponse(
            next_page_token=page.cursor, page_size=page_size, total_size=page.total
        )
        for entry in page.messages:
            task = _build_task_with_history(entry, _build_history(entry), params)
            if params.include_artifacts:
                artifacts = await task_mapping.build_artifacts(entry, target.url, inline=False)
                task.artifacts.extend(artifacts)
            response.tasks.append(task)
        return response

    async def on_get_extended_agent_card(
        self, params: a2a.GetExtendedAgentCardRequest, context: ServerCallContext
    ) -> a2a.AgentCard:
        if not self._features.requires_token:
            raise errors.UnsupportedOperationError("The public card is the complete card.")
        target = _get_target(context)
        with convert_errors():
            card = await self._service.get_card(target.address)
        return skills.build_full_card(card, target.url, self._features)

    async def on_create_task_push_notification_config(
        self, params: a2a.TaskPushNotificationConfig, context: ServerCallContext
    ) -> a2a.TaskPushNotificationConfig:
        notifier = await self._get_task_notifier(params.task_id, context)
        notifier.check_config(params)
        return self._add_webhook(_get_target(context), params.task_id, params)

    async def on_get_task_push_notification_config(
        self, params: a2a.GetTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> a2a.TaskPushNotificationConfig:
        notifier = await self._get_task_notifier(params.task_id, context)
        for config in notifier.list_configs(params.task_id):
            if config.id == params.id:
                return config
        raise errors.TaskNotFoundError("That task has no push notification config with that id.")

    async def on_list_task_push_notification_configs(
        self, params: a2a.ListTaskPushNotificationConfigsRequest, context: ServerCallContext
    ) -> a2a.ListTaskPushNotificationConfigsResponse:
        notifier = await self._get_task_notifier(params.task_id, context)
        configs = notifier.list_configs(params.task_id)
        return a2a.ListTaskPushNotificationConfigsResponse(configs=configs)

    async def on_delete_task_push_notification_config(
        self, params: a2a.DeleteTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> None:
        notifier = await self._get_task_notifier(params.task_id, context)
        notifier.delete_webhook(params.task_id, params.id)

    def _get_notifier(self) -> PushNotifier:
        if self._notifier is None:
            raise errors.PushNotificationNotSupportedError(
                "Push notifications are off. The server's owner can enable them with --push-host."
            )
        return self._notifier

    async def _get_task_notifier(self, task_id: str, context: ServerCallContext) -> PushNotifier:
        """Return the notifier, after checking that the addressed agent has the task `task_id`."""
        notifier = self._get_notifier()
        with convert_errors():
            await self._service.get_task(_get_target(context).address, task_id)
        return notifier

    def _add_webhook(
        self, target: CallTarget, task_id: str, config: a2a.TaskPushNotificationConfig
    ) -> a2a.TaskPushNotificationConfig:
        config.task_id, config.id = task_id, config.id or task_id
        webhook = Webhook(target.address, target.url, target.is_legacy, MessageToDict(config))
        self._get_notifier().add_webhook(webhook)
        return config

    async def _send_message(
        self, target: CallTarget, request: a2a.SendMessageRequest, *, blocking: bool
    ) -> tuple[Status, a2a.Message]:
        """Return the task's status, and the message that created it."""
        message, options = request.message, request.configuration
        # The SDK's check names the missing field, but is too slow to run on every call.
        if not (message.message_id and message.role and message.parts):
            validate_proto_required_fields(request)
        validate_history_length(options)
        if has_webhook := options.HasField("task_push_notification_config"):
            self._get_notifier().check_config(options.task_push_notification_config)
        send = self._continue_task if message.task_id else self._create_task
        status, request_message = await send(target, request, blocking and not has_webhook)
        if has_webhook:
            task_id = request_message.task_id
            self._add_webhook(target, task_id, options.task_push_notification_config)
        return status, request_message

    async def _create_task(
        self, target: CallTarget, request: a2a.SendMessageRequest, blocking: bool
    ) -> tuple[Status, a2a.Message]:
        """Send the A2A message as a request. Its id is derived, so a repeat runs once."""
        message, home = request.message, self._service.home
        card = await self._service.get_card(target.address)
        content = parts.PartContent.from_parts(message.parts)
        method, params = skills.resolve_call(card, request, content)
        call = calls.SendCall(
            to=card.address,
            method=method,
            params=msgspec.Raw(parts.encode_json(params)),
            request_id=task_mapping.derive_task_id(card.address, message.message_id),
            retain_id=True,
            thread=message.context_id,
            reply_to=next(filter(task_mapping.is_task_id, message.reference_task_ids), ""),
            extra={task_mapping.ORIGIN_KEY: _describe_origin(request)},
            traceparent=target.request.headers.get("traceparent", ""),
        )
        if content.files:
            call.attachments = await asyncio.to_thread(
                parts.store_files, Path(home.files), content.files
            )
        try:
            status = await self._service.send(call, blocking=blocking)
        except ConduitError as error:
            staging.discard_files(home, msgspec.to_builtins(call.attachments), error)
            raise
        if message.context_id not in ("", status.thread):
            raise errors.InvalidParamsError("That messageId is in another context. Use a new id.")
        return status, task_mapping.build_request_message(status, params, call.extra)

    async def _continue_task(
        self, target: CallTarget, request: a2a.SendMessageRequest, blocking: bool
    ) -> tuple[Status, a2a.Message]:
        message = request.message
        entry = await self._service.get_task(target.address, message.task_id)
        if message.context_id not in ("", entry.thread):
            raise errors.InvalidParamsError("That task is in another context. Omit contextId.")
        content = parts.PartContent.from_parts(message.parts)
        if content.files and entry.question:
            raise errors.ContentTypeNotSupportedError("An answer takes text, data and URLs only.")
        status = await self._service.answer_question(entry, message.message_id, content.to_result())
        if status is None:
            raise errors.UnsupportedOperationError(
                "That task is not waiting for input. To send more, omit taskId, and give the "
                f"contextId {entry.thread}."
            )
        return status, _build_history(entry)


def _describe_origin(request: a2a.SendMessageRequest) -> dict[str, Any]:
    """Return what a handler is told of the A2A message. Its metadata overrides the request's."""
    origin: dict[str, Any] = {"messageId": request.message.message_id}
    if metadata := {**request.metadata.fields, **request.message.metadata.fields}:
        origin["metadata"] = {key: parts.decode_value(metadata[key]) for key in sorted(metadata)}
    return origin


def _build_history(entry: LogEntry) -> a2a.Message:
    return task_mapping.build_request_message(entry, entry.params, entry.extra)


def _build_task_with_history(
    status: Status, request_message: a2a.Message, options: _HistoryOptions | None
) -> a2a.Task:
    task = task_mapping.build_task(status)
    if not (options and options.HasField("history_length") and options.history_length == 0):
        task.history.append(request_message)
    return task


async def _build_full_task(
    status: Status,
    request_message: a2a.Message,
    target: CallTarget,
    options: _HistoryOptions | None = None,
) -> a2a.Task:
    task = _build_task_with_history(status, request_message, options)
    task.artifacts.extend(await task_mapping.build_artifacts(status, target.url))
    return task
