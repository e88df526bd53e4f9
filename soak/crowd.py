"""Many real nodes on one Mosquitto: their idle cost, and the cost of one more join."""

import argparse
import contextlib
import time

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from conduit import ConduitError
from soak.environment import create_isolated_environment
from tests.support.brokers import mosquitto
from tests.support.machines import get_cpu_seconds, get_peak_megabytes
from tests.support.nodes import wait_until

_DESCRIPTION = "Reads the sources that it is given, and writes a short report on them."


class FrameCounter:
    """Counts the frames that pass the broker."""

    def __init__(self, port):
        self._frames = self._bytes = 0
        self.client = Client(CallbackAPIVersion.VERSION2)
        self.client.on_message = self._count_frame
        self.client.connect("127.0.0.1", port)
        self.client.subscribe("conduit/1/+")
        self.client.loop_start()

    def _count_frame(self, _client, _data, message):
        self._frames += 1
        self._bytes += len(message.payload)

    def count_during(self, action):
        """Run `action`, and return the seconds, frames and bytes that it took."""
        started_at, frames, size = time.monotonic(), self._frames, self._bytes
        action()
        return time.monotonic() - started_at, self._frames - frames, self._bytes - size


def register_agents(node, agents):
    for index in range(agents - 1):  # Each node has one agent already.
        node.call("register", name=f"{node.name}-{index}", description=_DESCRIPTION)
    return node


def wait_until_known(team, agents):
    for node in team:
        wait_until(
            lambda node=node: sum(card["online"] for card in node.call("agents")) == agents, 600
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50)
    parser.add_argument("--agents", type=int, default=20, help="on each node")
    parser.add_argument("--idle", type=float, default=30, help="seconds")
    args = parser.parse_args()
    with create_isolated_environment() as (directory, nodes), mosquitto(directory) as server:
        team = [register_agents(nodes(f"node{index}"), args.agents) for index in range(args.nodes)]
        first, *others, last = team
        for node in others:
            node.join_via_broker(first, server.url)
        wait_until_known(team[:-1], args.agents * (args.nodes - 1))
        counter = FrameCounter(server.port)
        time.sleep(12)  # One keepalive interval, for the traffic of earlier joins to end.

        def join():
            last.join_via_broker(first, server.url)
            for node in team[:-1]:
                wait_until(lambda node=node: _is_agent_online(node, last), 600)
            wait_until_known([last], args.agents * args.nodes)

        seconds, *during_join = counter.count_during(join)
        _, *after_join = counter.count_during(lambda: time.sleep(12))
        pids = [node.pid for node in team]
        cpu = sum(map(get_cpu_seconds, pids))
        idle, frames, size = counter.count_during(lambda: time.sleep(args.idle))
        cpu = (sum(map(get_cpu_seconds, pids)) - cpu) / idle / args.nodes
        counter.client.loop_stop()
        idle_fraction = (seconds + 12) / idle
        join_bytes = during_join[1] + after_join[1] - size * idle_fraction

        print(f"{args.nodes} nodes, {args.nodes * args.agents} agents")
        print(f"idle: {frames / idle:.0f} frames and {size / idle / 1000:.1f} kB a second in all")
        print(
            f"a node: {cpu:.2%} of a core, and {max(map(get_peak_megabytes, pids)):.0f} MB at most"
        )
        print(
            f"a join: known to all in {seconds:.1f} s, for "
            f"{during_join[0] + after_join[0] - frames * idle_fraction:,.0f} "
            f"frames and {join_bytes / 1000:,.0f} kB above idle"
        )
        started_at = time.monotonic()
        sent = last.call("broadcast", params={"text": "hello"}, timeout=120)
        assert sent["ok"] and len(sent["recipients"]) == args.nodes * args.agents
        print(f"a broadcast: delivered to every agent in {time.monotonic() - started_at:.2f} s")


def _is_agent_online(node, newcomer):
    with contextlib.suppress(ConduitError):
        return node.call("agents", name=f"{newcomer.name}@{newcomer.name}")["online"]


if __name__ == "__main__":
    main()
