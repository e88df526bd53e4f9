"""Whole CLI processes, a large store, a large agent directory, and an idle node."""

import statistics
import subprocess
import sys
import time
from functools import partial

import psutil

from benchmarks.testbed import Testbed, get_cpu_nanoseconds, store_finished_messages
from benchmarks.timing import generate_payload, measure_interleaved, measure_median_ms
from tests.support.machines import get_peak_megabytes
from tests.support.nodes import CONDUIT, wait_until

_BROADCAST_BYTES = 8000  # Larger than any frame to a recipient that carries no request.
_IDLE_SECONDS = 12  # Longer than the keepalive interval.


def _bind_command(node, *argv):
    return partial(subprocess.run, argv, env=node.env, stdout=subprocess.DEVNULL, check=True)


def measure_start_up():
    with Testbed() as testbed:
        source, destination = testbed.start_pair()
        run_python = _bind_command(source, sys.executable, "-c", "pass")
        run_send = _bind_command(source, CONDUIT, "send", "--to", destination.name, "hello")
        metrics = measure_interleaved({"python_ms": run_python, "send_ms": run_send}, 6)
        cold_durations = []
        for _ in range(5):
            source.down()
            started_at = time.perf_counter()
            run_send()
            cold_durations.append(time.perf_counter() - started_at)
        return metrics | {"cold_ms": statistics.median(cold_durations) * 1000}


def measure_large_store(stored_messages):
    """Time socket calls with 50 and with `stored_messages`, and measure the memory of `log`."""
    with Testbed() as testbed:
        actions = {}
        for name, count in (("small", 50), ("large", stored_messages)):
            store_finished_messages(node := testbed.create_node(name), count)
            node.down()
            client = testbed.connect(node)
            request_id = client.call("send", to=name, agent_name="probe")["request_id"]
            for operation, fields in {
                "send": {"to": "probe", "params": generate_payload()},
                "status": {"request_id": request_id},
                "inbox": {"peek": True},
                "log": {},
            }.items():
                actions[f"{name}_{operation}"] = partial(client.call, operation, **fields)
        metrics = measure_interleaved(actions, 100)

        for limit in (10_000, 100_000):
            assert len(node.json("log", "--limit", limit)) >= min(limit, stored_messages)
            metrics[f"log_{limit}_mb"] = get_peak_megabytes(node.pid)
        return metrics


def measure_directory():
    """Measure `conduit agents`, a broadcast and a room, on 10 nodes with 100 agents each."""
    with Testbed() as testbed:
        url = testbed.start_broker()
        nodes = [testbed.create_node(f"node-{index}") for index in range(10)]
        for node in nodes[1:]:
            node.join_via_broker(nodes[0], url)
        list_agents = _bind_command(nodes[0], CONDUIT, "agents")
        metrics = {"list_10_ms": measure_median_ms(list_agents, 15)}
        cards = [{"name": f"agent-{n}", "description": "Does one job well."} for n in range(99)]
        for node in nodes:
            testbed.connect(node).call_many("register", cards)
            nodes[0].wait_for_agent(f"agent-98@{node.name}")
        metrics["list_1000_ms"] = measure_median_ms(list_agents, 15)
        frame_count = _count_request_frames(nodes[0], url, "broadcast")
        metrics["frames_per_node"] = frame_count / (len(nodes) - 1)

        nodes[0].call("room.create", name="standup")
        members = [{"name": "standup", "agent_name": f"agent-{index}"} for index in range(10)]
        for node in nodes:
            wait_until(partial(node.call, "room.list"))
            testbed.connect(node).call_many("room.join", members)
        time.sleep(1)  # For the memberships to reach every node.
        frame_count = _count_request_frames(nodes[0], url, "send", to="room:standup")
        for node in nodes[1:]:
            inbox = node.call("inbox", agent_name="agent-9", peek=True)["messages"]
            assert any(message.get("room") for message in inbox), node.name
        return metrics | {"room_frames_per_node": frame_count / (len(nodes) - 1)}


def _count_request_frames(node, url, operation, **fields):
    own_topic = f"conduit/1/{node.call('node')['fingerprint']}"
    argv = ["mosquitto_sub", "-L", f"{url}/conduit/#", "-T", own_topic, "-F", "%l", "-W", "3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, **pipes) as subscriber:
        time.sleep(0.5)
        params = {"text": generate_payload(_BROADCAST_BYTES)}
        node.call(operation, params=params, until="queued", **fields)
        return sum(int(length) > _BROADCAST_BYTES for length in subscriber.stdout)


def measure_card_propagation():
    """Time from `register` on one node to the `roster` event on another."""
    with Testbed() as testbed:
        observer, registrar = map(testbed.connect, testbed.start_pair())
        observer.call("listen", topics=["roster"])
        durations = []
        for index in range(20):
            time.sleep(0.02)
            observer.take_events("roster")
            started_at = time.perf_counter()
            registrar.call("register", name=f"new-{index}")
            observer.read_event("roster")
            durations.append(time.perf_counter() - started_at)
            assert observer.call("agents", name=f"new-{index}")["online"]
        return {"visible_ms": statistics.median(durations) * 1000}


def measure_idle_node():
    with Testbed() as testbed:
        source, _ = testbed.start_pair()
        assert source.agent().ask("echo", "hello") == "hello"
        pid = source.pid
        time.sleep(6)  # The first maintenance pass follows start-up.
        initial_nanoseconds = get_cpu_nanoseconds(pid)
        time.sleep(_IDLE_SECONDS)
        cpu_seconds = (get_cpu_nanoseconds(pid) - initial_nanoseconds) / 1e9
        return {
            "cpu_percent": cpu_seconds / _IDLE_SECONDS * 100,
            "rss_mb": psutil.Process(pid).memory_info().rss / 1e6,
        }
