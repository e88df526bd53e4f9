"""A handler asks its caller, and an ACP agent asks its approver."""

import asyncio
import json
import os
import pty
import shlex
import sys
import threading
from pathlib import Path

import pytest

from conduit import AsyncAgent, ConduitError, Unanswered
from tests.support.machines import advance_time
from tests.support.nodes import wait_until
from tests.support.serving import serving

FAKE_AGENT = Path(__file__).parents[2] / "support/fake_acp_agent.py"
SCRIPT = 'echo "deployed to $(conduit request-input "Which region?" --choice eu --choice us)"'


def read_until(descriptor, expected):
    text = b""
    while expected not in text:
        text += os.read(descriptor, 4096)
    return text


def test_question_exits_3_and_survives_restarts_of_both_nodes(pair):
    laptop, lab = pair
    lab.serve("deploy", "--", "sh", "-c", SCRIPT)
    laptop.wait_for_agent("deploy@lab")
    status = laptop.json("ask", "--as", "ci", "--to", "deploy", "--id", "job", "go", expect=3)
    assert (status["state"], status["error"]["code"]) == ("read", "input_required")
    assert (status["question"]["text"], status["question"]["choices"]) == (
        "Which region?",
        ["eu", "us"],
    )
    lab.kill()
    laptop.kill()
    hint = laptop.run("wait", "job", "--as", "ci", expect=3).stdout
    reply_argv = shlex.split(hint.partition("To answer: conduit ")[2].splitlines()[0])
    laptop.run(*reply_argv[:-1], "mars", expect=2)
    laptop.run(*reply_argv)
    assert laptop.json("wait", "job", "--as", "ci")["result"] == "deployed to eu"


def test_terminal_prompts_until_the_answer_is_a_choice(solo):
    solo.serve("prompting", "--", "sh", "-c", SCRIPT)
    controller, terminal = pty.openpty()
    ask = solo.spawn("ask", "--to", "prompting", "go", stdin=terminal, stderr=terminal)
    assert b"Which region?" in read_until(controller, b"\n> ")
    os.write(controller, b"mars\n")
    read_until(controller, b"Answer with one of: eu, us")
    os.write(controller, b"US\n")
    assert (ask.communicate()[0], ask.returncode) == ("deployed to us\n", 0)
    os.close(controller)
    os.close(terminal)


def test_wait_for_several_returns_at_the_first_question(solo):
    solo.serve("asking", "--", "sh", "-c", SCRIPT)
    first, second = (solo.call("send", to="asking")["request_id"] for _ in range(2))
    queued, asking = solo.json("wait", second, first, expect=3)
    assert (queued["state"], asking["question"]["text"]) == ("delivered", "Which region?")


def test_progress_reaches_the_terminal_and_both_commands_need_a_handler(solo):
    script = 'conduit progress "step 1 of 2"; exec sleep 600'
    solo.serve("stepping", "--", "sh", "-c", script)
    controller, terminal = pty.openpty()
    solo.spawn("ask", "--to", "stepping", "go", stderr=terminal)
    assert b"step 1 of 2" in read_until(controller, b"of 2")
    os.close(controller)
    os.close(terminal)
    for command in ("progress", "request-input"):
        assert "inside a handler" in solo.run_expecting_error(command, "x")["message"]


async def test_sdk_answers_with_on_input_or_raises(solo):
    server = AsyncAgent("interview", home=solo.start().home)

    @server.method
    async def run():
        yield await server.request_input("Name?")
        yield await server.request_input("Region?", ["eu", "us"])

    async def answer(question):
        return question.choices[-1] if question.choices else "ada "

    async with serving(server), AsyncAgent("candidate", home=solo.home) as caller:
        assert await caller.ask("interview", "run", {}, on_input=answer) == "ada us"
        chunks = caller.stream("interview", "run", {}, on_input=lambda _: "eu")
        assert "".join([chunk async for chunk in chunks]) == "eueu"
        with pytest.raises(Unanswered) as error:
            await caller.ask("interview", "run", {})
        assert (error.value.code, error.value.question.text) == ("input_required", "Name?")
        await caller.reply(error.value.question.request_id, "bob ")
        assert (await caller.wait(error.value.request_id, on_input=answer)).result == "bob us"
        assert await caller.inbox() == await server.inbox() == []


