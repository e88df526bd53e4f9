import pytest

from tests.support.deskbrid import DeskbridClient


@pytest.fixture
def node(nodes):
    return nodes("laptop").start()


@pytest.fixture
def client():
    """`client(node, session)` returns a connection that is closed after the test."""
    connections = []

    def connect(node, session=None):
        connections.append(DeskbridClient(node, session))
        return connections[-1]

    yield connect
    for connection in connections:
        connection.close()
