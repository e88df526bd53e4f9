"""Commands as agents."""

import gzip
import json
import os
import signal
import tarfile
from pathlib import Path

import psutil
import pytest

from conduit.home import Home
from conduit.platform.locks import acquire_lock
from tests.support.nodes import has_exited, wait_until


class BlockingCommand:
    """A shell handler that reports its start, and then blocks until `release`."""

    def __init__(self, directory):
        self._started_fifo, self._release_fifo = directory / "begun", directory / "go"
        os.mkfifo(self._started_fifo)
        os.mkfifo(self._release_fifo)
        script = 'sleep 600 >/dev/null 2>&1 & echo $PPID $$ $! > "$0"; read _ < "$1"; kill $!; cat'
        self.command = ("--", "sh", "-c", script, self._started_fifo, self._release_fifo)

    def wait_for_start(self):
        """Return the pids of `conduit serve`, of the command, and of the command's child."""
        return [int(pid) for pid in self._started_fifo.read_text().split()]

    def release(self):
        self._release_fifo.write_text("\n")


@pytest.fixture
def blocker(tmp_path):
    return BlockingCommand(tmp_path)


def test_text_stays_text_and_output_becomes_the_result(nodes):
    solo = nodes("solo")
    solo.serve("echo", "--", "cat")
    for text, result in [
        ("$(touch pwned); `id` ü\n\n", "$(touch pwned); `id` ü\n"),
        ('{"a": [1]}', {"a": [1]}),
        ("[not json", "[not json"),
        ("391", "391"),
    ]:
        assert solo.json("ask", "--to", "echo", text)["result"] == result
    assert solo.json("ask", "--to", "echo", "--method", "m", "--params", "[1]")["result"] == [1]


def test_a_failure_reaches_the_sender(pair):
    laptop, lab = pair
    lab.serve("bad", "--", "sh", "-c", "seq 5000 >&2; echo out of cheese >&2; exit 7")
    lab.serve("loud", "--", "yes")
    laptop.wait_for_agent("loud@lab")
    error = laptop.json("ask", "--to", "bad", "x", expect=1)["error"]
    assert error["code"] == "handler_failed"
    assert "status 7" in error["message"] and error["message"].endswith("out of cheese")
    assert laptop.json("ask", "--to", "loud", "x", expect=1)["error"]["code"] == "too_large"
    assert (
        lab.run_expecting_error("serve", "x", "--detach", "--", "no-such-program")["code"]
        == "unknown_command"
    )


def test_a_detached_handler_keeps_its_directory_and_only_named_variables(nodes, tmp_path):
    solo = nodes("solo")
    script = 'echo "$PWD $KEPT ${DROPPED-unset} $CONDUIT_AGENT $CONDUIT_FROM $CONDUIT_METHOD"'
    env = {"KEPT": "s3cret", "DROPPED": "other"}
    solo.run(
        "serve", "e", "--env", "KEPT", "--detach", "--", "sh", "-c", script, env=env, cwd=tmp_path
    )
    solo.down()
    assert (
        solo.json("ask", "--to", "e", "x")["result"]
        == f"{tmp_path} s3cret unset e solo@solo message"
    )
    assert not any("s3cret" in " ".join(process.cmdline()) for process in solo.processes())
    assert (
        "s3cret"
        not in solo.run_expecting_error("serve", "e", "--env", "K=s3cret", "--detach", "--", "cat")[
            "message"
        ]
    )


def test_cancelling_stops_the_handler_and_its_children(pair, blocker):
    laptop, lab = pair
    lab.serve("slow", *blocker.command)
    laptop.wait_for_agent("slow@lab")
    id = laptop.json("send", "--to", "slow", "x")["request_id"]
    _, command, child = blocker.wait_for_start()
    assert laptop.json("cancel", id)["state"] == "cancelled"
    assert has_exited(command) and has_exited(child)


@pytest.mark.parametrize("stop", ["kill", "down"])
def test_running_request_survives_a_node_restart(nodes, blocker, stop):
    solo = nodes("solo")
    solo.serve("slow", *blocker.command)
    asking = solo.spawn("ask", "--to", "slow", "worth waiting for")
    blocker.wait_for_start()
    getattr(solo, stop)()
    blocker.release()
    solo.run("up")
    assert asking.communicate()[0] == "worth waiting for\n"
    assert len(solo.call("log")) == 1


