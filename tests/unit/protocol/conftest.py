import pytest

from tests.support.protocol_harness import ProtocolHarness


@pytest.fixture
def harness():
    return ProtocolHarness()


@pytest.fixture
def ann(harness):
    return harness.add_node("ann")


@pytest.fixture
def bob(harness, ann):
    return harness.add_node("bob", ann)
