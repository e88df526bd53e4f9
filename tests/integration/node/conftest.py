import os

import pytest

from tests.support.machines import SHIFTED_CLOCK, clocks  # noqa: F401
from tests.support.nodes import Nodes


@pytest.fixture(scope="module")
def shared_nodes(tmp_path_factory):
    """Like `nodes`, for all tests of a module. Each test must use agent names of its own."""
    with pytest.MonkeyPatch.context() as patch, Nodes(tmp_path_factory.mktemp("shared")) as factory:
        for name in [name for name in os.environ if name.startswith("CONDUIT_")]:
            patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("CONDUIT_BROKER", "mqtt://127.0.0.1:1")
        patch.setenv("PYTHONPATH", SHIFTED_CLOCK)
        yield factory


@pytest.fixture(scope="module")
def shared_pair(shared_nodes):
    """Like `pair`, for all tests of a module."""
    laptop, lab = shared_nodes("laptop"), shared_nodes("lab")
    lab.join(laptop)
    return laptop, lab
