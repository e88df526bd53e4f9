"""Sending, and following what was sent: ask, send, broadcast, wait and cancel."""

import os
lazy from argparse import Namespace
lazy from typing import Any

from conduit.client.connection import Connection
from conduit.client.requests import generate_id
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import inputs, open_mode, output
from conduit.frontends.cli.agent_name import warn_of_near_match
from conduit.frontends.cli.parser import Parser
from conduit.frontends.cli.waiting import MessageWaiter, get_wait_fields
from conduit.model import states
from conduit.model.tracing import TRACEPARENT_VARIABLE
from conduit.presentation.formatting import MAX_CELL_LENGTH, describe_status, format_value
lazy from conduit.frontends.cli.gathering import wait_for_all


def _add_content_options(parser: Parser) -> None:
    parser.sends_message = True
    parser.add_argument("text", nargs="?", metavar="TEXT", help="plain text, or - for stdin")
    parser.add_argument("--method", metavar="M", help="the method to call")
    parser.add_argument("--params", metavar="JSON", help="its params: JSON, @FILE, or - for stdin")
    parser.add_argument(
        "--ttl", type=inputs.parse_seconds, metavar="S", help="expire if unread by then"
    )
    parser.add_argument("--id", metavar="ID", help="your own id; the same id again sends nothing")


def add_wait_options(parser: Parser, until: str | None) -> None:
    """Add --until, whose default `until` is None if the node chooses, and --timeout."""
    parser.add_argument(
        "--until",
        type=inputs.normalize_choice,
        choices=states.PROGRESS,
        default=until,
        metavar="STATE",
        help=f"{', '.join(states.PROGRESS)} (default: {until or states.DELIVERED})",
    )
    parser.add_argument("--timeout", type=inputs.parse_seconds, metavar="S", help="seconds to wait")


def _add_output_directory_option(parser: Parser) -> None:
    parser.add_argument("--output-directory", metavar="DIR", help="copy the answer's files here")


def configure_send(parser: Parser, until: str | None = None) -> None:
    parser.add_argument(
        "--to", required=True, metavar="AGENT", help="agent, agent@node, or any:NAME"
    )
    _add_content_options(parser)
    add_wait_options(parser, until)
    parser.add_argument(
        "--delay", type=inputs.parse_seconds, default=0, metavar="S", help="send it after S seconds"
    )
    parser.add_argument("--no-reply", action="store_true", help="it is finished once it is read")
    _add_output_directory_option(parser)
    parser.add_argument("--reply-to", default="", metavar="ID", help="continue a thread")
    parser.add_argument("--attach", action="append", metavar="FILE", help="send a file; repeatable")
    open_mode.add_options(parser, "to a plain MQTT peer: unpaired, readable and forgeable")
    parser.add_argument("--unchecked", action="store_true", help="with --open: no card, sent once")


def configure_ask(parser: Parser) -> None:
    configure_send(parser, states.ANSWERED)


def configure_broadcast(parser: Parser) -> None:
    parser.needs_only_text = True
    _add_content_options(parser)
    add_wait_options(parser, states.DELIVERED)
    parser.add_argument("--capability", default="", metavar="C", help="only agents that have it")
    parser.add_argument("--exclude-self", action="store_true", help="omit the sender")


