"""Background work that repeats on a timer, and on demand."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from conduit.errors import ConduitError
from conduit.links.retry import iter_backoff_delays

_MAX_RETRY_SECONDS = 15.0


async def wait_for_event(event: asyncio.Event, timeout: float) -> None:
    """Return when `event` is set, or after `timeout` seconds."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()


class PeriodicTask:
    """Runs `action` after each `trigger` call, and otherwise every `get_interval()` seconds.

    A `ConduitError` is kept in `last_error` and retried with backoff. It does not propagate,
    because closing the connection would lose the replies of running turns.
    """

    def __init__(
        self, name: str, action: Callable[[], Awaitable[None]], get_interval: Callable[[], float]
    ) -> None:
        self.name = name
        self.last_error: ConduitError | None = None
        self._action = action
        self._get_interval = get_interval
        self._triggered = asyncio.Event()

    @property
    def is_triggered(self) -> bool:
        return self._triggered.is_set()

    def trigger(self) -> None:
        self._triggered.set()

    async def run(self) -> None:
        while True:
            await wait_for_event(self._triggered, self._get_interval())
            backoff = iter_backoff_delays(initial=0.5, maximum=_MAX_RETRY_SECONDS)
            while not await self._run_action():
                await wait_for_event(self._triggered, next(backoff))

    async def _run_action(self) -> bool:
        self._triggered.clear()
        try:
            await self._action()
        except ConduitError as error:
            self.last_error = error
            return False
        self.last_error = None
        return True
