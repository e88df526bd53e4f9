"""Turns through the ordinary chat calls, for a gateway that has no relay.

Each bot has a dedicated chat, because resuming its owner's chat would take over that chat's events.
"""

import asyncio
import contextlib
from typing import Any, Self

from conduit.bridges.base import BridgeContext
from conduit.bridges.hermes.rpc import (
    CallRejectedError,
    GatewayEvent,
    NoResponseError,
    RpcConnection,
)
from conduit.bridges.hermes.turn import (
    TURN_TIMEOUT_SECONDS,
    Turn,
    TurnNotStartedError,
    TurnWithdrawnError,
)
from conduit.errors import ConduitError, ErrorCode

_CHAT_TITLE = "conduit"
_SESSION_NOT_LIVE = 4001
_SESSION_NOT_STORED = 4007
_IDLE_DELAY_SECONDS = 0.5
_INTERRUPT_EVENT = "conduit.interrupt"

# No person watches this chat, and a peer cannot speak for the owner, so every prompt is declined.
_PROMPT_RESPONSES = {
    "approval.request": {"choice": "deny"},
    "clarify.request": {"answer": "Nobody can answer now. Put the question in your reply."},
    "sudo.request": {"password": ""},
    "secret.request": {"value": ""},
    "terminal.read.request": {"text": ""},
}


class ChatDialect:
    """Runs one bot's turns in a chat that stays open for the lifetime of `connection`."""

    def __init__(self, context: BridgeContext, connection: RpcConnection, profile: str) -> None:
        self._context = context
        self._connection = connection
        self._profile = profile
        self._chat: _LiveChat | None = None

    async def run_turn(self, turn: Turn) -> str:
        chat = self._chat = self._chat or await self._open_chat()
        await chat.wait_until_idle()
        await turn.begin(is_repeatable=False)
        turn.set_cancel_callback(chat.interrupt)
        try:
            payload = await chat.submit_prompt(turn.input.text)
        except CallRejectedError as rejection:
            if rejection.rpc_code != _SESSION_NOT_LIVE:
                raise
            chat.close()
            self._chat = None
            cause = "The gateway closed the bot's chat, which is being reopened."
            raise TurnNotStartedError(ErrorCode.TARGET_BUSY, cause) from None
        text = str(payload.get("text") or payload.get("message") or "")
        if payload.get("status") == "complete":
            return text
        if payload.get("status") != "interrupted":
            raise ConduitError(ErrorCode.HANDLER_FAILED, f"Hermes said: {text}")
        if turn.is_withdrawn:
            raise TurnWithdrawnError
        raise ConduitError(ErrorCode.INTERRUPTED, f"Hermes said: {text}")

    async def _open_chat(self) -> _LiveChat:
        key = f"chat {self._profile}"
        if stored_id := self._context.get_state(key):
            try:
                return await _LiveChat.resume(self._connection, self._profile, stored_id.decode())
            except CallRejectedError as rejection:
                if rejection.rpc_code != _SESSION_NOT_STORED:
                    raise
        params = {"profile": self._profile, "title": _CHAT_TITLE}
        session = await self._connection.call("session.create", params)
        self._context.put_state(key, str(session.get("stored_session_id")).encode())
        return _LiveChat(self._connection, session)


class _LiveChat:
    """An open session of the gateway. It tracks from events whether a turn is running."""

    def __init__(self, connection: RpcConnection, session: dict[str, Any]) -> None:
        self._connection = connection
        self._session_id = str(session.get("session_id"))
        self._turn_events: asyncio.Queue[GatewayEvent] | None = None
        self._idle: asyncio.Future[None] = asyncio.Future()
        self._idle_timer: asyncio.TimerHandle | None = None
        if not session.get("running"):
            self._set_idle()
        connection.add_listener(self._handle_event)

    @classmethod
    async def resume(cls, connection: RpcConnection, profile: str, stored_id: str) -> Self:
        # A running turn can end between the response and this task's next step.
        early_events: list[GatewayEvent] = []
        connection.add_listener(early_events.append)
        try:
            params = {"session_id": stored_id, "profile": profile}
            chat = cls(connection, await connection.call("session.resume", params))
        finally:
            connection.remove_listener(early_events.append)
        for event in early_events:
            chat._handle_event(event)
        return chat

    def close(self) -> None:
        self._connection.remove_listener(self._handle_event)

    async def wait_until_idle(self) -> None:
        """Wait for a running turn to end, because a new prompt would interrupt it."""
        try:
            await self._connection.wait_for(self._idle, TURN_TIMEOUT_SECONDS)
        except NoResponseError:
            if not self._connection.is_open:
                raise

    async def submit_prompt(self, text: str) -> dict[str, Any]:
        """Run one turn, and return the payload of the event that ends it."""
        self._turn_events = asyncio.Queue()
        final_payload = asyncio.create_task(self._follow_turn(self._turn_events))
        try:
            params = {"session_id": self._session_id, "text": text}
            await self._connection.call("prompt.submit", params)
            await self._connection.wait_for(final_payload, TURN_TIMEOUT_SECONDS)
        finally:
            self._turn_events = None
            final_payload.cancel()
        return final_payload.result()

    def interrupt(self) -> None:
        if self._turn_events:
            self._turn_events.put_nowait(GatewayEvent(_INTERRUPT_EVENT))

    async def _follow_turn(self, events: asyncio.Queue[GatewayEvent]) -> dict[str, Any]:
        is_started = is_interrupt_requested = is_interrupt_sent = False
        while True:
            event = await events.get()
            payload = event.payload if isinstance(event.payload, dict) else {}
            if event.type == "message.start":
                is_started = True
            elif event.type == _INTERRUPT_EVENT:
                is_interrupt_requested = True
            elif event.type == "error" or (event.type == "message.complete" and is_started):
                return payload
            elif event.type in _PROMPT_RESPONSES:
                params = {"session_id": self._session_id, "request_id": payload.get("request_id")}
                method = event.type.removesuffix("request") + "respond"
                with contextlib.suppress(ConduitError):  # An unanswered prompt times out.
                    await self._connection.call(method, params | _PROMPT_RESPONSES[event.type])
            # A turn that is interrupted before `message.start` sends no final event.
            if is_interrupt_requested and is_started and not is_interrupt_sent:
                is_interrupt_sent = True
                params = {"session_id": self._session_id}
                with contextlib.suppress(ConduitError):  # The turn then ends with its reply.
                    await self._connection.call("session.interrupt", params)

    def _handle_event(self, event: GatewayEvent) -> None:
        if event.session_id != self._session_id:
            return
        if self._turn_events:
            self._turn_events.put_nowait(event)
        if event.type == "message.start":
            self._cancel_idle_timer()
            if self._idle.done():
                self._idle = asyncio.Future()
        elif event.type in ("message.complete", "error"):
            # The gateway counts the turn as running until it sends `session.info`.
            self._cancel_idle_timer()
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(_IDLE_DELAY_SECONDS, self._set_idle)
        elif event.type == "session.info" and self._idle_timer:
            self._set_idle()

    def _set_idle(self) -> None:
        self._cancel_idle_timer()
        if not self._idle.done():
            self._idle.set_result(None)

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
