"""Running jobs: retry, handlers, and a handler's own progress and request-input."""

import os
import time
lazy import shlex
lazy from argparse import Namespace
lazy from typing import Any

from conduit.client.connection import Connection
from conduit.client.requests import generate_id
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import inputs, output
from conduit.frontends.cli.parser import Parser
from conduit.model import states
from conduit.model.tracing import TRACEPARENT_VARIABLE
from conduit.presentation.formatting import describe_status, format_value
lazy from conduit.frontends.cli import gathering, send, waiting
lazy from conduit.handler_log import HandlerLog


def configure_retry(parser: Parser) -> None:
    parser.sends_message = True
    parser.add_argument("ids", nargs="+", metavar="ID")
    send.add_wait_options(parser, None)


def run_retry(args: Namespace) -> int:
    """Send the content of a finished message again, under a new id. Several ids give a list.

    Examples:
      conduit retry ID
      conduit retry ID --until answered
    """
    fields = waiting.get_wait_fields(args)
    fields["traceparent"] = os.environ.get(TRACEPARENT_VARIABLE, "")
    if len(args.ids) == 1:
        fields |= {"request_id": args.ids[0], "new_id": generate_id()}
        return waiting.MessageWaiter(args).run("retry", fields)
    # Every message is stored before the first wait, so that they run concurrently.
    connection, statuses = Connection(), []
    first_fields = fields | {"collect": False} | ({"timeout": 0} if args.until else {})
    for request_id in dict.fromkeys(args.ids):
        ids = {"request_id": request_id, "new_id": generate_id()}
        try:
            statuses.append(connection.call("retry", first_fields | ids))
        except ConduitError as error:
            if error.code in (ErrorCode.NODE_UNAVAILABLE, ErrorCode.INTERNAL_ERROR):
                raise
            statuses.append({"ok": False, "request_id": request_id, "error": error.as_json()})
    if args.until and all("state" in status for status in statuses):
        return gathering.wait_for_all(args, [status["request_id"] for status in statuses])
    return gathering.print_statuses(args, statuses)


def configure_progress(parser: Parser) -> None:
    parser.sends_message = parser.needs_only_text = True
    parser.add_argument("text", metavar="TEXT", help="one line, or - for stdin")


def run_progress(args: Namespace) -> int:
    """In a handler: show a line of progress to whoever waits for the request. It is not stored.

    Example:
      conduit progress "Compiled 12 of 40 files"
    """
    fields = _get_request_reference(args) | {"text": inputs.read_text_argument(args.text)}
    Connection().call("progress", fields)
    if args.json:
        output.print_json({"ok": True})
    return output.OK


def configure_request_input(parser: Parser) -> None:
    parser.sends_message = parser.needs_only_text = True
    add = parser.add_argument
    add("text", metavar="TEXT", help="the question, or - for stdin")
    add("--choice", action="append", default=[], metavar="C", help="an allowed answer; repeatable")
    add(
        "--timeout",
        type=inputs.parse_seconds,
        metavar="S",
        help="cancel the question after this many seconds (default: no limit)",
    )


def run_request_input(args: Namespace) -> int:
    """In a handler: ask the request's sender a question, wait for the reply, and print it.

    Example:
      region=$(conduit request-input "Which region?" --choice eu --choice us)
    """
    fields = _get_request_reference(args) | {"text": inputs.read_text_argument(args.text)}
    fields |= {"question_id": generate_id(), "choices": args.choice, "timeout": args.timeout}
    connection = Connection()
    status = connection.call("request_input", fields)
    if status["state"] not in states.TERMINAL_STATES:
        question = {"as": args.agent_name, "request_id": fields["question_id"]}
        connection.call("cancel", question | {"timeout": 1})
        status = connection.call("request_input", fields | {"timeout": 0})  # It may be answered.
    leased = status.pop("leased", None)
    if args.json:
        output.print_json(status)
    elif status["ok"]:
        output.print_text(format_value(status["result"]))
    else:
        output.print_stderr(f"conduit: The question has no answer: it is {describe_status(status)}")
    connection.ack_leases(leased)
    return output.get_exit_status(status)


def _get_request_reference(args: Namespace) -> dict[str, Any]:
    """Return the fields that identify the request that this command's handler is running."""
    if not (request_id := os.environ.get("CONDUIT_REQUEST_ID")):
        raise ConduitError(
            ErrorCode.USAGE,
            f"`{args.subcommand}` works only inside a handler: CONDUIT_REQUEST_ID is unset.",
            hint="Call it from a command that `conduit serve` runs.",
        )
    sender = os.environ.get("CONDUIT_FROM", "")
    return {"as": args.agent_name, "request_id": request_id, "from": sender}


def configure_handlers(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", default="", metavar="NAME", help="only this agent's")
    parser.add_argument("--logs", action="store_true", help="print their recent stderr too")


def run_handlers(args: Namespace) -> int:
    """List this node's handlers, with their commands and running requests.

    Examples:
      conduit handlers
      conduit handlers dusk --logs
    """
    connection = Connection()
    handlers = connection.call("handlers", {"name": args.name, "logs": args.logs and args.json})
    names = [args.name] if args.name else [handler["name"] for handler in handlers]
    if args.json:
        output.print_json(handlers)
        return output.OK
    logs = {name: HandlerLog(connection.home, name).read() for name in names if args.logs}
    output.print_text("\n".join(map(_format_handler, handlers)) or "No handlers.")
    for name, log in logs.items():
        output.print_text(f"\nstderr of {name}:\n{log.removesuffix('\n') or '(empty)'}")
    return output.OK


def _format_handler(handler: dict[str, Any]) -> str:
    details = [
        "online" if handler["online"] else "offline",
        "detached" if handler["detached"] else "foreground",
        f"{len(handler['running'])} of {handler['concurrency']} running",
        f"{handler['queue_depth']:,} queued",
    ]
    lines = [f"{handler['address']} ({', '.join(details)})"]
    if handler["command"]:
        lines.append(f"  command: {shlex.join(handler['command'])}")
    lines.append(f"  methods: {', '.join(handler['methods']) or 'any'}")
    for request in handler["running"]:
        seconds = max(time.time() - request["since"], 0)
        summary = f"{request['request_id']} from {request['from']}, {request['method']}"
        lines.append(f"  running: {summary}, for {seconds:,.0f} s")
    return "\n".join(lines)
