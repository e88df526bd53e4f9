"""The asynchronous SDK. The blocking `Agent` wraps it, so each behaviour is written once."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from msgspec import UNSET

from conduit.api import requests as calls
from conduit.api.responses import (
    CardView,
    Message,
    Status,
)
from conduit.client.encoding import encode_body
from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import Method
from conduit.model.message import ErrorInfo
from conduit.sdk.caller import FilePath, to_paths
from conduit.sdk.message_stream import MessageStream
from conduit.sdk.operator import AsyncOperator
from conduit.sdk.questions import ask_question
from conduit.sdk.runtime import HandlerRuntime, WorkerLock, current_request
from conduit.sdk.values import create_unanswered_error, to_names
lazy from conduit.notify_options import build_notify_fields
lazy from conduit.sdk.signatures import Handler, create_message_handler, create_method
lazy from conduit.sdk.tools import Framework, create_tools, list_teammates


class AsyncAgent(AsyncOperator):
    """Acts as one agent: `name`, else CONDUIT_AGENT, else the node's own."""

    def __init__(
        self,
        name: str | None = None,
        *,
        home: FilePath | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(name, home)
        self.description = description
        self._handlers: dict[str | None, Handler] = {}
        self._methods: dict[str, Method] = {}
        self._is_open = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.client.close()

    def method[F: Callable[..., Any]](self, function: F) -> F:
        """Serve `function`. Its name, signature and docstring become the contract."""
        name = function.__name__
        self._handlers[name], self._methods[name] = create_method(function)
        return function

    def handle(
        self,
        handler: Callable[[Message], Any],
        method: str | None = None,
        *,
        schema: dict[str, Any] | None = None,
        result_schema: dict[str, Any] | None = None,
        description: str = "",
    ) -> None:
        """Pass `handler` each whole message for `method`, or for any method not declared."""
        self._handlers[method] = create_message_handler(handler)
        if method is not None:
            self._methods[method] = Method(description, schema, result_schema)

    async def serve(
        self,
        /,
        concurrency: int = 1,
        *,
        retry_safe: bool = False,
        allow: Sequence[str] = (),
        capabilities: Sequence[str] = (),
        budget: int = 0,
        timeout: float | None = None,
        max_attempts: int = 1,
        grace_period: float = 0,
        ready: Callable[[], object] | None = None,
    ) -> None:
        """Handle requests until cancelled or stopped. `ready` is called once it is registered."""
        if not self._handlers:
            raise ConduitError(
                ErrorCode.UNKNOWN_METHOD,
                "The agent has no handler to serve.",
                hint="Declare an @agent.method first.",
            )
        with WorkerLock(self.client.home) as lock:
            registration = calls.ServeCall(
                agent_name=self.name,
                token=lock.token,
                methods=self._methods,
                any_method=None in self._handlers,
                description=self.description,
                concurrency=concurrency,
                retry_safe=retry_safe,
                allow=to_names(allow, "allow"),
                capabilities=to_names(capabilities, "capabilities"),
                budget=budget,
                open=self._is_open,
                timeout=timeout or 0,
                max_attempts=max_attempts,
                grace_period=grace_period,
            )
            await HandlerRuntime(self.client, lock, self._handlers, registration).run(ready)

    async def inbox(
        self, *, wait: float = 0, limit: int = 1000, peek: bool = False, unanswered: bool = False
    ) -> list[Message]:
        """Collect unread requests and answers, waiting up to `wait` seconds for the first."""
        request = calls.InboxCall(
            agent_name=self.name, timeout=wait, limit=limit, peek=peek, unanswered=unanswered
        )
        page = await self.client.call(request)
        self.client.ack_leases(page.leased)
        return page.messages

    def messages(self, *, wait: float | None = None) -> MessageStream:
        """Iterate over unread messages. Each counts as read once the loop body has finished.

        The iteration ends when none arrives for `wait` seconds, and by default never.
        """
        return MessageStream(self.client, self.name, wait)

    async def reply(
        self,
        message: Message | str,
        result: Any = None,
        *,
        error: str | None = None,
        attach: Sequence[FilePath] = (),
    ) -> Status:
        """Answer a collected message, or fail it with `error`."""
        request = calls.ReplyCall(**self._identify(message), result=encode_body(result))
        if error is not None:
            request.error = ErrorInfo.of(ConduitError(ErrorCode.HANDLER_FAILED, error))
        return await self.client.call(request, attach=to_paths(attach))

    async def progress(self, message: Message | str, text: str) -> None:
        """Show `text` to the waiting sender of `message`. It is not stored."""
        await self.client.call(calls.ProgressCall(**self._identify(message), text=text))

    async def request_input(
        self,
        text: str,
        choices: Sequence[str] = (),
        *,
        timeout: float | None = None,
        message: Message | str | None = None,
        approver: str = "",
    ) -> str:
        """Ask the sender of `message`, by default the request being handled, and return the reply.

        With `approver`, the agent at that address is asked instead.
        Raises `Unanswered` if the question fails or is cancelled, as it is after `timeout`.
        """
        if message is None and (work := current_request.get()):
            reference = work.get_reference()
        elif message := message or self._inherited_parent:
            reference = self._identify(message)
        else:
            cause = "request_input was called outside a handler."
            raise ConduitError(ErrorCode.USAGE, cause, hint="Pass the request, as message=.")
        choices = to_names(choices, "choices")
        status = await ask_question(
            self.client, reference, text, choices, timeout=timeout, approver=approver
        )
        if not status.ok:
            raise create_unanswered_error(status.to, status)
        answer: str = status.result
        return answer

    async def agents(self, *, capability: str = "") -> list[CardView]:
        return await self.client.call(calls.AgentsCall(capability=capability))

    async def card(self, address: str) -> CardView:
        return await self.client.get_card(address)

    async def tools(
        self,
        framework: Framework | None = None,
        *,
        capability: str = "",
        timeout: float | None = None,
    ) -> list[Any]:
        """Return a tool for each method of each teammate, as `framework`'s own tool type."""
        cards = await list_teammates(self.client, self.name, capability)
        return create_tools(cards, framework, partial(self.ask, timeout=timeout))

    async def register(
        self,
        *,
        agent_type: str | None = None,
        capabilities: Sequence[str] = (),
        metadata: Any = None,
        heartbeat: float = 0,
        notify_command: Sequence[str] | None = None,
        notify_url: str | None = None,
        notify_text: bool = False,
        no_notify: bool = False,
    ) -> CardView:
        """Publish a card for an agent that collects its own messages.

        `notify_command` or `notify_url` tells a person when a request waits, with the start of its
        text if `notify_text` is set. Without either, the present target stays, unless `no_notify`.
        """
        fields = build_notify_fields(
            notify_command, notify_url, include_text=notify_text, remove=no_notify
        )
        notify = fields.get("notify", UNSET)
        request = calls.RegisterCall(
            notify=calls.NotificationTarget(**notify) if notify else notify,
            name=await self._get_name(),
            description=self.description,
            agent_type=agent_type,
            capabilities=to_names(capabilities, "capabilities"),
            metadata=encode_body({} if metadata is None else metadata),
            heartbeat=heartbeat,
            open=self._is_open,
        )
        return await self.client.call(request)

    async def open(self, *, broker: str = "", topic: str = "", allow_anyone: bool = False) -> None:
        """Make `serve` and `register` accept unverified messages from plain MQTT peers too."""
        options = calls.OpenModeOptions(broker=broker, topic=topic, allow_anyone=allow_anyone)
        options.default_broker = os.environ.get("CONDUIT_BROKER", "")
        await self.client.call(calls.OpenExposeCall(name=await self._get_name(), open=options))
        self._is_open = True

    async def heartbeat(self) -> None:
        await self.client.call(calls.HeartbeatCall(name=await self._get_name()))

    async def unregister(self) -> None:
        """Remove this agent. Its unread requests fail."""
        await self.client.call(calls.UnregisterCall(name=await self._get_name()))

    async def _get_name(self) -> str:
        return self.name or (await self.client.call(calls.NodeCall())).node

    def _identify(self, message: Message | str) -> dict[str, Any]:
        """Return the fields by which a request refers to a received `message`."""
        if isinstance(message, str):
            return {"agent_name": self.name, "request_id": message}
        return {"agent_name": self.name, "request_id": message.request_id, "row_id": message.number}
