"""Running an operation again after a slow validation, while the node serves other clients."""

import asyncio
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from conduit.model.schemas import ValidationPending
from conduit.node.client_connection import Call
from conduit.node.runtime import Runtime


async def wait_for_validation(pending: ValidationPending) -> None:
    await asyncio.shield(asyncio.wrap_future(pending.future))  # Other calls may share the future.


async def retry_until_validated[T](function: Callable[[], T]) -> T:
    """Return `function()`, which must change nothing before it raises `ValidationPending`."""
    while True:
        try:
            return function()
        except ValidationPending as pending:
            await wait_for_validation(pending)


def run_when_ready(runtime: Runtime, function: Callable[[], Any]) -> Any:
    """Return `function()`, or a coroutine for it if start-up or a validation makes it wait."""

    async def run_later() -> Any:
        await runtime.wait_for_startup_sync()
        return await retry_until_validated(function)

    try:
        return run_later() if runtime.startup_sync_remaining else function()
    except ValidationPending:
        return run_later()


def repeat_after_validation[R](run: Callable[[Call, R], Any]) -> Callable[[Call, R], Any]:
    """Decorate an operation that sends. Its connection's later requests do not overtake it."""

    async def run_later(call: Call, request: R) -> Any:
        result = await retry_until_validated(partial(run, call, request))
        call.connection.unblock_input(call)
        return result

    @wraps(run)
    def run_now(call: Call, request: R) -> Any:
        try:
            return run(call, request)
        except ValidationPending:
            call.connection.block_input(call)
            return run_later(call, request)

    return run_now