def configure_wait(parser: Parser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID")
    add_wait_options(parser, states.ANSWERED)
    _add_output_directory_option(parser)


def configure_cancel(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--timeout", type=inputs.parse_seconds, metavar="S", help="seconds to wait")


def run_send(args: Namespace) -> int:
    """Send a message, and wait up to 10 s for it to be delivered.

    Examples:
      conduit send --to ops 'The build is green.'
      conduit send --to dusk@lab --method research --params '{"topic": "tides"}' --ttl 600

    For any text, such as one with quotes or backticks, give - and write it to stdin:
      conduit send --to ops - < message.txt
    """
    if args.no_reply and args.until == states.ANSWERED:
        args.until = states.READ
    fields = _get_message_fields(args) | {"to": args.to, "reply_to": args.reply_to}
    fields |= {"open": open_mode.get_request_field(args), "unchecked": args.unchecked}
    fields |= {"delay": args.delay, "no_reply": args.no_reply}
    return MessageWaiter(args).run("send", fields)


def run_ask(args: Namespace) -> int:
    """Send a message, wait up to 300 s for the answer, and print it.

    Examples:
      conduit ask --to ops 'What is 17*23?'
      conduit ask --to dusk --method research --params '{"topic": "tides"}'
      conduit ask --to any:reviewer 'Review this.' --attach patch.diff

    For any text, such as one with quotes or backticks, give - and write it to stdin:
      conduit ask --to ops - < question.txt
    """
    return run_send(args)


def run_wait(args: Namespace) -> int:
    """Wait up to 300 s for the answer to a message, and print it. Several ids give a list.

    Run it in the background, to be woken when the answer comes:
      conduit wait ID --timeout 3600
    """
    if len(args.ids) > 1:
        return wait_for_all(args, [request_id.strip() for request_id in args.ids])
    return MessageWaiter(args).run("wait", get_wait_fields(args) | {"request_id": args.ids[0]})


def run_cancel(args: Namespace) -> int:
    """Cancel a message, and stop its handler if one is running.

    Exits 0 only if the message never left, or the recipient confirmed.
      conduit cancel ID
      conduit cancel ID --as dusk    # a request that your agent dusk received
    """
    fields = {"as": args.agent_name, "request_id": args.id, "timeout": args.timeout}
    status = Connection().call("cancel", fields)
    text = describe_status(status)
    if status["state"] not in states.TERMINAL_STATES:
        text = f"Not yet cancelled: it is {text} The cancel is queued for the recipient."
    elif status["state"] != states.CANCELLED:
        text = f"Too late to cancel: it was {text}"
    output.print_result(args, status, text)
    return output.get_exit_status(status)


def run_broadcast(args: Namespace) -> int:
    """Send to every agent of the team, and show a state for each.

    Examples:
      conduit broadcast 'Deploying in five minutes.' --exclude-self
      conduit broadcast --method health --capability gpu --until answered --timeout 10
    """
    fields = _get_message_fields(args) | {
        "capability": args.capability,
        "exclude_self": args.exclude_self,
    }
    connection = Connection()
    warn_of_near_match(args, connection)
    data = connection.call("broadcast", fields)
    leased, statuses = data.pop("leased", None), data["recipients"]
    rows = [
        (status["to"], status["state"], status["request_id"] or "", _format_result_cell(status))
        for status in statuses
    ]
    if args.json:
        output.print_json(data)
    else:
        output.print_table(("to", "state", "id", "result"), rows)
    # If the table truncated an answer, the answers stay in the inbox.
    if args.json or all(len(row[-1]) <= MAX_CELL_LENGTH for row in rows):
        connection.ack_leases(leased)
    exit_statuses = {output.get_exit_status(s) for s in statuses if s["state"] != "skipped"}
    return output.FAILED if output.FAILED in exit_statuses else max(exit_statuses)


def _format_result_cell(status: dict[str, Any]) -> str:
    if status["error"]:
        return str(status["error"]["message"])
    return format_value(status["result"]) if status["state"] == states.ANSWERED else ""


def _get_message_fields(args: Namespace) -> dict[str, Any]:
    """Return the socket fields for the message that `args` describes."""
    if args.text is not None and args.params is not None:
        raise ConduitError(ErrorCode.USAGE, "Give TEXT or --params, not both.")
    if args.params is not None:
        params = inputs.read_json(args.params, "--params")
    elif args.text is not None:
        params = {"text": inputs.read_text_argument(args.text)}
    elif args.method is not None:
        params = {}
    elif getattr(args, "attach", None):
        params = {"text": ""}
    else:
        raise ConduitError(
            ErrorCode.USAGE, "Nothing to send.", hint="Give TEXT, or --method and --params."
        )
    if args.id is not None and not args.id.strip():
        raise ConduitError(
            ErrorCode.INVALID_ID, "--id is empty.", hint="Give it a value, or omit it."
        )
    if args.method is not None and not args.method.strip():
        raise ConduitError(
            ErrorCode.UNKNOWN_METHOD, "--method is empty.", hint="Give it a value, or omit it."
        )
    return get_wait_fields(args) | {
        "method": "message" if args.method is None else args.method.strip(),
        "params": params,
        "request_id": args.id.strip() if args.id else generate_id(),
        "pinned": bool(args.id),
        "ttl": args.ttl,
        "traceparent": os.environ.get(TRACEPARENT_VARIABLE, ""),
    }