def test_only_the_approver_decides_and_a_cancel_withdraws_the_question(solo, tmp_path):
    approver, requester = solo.agent("owner"), solo.agent("requester")
    approver.register()
    command = ("--", sys.executable, FAKE_AGENT, tmp_path / "log")
    solo.serve("coder", "--runner", "acp", "--approver", "owner", *command)
    for answer, expected_choice in [("yes", "allow_once"), ("no", "reject_once"), (None, None)]:
        request_id = requester.send("coder", "PERMIT execute").request_id
        [question] = approver.inbox(wait=30)
        assert "rm -r build" in question.text and "requester@solo" in question.text
        with pytest.raises(ConduitError):
            requester.reply(question.request_id, "yes")
        if answer:
            approver.reply(question, answer)
            assert requester.wait(request_id).result == expected_choice
    assert requester.cancel(request_id, timeout=30).ok
    wait_until(lambda: approver.status(question.request_id).state == "cancelled")
    with pytest.raises(ConduitError):
        approver.reply(question, "yes")
    assert "".join(requester.stream("coder", "WORK")) == "Let me look.\n\nIt is 391."


def test_an_approval_with_no_answer_or_no_approver_is_denied(solo, tmp_path):
    script = (
        "import conduit.runners.acp_runner as runner; runner.APPROVAL_TIMEOUT_SECONDS = 0.1;"
        "import conduit.frontends.cli.main as cli; cli.main()"
    )
    arguments = ("serve", "cautious", "--runner", "acp", "--approver", "away")
    command = ("--", sys.executable, FAKE_AGENT, tmp_path / "log")
    server = solo.start().spawn("-c", script, *arguments, *command, program=sys.executable)
    assert "Serving" in server.stderr.readline()
    requester, approver = solo.agent("asking-user"), solo.agent("away")
    assert requester.ask("cautious", "PERMIT execute") == "reject_once"
    approver.register()
    assert requester.ask("cautious", "PERMIT execute") == "reject_once"
    [question] = solo.call("log", recipient="away@solo")
    with pytest.raises(ConduitError, match="cancelled"):
        approver.reply(question["request_id"], "yes")


def test_acp_output_is_streamed_before_the_turn_ends(solo, tmp_path):
    os.mkfifo(fifo := tmp_path / "continue")
    solo.serve("talker", "--runner", "acp", "--", sys.executable, FAKE_AGENT, tmp_path / "log")
    chunks = solo.agent("listener").stream("talker", f"PAUSE {json.dumps(str(fifo))}")
    text = ""
    while text != "Before":
        text += next(chunks)
    fifo.write_text("\n")
    assert "".join(chunks) == " after."


def test_guest_answers_and_the_wait_for_input_does_not_count_towards_the_timeout(clocks, nodes):
    lab, guest = nodes("lab"), nodes("guest")
    server = lab.agent("deploy")
    server.handle(lambda _: server.request_input("Which region?"))
    ready = threading.Event()
    options = {"timeout": 600, "ready": ready.set}
    threading.Thread(target=server.serve, kwargs=options, daemon=True).start()
    assert ready.wait(30)
    guest.call("join", code=lab.call("invite", listen="127.0.0.1:0", agents=["deploy"])["code"])
    guest.wait_for_agent("deploy@lab")
    caller = guest.agent("visitor")
    status = caller.send("deploy@lab", "go", until="answered")
    question_id = status.question.request_id
    for node in (lab, guest):
        advance_time(node, 3600)
    lab.call("send", to="lab")  # Runs the timers that are due.
    caller.reply(question_id, "eu")
    assert caller.wait(status.request_id).result == "eu"
    lab.call("unserve", agent_name="deploy")


def test_request_input_cancels_its_question_at_the_timeout(solo, tmp_path):
    status_path = tmp_path / "exit-status"
    script = f"conduit request-input Continue? --timeout 0.1; echo $? > {status_path}; sleep 60"
    solo.serve("timed-question", "--", "sh", "-c", script)
    request_id = solo.call("send", to="timed-question")["request_id"]
    assert wait_until(lambda: status_path.exists() and status_path.read_text()) == "1\n"
    status = solo.call("status", request_id=request_id)
    assert (status["state"], status["question"]) == ("read", None)
    solo.call("cancel", request_id=request_id)


async def test_a_question_that_the_sdk_no_longer_awaits_is_cancelled(solo):
    worker, errors = AsyncAgent("abandoning", home=solo.start().home), asyncio.Queue()

    @worker.method
    async def run():
        for create_call in (
            lambda: worker.request_input("First?", timeout=0.1),
            lambda: asyncio.wait_for(worker.request_input("Second?"), 0.1),
        ):
            try:
                await create_call()
            except (Unanswered, TimeoutError) as error:
                errors.put_nowait(type(error))
        await asyncio.Event().wait()

    async with serving(worker), AsyncAgent("absent", home=solo.home) as caller:
        request_id = (await caller.send("abandoning", "run", {})).request_id
        assert [await errors.get(), await errors.get()] == [Unanswered, TimeoutError]
        await worker.handlers()  # It follows the cancellation on the same connection.
        status = await caller.status(request_id)
        assert (status.state, status.question) == ("read", None)
        assert await caller.inbox() == []
