"""Diagnosing why messages do not arrive."""

import os
from argparse import Namespace
from typing import Any

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import open_mode, output
from conduit.frontends.cli.parser import Parser
from conduit.platform.signals import raise_on_timeout
from conduit.presentation.formatting import format_one_line

_RESPONSE_TIMEOUT_SECONDS = 4.7
_START_TIMEOUT_SECONDS = 15.0


def _request_report(fields: dict[str, Any]) -> Any:
    """Call `doctor` with a short timeout, since a hung node is itself the diagnosis."""
    connection = Connection()
    error = ConduitError(
        ErrorCode.NODE_HUNG,
        f"The node does not respond on {connection.home.socket}.",
        hint=f"See {connection.home.log}, and kill its process. Any command restarts it.",
    )
    is_running = os.path.exists(connection.home.socket)
    timeout = _RESPONSE_TIMEOUT_SECONDS if is_running else _START_TIMEOUT_SECONDS
    with raise_on_timeout(timeout, error):
        return connection.call("doctor", fields)


def configure_doctor(parser: Parser) -> None:
    parser.add_argument(
        "--to", default="", metavar="AGENT", help="also check the route to an agent"
    )
    open_mode.add_options(parser, "check open mode, and take --to as a plain MQTT peer")


def run_doctor(args: Namespace) -> int:
    """Check the node, its store, links, clock and messages. It runs no handler.

    Each failure has a cause and a fix, and makes the exit status 1.
      conduit doctor
      conduit doctor --to dusk
    """
    fields = {"as": args.agent_name, "to": args.to, "open": open_mode.get_request_field(args)}
    try:
        report = _request_report(fields)
    except ConduitError as error:
        fix = error.hint or "See node.log in CONDUIT_HOME."
        name = "store" if error.code.startswith("store_") else "node"
        report = {
            "ok": False,
            "checks": [{"name": name, "ok": False, "detail": error.cause, "fix": fix}],
        }
    width = max(len(check["name"]) for check in report["checks"])
    lines = []
    for check in report["checks"]:
        lines.append(
            f"{'ok  ' if check['ok'] else 'FAIL'}  {check['name']:<{width}}  {check['detail']}"
        )
        if not check["ok"]:
            lines.append(f"      {'fix:':>{width}}  {check['fix']}")
    output.print_result(args, report, "\n".join(format_one_line(line, 1000) for line in lines))
    return output.OK if report["ok"] else output.FAILED
