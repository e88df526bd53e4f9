"""The team's machines: invite, join, nodes and remove."""

import os
import sys
import time
from argparse import Namespace
from typing import Any

from conduit import limits
from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import inputs, output
from conduit.frontends.cli.parser import Parser
from conduit.model.versions import describe_version_mismatch

_PUBLIC_BROKER_NOTICE = (
    "This uses the public broker {route}. It sees no names or text, but it is meant for testing\n"
    "and promises no uptime. For your own broker use --broker URL, or for none --listen HOST:PORT."
)
_GRANTS = {
    "member": "full rights in your team: that machine can call every agent, invite and remove",
    "worker": "the role of a worker, which can send and serve, but cannot invite or remove",
}


def configure_invite(parser: Parser) -> None:
    route = parser.add_mutually_exclusive_group()
    route.add_argument("--broker", default="", metavar="URL", help="meet through this MQTT broker")
    route.add_argument("--listen", default="", metavar="HOST:PORT", help="take direct connections")
    parser.add_argument("--guest", action="store_true", help="for someone else's node")
    parser.add_argument(
        "--agent", action="append", default=[], metavar="A", help="what a guest may reach"
    )
    add, seconds = parser.add_argument, inputs.parse_lifetime
    add("--access-duration", type=seconds, metavar="S", help="end a guest's access after S seconds")
    add("--uses", type=inputs.parse_count, metavar="N", help="let N machines join (default: 1)")
    add("--expires", type=seconds, metavar="S", help="seconds that the code lasts (default: 900)")
    add("--role", choices=("member", "worker"), help="a worker cannot invite or remove")
    route.add_argument("--list", action="store_true", help="list this node's invitations")
    route.add_argument("--revoke", metavar="ID", help="make an invitation unusable")


def run_invite(args: Namespace) -> int:
    """Print a code that lets one machine join, within 15 minutes.

    It uses this node's broker or listener, else CONDUIT_BROKER, else a public broker.
      conduit invite
      conduit invite --listen 0.0.0.0:7447
      conduit invite --guest --agent dusk
      conduit invite --uses 10 --expires 3600     # for a fleet: these join as workers
    """
    if args.list:
        return _print_invitations(args)
    if args.revoke is not None:
        invitation = Connection().call("invitations.revoke", {"invitation": args.revoke})
        members = ", ".join(invitation["used_by"])
        text = f"Revoked {invitation['id']}." + (
            f" These have joined, and stay: {members}." if members else ""
        )
        return output.print_result(args, invitation, text)
    if args.guest != bool(args.agent):
        raise ConduitError(
            ErrorCode.USAGE, "--guest and --agent go together.", hint="Write: --guest --agent NAME"
        )
    if args.uses and args.uses > limits.INVITATION_USES:
        raise ConduitError(ErrorCode.USAGE, f"--uses is at most {limits.INVITATION_USES:,}.")
    fields = {"broker": args.broker, "listen": args.listen, "agents": args.agent}
    fields["default_broker"] = os.environ.get("CONDUIT_BROKER", "")
    for name in ("uses", "expires", "role", "access_duration"):
        if (value := getattr(args, name)) is not None:
            fields[name] = value
    data = Connection().call("invite", fields)
    if data["public_broker"]:
        output.print_stderr(_PUBLIC_BROKER_NOTICE.format(route=data["route"]))
    if args.json:
        output.print_json(data)
        return output.OK
    output.print_stderr("On the other machine, run `conduit join` with this code:\n")
    output.print_text(data["code"])
    grants = _GRANTS.get(data["role"]) or f"access to {', '.join(args.agent)}"
    uses = "once" if data["uses"] == 1 else f"{data['uses']} times"
    lifetime = f"until {_format_time(data['expires'])}" if args.expires else "for 15 minutes"
    output.print_stderr(
        f"\nIt works {uses}, {lifetime}, through {data['route']}. It grants {grants}."
    )
    if data["uses"] > 1:
        output.print_stderr(f"To revoke it: conduit invite --revoke {data['id']}")
    return output.OK


def _print_invitations(args: Namespace) -> int:
    invitations = Connection().call("invitations")
    if args.json or not invitations:
        return output.print_result(args, invitations, "No invitations.")
    columns = ("id", "state", "role", "used", "expires", "joined")
    output.print_table(columns, list(map(_format_invitation, invitations)))
    return output.OK


def _format_invitation(invitation: dict[str, Any]) -> tuple[str, ...]:
    return (
        invitation["id"],
        invitation["state"],
        " ".join([invitation["role"], *invitation["agents"]]),
        f"{len(invitation['used_by'])} of {invitation['uses']}",
        _format_time(invitation["expires"]),
        ", ".join(invitation["used_by"]),
    )


