"""A store that cannot be used is left as it is, and the message says what to do."""

import sqlite3
from contextlib import closing

from conduit.limits import MIB
from tests.support.socket_client import SocketClient

PAGE_BYTES = 16384


def overwrite(path, offset, length):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xa5" * length)


def set_pragma(path, setting):
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA {setting}")


def take_snapshot(home):
    return {
        path.name: path.read_bytes() for path in home.glob("store.db*") if "shm" not in path.name
    }


CORRUPTIONS = {
    "header": (lambda path: overwrite(path, 0, 100), "store_damaged"),
    "page": (lambda path: overwrite(path, 3 * PAGE_BYTES, PAGE_BYTES), "store_damaged"),
    "truncated": (
        lambda path: path.write_bytes(path.read_bytes()[: 5 * PAGE_BYTES]),
        "store_damaged",
    ),
    "foreign": (lambda path: set_pragma(path, "application_id = 7"), "store_damaged"),
    "newer": (lambda path: set_pragma(path, "user_version = 1000"), "store_too_new"),
}


def test_unusable_store_is_reported_and_not_modified(nodes):
    lab = nodes("lab")
    lab.call("send", to="lab", request_id="kept")
    lab.down()
    store = lab.home / "store.db"
    original = store.read_bytes()
    for name, (corrupt, code) in CORRUPTIONS.items():
        corrupt(store)
        before = take_snapshot(lab.home)
        error = lab.run_expecting_error("send", "--to", "lab", "hello")
        assert (error["code"], str(store) in error["message"]) == (code, True), name
        assert take_snapshot(lab.home) == before, name
        store.write_bytes(original)
    assert [entry["request_id"] for entry in lab.call("log")] == ["kept"]


def test_wal_of_a_newer_format_is_not_checkpointed(nodes):
    lab = nodes("lab").start()
    set_pragma(lab.home / "store.db", "user_version = 1000")
    lab.kill()
    before = take_snapshot(lab.home)
    assert before["store.db-wal"]
    assert lab.run_expecting_error("up")["code"] == "store_too_new"
    assert take_snapshot(lab.home) == before


def test_damage_found_after_start_up_stops_all_writing(nodes):
    lab = nodes("lab")
    with SocketClient(lab) as client:
        client.call_many("send", [{"to": "lab", "params": "x" * 15_000}] * 2400)
    lab.down()
    overwrite(lab.home / "store.db", 3 * MIB, 16 * PAGE_BYTES)
    assert lab.run_expecting_error("inbox")["code"] == "store_damaged"
    before = take_snapshot(lab.home)["store.db"]
    assert lab.run_expecting_error("send", "--to", "lab", "hello")["code"] == "store_damaged"
    lab.down()
    assert take_snapshot(lab.home)["store.db"] == before


def test_sqlite_that_is_too_old_is_named(nodes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sqlite3\nsqlite3.sqlite_version_info = (3, 34, 1)\n"
        "sqlite3.sqlite_version = '3.34.1'\n"
    )
    error = nodes("lab").run_expecting_error("agents", env={"PYTHONPATH": str(tmp_path)})
    assert (error["code"], "SQLite 3.34.1" in error["message"]) == ("sqlite_too_old", True)
