"""The SDK, against real nodes."""

import asyncio
import importlib
import sys
import threading
from dataclasses import dataclass

import pytest
import uvloop
from pydantic import BaseModel, Field

from conduit import Agent, AsyncAgent, ConduitError, Message, Reply, Unanswered
from tests.support.serving import serving


@dataclass
class Location:
    name: str


def test_blocking_agent_has_every_method_of_the_async_agent():
    assert {name for name in dir(AsyncAgent) if not name.startswith("_")} <= set(dir(Agent()))


async def test_a_signature_becomes_the_contract(pair):
    laptop, lab = pair
    dusk = AsyncAgent("dusk", home=lab.home)

    @dusk.method
    async def research(topic: str, message: Message, at: Location | None = None, depth: int = 1):
        """Find things out."""
        if depth < 0:
            raise ValueError("too shallow")
        return {"topic": topic, "depth": depth, "at": at and at.name, "for": message.sender}

    async with serving(dusk), AsyncAgent("vader", home=laptop.home) as vader:
        await asyncio.to_thread(laptop.wait_for_agent, "dusk@lab")
        method = (await vader.card("dusk")).methods["research"]
        assert (method.description, method.params["required"]) == ("Find things out.", ["topic"])
        result = await vader.ask("dusk", "research", {"topic": "tides", "at": Location("bay")})
        assert result == {"topic": "tides", "depth": 1, "at": "bay", "for": "vader@laptop"}
        for params in ({"topic": 1}, {"topic": "x", "dept": 2}, {"topic": object()}):
            with pytest.raises(ConduitError) as refusal:
                await vader.ask("dusk", "research", params)
            assert refusal.value.code == "invalid_params"
        with pytest.raises(Unanswered, match="ValueError: too shallow") as failure:
            await vader.ask("dusk", "research", {"topic": "x", "depth": -1})
        assert (failure.value.code, failure.value.state) == ("handler_failed", "failed")
        assert await vader.inbox() == []


async def test_calls_and_handlers_survive_restarts_of_both_nodes(pair):
    laptop, lab = pair
    worker, runs, halfway = AsyncAgent("worker", home=lab.home), [], asyncio.Event()
    resume = asyncio.Event()

    @worker.method
    async def double(n: int) -> int:
        runs.append(n)
        if n == 100:
            halfway.set()
        if n >= 100:
            await resume.wait()
        return 2 * n

    async with serving(worker, concurrency=8), AsyncAgent(home=laptop.home) as caller:
        await asyncio.to_thread(laptop.wait_for_agent, "worker@lab")
        asks = asyncio.gather(*(caller.ask("worker", "double", {"n": n}) for n in range(200)))
        await halfway.wait()
        laptop.kill()
        lab.kill()
        resume.set()
        assert await asks == [2 * n for n in range(200)]
    assert runs == list(range(200))


async def test_an_answer_is_not_lost_when_ask_is_cancelled(nodes):
    solo = nodes("solo").start()
    async with AsyncAgent("a", home=solo.home) as a, AsyncAgent(home=solo.home) as b:
        asking = asyncio.create_task(a.ask("solo", "hello"))
        [message] = await b.inbox(wait=30)
        asking.cancel()
        await b.reply(message, f"re: {message.text}")
        assert [answer.result for answer in await a.inbox(wait=30)] == ["re: hello"]
        with pytest.raises(Unanswered) as late:
            await a.ask("solo", "again", timeout=0.01)
        assert (late.value.code, late.value.state) == ("timeout", "delivered")


async def test_budget_holds_requests_and_reports_turn_budget(pair):
    laptop, lab = pair
    model = AsyncAgent("model", home=lab.home)
    model.handle(lambda message: "thanks")
    async with serving(model, budget=2), AsyncAgent("chatty", home=laptop.home) as chatty:
        await asyncio.to_thread(laptop.wait_for_agent, "model@lab")
        assert [await chatty.ask("model", "thanks") for _ in range(2)] == ["thanks"] * 2
        held = await chatty.send("model", "thanks")
        assert (held.state, held.error.code) == ("delivered", "turn_budget")
        async with AsyncAgent("other", home=laptop.home) as other:
            assert await other.ask("model", "hello") == "thanks"


def test_blocking_handlers_may_ask_their_own_agent_and_return_files(nodes, tmp_path):
    solo = nodes("solo")
    agent, ready = solo.agent("maths"), threading.Event()
    (tmp_path / "proof").write_text("qed")

    @agent.method
    def factorial(n: int) -> int:
        return n * agent.ask("maths", "factorial", {"n": n - 1}) if n else 1

    @agent.method
    def prove() -> Reply:
        return Reply("attached", [tmp_path / "proof"])

    server = threading.Thread(target=agent.serve, kwargs={"ready": ready.set}, daemon=True)
    server.start()
    assert ready.wait(30)
    asker = solo.agent()
    assert asker.ask("maths", "factorial", {"n": 10}) == 3628800
    status = asker.send("maths", "prove", {}, until="answered")
    assert (status.result, status.attachments[0].size) == ("attached", 3)
    solo.run("serve", "maths", "--stop")
    server.join(30)
    assert not server.is_alive()


