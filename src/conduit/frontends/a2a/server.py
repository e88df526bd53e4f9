"""The A2A routes, for one agent at the root or for every agent under its name."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from hashlib import blake2b

import msgspec
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import ServerCallContextBuilder, create_jsonrpc_routes, create_rest_routes
from a2a.utils import errors
from a2a.utils.constants import VERSION_HEADER
from a2a.utils.error_handlers import build_rest_error_payload
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route

from conduit.bridges.a2a import parts
from conduit.bridges.a2a.agent_cards import CARD_PATHS
from conduit.client.node_client import NodeClient
from conduit.errors import ConduitError
from conduit.frontends.a2a import skills
from conduit.frontends.a2a.error_mapping import convert_error
from conduit.frontends.a2a.push_notifications import HostAndPort, PushNotifier
from conduit.frontends.a2a.request_handler import CallTarget, TeamRequestHandler
from conduit.frontends.a2a.task_service import TaskService
from conduit.frontends.http_server import LoopbackServer
from conduit.model.names import parse_name, quote_text

_CARD_HEADERS = {"Cache-Control": "private, max-age=30", "Vary": "Authorization"}
# Besides JSON: no type, and the one that `curl -d` sends by default.
_REQUEST_TYPES = {parts.JSON_TYPE, "application/a2a+json", "", "application/x-www-form-urlencoded"}


async def serve(
    server: LoopbackServer,
    agent_address: str,
    sender_name: str,
    on_ready: Callable[[], None],
    *,
    requires_token: bool,
    push_hosts: list[HostAndPort],
) -> None:
    """Serve `agent_address`, or every agent if that is empty, until SIGINT or SIGTERM."""
    logging.getLogger("a2a").setLevel(logging.CRITICAL)  # It logs a traceback for a bad request.
    async with NodeClient(exact_numbers=True) as client, AsyncExitStack() as cleanup:
        service = TaskService(client, parse_name(sender_name))
        await client.connect()
        cleanup.callback(asyncio.create_task(client.listen("roster")).cancel)
        if agent_address:
            agent_address = (await service.get_card(agent_address)).address
        notifier = PushNotifier(service, push_hosts) if push_hosts else None
        if notifier:
            cleanup.push_async_callback(notifier.close)
            notifier.resume()
        features = skills.ServerFeatures(requires_token, supports_push=bool(notifier))
        application = A2AApplication(service, agent_address, features)
        app = application.build_app(TeamRequestHandler(service, notifier, features))
        on_ready()
        await server.serve(app, public=application.is_public, on_shutdown=service.stop)


class A2AApplication(ServerCallContextBuilder):
    """Builds the routes, and the call context that the SDK passes to the request handler."""

    def __init__(
        self, service: TaskService, agent_address: str, features: skills.ServerFeatures
    ) -> None:
        self._service = service
        self._agent_address = agent_address
        self._features = features

    def build_app(self, handler: TeamRequestHandler) -> Starlette:
        rest_routes = create_rest_routes(handler, self, enable_v0_3_compat=True)
        routes: list[BaseRoute] = [
            *create_jsonrpc_routes(handler, "/", self, enable_v0_3_compat=True),
            *(Route(path, self._get_card) for path in CARD_PATHS),
            # The 0.3 clients disagree on the extended card's form, and this one has both.
            Route("/v1/card", self._get_card),
            Route("/files/{task}/{name}", self._get_file),
            # The SDK's mount is for tenants, and the card declares none.
            *(route for route in rest_routes if isinstance(route, Route)),
        ]
        if not self._agent_address:
            routes = [
                Mount("/{agent}", routes=routes),
                *create_jsonrpc_routes(handler, "/{agent}", self, enable_v0_3_compat=True),
                Route("/", self._list_agents),
            ]
        return Starlette(
            routes=routes,
            exception_handlers=dict.fromkeys((errors.A2AError, ConduitError), _render_error),
            max_body_size=parts.MAX_BODY_BYTES,
        )

    def is_public(self, path: str) -> bool:
        agent_path = path if self._agent_address else "/" + path[1:].partition("/")[2]
        return not self._features.requires_token or agent_path in CARD_PATHS

    def build(self, request: Request) -> ServerCallContext:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type not in _REQUEST_TYPES:
            raise errors.ContentTypeNotSupportedError(
                f"The Content-Type {quote_text(media_type)} is not supported. Use application/json."
            )
        version = request.headers.get(VERSION_HEADER) or request.query_params.get(VERSION_HEADER)
        if version and ".".join(version.split(".")[:2]) not in skills.PROTOCOL_VERSIONS:
            raise errors.VersionNotSupportedError(
                f"A2A version {quote_text(version)} is not supported. "
                f"Use {' or '.join(skills.PROTOCOL_VERSIONS)}."
            )
        is_legacy = not version or version.startswith("0.")
        target = CallTarget(*self._locate_agent(request), request, is_legacy)
        return ServerCallContext(state={"target": target, "headers": {VERSION_HEADER: version}})

    def _locate_agent(self, request: Request) -> tuple[str, str]:
        """Return the address and the URL of the agent that `request` is for."""
        origin = f"http://{request.headers['host']}"  # Its port may be that of an ssh tunnel.
        if self._agent_address:
            return self._agent_address, origin
        address = request.path_params["agent"]
        return address, f"{origin}/{address}"

    async def _get_card(self, request: Request) -> Response:
        address, url = self._locate_agent(request)
        if self._features.requires_token and not request.scope["has_token"]:
            card = skills.build_public_card(url, self._features)
        else:
            card = skills.build_full_card(
                await self._service.get_card(address), url, self._features
            )
        body = msgspec.json.encode(agent_card_to_dict(card), order="sorted")
        etag = f'"{blake2b(body, digest_size=12).hexdigest()}"'
        headers = _CARD_HEADERS | {"ETag": etag}
        if etag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(body, headers=headers, media_type=parts.JSON_TYPE)

    async def _get_file(self, request: Request) -> Response:
        address, _ = self._locate_agent(request)
        task_id, name = request.path_params["task"], request.path_params["name"]
        for file in (await self._service.get_task(address, task_id)).attachments:
            if file.name == name:
                media_type = parts.guess_media_type(name)
                return FileResponse(file.path, media_type=media_type, filename=name)
        raise errors.MethodNotFoundError("That task's answer has no such file.")

    async def _list_agents(self, request: Request) -> Response:
        addresses = [card.address for card in await self._service.list_cards() if not card.implied]
        origin = f"http://{request.headers['host']}"
        # The final slash matters to clients that resolve the card's path as a relative URL.
        return JSONResponse({address: f"{origin}/{address}/" for address in addresses})


async def _render_error(request: Request, error: Exception) -> Response:
    body = build_rest_error_payload(
        convert_error(error) if isinstance(error, ConduitError) else error
    )
    return JSONResponse(body, body["error"]["code"])
