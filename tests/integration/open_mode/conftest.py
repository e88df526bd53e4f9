import pytest

from tests.support.brokers import broker
from tests.support.plain_peer import connect_plain_peer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with broker(tmp_path) as server:
        monkeypatch.setenv("CONDUIT_BROKER", server.url)
        yield server


@pytest.fixture
def peer(hub):
    with connect_plain_peer(hub) as peer:
        yield peer


@pytest.fixture
def lab(hub, nodes, tmp_path):
    """A node whose open agent `dusk` uppercases its input. Its runs are in `lab.list_runs()`."""
    lab, runs = nodes("lab"), tmp_path / "runs"
    runs.touch()
    script = f'echo "$CONDUIT_REQUEST_ID $CONDUIT_FROM $CONDUIT_VERIFIED" >> {runs}; tr a-z A-Z'
    lab.serve("dusk", "--open", "--", "sh", "-c", script)
    lab.list_runs = lambda: runs.read_text().splitlines()
    with connect_plain_peer(hub) as watcher:
        watcher.subscribe("dusk/card")
        watcher.receive(online=True)
    return lab
