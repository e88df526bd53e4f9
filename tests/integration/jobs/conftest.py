import pytest

from tests.support.machines import clocks  # noqa: F401
from tests.support.nodes import Nodes


@pytest.fixture(scope="module")
def solo(tmp_path_factory):
    """A node that the tests of one module share. Each test uses agent names of its own."""
    with Nodes(tmp_path_factory.mktemp("jobs")) as create_node:
        yield create_node("solo")
