"""The iterators behind `stream` and `as_completed`."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from typing import Any

import msgspec

from conduit.api.responses import Status
from conduit.client.node_client import Follower, NodeClient
from conduit.client.streamed_output import StreamedOutput
from conduit.errors import ErrorCode
from conduit.sdk.values import Unanswered, create_unanswered_error


async def iterate_output(
    client: NodeClient,
    request_id: str,
    send: Callable[[Follower, StreamedOutput], Coroutine[Any, Any, Status]],
    on_restart: Callable[[], object] | None,
) -> AsyncGenerator[str]:
    """Yield the output of the call that `send` makes, and then whatever its result adds."""
    output = StreamedOutput()
    chunks: asyncio.Queue[tuple[str, bool]] = asyncio.Queue()

    def on_event(name: str, event: dict[str, Any]) -> None:
        if name == "output":
            chunks.put_nowait(output.add_event(event))

    async def receive_all() -> Status:
        try:
            status = await send(on_event, output)
            if status.ok and output.is_empty and not isinstance(status.result, str):
                chunks.put_nowait((msgspec.json.encode(status.result).decode(), False))
            elif status.ok:
                chunks.put_nowait(output.add_result(status.result))
            return status
        finally:
            chunks.shutdown()

    task = asyncio.create_task(receive_all())
    try:
        while True:
            try:
                text, is_restart = await chunks.get()
            except asyncio.QueueShutDown:
                break
            if is_restart:
                if on_restart is None:
                    cause = f"A rerun produced different output. wait({request_id!r}) returns it."
                    raise Unanswered(ErrorCode.OUTPUT_RESTARTED, cause, request_id, "read")
                on_restart()
            if text:
                yield text
    except BaseException:
        client.abandon(task)
        raise
    status = await task
    client.ack_leases(status.leased)
    if not status.ok:
        raise create_unanswered_error(status.to, status)


async def iterate_completed(
    client: NodeClient, waits: Iterable[Callable[[], Awaitable[Status]]]
) -> AsyncGenerator[Status]:
    """Yield the status of each wait as it ends. An answer not yet yielded stays in the inbox."""
    pending = {asyncio.ensure_future(wait()) for wait in waits}
    try:
        async for task in asyncio.as_completed(list(pending)):
            pending.discard(task)
            status = task.result()
            client.ack_leases(status.leased)
            status.leased = msgspec.UNSET
            yield status
    finally:
        for task in pending:
            client.abandon(task)