def test_killing_serve_kills_the_command_before_it_is_interrupted(nodes, tmp_path):
    solo = nodes("solo")
    os.mkfifo(fifo := tmp_path / "pids")
    # One descendant is orphaned in a session of its own, and one has an empty environment.
    script = (
        'trap "" TERM; a=$(setsid sleep 600 >/dev/null 2>&1 & echo $!); env -i sleep 600 & '
        'echo $$ $a $! > "$0"; wait'
    )
    server = solo.spawn("serve", "slow", "--", "sh", "-c", script, fifo)
    assert "Serving" in server.stderr.readline()
    request_id = solo.call("send", to="slow")["request_id"]
    pids = [int(pid) for pid in fifo.read_text().split()]
    server.kill()
    assert solo.call("wait", request_id=request_id)["error"]["code"] == "interrupted"
    assert [has_exited(pid) for pid in pids] == [True] * 3


def test_retry_safe_request_is_rerun_only_after_its_first_run_has_exited(nodes, blocker):
    solo = nodes("solo")
    solo.serve("again", "--retry-safe", *blocker.command)
    request_id = solo.call("send", to="again", params={"text": "x"})["request_id"]
    server, command, child = blocker.wait_for_start()
    os.kill(server, signal.SIGKILL)
    blocker.wait_for_start()
    assert has_exited(command) and has_exited(child)
    blocker.release()
    assert solo.call("wait", request_id=request_id)["result"] == "x"


def test_killing_serve_spares_the_background_child_of_a_finished_command(nodes):
    solo = nodes("solo")
    server = solo.spawn("serve", "d", "--", "sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!")
    assert "Serving" in server.stderr.readline()
    background_pid = int(solo.agent().ask("d", "x"))
    [watchdog] = [p for p in psutil.Process(server.pid).children() if p.name() == "sh"]
    server.kill()
    wait_until(lambda: has_exited(watchdog.pid))
    assert not has_exited(background_pid)


def test_non_utf8_stdout_becomes_an_attachment(nodes):
    solo = nodes("solo")
    solo.serve("dump", "--", "sh", "-c", 'cat "$CONDUIT_ATTACHMENTS"/*')
    agent, path = solo.agent(), solo.home.parent / "input"
    for content in ("café\n".encode("latin-1"), gzip.compress(b"tides"), b"\xff" * 9_000_000):
        path.write_bytes(content)
        status = agent.send("dump", "", attach=[path], until="answered")
        assert (status.state, status.result) == ("answered", None)
        [attachment] = status.attachments
        assert (attachment.name, Path(attachment.path).read_bytes()) == ("stdout", content)


def test_result_arrives_whatever_is_left_in_the_reply_directory(nodes):
    solo = nodes("solo")
    solo.serve("shell", "--", "sh", "-c", 'cd "$CONDUIT_REPLY_DIR" && sh && echo done')

    def run_script(script):
        status = solo.call("send", to="shell", params={"text": script}, until="answered")
        assert status["result"] == "done", status
        return {file["name"]: file["path"] for file in status["attachments"]}

    files = run_script("mkdir -p site/css e; echo a > site/css/a; echo b > b; mkfifo f; ln -s no l")
    assert sorted(files) == ["b", "site.tar"]
    with tarfile.open(files["site.tar"]) as archive:
        assert archive.extractfile("site/css/a").read() == b"a\n"
    files = run_script("for n in $(seq 100 399); do echo $n > $n; done")
    with tarfile.open(files.pop("files.tar")) as archive:
        assert [*files, *archive.getnames()] == [str(n) for n in range(100, 400)]
    assert run_script('rmdir "$CONDUIT_REPLY_DIR"') == {}


