"""What a client sees of a runtime that has closed."""

import json
from unittest.mock import Mock

from conduit.home import Home
from conduit.node.adapters import load_adapters
from conduit.node.client_connection import ClientConnection
from conduit.node.operations import load_operations
from conduit.node.runtime import Runtime
from conduit.node.supervisor import Supervisor


async def test_call_during_a_restart_gets_no_error_so_that_its_client_repeats_it(tmp_path):
    load_operations()
    load_adapters()
    home = Home(tmp_path)
    home.create()
    runtime = Runtime(home, "node", Supervisor(home, Mock()), Mock(), Mock())
    runtime.shut_down()
    await runtime.wait_closed()
    connection, written = ClientConnection(lambda: runtime), bytearray()
    transport = Mock(write=written.extend, is_closing=lambda: False)
    connection.connection_made(transport)

    connection.data_received(b'{"type": "nodes", "id": "1"}\n')

    transport.close.assert_called_once()
    assert [json.loads(line)["type"] for line in written.splitlines()] == ["connected"]
