"""One client of the local socket, and its calls. Output is written only after its commit."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from types import CoroutineType
from typing import Any

from conduit import __version__
from conduit.api.framing import Event, Response
from conduit.api.requests import AgentCall
from conduit.errors import ConduitError, ErrorCode, Example, StorageError
from conduit.model.names import parse_name
from conduit.node.hooks import GREETING_FIELDS
from conduit.node.line_stream import AfterWrite, ChunkedLine, LineStream, encoder
from conduit.node.operation_table import (
    DEFERRED,
    OPERATIONS,
    explain_bad_request,
    get_request_decoder,
)
from conduit.node.runtime import Runtime
from conduit.node.waiters import Waiter

_MAX_OPEN_CALLS = 50_000
_MAX_QUEUED_EVENTS = 20_000
_MAX_BATCH_SECONDS = 0.02  # Responses that took longer to build may be large, and never be read.
_BATCH_CHECK_INTERVAL = 8
_LARGE_LINE_BYTES = 32 * 1024


class Call:
    """One request, from its line to its response."""

    __slots__ = (
        "commit_count",
        "connection",
        "ends_at_eof",
        "id",
        "runtime",
        "seq",
        "task",
        "waiter",
    )

    def __init__(
        self, connection: ClientConnection, runtime: Runtime, call_id: Any, seq: int
    ) -> None:
        self.connection = connection
        self.runtime = runtime
        self.id: str = call_id if type(call_id) is str else "?"
        self.seq = seq
        self.commit_count = runtime.storage.commit_count
        self.task: asyncio.Task[None] | None = None
        self.ends_at_eof = False
        """Whether `task` is abandoned once the client stops writing, as it does on Ctrl-C."""
        self.waiter: Waiter | None = None
        """Finishing it makes a waiting call respond with what is known so far."""

    @property
    def is_open(self) -> bool:
        """Whether the client is still there, and has had no response."""
        return self.connection.is_awaiting(self)

    def get_agent(self, request: AgentCall) -> str:
        """Return the local agent on whose behalf `request` is made."""
        return (
            parse_name(request.agent_name) if request.agent_name else self.runtime.engine.node_name
        )

    def respond(self, data: Any) -> None:
        self.connection.finish_call(self, Response(self.id, self.seq, "ok", data))

    def respond_with_list(self, pages: Iterator[list[Any]]) -> None:
        """Respond with the concatenation of `pages`, each built when it can be written."""
        self.connection.finish_call(self, ChunkedLine(self._encode_pages(pages)))

    def fail(self, error: ConduitError) -> None:
        self.connection.finish_call(self, self.create_error_response(error))

    def create_error_response(self, error: ConduitError) -> Response:
        return Response(self.id, self.seq, "error", error=error.as_json())

    def _encode_pages(self, pages: Iterator[list[Any]]) -> Iterator[bytes]:
        prefix = encoder.encode(Response(self.id, self.seq, "ok", [])).removesuffix(b"]}")
        separator = b""
        for page in filter(None, pages):
            yield b"".join((prefix, separator, memoryview(encoder.encode(page))[1:-1]))
            prefix, separator = b"", b","
        yield prefix + b"]}\n"


class ClientConnection(LineStream):
    """Runs the client's requests in batches, each of which shares one commit."""

    def __init__(self, get_runtime: Callable[[], Runtime]) -> None:
        super().__init__()
        self._get_runtime = get_runtime
        self.on_close: list[Callable[[], None]] = []
        self._open_calls: set[Call] = set()
        self._finished_calls: list[Call] = []  # Their responses are in `_uncommitted`.
        self._uncommitted: list[Any] = []
        self._is_flush_requested = False
        self._line_count = 0
        self._batch_size = 0  # The requests since the last commit.
        self._batch_deadline = 0.0
        self._blocking_call: Call | None = None

    @property
    def has_closed_cleanly(self) -> bool:
        """Whether every line that the client ever wrote has been handled."""
        return self.is_at_eof and not self.lines

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        greeting = GREETING_FIELDS | {
            "version": __version__,
            "node": self._get_runtime().engine.node_name,
        }
        self.output.append({"type": "connected", "id": "server", "seq": 0, "data": greeting})
        self.write_output()

    def connection_lost(self, exc: Exception | None) -> None:
        self.output.clear()
        calls, self._open_calls = self._open_calls, set()
        self._expire_calls(calls)
        for call in calls:
            if call.task:
                call.task.cancel()
        for callback in self.on_close:
            callback()
        self.lines.clear()
        runtime = self._get_runtime()
        runtime.scheduler.call_guarded(runtime.engine.release_leases, self)

    def call_on_close(self, runtime: Runtime, callback: Callable[[], object]) -> None:
        """Undo something when the client leaves, unless `runtime` has closed by then."""
        self.on_close.append(lambda: runtime.scheduler.call_guarded(callback))

    # Input

    def handle_lines(self) -> None:
        """Run requests, but no faster than the client reads the responses."""
        runtime, lines = self._get_runtime(), self.lines
        while lines and not (self.is_write_blocked or self._blocking_call):
            if not self._batch_size:
                self._batch_deadline = time.monotonic() + _MAX_BATCH_SECONDS
            elif self._is_batch_over(runtime):
                break  # The next flush continues from here.
            self._batch_size += 1
            self._line_count += 1
            self._handle_line(runtime, lines.popleft())
        if not self.is_at_eof:
            self.update_reading(is_stalled=self.is_write_blocked or bool(self._blocking_call))
        elif not (lines or self._blocking_call):
            self._expire_calls(self._open_calls)
            if not any(c.task and not (c.waiter or c.ends_at_eof) for c in self._open_calls):
                self.after_write(self.close)
        if self._batch_size:
            self.request_flush()

    def handle_overlong_line(self) -> None:
        error = ConduitError(
            ErrorCode.TOO_LARGE,
            "A request may be 10 MiB.",
            hint="Send large data as a file.",
            example=Example("send", to="AGENT", attach="FILE"),
        )
        self._open_call(self._get_runtime(), None).fail(error)
        self.after_write(self.close)

    def block_input(self, call: Call) -> None:
        """Read no further request until `call` has finished, or `unblock_input` is called."""
        self._blocking_call = call

    def unblock_input(self, call: Call) -> None:
        if self._blocking_call is call:
            self._blocking_call = None
            self.request_flush()

    def _is_batch_over(self, runtime: Runtime) -> bool:
        if self._batch_size % _BATCH_CHECK_INTERVAL and len(self.lines[0]) < _LARGE_LINE_BYTES:
            return False
        # A small remainder would cost a commit and a frame of its own, at every later hop too.
        has_large_remainder = 2 * len(self.lines) >= self._batch_size
        return time.monotonic() > self._batch_deadline or (
            has_large_remainder and runtime.is_batch_full(self._batch_size)
        )

    def _open_call(self, runtime: Runtime, call_id: Any) -> Call:
        call = Call(self, runtime, call_id, self._line_count)
        self._open_calls.add(call)
        return call

    def _handle_line(self, runtime: Runtime, line: bytes) -> None:
        try:
            request = get_request_decoder()(line)
        except (ValueError, RecursionError) as error:
            if line.strip():
                call_id, refusal = explain_bad_request(line, error)
                self._open_call(runtime, call_id).fail(refusal)
            return
        if runtime.is_restarting and OPERATIONS[type(request)].requires_storage:
            self.abort(None)
            return
        call, operation = self._open_call(runtime, request.id), OPERATIONS[type(request)]
        try:
            if runtime.error and operation.requires_storage:
                raise runtime.error.with_traceback(None)
            if len(self._open_calls) > _MAX_OPEN_CALLS:
                raise ConduitError(ErrorCode.TOO_LARGE, "Too many calls wait on this connection.")
            result = operation.run(call, request)
        except Exception as error:
            self._handle_exception(call, error)
            return
        if type(result) is CoroutineType:
            call.task = runtime.scheduler.spawn(self._await_result(call, result))
            call.task.add_done_callback(lambda _: result.close())  # It may never have started.
        elif result is not DEFERRED:
            call.respond(result)
        if operation.is_ordered and call in self._open_calls:
            self.block_input(call)

    async def _await_result(self, call: Call, coroutine: Coroutine[Any, Any, Any]) -> None:
        try:
            result = await coroutine
        except Exception as error:
            self._handle_exception(call, error)
        else:
            if result is not DEFERRED:
                call.respond(result)
        if self.is_at_eof:
            self.handle_lines()

    def _handle_exception(self, call: Call, error: Exception) -> None:
        if isinstance(error, ConduitError):
            call.fail(error)
        elif isinstance(error, OverflowError):
            call.fail(
                ConduitError(ErrorCode.INVALID_REQUEST, "Bad request: a number is too large.")
            )
        else:
            if not isinstance(error, StorageError):
                cause = f"The node met a bug, and {call.runtime.home.log} has the details."
                bug = ConduitError(ErrorCode.INTERNAL_ERROR, cause, hint="Please report it.")
                self._open_calls.discard(call)
                self.output.append(call.create_error_response(bug))
                self.unblock_input(call)
                self.request_flush()
            call.runtime.scheduler.handle_exception(error)

    def _expire_calls(self, calls: set[Call]) -> None:
        for call in sorted(calls, key=lambda call: call.seq):
            if call.waiter:
                call.runtime.scheduler.call_guarded(call.runtime.waiters.finish, call.waiter)

    # Output

    def is_awaiting(self, call: Call) -> bool:
        return call in self._open_calls

    def finish_call(self, call: Call, line: object | None) -> None:
        """End `call`, with `line` as its response. None is for a call that gets no response."""
        if call in self._open_calls:
            self._open_calls.remove(call)
            if line is not None:
                self._finished_calls.append(call)
                self.send_line(line)
            if self._blocking_call is call:
                self.unblock_input(call)

    def send_line(self, line: object) -> None:
        self._uncommitted.append(line)
        if not self._is_flush_requested:
            self.request_flush()

    def send_event(self, name: str, data: object) -> None:
        if len(self.output) > _MAX_QUEUED_EVENTS:
            self.transport.abort()  # The client has stopped reading. It resynchronizes on return.
        else:
            self.send_line(Event(name, data))

    def after_write(self, callback: Callable[[], None]) -> None:
        """Call `callback` once all the output so far is in the kernel's hands, if it ever is."""
        self.send_line(AfterWrite(callback))

    def request_flush(self) -> None:
        if not self._is_flush_requested:
            self._is_flush_requested = True
            scheduler = self._get_runtime().scheduler
            if scheduler.is_closed:  # There are no steps, and nothing to commit.
                scheduler.loop.call_soon(self._flush)
            else:
                scheduler.call_after_commit(self._flush)

    def _flush(self) -> None:
        self._is_flush_requested, self._batch_size = False, 0
        self.output += self._uncommitted
        self._uncommitted, self._finished_calls = [], []
        self.write_output()
        if self.lines and not (self.is_write_blocked or self._blocking_call):
            asyncio.get_running_loop().call_soon(self.handle_lines)

    def abort(self, error: ConduitError | None) -> None:
        """The runtime has closed. With `error`, nothing since the last commit happened.

        The calls that depended on that get `error`. Those that were already waiting get no
        response, so their clients connect and ask again.
        """
        self.lines.clear()
        lines = [line for line in self.output if type(line) is Response]
        calls = [*self._finished_calls, *self._open_calls] if error else []
        lines += [
            call.create_error_response(error)
            for call in calls
            if error and call.commit_count == call.runtime.storage.commit_count
        ]
        self._open_calls, self._finished_calls, self._uncommitted = set(), [], []
        is_mid_line = any(type(line) is ChunkedLine for line in self.output)
        self.output.clear()
        if not (is_mid_line or self.is_write_blocked or self.transport.is_closing()):
            self.transport.write(b"".join(encoder.encode(line) + b"\n" for line in lines))
        self.close()
