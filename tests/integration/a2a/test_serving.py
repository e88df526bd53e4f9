"""`conduit a2a`, called by the SDK's client, with the agents on another node."""

import asyncio
import json
import socket
import uuid
from pathlib import Path

import psutil
import pytest
from a2a.helpers import get_data_parts
from a2a.types import (
    CancelTaskRequest,
    GetExtendedAgentCardRequest,
    GetTaskRequest,
    ListTasksRequest,
    Part,
    SubscribeToTaskRequest,
    TaskPushNotificationConfig,
    TaskState,
)
from a2a.utils import errors

from conduit import AsyncAgent
from tests.support.a2a import FrontEndProcess, build_request, send_message
from tests.support.nodes import TIMEOUT_SECONDS, Nodes

SUBMITTED, WORKING = TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING
COMPLETED, CANCELED = TaskState.TASK_STATE_COMPLETED, TaskState.TASK_STATE_CANCELED
FORM_TYPE = "application/x-www-form-urlencoded"  # What `curl -d` sends.


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("team")) as nodes:
        laptop, lab = nodes("laptop"), nodes("lab")
        lab.join(laptop)
        front_end = FrontEndProcess(laptop)
        yield laptop, lab, front_end
        front_end.stop()


@pytest.fixture
def front_end(team):
    return team[2]


@pytest.fixture(params=["JSONRPC", "HTTP+JSON"])
def binding(request):
    return request.param


@pytest.fixture
async def desk(team):
    """An agent on the lab, whose messages the test receives and answers."""
    async with AsyncAgent(f"desk-{uuid.uuid4().hex[:8]}", home=team[1].home) as agent:
        await agent.register()
        team[0].wait_for_agent(f"{agent.name}@lab")
        yield agent


@pytest.fixture
async def client(front_end, desk, binding):
    async with front_end.open_client(desk.name, binding) as client:
        yield client


@pytest.fixture
async def dusk(team):
    agent = AsyncAgent(f"dusk-{uuid.uuid4().hex[:8]}", home=team[1].home, description="Digs.")

    @agent.method
    async def research(topic: str, depth: int = 1) -> dict:
        """Looks into a topic."""
        return {"topic": topic, "depth": repr(depth)}

    @agent.method
    async def add(a: int, b: int) -> int:
        return a + b

    serving = asyncio.create_task(agent.serve())
    await asyncio.to_thread(team[0].wait_for_agent, f"{agent.name}@lab")
    yield agent.name
    serving.cancel()
    await asyncio.wait([serving])
    await agent.close()


async def receive_message(desk):
    [message] = await desk.inbox(wait=TIMEOUT_SECONDS, limit=1)
    return message


async def test_methods_are_skills_and_take_data_or_text(front_end, dusk, binding):
    async with front_end.open_client(dusk, binding) as client:
        card = await client.get_extended_agent_card(GetExtendedAgentCardRequest())
        assert (card.name, card.description) == (dusk, "Digs.")
        research, add = card.skills
        assert (research.id, research.description) == ("research", "Looks into a topic.")
        assert "text/plain" in research.input_modes and "text/plain" not in add.input_modes
        assert json.loads(card.capabilities.extensions[0].params["add"])["required"] == ["a", "b"]

        async def get_result(*parts, **options):
            task = await send_message(client, *parts, **options)
            assert task.status.state == COMPLETED
            return get_data_parts(task.artifacts[0].parts)[0]

        deep = await get_result({"topic": "tides", "depth": 3}, method="research")
        assert deep == {"topic": "tides", "depth": "3"}
        assert await get_result("moons", method="research") == {"topic": "moons", "depth": "1"}
        assert await get_result({"method": "add", "params": {"a": 2, "b": 3}}) == 5
        assert await get_result(add.examples[0]) == 2

        with pytest.raises(errors.InvalidParamsError, match="several skills: add, research"):
            await send_message(client, "tides")
        with pytest.raises(errors.InvalidParamsError, match="Did you mean 'research'"):
            await send_message(client, "tides", method="reserch")
        with pytest.raises(errors.InvalidParamsError, match="depth"):
            await send_message(client, {"topic": "tides", "depth": "very"}, method="research")
        with pytest.raises(errors.ContentTypeNotSupportedError, match="data part"):
            await send_message(client, "two and two", method="add")
        assert (await client.list_tasks(ListTasksRequest())).total_size == 4


