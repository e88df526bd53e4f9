"""Measures the recovery from a suspend, a black-holed link and a cloned home, on each route."""

import contextlib
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from soak.environment import create_isolated_environment
from tests.support.brokers import broker
from tests.support.machines import DAY, SHIFTED_CLOCK, copy_home, shift_clock, suspend_node
from tests.support.nodes import wait_until
from tests.support.proxy import Proxy, join_directly

ROUTES = ("broker", "dialling", "listening")
_SUSPEND_SECONDS = 60  # Longer than every timeout of the peer, so equivalent to a day.


@contextlib.contextmanager
def link_nodes(nodes, directory, route):
    """Yield a laptop whose clock is a day behind, a lab, and the proxy that the laptop uses."""
    laptop, lab = nodes("laptop"), nodes("lab")
    shift_clock(laptop, -DAY)
    if route == "broker":
        with broker(directory) as server, Proxy(server.port) as network:
            laptop.disable_direct_paths()
            code = lab.call("invite", broker=server.url)["code"]
            laptop.call("join", code=code, broker=f"mqtt://127.0.0.1:{network.port}")
            yield laptop, lab, network
    else:
        with join_directly(*((laptop, lab) if route == "dialling" else (lab, laptop))) as network:
            yield laptop, lab, network


def measure_resume(seconds, laptop, lab, network):
    """Suspend `laptop`, step its clock a day, and return the seconds until delivery both ways."""
    network.black_hole()
    network.blocked = True
    outbound = _queue_message(laptop, lab)
    with suspend_node(laptop):
        inbound = _queue_message(lab, laptop)
        time.sleep(seconds)
        shift_clock(laptop, 0)
        network.blocked = False
    return _measure_delivery(outbound, inbound)


def measure_black_hole(laptop, lab, network):
    network.black_hole()
    return _measure_delivery(_queue_message(laptop, lab), _queue_message(lab, laptop))


def measure_clone_detection(original, duplicate, peer):
    """Copy the home of `original`. Return the seconds until `peer` and one copy report it."""

    def list_cloned_nodes(node):
        return [peer["name"] for peer in node.call("nodes") if peer["cloned"]]

    with suspend_node(original):
        copy_home(original.home, duplicate.home)
    duplicate.run("up")
    started_at = time.monotonic()
    assert wait_until(lambda: list_cloned_nodes(peer), 90) == [original.name]
    assert wait_until(lambda: list_cloned_nodes(original) or list_cloned_nodes(duplicate), 90) == [
        original.name
    ]
    return time.monotonic() - started_at


def _queue_message(sender, recipient):
    return sender, sender.call("send", to=recipient.name, until="queued")["request_id"]


def _measure_delivery(*messages):
    started_at = time.monotonic()
    for sender, request_id in messages:
        assert sender.call("wait", request_id=request_id, until="delivered", timeout=150)["ok"]
    return time.monotonic() - started_at


def _measure_route(route):
    with (
        create_isolated_environment() as (directory, nodes),
        link_nodes(nodes, directory, route) as (laptop, lab, network),
    ):
        seconds = {"waking": measure_resume(_SUSPEND_SECONDS, laptop, lab, network)}
        seconds["black hole"] = measure_black_hole(laptop, lab, network)
        if route != "listening":  # No peer would connect to the duplicate.
            duplicate = nodes("laptop", "twin")
            seconds["clone named"] = measure_clone_detection(laptop, duplicate, lab)
            pending = _queue_message(lab, laptop)
            duplicate.down()
            seconds["clone forgotten"] = _measure_delivery(pending)
    print(f"{route}:", ", ".join(f"{name} {duration:.1f} s" for name, duration in seconds.items()))
    return seconds["waking"]


def main():
    os.environ["PYTHONPATH"] = SHIFTED_CLOCK
    with ProcessPoolExecutor(len(ROUTES)) as pool:
        return max(pool.map(_measure_route, ROUTES)) >= 5


if __name__ == "__main__":
    sys.exit(main())
