"""Runs the deterministic simulation over many seeds: python -m soak.simulate --seeds 10000"""

import argparse
import math
import sys
import time
import traceback
from collections import Counter
from functools import partial
from multiprocessing import Pool

from tests.simulation.scenario import simulate

_PROGRESS_INTERVAL_SEEDS = 1000
_SEEDS_PER_TASK = 10


def run_seed(seed, *, print_traceback):
    """Return the counts of one seed, and print its failure."""
    counts, started_at = Counter(seeds=1), time.process_time()
    try:
        scenario = simulate(seed)
    except Exception as error:
        counts["failed"] = 1
        print(f"seed {seed}: {error!r}", flush=True)
        if print_traceback:
            traceback.print_exc()
    else:
        messages = scenario.checker.messages.values()
        counts["messages"] = sum(bool(message.committed) for message in messages)
        counts["frames"] = len(scenario.network.captured_frames)
        counts["faults"] = len(scenario.injected_faults)
    counts["cpu_seconds"] = time.process_time() - started_at
    return counts


def print_totals(totals):
    names = ("seeds", "failed", "messages", "frames", "faults")
    counts = ", ".join(f"{totals[name]:,} {name}" for name in names)
    milliseconds = 1000 * totals["cpu_seconds"] / max(totals["seeds"], 1)
    print(f"{counts}; {milliseconds:.0f} ms of CPU a seed", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop early after this")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    run = partial(run_seed, print_traceback=options.seeds == 1)
    totals, deadline = Counter(), time.monotonic() + options.seconds
    with Pool(options.jobs) as pool:
        for counts in pool.imap(run, seeds, _SEEDS_PER_TASK):  # In order, so a run can be resumed.
            totals.update(counts)
            if totals["seeds"] == len(seeds) or time.monotonic() > deadline:
                break
            if totals["seeds"] % _PROGRESS_INTERVAL_SEEDS == 0:
                print_totals(totals)
    print_totals(totals)
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
