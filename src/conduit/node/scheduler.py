"""When a runtime's steps and tasks run, and what happens when one of them raises."""

import asyncio
import logging
import math
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

from conduit.errors import ConduitError, ErrorCode, StorageError

log = logging.getLogger(__name__)

_MAX_TIMER_SECONDS = 3600
_TIMER_RESOLUTION_SECONDS = 0.001
_ENGINE_PACKAGES = ("conduit.protocol.", "conduit.store.")


class Scheduler:
    """Once closed, it runs nothing more, so no stale callback can reach the next runtime."""

    def __init__(
        self, run_step: Callable[[], float], on_failure: Callable[[ConduitError], None]
    ) -> None:
        """`run_step` returns the delay of the next step. `on_failure` must close the runtime."""
        self.loop = asyncio.get_running_loop()
        self.is_closed = False
        self._run_step = run_step
        self._on_failure = on_failure
        self._is_step_scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf
        self._tasks: set[asyncio.Task[Any]] = set()
        self._conditions: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._after_commit: dict[Callable[[], None], None] = {}  # An ordered set.

    def schedule_step(self) -> None:
        """Run a step in the next event loop iteration. Calls in one iteration share a commit."""
        if not self._is_step_scheduled:
            self._is_step_scheduled = True
            self.loop.call_soon(self.step)

    def step(self) -> None:
        if self.is_closed:
            return
        self._is_step_scheduled = True  # What happens during the step is part of it.
        try:
            timeout = self._run_step()
        except Exception as error:
            self.handle_exception(error, is_engine_failure=True)
            return
        deadline = self.loop.time() + min(timeout, _MAX_TIMER_SECONDS) + _TIMER_RESOLUTION_SECONDS
        if deadline < self._timer_deadline - _TIMER_RESOLUTION_SECONDS:
            if self._timer:
                self._timer.cancel()
            self._timer_deadline = deadline
            self._timer = self.loop.call_at(deadline, self._on_timer)

    def call_after_commit(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, when the changes so far are durable enough to be reported."""
        self._after_commit[callback] = None
        if not self._is_step_scheduled:
            self.schedule_step()

    def release_callbacks(self) -> None:
        """The step has committed. Whatever happens from here on belongs to the next step."""
        self._is_step_scheduled = False
        callbacks, self._after_commit = self._after_commit, {}
        for future, condition in self._conditions.items():
            if not future.done() and condition():
                future.set_result(None)
        for callback in callbacks:
            callback()

    async def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """Wait until `condition` holds after a step. Return False if `timeout` elapses first."""
        future = self.loop.create_future()
        self._conditions[future] = condition
        self.schedule_step()
        try:
            await asyncio.wait([future], timeout=timeout)
            return future.done()
        finally:
            del self._conditions[future]

    def spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `coroutine` until it ends, or until `close`."""
        task = self.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def call_guarded[*Args](self, function: Callable[[*Args], object], *args: *Args) -> None:
        """Call `function` for a caller that cannot handle exceptions. Once closed, do nothing."""
        if not self.is_closed:
            try:
                function(*args)
            except Exception as error:
                self.handle_exception(error)

    def handle_exception(self, error: BaseException, *, is_engine_failure: bool = False) -> None:
        """Log `error`. If the engine may now be inconsistent, roll back to the last commit."""
        if self.is_closed and isinstance(error, StorageError):
            return
        if isinstance(error, StorageError):
            log.error("the store failed: %s", error)
            self._on_failure(error.error)
            return
        log.error("unexpected exception", exc_info=error)
        if not self.is_closed and (is_engine_failure or _was_raised_in_engine(error)):
            cause = "The node met a bug, and undid its last changes. Its log has the details."
            self._on_failure(ConduitError(ErrorCode.STORE_UNAVAILABLE, cause, hint="Try again."))

    def close(self) -> None:
        self.is_closed = True
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()

    async def wait_closed(self, timeout: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    def _on_timer(self) -> None:
        self._timer_deadline = math.inf
        self.step()

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.handle_exception(error)


def _was_raised_in_engine(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    return not isinstance(error, ConduitError) and any(
        m.startswith(_ENGINE_PACKAGES) for m in modules
    )
