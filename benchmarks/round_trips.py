"""Requests and answers through the SDK and the socket, over each kind of link."""

import asyncio
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import uvloop

from benchmarks.testbed import Testbed, get_total_cpu_seconds, run_with_sdk
from benchmarks.timing import (
    IN_FLIGHT,
    PAYLOAD_BYTES,
    generate_load,
    generate_payload,
    measure_median_ms,
    measure_round_trips,
)
from conduit import AsyncAgent
from tests.support.nodes import wait_until


def measure_link(seconds, link, delay_ms=0, payload_bytes=PAYLOAD_BYTES):
    with Testbed() as testbed:
        source, _ = testbed.start_pair(link, delay_ms)
        return run_with_sdk(source, lambda call: measure_round_trips(call, seconds, payload_bytes))


def measure_automatic_direct_path(seconds):
    """Pair through a broker that is 50 ms away, and measure the path that the nodes then find."""
    with Testbed() as testbed:
        source, destination = testbed.create_node("source"), testbed.create_node("destination")
        destination.join(source, testbed.start_broker(delay_ms=50))
        paired_at = time.perf_counter()
        for node in (source, destination):
            wait_until(lambda node=node: node.call("nodes")[1]["path"] == "direct")
        switch_seconds = time.perf_counter() - paired_at
        testbed.start_echo_agent(destination)
        source.wait_for_agent("echo@destination")
        metrics = run_with_sdk(source, lambda call: measure_round_trips(call, seconds))
        return metrics | {"switch_seconds": switch_seconds}


def count_fsyncs(seconds):
    """Count the commits per round trip. Each is one fsync, as test_fsync.py shows."""
    with Testbed() as testbed:
        nodes = testbed.start_pair()

        def count_commits():
            return sum(node.call("node")["commits"] for node in nodes)

        def count_per_round_trip(in_flight):
            initial_count = count_commits()
            latencies = run_with_sdk(nodes[0], lambda call: generate_load(call, seconds, in_flight))
            return (count_commits() - initial_count) / len(latencies)

        return {"serial": count_per_round_trip(1), "concurrent": count_per_round_trip(IN_FLIGHT)}


def measure_blocking_sdk(seconds):
    with Testbed() as testbed:
        agent = testbed.start_pair()[0].agent("caller")

        def ask_echo():
            assert agent.ask("echo", payload := generate_payload()) == payload

        def ask_until(deadline):
            reply_count = 0
            while time.perf_counter() < deadline:
                ask_echo()
                reply_count += 1
            return reply_count

        latency_ms = measure_median_ms(ask_echo, 300)
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            started_at = time.perf_counter()
            reply_count = sum(pool.map(ask_until, [started_at + seconds] * IN_FLIGHT))
        elapsed = time.perf_counter() - started_at
        return {"p50_ms": latency_ms, "per_second": reply_count / elapsed}


def measure_raw_socket(seconds):
    async def measure_socket(socket_path):
        reader, writer = await asyncio.open_unix_connection(socket_path)
        pending_calls, call_ids = {}, map(str, itertools.count())

        async def read_responses():
            async for line in reader:
                if future := pending_calls.pop((response := json.loads(line))["id"], None):
                    future.set_result(response["data"]["result"])

        async def call(text):
            request = {"type": "send", "id": next(call_ids), "to": "echo", "until": "answered"}
            pending_calls[request["id"]] = future = asyncio.Future()
            writer.write(json.dumps(request | {"params": {"text": text}}).encode() + b"\n")
            return await future

        reading = asyncio.create_task(read_responses())
        metrics = await measure_round_trips(call, seconds)
        reading.cancel()
        writer.close()
        return metrics

    with Testbed() as testbed:
        return uvloop.run(measure_socket(testbed.start_pair()[0].call("node")["socket"]))


def measure_command_handler(seconds):
    with Testbed() as testbed:
        source, destination = testbed.start_pair()
        destination.serve("cat", "--concurrency", IN_FLIGHT, "--", "cat")
        source.wait_for_agent(f"cat@{destination.name}")
        return run_with_sdk(source, lambda call: measure_round_trips(call, seconds), to="cat")


def measure_open_mode(seconds):
    with Testbed() as testbed:
        url = testbed.start_broker()
        source, destination = testbed.create_node("source"), testbed.create_node("destination")
        for node in (source, destination):
            node.run("connect", "--open", "--broker", url)
        testbed.start_echo_agent(destination, "--open")
        return run_with_sdk(source, lambda call: measure_round_trips(call, seconds), to="echo@open")


def measure_cpu_per_message(seconds, sender_count=1, node_count=1, in_flight_counts=(100,)):
    """Measure the CPU microseconds per round trip in the nodes, the handlers and the caller."""

    async def measure_cpu(nodes, addresses):
        agents = [AsyncAgent(f"caller-{n}", home=nodes[0].home) for n in range(sender_count)]
        routes = zip(itertools.cycle(agents), itertools.cycle(addresses))

        def call(text):
            agent, address = next(routes)
            return agent.ask(address, "message", {"text": text})

        metrics = {}
        for in_flight in in_flight_counts:
            await generate_load(call, seconds / 4, in_flight)
            initial_seconds = get_total_cpu_seconds(nodes)
            reply_count = len(await generate_load(call, seconds, in_flight))
            cpu_seconds = get_total_cpu_seconds(nodes) - initial_seconds
            metrics[f"cpu_us_{in_flight}"] = cpu_seconds / reply_count * 1e6
        for agent in agents:
            await agent.close()
        return metrics

    with Testbed() as testbed:
        source, url = testbed.create_node("source"), testbed.start_broker()
        destinations = [testbed.create_node(f"destination-{n}") for n in range(node_count)]
        for node in destinations:
            node.join_via_broker(source, url)
            testbed.start_echo_agent(node)
        addresses = [source.wait_for_agent(f"echo@{node.name}")["address"] for node in destinations]
        return uvloop.run(measure_cpu([source, *destinations], addresses))
