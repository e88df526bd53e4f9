"""Waking an idle session, and what the sender learns about it. interop/hosts runs real hosts."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.server import unix_serve

from conduit.presentation.prompts import WAKE_NOTICE
from tests.support.host_sessions import get_state, send_text, wait_for_card
from tests.support.nodes import wait_until

INTERACTIVE = {"CLAUDE_CODE_ENTRYPOINT": "cli"}


@pytest.fixture
def pool():
    executor = ThreadPoolExecutor()
    yield executor
    executor.shutdown(wait=False)


def get_reason(node, request_id):
    return node.call("status", request_id=request_id).get("reason", "")


def test_claude_is_woken_with_a_fixed_notice_only_when_idle(lab, create_session, pool):
    session = create_session("claude").open()
    assert session.run_hook("Stop").returncode == 0  # `claude -p` must not be kept waiting.
    waker = pool.submit(session.run_hook, "SessionStart", env=INTERACTIVE)
    wait_for_card(lab, "claude-app", wakeable=True, activity="idle", online=True)
    assert session.run_hook("Stop", env=INTERACTIVE).returncode == 0  # One waker is enough.
    notification_id = send_text(lab, "claude-app", "Deployed", no_reply=True)
    assert "reads it with its next turn" in get_reason(lab, notification_id)
    session.run_hook("PermissionRequest")
    request_id = send_text(lab, "claude-app", "Secret text")
    wait_for_card(lab, "claude-app", activity="blocked", queue_depth=2)
    assert "blocked" in get_reason(lab, request_id)
    assert not waker.done()

    session.run_hook("StopFailure")
    result = waker.result(30)
    assert (result.returncode, result.stdout, result.stderr) == (2, "", WAKE_NOTICE + "\n")
    assert get_state(lab, request_id) == "delivered"
    assert "Secret text" in session.run_hook("UserPromptSubmit").stdout
    assert "working" in get_reason(lab, request_id)
    session.run_hook("StopFailure")
    assert "idle" in get_reason(lab, request_id)


def test_waker_survives_a_node_restart_and_exits_with_its_host(lab, create_session, pool):
    session = create_session("opencode").open()
    request_id = send_text(lab, "lab", "17*23?", sender=session.get_name())
    waker = pool.submit(session.run_shell, "conduit hook opencode --wake")
    wait_for_card(lab, "opencode-app", wakeable=True)
    lab.kill()
    wait_for_card(lab, "opencode-app", wakeable=True)
    lab.call("reply", request_id=request_id, result="391")
    assert json.loads(waker.result(30).stdout)["notice"] == WAKE_NOTICE

    other_session = create_session("opencode").open()
    pool.submit(other_session.run_shell, "conduit hook opencode --wake")
    wait_for_card(lab, "opencode-app-2", wakeable=True)
    send_text(lab, "lab", "Makes the name a used one", sender="opencode-app-2")
    checks = lab.call("doctor", to="opencode-app-2")["checks"]
    assert [check["ok"] for check in checks if check["name"] == "wake"] == [True]
    other_session.close()
    wait_for_card(lab, "opencode-app-2", wakeable=False, online=False)


def test_doctor_and_status_report_an_agent_that_cannot_be_woken(lab, create_session):
    create_session("cursor-agent").open().run_hook("stop", "conduit hook cursor")
    assert "woken" in get_reason(lab, send_text(lab, "cursor-app", "Hello"))
    assert "cannot be woken" in lab.run("doctor", "--to", "cursor-app", expect=None).stdout


def test_codex_is_woken_through_its_daemon(lab, create_session, pool, tmp_path):
    requests = []

    def handle_connection(connection):
        for request in map(json.loads, connection):
            requests.append(request)
            result = {"queuedSubmission": {"id": "item"}}
            connection.send(json.dumps({"id": request.get("id"), "result": result}))

    daemon = create_session("codex", "app-server", "--listen", CODEX_HOME=str(tmp_path)).open()
    socket_path = daemon.env["COMMAND_SOCKET"] + ".control"
    (tmp_path / "app-server-control").mkdir()
    (tmp_path / "app-server-control/app-server-control.sock").symlink_to(socket_path)
    with unix_serve(handle_connection, socket_path) as server:
        pool.submit(server.serve_forever)
        daemon.run_hook("Stop", session_id="thread")
        send_text(lab, "codex-app", "Secret text")
        wait_until(lambda: len(requests) == 4)
    added, started = (request["params"] for request in requests[2:])
    assert (added["threadId"], added["input"]) == (
        "thread",
        [{"type": "text", "text": WAKE_NOTICE}],
    )
    assert started == {"threadId": "thread", "queuedSubmissionId": "item"}


def test_only_a_mention_in_a_room_starts_a_turn(lab, create_session):
    def post(text):
        lab.call(
            "send", agent_name="ann", to="room:release", params={"text": text}, until="answered"
        )

    session = create_session("gemini").open()
    lab.call("room.create", agent_name="ann", name="release")
    lab.call("room.join", agent_name="gemini-app", name="release")
    post("Good morning")
    assert lab.call("session.wait", agent_name="gemini-app", timeout=0) == {"wake": False}
    assert session.run_hook("AfterAgent").stdout == ""
    post("@gemini-app is the build green?")
    assert lab.call("session.wait", agent_name="gemini-app", timeout=30) == {"wake": True}
    assert "is the build green?" in session.run_hook("AfterAgent").stdout
