"""Fixtures for tests against real Hermes: `model`, `start_release` and `start_fork`."""

import contextlib
import functools

import pytest

from interop import hermes
from tests.conftest import *  # noqa: F403 - the same scratch environment and nodes as in tests/

collect_ignore = [] if hermes.FORK_ALLOWED else ["test_relay.py"]


def pytest_terminal_summary(terminalreporter):
    if not hermes.FORK_ALLOWED:
        terminalreporter.write_line("The relay was not tested: that takes INTEROP_RELAY_FORK=1.")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with hermes.start_mock_model(tmp_path_factory.mktemp("model")) as running:
        yield running


@pytest.fixture(scope="module")
def start_gateway(tmp_path_factory, model):
    with contextlib.ExitStack() as stack:

        def start(executable, *profiles, options=()):
            home = tmp_path_factory.mktemp("hermes")
            return stack.enter_context(
                hermes.start_gateway(executable, home, model, *profiles, options=options)
            )

        yield start


@pytest.fixture(scope="module")
def start_release(start_gateway):
    """`start_release("ops")` gives a `Hermes` 0.19.0 that runs until the module ends."""
    return functools.partial(start_gateway, hermes.RELEASE)


@pytest.fixture(scope="module")
def start_fork(start_gateway):
    """The same for the fork that has the relay."""
    return functools.partial(start_gateway, hermes.FORK)
