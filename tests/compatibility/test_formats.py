"""Every release opens every earlier release's store, whole."""

import itertools
import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from conduit.bridges.open_mqtt import EXPOSED_FLAG
from conduit.store import schema
from tests.compatibility.make_fixture import ATTACHMENT, get_contents
from tests.support.brokers import broker
from tests.support.machines import SHIFTED_CLOCK, shift_clock
from tests.support.socket_client import SocketHandler

FORMATS = range(1, len(schema.MIGRATIONS) + 1)


def copy_fixture(format_number, node_name, home):
    """Return the fixture's manifest."""
    fixture = Path(__file__).with_name(f"format-{format_number}")
    shutil.copytree(fixture / node_name, home)
    return json.loads((fixture / "contents.json").read_text())


def drop_newer_keys(actual, expected):
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {
            key: drop_newer_keys(actual[key], expected[key]) for key in actual if key in expected
        }
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(drop_newer_keys, actual, expected, strict=True))
    return actual


@pytest.mark.parametrize("format_number", FORMATS)
def test_team_opens_whole_and_delivers_its_backlog(nodes, tmp_path, monkeypatch, format_number):
    monkeypatch.setenv("PYTHONPATH", SHIFTED_CLOCK)
    laptop, lab = nodes("laptop"), nodes("lab")
    server = broker(tmp_path)
    for node in (laptop, lab):
        manifest = copy_fixture(format_number, node.name, node.home)
        shift_clock(node, manifest["made"] - time.time())
        with closing(sqlite3.connect(node.home / "store.db")) as db, db:
            db.execute(
                "UPDATE records SET value = CAST(replace(value, ?, ?) AS BLOB) "
                "WHERE kind = 'connection'",
                (manifest["broker"], server.url),
            )
        node.spawn("up")
    if format_number == 1:  # The backlog waits until `lab` is heard on protocol 2.
        for message in manifest["laptop"]["mail"]:
            if message["state"] in ("accepted", "queued"):
                message["error"] = {"code": "upgrade_required"}

    def assert_unchanged(parts):
        for node, part in itertools.product((laptop, lab), parts):
            expected = manifest[node.name][part]
            assert drop_newer_keys(get_contents(node)[part], expected) == expected

    assert_unchanged(manifest["lab"].keys() - {"cards"})
    sender = laptop.agent()
    (message,) = lab.agent().inbox()
    for file in (*message.attachments, *sender.status("answered").attachments):
        assert Path(file.path).read_bytes() == ATTACHMENT
    with server:
        laptop.wait_for_agent("echo@lab")
        lab.wait_for_agent("laptop@laptop")
        assert_unchanged(["cards"])  # Format 1 lists a peer's cards only while it has a route.
        results = [sender.wait(state, timeout=60).result for state in ("accepted", "queued")]
        assert results == [{"word": "ebb"}, {"word": "flood"}]
        if format_number >= 2:
            with SocketHandler(laptop, "pooled") as worker:
                assert worker.read_request()["request_id"] == "held"
            laptop.call("reply", agent_name="jobs", request_id="question", result="east")
            assert lab.call("wait", agent_name="clerk", request_id="question")["result"] == "east"
            post = laptop.call("send", agent_name="poster", to="room:harbour", text="again")
            assert post["result"] == {"sequence": 2}


def test_an_open_agent_of_format_1_stays_open(tmp_path):
    copy_fixture(1, "lab", tmp_path / "lab")
    with closing(sqlite3.connect(tmp_path / "lab/store.db")) as db, db:
        card = b'{"name":"dusk","open":true}'
        db.execute("INSERT INTO records (kind, key, value) VALUES ('agent', 'dusk', ?)", (card,))
    with closing(schema.connect(tmp_path / "lab/store.db")) as db:
        ((card,),) = db.execute("SELECT value FROM records WHERE kind = 'agent' AND key = 'dusk'")
    assert json.loads(card) == {"name": "dusk", "adapter_data": {EXPOSED_FLAG: True}}


@pytest.mark.parametrize("format_number", FORMATS)
def test_migrated_store_has_the_schema_of_a_new_one(tmp_path, format_number):
    """This fails if a released migration is edited. Append another instead."""

    def read_schema(path):
        with closing(schema.connect(path)) as db:
            return db.execute("SELECT name, sql FROM sqlite_schema ORDER BY name").fetchall()

    copy_fixture(format_number, "lab", tmp_path / "lab")
    assert read_schema(tmp_path / "lab/store.db") == read_schema(None)
