"""The order in which handlers start, and the limit that `--concurrency` sets."""

import asyncio
import contextlib

import pytest

from conduit import AsyncAgent, ConduitError
from tests.support.nodes import TIMEOUT_SECONDS, wait_until
from tests.support.socket_client import SocketHandler


def list_started(node, agent):
    """Return the ids of the requests to `agent` that are running on `node`."""
    statuses = node.call("log", state="read", limit=1000)
    return [status["request_id"] for status in statuses if status["to"].startswith(f"{agent}@")]


@contextlib.asynccontextmanager
async def serve_function(node, name, handler, concurrency=1):
    """Serve `handler(agent, message)` as `name` through the SDK, and yield the agent."""
    async with AsyncAgent(name, home=node.home) as agent:

        async def handle(message):
            return await handler(agent, message)

        agent.handle(handle)
        ready = asyncio.Event()
        serving = asyncio.create_task(agent.serve(concurrency, ready=ready.set))
        await ready.wait()
        try:
            yield agent
        finally:
            serving.cancel()
            await asyncio.wait([serving])


async def ask(node, to, text="start"):
    async with AsyncAgent("user", home=node.home) as agent:
        return await agent.ask(to, text, timeout=TIMEOUT_SECONDS / 2)


@pytest.mark.parametrize("sender_index", [0, 1], ids=["remote", "local"])
def test_requests_from_a_command_handler_start_one_at_a_time_in_order(shared_pair, sender_index):
    sender, lab = shared_pair[sender_index], shared_pair[1]
    database, deployer = f"database-{sender.name}", f"deployer-{sender.name}"
    script = 'for step in backup migrate delete; do conduit send --to "$0" --id $step $step; done'
    with SocketHandler(lab, database) as handler:
        sender.wait_for_agent(f"{database}@lab")
        sender.serve(deployer, "--", "sh", "-ec", script, database)
        sender.agent().ask(deployer, "start")
        for step in ("backup", "migrate", "delete"):
            request = handler.read_request()
            assert (request["request_id"], list_started(lab, database)) == (step, [step])
            handler.reply(request)


@pytest.mark.parametrize("until", ["delivered", "answered"])
async def test_sixty_increments_from_one_handler_never_overlap(shared_pair, until):
    laptop, lab = shared_pair
    counter, total = f"counter-{until}", 0

    async def increment(_agent, _message):
        nonlocal total
        value = total
        await asyncio.sleep(0.002)
        total = value + 1

    async def send_increments(agent, _message):
        sends = (agent.send(counter, "increment", until=until) for _ in range(60))
        return [status.request_id for status in await asyncio.gather(*sends)]

    async with (
        serve_function(lab, counter, increment),
        serve_function(laptop, f"driver-{until}", send_increments) as driver,
    ):
        await asyncio.to_thread(laptop.wait_for_agent, f"{counter}@lab")
        for request_id in await ask(laptop, f"driver-{until}"):
            assert (await driver.wait(request_id)).state == "answered"
    assert total == 60


def test_a_handler_that_is_not_waiting_does_not_lend_its_slot(shared_pair):
    _, lab = shared_pair
    with SocketHandler(lab, "recursive") as handler:
        lab.call("send", to="recursive", request_id="parent")
        parent = handler.read_request()
        handler.call(
            "send", agent_name="recursive", to="recursive", parent="parent", request_id="sub"
        )
        assert list_started(lab, "recursive") == ["parent"]
        handler.reply(parent)
        assert handler.read_request()["request_id"] == "sub"


@pytest.mark.parametrize("blocking_call", ["ask", "wait"])
async def test_a_waiting_handler_lends_its_slot_to_one_descendant_at_a_time(
    shared_pair, blocking_call
):
    laptop, lab = shared_pair
    planner, helper = f"planner-{blocking_call}", f"helper-{blocking_call}"
    events = []

    async def plan(agent, message):
        if message.text != "start":
            events.append(f"start {message.text}")
            await asyncio.sleep(0.01)
            events.append(f"end {message.text}")
            return message.text
        if blocking_call == "ask":
            return await agent.ask(helper, "help")
        status = await agent.send(helper, "help")
        return (await agent.wait(status.request_id)).result

    async def call_back(agent, _message):
        return await asyncio.gather(*(agent.ask(planner, text) for text in "abc"))

    async with serve_function(laptop, planner, plan), serve_function(lab, helper, call_back):
        await asyncio.to_thread(laptop.wait_for_agent, f"{helper}@lab")
        await asyncio.to_thread(lab.wait_for_agent, f"{planner}@laptop")
        assert await ask(laptop, planner) == ["a", "b", "c"]
    assert events == [f"{event} {text}" for text in "abc" for event in ("start", "end")]


def test_a_command_blocked_in_ask_or_wait_lends_its_slot(shared_pair):
    _, lab = shared_pair
    script = """case $(cat) in
        ask) conduit ask --to nested wait ;;
        wait) conduit send --to nested --id inner leaf >/dev/null; conduit wait inner ;;
        leaf) echo innermost ;;
    esac"""
    lab.serve("nested", "--", "sh", "-ec", script)
    assert "innermost" in lab.agent().ask("nested", "ask", timeout=TIMEOUT_SECONDS)


