"""Numbered messages between real nodes, under injected faults.

    north ── broker ── middle ── direct link ── south
                         └──────── visitor ───────┘

Each member sends to the other two, so a third of the messages pass through a relay. Some go to
handlers that send in turn, stream their output or ask a question, and some to a pool.
The visitor is a guest of middle, and south is a guest of the visitor.
With --cluster, the members share a NATS cluster, whose servers are killed.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import sys
import time
from collections import Counter, defaultdict
from itertools import permutations
from pathlib import Path

from conduit import AsyncAgent, ConduitError
from soak import checker, faults, recipient
from soak.environment import create_isolated_environment
from tests.support.brokers import broker
from tests.support.cluster import nats_cluster
from tests.support.machines import SHIFTED_CLOCK
from tests.support.proxy import Proxy, join_directly

_STREAM_WEIGHTS = {"once": 10, "retry": 10, "inbox": 10, "forwarder": 1, "streamer": 1, "asker": 1}
_INTERACTIVE_AGENTS = ("streamer", "asker")  # Their senders stay connected until the answer.
_POOL = "any:pooled"
_GUEST_AGENTS = ("once", "retry")
_SHARED_NAME = "reviewer"  # An agent of north, and also of the visitor.
_LONG_TTL_SECONDS = 20_000  # Longer than a run, and shorter than a clock step.


class RecipientProcess:
    """One `recipient.py`, which can be killed and started again."""

    def __init__(self, node, name, directory, forward_address):
        self.address = f"{name}@{node.name}"
        self.killed_pids = set()
        self._node = node
        self._record_path = directory / f"{self.address}.jsonl"
        self._arguments = ("-m", recipient.__name__, name, self._record_path, forward_address)

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        options = {"program": sys.executable, "stderr": None, "cwd": Path(__file__).parents[1]}
        self._process = self._node.spawn(*self._arguments, **options)

    def kill(self):
        assert self._process.poll() is None, f"{self.address} exited without being killed"
        self.killed_pids.add(self.pid)
        self._process.kill()
        self._process.wait()

    def read_observations(self):
        lines = self._record_path.read_text().splitlines()
        return [checker.Observation(*json.loads(line)) for line in lines]


class Workload:
    """The senders and recipients of a run, and the record of what each sender was told."""

    def __init__(self, directory, team, visitor, seed):
        self._team = north, middle, south = team
        self._visitor = visitor
        self._seed = seed
        self.messages = {}
        self._senders = {}  # The node and the agent name that sent each request id.
        self._calls = {}  # The task that follows each request to one of `_INTERACTIVE_AGENTS`.
        self._forward_addresses = {
            f"forwarder@{node.name}": f"serial@{successor.name}"
            for node, successor in zip(team, (middle, south, north), strict=True)
        }
        self.recipients = [
            RecipientProcess(
                node, name, directory, self._forward_addresses[f"forwarder@{node.name}"]
            )
            for node in team
            for name in ("inbox", *checker.CONCURRENCY)
        ]
        # The mailbox inbox@north stays unread, with its ttls running, until the faults have ended.
        self._late_recipient, *self.active_recipients = self.recipients
        north.call("register", name="inbox")
        for process in self.active_recipients:
            process.start()
        north.call("inbox", agent_name=_SHARED_NAME)  # First use creates the agent.
        visitor.call("register", name=_SHARED_NAME)
        for node in team:
            for process in self.recipients:
                node.wait_for_agent(process.address)
        for guest, host, agents in (
            (visitor, middle, _GUEST_AGENTS),
            (south, visitor, [_SHARED_NAME]),
        ):
            guest.call(
                "join", code=host.call("invite", listen="127.0.0.1:0", agents=agents)["code"]
            )
            guest.wait_for_agent(f"{agents[0]}@{host.name}")
        south.wait_for_agent(f"{_SHARED_NAME}@north")

    async def send_messages(self, message_count, seconds):
        """Send `message_count` messages, evenly spread over `seconds`."""
        streams = [
            (source, f"{name}@{destination.name}", weight)
            for source, destination in permutations(self._team, 2)
            for name, weight in _STREAM_WEIGHTS.items()
        ]
        streams += [(self._visitor, f"{name}@middle", 10) for name in _GUEST_AGENTS]
        streams += [(source, _POOL, 2) for source in self._team]
        slots = [(source, to) for source, to, weight in streams for _ in range(weight)]
        counts = Counter(slots[index % len(slots)] for index in range(message_count))
        async with asyncio.TaskGroup() as group:
            for (source, to), count in counts.items():
                if to.startswith(_INTERACTIVE_AGENTS):
                    group.create_task(self._start_calls(source, to, count, seconds))
                else:
                    group.create_task(self._send_stream(source, to, count, seconds))
            group.create_task(self._send_to_shared_name(seconds))

    async def collect_outcomes(self, deadline):
        """Record the final status of each message, and then of those that handlers sent."""
        self._late_recipient.start()
        if self._calls:
            await asyncio.wait(self._calls.values(), timeout=deadline - time.monotonic())
        for call in self._calls.values():
            if not call.cancel():
                call.result()
        await self._wait_for_messages(self.messages.keys() - self._calls.keys(), deadline)
        observed_ids = {
            observation.request_id
            for process in self.recipients
            for observation in process.read_observations()
        }
        child_ids = []
        nodes = {node.name: node for node in self._team}
        for parent_id, parent in list(self.messages.items()):
            if parent_id in observed_ids and parent.recipient in self._forward_addresses:
                to = self._forward_addresses[parent.recipient]
                for index in range(recipient.CHILD_COUNT):
                    child_ids.append(child_id := recipient.get_child_id(parent_id, index))
                    self.messages[child_id] = checker.SentMessage(parent_id, index, to)
                    self._senders[child_id] = nodes[parent.recipient.partition("@")[2]], "forwarder"
        await self._wait_for_messages(child_ids, deadline)

    def build_report(self):
        observations, killed_pids = defaultdict(list), defaultdict(set)
        for process in self.recipients:
            address = _POOL if process.address.startswith("pooled@") else process.address
            observations[address] += process.read_observations()
            killed_pids[address] |= process.killed_pids
        request_ids = [item.request_id for recorded in observations.values() for item in recorded]
        leaks = self._find_leaks()
        return {
            "violations": checker.find_violations(self.messages, observations, killed_pids, leaks),
            "messages": Counter(
                "guest" if node is self._visitor else "handler" if name == "forwarder" else "member"
                for node, name in self._senders.values()
            ),
            "outcomes": Counter(message.outcome for message in self.messages.values()),
            "redeliveries": len(request_ids) - len(set(request_ids)),
        }

    def _find_leaks(self):
        """Return the requests and cards that the visitor holds, but was never meant to."""
        permitted = {f"{name}@middle" for name in _GUEST_AGENTS}
        cards = [card for card in self._visitor.call("agents") if card["node"] != "visitor"]
        received = self._visitor.call("inbox", agent_name=_SHARED_NAME, peek=True)["messages"]
        return [message["request_id"] for message in received] + [
            card["address"] for card in cards if card["address"] not in permitted
        ]

    async def _send_stream(self, node, to, count, seconds):
        stream = f"{node.name}.{to.replace('@', '.').replace(':', '.')}"
        rng, started_at = random.Random(f"{self._seed} {stream}"), time.monotonic()
        async with AsyncAgent("sender", home=node.home) as sender:
            for index in range(count):
                await asyncio.sleep(started_at + seconds * index / count - time.monotonic())
                request_id = f"{stream}.{index}"
                size = 300_000 if rng.random() < 0.002 else rng.randrange(400)
                [ttl] = rng.choices([rng.uniform(0, 2), _LONG_TTL_SECONDS, None], [2, 20, 78])
                order_key = request_id if to == _POOL else stream  # A pool promises no order.
                must_fail = rng.random() < 0.05
                self._senders[request_id] = node, "sender"
                self.messages[request_id] = checker.SentMessage(
                    order_key,
                    index,
                    to,
                    size,
                    ttl,
                    time.monotonic(),
                    must_fail,
                    node is self._visitor,
                )
                params = {"id": request_id, "padding": "x" * size, "must_fail": must_fail}
                await sender.send(to, "work", params, id=request_id, ttl=ttl, until="queued")

    async def _start_calls(self, node, to, count, seconds):
        for index in range(count):
            request_id = f"{node.name}.{to.replace('@', '.')}.{index}"
            self._senders[request_id] = node, "sender"
            self.messages[request_id] = checker.SentMessage(request_id, index, to)
            self._calls[request_id] = asyncio.create_task(self._call(node, to, request_id))
            await asyncio.sleep(seconds / count)

    async def _call(self, node, to, request_id):
        """Follow the output of one request, or answer its questions, and record the outcome."""
        options = {"id": request_id, "timeout": _LONG_TTL_SECONDS}
        async with AsyncAgent("sender", home=node.home) as sender:
            try:
                if to.startswith("asker"):
                    result = await sender.ask(
                        to, "work", on_input=lambda question: question.text, **options
                    )
                else:
                    result = "".join([text async for text in sender.stream(to, "work", **options)])
                    if result == "".join(recipient.list_output_chunks(request_id)):
                        result = [request_id, 0]
                outcome = {"outcome": "answered", "result": result}
            except ConduitError as error:
                outcome = {"outcome": error.code, "error_text": error.message}
        self.messages[request_id] = self.messages[request_id]._replace(**outcome)

    async def _send_to_shared_name(self, seconds, count=10):
        """Send to a bare name that exists both inside and outside the team of south."""
        async with AsyncAgent("sender", home=self._team[2].home) as sender:
            for index in range(count):
                try:
                    await sender.send(_SHARED_NAME, "private", id=f"bare.{index}", until="queued")
                except ConduitError as refusal:
                    if refusal.code != "ambiguous_agent":
                        raise
                await asyncio.sleep(seconds / count)

    async def _wait_for_messages(self, request_ids, deadline):
        async def wait_for_next(agent, pending_ids):
            for request_id in pending_ids:
                outcome = await _wait_for_outcome(agent, request_id, deadline)
                self.messages[request_id] = self.messages[request_id]._replace(
                    finished_by=time.monotonic(), **outcome
                )

        async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as group:
            for node, name in {self._senders[request_id] for request_id in request_ids}:
                agent = await stack.enter_async_context(AsyncAgent(name, home=node.home))
                pending_ids = iter([id for id in request_ids if self._senders[id] == (node, name)])
                for _ in range(100):
                    group.create_task(wait_for_next(agent, pending_ids))


async def _wait_for_outcome(agent, request_id, deadline):
    """Return the outcome fields of a `SentMessage`. `unconfirmed` is final only at `deadline`."""
    while True:
        timeout = max(deadline - time.monotonic(), 0)
        try:
            status = await agent.wait(request_id, timeout=timeout)
        except ConduitError as error:
            return {"outcome": error.code}
        if status.error is None:
            return {"outcome": status.state, "result": status.result}
        if status.error.code != "unconfirmed" or not timeout:
            return {"outcome": status.error.code, "error_text": status.error.message}
        await asyncio.sleep(0.2)


def run_chaos(
    directory,
    nodes,
    message_count,
    seconds,
    *,
    seed=1,
    max_fault_seconds=2.0,
    fault_names=tuple(faults.FAULTS),
    cluster=False,
):
    """Run the workload under faults, and return the report. PYTHONPATH must be `SHIFTED_CLOCK`."""

    async def run_workload():
        started_at = time.monotonic()
        sending = asyncio.create_task(workload.send_messages(message_count, seconds))
        fault_counts = await faults.inject_faults(
            sending, fault_names, targets, seed=seed, max_seconds=max_fault_seconds
        )
        await sending
        faults_ended_at = time.monotonic()
        for node in targets["node"]:  # A killed node may have no client left to restart it.
            node.call("node")
        await workload.collect_outcomes(faults_ended_at + 60 + message_count / 500)
        return {
            "faults": fault_counts,
            "seconds under faults": round(faults_ended_at - started_at),
            "seconds to settle": round(time.monotonic() - faults_ended_at, 1),
        }

    team = north, middle, south = nodes("north"), nodes("middle"), nodes("south")
    visitor = nodes("visitor")
    with contextlib.ExitStack() as stack:
        if cluster:
            servers, url = stack.enter_context(nats_cluster(directory))
            proxies = []
            south.join_via_broker(middle, url)
        else:
            servers = [stack.enter_context(broker(directory))]
            proxies = [stack.enter_context(Proxy(servers[0].port))]
            url = f"mqtt://127.0.0.1:{proxies[0].port}"
            proxies.append(stack.enter_context(join_directly(south, middle)))
        north.join_via_broker(middle, url)
        workload = Workload(directory, team, visitor, seed)
        targets = {"node": [*team, visitor], "recipient": workload.active_recipients}
        targets |= {"broker": servers, "link": proxies}
        return asyncio.run(run_workload()) | workload.build_report()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--messages", type=int, default=100_000)
    add("--seconds", type=float, default=180, help="the duration over which to spread the sends")
    add("--seed", type=int, default=1)
    add("--max-fault-seconds", type=float, default=2.0)
    add("--without", nargs="+", default=[], choices=faults.FAULTS, help="faults to leave out")
    add("--cluster", action="store_true")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = SHIFTED_CLOCK
    with create_isolated_environment() as (directory, nodes):
        report = run_chaos(
            directory,
            nodes,
            arguments.messages,
            arguments.seconds,
            seed=arguments.seed,
            max_fault_seconds=arguments.max_fault_seconds,
            fault_names=[name for name in faults.FAULTS if name not in arguments.without],
            cluster=arguments.cluster,
        )
    violations = report.pop("violations")
    for name, value in report.items():
        print(f"{name}: {dict(sorted(value.items())) if isinstance(value, dict) else value}")
    for name, request_ids in violations.items():
        print(f"{name}: {len(request_ids)}", *request_ids[:10])
    return any(violations.values())


if __name__ == "__main__":
    sys.exit(main())
