"""The agent that every conduit benchmark asks."""

import sys

import uvloop

from benchmarks.timing import IN_FLIGHT
from conduit import AsyncAgent

agent = AsyncAgent("echo")


@agent.method
async def message(text: str) -> str:
    return text


async def serve_echo():
    if "--open" in sys.argv:
        await agent.open()
    await agent.serve(concurrency=2 * IN_FLIGHT, ready=lambda: print(flush=True))


if __name__ == "__main__":
    uvloop.run(serve_echo())
