"""The agent name of each host session."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.host_sessions import get_state, send_text


def test_each_session_has_one_name_and_a_new_one_reuses_a_closed_name(create_session):
    first, second = create_session("claude").open(), create_session("claude").open()
    with ThreadPoolExecutor() as pool:
        names = list(pool.map(lambda session: session.get_name(), [first, second, first, second]))
    assert names[:2] == names[2:]
    assert sorted(names[:2]) == ["claude-app", "claude-app-2"]
    first.close()
    assert create_session("claude", directory="other/app").open().get_name() == "claude-app-3"
    assert create_session("claude").open().get_name() == names[0]
    assert create_session("claude", CONDUIT_AGENT="Scout").open().get_name() == "scout"


def test_sessions_resumed_in_reverse_order_keep_their_names(lab, create_session):
    originals = {session_id: create_session("claude").open() for session_id in "ab"}
    for session_id, session in originals.items():
        session.run_hook("SessionStart", session_id=session_id)
    originals["b"].run_hook("SessionStart", session_id="b-after-clear")
    for session in originals.values():
        session.close()
    send_text(lab, "claude-app", "For a")
    send_text(lab, "claude-app-2", "For b")

    resumed_b, resumed_a = create_session("claude").open(), create_session("claude").open()
    assert resumed_b.get_name() == "claude-app"  # As its MCP server does, before any hook runs.
    assert "For a" in resumed_a.run_hook("UserPromptSubmit", session_id="a").stdout
    assert "For b" in resumed_b.run_hook("UserPromptSubmit", session_id="b-after-clear").stdout
    assert (resumed_a.get_name(), resumed_b.get_name()) == ("claude-app", "claude-app-2")


def test_child_host_does_not_take_its_parents_messages(lab, create_session):
    parent = create_session("claude", CONDUIT_AGENT="scout").open()
    child = create_session("claude", "-p")
    request_id = send_text(lab, "scout", "For the parent")
    command = shlex.join([sys.executable, *child.arguments])
    with ThreadPoolExecutor() as pool:
        pool.submit(parent.run_shell, command, **child.env)
        try:
            assert child.run_hook("UserPromptSubmit", session_id="child").stdout == ""
            assert child.get_name() == "scout-child"
        finally:
            for process in psutil.Process(parent.process.pid).children(recursive=True):
                process.kill()
    assert get_state(lab, request_id) == "delivered"
    assert "For the parent" in parent.run_hook("PostToolUse").stdout


def test_hook_works_under_a_process_with_another_name(lab, create_session):
    session = create_session("2.1.361").open()
    send_text(lab, "claude-app", "Hello")
    assert "Hello" in session.run_hook("PostToolUse", "conduit hook claude").stdout
    assert session.get_name() == "claude-app"


def test_codex_sessions_in_one_daemon_have_separate_names(lab, create_session):
    daemon = create_session("codex", "app-server", "--listen", CONDUIT_AGENT="first").open()
    names = [daemon.get_name(CODEX_SESSION_ID=session_id) for session_id in "aba"]
    assert names == ["codex-app", "codex-app-2", "codex-app"]
    send_text(lab, "codex-app-2", "For b")
    assert daemon.run_hook("PostToolUse", session_id="a").stdout == ""
    assert "For b" in daemon.run_hook("PostToolUse", session_id="b").stdout
    daemon.run_hook("SessionEnd", session_id="a")
    assert daemon.get_name(CODEX_SESSION_ID="c") == "codex-app"


def test_reservations_of_the_previous_release_are_kept(lab, create_session):
    daemon = create_session("codex", "app-server", "--listen").open()
    record = {"stem": "codex-app", "folder": "/old", "pid": 1, "started": -1.0, "session": "a"}
    (lab.home / "windows.json").write_text(json.dumps({"codex-app-7": record}))
    assert daemon.get_name(CODEX_SESSION_ID="a") == "codex-app-7"


def test_misspelled_inbox_name_warns_and_creates_no_agent(lab):
    lab.call("register", name="human")
    lab.call("register", name="worker-1")
    result = lab.run("inbox", "--as", "humna")
    assert "Did you mean 'human'?" in result.stderr
    assert "Created the agent 'worker-2'" in lab.run("inbox", "--as", "worker-2").stderr
    assert lab.run("inbox", "--as", "worker-2").stderr == ""
    assert [card["name"] for card in lab.call("agents")] == ["human", "lab", "worker-1", "worker-2"]


def test_misspelled_sender_name_warns_with_a_command_that_removes_it(lab):
    lab.call("register", name="human")
    for arguments in (["send", "--to", "lab", "x"], ["broadcast", "x"], ["room", "create", "plan"]):
        warning = lab.run(*arguments, "--as", "humna").stderr
        assert "Did you mean 'human'?" in warning
        lab.run(*warning.rpartition("conduit ")[2].split())
    assert lab.run("send", "--to", "lab", "x", "--as", "human").stderr == ""
    assert [card["name"] for card in lab.call("agents")] == ["human", "lab"]