async def test_files_round_trip_and_urls_are_not_fetched(client, desk, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/map.png"
        parts = "look", Part(raw=b"\0\xff", filename="../in.bin"), Part(url=url, filename="map.png")
        send_task = asyncio.create_task(send_message(client, *parts))
        message = await receive_message(desk)
        assert message.sender == "a2a@laptop"
        assert message.params == {"text": "look", "urls": [{"url": url, "filename": "map.png"}]}
        [file] = message.attachments
        assert (file.name, Path(file.path).read_bytes()) == ("in.bin", b"\0\xff")
        (tmp_path / "out.csv").write_text("a,b")
        await desk.reply(message, "seen", attach=[tmp_path / "out.csv"])
        assert list((await send_task).artifacts[0].parts) == [
            Part(text="seen"),
            Part(raw=b"a,b", filename="out.csv", media_type="text/csv"),
        ]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_large_attachment_becomes_authenticated_url(front_end, desk, tmp_path):
    (big := tmp_path / "big #1.bin").write_bytes(b"x" * (16 * 2**20 + 1))
    async with front_end.open_client(desk.name) as client:
        send_task = asyncio.create_task(send_message(client, "much"))
        await desk.reply(await receive_message(desk), attach=[big])
        [part] = (await send_task).artifacts[0].parts
    async with front_end.open_http() as http, front_end.open_http(token=False) as anonymous_http:
        assert (await http.get(part.url)).content == big.read_bytes()
        assert (await http.get(f"{part.url}x")).status_code == 404
        assert (await anonymous_http.get(part.url)).status_code == 401


async def test_stream_and_subscription_receive_updates(front_end, desk, binding):
    async with front_end.open_client(desk.name, binding, streaming=True) as client:
        stream = client.send_message(build_request("go"))
        task = (await anext(stream)).task
        assert task.status.state == SUBMITTED
        message = await receive_message(desk)
        while (await anext(stream)).status_update.status.state != WORKING:
            pass
        await desk.progress(message, "halfway")
        assert (await anext(stream)).status_update.status.message.parts[0].text == "halfway"
        subscription = client.subscribe(SubscribeToTaskRequest(id=task.id))
        assert (await anext(subscription)).task.status.state == WORKING
        await desk.reply(message, "done")
        for events in (stream, subscription):
            artifact, last = [event async for event in events]
            assert artifact.artifact_update.artifact.parts[0].text == "done"
            assert last.status_update.status.state == COMPLETED
        with pytest.raises(errors.UnsupportedOperationError):
            await anext(client.subscribe(SubscribeToTaskRequest(id=task.id)))


async def test_repeated_message_id_runs_once(client, desk):
    parts = {"b": 1, "a": 2}, Part(raw=b"1", filename="f")
    first = await send_message(client, *parts, message_id="m1", wait=False)
    await desk.reply(await receive_message(desk), "once")
    again = await send_message(client, *parts, message_id="m1")
    assert (again.id, again.artifacts[0].parts[0].text) == (first.id, "once")
    assert await desk.inbox() == []
    with pytest.raises(errors.InvalidParamsError, match="Use a new id"):
        await send_message(client, "other", message_id="m1")
    with pytest.raises(errors.InvalidParamsError, match="Use a new id"):
        await send_message(client, *parts, message_id="m1", context_id="elsewhere")


async def test_context_id_maps_to_thread(client, desk):
    first = await send_message(client, "one", wait=False)
    second = await send_message(client, "two", wait=False, context_id=first.context_id)
    third = await send_message(client, "three", wait=False, reference_task_ids=[second.id])
    own = await send_message(client, "four", wait=False, context_id="mine")
    threads = [(await receive_message(desk)).thread for _ in range(4)]
    assert threads == [task.context_id for task in (first, second, third, own)]
    assert threads == [first.context_id] * 3 + ["mine"]
    with pytest.raises(errors.TaskNotFoundError):
        await send_message(client, "more", reference_task_ids=[second.id[:-1]])
    with pytest.raises(errors.InvalidParamsError, match="another context"):
        await send_message(client, "more", task_id=first.id, context_id="mine")
    with pytest.raises(errors.UnsupportedOperationError, match=first.context_id):
        await send_message(client, "more", task_id=first.id)


async def test_listing_filters_and_pages_by_latest_change(client, desk, team):
    team[0].call("send", agent_name="a2a", to=desk.name, params={"text": "no task"})
    await receive_message(desk)
    sent = [
        await send_message(client, str(n), wait=False, context_id=f"c{n % 2}") for n in range(5)
    ]
    ids = [task.id for task in sent]
    team[0].call("wait", agent_name="a2a", request_id=ids[4], until="delivered")
    await desk.reply(await receive_message(desk), "first")
    team[0].call("wait", agent_name="a2a", request_id=ids[0])

    async def list_tasks(**filters):
        return await client.list_tasks(ListTasksRequest(**filters))

    pages = [await list_tasks(page_size=2)]
    while pages[-1].next_page_token:
        pages.append(await list_tasks(page_size=2, page_token=pages[-1].next_page_token))
    assert [task.id for page in pages for task in page.tasks] == [ids[0], *ids[:0:-1]]
    assert [page.total_size for page in pages] == [5, 5, 5]
    newest = pages[0].tasks[0]
    assert not newest.artifacts and newest.history[0].message_id == sent[0].history[0].message_id
    assert [task.id for task in (await list_tasks(context_id="c1")).tasks] == [ids[3], ids[1]]
    assert (await list_tasks(status=SUBMITTED)).total_size == 4
    assert (await list_tasks(status=TaskState.TASK_STATE_INPUT_REQUIRED)).total_size == 0
    assert (await list_tasks(status_timestamp_after=newest.status.timestamp)).tasks == [newest]
    [done] = (await list_tasks(status=COMPLETED, include_artifacts=True, history_length=0)).tasks
    assert done.artifacts[0].parts[0].text == "first" and not done.history
    for bad in ({"page_size": 0}, {"page_size": 101}, {"page_token": "?"}, {"history_length": -1}):
        with pytest.raises(errors.InvalidParamsError):
            await list_tasks(**bad)


async def test_cancelled_and_failed_tasks(client, desk):
    task = await send_message(client, "never mind", wait=False)
    for _ in range(2):
        assert (await client.cancel_task(CancelTaskRequest(id=task.id))).status.state == CANCELED
    send_task = asyncio.create_task(send_message(client, "try"))
    message = await receive_message(desk)
    assert message.text == "try"
    await desk.reply(message, error="No luck.")
    failed = await send_task
    assert failed.status.state == TaskState.TASK_STATE_FAILED
    assert "No luck." in failed.status.message.parts[0].text
    assert failed.metadata["conduitError"] == "handler_failed"
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(CancelTaskRequest(id=failed.id))


async def test_errors_have_specified_types(client, front_end, binding):
    async with front_end.open_client("lab", binding) as other:
        foreign = await send_message(other, "hello", wait=False)
    for id in ("nothing", foreign.id):
        with pytest.raises(errors.TaskNotFoundError):
            await client.get_task(GetTaskRequest(id=id))
        with pytest.raises(errors.TaskNotFoundError):
            await client.cancel_task(CancelTaskRequest(id=id))
        with pytest.raises(errors.TaskNotFoundError):
            await send_message(client, "more", task_id=id)
    hook = TaskPushNotificationConfig(task_id="any", url="http://127.0.0.1:1")
    with pytest.raises(errors.PushNotificationNotSupportedError):
        await client.create_task_push_notification_config(hook)
    for parts, fields in [
        ((), {}),
        ((Part(),), {}),
        (("hi",), {"message_id": ""}),
        (("hi",), {"context_id": "c" * 200}),
        (("x" * (8 * 2**20),), {}),
    ]:
        with pytest.raises(errors.InvalidParamsError):
            await send_message(client, *parts, **fields)


async def test_http_errors_and_card_headers(front_end):
    call = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "x"}}

    async def get_error_code(path="/lab/?A2A-Version=1.0", **options):
        return (await http.post(path, **options)).json()["error"]["code"]

    async with front_end.open_http() as http:
        assert await get_error_code(json=call) == -32001
        assert await get_error_code("/lab", json=call) == -32009
        assert await get_error_code(content=b"{") == -32700
        assert await get_error_code(json=call | {"method": "Unknown"}) == -32601
        assert await get_error_code("/lab", json=call | {"method": "tasks/get"}) == -32001
        assert await get_error_code("/lab?A2A-Version=1.7", json=call) == -32009
        assert await get_error_code(json=call, headers={"Content-Type": "text/xml"}) == -32005
        assert await get_error_code(json=call, headers={"Content-Type": FORM_TYPE}) == -32001
        assert await get_error_code(json=call | {"params": {"id": []}}) == -32602
        assert await get_error_code("/lab/message:send?A2A-Version=1.0", content=b"{") == 400
        assert (await http.post("/lab/", content=b" " * (64 * 2**20 + 1))).status_code == 413
        assert (await http.get("/nobody/.well-known/agent-card.json")).status_code == 404
        assert (await http.get("/")).json()["lab@lab"] == f"{front_end.url}/lab@lab/"
        card = await http.get(path := "/lab@lab/.well-known/agent-card.json")
        again = await http.get(path, headers={"If-None-Match": card.headers["etag"]})
        assert (card.json()["name"], again.status_code) == ("lab", 304)
        assert "max-age" in card.headers["cache-control"]
        assert card.headers["vary"] == "Authorization"
        urls = {interface["url"] for interface in card.json()["supportedInterfaces"]}
        assert urls == {card.json()["url"]} == {f"{front_end.url}/lab@lab"}


