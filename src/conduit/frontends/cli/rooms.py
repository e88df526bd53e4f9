"""`conduit room`: group conversations."""

lazy from argparse import Namespace
lazy from typing import Any

from conduit.client.connection import Connection
from conduit.errors import TEXT_PLACEHOLDER, ConduitError, ErrorCode, Example
from conduit.frontends.cli import inputs, output
from conduit.frontends.cli.agent_name import warn_of_near_match
from conduit.presentation.formatting import format_message
lazy from conduit.frontends.cli.parser import Parser

_ACTIONS = ("create", "join", "leave", "history", "list")
_PAGE_SIZE = 1000


def configure_room(parser: Parser) -> None:
    parser.add_argument("action", choices=_ACTIONS, metavar="ACTION", help=", ".join(_ACTIONS))
    parser.add_argument("name", nargs="?", default="", metavar="NAME")
    parser.add_argument(
        "--limit", type=inputs.parse_count, metavar="N", help="history: only the newest N posts"
    )


def run_room(args: Namespace) -> int:
    """Create, join, leave or read a room. Every member sees its posts in one order.

    A post wakes only the members that it mentions.
      conduit room create release
      conduit room join release --as scout
      conduit send --to room:release '@scout is the build green?'
      conduit room history release
    """
    if (args.action == "list") == bool(args.name):
        cause = f"`room {args.action}` takes {'no' if args.name else 'a'} NAME."
        raise ConduitError(ErrorCode.USAGE, cause, example=Example("room", "list"))
    if args.limit and args.action != "history":
        raise ConduitError(ErrorCode.USAGE, "--limit is only for `room history`.")
    connection, fields = Connection(), {"as": args.agent_name, "name": args.name}
    if args.action == "history":
        posts = _read_history(connection, fields, args.limit or 2**62)
        text = "" if args.json else "\n\n".join(map(format_message, posts)) or "No posts."
        return output.print_result(args, posts, text)
    if args.action in ("create", "join"):
        warn_of_near_match(args, connection)
    result = connection.call(f"room.{args.action}", fields)
    if args.action != "list":
        output.print_result(args, result, _describe_change(args, result))
        return output.OK if result["ok"] else output.PENDING
    if args.json or not result:
        return output.print_result(
            args, result, "No rooms. To create one: conduit room create NAME"
        )
    output.print_table(("room", "node", "state", "members"), list(map(_format_row, result)))
    return output.OK


def _read_history(connection: Connection, fields: dict[str, Any], limit: int) -> list[Any]:
    posts: list[Any] = []
    while len(posts) < limit and (not posts or posts[0]["sequence"] > 1):
        bounds = {
            "limit": min(limit - len(posts), _PAGE_SIZE),
            "before": posts[0]["sequence"] if posts else 0,
        }
        if not (page := connection.call("room.history", fields | bounds)):
            break
        posts[:0] = page
    return posts


def _describe_change(args: Namespace, room: dict[str, Any]) -> str:
    action, address = args.action, room["address"]
    if not room["ok"]:
        return f"The request to {action} {address} is queued. {room['reason']}"
    if action == "leave":
        return f"Left {address}."
    verb = "Created" if action == "create" else "Joined"
    options = {"as": args.agent_name} if args.agent_name else {}
    example = Example("send", TEXT_PLACEHOLDER, **options, to=address)
    return f"{verb} {address}. To post: {example.format_command()}"


def _format_row(room: dict[str, Any]) -> tuple[str, ...]:
    state = "closed" if room["closed"] else "online" if room["online"] else "offline"
    return room["address"], room["node"], state, ", ".join(room["members"])
