"""Starts the call counter in each Python process that has this directory in PYTHONPATH."""

import os

import call_counter

call_counter.start_counting()
call_counter.report_on_signal(os.environ["BENCHMARK_REPORT_DIRECTORY"])
