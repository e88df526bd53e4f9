import resource
import socket

import pytest

from soak.full_disk import check_full_disk_recovery
from tests.support.nodes import wait_until

pytestmark = pytest.mark.needs("prlimit")  # That is, Linux. `make soak` fills a real disk.


class FileSizeLimit:
    """Makes every write of a node fail, without root privileges."""

    def __init__(self, node):
        self._pid = node.pid
        self._limits = resource.prlimit(self._pid, resource.RLIMIT_FSIZE)

    def __enter__(self):
        resource.prlimit(self._pid, resource.RLIMIT_FSIZE, (0, self._limits[1]))

    def __exit__(self, *_):
        resource.prlimit(self._pid, resource.RLIMIT_FSIZE, self._limits)


def test_a_node_that_cannot_write_acknowledges_nothing_and_recovers(pair):
    laptop, lab = pair
    check_full_disk_recovery(laptop, lab, FileSizeLimit(lab))


def test_a_write_that_fails_while_the_node_is_idle_loses_nothing(nodes):
    """A checkpoint runs while the node is idle, so no call can report its failure."""
    lab = nodes("lab")
    lab.call("send", to="lab", request_id="read")
    lab.run("inbox")
    with socket.socket(socket.AF_UNIX) as bystander, bystander.makefile() as lines:
        bystander.settimeout(30)
        bystander.connect(lab.call("node")["socket"])
        limit = FileSizeLimit(lab)
        lab.call("send", to="lab", request_id="unread")
        with limit:
            lines.read()  # A node closes its connections when its store fails.
    wait_until(lambda: lab.run("status", "unread", expect=None).returncode == 0)
    assert [message["request_id"] for message in lab.json("inbox")] == ["unread"]
