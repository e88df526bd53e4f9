"""A message from another node starts a turn in each real host, with no keystroke."""

import json
import re
import subprocess
import time
import uuid

import pytest

from conduit.presentation.prompts import PEER_NOTICE, WAKE_NOTICE
from interop.hosts.launch import NPM_BIN
from tests.support.nodes import wait_until

DRAFT = "a half-typed prompt"
WAKE_COUNT = 3


def format_tool_call(number, tool, **arguments):
    return f"CALL {tool} {json.dumps(arguments)} END{number}"


def has_card(node, name, **expected):
    cards = (card for card in node.call("agents") if card["name"] == name)
    return any(expected.items() <= card.items() for card in cards)


def send_text(node, to, text, **fields):
    return node.call("send", agent_name="ops", to=to, params={"text": text}, **fields)["request_id"]


def get_status(node, request_id):
    return node.call("status", agent_name="ops", request_id=request_id)


def has_claude_listed_tools(host):
    log_files = host.project.parent.glob(".cache/claude-cli-nodejs/*/mcp-logs-conduit/*")
    return any("Connection established" in path.read_text() for path in log_files)


def complete_startup(name, host, terminal):
    """Do what the user must do once before the host can be woken."""
    if name == "codex":
        terminal.wait_for_text("Trust all and continue")
        terminal.press("Down")
        terminal.press("Enter")
        terminal.wait_for_text("Ask Codex")
    terminal.wait_for_text(host.launch.ready_pattern)
    if name == "claude":  # It accepts prompts before its MCP servers have started.
        terminal.wait_until(lambda: has_claude_listed_tools(host))
    if name in ("codex", "gemini"):
        terminal.submit("Say hello")
        request = terminal.wait_until(lambda: host.model.find_request("Say hello"))
        terminal.wait_for_text(r"Done\.")
    if name == "gemini":  # A real model would follow the hook's instruction by itself.
        command = re.search(r"do not wait for it: (.*?--budget \d+)", request.text)[1]
        terminal.submit(
            format_tool_call(0, "run_shell_command", command=command, is_background=True)
        )
        terminal.answer_dialog("Allow once", "Enter")


@pytest.mark.parametrize("name", ["claude", "codex", "opencode", "copilot", "hermes", "gemini"])
def test_message_wakes_idle_host(pair, install_host, wake_seconds, name):
    _, lab = pair
    host, agent = install_host(name), f"{name}-app"
    terminal = host.open_terminal()
    complete_startup(name, host, terminal)

    def wait_until_idle():
        terminal.wait_until(lambda: has_card(lab, agent, activity="idle", wakeable=True))

    wait_until_idle()
    terminal.type_text(DRAFT)
    notification_id = send_text(lab, agent, "Notification text", no_reply=True)
    for number in range(1 if name == "gemini" else WAKE_COUNT):  # The mock starts one waker.
        text, sent_at = f"Request text {number}", time.monotonic()
        request_id = send_text(lab, agent, text)
        request = terminal.wait_until(lambda text=text: host.model.find_request(text))
        wake_seconds.setdefault(name, []).append(request.received_at - sent_at)
        assert request.text.count(WAKE_NOTICE) >= number + 1
        assert PEER_NOTICE in request.text
        assert "Notification text" in request.text  # It had no turn of its own.
        terminal.wait_until(lambda id=request_id: get_status(lab, id)["state"] == "read")
        terminal.wait_until(lambda: has_card(lab, agent, activity="idle"))
        if name != "gemini":
            wait_until_idle()
    assert host.model.find_request("Notification text") == host.model.find_request("Request text 0")
    assert get_status(lab, notification_id)["state"] == "read"
    assert DRAFT in terminal.read_screen()
    assert not host.model.find_request(DRAFT)
    if name != "gemini":
        terminal.press("C-u")  # With a draft, Enter would submit it and not answer a dialog.
        check_reply_through_mcp(lab, name, terminal)


