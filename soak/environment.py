"""The isolated environment of the soak scripts."""

import contextlib
import os
import tempfile
from pathlib import Path

from tests.support.nodes import Nodes


@contextlib.contextmanager
def create_isolated_environment():
    """Yield a temporary directory and a node factory, isolated from real homes and brokers."""
    for name in [name for name in os.environ if name.startswith("CONDUIT_")]:
        del os.environ[name]
    os.environ["CONDUIT_BROKER"] = "mqtt://127.0.0.1:1"
    with tempfile.TemporaryDirectory(prefix="soak-") as directory, Nodes(Path(directory)) as nodes:
        yield Path(directory), nodes
