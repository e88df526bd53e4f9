"""Keeps every test away from the real home and from public brokers."""

import os
import signal

import pytest

from tests.support.brokers import find_program
from tests.support.nodes import Nodes


@pytest.fixture(autouse=True)
def scratch_environment(tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("CONDUIT_", "XDG_", "HERMES_", "CLAUDE_", "CODEX_", "GEMINI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("CONDUIT_BROKER", "mqtt://127.0.0.1:1")


def pytest_configure():
    """A shell's background job ignores SIGINT, and the processes under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    """Deselect tests whose system program is missing. In CI that is an error, as is any skip."""
    missing_programs = {
        item: mark.args[0]
        for item in items
        for mark in item.iter_markers("needs")
        if not find_program(mark.args[0])
    }
    if missing_programs and os.environ.get("CI"):
        raise pytest.UsageError(
            f"not installed: {', '.join(sorted(set(missing_programs.values())))}"
        )
    config.hook.pytest_deselected(items=list(missing_programs))
    items[:] = [item for item in items if item not in missing_programs]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"Tests are never skipped: {report.longrepr}"
    return report


def pytest_collectreport(report):
    if report.skipped:
        raise pytest.UsageError(f"Tests are never skipped: {report.longrepr}")


@pytest.fixture
def nodes(tmp_path):
    """`nodes("lab")` is a scratch node of that name. All are stopped after the test."""
    with Nodes(tmp_path) as factory:
        yield factory


@pytest.fixture
def pair(nodes):
    """Two paired nodes, `laptop` and `lab`, on a direct link. The laptop listens."""
    laptop, lab = nodes("laptop"), nodes("lab")
    lab.join(laptop)
    return laptop, lab