def check_reply_through_mcp(lab, name, terminal):
    """The MCP server must have the same name as the hooks, or it cannot answer."""
    agent, call = f"{name}-app", format_tool_call(1, "reply", request_id="sum", message="391")
    send_text(lab, agent, call, request_id="sum")
    if name in ("claude", "copilot", "codex"):
        terminal.wait_until(lambda: has_card(lab, agent, activity="blocked"))
        terminal.answer_dialog("Allow" if name == "codex" else "Do you want to", "Enter")
    terminal.wait_until(lambda: get_status(lab, "sum")["result"] == "391")


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_host_is_woken_after_an_interrupted_turn(pair, install_host, name):
    _, lab = pair
    host, agent = install_host(name), f"{name}-app"
    terminal = host.open_terminal()
    complete_startup(name, host, terminal)
    terminal.wait_until(lambda: has_card(lab, agent, activity="idle", wakeable=True))
    escalation = {"sandbox_permissions": "require_escalated", "justification": "Test"}
    calls = {
        "claude": format_tool_call(1, "Bash", command="touch file"),
        "codex": format_tool_call(1, "exec_command", cmd="touch file", **escalation),
    }
    send_text(lab, agent, calls[name])
    terminal.wait_until(lambda: has_card(lab, agent, activity="blocked"))
    request_id = send_text(lab, agent, "Second request")
    assert get_status(lab, request_id)["state"] == "delivered"
    terminal.answer_dialog("(?i)esc to cancel", "Escape")
    terminal.wait_until(lambda: host.model.find_request("Second request"))


def test_claude_is_woken_as_its_editor_extension_runs_it(pair, install_host, wake_seconds):
    _, lab = pair
    host = install_host("claude")
    formats = ("--input-format", "stream-json", "--output-format", "stream-json", "--verbose")
    with subprocess.Popen(
        [NPM_BIN / "claude", *formats],
        cwd=host.project,
        env=host.environment | {"CLAUDE_CODE_ENTRYPOINT": "claude-vscode"},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
    ) as process:
        try:
            prompt = {"type": "user", "message": {"role": "user", "content": "Say hello"}}
            print(json.dumps(prompt), file=process.stdin, flush=True)
            wait_until(lambda: host.model.find_request("Say hello"))
            wait_until(lambda: has_card(lab, "claude-app", activity="idle", wakeable=True))
            sent_at = time.monotonic()
            send_text(lab, "claude-app", "Request text")
            request = wait_until(lambda: host.model.find_request("Request text"))
            wake_seconds["claude (editor mode)"] = [request.received_at - sent_at]
        finally:
            process.kill()


def test_claude_sessions_resumed_in_reverse_order_get_their_own_messages(pair, install_host):
    _, lab = pair
    host = install_host("claude")
    session_ids = {"claude-app": str(uuid.uuid4()), "claude-app-2": str(uuid.uuid4())}
    terminals = []
    for agent, session_id in session_ids.items():
        terminals.append(terminal := host.open_terminal("--session-id", session_id))
        terminal.wait_until(lambda agent=agent: has_card(lab, agent, wakeable=True))
        send_text(lab, agent, f"First for {agent}.")
        terminal.wait_for_text(r"Done\.")
    for terminal in terminals:
        terminal.submit("/exit")
        terminal.wait_for_text("HOST EXITED")
    for agent in session_ids:
        send_text(lab, agent, f"Second for {agent}.")
    for agent, session_id in reversed(session_ids.items()):
        terminal = host.open_terminal("--resume", session_id)
        request = terminal.wait_until(lambda a=agent: host.model.find_request(f"Second for {a}."))
        assert f"First for {agent}." in request.text


def test_child_claude_leaves_its_parents_message_unread(pair, install_host):
    _, lab = pair
    host = install_host("claude")
    terminal = host.open_terminal("--allowedTools", "Bash", CONDUIT_AGENT="scout")
    terminal.wait_until(lambda: has_card(lab, "scout", wakeable=True))
    script = f"until [ -e sent ]; do sleep 0.1; done\n{NPM_BIN}/claude -p 'Child prompt'\n"
    (host.project / "child.sh").write_text(script)
    send_text(lab, "scout", format_tool_call(1, "Bash", command="sh child.sh"))
    terminal.wait_until(lambda: host.model.find_request("sh child.sh"))
    request_id = send_text(lab, "scout", "For the parent")
    assert get_status(lab, request_id)["state"] == "delivered"
    (host.project / "sent").touch()
    request = terminal.wait_until(lambda: host.model.find_request("For the parent"))
    assert "sh child.sh" in request.text
    assert host.model.find_request("Child prompt").received_at < request.received_at
