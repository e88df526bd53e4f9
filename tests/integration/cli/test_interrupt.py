"""Ctrl-C in a sending command."""

import json
import signal

from conduit import limits
from tests.support.nodes import TIMEOUT_SECONDS, wait_until


def test_sigint_during_an_attachment_copy_reports_interrupted_and_stores_nothing(nodes, tmp_path):
    node = nodes("laptop")
    source = tmp_path / "sparse"
    with source.open("wb") as file:
        file.truncate(limits.ATTACHMENT_BYTES)
    process = node.spawn(
        "send", "--to", "laptop", "--id", "large", "--json", *["--attach", source] * 4
    )
    wait_until(lambda: list((node.home / "files").glob("*/sparse")))
    process.send_signal(signal.SIGINT)
    stdout, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, json.loads(stdout)["error"]["code"]) == (130, "interrupted")
    assert node.run_expecting_error("status", "large")["code"] == "unknown_message"
    assert not list((node.home / "files").iterdir())
