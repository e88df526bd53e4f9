"""Errors, cards, statuses and threads as the text of tool results."""

from collections.abc import Sequence

from conduit.errors import ConduitError, Example
from conduit.frontends.mcp.arguments import SCHEMAS
from conduit.model import states
from conduit.model.cards import Card, Method, create_example
from conduit.model.exact_json import encode_json
from conduit.model.names import format_list
from conduit.presentation import formatting, prompts
from conduit.presentation.prompts import Json

# For each CLI command: its tool, and the tool's names for its positional arguments.
_TOOLS_BY_COMMAND = frozendict(
    {
        "ask": ("message_agent", ("message",)),
        "send": ("message_agent", ("message",)),
        "agents": ("list_agents", ("name",)),
        "inbox": ("check_inbox", ()),
        "reply": ("reply", ("request_id", "message")),
        "wait": ("wait_for", ("request_id",)),
        "status": ("get_status", ("request_id",)),
        "cancel": ("cancel", ("request_id",)),
        "room": ("room", ("action", "name")),
    }
)
_ARGUMENTS_BY_OPTION = frozendict({"from": "sender", "timeout": "wait_seconds"})


def format_call(tool_name: str, **arguments: object) -> str:
    pairs = (f"{key}={encode_json(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{tool_name}({', '.join(pairs)})"


def format_example(example: Example) -> str:
    """Return `example` as a tool call, or as a shell command if no tool is equivalent."""
    tool_name, positional_names = _TOOLS_BY_COMMAND.get(example.command, ("", ()))
    if not tool_name or len(example.arguments) > len(positional_names):
        return example.format_command()
    options = {_ARGUMENTS_BY_OPTION.get(key, key): value for key, value in example.options.items()}
    options.pop("as", None)
    arguments = options | dict(zip(positional_names, example.arguments, strict=False))
    schema = SCHEMAS[tool_name]
    if not set(schema.get("required", ())) <= arguments.keys() <= schema["properties"].keys():
        return example.format_command()
    return format_call(
        tool_name, **{k: arguments[k] for k in schema["properties"] if k in arguments}
    )


def format_error(error: ConduitError) -> str:
    example = f"Try: {format_example(error.example)}" if error.example else ""
    return " ".join(filter(None, (f"{error.code}:", error.cause, error.hint, example)))


def format_availability(card: Json) -> str:
    """Return what would delay a message to the agent, or "" if nothing would."""
    if not card["online"]:
        return "Offline: messages wait for it."
    activity = {"working": "Working.", "blocked": "Blocked until its user responds."}
    queue = f"{card['queue_depth']} in its queue." if card["queue_depth"] else ""
    return " ".join(filter(None, (activity.get(card["activity"]), queue)))


def format_contract(card: Json) -> str:
    methods = {name: Method(params=method["params"]) for name, method in card["methods"].items()}
    contract, address = Card(card["name"], methods=methods), card["address"]
    lines = [prompts.summarize_card(card), format_availability(card) or "Online."]
    for name, method in card["methods"].items():
        lines.append(formatting.format_one_line(f"{name}: {method['description']}", 2000))
        lines.append(f"  params: {formatting.format_value(method['params'] or 'any JSON')}")
        if method["result"]:
            lines.append(f"  result: {formatting.format_value(method['result'])}")
        lines.append(f"  {format_example(create_example(contract, address, name))}")
    if not methods:
        lines.append(format_example(create_example(contract, address)))
    return "\n".join(lines)


def format_pending(status: Json) -> str:
    """Return the state of an unfinished message, and the call that continues it."""
    wait_call = format_call("wait_for", request_id=status["request_id"])
    if question := status.get("question"):
        choices = [f"Choices: {encode_json(question['choices'])}"] if question["choices"] else []
        reply_call = format_call("reply", request_id=question["request_id"], message="...")
        return "\n".join(
            [
                f"input_required: {status['to']} asks, before it continues:",
                *_indent_lines("\n".join([question["text"], *choices])),
                f"{prompts.PEER_NOTICE} Answer with {reply_call}, and then use {wait_call}.",
            ]
        )
    return (
        f"No answer yet: it is {formatting.describe_status(status)} Do not send it again. Get on"
        f" with other work, as the answer will come to your inbox, or use {wait_call}."
    )


def format_outcome(status: Json) -> tuple[str, str]:
    """Return a finished message's outcome, and the lines that must follow even if it is cut."""
    lines = formatting.escape_control_characters(formatting.format_outcome(status)).splitlines()
    if len(lines) > 1:
        heading, _, first_line = lines[0].partition(": ")
        lines = [f"{heading}:", *_indent_lines("\n".join([first_line, *lines[1:]]))]
    lines += [f"attached: {file['path']}" for file in status["attachments"]]
    follow_up = f"To follow up, use reply_to={encode_json(status['request_id'])}."
    footer = f"\n{prompts.ANSWER_NOTICE} {follow_up}" if status["state"] == states.ANSWERED else ""
    return "\n".join(lines), footer


def format_thread(entries: Sequence[Json], own_address: str) -> str:
    """Return log entries, oldest first, each with its answer or its state."""
    lines = []
    for entry in entries:
        method = "" if entry["method"] == "message" else f", method {entry['method']}"
        sender = entry["from"] + ("" if entry["verified"] else " (unverified)")
        heading = f"Message {entry['request_id']} from {sender} to {entry['to']}{method}:"
        is_unread = entry["state"] == states.DELIVERED and entry["to"] == own_address
        body = "(Unread: use check_inbox.)" if is_unread else formatting.format_body(entry)
        lines += [formatting.format_one_line(heading, 1000), *_indent_lines(body)]
        if entry["state"] == states.ANSWERED:
            answer = formatting.format_value(entry["result"])
            lines += [f"Reply from {entry['to']}:", *_indent_lines(answer)]
        else:
            lines += ["State:", *_indent_lines(formatting.describe_status(entry))]
    return "\n".join(lines)


def format_room(room: Json) -> str:
    state = "Closed." if room["closed"] else "" if room["online"] else "Offline: posts wait for it."
    members = format_list(room["members"], 50) or "none"
    return f"{room['address']}: members: {members}. {state}".rstrip()


def _indent_lines(text: str) -> list[str]:
    """Indent a peer's text, so that it cannot imitate a heading."""
    return [f"  {line}" for line in formatting.escape_control_characters(text).splitlines()]
