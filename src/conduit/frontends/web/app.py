"""The page's routes, and the security headers of its static files."""

import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import Scope
from starlette.websockets import WebSocket

from conduit.client.node_client import NodeClient
from conduit.errors import ConduitError
from conduit.frontends.web.downloads import DOWNLOAD_PATH, DownloadRegistry
from conduit.frontends.web.operations import PageOperations
from conduit.frontends.web.proxy import WebSocketProxy
from conduit.frontends.web.uploads import UploadStore
from conduit.home import Home

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # Together, these two make every API that parses a string as markup throw.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_SECURITY_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class _PageFiles(StaticFiles):
    """Serves the static files with the security headers."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_SECURITY_HEADERS)
        return response


def is_public_path(path: str) -> bool:
    """Return whether `path` is served without the token, which a navigation cannot send.

    The static files hold no data, and a download URL holds a secret of its own.
    """
    return path in ("/", "/icon.svg") or path.startswith(("/js/", "/css/", DOWNLOAD_PATH))


def build_app(home: Home, agent_name: str, on_page_connected: Callable[[], None]) -> Starlette:
    """Return the application. It sends as `agent_name`, which defaults to the node's agent."""
    uploads, downloads = UploadStore(home), DownloadRegistry(home)

    @contextlib.asynccontextmanager
    async def delete_uploads_on_exit(app: Starlette) -> AsyncIterator[None]:
        with contextlib.closing(uploads):
            yield

    async def serve_socket(socket: WebSocket) -> None:
        on_page_connected()
        async with NodeClient(home, exact_numbers=True) as client:
            operations = PageOperations(client, agent_name, uploads, downloads)
            await WebSocketProxy(socket, client, operations).run()

    async def check_token(request: Request) -> Response:
        """Let the page detect an invalid token: browsers hide why a WebSocket was rejected."""
        return Response(status_code=204, headers={"Cache-Control": "no-store"})

    async def render_error(request: Request, error: Exception) -> Response:
        assert isinstance(error, ConduitError)
        return JSONResponse({"ok": False, "error": error.as_json()}, 400, _SECURITY_HEADERS)

    return Starlette(
        routes=[
            WebSocketRoute("/api/socket", serve_socket),
            Route("/api/token", check_token),
            Route("/api/uploads", uploads.receive_file, methods=["POST"]),
            Route(DOWNLOAD_PATH + "{ticket}", downloads.serve_file),
            Mount("/", _PageFiles(directory=Path(__file__).with_name("static"), html=True)),
        ],
        exception_handlers={ConduitError: render_error},
        lifespan=delete_uploads_on_exit,
    )
