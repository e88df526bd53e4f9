"""Concurrent calls on the local socket, which are repeated in order after the node restarts."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Any

import msgspec
from msgspec import Raw

from conduit.api.requests import ReleaseCall, SocketCall
from conduit.client import startup
from conduit.client.encoding import encode_request
from conduit.client.retry import POLICY_FIELDS, RETRY_DELAY_SECONDS, RetryPolicy
from conduit.client.session import SocketLine, SocketSession
from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.platform.local_socket import attach_protocol

type Decoder[T] = Callable[[Raw], T]

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class _PendingCall(msgspec.Struct):
    """A call that has no response yet."""

    future: asyncio.Future[Any]
    line: bytes
    decode: Decoder[Any]
    started_at: float
    is_retriable: bool
    is_written: bool  # To the current session.
    policy: RetryPolicy | None = None  # Created only if the call cannot proceed at once.

    def get_policy(self) -> RetryPolicy:
        if self.policy is None:
            fields = _decode_fields(self.line)
            request = {k: msgspec.json.decode(fields[k]) for k in POLICY_FIELDS if k in fields}
            self.policy = RetryPolicy(request, self.started_at)
        return self.policy

    def get_current_line(self) -> bytes:
        """Return `line`, with its `timeout` reduced by the time that has passed."""
        timeout = self.get_policy().get_remaining_timeout(monotonic())
        if timeout is None:
            return self.line
        return msgspec.json.encode(_decode_fields(self.line) | {"timeout": timeout}) + b"\n"


class MultiplexedConnection:
    """Owns the current session and the pending calls. `NodeClient` is its typed interface."""

    def __init__(self, home: Home, on_events: Callable[[list[SocketLine]], None]) -> None:
        self.home = home
        self.session: SocketSession | None = None
        """The open session, if there is one."""
        self._on_events = on_events
        self._pending_calls: dict[str, _PendingCall] = {}
        self._call_ids = map(str, count())
        self._connect_lock = asyncio.Lock()
        self._recovery_task: asyncio.Task[None] | None = None

    def submit[T](
        self, request: SocketCall, decode: Decoder[T], *, retry: bool = True
    ) -> asyncio.Future[T]:
        """Assign `request.id`, send the request, and return a future of its decoded `data`.

        Without `retry`, the call belongs to the current session, and raises ConnectionError if
        there is none or it closes.
        """
        request.id = call_id = next(self._call_ids)
        line = encode_request(request)
        session = self.session
        if session is None and not retry:
            raise ConnectionResetError
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        call = _PendingCall(future, line, decode, monotonic(), retry, True)
        self._pending_calls[call_id] = call
        if session and not (retry and self._recovery_task):
            session.write(line)
        else:
            call.is_written = False  # It must not overtake the calls that await a retry.
            self._start_recovery()
        return future

    def abandon(self, future: asyncio.Future[Any]) -> None:
        """Release what a response leased, if its caller was cancelled just as it arrived."""
        if not future.cancel() and not future.cancelled() and not future.exception():
            self._release_response(future.result())

    def notify(self, request: SocketCall) -> None:
        """Send a request that has no response, if a session is open."""
        if self.session:
            self.session.write(encode_request(request))

    async def connect(self, *, start_stopped_node: bool = True) -> SocketSession | None:
        """Return the open session. Return None if the node is stopped and is to stay so."""
        async with self._connect_lock:
            if self.session is None:
                connect = startup.connect if start_stopped_node else startup.reconnect
                try:
                    connection = await asyncio.to_thread(connect, self.home)
                except OSError as error:
                    raise startup.create_start_error(error) from None
                if connection is None:
                    return None
                return await attach_protocol(connection, self._create_session)
            return self.session

    async def close(self) -> None:
        """Close the session, and fail the pending calls. A later call connects again."""
        if task := self._recovery_task:
            task.cancel()
            await asyncio.wait([task])
            self._recovery_task = None
        cause = "The connection was closed during the call, so its outcome is unknown."
        for call in list(self._pending_calls.values()):
            if not call.future.done():
                call.future.set_exception(ConduitError(ErrorCode.NODE_UNAVAILABLE, cause))
        self._pending_calls.clear()
        if self.session:
            await self.session.close()

    def _create_session(self) -> SocketSession:
        return SocketSession(self._handle_open, self._handle_lines, self._handle_close)

    def _handle_open(self, session: SocketSession) -> None:
        self.session = session

    def _handle_lines(self, lines: list[SocketLine]) -> None:
        events = []
        for line in lines:
            if line.type == "event":
                events.append(line)
                continue
            call = self._pending_calls.get(line.id)
            if call is None:
                continue
            if line.error:
                self._handle_error(line.id, call, ConduitError.from_json(line.error))
                continue
            del self._pending_calls[line.id]
            try:
                response = call.decode(line.data)
            except (ValueError, RecursionError) as error:
                self._release_response(_decode_leases(line.data))
                self._fail_call(line.id, call, _create_decoding_error(error))
                continue
            if call.future.done():
                self._release_response(response)
            else:
                call.future.set_result(response)
        if events:  # Callers resume only after this returns, so they still see events first.
            self._on_events(events)

    def _handle_error(self, call_id: str, call: _PendingCall, error: ConduitError) -> None:
        if call.policy and call.policy.is_transient(error):
            call.is_written = False
            self._start_recovery(RETRY_DELAY_SECONDS)
        else:
            self._fail_call(call_id, call, error)

    def _handle_close(self, session: SocketSession) -> None:
        if self.session is not session:
            return
        self.session = None
        for call_id, call in list(self._pending_calls.items()):
            if not call.is_retriable:
                self._fail_call(call_id, call, ConnectionResetError())
            elif call.is_written:
                call.is_written = False
                call.get_policy().record_failure(monotonic())
        if self._pending_calls:
            self._start_recovery(RETRY_DELAY_SECONDS)

    def _fail_call(self, call_id: str, call: _PendingCall, error: Exception) -> None:
        self._pending_calls.pop(call_id, None)
        if not call.future.done():
            call.future.set_exception(error)

    def _release_response(self, response: Any) -> None:
        if isinstance(response, dict):
            row_ids = response.get("leased")
        else:
            row_ids = getattr(response, "leased", None)
        if row_ids:
            self.notify(ReleaseCall(row_ids=row_ids, no_response=True, unseen=True))

    def _start_recovery(self, delay: float = 0) -> None:
        if self._recovery_task is None:
            self._recovery_task = asyncio.create_task(self._write_unwritten_calls(delay))

    async def _write_unwritten_calls(self, delay: float) -> None:
        """Connect, and write every call that awaits it, in the order of submission."""
        try:
            await asyncio.sleep(delay)
            while calls := self._get_unwritten_calls():
                policies = (call.get_policy() for call in calls.values())
                may_start = any(policy.may_start_stopped_node(monotonic()) for policy in policies)
                try:
                    await self.connect(start_stopped_node=may_start)
                except ConduitError as error:
                    for call_id, call in self._get_unwritten_calls().items():
                        failure = call.get_policy().convert_connect_error(error)
                        self._fail_call(call_id, call, failure)
                    return
                if self.session:
                    for call in self._get_unwritten_calls().values():
                        call.is_written = True
                        self.session.write(call.get_current_line())
                    return
                await asyncio.sleep(RETRY_DELAY_SECONDS)
        finally:
            self._recovery_task = None

    def _get_unwritten_calls(self) -> dict[str, _PendingCall]:
        """Return the calls to write, after dropping those that were cancelled or are exhausted."""
        calls = {}
        for call_id, call in list(self._pending_calls.items()):
            if call.is_written:
                continue
            policy = call.get_policy()
            if call.future.done() or policy.is_exhausted(monotonic()):
                self._fail_call(call_id, call, policy.create_unknown_outcome_error())
            else:
                calls[call_id] = call
        return calls


class _Leases(msgspec.Struct):
    """The `leased` field of any response's data."""

    leased: list[int] = []


def _decode_leases(data: Raw) -> _Leases | None:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(data, type=_Leases)
    return None


def _create_decoding_error(error: Exception) -> ConduitError:
    return ConduitError(
        ErrorCode.INTERNAL_ERROR, f"The node's response cannot be decoded: {error}."
    )
