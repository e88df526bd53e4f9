"""Sending to a pool and gathering the results, and the example that does so."""

import asyncio
import os
import pty
from pathlib import Path

from conduit import AsyncAgent
from tests.support.serving import serving

EXAMPLE = Path(__file__).parents[3] / "examples/review_pipeline/run.sh"


def test_wait_gathers_a_pool_with_a_progress_bar(solo):
    for name in ("one", "two"):
        solo.serve(name, "--capability", "shout", "--", "sh", "-c", "tr a-z A-Z | grep -v BAD")
    ids = [solo.json("send", "--to", "any:shout", text)["request_id"] for text in ("a", "b", "bad")]
    controller, terminal = pty.openpty()
    wait = solo.spawn("wait", *ids[:2], stderr=terminal)
    lines = wait.communicate()[0].splitlines()
    assert [(line.split()[0], line[-1]) for line in lines] == [(ids[0], "A"), (ids[1], "B")]
    assert (wait.returncode, b" of 2" in os.read(controller, 4096)) == (0, True)
    os.close(controller)
    os.close(terminal)
    statuses = solo.json("wait", *ids, expect=1)
    assert [status["state"] for status in statuses] == ["answered", "answered", "failed"]
    assert {status["to"] for status in statuses} <= {"one@solo", "two@solo"}
    assert solo.json("inbox") == []


async def test_as_completed_yields_in_the_order_of_completion(solo):
    server = AsyncAgent("gated", home=solo.start().home)
    gates = {name: asyncio.Event() for name in "abc"}

    @server.method
    async def run(name: str) -> str:
        await gates[name].wait()
        return name

    async with serving(server, concurrency=3), AsyncAgent("gatherer", home=solo.home) as caller:
        statuses = [await caller.send("any:gated", "run", {"name": name}) for name in "abc"]
        completed = caller.as_completed(statuses)
        for name in "cb":
            gates[name].set()
            assert (await anext(completed)).result == name
        await completed.aclose()
        [unfinished] = [status async for status in caller.as_completed(statuses[:1], timeout=0)]
        assert not unfinished.ok
        gates["a"].set()
        assert [answer.result for answer in await caller.inbox(wait=30)] == ["a"]


def test_review_pipeline_survives_the_loss_of_a_worker(nodes, tmp_path):
    paths = [tmp_path / name for name in ("a.py", "b.py", "c.py")]
    for path, content in zip(paths, ["# TODO\n", "x\npassword = 1\n", "x\n"], strict=True):
        path.write_text(content)
    process = nodes("unused").spawn(EXAMPLE, *paths, program="bash")
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert sorted(output.splitlines()) == [
        "Is the password on line 2 of b.py real? Assuming yes.",
        "South went offline during a review.",
        "a.py: done",
        "a.py: line 1: unfinished work",
        "a.py: reviewing a.py",
        "b.py: done",
        "b.py: line 2: remove the password",
        "b.py: reviewing b.py",
        "c.py: done",
        "c.py: reviewing c.py",
    ]
