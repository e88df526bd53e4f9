"""The operations that a page may call, and their translation to the node's calls."""

import os
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from conduit.api import requests as calls
from conduit.api.responses import Outcome, Status
from conduit.client.node_client import NodeClient
from conduit.client.requests import generate_id
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.web.downloads import DownloadRegistry, DownloadSource
from conduit.frontends.web.uploads import UploadStore
from conduit.frontends.web.views import Json, convert_card, convert_log_entry, convert_post
from conduit.model.cards import TEXT_METHOD, parse_body
from conduit.model.message import ErrorInfo
from conduit.model.schemas import Schema
from conduit.presentation.formatting import escape_control_characters

type EventCallback = Callable[[Json], None]

_ROOM_CALLS: frozendict[str, type[calls.RoomCall]] = frozendict(
    {
        "room.create": calls.RoomCreateCall,
        "room.join": calls.RoomJoinCall,
        "room.leave": calls.RoomLeaveCall,
    }
)
_WATCH_TIMEOUT_SECONDS = 60
_COLLECT_TIMEOUT_SECONDS = 24 * 3600


class _SendFields(Struct):
    """A message from the page. `params` is JSON text."""

    to: str
    params: str  # JSON text.
    method: str = TEXT_METHOD
    request_id: str = ""
    reply_to: str = ""
    uploads: list[str] = []


class _MessageFields(Struct, kw_only=True):
    """Identifies a message, and the agent of this node that acts on it."""

    request_id: str
    agent_name: str = field(name="as", default="")
    number: calls.Number = 0


class _WatchFields(_MessageFields, kw_only=True):
    """A message to follow, with the `cursor` of the output that the page has."""

    cursor: str = ""


class _ReplyFields(_MessageFields, kw_only=True):
    """A reply from the page. `result` is JSON text."""

    result: str | None = None
    error: ErrorInfo | None = None
    uploads: list[str] = []


class FieldError(ConduitError):
    """An `invalid_params` error that also locates the invalid field, for the form to mark."""

    def __init__(self, error: ConduitError, path: list[str | int], text: str) -> None:
        super().__init__(error.code, error.cause, hint=error.hint, example=error.example)
        self._field = {"path": path, "message": text}

    def as_json(self) -> Json:
        return super().as_json() | {"field": self._field}


