"""Serving an agent: runs a handler for each request, and keeps its reply across node restarts."""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import AsyncGeneratorType
from typing import Any, Self

import msgspec
from msgspec import Raw

from conduit import limits
from conduit.api.requests import LeaveCall, ReplyCall, ServeCall, StartedCall
from conduit.client.encoding import encode_body, encode_request
from conduit.client.node_client import NodeClient, is_outage
from conduit.client.retry import RETRY_DELAY_SECONDS
from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.model.message import AttachmentSet, ErrorInfo
from conduit.model.tracing import is_tracing_configured
from conduit.platform.locks import wait_for_lock
from conduit.sdk.values import Reply, RetryLater, StagedReply, WorkItem
lazy from conduit import staging
lazy from conduit.client.async_staging import stage_files_in_thread
lazy from conduit.sdk.output_sender import stream_generator
lazy from conduit.sdk.signatures import Handler
lazy from conduit.sdk.tracing import trace_job

log = logging.getLogger("conduit")

current_request: ContextVar[WorkItem | None] = ContextVar("conduit_current_request", default=None)
"""The request being handled. It is the `parent` of every message sent in this context."""

_LEAVE_TIMEOUT_SECONDS = 10.0
_CANCELLED = ErrorInfo(ErrorCode.CANCELLED, "Cancelled by the sender. Its handler was stopped.")
_INTERRUPTED = ErrorInfo(ErrorCode.INTERRUPTED, "Its handler stopped before it answered.")
_FORWARDED_CODES = (ErrorCode.INVALID_PARAMS, ErrorCode.TOO_LARGE, ErrorCode.HOP_LIMIT)
_OBSOLETE_REPLY_CODES = (ErrorCode.ALREADY_FINISHED, ErrorCode.UNKNOWN_MESSAGE)

_decode_work = msgspec.json.Decoder(WorkItem, float_hook=float).decode


