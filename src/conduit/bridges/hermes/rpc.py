"""JSON-RPC over one WebSocket connection to a gateway."""

import asyncio
import itertools
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.protocol import State
from websockets.typing import Subprotocol

from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import classify_connect_error
from conduit.links.tls import create_client_context

CALL_TIMEOUT_SECONDS = 60.0
METHOD_NOT_FOUND = -32601

TRANSIENT_REASONS = frozenset(
    {
        "not_found",
        "queue_full",
        "runtime_coordination_required",
        "runtime_draining",
        "runtime_retired",
        "session_busy",
        "stale_epoch",
        "stale_generation",
        "storage_unavailable",
    }
)
"""Rejections that describe the gateway's state. The identical call can succeed later."""

_READY_TIMEOUT_SECONDS = 15.0
_PING_TIMEOUT_SECONDS = 60.0  # Disconnecting from a busy gateway would lose its running turns.
_MAX_FRAME_BYTES = 64 * 1024 * 1024  # `session.resume` returns the chat's whole history.

# websockets logs the request line and headers, which contain the credential.
_NULL_LOGGER = logging.Logger("hermes-socket", level=logging.CRITICAL + 1)


class CallRejectedError(ConduitError):
    """The gateway responded to a call with a JSON-RPC error."""

    def __init__(self, rpc_code: int, message: str, reason: str) -> None:
        self.is_transient = reason in TRANSIENT_REASONS
        code = ErrorCode.GATEWAY_UNREACHABLE if self.is_transient else ErrorCode.GATEWAY_ERROR
        super().__init__(code, f"Hermes said: {message}")
        self.rpc_code = rpc_code
        self.reason = reason


class CallNotSentError(ConduitError):
    """The connection was already closed, so the gateway did not receive the call."""

    def __init__(self) -> None:
        super().__init__(ErrorCode.GATEWAY_UNREACHABLE, "The connection to the gateway is closed.")


class NoResponseError(ConduitError):
    """The call was sent and no response arrived, so its effect is unknown."""

    def __init__(self, cause: str = "The connection to the gateway was lost.") -> None:
        super().__init__(ErrorCode.GATEWAY_UNREACHABLE, cause)


class GatewayEvent(msgspec.Struct):
    """The params of an `event` notification."""

    type: str = ""
    session_id: str | None = None
    payload: Any = None


class _RpcErrorObject(msgspec.Struct):
    """The `error` member of a JSON-RPC response."""

    code: int = 0
    message: str = ""
    data: Any = None


class _RpcFrame(msgspec.Struct):
    """A JSON-RPC response or notification from the gateway."""

    id: int | str | None = None
    method: str = ""
    params: GatewayEvent | None = None
    result: Any = None
    error: _RpcErrorObject | None = None


class RpcConnection:
    """Matches responses to calls by id, and passes events to listeners."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._listeners: list[Callable[[GatewayEvent], None]] = []
        self._call_ids = itertools.count(1)
        self._responses: dict[int | str | None, asyncio.Future[_RpcFrame]] = {}
        self._features: asyncio.Future[dict[str, Any]] = asyncio.Future()
        self._reader = asyncio.create_task(self._read_frames())

    @classmethod
    async def open(
        cls, url: str, label: str, auth_error: ConduitError, subprotocols: Sequence[str] = ()
    ) -> Self:
        """Connect, and wait for `gateway.ready`.

        `url` and `subprotocols` may contain a credential, so errors name only `label`. HTTP 401 and
        403 raise `auth_error`.
        """
        try:
            socket = await connect(
                url,
                subprotocols=[Subprotocol(name) for name in subprotocols] or None,
                ssl=create_client_context() if url.startswith("wss:") else None,
                proxy=None,
                compression=None,
                max_size=_MAX_FRAME_BYTES,
                ping_timeout=_PING_TIMEOUT_SECONDS,
                close_timeout=1,
                logger=_NULL_LOGGER,
            )
        except InvalidStatus as error:
            status = error.response.status_code
            if status in (401, 403):
                raise auth_error from None
            if status == 503:
                cause = f"The Hermes gateway at {label} is starting or stopping (HTTP 503)."
                raise ConduitError(ErrorCode.GATEWAY_UNREACHABLE, cause) from None
            raise classify_connect_error(error, f"the Hermes gateway at {label}") from None
        except (OSError, WebSocketException) as error:
            raise classify_connect_error(error, f"the Hermes gateway at {label}") from None
        connection = cls(socket)
        try:
            await connection.wait_for(connection._features, _READY_TIMEOUT_SECONDS)
        except BaseException:
            await connection.close()
            raise
        return connection

    @property
    def is_open(self) -> bool:
        return self._socket.state is State.OPEN

    def has_feature(self, name: str) -> bool:
        """Whether the payload of `gateway.ready` sets the flag `name`."""
        return bool(self._features.result().get(name))

    def add_listener(self, listener: Callable[[GatewayEvent], None]) -> None:
        self._listeners.append(listener)

    def remove_listener(self, listener: Callable[[GatewayEvent], None]) -> None:
        self._listeners.remove(listener)

    def add_close_callback(self, callback: Callable[[], None]) -> None:
        self._reader.add_done_callback(lambda _: callback())

    async def close(self) -> None:
        await self._socket.close()
        await asyncio.wait([self._reader])

    async def call(
        self, method: str, params: dict[str, Any], timeout: float = CALL_TIMEOUT_SECONDS
    ) -> dict[str, Any]:
        """Return the result, or raise one of this module's three errors."""
        if not self.is_open:
            raise CallNotSentError
        call_id = next(self._call_ids)
        self._responses[call_id] = response = asyncio.get_running_loop().create_future()
        request = {"jsonrpc": "2.0", "id": call_id, "method": method, "params": params}
        try:
            await self._socket.send(json.dumps(request))
            await self.wait_for(response, timeout)
        except ConnectionClosed:
            raise NoResponseError from None
        finally:
            del self._responses[call_id]
        frame = response.result()
        if error := frame.error:
            reason = error.data.get("reason") if isinstance(error.data, dict) else None
            raise CallRejectedError(error.code, error.message, str(reason or ""))
        return frame.result if isinstance(frame.result, dict) else {}

    async def wait_for(self, future: asyncio.Future[Any], timeout: float) -> None:
        """Wait for `future`, which a frame resolves. Raise on disconnection or after `timeout`."""
        futures = [future, self._reader]
        await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if future.done():
            return
        if self._reader.done():
            raise NoResponseError
        raise NoResponseError(f"The gateway did not respond within {timeout:g} s.")

    async def _read_frames(self) -> None:
        try:
            async for data in self._socket:
                self._dispatch_frame(data)
        except ConnectionClosed:
            pass

    def _dispatch_frame(self, data: str | bytes) -> None:
        try:
            # A model can emit a lone surrogate, which JSON can encode and UTF-8 cannot.
            encoded = json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace")
            frame = msgspec.json.decode(encoded, type=_RpcFrame)
        except ValueError, RecursionError:
            return  # Frames of unknown shape are ignored, like events of unknown type.
        if frame.method == "event" and (event := frame.params):
            if event.type == "gateway.ready" and not self._features.done():
                self._features.set_result(event.payload if isinstance(event.payload, dict) else {})
            for listener in self._listeners:
                listener(event)
        elif not frame.method and (future := self._responses.get(frame.id)) and not future.done():
            future.set_result(frame)
