"""Compares the drain rates of a long and a short backlog, and checks the mailbox limit."""

import argparse
import asyncio
import sys
import time

from conduit import AsyncAgent
from conduit.limits import UNREAD_MESSAGES
from soak.environment import create_isolated_environment
from tests.support.machines import get_cpu_seconds, get_peak_megabytes
from tests.support.nodes import wait_until

_PARAMS = {"text": "x" * 200}


async def queue_messages(node, count):
    """Queue `count` messages, and return the request id of the last."""
    async with AsyncAgent(home=node.home) as sender:

        async def send(indexes):
            for _ in indexes:
                await sender.send("sink", "work", _PARAMS, until="queued")

        indexes = iter(range(count - 1))
        await asyncio.gather(*(send(indexes) for _ in range(200)))
        return (await sender.send("sink", "work", _PARAMS, until="queued")).request_id


async def answer_all(laptop, lab, last_id):
    async def work(text: str):
        return len(text)

    async with AsyncAgent("sink", home=lab.home) as sink, AsyncAgent(home=laptop.home) as sender:
        sink.method(work)
        serving = asyncio.create_task(sink.serve(64))
        assert (await sender.wait(last_id, timeout=900)).ok
        serving.cancel()
        await asyncio.wait([serving])


def create_backlog(nodes, count):
    """Return two nodes, and the id of the last of `count` messages queued for the stopped one."""
    laptop, lab = nodes("laptop", f"laptop-{count}"), nodes("lab", f"lab-{count}")
    laptop.join(lab)
    lab.call("register", name="sink")
    laptop.wait_for_agent("sink@lab")
    lab.down()
    return laptop, lab, asyncio.run(queue_messages(laptop, count))


def measure_drain(nodes, count):
    """Return each phase's messages per elapsed second and per CPU second, and the peak memory."""
    laptop, lab, last_id = create_backlog(nodes, count)
    queueing_peak = get_peak_megabytes(laptop.pid)
    laptop.down()  # The backlog must come from the disk.
    pids, rates = (lab.pid, laptop.pid), {}
    phases = {
        "delivered": lambda: laptop.call(
            "wait", request_id=last_id, until="delivered", timeout=900
        ),
        "answered": lambda: asyncio.run(answer_all(laptop, lab, last_id)),
    }
    for state, phase in phases.items():
        started_at, initial_cpu_seconds = time.monotonic(), sum(map(get_cpu_seconds, pids))
        phase()
        rates[f"{state} a second"] = count / (time.monotonic() - started_at)
        rates[f"{state} a CPU second"] = count / (
            sum(map(get_cpu_seconds, pids)) - initial_cpu_seconds
        )
        assert laptop.call("status", request_id=last_id)["state"] == state
    peak = max(queueing_peak, *map(get_peak_megabytes, pids))
    print(
        f"{count:,}:", *(f"{rate:,.0f} {name}," for name, rate in rates.items()), f"{peak:.0f} MB"
    )
    laptop.down()
    lab.down()
    return rates, peak


def check_mailbox_limit(nodes):
    laptop, lab, last_id = create_backlog(nodes, UNREAD_MESSAGES + 1)
    lab.run("up")
    error = wait_until(lambda: laptop.call("status", request_id=last_id)["error"], 900)
    assert error["code"] == "mailbox_full"
    assert lab.call("agents", name="sink")["unread"] == UNREAD_MESSAGES
    assert laptop.call("send", to="lab")["ok"]
    with lab.agent("sink") as sink:
        sink.inbox(limit=1)
    assert laptop.call("wait", request_id=last_id, until="delivered", timeout=30)["ok"]
    print(f"message {UNREAD_MESSAGES + 1:,} stayed queued until the mailbox had capacity")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=200_000, help="the long backlog")
    count = parser.parse_args().messages
    with create_isolated_environment() as (_, nodes):
        (short, _), (long, peak) = measure_drain(nodes, count // 10), measure_drain(nodes, count)
        ratios = {name: long[name] / short[name] for name in short}
        print("long against short:", *(f"{ratio:.0%} {name}," for name, ratio in ratios.items()))
        check_mailbox_limit(nodes)
    return peak >= 150 or min(ratio for name, ratio in ratios.items() if "CPU" in name) < 0.8


if __name__ == "__main__":
    sys.exit(main())
