"""Fills the disk under a node, and frees it. Run it in a mount namespace: unshare -rm."""

import contextlib
import subprocess
import time

from conduit import ConduitError
from soak.environment import create_isolated_environment
from tests.support.nodes import wait_until

_PADDING = "x" * 100_000
# Reopening the store after a failed write shrinks its write-ahead log, by less than this.
_LARGE_TEXT = "x" * 1_000_000


def check_full_disk_recovery(laptop, lab, full_disk):
    """Within the context `full_disk`, `lab` cannot write. Return the seconds to recover."""
    release_file = laptop.home / "gate"
    lab.serve("slow", "--", "sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done; cat', release_file)
    laptop.wait_for_agent("slow@lab")
    work = {"request_id": "work", "params": {"text": _LARGE_TEXT}}
    assert laptop.call("send", to="slow", until="read", timeout=30, **work)["ok"]

    with full_disk:
        release_file.touch()
        refusal = lab.run_expecting_error("send", "--to", "laptop", "--id", "refused", _PADDING)
        assert refusal["code"] == "store_unavailable"
        assert "disk is full" in refusal["message"]
        inbound = {"request_id": "inward", "params": {"text": _LARGE_TEXT}}
        assert laptop.call("send", to="lab", timeout=1.5, **inbound)["state"] == "queued"
        assert laptop.call("status", request_id="work")["state"] == "read"

    freed_at = time.monotonic()
    assert laptop.call("wait", request_id="inward", until="delivered", timeout=30)["ok"]
    assert laptop.call("wait", request_id="work", timeout=30)["result"] == _LARGE_TEXT
    recovery_seconds = time.monotonic() - freed_at
    assert [message.request_id for message in lab.agent().inbox()] == ["inward"]
    assert lab.run_expecting_error("status", "refused")["code"] == "unknown_message"
    assert lab.call("send", to="laptop", request_id="after")["ok"]
    requests = [message for message in laptop.agent().inbox() if message.kind == "request"]
    assert [message.request_id for message in requests] == ["after"]
    return recovery_seconds


@contextlib.contextmanager
def fill_disk(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    try:
        yield
    finally:
        (disk / "filler").unlink()


def check_start_on_full_disk(laptop, lab, disk):
    for stop in (lab.kill, lab.down):
        stop()
        with fill_disk(disk):
            refusal = lab.run_expecting_error("send", "--to", "laptop", _PADDING)
            assert "disk is full" in refusal["message"], refusal
        wait_until(lambda: _try_send(lab))


def _try_send(node):
    with contextlib.suppress(ConduitError):
        return node.call("send", to="laptop")["ok"]


def main():
    with create_isolated_environment() as (directory, nodes):
        disk = directory / "disk"
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
        laptop, lab = nodes("laptop"), nodes("lab", "disk/lab")
        try:
            lab.join(laptop)
            recovery_seconds = check_full_disk_recovery(laptop, lab, fill_disk(disk))
            check_start_on_full_disk(laptop, lab, disk)
            assert "Traceback" not in lab.log, lab.log
        finally:
            lab.destroy()
            subprocess.run(["umount", disk], check=True)
    print(f"full disk: nothing falsely acknowledged, and recovered in {recovery_seconds:.1f} s")


if __name__ == "__main__":
    main()
