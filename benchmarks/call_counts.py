"""Python calls and SQL statements per round trip, which vary far less than timings do."""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

from benchmarks.instrumentation import call_counter
from benchmarks.testbed import Testbed, run_with_sdk
from benchmarks.timing import IN_FLIGHT, generate_load
from tests.support.nodes import wait_until


def count_calls(seconds, profile_lines=0):
    """Count in each process of the main path, with one and with `IN_FLIGHT` requests in flight.

    Prints the `profile_lines` most frequent functions and statements of each process to stderr.
    """
    with Testbed() as testbed:
        os.environ["PYTHONPATH"] = str(Path(call_counter.__file__).parent)
        os.environ["BENCHMARK_REPORT_DIRECTORY"] = str(testbed.directory)
        source, destination = testbed.start_pair()
        pids = {"source": source.pid, "destination": destination.pid}
        pids["handler"] = testbed.echo_process.pid

        def take_all_counts():
            counts = {"caller": call_counter.take_counts()}
            for process, pid in pids.items():
                os.kill(pid, signal.SIGUSR1)
                wait_until((path := testbed.directory / f"{pid}.json").exists)
                counts[process] = json.loads(path.read_text())
                path.unlink()
            call_counter.take_counts()  # Discards the calls that the loop above made.
            return counts

        async def count_under_load(call):
            metrics = Counter()
            await generate_load(call, seconds / 4, IN_FLIGHT)
            for in_flight in (1, IN_FLIGHT):
                take_all_counts()
                reply_count = len(await generate_load(call, seconds, in_flight))
                for process, report in take_all_counts().items():
                    for kind, counts in report.items():
                        for scope in (process, "total"):
                            metrics[f"{kind}_{scope}_{in_flight}"] += (
                                sum(counts.values()) / reply_count
                            )
                        for name, count in Counter(counts).most_common(profile_lines):
                            label = f"{process}, {in_flight} in flight: {' '.join(name.split())}"
                            print(f"{count / reply_count:8.2f}  {label}", file=sys.stderr)
            return dict(metrics)

        call_counter.start_counting()
        return run_with_sdk(source, count_under_load)
