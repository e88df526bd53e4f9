import contextlib

import pytest

from tests.support.machines import clocks  # noqa: F401
from tests.support.socket_client import SocketClient, SocketHandler


@pytest.fixture
def connect():
    """`connect(node)` is a client, and `connect(node, agent, **options)` a handler."""
    with contextlib.ExitStack() as stack:

        def open_connection(node, agent=None, **options):
            client = SocketHandler(node, agent, **options) if agent else SocketClient(node)
            return stack.enter_context(client)

        yield open_connection
