"""The faults of the chaos run. Each takes its target and the seconds for which it lasts."""

import asyncio
import contextlib
import os
import random
import signal
from collections import Counter

from tests.support.machines import DAY, shift_clock
from tests.support.retention import SHORT_RETENTION_DAYS


async def kill_node(node, _seconds):
    """Kill `node`, which its clients then restart."""
    os.kill(await asyncio.to_thread(lambda: node.pid), signal.SIGKILL)


async def suspend_node(node, seconds):
    await _suspend(await asyncio.to_thread(lambda: node.pid), seconds)


async def prune_store(node, seconds):
    """Make `node` prune all that has finished. Unread and unanswered messages must survive."""
    for retention_days in (SHORT_RETENTION_DAYS, 30):
        await asyncio.to_thread(node.call, "config", key="retention_days", value=retention_days)
        await asyncio.sleep(seconds / 2)


async def step_clock(node, seconds):
    """Step the wall clock of `node`, sometimes kill the node, and then step the clock back."""
    rng = random.Random(seconds)
    shift_clock(node, rng.choice([-DAY, DAY, 365 * DAY]))
    if rng.random() < 0.5:
        await kill_node(node, seconds)
    await asyncio.sleep(seconds)
    shift_clock(node, 0)


async def kill_process(process, seconds):
    process.kill()
    await asyncio.sleep(seconds)
    await asyncio.to_thread(process.start)


async def suspend_process(process, seconds):
    await _suspend(process.pid, seconds)


async def cut_link(proxy, seconds):
    proxy.blocked = True
    proxy.cut()
    await asyncio.sleep(seconds)
    proxy.blocked = False


async def black_hole_link(proxy, seconds):
    proxy.black_hole()
    await asyncio.sleep(seconds)
    proxy.cut()


FAULTS = {
    "node-kill": ("node", kill_node),
    "node-suspend": ("node", suspend_node),
    "prune": ("node", prune_store),
    "clock-step": ("node", step_clock),
    "recipient-kill": ("recipient", kill_process),
    "recipient-suspend": ("recipient", suspend_process),
    "broker-kill": ("broker", kill_process),
    "broker-suspend": ("broker", suspend_process),
    "link-cut": ("link", cut_link),
    "link-black-hole": ("link", black_hole_link),
}
"""The kind of target and the function of each fault."""


async def inject_faults(workload, names, targets, *, seed, max_seconds):
    """Inject the faults `names` in shuffled rounds, until `workload` and one round are done.

    `targets` maps each kind to its targets. Faults overlap, except on one target. Returns how
    often each was injected.
    """
    rng, counts, running, remaining = random.Random(seed), Counter(), {}, []
    names = [name for name in names if targets[FAULTS[name][0]]]
    async with asyncio.TaskGroup() as group:
        while not workload.done() or len(counts) < len(names):
            remaining = remaining or rng.sample(names, len(names))
            kind, inject = FAULTS[name := remaining[-1]]
            target, seconds = rng.choice(targets[kind]), rng.uniform(0, max_seconds)
            key = kind if kind == "broker" else target  # A cluster needs two of its three servers.
            if key not in running or running[key].done():
                counts[remaining.pop()] += 1
                running[key] = group.create_task(inject(target, seconds), name=name)
            await asyncio.sleep(rng.uniform(0, max_seconds))
    return counts


async def _suspend(pid, seconds):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            os.kill(pid, signal.SIGCONT)
