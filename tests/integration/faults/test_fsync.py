"""System call traces show that each state is reported only after its fsync.

strace makes every fsync of one node slow. A state that the node reported too early would arrive
before the fsync of the page that contains it had returned.
"""

import re
import time

import pytest

from conduit.home import Home
from conduit.store import schema
from tests.support.nodes import CONDUIT, wait_until

pytestmark = pytest.mark.needs("strace")

FSYNC_DELAY_SECONDS = 0.1
_CALL = re.compile(r"\d+ +([\d.]+) (\w+)\(\d+<([^>]*)>(.*)")


class SyscallTrace:
    def __init__(self, node, path):
        self._node = node
        self._path = path
        python = CONDUIT.removesuffix("conduit") + "python"
        node.spawn(
            *("-f", "--seccomp-bpf", "-ttt", "-y", "-s", 4096, "-o", path),
            *("-e", "trace=pwrite64,write,writev,sendto,sendmsg,fsync,fdatasync"),
            *("-e", f"inject=fsync,fdatasync:delay_exit={int(FSYNC_DELAY_SECONDS * 1e6)}"),
            *(python, "-m", "conduit.node"),
            program="strace",
        )
        wait_until(lambda: node.log.count("is up") == 2)

    def list_calls(self):
        matches = filter(None, map(_CALL.match, self._path.read_text().splitlines()))
        return [
            (float(match[1]), match[2], match[3], match[4].replace("\\", "")) for match in matches
        ]

    def get_sync_time(self, request_id, state):
        """Return the end time of the first fsync after `request_id` was written in `state`."""
        # A stored history holds each state with its timestamp, as JSON.
        history = self._node.call("status", request_id=request_id)["history"]
        [entry] = (f'"{state}",{step["ts"]}' for step in history if step["state"] == state)
        written_file = None
        for timestamp, name, file, data in self.list_calls():
            if file == written_file and name.endswith("sync"):
                return timestamp + FSYNC_DELAY_SECONDS
            if file.endswith(("store.db-commits", "store.db-wal")) and entry in data:
                written_file = written_file or file
        raise AssertionError(f"{request_id} was never synced as {state}")


def test_no_state_is_reported_before_its_fsync(pair, tmp_path):
    laptop, lab = pair
    lab.down()
    trace = SyscallTrace(lab, tmp_path / "trace")
    reported_at = {}

    def record_report(node, operation, request_id, state, **fields):
        assert node.call(operation, request_id=request_id, until=state, timeout=30, **fields)["ok"]
        reported_at[request_id, state] = time.time()

    # First the traced node receives, and then it sends.
    record_report(laptop, "send", "inward", "delivered", to="lab")
    collector = lab.agent()
    collector.inbox()
    record_report(laptop, "wait", "inward", "read")
    lab.spawn("reply", "inward", "done")
    # The evidence for `answered` is the sender's disk, so this reply may precede lab's commit.
    assert laptop.call("wait", request_id="inward", timeout=30)["ok"]
    record_report(lab, "send", "outward", "queued", to="laptop")
    laptop.agent().inbox(wait=30)
    laptop.spawn("reply", "outward", "done")
    record_report(lab, "wait", "outward", "answered")

    premature = [
        key for key, timestamp in reported_at.items() if timestamp < trace.get_sync_time(*key)
    ]
    assert not premature


def test_a_restarted_node_syncs_the_existing_wal_before_any_output(pair, tmp_path):
    """A node killed between a write and its fsync leaves data that its successor can read."""
    _, lab = pair
    lab.kill()
    trace = SyscallTrace(lab, tmp_path / "trace")
    lab.call("node")
    calls = [(name, file) for _, name, file, _ in trace.list_calls()]
    log = Home(lab.home).store + "-wal"
    synced = next(n for n, (name, file) in enumerate(calls) if file == log and "sync" in name)
    assert not [file for _, file in calls[:synced] if file.endswith("store.db-commits")]
    assert not [file for _, file in calls[:synced] if file.startswith(("TCP", "socket"))]


def test_the_store_enables_fullfsync_for_macos(tmp_path):
    """On macOS, a plain fsync leaves the data in the drive's cache."""
    db = schema.connect(tmp_path / "store.db")
    names = ("synchronous", "fullfsync", "checkpoint_fullfsync")
    assert [db.execute(f"PRAGMA {name}").fetchone()[0] for name in names] == [2, 1, 1]
    db.close()
