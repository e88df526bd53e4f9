"""Runs each fuzz test of tests/fuzz on new random inputs, for a set time: python -m soak.fuzz"""

import argparse
import importlib
import random
import time

TARGETS = {
    "items": "frames.test_arbitrary_items_from_a_peer_leave_the_node_working",
    "handshakes": "frames.test_arbitrary_handshake_and_key_frames_leave_the_node_working",
    "bytes": "frames.test_unauthenticated_bytes_change_nothing",
    "codes": "frames.test_invitation_code_is_parsed_exactly_or_refused",
    "socket": "requests.test_arbitrary_socket_lines_are_answered_or_refused",
    "open": "requests.test_arbitrary_open_payloads_are_stored_unverified_or_dropped",
}
_INPUT_BYTES = 4096


def run_fuzzer(target, seconds, seed):
    """Return the number of inputs that the test accepted. Raises if it fails on one."""
    module, _, name = TARGETS[target].partition(".")
    test = getattr(importlib.import_module(f"tests.fuzz.test_fuzz_{module}"), name)
    rng, deadline, input_count = random.Random(seed), time.process_time() + seconds, 0
    while time.process_time() < deadline:
        input_count += test.hypothesis.fuzz_one_input(rng.randbytes(_INPUT_BYTES)) is not None
    return input_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=30, help="of CPU time, for each target")
    parser.add_argument("--seed", type=int, default=int(time.time()))
    options = parser.parse_args()
    print(f"seed {options.seed}")
    for target in options.targets:
        input_count = run_fuzzer(target, options.seconds, options.seed)
        print(f"{target}: {input_count:,} inputs", flush=True)
        assert input_count, "the test accepted no input"


if __name__ == "__main__":
    main()