def test_output_is_kept_if_the_reply_files_cannot_be_sent(nodes):
    solo = nodes("solo")
    script = 'truncate -s 2G "$CONDUIT_REPLY_DIR/huge"; echo expensive'
    solo.serve("big", "--", "sh", "-c", script)
    error = solo.call("send", to="big", until="answered")["error"]
    [scratch_directory] = solo.home.glob("files/work-*")
    assert (error["code"], str(scratch_directory) in error["message"]) == ("too_large", True)
    assert (scratch_directory / "stdout").read_text() == "expensive\n"


def test_command_gets_the_extra_fields_of_its_message(nodes):
    solo = nodes("solo")
    solo.serve("show", "--", "sh", "-c", 'echo "${CONDUIT_EXTRA-unset}"')
    for extra, expected in [({"caller": {"id": "1"}}, {"caller": {"id": "1"}}), (None, "unset")]:
        assert solo.call("send", to="show", extra=extra, until="answered")["result"] == expected


def test_scratch_directory_is_named_after_the_held_worker_lock(nodes):
    solo = nodes("solo")
    solo.serve("where", "--", "printenv", "CONDUIT_REPLY_DIR")
    token = Path(solo.agent().ask("where", "x")).parent.name.split("-")[1]
    assert acquire_lock(Home(solo.home).worker_lock(token), wait=False) is None


def test_default_concurrency_is_one_and_stop_keeps_queued_requests(nodes, blocker):
    solo = nodes("solo")
    server = solo.spawn("serve", "slow", *blocker.command)
    assert "Serving" in server.stderr.readline()
    first, second = (solo.call("send", to="slow", params=[n])["request_id"] for n in (1, 2))
    blocker.wait_for_start()
    assert solo.json("status", second)["state"] == "delivered"
    solo.run("serve", "slow", "--stop")
    assert server.wait(30) == 0
    assert solo.json("status", first, expect=1)["error"]["code"] == "interrupted"
    assert solo.json("agents", "slow")["online"] is False
    solo.serve("slow", "--", "cat")
    assert solo.json("wait", second)["result"] == [2]


def test_a_second_serve_adds_its_method_and_a_repeat_adds_nothing(nodes):
    solo = nodes("solo")
    for method in ("a", "b", "b"):
        card = solo.serve("two", "--method", method, "--", "echo", method)
    assert list(card["methods"]) == ["a", "b"]
    assert len(list(solo.home.glob("run/worker-*.lock"))) == 2
    solo.down()
    assert [solo.json("ask", "--to", "two", "--method", m)["result"] for m in "ba"] == ["b", "a"]


def test_handlers_may_ask_each_other_until_the_chain_is_too_long(pair):
    laptop, lab = pair
    script = 'n=$(cat); [ "$n" = 0 ] && echo bottom || conduit ask --to "$0" $((n - 1))'
    laptop.serve("ping", "--", "sh", "-c", script, "pong")
    lab.serve("pong", "--", "sh", "-c", script, "ping")
    laptop.wait_for_agent("pong@lab")
    lab.wait_for_agent("ping@laptop")
    assert laptop.json("ask", "--to", "ping", "4")["result"] == "bottom"
    looped = laptop.json("ask", "--to", "ping", "99", expect=1)
    assert "limit is 16" in looped["error"]["message"]
    assert max(entry["hops"] for entry in laptop.call("log")) == 16


def test_a_chain_that_fans_out_stops_at_its_size_limit(nodes):
    solo = nodes("solo")
    solo.run("up", "--chain-limit", 2)
    script = "for n in 1 2 3; do out=$(conduit send --to solo x --json); done; echo $out"
    solo.serve("fan", "--", "sh", "-c", script)
    assert json.loads(solo.run("ask", "--to", "fan", "x").stdout)["error"]["code"] == "hop_limit"
    assert len(wait_until(lambda: solo.json("inbox"))) == 2


@pytest.mark.parametrize("start", [b"#!/bin/sh\r\n", b"\xef\xbb\xbf#!/bin/sh\n"])
def test_script_with_crlf_or_bom_is_refused_with_the_cause(nodes, tmp_path, start):
    script = tmp_path / "handler.sh"
    script.write_bytes(start + b"cat\n")
    script.chmod(0o755)
    assert (
        "dos2unix"
        in nodes("lab").run_expecting_error("serve", "echo", "--detach", "--", script)["message"]
    )
