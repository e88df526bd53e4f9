import json
from unittest.mock import AsyncMock

import pytest

from conduit.errors import ConduitError, Example
from conduit.frontends.mcp.arguments import SCHEMAS, normalize_arguments
from conduit.frontends.mcp.definitions import MAX_WAIT_SECONDS, define_tools
from conduit.frontends.mcp.identity import AgentIdentity
from conduit.frontends.mcp.rendering import format_error
from conduit.frontends.mcp.tools import ToolHandlers

ARGUMENTS = [(tool, key) for tool, schema in SCHEMAS.items() for key in schema["properties"]]
ARGUMENTS.remove(("room", "action"))  # It takes only the values of its enum.
VALUES_BY_TYPE = {
    "string": [("text", "text"), (391, "391"), ("null", "null"), ("{}", "{}")],
    "number": [("30", 30), (" 0.50 ", 0.5), (0, 0)],
    "boolean": [("true", True), ("False", False), (1, True)],
    "array": [('["a", ""]', ["a"]), ("a b.txt", ["a b.txt"])],
    "object": [('{"a": 1}', {"a": 1}), ([1], [1]), (0, 0)],
}


def get_required_arguments(tool):
    return dict.fromkeys(SCHEMAS[tool].get("required", ()), "list")


@pytest.mark.parametrize(("tool", "key"), ARGUMENTS)
def test_every_argument_accepts_a_string_form(tool, key):
    for value, expected in VALUES_BY_TYPE[SCHEMAS[tool]["properties"][key]["type"]]:
        arguments = get_required_arguments(tool) | {key: value}
        assert normalize_arguments(tool, arguments)[key] == expected


@pytest.mark.parametrize("tool", SCHEMAS)
@pytest.mark.parametrize("empty_value", [None, "", [], {}])
def test_empty_values_are_dropped(tool, empty_value):
    required = get_required_arguments(tool)
    arguments = dict.fromkeys([*SCHEMAS[tool]["properties"], "unknown"], empty_value) | required
    assert normalize_arguments(tool, arguments) == required


def test_empty_reply_is_kept_if_it_is_the_only_value():
    for arguments in ({"request_id": "1", "result": {}}, {"request_id": "1", "message": ""}):
        assert normalize_arguments("reply", arguments) == arguments
    arguments = {"request_id": "1", "message": "Yes"}
    assert normalize_arguments("reply", arguments | {"result": "{}", "error": False}) == arguments


@pytest.mark.parametrize("value", ["soon", "NaN", -1, [1]])
def test_invalid_value_names_the_argument_and_the_signature(value):
    with pytest.raises(ConduitError, match=r"wait_seconds must be a number.* check_inbox\(wait"):
        normalize_arguments("check_inbox", {"wait_seconds": value})


def test_tool_list_stays_within_its_token_budget():
    tools = define_tools([f"{'x' * 40}-{number}@lab" for number in range(500)])
    text = json.dumps([tool.model_dump(by_alias=True, exclude_none=True) for tool in tools])
    assert len(text) < 3800  # It has 3.6 characters for each o200k token, and the budget is 1,100.


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        (Example("ask", "it's", to="a"), 'message_agent(to="a", message="it\'s")'),
        (Example("reply", "1", **{"from": "a"}), 'reply(request_id="1", sender="a")'),
        (Example("inbox", unanswered=True), "check_inbox(unanswered=true)"),
        (Example("ask", "hi", to="a", open=True), "conduit ask --to a --open hi"),
        (Example("register", "a"), "conduit register a"),
    ],
)
def test_error_example_is_rendered_as_a_tool_call(example, expected):
    error = ConduitError("usage", "Try: conduit agents.", hint="Fix it.", example=example)
    assert format_error(error) == f"usage: Try: conduit agents. Fix it. Try: {expected}"


async def test_wait_is_shorter_than_every_hosts_tool_timeout():
    client = AsyncMock(**{"call_json.return_value": {"messages": []}})
    await ToolHandlers(client, AgentIdentity("me"), None).check_inbox(wait_seconds=3600)
    assert client.call_json.call_args.args[0].timeout == MAX_WAIT_SECONDS < 60
