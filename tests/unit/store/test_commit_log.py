"""A commit is durable whether or not its changes have reached the table `messages`."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from conduit.errors import StorageError
from conduit.model.message import ErrorInfo
from conduit.model.states import State
from conduit.platform.durable_file import BLOCK_BYTES
from conduit.protocol.storage import RecordKind
from conduit.store import schema
from conduit.store.storage import SqliteStorage
from tests.support.log_file import MemoryLogFile
from tests.support.records import create_record

PARAMS = '{"text": "Grüße"}'.encode()


def insert(storage, request_id, params=PARAMS):
    message = create_record(request_id, params, extra={"huge": 2**80})
    storage.insert_message(message)
    return message


def take_snapshot(storage, row_ids):
    return [
        (
            storage.get_params(message),
            storage.get_result(message),
            repr(replace(message, stored_params=None, stored_result=None)),
        )
        for message in map(storage.get_message, row_ids)
    ]


@pytest.mark.parametrize("is_applied", [False, True])
@pytest.mark.parametrize("result", [b"[391]", b'"%b"' % (b"x" * 100_000)], ids=["small", "large"])
def test_crash_keeps_exactly_the_committed_changes(tmp_path, is_applied, result):
    storage = SqliteStorage.open(tmp_path / "store.db")
    answered, blocked = insert(storage, "answered"), insert(storage, "blocked")
    storage.commit()
    storage.checkpoint()
    insert(storage, "late")
    answered.state = State.ANSWERED
    storage.save_result(answered, result)
    storage.commit()
    blocked.error = ErrorInfo("turn_budget", "Later.")
    storage.save_message(blocked)
    storage.commit()
    assert storage.read("SELECT state FROM messages") == [("queued",), ("queued",)]
    committed = take_snapshot(storage, (1, 2, 3))

    insert(storage, "uncommitted")
    blocked.state = State.FAILED
    storage.save_message(blocked)
    if is_applied:
        storage.apply_commit_log()
    storage.close()

    with closing(SqliteStorage.open(tmp_path / "store.db")) as storage:
        assert take_snapshot(storage, (1, 2, 3)) == committed
        assert committed[0][1] == result
        assert insert(storage, "next").row_id == 4


@pytest.mark.parametrize("size", [10, 20_000, 1_000_000])
def test_log_size_is_bounded(size):
    with closing(schema.connect(None)) as db:
        log_file, message_count = MemoryLogFile(), 20_000_000 // (size + 10_000)
        storage = SqliteStorage(db, log_file)
        for index in range(message_count):
            insert(storage, str(index), b'"%s"' % (b"x" * size))
            storage.commit()
        assert size < len(log_file.read()) <= 2**22 + size
        storage.apply_commit_log()
        assert storage.read("SELECT count(*) FROM messages") == [(message_count,)]


def write_three_entries(path):
    """Return the log's file, whose entries have one block each."""
    with closing(SqliteStorage.open(path)) as storage:
        for request_id in "abc":
            insert(storage, request_id)
            storage.commit()
    return path.with_name("store.db-commits")


def list_ids(path):
    with closing(SqliteStorage.open(path)) as storage:
        return [request_id for (request_id,) in storage.read("SELECT id FROM messages ORDER BY 1")]


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("offset", [0, 8, 12, 40], ids=["generation", "length", "crc", "changes"])
def test_torn_last_entry_is_dropped_and_earlier_corruption_is_damage(tmp_path, offset):
    path = tmp_path / "store.db"
    log_path = write_three_entries(path)
    flip_byte(log_path, BLOCK_BYTES + offset)
    with pytest.raises(StorageError) as caught:
        SqliteStorage.open(path)
    assert caught.value.error.code == "store_damaged"
    flip_byte(log_path, BLOCK_BYTES + offset)
    flip_byte(log_path, 2 * BLOCK_BYTES + offset)
    assert list_ids(path) == ["a", "b"]


def test_applied_entries_are_not_replayed(tmp_path):
    path = tmp_path / "store.db"
    write_three_entries(path)
    with closing(SqliteStorage.open(path)) as storage:
        storage.delete_content(storage.get_message(2), None)
        storage.commit()
        insert(storage, "d")
        storage.commit()
    assert list_ids(path) == ["a", "c", "d"]


def test_entry_larger_than_the_write_buffer_is_replayed(tmp_path):
    path, request_ids = tmp_path / "store.db", [f"{index:03}" for index in range(200)]
    with closing(SqliteStorage.open(path)) as storage:
        for request_id in request_ids:
            insert(storage, request_id, b'"%b"' % (b"x" * 15_000))
        storage.commit()
        assert storage.read("SELECT count(*) FROM messages") == [(0,)]
    assert list_ids(path) == request_ids


def test_message_and_record_of_one_commit_are_atomic(tmp_path):
    path = tmp_path / "store.db"
    with closing(SqliteStorage.open(path)) as storage:
        insert(storage, "a")
        storage.put_record(RecordKind.SETTING, "key", b"1")
        storage.commit()
    assert path.with_name("store.db-commits").read_bytes() == b""
    assert list_ids(path) == ["a"]


def test_writes_are_refused_after_an_implicit_rollback():
    with closing(schema.connect(None)) as db:
        storage = SqliteStorage(db, log_file := MemoryLogFile())
        insert(storage, "kept")
        storage.commit()
        storage.apply_commit_log()
        db.execute("ROLLBACK")  # As SQLite does by itself after a failed write.
        for write in (storage.commit, lambda: storage.put_record(RecordKind.SETTING, "key", b"1")):
            with pytest.raises(StorageError):
                write()
        storage.close()
        assert SqliteStorage(db, log_file).get_message(1).envelope.id == "kept"
