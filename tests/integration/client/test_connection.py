"""The blocking connection, and the diagnosis of a node that cannot be reached."""

import errno
import os
import signal
import time

import pytest

from conduit.client import retry, startup
from conduit.client.connection import Connection
from conduit.deskbrid import Deskbrid
from conduit.errors import ConduitError
from conduit.home import Home
from conduit.platform import local_socket
from conduit.platform.locks import wait_for_lock
from tests.support.nodes import wait_until


def test_late_response_is_not_taken_by_the_next_call(nodes, monkeypatch):
    solo = nodes("solo").start()
    node_pid = solo.pid
    with Deskbrid("reader", home=solo.home) as client:
        solo.call("send", to="reader", params={"text": "hello"})
        os.kill(node_pid, signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(ConduitError) as error:
            patch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 0.05)
            client.agent_mailbox()
        os.kill(node_pid, signal.SIGCONT)
        assert error.value.code == "node_unavailable"
        assert "reader" in [agent["name"] for agent in client.agent_list()]
        assert len(wait_until(client.agent_mailbox)) == 1


@pytest.mark.parametrize("denied_call", ["socket", "connect"])
@pytest.mark.parametrize("error_number", [errno.EPERM, errno.EACCES])
def test_sandbox_denial_is_reported_as_such(tmp_path, monkeypatch, denied_call, error_number):
    class SandboxedSocket(local_socket._socket.socket):
        def __init__(self, *arguments):
            if denied_call == "socket":
                raise OSError(error_number, os.strerror(error_number))
            super().__init__(*arguments)

        def connect(self, path):
            raise OSError(error_number, os.strerror(error_number))

    home = Home(tmp_path / "home")
    monkeypatch.setattr(local_socket._socket, "socket", SandboxedSocket)
    for operation in (lambda: Connection(home).call("node"), lambda: startup.stop(home)):
        with pytest.raises(ConduitError, match="MCP") as error:
            operation()
        assert error.value.code == "access_denied"
    assert not os.path.exists(home.path)


@pytest.mark.parametrize(
    ("record", "expected_text"), [(b"fileserver\nother-boot\n1\n", "fileserver"), (b"", "NFS")]
)
def test_home_locked_by_another_machine_is_refused(tmp_path, monkeypatch, record, expected_text):
    monkeypatch.setattr(startup, "_UNKNOWN_HOLDER_TIMEOUT_SECONDS", 60 if record else 0.05)
    home = Home(tmp_path / "home")
    home.create()
    started_at = time.monotonic()
    with open(wait_for_lock(home.node_lock), "wb", buffering=0) as lock_file:
        lock_file.write(record)
        for operation in (startup.connect, startup.stop):
            with pytest.raises(ConduitError, match=expected_text) as error:
                operation(home)
            assert error.value.code == "bad_home"
    assert time.monotonic() - started_at < 10
    assert not os.path.exists(home.stopped)


def test_node_records_itself_as_the_holder_of_its_lock(nodes):
    solo = nodes("solo").start()
    holder = startup.read_lock_holder(Home(solo.home).node_lock)
    assert (holder.pid, holder.is_running_locally) == (solo.pid, True)
