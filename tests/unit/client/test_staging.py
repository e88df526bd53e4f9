"""Copying attachments into a home."""

import hashlib
import os
import random
from pathlib import Path

import pytest

from conduit import staging
from conduit.errors import ConduitError
from conduit.home import Home

CONTENT = random.Random(1).randbytes(12_000_001)


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "data").write_bytes(CONTENT)
    os.utime(path, (1, 1))
    return path


def test_copy_is_exact_hashed_and_synced_while_it_is_written(home, source, monkeypatch):
    synced_inodes = []
    monkeypatch.setattr(staging, "_SYNC_INTERVAL_BYTES", 5_000_000)
    monkeypatch.setattr(staging, "sync_file", lambda fd: synced_inodes.append(os.fstat(fd).st_ino))
    bundle = staging.stage_files(home, [source])
    copy = Path(home.files, bundle["folder"], "data")
    digest = hashlib.sha256(CONTENT).hexdigest()
    assert bundle["files"] == [{"name": "data", "size": len(CONTENT), "sha256": digest}]
    assert copy.read_bytes() == CONTENT
    assert synced_inodes == [copy.stat().st_ino] * 3


@pytest.mark.parametrize(("mode", "data"), [("wb", b"short"), ("r+b", b"same size"), ("ab", b"+")])
def test_file_rewritten_during_the_copy_is_refused(home, source, mode, data):
    pending_writes = [data]

    def rewrite_once(_block_size):
        while pending_writes:
            with source.open(mode) as file:
                file.write(pending_writes.pop())

    with pytest.raises(ConduitError, match="changed while") as error:
        staging.stage_files(home, [source], rewrite_once)
    assert (error.value.code, os.listdir(home.files)) == ("invalid_attachment", [])


def test_fsync_error_in_a_background_thread_is_raised(home, source, monkeypatch):
    def fail(_descriptor):
        raise OSError("I/O error")

    monkeypatch.setattr(staging, "sync_file", fail)
    with pytest.raises(ConduitError, match="I/O error"):
        staging.stage_files(home, [source])
    assert os.listdir(home.files) == []
