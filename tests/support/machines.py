"""Simulates clock steps, suspension and copied homes, and measures a node's resource use."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

SHIFTED_CLOCK = str(Path(__file__).with_name("shifted_clock"))
DAY = 24 * 3600


@pytest.fixture
def clocks(monkeypatch):
    """Enable `shift_clock` and `advance_time` for the nodes that start after this fixture."""
    monkeypatch.setenv("PYTHONPATH", SHIFTED_CLOCK)


def shift_clock(node, seconds):
    """Set the wall clock of `node` to `seconds` ahead of the true time."""
    _write_offset(f"{node.home}.clock", seconds)


def advance_time(node, seconds):
    """Make every clock of `node` read as if `seconds` more had elapsed than really have."""
    _write_offset(f"{node.home}.elapsed", seconds)


def _write_offset(path, seconds):
    temporary_path = Path(f"{path}.tmp")
    temporary_path.write_text(str(seconds))
    temporary_path.replace(path)


@contextlib.contextmanager
def suspend_node(node):
    os.kill(pid := node.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def copy_home(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("node.sock"))


def get_peak_megabytes(pid):
    """Return the peak resident set size of `pid`, on Linux."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def get_cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])
