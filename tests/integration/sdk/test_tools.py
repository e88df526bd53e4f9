"""Teammates as tools, and the examples of docs/frameworks.md."""

import functools
import re
import sys
from pathlib import Path

import pytest

from conduit import AsyncAgent
from tests.support.serving import serving

PAGE = (Path(__file__).parents[3] / "docs/frameworks.md").read_text()
SERVER, *EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M)
OUTPUTS = re.findall(r"^```text\n(.*?)^```", PAGE, re.S | re.M)


@pytest.mark.parametrize(
    ("example", "expected_output"),
    list(zip(EXAMPLES, OUTPUTS, strict=True)),
    ids=["pydantic-ai", "openai-agents", "langgraph"],
)
def test_example_prints_the_documented_output(nodes, example, expected_output):
    laptop = nodes("laptop").start()
    laptop.spawn("-c", SERVER, program=sys.executable)
    laptop.wait_for_agent("dusk@laptop")
    untraced = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    process = laptop.spawn("-c", example, program=sys.executable, env=untraced)
    output, errors = process.communicate(timeout=60)
    assert output == expected_output, errors


async def test_tools_cover_text_and_non_object_params_and_return_errors(nodes):
    solo = nodes("solo").start()
    teammate = AsyncAgent("my.agent", home=solo.home)
    teammate.handle(lambda message: message.text.upper())
    for method in ("sum/all", "sum_all"):
        teammate.handle(lambda message: sum(message.params), method, schema={"type": "array"})
    async with serving(teammate), AsyncAgent("caller", home=solo.home) as caller:
        await caller.register()
        tools = {tool.method: tool for tool in await caller.tools()}
        assert {tool.address for tool in tools.values()} == {"my.agent@solo"}
        names = {tool.name for tool in tools.values()}
        assert len(names) == 3 and all(re.fullmatch(r"\w{1,64}", name) for name in names)
        assert await tools["message"].call(text="hi") == "HI"
        assert await tools["sum/all"].call_json('{"params": [1, 2]}') == "3"
        assert (await tools["sum_all"].call(params=1))["error"]["code"] == "invalid_params"
        assert "invalid_params" in await tools["sum_all"].call_json("{")


async def test_langgraph_tool_passes_arguments_named_like_its_own(nodes):
    solo = nodes("solo").start()
    teammate = AsyncAgent("builder", home=solo.home)

    def build(config: str = "", run_manager: str = ""):
        yield config
        yield run_manager

    teammate.method(functools.wraps(build)(lambda **params: build(**params)))
    async with serving(teammate), AsyncAgent("caller", home=solo.home) as caller:
        [tool] = await caller.tools("langgraph")
        assert await tool.ainvoke({"config": "a", "run_manager": "b"}) == "ab"
