"""The node itself: status, up and down."""

lazy from argparse import Namespace
lazy from typing import Any

from conduit.client import startup
from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import inputs, output
from conduit.home import Home
from conduit.model import states
from conduit.presentation.formatting import describe_status, format_value
lazy from conduit.frontends.cli.parser import Parser
lazy from conduit.platform.login_service import disable_login_service, enable_login_service

_DRAIN_SECONDS = 30.0


def configure_status(parser: Parser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="a message; without one, the node")
    parser.add_argument("--no-start", action="store_true", help="exit 1 if the node is stopped")


def run_status(args: Namespace) -> int:
    """Show a message's state, without waiting or collecting. With no id, show the node.

    Examples:
      conduit status ID
      conduit status
      conduit status --no-start    # a health check
    """
    connection = Connection(starts_node=not args.no_start)
    if args.id is None:
        return _print_node(args, connection.call("node"))
    status = connection.call("status", {"as": args.agent_name, "request_id": args.id})
    lines = [f"{status['request_id']} {describe_status(status)}"]
    queued_at = status["history"][0]["ts"]
    lines += [
        f"  {step['state']:<10} +{step['ts'] - queued_at:.3f} s" for step in status["history"]
    ]
    if status["state"] == states.ANSWERED and not status["error"]:
        lines.append(format_value(status["result"]))
    output.print_result(args, status, "\n".join(lines))
    return output.get_exit_status(status)


def _print_node(args: Namespace, node: dict[str, Any]) -> int:
    lines = [f"{node['node']} is up (conduit {node['version']}, pid {node['pid']})"]
    lines += [f"  home    {node['home']}", f"  socket  {node['socket']}"]
    lines.append(
        f"  store   {node['error']['message']}" if node["error"] else f"  outbox  {node['outbox']}"
    )
    if node["removal"]:
        lines.append(node["removal"])
    output.print_result(args, node, "\n".join(lines))
    if node["links"] and not args.json:
        output.print_text("")
        rows = [
            (
                link["name"],
                link["kind"],
                "up" if link["up"] else "down" if link["error"] else "connecting",
                link["address"],
                link["error"]["message"] if link["error"] else "",
            )
            for link in node["links"]
        ]
        output.print_table(("connection", "kind", "state", "address", "error"), rows)
    return output.FAILED if node["error"] else output.OK


def configure_up(parser: Parser) -> None:
    parser.add_argument(
        "--chain-limit",
        type=inputs.parse_count,
        metavar="N",
        help="how many messages handlers here may send in one chain (default: 1000)",
    )
    parser.add_argument("--at-login", action="store_true", help="and start it at every login")
    parser.add_argument("--foreground", action="store_true", help="for systemd and containers")
    parser.add_argument(
        "--grace-period",
        type=inputs.parse_seconds,
        metavar="S",
        help=f"with --foreground: time to drain on SIGTERM (default: {_DRAIN_SECONDS:g})",
    )


def run_up(args: Namespace) -> int:
    """Start the node, with its links and detached handlers. Any other command does that too.

    With --foreground it logs to stderr, and on SIGTERM lets running requests finish first.
      conduit up
      conduit up --foreground
    """
    if args.foreground:
        if args.at_login or args.chain_limit:
            cause = "--foreground takes neither --at-login nor --chain-limit."
            raise ConduitError(ErrorCode.USAGE, cause, hint="Use: conduit config chain_limit N")
        drain_seconds = _DRAIN_SECONDS if args.grace_period is None else args.grace_period
        try:
            startup.run_in_foreground(Home(), drain_seconds)
        except ConduitError as error:  # The same status as a failure of the node itself.
            output.print_error(error, args.json)
            return output.FAILED
    if args.grace_period is not None:
        cause = "--grace-period is for a node in the foreground."
        raise ConduitError(ErrorCode.USAGE, cause, hint="Add --foreground.")
    connection = Connection()
    if args.chain_limit:
        connection.call("configure", {"chain_limit": args.chain_limit})
    node = connection.call("node")
    if args.at_login:
        node["service"] = str(enable_login_service(connection.home.path))
        output.print_stderr(
            f"It starts at each login, by {node['service']}. To undo: down --at-login"
        )
    return _print_node(args, node)


def configure_down(parser: Parser) -> None:
    parser.add_argument("--at-login", action="store_true", help="and no longer start it at login")


def run_down(args: Namespace) -> int:
    """Stop the node. Messages are kept, and a running handler finishes and keeps its answer.

    Example:
      conduit down
    """
    if args.at_login and (service := disable_login_service(Home().path)):
        output.print_stderr(f"It no longer starts at login: deleted {service}")
    stopped = startup.stop(Home())
    text = "The node is stopped." if stopped else "The node was not running."
    return output.print_result(args, {"ok": True, "stopped": stopped}, text)
