"""Counts the Python calls and SQL statements of this process, without a change to conduit.

A Python call is the start of a function, generator or coroutine that is written in Python. Each
row of an `executemany` counts as a statement.
"""

import json
import os
import re
import signal
import sqlite3
import sys
from collections import Counter

_STATEMENT_PREFIX = re.compile(r"\s*([^'\d]{0,60})")  # Ends before the first bound value.
_calls = Counter()
_statements = Counter()


def start_counting():
    def count_call(code, _offset):
        _calls[code] += 1

    def count_statement(sql):
        _statements[_STATEMENT_PREFIX.match(sql)[1]] += 1

    def connect_with_trace(*args, _connect=sqlite3.connect, **options):
        connection = _connect(*args, **options)
        connection.set_trace_callback(count_statement)
        return connection

    sqlite3.connect = connect_with_trace
    monitoring = sys.monitoring
    monitoring.use_tool_id(monitoring.PROFILER_ID, "call counter")
    monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.PY_START, count_call)
    monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.PY_START)


def take_counts():
    """Return the counts since the previous call, by function and by statement."""
    calls, statements = dict(_calls), dict(_statements)
    functions = Counter()
    for code, count in calls.items():
        if f"{os.sep}benchmarks{os.sep}" not in code.co_filename:
            functions[f"{os.path.basename(code.co_filename)}:{code.co_qualname}"] += count
    _calls.clear()  # Last, so that the calls above are not counted.
    _statements.clear()
    return {"calls": functions, "statements": statements}


def report_on_signal(directory):
    """On SIGUSR1, write the result of `take_counts` to `directory`/PID.json."""

    def write_report(*_):
        path, report = f"{directory}/{os.getpid()}.json", json.dumps(take_counts())
        with open(f"{path}.tmp", "w") as file:
            file.write(report)
        os.replace(f"{path}.tmp", path)

    signal.signal(signal.SIGUSR1, write_report)
