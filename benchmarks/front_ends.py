"""A request and its answer through MCP and A2A."""

import statistics
import sys
from urllib.parse import urlsplit

import mcp
import uvloop
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from benchmarks.peers import a2a_echo
from benchmarks.testbed import Testbed
from benchmarks.timing import generate_load
from conduit import AsyncAgent
from tests.support.a2a import FrontEndProcess
from tests.support.nodes import CONDUIT


def measure_mcp(seconds):
    """Median ms of `message_agent`, of a tool that does nothing, and of the SDK, interleaved."""

    async def measure_calls(node):
        conduit_server = mcp.StdioServerParameters(command=CONDUIT, args=["mcp"], env=node.env)
        empty_server = mcp.StdioServerParameters(command=sys.executable, args=["-m", __name__])
        async with (
            mcp.Client(conduit_server) as conduit_client,
            mcp.Client(empty_server) as empty_client,
            AsyncAgent("caller", home=node.home) as agent,
        ):

            def bind_tool_call(client):
                async def call(text):
                    arguments = {"to": "echo", "message": text}
                    result = await client.call_tool("message_agent", arguments)
                    return text if text in result.content[0].text else result.content[0].text

                return call

            calls = {
                "conduit_ms": bind_tool_call(conduit_client),
                "empty_ms": bind_tool_call(empty_client),
                "sdk_ms": lambda text: agent.ask("echo", text),
            }
            latencies = {name: [] for name in calls}
            for _ in range(5):
                for name, call in calls.items():
                    latencies[name] += await generate_load(call, seconds / 10, 1)
            return {name: statistics.median(values) * 1000 for name, values in latencies.items()}

    with Testbed() as testbed:
        return uvloop.run(measure_calls(testbed.start_pair()[0]))


async def _serve_empty_tool():
    async def list_tools(_context, _params):
        tool = types.Tool(name="message_agent", input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool])

    async def call_tool(_context, call):
        content = types.TextContent(type="text", text=call.arguments["message"])
        return types.CallToolResult(content=[content])

    server = Server("empty", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def measure_a2a(seconds, link):
    """Measure `conduit a2a` with the client of the A2A baseline."""
    with Testbed() as testbed:
        server = FrontEndProcess(testbed.start_pair(link)[0], "echo", "--no-token")
        return uvloop.run(a2a_echo.measure_client(urlsplit(server.url).port, seconds))


if __name__ == "__main__":
    uvloop.run(_serve_empty_tool())
