"""A node's memory and start-up time depend on its not importing what it does not use."""

import pytest

from tests.support.brokers import broker
from tests.support.nodes import TIMEOUT_SECONDS, wait_until

UNUSED_PACKAGES = {"argparse", "jsonschema_rs", "psutil", "shutil", "truststore", "websockets"}


@pytest.mark.needs("mosquitto")
def test_a_node_on_a_plain_broker_imports_no_optional_library(nodes, tmp_path):
    laptop, lab, log_path = nodes("laptop"), nodes("lab"), tmp_path / "stderr"
    with log_path.open("w") as log:
        variables = {"PYTHONPROFILEIMPORTTIME": "1"}
        process = laptop.spawn("up", "--foreground", env=variables, stderr=log)
    wait_until(lambda: "is up as laptop" in log_path.read_text())
    with broker(tmp_path) as server:
        lab.join_via_broker(laptop, server.url)
        assert laptop.call("send", to="lab", timeout=TIMEOUT_SECONDS)["state"] == "delivered"
        laptop.down()
    process.wait(TIMEOUT_SECONDS)
    node_output = log_path.read_text().rpartition("| imported package")[
        2
    ]  # The CLI's is before it.
    modules = {line.rpartition("|")[2].strip() for line in node_output.splitlines()}
    assert "cryptography" in modules
    assert modules & UNUSED_PACKAGES == set()
