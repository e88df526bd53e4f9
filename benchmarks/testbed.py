"""Nodes, brokers and echo agents for the benchmarks, each in a process of its own."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import uvloop

from benchmarks.timing import generate_payload
from conduit import AsyncAgent
from tests.support.brokers import Server, free_port, mosquitto
from tests.support.nodes import Nodes
from tests.support.socket_client import SocketClient


class Testbed(ExitStack):
    """Owns a temporary directory and every process that one benchmark starts."""

    def __enter__(self):
        super().__enter__()
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.create_node = self.enter_context(Nodes(self.directory))
        return self

    def start_server(self, argv, port):
        return self.enter_context(Server(argv, port, self.directory))

    def start_module(self, module, *arguments):
        process = subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)])
        self.enter_context(process)
        self.callback(process.kill)

    def start_broker(self, delay_ms=0):
        """Start Mosquitto and return its URL. `delay_ms` is the one-way delay between clients."""
        server = self.enter_context(mosquitto(self.directory, log_type="error"))
        if delay_ms:
            port = free_port()
            arguments = map(str, (port, server.port, delay_ms / 2))
            argv = [sys.executable, "-m", "benchmarks.delay_proxy", *arguments]
            server = self.start_server(argv, port)
        return server.url

    def start_pair(self, link="mqtt", delay_ms=0):
        """Return the node to send from, and the node that serves `echo`."""
        source = destination = self.create_node("source").start()
        if link != "local":
            destination = self.create_node("destination")
        if link == "mqtt":
            destination.join_via_broker(source, self.start_broker(delay_ms))
        elif link == "direct":
            destination.join(source)
        elif link == "relay":
            relay = self.create_node("relay")
            source.join(relay)
            destination.join(relay)
        self.start_echo_agent(destination)
        source.wait_for_agent(f"echo@{destination.name}")
        return source, destination

    def start_echo_agent(self, node, *options):
        """Serve `echo` on `node`. Its process is then `self.echo_process`."""
        arguments = ("-m", "benchmarks.echo_agent", *options)
        self.echo_process = node.spawn(*arguments, program=sys.executable, stderr=None)
        self.echo_process.stdout.readline()

    def connect(self, node):
        return self.enter_context(SocketClient(node))


def run_with_sdk(node, workload, to="echo"):
    """Return the result of `workload(call)`, where `call` asks `to` through the SDK."""

    async def run_workload():
        async with AsyncAgent("caller", home=node.home) as agent:
            return await workload(lambda text: agent.ask(to, "message", {"text": text}))

    return uvloop.run(run_workload())


def store_finished_messages(node, count):
    """Add `count` answered and collected messages to the store of `node`."""
    body = {"text": generate_payload()}
    with SocketClient(node) as client:
        for first_index in range(0, count, 1000):
            indexes = range(first_index, min(first_index + 1000, count))
            requests = [{"request_id": f"stored-{index}", "brief": True} for index in indexes]
            send = {"to": node.name, "agent_name": "archive", "params": body}
            client.call_many("send", [request | send for request in requests])
            client.call_many("reply", [request | {"result": body} for request in requests])
            client.call("confirm", numbers=client.call("inbox", agent_name="archive")["leased"])


def get_cpu_nanoseconds(pid):
    """Return the CPU time of the live threads of `pid`, at a finer resolution than psutil's."""
    paths = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in paths)


def get_total_cpu_seconds(nodes):
    """Return the CPU time of this process, and of `nodes` with their handlers."""
    processes = [psutil.Process(), *(process for node in nodes for process in node.processes())]
    return sum(sum(process.cpu_times()[:2]) for process in processes)
