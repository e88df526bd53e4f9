"""The WebSocket of one open page: calls go to the node, and the node's events come back."""

import asyncio
import contextlib
from typing import Any

import msgspec
from starlette.status import WS_1007_INVALID_FRAME_PAYLOAD_DATA
from starlette.websockets import WebSocket, WebSocketDisconnect

from conduit.client.node_client import NodeClient
from conduit.errors import ConduitError
from conduit.frontends.web.operations import PageOperations
from conduit.frontends.web.views import Json

_SUBPROTOCOL = "conduit"
_MIN_UPDATE_INTERVAL_SECONDS = 0.05
_RESUBSCRIBE_DELAY_SECONDS = 2
_MAX_CHANGED_NUMBERS = 20_000
_MAX_OUTPUT_LENGTH = 65_536


class _PageCall(msgspec.Struct):
    """One request on the page's WebSocket."""

    id: int
    operation: str
    fields: Json = {}


class _UpdateBuffer:
    """Coalesces the updates that a page has not received, so a slow page uses bounded memory."""

    def __init__(self) -> None:
        self._updates: Json = {}
        self._is_ready = asyncio.Event()

    def set_values(self, **values: Any) -> None:
        self._updates |= values
        self._is_ready.set()

    def add_changed_numbers(self, numbers: list[int]) -> None:
        """Record changed messages. Past the limit, None tells the page to reload them all."""
        changed = self._updates.get("messages", set())
        if changed is not None:
            changed.update(numbers)
            self.set_values(messages=changed if len(changed) <= _MAX_CHANGED_NUMBERS else None)

    def add_call_event(self, call_id: int, event: Json) -> None:
        """Merge `event` into the call's last one. `output` accumulates, up to what a page shows."""
        events = self._updates.get("calls", {})
        previous = events.get(call_id, {})
        output = ("" if "reset" in event else previous.get("output", "")) + event.get("output", "")
        events[call_id] = previous | event | {"output": output[-_MAX_OUTPUT_LENGTH:]}
        self.set_values(calls=events)

    async def take_updates(self) -> Json:
        await self._is_ready.wait()
        self._is_ready.clear()
        updates, self._updates = self._updates, {}
        return updates


class WebSocketProxy:
    """Runs a page's calls concurrently, and pushes updates to it, until it disconnects."""

    def __init__(self, socket: WebSocket, client: NodeClient, operations: PageOperations) -> None:
        self._socket = socket
        self._client = client
        self._operations = operations
        self._buffer = _UpdateBuffer()

    async def run(self) -> None:
        is_offered = _SUBPROTOCOL in self._socket.scope["subprotocols"]
        await self._socket.accept(_SUBPROTOCOL if is_offered else None)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._subscribe_to_node())
                tasks.create_task(self._push_updates())
                while True:
                    call = msgspec.json.decode(await self._receive_text(), type=_PageCall)
                    tasks.create_task(self._handle_call(call))
        except* WebSocketDisconnect:
            pass
        except* msgspec.DecodeError:
            reason = "A call is JSON: {id, operation, fields}."
            await self._socket.close(WS_1007_INVALID_FRAME_PAYLOAD_DATA, reason)

    async def _receive_text(self) -> str:
        frame = await self._socket.receive()
        if frame["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return frame.get("text") or ""

    async def _send_json(self, value: Json) -> None:
        # `_receive_text` reports the disconnection.
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.send_text(msgspec.json.encode(value).decode())

    async def _subscribe_to_node(self) -> None:
        buffer = self._buffer
        self._client.listeners |= {
            "connected": lambda _: buffer.set_values(node="up", node_error=None),
            "disconnected": lambda _: buffer.set_values(node="down", node_error=None),
            "roster": lambda _: buffer.set_values(directory=True),
            "mail": lambda event: buffer.add_changed_numbers(event["numbers"]),
        }
        while True:
            try:
                await self._client.listen("mail", "roster")
            except ConduitError as error:
                buffer.set_values(node="down", node_error=error.message)
                await asyncio.sleep(_RESUBSCRIBE_DELAY_SECONDS)

    async def _push_updates(self) -> None:
        while True:
            await self._send_json({"updates": await self._buffer.take_updates()})
            await asyncio.sleep(_MIN_UPDATE_INTERVAL_SECONDS)

    async def _handle_call(self, call: _PageCall) -> None:
        try:
            data = await self._operations.execute(
                call.operation,
                call.fields,
                lambda event: self._buffer.add_call_event(call.id, event),
            )
        except ConduitError as error:
            await self._send_json({"id": call.id, "error": error.as_json()})
        else:
            await self._send_json({"id": call.id, "data": data})