def _format_time(unix_time: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_time)) if unix_time else "never"


def configure_join(parser: Parser) -> None:
    parser.add_argument("code", nargs="+", metavar="CODE", help="from `invite`, or - for stdin")
    parser.add_argument("--name", default="", metavar="NODE", help="this machine's name")
    parser.add_argument("--merge", action="store_true", help="join two teams into one")
    parser.add_argument("--broker", default="", metavar="URL", help="another way to its broker")


def run_join(args: Namespace) -> int:
    """Join the team of the machine that printed CODE.

    Example:
      conduit join CODE --name lab
    """
    code = inputs.read_text("-", "CODE") if args.code == ["-"] else "".join(args.code)
    fields = {"code": code, "name": args.name, "merge": args.merge, "broker": args.broker}
    connection = Connection()
    try:
        data = connection.call("join", fields)
    except ConduitError as error:
        if error.code != ErrorCode.REMOVED:
            raise
        data = connection.call("join", fields)  # The node has generated a new key.
    role = "" if data["role"] == "member" else f"a {data['role']}, named "
    text = f"Joined {data['joined']} as {role}{data['node']}. To see who is there: conduit agents"
    return output.print_result(args, data, text)


def configure_nodes(parser: Parser) -> None:
    parser.add_argument("--guests", action="store_true", help="list every member's guests instead")


def _print_guests(args: Namespace) -> int:
    guests = Connection().call("guests")
    if args.json or not guests:
        return output.print_result(args, guests, "No guests.")
    rows = [
        (g["name"], g["host"], ", ".join(g["agents"]), _format_time(g["expires"])) for g in guests
    ]
    output.print_table(("guest", "of", "may call", "expires"), rows)
    return output.OK


def run_nodes(args: Namespace) -> int:
    """List this machine and those that it is paired with.

    Example:
      conduit nodes
    """
    if args.guests:
        return _print_guests(args)
    nodes = Connection().call("nodes")
    if args.json:
        output.print_json(nodes)
        return output.OK
    rows = [
        (
            node["name"],
            "cloned" if node["cloned"] else "online" if node["online"] else "offline",
            "self (worker)" if node.get("team_role") == "worker" else node["role"],
            node["path"] or "",
            "" if node["rtt_ms"] is None else f"{node['rtt_ms']:.1f} ms",
            node["fingerprint"][:16],
            ", ".join(node["links"]),
        )
        for node in nodes
    ]
    output.print_table(("node", "state", "role", "path", "rtt", "fingerprint", "links"), rows)
    own_version = nodes[0]["protocol_version"]
    for node in nodes:
        if (version := node["protocol_version"]) not in (None, own_version):
            output.print_text(
                describe_version_mismatch(node["name"], version, nodes[0]["name"], own_version)
            )
        if node["online"] and node["path_reason"]:
            output.print_text(f"{node['name']} has no direct path: {node['path_reason']}")
    if len(nodes) == 1:
        output.print_text("\nTo add a machine: conduit invite")
    return output.OK


def configure_remove(parser: Parser) -> None:
    parser.add_argument("node", metavar="NODE")
    parser.add_argument("--yes", action="store_true", help="even if that expels other nodes too")


def run_remove(args: Namespace) -> int:
    """Remove a machine from the whole team. Run it again to see who has yet to confirm.

    Example:
      conduit remove old-laptop
    """
    connection = Connection()
    try:
        data = connection.call("remove", {"node": args.node, "confirm": args.yes})
    except ConduitError as error:
        if error.code != ErrorCode.CONFIRMATION_REQUIRED:
            raise
        if args.json or not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise ConduitError(
                error.code, error.cause, hint=f"{error.hint} To confirm, add --yes."
            ) from None
        output.print_stderr(f"{error.cause}\nRemove them all? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise ConduitError(error.code, "Nothing was removed.") from None
        data = connection.call("remove", {"node": args.node, "confirm": True})
    others = [name for name in data.get("expelled", ()) if name != data["removed"]]
    text = f"Removed {', '.join([data['removed'], *others])}."
    if data["unconfirmed"]:
        text += f" Yet to confirm: {', '.join(data['unconfirmed'])}. Each does when it is next up."
    for invitation_id in data["open_invitations"]:
        text += (
            f"\nIts invitation is still open. To close it: conduit invite --revoke {invitation_id}"
        )
    return output.print_result(args, data, text)
