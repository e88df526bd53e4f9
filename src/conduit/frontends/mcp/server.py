"""The MCP server on stdio, for both protocol generations. It announces roster changes."""

import asyncio
import os
from collections.abc import Coroutine
from contextlib import suppress
from itertools import count
from typing import Any

from mcp import types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from conduit import __version__
from conduit.api import requests as calls
from conduit.client.node_client import Follower, NodeClient
from conduit.errors import ConduitError
from conduit.frontends.mcp import definitions
from conduit.frontends.mcp.acknowledgement import AcknowledgingStdout
from conduit.frontends.mcp.arguments import normalize_arguments
from conduit.frontends.mcp.identity import IdentityResolver
from conduit.frontends.mcp.rendering import format_error
from conduit.frontends.mcp.tools import ToolHandlers, ToolResult
from conduit.hosts.hermes import CONTEXT_ARGUMENT
from conduit.hosts.output_limit import truncate_text
from conduit.hosts.session import find_mcp_session
from conduit.model.tracing import TRACEPARENT_VARIABLE
from conduit.platform.signals import add_stop_handler, exit_with_signal
from conduit.presentation import formatting, prompts
from conduit.presentation.prompts import Json

type RequestContext = ServerRequestContext[Any, Any]

_CLOSE_TIMEOUT_SECONDS = 1.0
_ROSTER_DEBOUNCE_SECONDS = 0.2  # Cards change in bursts, and each notification causes a listing.


class McpServer:
    """Serves one host. With no `fixed_name`, each call is made as the calling session's agent."""

    def __init__(self, fixed_name: str) -> None:
        session = find_mcp_session()  # This can set CONDUIT_HOME, so it precedes the client.
        self._client = NodeClient(exact_numbers=True)
        self._identities = IdentityResolver(self._client, session, fixed_name)
        self._stdout = AcknowledgingStdout(self._client)
        self._tasks: set[asyncio.Task[None]] = set()
        self._subscriptions = InMemorySubscriptionBus()
        self._legacy_session: ServerSession | None = None
        self._roster_fingerprint: str | None = None
        self._roster_changed = asyncio.Event()

    async def run(self) -> None:
        server: Server[Any] = Server(
            "conduit",
            version=__version__,
            instructions=definitions.INSTRUCTIONS,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(self._subscriptions),
        )
        options = server.create_initialization_options(NotificationOptions(tools_changed=True))
        async with stdio_server(stdout=self._stdout) as (reader, writer):
            await server.run(reader, writer, options)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                await self._client.close()

    async def _list_tools(self, context: RequestContext, _: object) -> types.ListToolsResult:
        cards: list[Json] = []
        with suppress(ConduitError):  # The first tool call reports the same error.
            await self._prepare_request(context)
            if not self._identities.needs_session_key:
                await self._identities.resolve({})
            cards = await self._list_other_agents()
        self._roster_fingerprint = prompts.compute_fingerprint(cards)
        addresses = [card["address"] for card in cards]
        return types.ListToolsResult(tools=definitions.define_tools(addresses))

    async def _call_tool(
        self, context: RequestContext, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            arguments = dict(call.arguments or {})
            hermes_context = arguments.pop(CONTEXT_ARGUMENT, None)
            arguments = normalize_arguments(call.name, arguments)
            await self._prepare_request(context)
            metadata = dict(context.meta or {})
            identity = await self._identities.resolve(metadata, hermes_context)
            traceparent = str(
                metadata.get("traceparent") or os.environ.get(TRACEPARENT_VARIABLE, "")
            )
            handlers = ToolHandlers(
                self._client, identity, self._create_follower(context), traceparent
            )
            result = await getattr(handlers, call.name)(**arguments)
        except ConduitError as error:
            result = ToolResult(format_error(error), is_error=True)
        if result.leased_row_ids:
            self._stdout.acknowledge_after_write(context.request_id, result.leased_row_ids)
        text = truncate_text(result.text, definitions.MAX_RESULT_CHARACTERS, self._client.home)
        content = types.TextContent(type="text", text=text)
        return types.CallToolResult(content=[content], is_error=result.is_error)

    async def _prepare_request(self, context: RequestContext) -> None:
        """Record how to notify the host, and on the first request subscribe to the roster."""
        if context.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            self._legacy_session = context.session
        listeners = self._client.listeners
        if not listeners:
            await self._client.connect(start_stopped_node=True)
        if not listeners:  # A concurrent request may have subscribed during the connect.
            listeners["roster"] = lambda _: self._roster_changed.set()
            listeners["connected"] = self._on_connected
            self._start_task(self._client.listen("roster"))
            self._start_task(self._watch_roster())

    def _on_connected(self, _: Json) -> None:
        self._start_task(self._identities.reattach())
        self._roster_changed.set()

    async def _list_other_agents(self, *, retry: bool = True) -> list[Json]:
        cards = await self._client.call_json(calls.AgentsCall(), retry=retry)
        own_names = self._identities.list_names()
        return [card for card in cards if card["name"] not in own_names or card["unread"] is None]

    async def _watch_roster(self) -> None:
        while await self._roster_changed.wait():
            self._roster_changed.clear()
            with suppress(ConduitError, ConnectionError):
                fingerprint = prompts.compute_fingerprint(
                    await self._list_other_agents(retry=False)
                )
                previous, self._roster_fingerprint = self._roster_fingerprint, fingerprint
                if previous not in (None, fingerprint):
                    await self._subscriptions.publish(ToolsListChanged())
                    if self._legacy_session:
                        await self._legacy_session.send_tool_list_changed()
                await self._identities.refresh()
            await asyncio.sleep(_ROSTER_DEBOUNCE_SECONDS)

    def _create_follower(self, context: RequestContext) -> Follower | None:
        """Return a callback that forwards states and progress, if the host asked for them."""
        if (context.meta or {}).get("progress_token") is None:
            return None
        step_numbers = count(1)

        def forward_event(name: str, data: Json) -> None:
            text = (
                formatting.describe_status(data) if name == "status" else data.get("text", "files")
            )
            line = formatting.format_one_line(text)
            self._start_task(context.session.report_progress(next(step_numbers), None, line))

        return forward_event

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        async def run_task() -> None:
            with suppress(ConduitError, ConnectionError):  # The next tool call reports it.
                await coroutine

        self._tasks.add(task := asyncio.create_task(run_task()))
        task.add_done_callback(self._tasks.discard)


async def serve_stdio(fixed_name: str) -> None:
    """Serve until the host closes stdin or sends a signal."""
    server, loop = McpServer(fixed_name), asyncio.get_running_loop()
    received_signal: asyncio.Future[int] = loop.create_future()

    def on_signal(number: int) -> None:
        if not received_signal.done():
            received_signal.set_result(number)

    add_stop_handler(on_signal)
    server_task = asyncio.create_task(server.run())
    futures: list[asyncio.Future[Any]] = [server_task, received_signal]
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    await server.close()
    if received_signal.done():
        # The thread that reads stdin cannot be cancelled, so a normal exit would block.
        exit_with_signal(received_signal.result())
    with suppress(ConnectionError):  # The host closed stdout.
        server_task.result()
