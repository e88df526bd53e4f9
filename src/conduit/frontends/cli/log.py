"""Listing and following the node's message history."""

import argparse
import re
import time
from argparse import Namespace
lazy from datetime import datetime
lazy from typing import Any

from conduit.client import startup
from conduit.client.connection import Connection
from conduit.client.retry import RETRY_DELAY_SECONDS
from conduit.frontends.cli import inputs, output
from conduit.frontends.cli.parser import Parser
from conduit.model import states
from conduit.model.exact_json import encode_json
from conduit.presentation.formatting import format_body, format_one_line, format_value

_UNIT_SECONDS = frozendict({"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800})
_MIN_UNIX_TIME = 1e9


def parse_since(text: str) -> float:
    """Return the Unix time that `text` gives as an age, an ISO 8601 time or a Unix time."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw]?)", text.strip().lower()):
        amount, unit = float(match[1]), match[2]
        if not unit and amount >= _MIN_UNIX_TIME:
            return amount
        return max(time.time() - amount * _UNIT_SECONDS[unit], 0)
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except ValueError, OverflowError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an age, such as 90s, 2h or 3d, or a time, such as 2027-01-31T09:00"
        ) from None


def configure_log(parser: Parser) -> None:
    parser.add_argument("--follow", action="store_true", help="print each change as it happens")
    parser.add_argument("--thread", default="", metavar="ID", help="only this message's thread")
    parser.add_argument(
        "--search", default="", metavar="TEXT", help="only messages that contain it"
    )
    parser.add_argument(
        "--state",
        type=inputs.normalize_choice,
        choices=[*states.PROGRESS, *sorted(states.FAILURE_STATES)],
        metavar="STATE",
        help="only messages in this state",
    )
    parser.add_argument("--agent", default="", metavar="A", help="only from or to this agent")
    parser.add_argument(
        "--since", type=parse_since, default=0, metavar="WHEN", help="such as 2h or 2027-01-31"
    )
    parser.add_argument(
        "--limit", type=inputs.parse_count, default=50, metavar="N", help="the newest N"
    )


def run_log(args: Namespace) -> int:
    """List what this node sent and received, oldest first.

    With --follow, --json prints one status a line.
      conduit log --thread ID
      conduit log --state failed --agent dusk --since 2h
      conduit log --follow
    """
    connection = Connection()
    query = {"limit": args.limit, "thread": args.thread.strip(), "search": args.search}
    query |= {"state": args.state or "", "agent": args.agent.strip(), "since": args.since}
    if args.follow:
        _follow_log(connection, args, query)
        return output.OK
    records = connection.call("log", query)
    if args.json:
        output.print_json(records)
    elif records:
        output.print_table(
            ("id", "time", "from", "to", "state", "message"), list(map(_format_row, records))
        )
    else:
        output.print_text("No messages.")
    return output.OK


def _format_row(record: dict[str, Any]) -> tuple[str, ...]:
    text = "(large)" if record["params"] is None and record["truncated"] else format_body(record)
    text = format_one_line(
        text if record["method"] == "message" else f"{record['method']} {text}", 60
    )
    if record["error"]:
        text += f" -> {record['error']['message']}"
    elif record["state"] == states.ANSWERED and not record["truncated"]:
        text += f" -> {format_one_line(format_value(record['result']), 60)}"
    timestamp = time.strftime("%b %d %H:%M:%S", time.localtime(record["history"][0]["ts"]))
    marker = "" if record["verified"] else "(unverified) "
    return (
        record["request_id"],
        timestamp,
        record["from"],
        record["to"],
        record["state"],
        marker + text,
    )


def _follow_log(connection: Connection, args: Namespace, query: dict[str, Any]) -> None:
    """Print the messages that match `query`, and then each change to one, until Ctrl-C."""
    events, next_query = Connection(connection.home), query
    try:
        while True:
            try:
                events.call("listen", {"topics": ["mail"]})
                while True:
                    for record in connection.call("log", next_query) if next_query else ():
                        row = format_one_line("  ".join(_format_row(record)), 400)
                        output.print_text(encode_json(record) if args.json else row)
                    next_query = {}
                    row_ids = events.read_event()[1]["numbers"]
                    next_query = query | {"among": row_ids, "limit": len(row_ids)}
            except ConnectionResetError:
                events.close()
                while (probe := startup.reconnect(connection.home)) is None:
                    time.sleep(RETRY_DELAY_SECONDS)
                probe.close()
    except KeyboardInterrupt:
        pass