async def test_public_card_reveals_only_authentication(front_end, dusk):
    async with front_end.open_http(token=False) as http:
        for wrong in ({}, {"Authorization": "Bearer wrong"}):
            for path in ("/", f"/{dusk}/", f"/{dusk}/tasks", f"/{dusk}/extendedAgentCard"):
                assert (await http.get(path, headers=wrong)).status_code == 401
        card = await http.get(f"/{dusk}/.well-known/agent-card.json")
        unknown = await http.get("/nobody/.well-known/agent-card.json")
    assert card.json()["securitySchemes"]["bearer"]["httpAuthSecurityScheme"]["scheme"] == "Bearer"
    assert card.text.replace(dusk, "nobody") == unknown.text


async def test_task_survives_restarts_and_offline_agent(pair, tmp_path):
    laptop, lab = pair
    lab.call("register", name="desk")
    laptop.wait_for_agent("desk@lab")
    lab.down()
    laptop.wait_for_agent("desk@lab", online=False)
    assert laptop.run_expecting_error("a2a", "dusk")["code"] == "unknown_agent"
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf sesame\r\n")
    front_end = FrontEndProcess(laptop, "desk", "--token-file", tmp_path / "token")
    assert front_end.token == "sesame"
    async with front_end.open_client() as client:
        task = await send_message(client, "later", wait=False)
        assert task.status.state == SUBMITTED and "offline" in task.status.message.parts[0].text
        # A waiting caller must neither delay the shutdown nor cause output on stderr.
        waiting = asyncio.create_task(send_message(client, "later still"))
        while (await client.list_tasks(ListTasksRequest())).total_size < 2:
            pass
        async with front_end.open_client(streaming=True) as listener:
            events = listener.subscribe(SubscribeToTaskRequest(id=task.id))
            await anext(events)
            await asyncio.to_thread(front_end.stop)
            await events.aclose()
        with pytest.raises(errors.InternalError, match="Its tasks continue"):
            await waiting
    laptop.kill()

    front_end = FrontEndProcess(laptop, "desk", "--no-token")
    async with front_end.open_client(streaming=True) as client:
        events = client.subscribe(SubscribeToTaskRequest(id=task.id))
        assert (await anext(events)).task.status.state == SUBMITTED
        laptop.kill()
        desk = lab.agent("desk")
        desk.reply(desk.inbox(wait=TIMEOUT_SECONDS, limit=1)[0], "at last")
        assert [event async for event in events][-1].status_update.status.state == COMPLETED
        done = await client.get_task(GetTaskRequest(id=task.id))
        assert done.artifacts[0].parts[0].text == "at last"
        assert done.history == task.history
    assert laptop.call("inbox", agent_name="a2a", peek=True)["messages"] == []