async def test_a_handler_that_exits_or_returns_no_json_fails_only_its_message(nodes):
    lab = nodes("lab").start()
    dusk = AsyncAgent("dusk", home=lab.home)

    @dusk.method
    def work(how: str):
        if how == "exit":
            raise SystemExit(3)
        return object() if how == "object" else how

    async with serving(dusk), AsyncAgent(home=lab.home) as vader:
        for how in ("exit", "object"):
            status = await vader.send("dusk", "work", {"how": how}, until="answered")
            assert status.error.code == "handler_failed"
        assert await vader.ask("dusk", "work", {"how": "well"}) == "well"


@pytest.mark.parametrize("number", ["nan", "inf", "-inf"])
async def test_non_finite_number_is_refused_and_never_becomes_null(nodes, number):
    lab = nodes("lab").start()
    dusk, value = AsyncAgent("dusk", home=lab.home), float(number)

    @dusk.method
    def parse(texts: list):
        return [Location(text and float(text)) for text in texts]

    async with serving(dusk), AsyncAgent("vader", home=lab.home) as vader:
        with pytest.raises(ConduitError, match="NaN or infinity") as refusal:
            await vader.send("dusk", "parse", {"texts": [value]})
        assert refusal.value.code == "invalid_params"
        with pytest.raises(ConduitError, match="NaN or infinity"):
            await vader.register(metadata=value)
        with pytest.raises(Unanswered, match="NaN or infinity") as failure:
            await vader.ask("dusk", "parse", {"texts": [None, number]})
        assert failure.value.code == "handler_failed"
        result = await vader.ask("dusk", "parse", {"texts": [None, "1.5"]})
        assert result == [{"name": None}, {"name": 1.5}]


class Quote(BaseModel):
    price: float = Field(gt=0)


async def test_pydantic_models_and_result_type(nodes):
    lab = nodes("lab").start()
    shop = AsyncAgent("shop", home=lab.home)

    @shop.method
    async def double(quote: Quote) -> Quote:
        return Quote(price=2 * quote.price)

    async with serving(shop), AsyncAgent("buyer", home=lab.home) as buyer:
        assert (await buyer.card("shop")).methods["double"].result["required"] == ["price"]
        params = {"quote": Quote(price=2)}
        assert await buyer.ask("shop", "double", params, result_type=Quote) == Quote(price=4)
        with pytest.raises(ConduitError) as refusal:
            await buyer.ask("shop", "double", {"quote": {"price": 0}})
        assert (type(refusal.value), refusal.value.code) == (ConduitError, "invalid_params")
        with pytest.raises(Unanswered) as mismatch:
            await buyer.ask("shop", "double", params, result_type=Location)
        assert mismatch.value.code == "invalid_result"
        assert (await buyer.status(mismatch.value.request_id)).result == {"price": 4}


async def test_messages_confirms_only_after_the_loop_body(nodes):
    solo = nodes("solo").start()
    async with AsyncAgent(home=solo.home) as reader:
        statuses = [await reader.send("solo", text) for text in "abc"]
        with pytest.raises(ZeroDivisionError):
            async for message in reader.messages():
                if message.text == "b":
                    raise ZeroDivisionError
        states = [(await reader.status(status.request_id)).state for status in statuses]
        assert states == ["read", "delivered", "delivered"]
        received = []
        async for message in reader.messages(wait=0):
            received.append((message.text, message.redelivered))
            if message.text == "b":
                solo.kill()  # This loses the lease, and yet the message must not repeat.
        assert received == [("b", True), ("c", False)]
        assert await reader.inbox() == []


def test_blocking_messages_returns_the_message_after_an_exception(nodes):
    reader = nodes("solo").agent()
    for text in "ab":
        reader.send("solo", text)
    with pytest.raises(ZeroDivisionError):
        for _ in reader.messages():
            raise ZeroDivisionError
    assert [message.text for message in reader.messages(wait=0)] == ["a", "b"]


def test_python_calls_per_round_trip(nodes):
    # Frameworks import these. Neither may make every message expensive.
    for module_name in ("opentelemetry.trace", "pydantic.dataclasses"):
        importlib.import_module(module_name)
    lab, request_count, call_count = nodes("lab").start(), 640, 0

    async def echo(text: str) -> str | None:
        return text

    def count_call(_frame, event, _argument):
        nonlocal call_count
        call_count += event == "call"

    async def ask_repeatedly(caller):
        for _ in range(request_count // 64):
            await caller.ask("echo", "echo", {"text": "null"})

    async def measure():
        server = AsyncAgent("echo", home=lab.home)
        server.method(echo)
        async with serving(server, concurrency=64), AsyncAgent("a", home=lab.home) as caller:
            await ask_repeatedly(caller)
            sys.setprofile(count_call)
            try:
                await asyncio.gather(*(ask_repeatedly(caller) for _ in range(64)))
            finally:
                sys.setprofile(None)

    uvloop.run(measure())
    print(f"{call_count / request_count:.1f} Python calls in the caller and the handler")
    assert call_count / request_count < 26
