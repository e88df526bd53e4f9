"""The load generator and the timing method that every benchmark shares."""

import asyncio
import binascii
import os
import statistics
import time
import timeit
from collections.abc import Awaitable, Callable

IN_FLIGHT = 64
PAYLOAD_BYTES = 256
TIMEOUT_SECONDS = 30.0
"""How long a process may take to start, or the last reply to arrive."""

type EchoCall = Callable[[str], Awaitable[str]]
type Metrics = dict[str, float]


async def measure_round_trips(
    call: EchoCall, seconds: float, payload_bytes: int = PAYLOAD_BYTES
) -> Metrics:
    """Time `call`, which sends a payload to an echo agent in another process.

    Latency comes from half of `seconds` with one request in flight, and throughput from
    `seconds` with `IN_FLIGHT`.
    """
    await generate_load(call, seconds / 4, IN_FLIGHT, payload_bytes)  # Warm-up.
    latencies = sorted(await generate_load(call, seconds / 2, 1, payload_bytes))
    started_at = time.perf_counter()
    reply_count = len(await generate_load(call, seconds, IN_FLIGHT, payload_bytes))
    elapsed = time.perf_counter() - started_at
    return {
        "p50_ms": latencies[len(latencies) // 2] * 1000,
        "p99_ms": latencies[len(latencies) * 99 // 100] * 1000,
        "per_second": reply_count / elapsed,
    }


async def generate_load(
    call: EchoCall, seconds: float, in_flight: int, payload_bytes: int = PAYLOAD_BYTES
) -> list[float]:
    """Keep `in_flight` requests pending for `seconds`, and return the latency of each.

    Raises if a reply is missing or differs from its payload.
    """
    latencies: list[float] = []
    deadline = time.perf_counter() + seconds

    async def call_until_deadline() -> None:
        while time.perf_counter() < deadline:
            payload = generate_payload(payload_bytes)
            started_at = time.perf_counter()
            reply = await call(payload)
            latencies.append(time.perf_counter() - started_at)
            if reply != payload:
                raise ValueError(f"sent {payload!r:.40}, but the reply is {reply!r:.40}")

    async with asyncio.timeout(seconds + TIMEOUT_SECONDS), asyncio.TaskGroup() as group:
        for _ in range(in_flight):
            group.create_task(call_until_deadline())
    return latencies


def generate_payload(size: int = PAYLOAD_BYTES) -> str:
    return binascii.b2a_base64(os.urandom(size * 3 // 4 + 3))[:size].decode()


def measure_median_ms(action: Callable[[], object], repeat_count: int) -> float:
    """Return the median duration of `action`, after one warm-up call."""
    action()
    durations = timeit.repeat(action, "gc.enable()", number=1, repeat=repeat_count)
    return statistics.median(durations) * 1000


def measure_interleaved(actions: dict[str, Callable[[], object]], round_count: int) -> Metrics:
    """Return each action's median in ms. The actions alternate, so drift affects all equally."""
    rounds = [
        {name: measure_median_ms(action, 3) for name, action in actions.items()}
        for _ in range(round_count)
    ]
    return {name: statistics.median(medians[name] for medians in rounds) for name in actions}