async def test_unconfirmed_cancel_leaves_task_submitted(front_end, desk, team):
    laptop, lab, _ = team
    async with front_end.open_client(desk.name, streaming=True) as client:
        process = psutil.Process(lab.pid)
        process.suspend()
        try:
            stream = client.send_message(build_request("go"))
            id = (await anext(stream)).task.id
            laptop.call("cancel", agent_name="a2a", request_id=id, timeout=0)
            task = await client.get_task(GetTaskRequest(id=id))
            assert (task.status.state, task.metadata["conduitError"]) == (SUBMITTED, "unconfirmed")
            assert (await client.list_tasks(ListTasksRequest(status=SUBMITTED))).tasks == [task]
        finally:
            process.resume()
        assert [event async for event in stream][-1].status_update.status.state == CANCELED


async def test_handler_sees_origin_and_returns_urls_or_bare_message(client, desk):
    async def exchange(result, **fields):
        request = build_request("hi", **fields)
        request.metadata.update({"attempt": 3, "weight": 1e-7})
        response = asyncio.ensure_future(anext(client.send_message(request)))
        await desk.reply(message := await receive_message(desk), result)
        return message, await response

    url_part = {"url": "https://example.invalid/a.png", "mediaType": "image/png"}
    message, response = await exchange({"text": "see", "urls": [url_part]}, message_id="m7")
    assert message.extra["a2a"] == {"messageId": "m7", "metadata": {"attempt": 3, "weight": 1e-7}}
    assert list(response.task.artifacts[0].parts) == [
        Part(text="see"),
        Part(url=url_part["url"], media_type="image/png"),
    ]
    task = await client.get_task(GetTaskRequest(id=response.task.id))
    assert task.history[0].metadata["weight"] == 1e-7
    _, response = await exchange({"a2a_message": "hello"})
    assert response.message.parts[0].text == "hello"
    assert response.message.context_id and not response.message.task_id


