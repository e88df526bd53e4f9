"""Starting, crashing, replacing and stopping a node."""

import json
import os
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.nodes import has_exited, wait_until


def test_ten_concurrent_commands_start_one_node(nodes):
    solo = nodes("solo")
    commands = [solo.spawn("status", "--json") for _ in range(10)]
    pids = {json.loads(process.communicate()[0])["pid"] for process in commands}
    assert [process.pid for process in solo.processes()] == list(pids)


def test_the_node_outlives_its_terminal_and_uses_no_network(nodes):
    solo = nodes("solo")
    solo.run("send", "--to", "solo", "hi", "--as", "other", start_new_session=True)
    node = psutil.Process(pid := solo.pid)
    os.kill(pid, signal.SIGHUP)
    assert solo.json("inbox")[0]["from"] == "other@solo"
    assert solo.pid == pid
    assert node.terminal() is None
    assert node.net_connections("inet") == []


def test_the_node_recovers_from_being_killed(nodes):
    solo = nodes("solo")
    solo.run("send", "--to", "solo", "kept")
    socket = solo.json("status")["socket"]
    solo.kill()
    assert os.path.exists(socket)
    assert solo.json("inbox")[0]["params"] == {"text": "kept"}


@pytest.mark.parametrize(("version", "replaced"), [("0.0.9", True), ("10.0.0", False)])
def test_only_a_newer_client_replaces_the_node(nodes, version, replaced):
    solo = nodes("solo")
    script = f"import conduit; conduit.__version__ = {version!r}\n"
    script += "from conduit.node.__main__ import main; main()"
    other = solo.spawn("-c", script, program=sys.executable)
    wait_until((solo.home / "node.sock").exists)
    assert (solo.json("status")["pid"] != other.pid) == replaced
    assert has_exited(other.pid) == replaced or other.wait(30) == 0


def test_a_long_home_path_works_and_has_private_permissions(nodes):
    solo = nodes("solo", "a b?#%/" + "long name " * 12 + "é")
    solo.home.mkdir(parents=True, mode=0o755)
    solo.serve("echo", "--", "cat")
    assert solo.run("ask", "--to", "echo", "hi").stdout == "hi\n"
    solo.down()
    socket = Path(solo.json("status")["socket"])
    for path in (solo.home, socket, socket.parent, solo.home / "store.db"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_down_stops_detached_handlers_and_up_restarts_them(nodes):
    solo = nodes("solo")
    assert solo.json("down")["stopped"] is False
    solo.serve("echo", "--", "cat")
    assert solo.json("down")["stopped"] is True
    wait_until(lambda: not solo.processes())
    solo.run("up")
    assert solo.run("ask", "--to", "echo", "back").stdout == "back\n"


def test_an_unusable_home_or_name_is_explained(nodes, tmp_path):
    (tmp_path / "file").touch()
    assert nodes("solo", "file").run_expecting_error("status")["code"] == "bad_home"
    assert "CONDUIT_NODE" in nodes("not a name", "named").run_expecting_error("status")["message"]
