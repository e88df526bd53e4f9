import itertools
import random
import re
from collections import Counter
from contextlib import closing

from conduit.model.message import SendRequest
from conduit.store import retention, search_index
from conduit.store.storage import SqliteStorage
from tests.support.records import create_engine

DAY = 86_400


def test_store_size_is_constant_once_pruning_begins(tmp_path):
    now, request_ids, page_counts = 1.8e9, itertools.count(), []
    payload = b'"%b"' % (b"x" * 500)
    with closing(SqliteStorage.open(tmp_path / "store.db")) as storage:
        engine = create_engine(storage, lambda: now)
        engine.send(SendRequest("lab", "lab", "work", payload, "unread"))
        for _ in range(120):
            for index in itertools.islice(request_ids, 100):
                message = engine.send(SendRequest("lab", "lab", "work", payload, f"{index:032}"))
                engine.reply(message, payload)
                engine.acknowledge_reply(message)
            while engine.collect_output().events:
                pass
            now, after = now + DAY, 0
            while after is not None:
                cutoff = engine.retention_cutoff
                after = retention.prune_page(storage, cutoff, after, retention.Garbage())
            storage.commit()
            page_counts.append(storage.read("PRAGMA page_count")[0][0])
        assert [m.envelope.id for m in storage.iter_unread_requests("lab")] == ["unread"]
    assert page_counts[29] > 1.5 * page_counts[9]
    assert page_counts[-1] < 1.05 * page_counts[39]


def test_scrubbing_removes_the_stale_copies_that_secure_delete_leaves(tmp_path):
    path, rng = tmp_path / "store.db", random.Random(0)
    markers = [b"<%b>" % rng.randbytes(4).hex().encode() for _ in range(3000)]

    def list_markers_on_disk():
        assert storage.truncate_wal()
        return Counter(re.findall(rb"<[0-9a-f]{8}>", path.read_bytes()))

    with closing(SqliteStorage.open(path)) as storage:
        engine, messages, counts = create_engine(storage, lambda: 1.8e9), {}, {}
        for batch in itertools.batched(markers, 100, strict=True):
            for marker in batch:
                counts[marker] = rng.choice([1, 5, 30])
                params = b'"%b"' % (marker * counts[marker])
                messages[marker] = engine.send(
                    SendRequest("lab", "lab", "work", params, marker[1:-1].decode())
                )
            for marker in rng.sample(batch, len(batch)):  # Rows grow, so pages are rebalanced.
                storage.apply_commit_log()
                engine.reply(messages[marker], b'"%b"' % (b"x" * rng.choice([1, 300, 1000])))
                engine.acknowledge_reply(messages[marker])
        copied = {m for m, count in list_markers_on_disk().items() if count > counts[m]}
        garbage = retention.Garbage()
        for marker in sorted(copied):
            retention.erase_message(storage, messages[marker], garbage)
        assert copied & list_markers_on_disk().keys()
        rows = storage.read("SELECT * FROM messages")
        for _ in retention.scrub_database(storage, garbage):
            storage.commit()
        assert list_markers_on_disk().keys() == set(markers) - copied
        assert storage.read("SELECT * FROM messages") == rows
        assert storage.read("PRAGMA integrity_check") == [("ok",)]


def test_erasing_a_message_writes_as_little_in_a_large_store_as_in_a_small_one(tmp_path):
    def measure_written_bytes(message_count):
        path, rng = tmp_path / f"{message_count}.db", random.Random(0)
        with closing(SqliteStorage.open(path)) as storage:
            engine, garbage = create_engine(storage, lambda: 1.8e9), retention.Garbage()
            for index in range(message_count):
                engine.reply(
                    engine.send(SendRequest("lab", "lab", "work", b"{}", f"{index:09}")), b"{}"
                )
            storage.apply_commit_log()
            erased = storage.get_message(message_count // 2)
            documents = [
                search_index.create_document(row_id, rng.randbytes(4).hex() + "." * 300, True)
                for row_id in range(1, message_count + 1)
                if row_id != erased.row_id
            ]
            provisional = search_index.create_document(erased.row_id, "ZQ☃", False)
            search_index.add_documents(storage, [*documents, provisional])
            storage.commit()
            search_index.add_documents(
                storage, [search_index.create_document(erased.row_id, "ZQ☃ X☂Y", True)]
            )
            assert storage.truncate_wal()
            retention.erase_message(storage, erased, garbage)
            list(retention.scrub_database(storage, garbage))
            storage.commit()
            byte_count = path.with_name(f"{path.name}-wal").stat().st_size
            assert storage.truncate_wal()
            assert not re.search("☃|☂".encode(), path.read_bytes())  # Not even in one trigram.
            storage.write("INSERT INTO search_index (search_index) VALUES ('integrity-check')")
            assert not search_index.count_deletions(storage)
            return byte_count

    assert measure_written_bytes(8000) < 2 * measure_written_bytes(1000)
