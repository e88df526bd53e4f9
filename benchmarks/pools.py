"""Worker pools: how well jobs fill the free slots, and what a pool adds to one call."""

import asyncio
import random
import statistics
import sys
import time
from functools import partial

import uvloop

from benchmarks.testbed import Testbed
from benchmarks.timing import generate_load
from conduit import AsyncAgent

_NODE_COUNT = 4
_SLOTS_PER_NODE = 2
_JOB_COUNT = 1000


def measure_pool_utilization():
    """Time `_JOB_COUNT` jobs of 20 to 200 ms. The ideal is their total divided by the slots."""
    rng = random.Random(1)
    durations = [rng.uniform(0.02, 0.2) for _ in range(_JOB_COUNT)]

    async def run_jobs(node):
        async with AsyncAgent("caller", home=node.home) as agent:
            started_at = time.perf_counter()
            jobs = (agent.ask("any:sleeper", "sleep", {"seconds": value}) for value in durations)
            assert await asyncio.gather(*jobs) == durations
            return time.perf_counter() - started_at

    with Testbed() as testbed:
        source, url = testbed.create_node("source"), testbed.start_broker()
        for index in range(_NODE_COUNT):
            (node := testbed.create_node(f"worker-{index}")).join_via_broker(source, url)
            node.spawn("-m", __name__, program=sys.executable, stderr=None)
            source.wait_for_agent(f"sleeper@{node.name}")
        ideal_seconds = sum(durations) / (_NODE_COUNT * _SLOTS_PER_NODE)
        return {"seconds": uvloop.run(run_jobs(source)), "ideal_seconds": ideal_seconds}


def measure_pool_call(seconds):
    """Return the median ms of a call to one agent, through a pool and by name, interleaved."""

    async def measure_calls(node):
        latencies = {"any:echo": [], "echo": []}
        async with AsyncAgent("caller", home=node.home) as agent:
            for _ in range(5):
                for to, samples in latencies.items():
                    samples += await generate_load(partial(agent.ask, to), seconds / 10, 1)
        pool_ms, direct_ms = (statistics.median(samples) * 1000 for samples in latencies.values())
        return {"pool_ms": pool_ms, "direct_ms": direct_ms}

    with Testbed() as testbed:
        return uvloop.run(measure_calls(testbed.start_pair()[0]))


async def _serve_sleeper():
    agent = AsyncAgent("sleeper")

    @agent.method
    async def sleep(seconds: float) -> float:
        await asyncio.sleep(seconds)
        return seconds

    await agent.serve(_SLOTS_PER_NODE)


if __name__ == "__main__":
    uvloop.run(_serve_sleeper())
