"""Runs conduit and its baselines in interleaved order, and prints ratios of their medians."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

from benchmarks.rows import GROUPS
from benchmarks.subjects import SUBJECTS

ALL_ROWS = [row for rows in GROUPS.values() for row in rows]


def parse_arguments():
    names = (f"{group}: {' '.join({r.name: 0 for r in rows})}" for group, rows in GROUPS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="groups and their rows:\n  " + "\n  ".join(names),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("groups", nargs="*", choices=GROUPS, metavar="GROUP", help="default: all")
    row_names = sorted({row.name for row in ALL_ROWS})
    add("--rows", nargs="+", default=[], choices=row_names, metavar="ROW", help="only these rows")
    add("--runs", type=int, help="repeat every subject (default: the speed group 3 times)")
    add("--seconds", type=float, default=1.5, help="the length of a timed phase (default: 1.5)")
    add("--stored-messages", type=int, default=100_000, help="a large store (default: 100000)")
    add("--profile-lines", type=int, default=0, help="list the most frequent calls and statements")
    return parser.parse_args()


def run_subjects(names, arguments):
    """Return the median of each "subject.metric", and the names of the subjects that failed."""
    samples, failed_names = defaultdict(list), set()
    context = multiprocessing.get_context("spawn")
    for run_index in range(arguments.runs or 3):
        for name in names:
            subject = SUBJECTS[name]
            if name in failed_names or (run_index and not (subject.repeat or arguments.runs)):
                continue
            started_at = time.monotonic()
            try:
                with ProcessPoolExecutor(1, context) as pool:  # No subject inherits another's heap.
                    metrics = pool.submit(subject.run, vars(arguments)).result()
            except Exception:
                traceback.print_exc()
                failed_names.add(name)
                continue
            rounded = json.dumps({metric: round(value, 3) for metric, value in metrics.items()})
            print(f"{name} ({time.monotonic() - started_at:.0f} s): {rounded}", file=sys.stderr)
            for metric, value in metrics.items():
                samples[f"{name}.{metric}"].append(value)
    medians = {metric: statistics.median(values) for metric, values in samples.items()}
    return medians, failed_names


def main():
    arguments = parse_arguments()
    rows = [row for group in arguments.groups for row in GROUPS[group]]
    rows += [row for row in ALL_ROWS if row.name in arguments.rows and row not in rows]
    rows = rows or ALL_ROWS
    for name in [name for name in os.environ if name.startswith("CONDUIT_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"HOME": home, "CONDUIT_BROKER": "mqtt://127.0.0.1:1"}
        names = dict.fromkeys(name for row in rows for name in row.subjects)
        medians, failed_names = run_subjects(names, arguments)
    print("| measure | conduit | baseline | ratio | target |\n|---|--:|--:|--:|---|")
    for row in rows:
        has_failed = not failed_names.isdisjoint(row.subjects)
        print(f"| {row.title} | **failed** | | | |" if has_failed else row.format_markdown(medians))
    return bool(failed_names)


if __name__ == "__main__":
    sys.exit(main())
