"""Serving an `AsyncAgent` for the length of a block."""

import asyncio
import contextlib


@contextlib.asynccontextmanager
async def serving(agent, **options):
    ready = asyncio.Event()
    task = asyncio.create_task(agent.serve(ready=ready.set, **options))
    task.add_done_callback(lambda _: ready.set())
    await ready.wait()
    if task.done():
        task.result()
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        await agent.close()