class WorkerLock:
    """A handler's `token`, and the lock by which the node tells a disconnect from a death."""

    def __init__(self, home: Home) -> None:
        home.create()
        self.token = os.urandom(12).hex()
        self._path = home.worker_lock(self.token)
        self.descriptor = wait_for_lock(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        os.close(self.descriptor)

    def delete_file(self) -> None:
        """Call this only if the node has no unfinished request of this handler's."""
        with suppress(FileNotFoundError):
            os.unlink(self._path)


class HandlerRuntime:
    """One registration with the node, and the requests that it is running.

    `handlers` maps a method to its handler, and None to the handler of any other method.
    """

    def __init__(
        self,
        client: NodeClient,
        lock: WorkerLock,
        handlers: Mapping[str | None, Handler],
        registration: ServeCall,
    ) -> None:
        self.on_grace_period: Callable[[], None] | None = None
        """Called when a stop has to wait for running requests."""
        self._client = client
        self._lock = lock
        self._handlers = handlers
        self._registration = msgspec.structs.replace(
            registration, acknowledges=True, holds_slots=True
        )
        self._loop = asyncio.get_running_loop()
        # Each collection is keyed by the request's row id.
        self._unstarted: set[int] = set()  # Until the kernel has the `started` line.
        self._jobs: dict[int, asyncio.Task[Any]] = {}  # Until the node has stored the reply.
        self._running: set[int] = set()  # While the handler function runs.
        self._cancelled: set[int] = set()
        self._is_draining = False
        self._grace_timer: asyncio.TimerHandle | None = None
        self._stopping = asyncio.Event()

    async def run(self, on_ready: Callable[[], object] | None) -> None:
        """Serve until cancelled, or until the node sends `stop` or `drain`."""
        self._client.on_work = self._acknowledge_work
        self._client.listeners |= {
            "cancel": self._cancel_job,
            "drain": self._start_draining,
            "stop": self._start_grace_period,
        }
        tasks = [
            asyncio.create_task(self._maintain_registration(on_ready)),
            asyncio.create_task(self._stopping.wait()),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except asyncio.CancelledError:
            self._start_grace_period({})
            if not self._stopping.is_set():  # A second cancellation ends the grace period.
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            raise
        finally:
            if self._grace_timer:
                self._grace_timer.cancel()
            self._stopping.set()
            for task in tasks:
                task.cancel()
            await self._leave()

    async def _maintain_registration(self, on_ready: Callable[[], object] | None) -> None:
        is_detached = bool(self._registration.detached_as)
        is_registered = False
        while True:
            may_start = not (is_registered or is_detached)
            session = await self._client.connect(start_stopped_node=may_start)
            if session is None and is_detached and not self._jobs:
                return  # The node was stopped, and restarts this handler when it starts.
            if session and await self._register(is_repeat=is_registered):
                if on_ready and not is_registered:
                    on_ready()
                is_registered = True
                await session.wait_closed()
                # The node dispatches these again, since the next registration omits them.
                self._cancelled -= self._unstarted
                self._unstarted.clear()
                self._stop_if_drained()
            else:
                await asyncio.sleep(RETRY_DELAY_SECONDS)

    async def _register(self, *, is_repeat: bool) -> bool:
        """Send `serve`, and return False if the node is unavailable."""
        if self._is_draining:
            return True  # It takes no more work. Its lock keeps its requests assigned to it.
        # Work can arrive before the response to the first `serve`, which a restart can lose.
        self._registration.active_row_ids = list(self._jobs) if is_repeat or self._jobs else None
        self._registration.running_row_ids = list(self._running)
        try:
            await self._client.call(self._registration, retry=False)
        except (ConnectionError, ConduitError) as error:
            if not is_outage(error):
                raise
            return False
        return True

    def _acknowledge_work(self, events: list[Raw]) -> None:
        """Send `started` first, so that a request that may have begun is never silently rerun."""
        session = self._client.session
        if session is None or self._is_draining or self._stopping.is_set():
            return
        batch = list(map(_decode_work, events))
        row_ids = [work.number for work in batch]
        self._unstarted.update(row_ids)
        line = encode_request(StartedCall(row_ids=row_ids, no_response=True))
        session.write_then_call(line, partial(self._start_jobs, batch))

    def _start_jobs(self, batch: list[WorkItem]) -> None:
        if self._stopping.is_set():
            return
        is_traced = is_tracing_configured()
        for work in batch:
            self._unstarted.discard(work.number)
            coroutine = self._run_job(work)
            if is_traced:
                coroutine = trace_job(work, coroutine)
            job = asyncio.Task(coroutine, loop=self._loop, eager_start=True)
            self._jobs[work.number] = job

    def _cancel_job(self, event: dict[str, Any]) -> None:
        row_id = event["number"]
        if row_id not in self._cancelled and (row_id in self._jobs or row_id in self._unstarted):
            self._cancelled.add(row_id)
            if row_id in self._running:
                self._jobs[row_id].cancel()

    def _start_grace_period(self, event: dict[str, Any]) -> None:
        """Stop once the running requests have finished, or at the end of the grace period."""
        if not (seconds := self._registration.grace_period):
            self._stopping.set()
        elif self._grace_timer is None:
            self._grace_timer = self._loop.call_later(seconds, self._stopping.set)
            if self._jobs and self.on_grace_period:
                self.on_grace_period()
            self._start_draining(event)

    def _start_draining(self, _event: dict[str, Any]) -> None:
        self._is_draining = True
        self._stop_if_drained()

    def _stop_if_drained(self) -> None:
        if self._is_draining and not (self._jobs or self._unstarted):
            self._stopping.set()

    async def _run_job(self, work: WorkItem) -> ErrorInfo | None:
        """Run the handler, submit its reply until a node stores it, and return the reply's error.

        This is the hot path.
        """
        row_id = work.number
        agent_name = self._registration.agent_name
        reply = ReplyCall(agent_name=agent_name, request_id=work.request_id, row_id=row_id)
        reply.brief = True
        current_request.set(work)
        self._running.add(row_id)
        try:
            if row_id in self._cancelled:
                raise asyncio.CancelledError
            result = await (self._handlers.get(work.method) or self._handlers[None])(work)
            if type(result) is AsyncGeneratorType:
                result = await stream_generator(self._client, work, result)
            elif type(result) is Reply or type(result) is StagedReply:
                reply.attachments = await self._stage_attachments(result)
                result = result.result
            try:
                reply.result = encode_body(result)
            except ConduitError as error:
                self._replace_with_error(reply, error)
        except asyncio.CancelledError:
            if row_id in self._cancelled:
                reply.error = _CANCELLED
            elif self._stopping.is_set():
                return _INTERRUPTED  # `leave` reports it as interrupted.
            else:
                reply.error = _create_error_info("The handler raised CancelledError.")
        except RetryLater as error:
            reply.error = _create_error_info(str(error))
            reply.is_temporary, reply.retry_after = True, error.delay
        except (Exception, SystemExit) as error:  # argparse raises SystemExit.
            reply.error = _convert_handler_exception(work, error)
        finally:
            self._running.discard(row_id)
        while True:
            try:
                await self._client.submit(reply, bool, retry=False)
                break
            except (ConnectionError, ConduitError) as error:
                if not await self._prepare_resubmission(reply, error):
                    break
                if self._is_superseded(reply):
                    return reply.error
        if reply.is_temporary and self._is_superseded(reply):
            return reply.error
        self._cancelled.discard(row_id)
        del self._jobs[row_id]
        if self._is_draining:
            self._stop_if_drained()
        return reply.error

    def _is_superseded(self, reply: ReplyCall) -> bool:
        """Return whether the current task's request has begun its next attempt in another task."""
        return self._jobs.get(reply.row_id or 0) is not asyncio.current_task()

    async def _stage_attachments(self, reply: Reply[Any] | StagedReply) -> AttachmentSet | None:
        if isinstance(reply, StagedReply):
            bundle = reply.bundle
        else:
            bundle = await stage_files_in_thread(self._client.home, reply.files)
        return msgspec.convert(bundle, AttachmentSet) if bundle else None

    async def _prepare_resubmission(self, reply: ReplyCall, error: Exception) -> bool:
        """Return whether to submit `reply` again after `error`. A refusal makes it a failure."""
        if isinstance(error, ConduitError) and not is_outage(error):
            await asyncio.sleep(0)  # An eager job must not finish before it is in `_jobs`.
            if reply.error or error.code in _OBSOLETE_REPLY_CODES:
                return False
            self._replace_with_error(reply, error)
            return True
        await asyncio.sleep(RETRY_DELAY_SECONDS)
        if directory := self._get_attachment_directory(reply):
            with suppress(OSError):
                os.utime(directory)  # The node deletes old directories that no message uses.
        return True

    def _get_attachment_directory(self, reply: ReplyCall) -> str | None:
        if reply.attachments is None:
            return None
        return os.path.join(self._client.home.files, _get_bundle(reply)["folder"])

    def _replace_with_error(self, reply: ReplyCall, error: ConduitError) -> None:
        """Make `reply` a failure, because its result was refused with `error`."""
        if reply.attachments:
            staging.discard_files(self._client.home, _get_bundle(reply), error)
        code = error.code if error.code == ErrorCode.TOO_LARGE else ErrorCode.HANDLER_FAILED
        reply.result, reply.attachments = Raw(b"null"), None
        reply.error = _create_error_info(error.message, code)

    async def _leave(self) -> None:
        """Cancel the running handlers, and tell the node which requests had begun."""
        for row_id in self._running:
            self._jobs[row_id].cancel()
        if self._jobs:
            _, unfinished = await asyncio.wait(self._jobs.values(), timeout=_LEAVE_TIMEOUT_SECONDS)
            for job in unfinished:
                job.cancel()
        with suppress(ConnectionError, ConduitError):
            request = LeaveCall(token=self._lock.token, started_row_ids=list(self._jobs))
            await self._client.call(request, retry=False)
            self._jobs.clear()
        if not self._jobs:
            self._lock.delete_file()


def _get_bundle(reply: ReplyCall) -> dict[str, Any]:
    bundle: dict[str, Any] = msgspec.to_builtins(reply.attachments)
    return bundle


def _convert_handler_exception(work: WorkItem, error: BaseException) -> ErrorInfo:
    if isinstance(error, ConduitError):
        code = error.code if error.code in _FORWARDED_CODES else ErrorCode.HANDLER_FAILED
        return _create_error_info(error.message, code)
    log.warning("the handler of %r failed", work.method, exc_info=error)
    return _create_error_info(f"{type(error).__name__}: {error}")


def _create_error_info(text: str, code: str = ErrorCode.HANDLER_FAILED) -> ErrorInfo:
    return ErrorInfo(code, text.encode(errors="replace").decode()[: limits.ERROR_LENGTH])
