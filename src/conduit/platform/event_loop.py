"""The fastest event loop that this operating system has."""

lazy import asyncio
lazy from collections.abc import Coroutine
lazy from typing import Any

lazy import uvloop


def create_event_loop() -> asyncio.AbstractEventLoop:
    return uvloop.new_event_loop()


def run_event_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, on the loop of `create_event_loop`."""
    return asyncio.run(coroutine, loop_factory=create_event_loop)
