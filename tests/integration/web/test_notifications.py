"""`register --notify-command` and `--notify-url`, against a script and a loopback receiver."""

import json
import queue
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.integration.web.helpers import send_many, send_text
from tests.support.nodes import TIMEOUT_SECONDS, wait_until
from tests.support.socket_client import SocketHandler

SECRET = "s3cret-topic-token"


@pytest.fixture
def receiver():
    """An HTTP server that queues each JSON body in `received`, and fails while `is_failing`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not (is_failing := server.is_failing):
                server.received.put((self.path, body))
            self.send_response(503 if is_failing else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.is_failing = queue.Queue(), False
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def get_notify_check(node):
    return next(check for check in node.call("doctor")["checks"] if check["name"] == "notify")


def test_command_is_coalesced_durable_and_leaves_messages_unread(nodes, tmp_path):
    laptop = nodes("laptop")
    (directory := tmp_path / "my scripts").mkdir()
    (script := directory / "notify me").write_text(
        "#!/bin/sh\ntest -e broken && exit 3\ntext=$(cat)\n"
        'printf "%s\\0" "$CONDUIT_NOTIFY_COUNT $CONDUIT_NOTIFY_ID $1|$text" >> notifications\n'
    )
    script.chmod(0o700)
    (output := directory / "notifications").touch()

    def wait_for_notifications(message_count):
        def read_if_complete():
            texts = output.read_text().split("\0")[:-1]
            return sum(int(text.split()[0]) for text in texts) >= message_count and texts

        return wait_until(read_if_complete)

    laptop.run("register", "alice", "--notify-command", script, cwd=directory)
    laptop.call("register", name="alice", description="Keeps the target")
    send_text(laptop, "alice", "private text", agent_name="bot", request_id="first")
    assert wait_for_notifications(1) == [
        "1 first |request from bot@laptop to alice@laptop, id first"
    ]

    send_many(laptop, "alice", 300, "private text", agent_name="bot")
    texts = wait_for_notifications(301)
    assert len(texts) <= 6 and all(text.count("\n") <= 5 for text in texts)
    assert "private" not in "".join(texts)
    assert laptop.call("agents", name="alice")["unread"] == 301

    (directory / "broken").touch()
    command = f"{shlex.quote(str(script))} '$HOME'"
    laptop.run("register", "alice", "--notify-command", command, "--notify-text", cwd=directory)
    send_text(laptop, "alice", "withdrawn", agent_name="bot", request_id="cancelled")
    send_text(laptop, "alice", "$(touch x)\nline 2", agent_name="bot", request_id="last")
    wait_until(lambda: "status 3" in get_notify_check(laptop)["detail"])
    laptop.call("cancel", request_id="cancelled", agent_name="bot")
    laptop.kill()
    (directory / "broken").unlink()
    laptop.run("up")
    assert wait_for_notifications(302)[len(texts) :] == [
        "1 last $HOME|request from bot@laptop to alice@laptop, id last\n  $(touch x) line 2"
    ]

    assert laptop.call("node")["notified"] == ["alice"]
    laptop.run("register", "alice", "--no-notify")
    assert laptop.call("node")["notified"] == []


def test_url_is_retried_and_stays_secret(nodes, receiver):
    laptop = nodes("laptop")
    url = f"json://127.0.0.1:{receiver.server_port}/{SECRET}"
    outputs = [
        laptop.run("register", "alice", "--notify-url", "-", "--json", input=f"{url}\r\n").stdout
    ]
    receiver.is_failing = True
    send_text(laptop, "alice", "private text", agent_name="bot", request_id="job-1")
    outputs.append(wait_until(lambda: not (check := get_notify_check(laptop))["ok"] and check))
    receiver.is_failing = False
    path, body = receiver.received.get(timeout=TIMEOUT_SECONDS)
    assert path == f"/{SECRET}"
    assert body["title"] == "conduit: request from bot@laptop"
    assert body["message"].strip() == "request from bot@laptop to alice@laptop, id job-1"
    wait_until(lambda: get_notify_check(laptop)["ok"])
    assert laptop.call("status", request_id="job-1", agent_name="bot")["state"] == "delivered"

    outputs.append(
        laptop.run_expecting_error("register", "bob", "--notify-url", f"nope://{SECRET}")
    )
    assert "does not recognize" in outputs[-1]["message"]
    assert "bob" not in [card["name"] for card in laptop.call("agents")]
    outputs += [laptop.log, laptop.call("agents"), laptop.call("node")]
    assert SECRET not in repr(outputs)
    laptop.call("unregister", name="alice")
    assert laptop.call("node")["notified"] == []


def test_invalid_targets_are_refused(nodes):
    laptop = nodes("laptop")
    for arguments, expected_text in [
        (["--notify-command", "no-such-program"], "not an executable"),
        (["--notify-command", "echo 'unclosed"], "quotation"),
        (["--notify-command", ""], "either a command or a URL"),
        (["--notify-text"], "needs a notification"),
        (["--notify-command", "cat", "--no-notify"], "exclude each other"),
    ]:
        assert expected_text in laptop.run_expecting_error("register", "a", *arguments)["message"]


def test_sdk_sets_keeps_and_removes_a_target(nodes):
    laptop = nodes("laptop")
    alice = laptop.agent("alice")
    for options, expected in [
        ({"notify_command": ["cat"]}, ["alice"]),
        ({}, ["alice"]),
        ({"no_notify": True}, []),
    ]:
        alice.register(**options)
        assert laptop.call("node")["notified"] == expected


def test_questions_and_approvals_are_named_as_such(nodes, tmp_path):
    laptop = nodes("laptop")
    (output := tmp_path / "notifications").touch()
    for name in ("alice", "owner"):
        laptop.call("register", name=name, notify={"command": ["tee", "-a", str(output)]})
    with SocketHandler(laptop, "deploy") as handler:
        send_text(laptop, "deploy", "go", agent_name="alice", request_id="job")
        handler.read_request()
        fields = {"agent_name": "deploy", "request_id": "job", "text": "private", "timeout": 0}
        handler.call("request_input", question_id="q1", **fields)
        handler.call("request_input", question_id="q2", approver="owner", **fields)
        wait_until(lambda: output.read_text().count("\n") >= 2)
    assert sorted(output.read_text().splitlines()) == [
        "approval from deploy@laptop to owner@laptop, id q2",
        "question from deploy@laptop to alice@laptop, id q1",
    ]
