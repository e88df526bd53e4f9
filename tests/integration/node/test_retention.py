"""Pruning removes only what nobody can still need."""

import os
import shutil
import threading
from pathlib import Path

import pytest

from tests.support.machines import DAY, shift_clock
from tests.support.nodes import TIMEOUT_SECONDS, wait_until
from tests.support.retention import is_pruned, prune_finished_messages
from tests.support.socket_client import SocketClient, SocketHandler

WAIT_FOR_FILE = 'until [ -e "$0" ]; do sleep 0.05; done'


def read_attachment(message):
    return Path(message.attachments[0].path).read_text()


@pytest.mark.parametrize("sender_index", [0, 1], ids=["remote", "local"])
def test_pruning_keeps_unread_and_unanswered_messages(shared_pair, sender_index, tmp_path):
    source, lab = shared_pair[sender_index], shared_pair[1]
    name = f"clerk-{source.name}"
    sender, clerk = source.agent("sender"), lab.agent(name)
    clerk.register()
    source.wait_for_agent(f"{name}@lab")
    (notes := tmp_path / "notes").write_text("contents")
    for request_id in ("answered", "failed", "collected"):
        sender.send(name, request_id, id=request_id, attach=[notes])
    clerk.inbox()
    clerk.reply("answered", "the answer", attach=[notes])
    clerk.reply("failed", error="the error")
    sender.send(name, "unread", id="unread", attach=[notes])
    wait_until(lambda: len(sender.inbox(peek=True)) == 2)

    lab.kill()
    for node in {source, lab}:
        prune_finished_messages(node)

    answer, failure = sender.inbox()
    assert (answer.result, read_attachment(answer)) == ("the answer", "contents")
    assert failure.error.message == "the error"
    for text, unanswered in (("collected", True), ("unread", False)):
        [request] = clerk.inbox(unanswered=unanswered)
        assert (request.text, read_attachment(request)) == (text, "contents")
    clerk.reply("collected", "late")
    assert sender.wait("collected", timeout=TIMEOUT_SECONDS).result == "late"


def test_a_pruned_result_is_reported_as_pruned_and_does_not_run_again(shared_pair):
    laptop, lab = shared_pair
    with SocketHandler(lab, "echo") as handler:
        laptop.wait_for_agent("echo@lab")
        laptop.run("send", "--to", "echo", "--id", "job", "once")
        handler.answer_requests(1)
        assert laptop.agent().wait("job").result == {"text": "once"}
        for node in shared_pair:
            prune_finished_messages(node)
        laptop.kill()

        for command in (("ask", "--to", "echo", "--id", "job", "once"), ("wait", "job")):
            status = laptop.json(*command, expect=1)
            assert (status["ok"], status["state"]) == (False, "answered")
            assert (status["error"]["code"], status["result"]) == ("pruned", None)
        conflict = laptop.run_expecting_error("ask", "--to", "echo", "--id", "job", "different")
        assert conflict["code"] == "id_conflict"
        assert handler.take_requests() == []


def test_starting_with_the_clock_a_year_ahead_deletes_nothing(clocks, nodes, tmp_path):
    lab = nodes("lab")
    agent, request_ids = lab.agent(), [f"finished-{index}" for index in range(6)]
    (notes := tmp_path / "notes").write_text("contents")
    for request_id in request_ids:
        agent.send("lab", "hello", id=request_id)
        agent.reply(request_id, "done", attach=[notes])
        agent.wait(request_id)
    agent.close()
    lab.down()

    shift_clock(lab, 365 * DAY)
    for retention_days in (29, 30):  # Each change starts a pass, and a restart ends it.
        lab.call("config", key="retention_days", value=retention_days)
        assert lab.call("send", to="lab")["ok"]
        lab.down()
    shift_clock(lab, 0)
    statuses = [lab.agent().status(request_id) for request_id in request_ids]
    assert [(status.result, read_attachment(status)) for status in statuses] == [
        ("done", "contents")
    ] * 6

    prune_finished_messages(lab)
    assert all(is_pruned(lab, request_id=request_id) for request_id in request_ids)


def test_the_files_of_a_handler_that_runs_for_three_days_survive_pruning(shared_pair, tmp_path):
    laptop, lab = shared_pair
    script = f'echo partial > "$CONDUIT_REPLY_DIR/report"; {WAIT_FOR_FILE}; echo finished'
    lab.serve("slow", "--", "sh", "-c", script, tmp_path / "release")
    laptop.wait_for_agent("slow@lab")
    sender = laptop.agent()
    request_id = sender.send("slow", "start", until="read").request_id
    wait_until(lambda: list(lab.home.rglob("report")))
    for path in (lab.home / "files").rglob("*"):
        modified_at = path.stat().st_mtime - 3 * DAY
        os.utime(path, (modified_at, modified_at))

    for _ in range(2):  # The second pass starts after the first has swept the files.
        prune_finished_messages(lab)
    (tmp_path / "release").touch()
    status = sender.wait(request_id, timeout=TIMEOUT_SECONDS)
    assert (status.result, read_attachment(status)) == ("finished", "partial\n")


def test_directories_that_vanish_during_the_sweep_disconnect_no_client(shared_pair):
    _, lab = shared_pair
    finished = threading.Event()

    def create_and_delete_directories():
        paths = [lab.home / "files" / f"work-{index}" for index in range(20)]
        while not finished.is_set():
            for path in paths:
                (path / "reply").mkdir(parents=True, exist_ok=True)
            for path in paths:
                shutil.rmtree(path, ignore_errors=True)

    thread = threading.Thread(target=create_and_delete_directories)
    with SocketClient(lab) as bystander:
        thread.start()
        try:
            for _ in range(2):
                prune_finished_messages(lab)
        finally:
            finished.set()
            thread.join()
        assert bystander.call("send", to="lab")["ok"]