async def test_question_is_input_required_on_same_task(client, desk, team):
    def ask(text, choices):
        fields = {"request_id": message.request_id, "text": text, "choices": choices}
        call = asyncio.to_thread(team[1].call, "request_input", agent_name=desk.name, **fields)
        return asyncio.ensure_future(call)

    sending = asyncio.create_task(send_message(client, "deploy"))
    message = await receive_message(desk)
    first_question = ask("Which region?", ["eu", "us"])
    task = await sending
    assert task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
    assert task.status.message.parts[0].text == "Which region?"
    assert get_data_parts(task.status.message.parts) == [{"choices": ["eu", "us"]}]
    assert (await client.list_tasks(ListTasksRequest(status=task.status.state))).total_size == 1
    assert (await client.list_tasks(ListTasksRequest(status=WORKING))).total_size == 0
    with pytest.raises(errors.InvalidParamsError, match="choices"):
        await send_message(client, "mars", task_id=task.id)
    sending = asyncio.create_task(send_message(client, "eu", task_id=task.id, message_id="a1"))
    assert (await first_question)["result"] == "eu"
    second_question = ask("Which zone?", [])
    for response in (
        await sending,
        await send_message(client, "eu", task_id=task.id, message_id="a1"),
    ):
        assert (response.id, response.status.message.parts[0].text) == (task.id, "Which zone?")
    sending = asyncio.create_task(send_message(client, "b", task_id=task.id))
    await desk.reply(message, (await second_question)["result"])
    completed = await sending
    assert (completed.id, completed.artifacts[0].parts[0].text) == (task.id, "b")


async def test_streamed_output_is_appended_artifact(front_end, desk, team):
    async with front_end.open_client(desk.name, streaming=True) as client:
        stream = client.send_message(build_request("write"))
        await anext(stream)
        message = await receive_message(desk)
        updates = (e.artifact_update async for e in stream if e.HasField("artifact_update"))
        events = []
        for text, offset in (("é", 0), ("tu", 2)):
            fields = {"request_id": message.request_id, "text": text, "offset": offset}
            team[1].call("output", agent_name=desk.name, **fields)
            events.append(await anext(updates))
        await desk.reply(message, "étude")
        events += [update async for update in updates]
    assert [(e.artifact.parts[0].text, e.append, e.last_chunk) for e in events] == [
        ("é", False, False),
        ("tu", True, False),
        ("de", True, False),
        ("", True, True),
    ]
