"""`conduit a2a`, called by the official JavaScript clients for A2A 0.3 and 1.0."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.a2a import FrontEndProcess
from tests.support.nodes import TIMEOUT_SECONDS, Nodes
from tests.support.npm import install_dependencies

pytestmark = pytest.mark.needs("npm")

PACKAGE_DIRECTORY = Path(__file__).with_name("js_clients")


@pytest.fixture(scope="module")
def front_end(tmp_path_factory):
    install_dependencies(PACKAGE_DIRECTORY)
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        node = nodes("laptop")
        node.serve("shout", "--", "tr", "a-z", "A-Z")
        node.call("register", name="idle")
        process = FrontEndProcess(node)
        yield process
        process.stop()


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
@pytest.mark.parametrize(("version", "cancelled_state"), [("0.3", "canceled"), ("1.0", 5)])
def test_client_completes_every_call(front_end, version, cancelled_state, binding):
    process = subprocess.run(
        ["node", PACKAGE_DIRECTORY / "run_calls.js", version, binding, front_end.url],
        env=os.environ | {"TOKEN": front_end.token},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {
        "card": "shout",
        "sent": "SENT",
        "streamed": "STREAMED",
        "fetched": "SENT",
        "cancelled": cancelled_state,
        "isMissing": True,
    }