async def test_siblings_and_cousins_do_not_borrow_the_slot_of_a_waiting_handler(shared_pair):
    _, lab = shared_pair
    started = []

    async def wait_for_oracle(agent, message):
        started.append(message.request_id)
        if message.request_id == "first":
            await agent.ask("oracle", "question")

    with SocketHandler(lab, "root", concurrency=2) as root, SocketHandler(lab, "oracle") as oracle:

        def send_from_root(to, request_id, parent):
            root.call("send", agent_name="root", to=to, request_id=request_id, parent=parent)

        async with serve_function(lab, "worker", wait_for_oracle):
            lab.call("send", to="root", request_id="origin")
            send_from_root("worker", "first", "origin")
            question = await asyncio.to_thread(oracle.read_request)
            send_from_root("worker", "sibling", "origin")
            send_from_root("root", "uncle", "origin")
            send_from_root("worker", "cousin", "uncle")
            assert list_started(lab, "worker") == ["first"]
            oracle.reply(question)
            await asyncio.to_thread(root.call, "wait", agent_name="root", request_id="cousin")
    assert started == ["first", "sibling", "cousin"]


@pytest.mark.parametrize("restart", [False, True], ids=["running", "after_restart"])
def test_handlers_of_different_methods_start_requests_in_send_order(shared_pair, restart):
    laptop, lab = shared_pair
    name = f"repository-{restart}".lower()

    def send_requests():
        laptop.wait_for_agent(f"{name}@lab")
        for index, method in enumerate(["write", "write", "write", "commit"]):
            assert laptop.call("send", to=name, method=method, request_id=f"{name}-{index}")["ok"]

    if restart:
        lab.call("register", name=name)
        send_requests()
        lab.kill()
    with (
        SocketHandler(lab, name, methods={"write": {}}) as writer,
        SocketHandler(lab, name, methods={"commit": {}}) as committer,
    ):
        if not restart:
            send_requests()
        for index in range(2):
            request = writer.read_request()
            assert list_started(lab, name) == [f"{name}-{index}"]
            writer.reply(request)
        writer.answer_requests(1)
        assert committer.read_request()["request_id"] == f"{name}-3"


def test_a_request_that_crashes_a_retry_safe_handler_fails_alone(shared_pair):
    _, lab = shared_pair
    request_ids = ["before", "poison", "after-1", "after-2"]
    lab.call("register", name="fragile")
    for request_id in request_ids:
        lab.call("send", to="fragile", request_id=request_id)

    def get_states():
        return [lab.call("status", request_id=request_id)["state"] for request_id in request_ids]

    attempts = []
    while not set(get_states()) <= {"answered", "failed"}:
        with SocketHandler(lab, "fragile", concurrency=4, retry_safe=True) as handler:
            while requests := handler.take_requests():
                attempts += (batch := [request["request_id"] for request in requests])
                if "poison" in batch:
                    break  # The crash also ends every request that runs beside it.
                for request in requests:
                    handler.reply(request)
    assert get_states() == ["answered", "failed", "answered", "answered"]
    # After two crashes, each request runs in isolation.
    assert [attempts.count(request_id) for request_id in request_ids] == [3, 10, 3, 3]


def test_a_command_that_replies_early_keeps_its_slot_until_it_exits_or_times_out(pair, tmp_path):
    laptop, lab = pair
    events_path = tmp_path / "events"
    script = (
        f"trap 'echo killed >> {events_path}; exit 1' TERM; read seconds;"
        f"echo start >> {events_path}; conduit reply $CONDUIT_REQUEST_ID early;"
        f"sleep $seconds; echo end >> {events_path}"
    )
    lab.serve("early", "--timeout", "4", "--", "sh", "-c", script)
    laptop.wait_for_agent("early@lab")
    caller = laptop.agent()
    statuses = [caller.send("early", seconds) for seconds in ("0.3", "60", "0")]
    assert [status.result for status in caller.as_completed(statuses, timeout=60)] == ["early"] * 3
    assert events_path.read_text().split()[:5] == ["start", "end", "start", "killed", "start"]


async def test_an_sdk_handler_that_replies_early_keeps_its_slot_until_it_returns(nodes):
    lab = nodes("lab").start()
    replied, may_return, error_codes = asyncio.Event(), asyncio.Event(), []

    async def reply_early(agent, message):
        if message.text != "first":
            return may_return.is_set()
        for _ in range(2):
            assert (await agent.reply(message, "early")).state == "answered"
        try:
            await agent.reply(message, "other")
        except ConduitError as error:
            error_codes.append(error.code)
        assert await agent.ask("early", "borrows the slot") is False
        replied.set()
        return await may_return.wait()

    def list_running():
        """Return None while the handler is not attached."""
        handlers = lab.call("handlers", name="early")
        return [job["request_id"] for job in handlers[0]["running"]] if handlers else None

    async with serve_function(lab, "early", reply_early), AsyncAgent(home=lab.home) as caller:
        try:
            assert await caller.ask("early", "first", id="first") == "early"
            await asyncio.wait_for(replied.wait(), TIMEOUT_SECONDS)
            await caller.send("early", "second", id="second")
            assert list_running() == ["first"]
            await asyncio.to_thread(lab.kill)
            await asyncio.to_thread(wait_until, lambda: list_running() is not None)
            assert list_running() == ["first"]
        finally:
            may_return.set()
        assert (await caller.wait("second")).result is True
    assert error_codes == ["already_finished"]