class PageOperations:
    """Executes the calls of one page. Queries never start a node that its owner has stopped."""

    def __init__(
        self, client: NodeClient, agent_name: str, uploads: UploadStore, downloads: DownloadRegistry
    ) -> None:
        self._client = client
        self._agent_name = agent_name
        self._uploads = uploads
        self._downloads = downloads
        self._sent_request_ids: set[str] = set()

    async def execute(self, operation: str, fields: Json, on_event: EventCallback) -> Any:
        try:
            return await self._dispatch(operation, fields, on_event)
        except msgspec.ValidationError as error:
            raise ConduitError(ErrorCode.USAGE, f"Invalid fields: {error}.") from None
        except ConnectionError:
            raise ConduitError(ErrorCode.NODE_UNAVAILABLE, "The node is not running.") from None

    async def _dispatch(self, operation: str, fields: Json, on_event: EventCallback) -> Any:
        """Run one of the page's operations, and return the data of its response."""

        def parse_fields[T](fields_type: type[T]) -> T:
            return msgspec.convert(fields, fields_type)

        match operation:
            case "node":
                return await self._get_node_status()
            case "nodes":
                return await self._query(calls.NodesCall())
            case "agents":
                return list(map(convert_card, await self._query(parse_fields(calls.AgentsCall))))
            case "log":
                return list(map(convert_log_entry, await self._query(parse_fields(calls.LogCall))))
            case "stuck":
                return list(map(convert_log_entry, await self._query(calls.StuckCall())))
            case "doctor":
                return await self._query(calls.DoctorCall(to=parse_fields(calls.DoctorCall).to))
            case "invitations":
                return await self._query(calls.InvitationsCall())
            case "room.list":
                return await self._query(calls.RoomListCall())
            case "room.history":
                history_request = parse_fields(calls.RoomHistoryCall)
                history_request.agent_name = self._agent_name
                return list(map(convert_post, await self._query(history_request)))
            case "room.create" | "room.join" | "room.leave":
                call_type = _ROOM_CALLS[operation]
                request = call_type(agent_name=self._agent_name, name=parse_fields(call_type).name)
                return await self._client.call_json(request)
            case "watch":
                return await self._watch_message(parse_fields(_WatchFields), on_event)
            case "create_download":
                return await self._downloads.create_ticket(parse_fields(DownloadSource))
            case "send":
                return await self._send_message(parse_fields(_SendFields))
            case "reply":
                return await self._send_reply(parse_fields(_ReplyFields))
            case "mark_read":
                return await self._mark_read(parse_fields(calls.InboxCall))
            case "cancel":
                return await self._cancel_message(parse_fields(_MessageFields))
            case "retry":
                return await self._retry_message(parse_fields(_MessageFields))
            case "invite":
                default_broker = os.environ.get("CONDUIT_BROKER", "")
                return await self._client.call_json(calls.InviteCall(default_broker=default_broker))
        raise ConduitError(
            ErrorCode.NOT_ALLOWED,
            f"The page has no operation {operation!r}.",
            hint="Use the command line.",
        )

    async def _query(self, request: calls.SocketCall, **options: Any) -> Any:
        return await self._client.call_json(request, retry=False, **options)

    async def _get_node_status(self) -> Json:
        """Add the `address` that the page sends as, and the `people` whose requests it lists."""
        status: Json = await self._query(calls.NodeCall())
        name = self._agent_name or status["node"]
        return status | {
            "address": f"{name}@{status['node']}",
            "people": sorted({name, *status["notified"]}),
        }

    async def _send_message(self, fields: _SendFields) -> Json:
        params_json = fields.params.encode()
        params = parse_body(params_json)
        request = calls.SendCall(
            agent_name=self._agent_name,
            to=fields.to,
            method=fields.method,
            params=Raw(params_json),
            request_id=fields.request_id,
            reply_to=fields.reply_to,
            infer_parent=False,  # Or the agent's running handler would own this call.
            until="queued",
        )
        try:
            with self._uploads.consume_files(fields.uploads) as paths:
                status = await self._client.call(request, attach=paths)
        except ConduitError as error:
            if error.code == ErrorCode.INVALID_PARAMS:
                await self._raise_field_error(error, fields, params)
            raise
        self._sent_request_ids.add(request.request_id)
        return {"request_id": status.request_id, "number": status.number, "thread": status.thread}

    async def _raise_field_error(
        self, error: ConduitError, fields: _SendFields, params: Any
    ) -> None:
        method = (await self._client.get_card(fields.to)).methods.get(fields.method)
        if method is None or method.params is None:
            return
        schema, size = Schema(method.params), len(fields.params)
        if mismatch := schema.find_mismatch(params, size):
            raise FieldError(error, mismatch[0], schema.get_validation_error(params, size) or "")

    async def _watch_message(self, fields: _WatchFields, on_event: EventCallback) -> Json:
        """Report progress and output until the message ends or a timeout passes.

        The answer to a message from this page is collected, so that the inbox does not repeat it.
        """
        is_own_message = fields.request_id in self._sent_request_ids
        request = calls.WaitCall(
            agent_name=fields.agent_name,
            request_id=fields.request_id,
            collect=is_own_message,
            brief=True,
            infer_parent=False,
            follow=True,
            stream=True,
            cursor=fields.cursor,
            timeout=_COLLECT_TIMEOUT_SECONDS if is_own_message else _WATCH_TIMEOUT_SECONDS,
        )

        def forward_event(name: str, data: Json) -> None:
            if name == "progress" and "text" in data:
                on_event({"progress": escape_control_characters(data["text"])})
            elif name == "output":
                request.cursor = data["cursor"]
                event = {
                    "output": escape_control_characters(data["text"]),
                    "cursor": data["cursor"],
                }
                on_event(event | ({} if data["offset"] else {"reset": True}))

        while True:
            outcome = await self._client.call_as(
                Outcome, request, follow=forward_event, retry=False
            )
            if not outcome.question or outcome.question.request_id == request.after_question:
                break
            request.after_question = outcome.question.request_id
        self._client.ack_leases(outcome.leased)
        return {"state": outcome.state}

    async def _retry_message(self, fields: _MessageFields) -> Json:
        request = calls.RetryCall(
            agent_name=fields.agent_name,
            request_id=fields.request_id,
            new_id=generate_id(),
            infer_parent=False,
            until="queued",
        )
        status = await self._client.call_as(Status, request)
        if status.sender == (await self._get_node_status())["address"]:
            self._sent_request_ids.add(request.new_id)
        return {"number": status.number, "thread": status.thread}

    async def _send_reply(self, fields: _ReplyFields) -> None:
        request = calls.ReplyCall(
            agent_name=fields.agent_name,
            request_id=fields.request_id,
            row_id=fields.number,
            result=Raw(msgspec.json.encode(fields.result)),
            error=fields.error,
        )
        with self._uploads.consume_files(fields.uploads) as paths:
            await self._client.call(request, attach=paths)

    async def _mark_read(self, fields: calls.InboxCall) -> None:
        request = calls.InboxCall(agent_name=fields.agent_name, row_ids=fields.row_ids or [])
        self._client.ack_leases((await self._client.call(request)).leased)

    async def _cancel_message(self, fields: _MessageFields) -> None:
        await self._client.call(
            calls.CancelCall(agent_name=fields.agent_name, request_id=fields.request_id, timeout=0)
        )
