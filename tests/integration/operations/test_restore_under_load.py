"""Backups and a restore during the chaos run's load."""

import asyncio
import os
import shutil
import signal
import sqlite3
import time
from collections import defaultdict
from contextlib import closing, suppress

import psutil

from conduit.client.restore import restore_backup
from conduit.home import Home
from conduit.platform.locks import wait_for_lock
from conduit.store.history import HistoryReader
from conduit.store.payload_log import PayloadLog
from soak import checker, faults
from soak.chaos import Workload
from tests.support.nodes import has_exited, wait_until

MESSAGE_COUNT, SECONDS = 1200, 4


def check_consistency(home_path):
    with closing(sqlite3.connect(home_path / "store.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    payloads = PayloadLog(home_path / "payloads")
    for reference in HistoryReader(home_path / "store.db", payloads).list_payload_references():
        assert b"\0" not in payloads.read_from_file(reference)


def replace_home(node, recipients, restored_path):
    """Kill `node` and its recipients, and swap in the restored home before a client restarts it."""
    pids = [node.pid, *(process.pid for process in recipients)]
    start_lock = wait_for_lock(Home(node.home).start_lock)
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(has_exited, pids)))
    for path in node.home.iterdir():
        if path.name != "run":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in restored_path.iterdir():
        if path.name != "run":
            path.rename(node.home / path.name)
    os.close(start_lock)
    for process in recipients:
        process.start()


def test_nothing_hangs_or_runs_twice_unmarked_after_a_restore_under_load(nodes, tmp_path):
    team = north, middle, south = nodes("north"), nodes("middle"), nodes("south")
    north.join(middle)
    south.join(middle)
    workload = Workload(tmp_path, team, nodes("visitor"), seed=1)
    recipients = [p for p in workload.active_recipients if p.address.endswith("@middle")]

    def take_backup(index):
        path, home_path = tmp_path / f"{index}.zip", tmp_path / f"restored-{index}"
        middle.call("backup", path=str(path))
        restore_backup(str(path), Home(home_path))
        check_consistency(home_path)
        return home_path

    def has_run_since(start_time):
        return any(
            run.observed_at > start_time for p in recipients for run in p.read_observations()
        )

    async def run_workload():
        sending = asyncio.create_task(workload.send_messages(MESSAGE_COUNT, SECONDS))
        pruning = asyncio.create_task(faults.prune_store(middle, SECONDS / 2))
        backups = []
        for index in range(3):
            await asyncio.sleep(SECONDS / 8)
            backups.append((time.monotonic(), await asyncio.to_thread(take_backup, index)))
        await pruning
        backup_time, restored_path = backups[0]
        await asyncio.to_thread(wait_until, lambda: has_run_since(backup_time))
        await asyncio.to_thread(replace_home, middle, recipients, restored_path)
        restore_time = time.monotonic()
        await sending
        await workload.collect_outcomes(time.monotonic() + 60)
        return backup_time, restore_time

    backup_time, restore_time = asyncio.run(run_workload())
    observations = defaultdict(list)
    for process in workload.recipients:
        for observation in process.read_observations():
            observations[observation.request_id].append(observation)
    unfinished, repeated = [], []
    for request_id, message in workload.messages.items():
        # The restored node forgets what it sent after the backup, and its clients send some again.
        is_forgotten = request_id.startswith("middle.") or ".forwarder.middle." in request_id
        is_forgotten &= message.outcome == "unknown_message" or message.recipient == "any:pooled"
        allowed = ("answered", "handler_failed", "interrupted", "expired", "pruned")
        if message.outcome not in allowed and not is_forgotten:
            unfinished.append((request_id, message.outcome, message.error_text))
        _, *reruns = sorted(observations[request_id], key=lambda run: run.observed_at) or [None]
        may_rerun = message.recipient.startswith(("inbox", *checker.RETRY_SAFE_AGENTS))
        was_resent = is_forgotten and backup_time < message.sent_at < restore_time
        if not (was_resent or all(may_rerun and run.redelivered for run in reruns)):
            repeated.append(request_id)
    assert (unfinished, repeated) == ([], [])
