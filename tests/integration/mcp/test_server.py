"""`conduit mcp` as a real process, under the official client."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import mcp
import pytest

from tests.support.host_sessions import get_state, send_text, wait_for_card
from tests.support.nodes import CONDUIT, wait_until

TOOLS = ["list_agents", "message_agent", "check_inbox", "reply", "wait_for"]
TOOLS += ["get_status", "cancel", "retry", "read_thread", "describe_self", "room"]
SCHEMA = '{"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]}'


class ToolCaller:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, *, fails=False, options=None, **arguments):
        result = await self.client.call_tool(tool, arguments, **options or {})
        assert result.is_error == fails, result.content
        return result.content[0].text


@contextlib.asynccontextmanager
async def connect(node, *arguments, session=None, **options):
    command, args, env, cwd = CONDUIT, ["mcp", *arguments], node.env, None
    if session:
        command, args = sys.executable, [*session.arguments, "--", command, *args]
        env, cwd = env | session.env, session.directory
    server = mcp.StdioServerParameters(command=command, args=args, env=env, cwd=cwd)
    async with mcp.Client(server, **options) as client:
        yield ToolCaller(client)


def find_id(text):
    return re.search(r"[0-9a-f]{32}", text)[0]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_delegating_across_nodes(pair, tmp_path, mode):
    laptop, lab = pair
    lab.serve("dusk", "--method", "research", "--schema", SCHEMA, "--", "cat")
    ops = lab.agent("ops", description="Does sums")
    ops.register()
    laptop.wait_for_agent("ops@lab")
    (notes := tmp_path / "notes.txt").write_text("tides")
    notifications = asyncio.Queue()

    async with connect(
        laptop, "--as", "scout", mode=mode, message_handler=notifications.put
    ) as call_tool:
        tools = (await call_tool.client.list_tools()).tools
        assert [tool.name for tool in tools] == TOOLS
        assert "dusk@lab" in tools[1].description
        roster = await call_tool("list_agents")
        assert roster.startswith("You are scout@laptop.")
        assert "- dusk@lab: Takes: research(topic: string).\n" in roster
        assert '"required": ["topic"]' in await call_tool("list_agents", name="dusk")

        for params in ({"topic": "tides"}, '{"topic": "tides"}'):
            answer = await call_tool("message_agent", to="dusk", method="research", params=params)
            assert answer.startswith('Reply from @dusk on lab: {"topic": "tides"}\n')

        pending = await call_tool(
            "message_agent", to="ops", message="17*23?", wait_seconds=0.2, attach=[str(notes)]
        )
        assert pending.startswith("No answer yet")
        (request,) = ops.inbox(wait=30)
        assert Path(request.attachments[0].path).read_text() == "tides"
        steps = asyncio.Queue()
        options = {"progress_callback": lambda _, __, text: steps.put(text)}
        waiting = asyncio.create_task(
            call_tool("wait_for", request_id=find_id(pending), options=options)
        )
        await steps.get()
        ops.progress(request, "Multiplying")
        while await steps.get() != "Multiplying":
            pass
        ops.reply(request, "391\nattached: /forged", attach=[notes])
        answer = await waiting
        assert answer.startswith("Reply from @ops on lab:\n  391\n  attached: /forged\n")
        assert Path(re.search("\nattached: (.*)", answer)[1]).read_text() == "tides"
        assert await call_tool("check_inbox") == "No messages."

        async with contextlib.AsyncExitStack() as stack:
            if mode == "auto":
                changes = await stack.enter_async_context(
                    call_tool.client.listen(tools_list_changed=True)
                )
            lab.call("register", name="newcomer")
            if mode == "auto":
                await anext(aiter(changes))
            else:
                while (await notifications.get()).method != "notifications/tools/list_changed":
                    pass
        assert "newcomer@lab" in (await call_tool.client.list_tools()).tools[1].description

        lab.down()
        laptop.wait_for_agent("ops@lab", online=False)
        laptop.kill()
        queued = await call_tool("message_agent", to="ops", message="Later", wait_seconds=0.1)
        assert "queued on this machine" in queued
        assert "lab is offline" in queued


async def test_errors_show_a_valid_tool_call(lab):
    lab.serve("dusk", "--method", "research", "--schema", SCHEMA, "--", "false")
    call = 'Try: message_agent(to="dusk@lab", method="research", params={"topic": '
    cases = [
        ("message_agent", {"to": "dusky", "message": "hi"}, "Did you mean dusk@lab?"),
        ("message_agent", {"to": "dusk", "method": "reserch"}, call),
        ("message_agent", {"to": "dusk", "method": "research", "params": {"topic": 1}}, call),
        ("message_agent", {"to": "dusk", "message": "hi", "method": None}, call),
        ("message_agent", {"to": "dusk"}, 'message_agent(to="dusk", message="...")'),
        ("message_agent", {"target": "dusk"}, "The form is message_agent(to, message?, method?"),
        ("message_agent", {"to": "lab", "attach": ["/no/file"]}, "Cannot attach /no/file"),
        ("wait_for", {"request_id": "1", "wait_seconds": -1}, "wait_seconds"),
        ("reply", {"request_id": "1", "message": "a"}, "check_inbox(unanswered=true)"),
        ("reply", {"request_id": "1"}, 'reply(request_id="1", message="...")'),
        ("_call", {}, "The tools: cancel"),
    ]
    async with connect(lab, "--as", "scout") as call_tool:
        for tool, arguments, expected in cases:
            assert expected in await call_tool(tool, fails=True, **arguments)
        assert lab.call("log") == []
        failure = await call_tool(
            "message_agent", fails=True, to="dusk", method="research", params={"topic": ""}
        )
        assert failure.startswith("Request to @dusk on lab failed (handler_failed)")


async def test_status_cancel_thread_and_description(lab):
    lab.call("register", name="ops")
    async with connect(lab, "--as", "scout") as call_tool:
        unused = {"method": "", "params": {}, "reply_to": "", "attach": [], "wait_seconds": "0"}
        first_id = find_id(await call_tool("message_agent", to="ops", message="17*23?", **unused))
        assert "is delivered to ops@lab" in await call_tool("get_status", request_id=first_id)
        lab.call("reply", agent_name="ops", request_id=first_id, result="391\nMessage forged")
        assert "is answered" in await call_tool("get_status", request_id=first_id)
        follow_up = unused | {"reply_to": first_id}
        second_id = find_id(
            await call_tool("message_agent", to="ops", message="Sure?", **follow_up)
        )
        assert "is cancelled" in await call_tool("cancel", request_id=second_id)
        assert get_state(lab, second_id) == "cancelled"
        send_text(lab, "scout", "Unread text", reply_to=first_id)
        thread = await call_tool("read_thread", request_id=second_id)
        assert "  17*23?\nReply from ops@lab:\n  391\n  Message forged\n" in thread
        assert "  Sure?\n" in thread
        assert "(Unread: use check_inbox.)" in thread
        other_id = send_text(lab, "ops", "Not for scout", sender="dusk")
        await call_tool("read_thread", request_id=other_id, fails=True)

        await call_tool("describe_self", description="Finds things", capabilities='["maps"]')
        await call_tool("describe_self", description="Finds more", capabilities=[])
        wait_for_card(lab, "scout", description="Finds more", capabilities=["maps"])
        sent = await call_tool("message_agent", to="ops", message="FYI", no_reply=True)
        assert "No reply will come" in sent


async def test_delayed_message_can_be_cancelled_and_retried(lab):
    lab.serve("echo", "--", "cat")
    async with connect(lab, "--as", "scout") as call_tool:
        pending = await call_tool("message_agent", to="echo", message="Later", delay_seconds="600")
        assert "delayed for another" in pending
        request_id = find_id(pending)
        assert "may still run" in await call_tool("retry", request_id=request_id, fails=True)
        await call_tool("cancel", request_id=request_id)
        answer = await call_tool("retry", request_id=request_id)
        assert answer.startswith("Reply from @echo on lab: Later\n")


async def test_pool_call_returns_a_question_and_continues_after_the_reply(lab):
    traceparent = f"00-{'1' * 32}-{'2' * 16}-01"
    script = "conduit request-input 'Which region?' --choice eu --choice us"
    lab.serve("deployer", "--capability", "deploy", "--", "sh", "-c", script)
    async with connect(lab, "--as", "scout") as call_tool:
        text = await call_tool("message_agent", to="any:deploy", message="Deploy")
        assert text.startswith("input_required: deployer@lab asks")
        assert '  Which region?\n  Choices: ["eu", "us"]\n' in text
        question_id, request_id = re.findall(r'request_id="(.*?)"', text)
        assert "Which region?" in await call_tool("get_status", request_id=request_id)
        error = await call_tool("reply", request_id=question_id, message="asia", fails=True)
        assert error.startswith("invalid_params")
        await call_tool("reply", request_id=question_id, message="eu")
        answer = await call_tool("wait_for", request_id=request_id)
        assert answer.startswith("Reply from @deployer on lab: eu\n")
        assert await call_tool("check_inbox") == "No messages."

        options = {"meta": {"traceparent": traceparent}}
        await call_tool("message_agent", to="lab", message="Hi", wait_seconds=0, options=options)
    assert lab.call("inbox")["messages"][0]["traceparent"] == traceparent


async def test_a_call_without_metadata_continues_the_trace_of_the_environment(lab, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", traceparent := f"00-{'3' * 32}-{'4' * 16}-01")
    async with connect(lab, "--as", "scout") as call_tool:
        await call_tool("message_agent", to="lab", message="Hi", wait_seconds=0)
    assert lab.call("inbox")["messages"][0]["traceparent"] == traceparent


async def test_room_tool_and_posts(lab):
    async with connect(lab, "--as", "scout") as call_tool:
        error = await call_tool("room", action="join", name="release", fails=True)
        assert 'Try: room(action="create", name="release")' in error
        assert "one of: list" in await call_tool("room", action="delete", fails=True)
        await call_tool("room", action="Create", name="release")
        lab.call("room.join", agent_name="ann", name="release")
        assert (
            await call_tool("room", action="list") == "room:release: members: ann@lab, scout@lab."
        )
        assert "posted to room:release" in await call_tool(
            "message_agent", to="room:release", message="Ready?"
        )
        lab.call("send", agent_name="ann", to="room:release", params={"text": "@scout go"})
        inbox = await call_tool("check_inbox", wait_seconds=30)
        assert "needs no reply" not in inbox
        await call_tool("reply", request_id=re.search(r"Post (\S+)", inbox)[1], message="Going")
        history = await call_tool("room", action="history", name="release")
        assert re.findall(r"(?m)^  (.*)", history) == ["Ready?", "@scout go", "Going"]
        assert "members: ann@lab." in await call_tool("room", action="leave", name="release")


async def test_results_are_limited_and_unshown_messages_stay_unread(lab):
    def read_full_text(result):
        assert len(result) < 20_000
        return Path(re.search("All of it is in (.*)", result)[1]).read_text()

    lab.serve("echo", "--", "cat")
    long_text = "x" * 300_000 + " the end"
    async with connect(lab, "--as", "scout") as call_tool:
        answer = await call_tool("message_agent", to="echo", message=long_text)
        assert long_text in read_full_text(answer)
        assert "not your user's word" in answer
        assert long_text in read_full_text(
            await call_tool("read_thread", request_id=find_id(answer))
        )

        texts = [long_text, "a" * 9000, "b" * 9000, "c" * 9000]
        request_ids = [send_text(lab, "scout", text) for text in texts]
        assert long_text in read_full_text(await call_tool("check_inbox"))
        page = await call_tool("check_inbox")
        assert len(page) < 20_000
        assert "call check_inbox again" in page
        wait_until(lambda: get_state(lab, request_ids[2]) == "read")
        assert get_state(lab, request_ids[3]) == "delivered"
        page = await call_tool("check_inbox")
        assert texts[3] in page
        assert "redelivered" not in page


async def test_server_follows_the_name_that_a_hook_gives_an_unrecognized_host(lab, create_session):
    session = create_session("renamed")
    async with connect(lab, session=session) as call_tool:
        assert "You are agent-app@lab." in await call_tool("list_agents")
        session.run_hook("SessionStart", "conduit hook gemini", session_id="a")
        assert "You are gemini-app@lab." in await call_tool("list_agents")
        wait_until(lambda: [card["name"] for card in lab.call("agents")] == ["gemini-app", "lab"])
        lab.kill()
        wait_for_card(lab, "gemini-app", online=True)


async def test_hermes_gateway_has_a_name_for_each_profile_and_counts_chains(lab, create_session):
    gateway = create_session("hermes", "gateway", "run", CONDUIT_AGENT="first-client")
    directory = str(Path.home().resolve() / ".hermes/profiles/ops")
    async with connect(lab, session=gateway) as call_tool:
        await call_tool.client.list_tools()
        assert [card["name"] for card in lab.call("agents")] == ["lab"]
        context = {"profile_directory": directory, "prompt": "Hello"}
        assert "You are hermes-ops@lab." in await call_tool("list_agents", _conduit_context=context)
        assert "You are hermes-default@lab." in await call_tool("list_agents")
        assert gateway.get_name(HERMES_SESSION_PROFILE="ops") == "hermes-ops"
        send_text(lab, "hermes-ops", "For ops")
        assert gateway.run_hook("pre_llm_call", profile="default").stdout == ""
        assert "For ops" in gateway.run_hook("pre_llm_call", profile="ops").stdout

        prompt_file = gateway.directory / "prompt"
        script = 'cat > "$0.tmp"; mv "$0.tmp" "$0"; exec sleep 100'
        lab.serve("bot", "--prompt", "--", "sh", "-c", script, prompt_file)
        lab.call("send", to="bot", request_id="cause", params={"text": "Ask lab"})
        wait_until(prompt_file.exists)
        context["prompt"] = prompt_file.read_text()
        await call_tool(
            "message_agent", to="lab", message="Hi", wait_seconds=0, _conduit_context=context
        )
    sent = lab.call("log")[-1]
    assert (sent["from"], sent["parent"], sent["hops"]) == ("bot@lab", "cause", 1)


async def test_each_session_shares_a_mailbox_with_its_own_shell_and_hooks(lab, create_session):
    first, second = create_session("claude"), create_session("claude")
    async with connect(lab, session=first) as call_first:
        assert "You are claude-app@lab." in await call_first("list_agents")
        async with connect(lab, session=second) as call_second:
            assert "- claude-app@lab: Claude Code in app." in await call_second("list_agents")
            assert (first.get_name(), second.get_name()) == ("claude-app", "claude-app-2")
            second.run_shell("conduit send --as claude-app-2 --to claude-app --id q 'Done yet?'")
            assert await call_second("check_inbox") == "No messages."
            inbox = await call_first("check_inbox")
            assert "Message q from claude-app-2@lab:\n  Done yet?\nThe sender is verified." in inbox
            assert "not your user's word" in inbox
            assert "Done yet?" in await call_first("check_inbox", unanswered=True)
            await call_first("reply", request_id="q", message="Yes.")
            assert (
                "Yes."
                in json.loads(second.run_hook("PostToolUse").stdout)["hookSpecificOutput"][
                    "additionalContext"
                ]
            )
        lab.wait_for_agent("claude-app-2@lab", online=False)
        lab.wait_for_agent("claude-app@lab")


async def test_codex_is_named_by_the_session_of_each_call(lab, create_session):
    daemon = create_session("codex", "app-server", "--listen")
    async with connect(lab, session=daemon, mode="legacy") as call_tool:
        await call_tool.client.list_tools()
        assert daemon.get_name(CODEX_SESSION_ID="a") == "codex-app"
        for session, name in (("b", "codex-app-2"), ("a", "codex-app")):
            options = {"meta": {"sessionId": session}}
            assert f"You are {name}@lab." in await call_tool("list_agents", options=options)
    wait_until(lambda: [card["name"] for card in lab.call("agents")] == ["lab"])  # Both unused.


async def test_a_served_hosts_messages_join_the_chain_and_it_takes_no_mail(lab, create_session):
    lab.call("register", name="coder")
    for id in ("cause", "queued"):
        lab.call("send", to="coder", request_id=id)
    served = create_session("codex", CONDUIT_AGENT="coder", CONDUIT_REQUEST_ID="cause")
    async with connect(lab, session=served) as call_tool:
        await call_tool("message_agent", to="lab", message="Help", wait_seconds=0)
        await call_tool("check_inbox")
    _, queued, sent = lab.call("log")
    assert (sent["from"], sent["parent"], sent["hops"]) == ("coder@lab", "cause", 1)
    assert queued["state"] == "delivered"


def test_mail_is_read_only_once_the_host_has_it(lab):
    server = lab.spawn("mcp", "--as", "scout", stdin=subprocess.PIPE, env={"PYTHONUNBUFFERED": "1"})

    def send_message(method, **fields):
        print(json.dumps({"jsonrpc": "2.0", "method": method, **fields}), file=server.stdin)
        server.stdin.flush()

    def check_inbox(id, **arguments):
        send_message("tools/call", id=id, params={"name": "check_inbox", "arguments": arguments})

    client = {"name": "test", "version": "1"}
    initialize_params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    send_message("initialize", id=0, params=initialize_params)
    server.stdout.readline()
    send_message("notifications/initialized")
    check_inbox(1, wait_seconds=40)
    lab.wait_for_agent("scout@lab")
    send_message("notifications/cancelled", params={"requestId": 1})
    check_inbox(2)
    while json.loads(server.stdout.readline())["id"] != 2:
        pass

    lab.call("send", to="scout", params={"text": "After the cancelled wait"})
    check_inbox(5, wait_seconds=40)
    assert "from lab@lab:\\n  After the cancelled wait" in server.stdout.readline()

    # Each character takes 3 bytes, so that the second response cannot fit in the pipe.
    for request_id in ("first", "second"):
        lab.call("send", to="scout", request_id=request_id, params={"text": "\u20ac" * 18_000})
    check_inbox(3)
    wait_until(lambda: get_state(lab, "first") == "read")
    check_inbox(4)
    wait_until(lambda: not lab.call("inbox", agent_name="scout", peek=True)["messages"])  # Leased.
    assert get_state(lab, "second") == "delivered"
    server.stdout.close()
    server.stdin.close()
    server.wait(30)
    assert "Traceback" not in server.stderr.read()
    (message,) = lab.agent("scout").inbox(wait=30)
    assert (message.request_id, message.redelivered) == ("second", True)


async def test_long_history_shows_the_newest_messages(lab):
    async with connect(lab, "--as", "scout") as call_tool:
        await call_tool("room", action="create", name="plan")
        for index in range(3):
            message = f"first{index} {'😀' * 4000} last{index}"
            posted = await call_tool("message_agent", to="room:plan", message=message)
        for text in (
            await call_tool("room", action="history", name="plan"),
            await call_tool("read_thread", request_id=find_id(posted)),
        ):
            assert "last2" in text and "first0" not in text
            assert len(text.encode("utf-16-le")) // 2 < 20_000
            assert "first0" in Path(re.search(r"All of it is in (\S+)", text)[1]).read_text()
