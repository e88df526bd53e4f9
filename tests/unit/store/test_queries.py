"""Each named query selects the same messages in SQL and in memory, and a read never writes."""

import random
from contextlib import closing

import pytest

from conduit.model.message import PendingItem, UnreadKind
from conduit.model.states import State
from conduit.store import queries, schema
from conduit.store.message_query import MessageQuery
from conduit.store.storage import SqliteStorage
from tests.support.log_file import MemoryLogFile
from tests.support.records import create_record

QUERIES = {name: value for name, value in vars(queries).items() if type(value) is queries.Query}
VALUES = ("", "a", "b", "a@b", "a-1")


def create_random_record(rng):
    fields = {name: rng.choice(VALUES) for name in ("sender", "recipient", "thread", "chain")}
    message = create_record(rng.choice(VALUES[1:]), **fields)
    match rng.randrange(3):
        case 0:
            message.source_node_id, message.outbound = rng.choice("ab"), None
        case 1:
            message.destination_node_id, message.inbound = rng.choice("ab"), None
    return message


def randomize_progress(rng, message):
    message.state, message.unread_kind = rng.choice(list(State)), rng.choice(list(UnreadKind))
    if message.inbound:
        message.inbound.worker_token = rng.choice(VALUES)
        message.inbound.report_pending = not message.outbound and rng.random() < 0.3
    else:
        message.outbound.pending_item = rng.choice(list(PendingItem)[:3])


@pytest.mark.parametrize("name", QUERIES)
def test_condition_and_predicate_agree(name):
    rng, query = random.Random(name), QUERIES[name]
    with closing(schema.connect(None)) as db:
        storage = SqliteStorage(db, MemoryLogFile())
        messages = [create_random_record(rng) for _ in range(400)]
        for message in messages:
            randomize_progress(rng, message)
            storage.insert_message(message)

        def list_matches():
            return [[m.row_id for m in storage.iter_matches(query, value)] for value in VALUES]

        change_count = db.total_changes
        in_memory = list_matches()
        assert any(in_memory)
        assert db.total_changes == change_count
        storage.apply_commit_log()
        statement = f"SELECT row_id FROM messages WHERE {query.condition} ORDER BY row_id"
        in_table = [[row[0] for row in storage.read(statement, (value,))] for value in VALUES]
        assert in_table == in_memory == list_matches()

        for message in map(storage.get_message, range(1, 400, 2)):
            randomize_progress(rng, message)
            storage.save_message(message)
        partly_stale = list_matches()
        storage.apply_commit_log()
        assert partly_stale == list_matches()


def test_a_long_search_is_interrupted_and_loses_no_uncommitted_change():
    with closing(schema.connect(None)) as db:
        storage = SqliteStorage(db)
        for index in range(10_000):
            storage.insert_message(create_record(f"id-{index}"))
        for _ in range(200):  # A cached statement accumulates its step count.
            assert storage.try_search(MessageQuery(limit=50), {}) == list(range(9951, 10_001))
        assert storage.try_search(MessageQuery(agent="nobody"), {}) is None
        storage.commit()
        assert storage.read("SELECT count(*) FROM messages") == [(10_000,)]


def test_a_page_of_messages_loads_in_one_statement_with_current_records():
    with closing(schema.connect(None)) as db:
        storage = SqliteStorage(db)
        for index in range(3):
            storage.insert_message(create_record(f"id-{index}", b"%d" % index))
        storage.apply_commit_log()
        changed = storage.get_message(2)
        changed.state = State.READ
        storage.save_message(changed)
        statements = []
        db.set_trace_callback(statements.append)
        last, missing, first, second = storage.load_messages([3, 9, 1, 2])
        assert (storage.get_params(first), storage.get_params(last)) == (b"0", b"2")
        assert (missing, len(statements)) == (None, 1)
        assert second is changed
