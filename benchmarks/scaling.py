"""Costs that must not grow with the size of the job. Each is measured at two values of `count`."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import psutil
import uvloop

from benchmarks.testbed import Testbed, get_cpu_nanoseconds
from benchmarks.timing import generate_payload
from conduit import AsyncAgent
from tests.support.machines import get_peak_megabytes
from tests.support.nodes import wait_until

_FSYNC_DELAY_MICROSECONDS = 20_000
_SLOW_TIMEOUT_SECONDS = 120


def measure_stall_from_small_files(count):
    """Time the slowest socket call on a node that receives `count` files, with 20 ms fsyncs."""
    with Testbed() as testbed:
        source, destination = testbed.create_node("source"), testbed.create_node("destination")
        destination.join(source)
        destination.down()
        destination.spawn(
            *("-f", "--seccomp-bpf", "-o", "/dev/null", "-e", "trace=fsync,fdatasync"),
            *("-e", f"inject=fsync,fdatasync:delay_exit={_FSYNC_DELAY_MICROSECONDS}"),
            *(sys.executable, "-m", "conduit.node"),
            program="strace",
        )
        wait_until((destination.home / "node.sock").exists)
        probe = testbed.connect(destination)
        paths = [testbed.directory / f"file-{index}" for index in range(count)]
        for path in paths:
            path.write_bytes(b"x")

        send_options = {"attach": paths, "timeout": _SLOW_TIMEOUT_SECONDS}
        with ThreadPoolExecutor() as pool:
            sending = pool.submit(source.agent().send, "destination", "files", **send_options)
            durations = []
            while not sending.done():
                started_at = time.perf_counter()
                probe.call("node")
                durations.append(time.perf_counter() - started_at)
                time.sleep(0.005)
        assert sending.result().ok
        return {"stall_ms": max(durations) * 1000}


def measure_waiting_asks(count):
    """Measure the peak memory of either node while `count` asks of 4 MiB wait for answers."""

    async def ask_until_delivered(source, destination):
        def count_unread():
            return destination.call("agents", name="destination")["unread"]

        async with AsyncAgent(home=source.home) as agent:
            payload = generate_payload(4 * 2**20)
            asks = [asyncio.create_task(agent.ask("destination", payload)) for _ in range(count)]
            await asyncio.to_thread(
                wait_until, lambda: count_unread() == count, _SLOW_TIMEOUT_SECONDS
            )
            for ask in asks:
                ask.cancel()
            await asyncio.wait(asks)

    with Testbed() as testbed:
        nodes = testbed.start_pair("direct")
        uvloop.run(ask_until_delivered(*nodes))
        return {"peak_mb": max(get_peak_megabytes(node.pid) for node in nodes)}


def measure_collectors(count, message_count=50):
    """Measure a node's CPU time per message while `count` collectors wait on one mailbox."""

    async def measure_cpu(node):
        collected, pid = asyncio.Queue(), node.pid

        async def collect(agent):
            while True:
                for message in await agent.inbox(wait=600, limit=1):
                    collected.put_nowait(message)

        async with AsyncExitStack() as stack:
            sender, *collectors = [
                await stack.enter_async_context(AsyncAgent(home=node.home))
                for _ in range(count + 1)
            ]
            for agent in collectors:
                await agent.inbox()  # Connects.
            tasks = [asyncio.create_task(collect(agent)) for agent in collectors]
            await sender.send(node.name, "warm-up", until="read")
            await collected.get()
            initial_nanoseconds = get_cpu_nanoseconds(pid)
            for _ in range(message_count):
                await sender.send(node.name, "hello", until="read")
                await collected.get()
            cpu_nanoseconds = get_cpu_nanoseconds(pid) - initial_nanoseconds
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return {"cpu_ms": cpu_nanoseconds / message_count / 1e6}

    with Testbed() as testbed:
        return uvloop.run(measure_cpu(testbed.create_node("node").start()))


def measure_new_agent(count, new_agent_count=10):
    """Measure what either node writes, for one agent added to `count`."""
    with Testbed() as testbed:
        nodes = testbed.start_pair("direct")
        observer, registrar = map(testbed.connect, nodes)
        processes = [psutil.Process(node.pid) for node in nodes]

        def register_agents(names):
            cards = [
                {"name": name, "description": "Does one job well.", "capabilities": [name]}
                for name in names
            ]
            registrar.call_many("register", cards)
            wait_until(lambda: observer.call("agents", capability=names[-1]))

        register_agents([f"agent-{index}" for index in range(count)])
        initial_counts = [process.io_counters().write_chars for process in processes]
        for index in range(new_agent_count):
            register_agents([f"new-{index}"])
        written_bytes = max(
            process.io_counters().write_chars - initial_count
            for process, initial_count in zip(processes, initial_counts, strict=True)
        )
        return {"written_kib": written_bytes / new_agent_count / 1024}


def measure_idle_handlers(count):
    """Measure the proportional set size of a node and its `count` idle detached commands."""
    with Testbed() as testbed:
        node = testbed.create_node("node")
        agent = node.agent()
        for index in range(count):
            node.serve(f"handler-{index}", "--", "cat")
            assert agent.ask(f"handler-{index}", "hello") == "hello"
        return {"pss_mb": sum(process.memory_full_info().pss for process in node.processes()) / 1e6}
