"""A token-protected loopback HTTP server, shared by the web and A2A front ends.

Binding to loopback is not sufficient: other users can reach it, and so can any page in a browser.
"""

import contextlib
import secrets
import socket
from collections.abc import Callable, Iterator

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from conduit.errors import ConduitError, ErrorCode
from conduit.platform.signals import handle_termination

_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_TOKEN_SUBPROTOCOL_PREFIX = "token."  # A browser's WebSocket can set no other header.
_SHUTDOWN_TIMEOUT_SECONDS = 2


class LoopbackServer:
    """The constructor binds the port, so `url` can be printed before `serve` runs."""

    def __init__(self, port: int = 0, token: str = "") -> None:
        self._socket = _open_listener(port)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self.token = token or secrets.token_urlsafe(32)

    async def serve(
        self,
        app: ASGIApp,
        *,
        public: Callable[[str], bool],
        on_shutdown: Callable[[], None] = lambda: None,
    ) -> None:
        """Serve until SIGINT or SIGTERM. Every path needs the token, unless `public` admits it.

        `on_shutdown` is called first on a stop, to end the requests that are still waiting.
        """
        config = uvicorn.Config(
            _AccessGuard(app, self.token, public),
            interface="asgi3",
            ws="websockets-sansio",
            ws_per_message_deflate=False,
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        with self._socket:
            await _StoppableServer(config, on_shutdown).serve([self._socket])


class _StoppableServer(uvicorn.Server):
    """A uvicorn server for which a signal is a normal stop."""

    def __init__(self, config: uvicorn.Config, on_shutdown: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_shutdown = on_shutdown

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_shutdown()
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike the base method, do not raise the signal again after the shutdown."""
        with handle_termination(self.handle_exit):
            yield


def _open_listener(port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise ConduitError(
            ErrorCode.USAGE, f"{port} is not a port.", hint="Give --port from 0 to 65535."
        )
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise ConduitError(
            ErrorCode.PORT_UNAVAILABLE,
            f"Cannot listen on port {port}: {cause}.",
            hint="Choose another port, or give --port 0 for any free one.",
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit it.
    return listener


class _AccessGuard:
    """ASGI middleware that checks the Host and Origin headers and the token."""

    def __init__(self, app: ASGIApp, token: str, public: Callable[[str], bool]) -> None:
        self._app = app
        self._token = token.encode()
        self._is_public = public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = None if scope["type"] == "lifespan" else self._check_access(scope)
        if rejection is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # Before the handshake, this is a 403.
        else:
            await rejection(scope, receive, send)

    def _check_access(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        # Any port is accepted, since the user may have forwarded this one with ssh.
        if host not in _LOOPBACK_NAMES and host.rpartition(":")[0] not in _LOOPBACK_NAMES:
            return _build_rejection(
                403, "This server accepts only the hosts 127.0.0.1 and localhost."
            )
        if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
            return _build_rejection(403, "This server accepts no cross-origin requests.")
        scope["has_token"] = self._has_token(scope, headers)  # Read by public paths too.
        if scope["has_token"] or self._is_public(scope["path"]):
            return None
        hint = "Send the token that was printed at the start, as: Authorization: Bearer TOKEN"
        return _build_rejection(401, hint, {"WWW-Authenticate": "Bearer"})

    def _has_token(self, scope: Scope, headers: Headers) -> bool:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        candidates = [credentials.strip()] if scheme.lower() == "bearer" else []
        candidates += [
            name.removeprefix(_TOKEN_SUBPROTOCOL_PREFIX) for name in scope.get("subprotocols", ())
        ]
        return any(secrets.compare_digest(token.encode(), self._token) for token in candidates)


def _build_rejection(
    status: int, message: str, headers: dict[str, str] | None = None
) -> JSONResponse:
    error = ConduitError(ErrorCode.NOT_ALLOWED, message)
    return JSONResponse({"ok": False, "error": error.as_json()}, status, headers)
