"""A2A calls to one outside agent. Each raises one of the classes in `call_errors`."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace

import httpx
import msgspec
from a2a import types as a2a
from a2a.client import Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from google.protobuf.json_format import ParseError

from conduit.bridges.a2a import agent_cards
from conduit.bridges.a2a.call_errors import AgentRejectedError, NotAcceptedError, classify_error
from conduit.bridges.a2a.http_transport import AgentTransport
from conduit.bridges.a2a.parts import BINDINGS
from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import get_retry_delay

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]*)?")
_CALL_TIMEOUT_SECONDS = 20.0
# An agent that responds with a message, and creates no task, is silent until its work is done.
_HTTP_TIMEOUT = httpx.Timeout(3600, connect=10)


class RemoteAgent:
    """The client of one outside agent. `fetch_card` must succeed before any other call.

    If `token_header` is set, `token` is sent in that header, whatever the card says.
    """

    _polling_client: Client
    _streaming_client: Client

    def __init__(self, url: str, token: str, token_header: str) -> None:
        self.url = agent_cards.parse_agent_url(url)
        self.supports_streaming = False
        self._card_urls = agent_cards.list_card_urls(self.url)
        self._token = token
        self._token_header = token_header
        self._auth_headers = (
            {token_header: token} if token_header else agent_cards.build_bearer_headers(token)
        )
        self._transport = AgentTransport()
        self._http = httpx.AsyncClient(
            headers={"Accept-Encoding": "identity"},
            auth=self._add_auth_headers,
            timeout=_HTTP_TIMEOUT,
            transport=self._transport,
        )

    def _add_auth_headers(self, request: httpx.Request) -> httpx.Request:
        request.headers.update(self._auth_headers)
        return request

    def get_retry_after(self) -> float:
        """Return the seconds for which the agent has asked not to be called."""
        return self._transport.get_retry_after()

    async def wait_before_retry(self, error: ConduitError, backoff: Iterator[float]) -> None:
        await asyncio.sleep(get_retry_delay(error, backoff))
        while delay := self.get_retry_after():
            await asyncio.sleep(delay)

    async def fetch_card(self) -> a2a.AgentCard:
        """Fetch the card, configure later calls from it, and return its most detailed form."""
        async with self._guard_call():
            card = await self._find_card()
        if not self._token_header:
            self._auth_headers = agent_cards.build_auth_headers(card, self._token, self.url)
        agent_cards.check_required_extensions(card, self.url)
        agent_cards.restrict_interfaces(card, self.url)
        config = ClientConfig(httpx_client=self._http, supported_protocol_bindings=list(BINDINGS))
        try:
            # A send returns at once, so that the task's id is stored long before its work ends.
            polling_config = replace(config, streaming=False, polling=True)
            self._polling_client = ClientFactory(polling_config).create(card)
            self._streaming_client = ClientFactory(config).create(card)
        except ValueError:
            raise NotAcceptedError(
                ErrorCode.NOT_SUPPORTED, f"{self.url} offers neither JSON-RPC nor HTTP+JSON."
            ) from None
        self.supports_streaming = card.capabilities.streaming
        if card.capabilities.extended_agent_card and self._token:
            with suppress(AgentRejectedError):
                async with self._guard_call():
                    request = a2a.GetExtendedAgentCardRequest()
                    return await self._polling_client.get_extended_agent_card(request)
        return card

    async def _find_card(self) -> a2a.AgentCard:
        responses = []
        for card_url in self._card_urls:
            responses.append(response := await self._http.get(card_url))
            if response.status_code in (429, 503):
                response.raise_for_status()
            with suppress(ValueError, RecursionError, ParseError):
                card = parse_agent_card(msgspec.json.decode(response.content))
                if response.is_success and card.supported_interfaces:
                    self._card_urls = list(dict.fromkeys([card_url, *self._card_urls]))
                    return card
        for response in responses:
            if response.status_code in (401, 403):
                response.raise_for_status()
        raise NotAcceptedError(
            ErrorCode.AGENT_UNREACHABLE,
            f"There is no valid agent card at {self._card_urls[0]} "
            f"(HTTP {responses[0].status_code}).",
            hint="Check that the agent is running, or give the URL of its card.",
        )

    async def send_message(self, message: a2a.Message, traceparent: str) -> a2a.Task | a2a.Message:
        request = a2a.SendMessageRequest(message=message)
        headers = {"traceparent": traceparent} if _TRACEPARENT.fullmatch(traceparent) else None
        context = ClientCallContext(service_parameters=headers)
        async with self._guard_call(timeout=None):
            events = self._polling_client.send_message(request, context=context)
            [response] = [event async for event in events]
            return response.task if response.HasField("task") else response.message

    async def get_task(self, task_id: str) -> a2a.Task:
        async with self._guard_call():
            return await self._polling_client.get_task(a2a.GetTaskRequest(id=task_id))

    async def cancel_task(self, task_id: str) -> None:
        async with self._guard_call():
            await self._polling_client.cancel_task(a2a.CancelTaskRequest(id=task_id))

    async def iter_task_events(self, task_id: str) -> AsyncGenerator[a2a.StreamResponse]:
        stream = self._streaming_client.subscribe(a2a.SubscribeToTaskRequest(id=task_id))
        async with self._guard_call(timeout=None), aclosing(stream) as events:  # type: ignore[type-var]
            async for event in events:
                yield event

    @asynccontextmanager
    async def _guard_call(
        self, timeout: float | None = _CALL_TIMEOUT_SECONDS
    ) -> AsyncIterator[None]:
        """Apply `timeout` to the block, and classify its exceptions."""
        try:
            async with asyncio.timeout(timeout):
                yield
        except ConduitError:
            raise
        except Exception as error:  # The SDK raises arbitrary types on a malformed response.
            raise classify_error(error, self.url) from None
