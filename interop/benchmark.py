"""What conduit costs and saves against real gateways. Run it with `interop/run --benchmark`."""

import argparse
import contextlib
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

from interop import hermes
from tests.support.nodes import Nodes
from tests.support.text_messages import wait_for_unread

QUESTION = "what is 17*23?"


def measure_call(action):
    start_time = time.perf_counter()
    result = action()
    elapsed = time.perf_counter() - start_time
    assert "391" in str(result), result
    return elapsed, result


def print_summary(label, seconds):
    median = statistics.median(seconds)
    spread = f"{min(seconds) * 1000:.1f} to {max(seconds) * 1000:.1f}"
    print(f"{label:<52}{median * 1000:9.1f} ms  ({spread})")
    return median


def measure_warm_chat(gateway, node, rounds):
    """Interleave the two commands, so that machine load affects both equally."""
    gateway.connect_node(node, "old")
    commands = (
        lambda: gateway.run("-p", "ops", "chat", "-Q", "-q", QUESTION),
        lambda: node.run("ask", "--to", "ops@old", QUESTION).stdout,
    )
    samples = [[measure_call(command)[0] for command in commands] for _ in range(rounds + 1)]
    hermes_times, conduit_times = zip(*samples[1:], strict=True)
    ratio = print_summary("hermes chat -Q -q", hermes_times) / print_summary(
        "conduit ask, warm chat", conduit_times
    )
    print(f"  {ratio:.1f} times as fast\n")


def measure_relay_turn(node, owner, rounds):
    direct, through, outside = [], [], []
    call = {"profile": "ops", "message": f"Message from 🤖 hub (@hub): {QUESTION}"}
    call |= {"from_profile": "hub", "from_handle": "hub", "from_connection": "hub"}
    measure_call(lambda: node.json("ask", "--to", "ops@new", QUESTION))

    def call_directly():
        direct.append(measure_call(lambda: owner.call("bot_relay.deliver", **call))[0])

    def call_through():
        elapsed, status = measure_call(lambda: node.json("ask", "--to", "ops@new", QUESTION))
        at = {step["state"]: step["ts"] for step in status["history"]}
        through.append(elapsed)
        outside.append(elapsed - (at["answered"] - at["read"]))

    for number in range(rounds):
        for action in (call_directly, call_through)[:: 1 if number % 2 else -1]:
            action()
    own = print_summary("bot_relay.deliver, called directly", direct)
    added = print_summary("conduit ask, through that call", through) / own - 1
    part = print_summary("  of which outside the turn, the CLI's start too", outside) / own
    print(f"  the medians differ by {added:+.1%}; the time outside the turn is {part:.1%}\n")


def measure_drain_delay(node, owner, rounds):
    submit_prompt, delays = owner.open_bot_chat("scout"), []
    for _ in range(rounds):
        submit_prompt(f"TELL hub: {QUESTION}")
        sent = owner.wait_for_event("tool.complete")["result"]["delivery_id"]
        owner.wait_for_event("bot_relay.outbox.pending")
        announced = time.time()
        message = wait_for_unread(node)
        assert message["request_id"] == sent
        delays.append(message["ts"] - announced)
        node.call("reply", request_id=sent, result="391")
        owner.wait_for_event("message.complete", "Reply from @hub")
    print_summary("from the gateway's event to the drained message", delays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; medians of {rounds}\n")
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        directory = Path(enter(tempfile.TemporaryDirectory()))
        model, node = enter(hermes.start_mock_model(directory)), enter(Nodes(directory))("hub")
        with hermes.start_gateway(hermes.RELEASE, directory / "old", model, "ops") as old:
            measure_warm_chat(old, node, rounds)
            node.run("disconnect", "old")
        if hermes.FORK_ALLOWED:
            new = enter(hermes.start_gateway(hermes.FORK, directory / "new", model, "ops", "scout"))
            new.connect_node(node, "new")
            owner = enter(new.connect_owner())
            measure_relay_turn(node, owner, rounds)
            measure_drain_delay(node, owner, rounds)
    print(f"\nload at the end {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
