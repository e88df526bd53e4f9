"""Teammates' methods as tools for agent frameworks. Only the chosen framework is imported."""

import hashlib
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

import msgspec

from conduit.api.requests import AgentsCall, NodeCall
from conduit.api.responses import CardView, MethodView
from conduit.client.node_client import NodeClient
from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import TEXT_METHOD
from conduit.model.names import parse_name

type Framework = Literal["pydantic-ai", "openai-agents", "langgraph"]
type AskFunction = Callable[[str, str, Any], Awaitable[Any]]
type BlockingRunner = Callable[[Any], Any]

_MAX_NAME_LENGTH = 64  # The limit of the model providers.
_MAX_DESCRIPTION_LENGTH = 1024
_TEXT_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


@dataclass
class AgentTool:
    """One method of one teammate. `parameters` is always the JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]
    result: dict[str, Any] | None
    address: str
    method: str
    _ask: AskFunction = field(repr=False)
    _wraps_params: bool = field(repr=False)

    async def call(self, /, **arguments: Any) -> Any:
        """Return the result, or `{"error": {code, message}}`, which a model can act on."""
        params = arguments.get("params", {}) if self._wraps_params else arguments
        try:
            return await self._ask(self.address, self.method, params)
        except ConduitError as error:
            return {"error": {"code": error.code, "message": error.message}}

    async def call_json(self, arguments: str) -> str:
        """Like `call`, with the arguments as JSON text. A result other than text becomes JSON."""
        try:
            decoded = msgspec.json.decode(arguments or "{}", type=dict[str, Any])
        except ValueError as error:
            result: Any = {"error": {"code": ErrorCode.INVALID_PARAMS, "message": str(error)}}
        else:
            result = await self.call(**decoded)
        return result if isinstance(result, str) else msgspec.json.encode(result).decode()


async def list_teammates(client: NodeClient, agent_name: str, capability: str) -> list[CardView]:
    """Return the cards of the served and registered agents, except that of `agent_name`."""
    node_name = (await client.call(NodeCall())).node
    own_address = f"{parse_name(agent_name) if agent_name else node_name}@{node_name}"
    cards = await client.call(AgentsCall(capability=capability))
    return [card for card in cards if card.address != own_address and _expects_requests(card)]


def _expects_requests(card: CardView) -> bool:
    """Return False for an agent that exists only by default, and so may never answer."""
    is_default_agent = card.name == card.node and not (card.description or card.capabilities)
    return card.served or not (card.implied or is_default_agent)


def create_tools(
    cards: list[CardView],
    framework: Framework | None,
    ask: AskFunction,
    run_blocking: BlockingRunner | None = None,
) -> list[Any]:
    """Return the tools of `cards`. `run_blocking` runs a coroutine for a synchronous caller."""
    tools = [*_create_card_tools(card, ask) for card in cards]
    name_counts = Counter(tool.name for tool in tools)
    for tool in tools:
        if name_counts[tool.name] > 1 or len(tool.name) > _MAX_NAME_LENGTH:
            digest = hashlib.sha256(f"{tool.address} {tool.method}".encode()).hexdigest()[:8]
            tool.name = f"{tool.name[: _MAX_NAME_LENGTH - 9]}_{digest}"
    match framework:
        case None:
            return tools
        case "pydantic-ai":
            return [_convert_for_pydantic_ai(tool) for tool in tools]
        case "openai-agents":
            return [_convert_for_openai_agents(tool) for tool in tools]
        case "langgraph":
            return [_convert_for_langgraph(tool, run_blocking) for tool in tools]
    raise ValueError(f"framework={framework!r} is not pydantic-ai, openai-agents or langgraph.")


def _create_card_tools(card: CardView, ask: AskFunction) -> Iterator[AgentTool]:
    methods = dict(card.methods)
    if card.any_method:
        methods.setdefault(TEXT_METHOD, MethodView(card.description, None))
    for method_name, method in methods.items():
        is_text = method_name == TEXT_METHOD
        schema = method.params or (_TEXT_SCHEMA if is_text else {})
        wraps_params = schema.get("type") != "object"
        name = f"ask_{card.name}" if is_text else f"{card.name}_{method_name}"
        description = f"Ask the agent {card.address}. {method.description or card.description}"
        yield AgentTool(
            re.sub(r"[^A-Za-z0-9_-]", "_", name),
            description.strip()[:_MAX_DESCRIPTION_LENGTH],
            _wrap_schema(schema) if wraps_params else {"properties": {}} | schema,
            method.result,
            card.address,
            method_name,
            ask,
            wraps_params,
        )


def _wrap_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return an object schema with the one property `params`, and the definitions at its root."""
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    params = {key: value for key, value in schema.items() if key not in definitions}
    return {
        "type": "object",
        "properties": {"params": params},
        "required": ["params"],
    } | definitions


def _convert_for_pydantic_ai(tool: AgentTool) -> Any:
    tool_class = import_module("pydantic_ai").Tool
    return tool_class.from_schema(tool.call, tool.name, tool.description, tool.parameters)


def _convert_for_openai_agents(tool: AgentTool) -> Any:
    return import_module("agents").FunctionTool(
        tool.name,
        tool.description,
        tool.parameters,
        on_invoke_tool=lambda _context, arguments: tool.call_json(arguments),
        strict_json_schema=False,  # Strict mode forbids optional properties.
    )


def _convert_for_langgraph(tool: AgentTool, run_blocking: BlockingRunner | None) -> Any:
    base_class: Any = import_module("langchain_core.tools").BaseTool

    # `StructuredTool` would drop an argument named `config` or `run_manager`.
    class TeammateTool(base_class):  # type: ignore[misc]
        """A LangChain tool that calls one method of an agent."""

        def _run(self, /, **arguments: Any) -> Any:
            if run_blocking is None:
                raise NotImplementedError("An AsyncAgent's tool needs ainvoke.")
            return run_blocking(tool.call(**arguments))

        async def _arun(self, /, **arguments: Any) -> Any:
            return await tool.call(**arguments)

    return TeammateTool(name=tool.name, description=tool.description, args_schema=tool.parameters)
