"""Blocking calls that must not delay the process's exit."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress


async def run_in_daemon_thread[T](function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, for a `function` that can block indefinitely, as on a lock."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def resolve[V](setter: Callable[[V], None], value: V) -> None:
        if not future.done():
            setter(value)

    def run() -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            try:
                result = function()
            except Exception as error:
                loop.call_soon_threadsafe(resolve, future.set_exception, error)
            else:
                loop.call_soon_threadsafe(resolve, future.set_result, result)

    threading.Thread(target=run, daemon=True).start()
    return await future
