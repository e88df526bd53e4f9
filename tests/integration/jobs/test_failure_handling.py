"""Timeouts, retries, grace periods, delays, and looking into handlers."""

import json
import os
import signal
from pathlib import Path

import pytest

from conduit import AsyncAgent, RetryLater, Unanswered
from tests.support.nodes import has_exited, wait_until
from tests.support.serving import serving


def test_timeout_ends_the_command_and_its_children(solo, tmp_path):
    os.mkfifo(fifo := tmp_path / "pids")
    script = 'sleep 600 & echo $$ $! > "$0"; wait'
    solo.serve("hung", "--timeout", 1, "--", "sh", "-c", script, fifo)
    request_id = solo.call("send", to="hung")["request_id"]
    pids = fifo.read_text().split()
    assert solo.json("wait", request_id, expect=1)["error"]["code"] == "handler_timeout"
    assert [has_exited(int(pid)) for pid in pids] == [True, True]


def test_only_exit_status_75_is_run_again_and_retry_resends(solo, tmp_path):
    runs = tmp_path / "runs"
    script = 'status=$(cat); echo $status >> "$0"; exit $status'
    solo.serve("exiting", "--max-attempts", 2, "--", "sh", "-c", script, runs)
    statuses = [solo.json("ask", "--to", "exiting", text, expect=1) for text in ("75", "1")]
    assert [status["attempt_count"] for status in statuses] == [2, 1]
    assert runs.read_text().split() == ["75", "75", "1"]

    solo.serve("exiting", "--", "cat")
    ids = [status["request_id"] for status in statuses]
    retried = solo.json("retry", *ids, "--until", "answered")
    assert [status["result"] for status in retried] == ["75", "1"]
    assert not {status["request_id"] for status in retried} & set(ids)
    assert solo.run("retry", ids[0], "--until", "answered").stdout == "75\n"
    stored, refused = solo.json("retry", ids[0], "unknown", expect=1)
    assert (stored["ok"], refused["error"]["code"]) == (True, "unknown_message")


async def test_sdk_retry_later_timeout_and_retry(solo):
    server, attempts = AsyncAgent("busy", home=solo.start().home), []

    @server.method
    async def work() -> int:
        attempts.append(1)
        if len(attempts) < 4:
            raise RetryLater(0.01, "Rate limited.")
        return len(attempts)

    async with serving(server, max_attempts=3), AsyncAgent("client", home=solo.home) as caller:
        with pytest.raises(Unanswered, match="Rate limited") as error:
            await caller.ask("busy", "work", {})
        assert len(attempts) == 3
        assert (await caller.retry(error.value.request_id, until="answered")).result == 4
        assert [handler.methods for handler in await caller.handlers("busy")] == [["work"]]


@pytest.mark.parametrize("stop", ["--stop", "SIGTERM"])
def test_grace_period_finishes_running_work_and_starts_no_more(solo, tmp_path, stop):
    name = f"graceful-{stop.strip('-').lower()}"
    os.mkfifo(fifo := tmp_path / "continue")
    server = solo.spawn("serve", name, "--grace-period", 60, "--", "cat", fifo)
    assert "Serving" in server.stderr.readline()
    running, queued = (solo.call("send", to=name)["request_id"] for _ in range(2))
    with open(fifo, "w") as command_input:
        if stop == "--stop":
            solo.spawn("serve", name, "--stop")
        else:
            server.send_signal(signal.SIGTERM)
        assert "Finishing" in server.stderr.readline()
        command_input.write("finished")
    assert server.wait(30) == 0
    assert solo.call("wait", request_id=running)["result"] == "finished"
    assert solo.call("status", request_id=queued)["state"] == "delivered"


def test_work_is_interrupted_at_the_end_of_the_grace_period(solo):
    solo.serve("endless", "--grace-period", 0.1, "--", "sleep", 600)
    request_id = solo.call("send", to="endless", until="read")["request_id"]
    solo.run("serve", "endless", "--stop")
    assert solo.call("wait", request_id=request_id)["error"]["code"] == "interrupted"


def test_handlers_shows_running_requests_and_all_recent_stderr(solo):
    solo.serve("noisy", "--", "sh", "-c", "seq 5000 >&2; exec sleep 600")
    request_id = solo.call("send", to="noisy", agent_name="sender", until="read")["request_id"]
    expected_log = "".join(f"{number}\n" for number in range(1, 5001))
    wait_until(lambda: expected_log in solo.run("handlers", "noisy", "--logs").stdout)
    [handler] = solo.json("handlers", "noisy", "--logs")
    assert handler["command"][0] == "sh"
    assert [request["request_id"] for request in handler["running"]] == [request_id]
    assert f"request {request_id} from sender@solo\n{expected_log}" in handler["logs"]
    assert solo.json("cancel", request_id, "--as", "noisy")["state"] == "cancelled"


def test_delay_no_reply_and_log_filters(solo):
    solo.call("register", name="reader")
    delayed = solo.json("send", "--to", "reader", "--delay", 600, "later")
    assert delayed["state"] == "queued"
    solo.run("cancel", delayed["request_id"])
    solo.run("send", "--to", "reader", "--no-reply", "--delay", 0.05, "notice")
    [message] = solo.json("inbox", "--as", "reader", "--wait", 30)
    assert (message["params"]["text"], message["no_reply"]) == ("notice", True)
    assert solo.json("inbox", "--as", "reader", "--unanswered") == []

    def list_texts(*options):
        return [
            entry["params"]["text"] for entry in solo.json("log", "--agent", "reader", *options)
        ]

    assert list_texts("--since", "1h") == ["later", "notice"]
    assert list_texts("--state", "cancelled") == ["later"]
    assert list_texts("--since", "2999-01-01") == []


def test_output_directory_overwrites_nothing(solo, tmp_path):
    solo.serve("writer", "--", "sh", "-c", 'cat > "$CONDUIT_REPLY_DIR/report.txt"')
    (directory := tmp_path / "out").mkdir()
    (directory / "report.txt").write_text("mine")
    status = solo.json("ask", "--to", "writer", "one", "--output-directory", directory)
    assert status["attachments"][0]["path"] == str(directory / "report-2.txt")
    second = solo.call("send", to="writer", params={"text": "two"})
    solo.run("wait", status["request_id"], second["request_id"], "--output-directory", directory)
    solo.agent().ask("writer", "three", output_directory=directory)
    contents = {path.name: path.read_text() for path in Path(directory).iterdir()}
    assert contents == {
        "report.txt": "mine",
        "report-2.txt": "one",
        "report-3.txt": "two",
        "report-4.txt": "three",
    }
    argv = ("--to", "writer", "x", "--output-directory", directory / "report.txt")
    assert solo.run_expecting_error("ask", *argv)["code"] == "usage"


def test_log_follow_applies_the_filters_to_each_change(solo):
    for name in ("followed", "ignored"):
        solo.call("register", name=name)
    solo.call("send", to="followed", request_id="before")
    follower = solo.spawn("log", "--follow", "--json", "--agent", "followed")
    assert json.loads(follower.stdout.readline())["request_id"] == "before"
    solo.call("send", to="ignored")
    solo.call("send", to="followed", request_id="after")
    assert json.loads(follower.stdout.readline())["request_id"] == "after"
