"""`--open` and the options that go with it, for every command that takes them."""

import os
from itertools import pairwise
lazy from argparse import Namespace
lazy from typing import Any

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import output
lazy from conduit.frontends.cli.parser import Parser


def add_options(parser: Parser, help_text: str, *, exposes: bool = False) -> None:
    add = parser.add_argument
    add("--open", action="store_true", help=help_text)
    add("--broker", default="", metavar="URL", help="with --open (default: CONDUIT_BROKER)")
    add("--topic", default="", metavar="TEMPLATE", help="with --open, such as a/b/{from}/{to}/msg")
    if exposes:
        add("--allow-anyone", action="store_true", help="even on a broker that anyone can use")


def get_request_field(args: Namespace) -> dict[str, Any] | None:
    """Return the `open` field of a request, or None without `--open`."""
    allow_anyone = getattr(args, "allow_anyone", False)
    if args.open:
        fields = {"broker": args.broker, "topic": args.topic, "allow_anyone": allow_anyone}
        return fields | {"default_broker": os.environ.get("CONDUIT_BROKER", "")}
    if args.broker or args.topic or allow_anyone:
        raise ConduitError(
            ErrorCode.USAGE,
            "--broker, --topic and --allow-anyone are for open mode here.",
            hint="Add --open.",
        )
    return None


def expose_agent(args: Namespace) -> None:
    """Tell the node that the user has opened this agent by name."""
    if fields := get_request_field(args):
        data = Connection().call("open.expose", {"name": args.name, "open": fields})
        output.print_stderr(f"Whoever can use {data['broker']} can reach it, on {data['topic']}")


def list_cards(connection: Connection, args: Namespace) -> Any:
    """Return the cards on the broker, or None without `--open`."""
    if (fields := get_request_field(args)) is None:
        return None
    request = {"name": args.name, "capability": args.capability, "open": fields}
    return connection.call("open.agents", request)


def remove_broker_option(options: list[str]) -> list[str]:
    """A broker's URL may hold a password, which must stay out of a detached handler's argv."""
    return [
        word
        for previous, word in pairwise(["", *options])
        if "--broker" not in (previous, word.partition("=")[0])
    ]


def connect(args: Namespace) -> int:
    if args.target or args.command or args.hermes:
        raise ConduitError(
            ErrorCode.USAGE, "--open takes no target.", hint="Name its broker with --broker URL."
        )
    data = Connection().call("open.connect", {"name": args.name, "open": get_request_field(args)})
    text = (
        f"Open mode is on, through {data['address']}. Whoever can use that broker can read and "
        f"forge its messages.\nPeers are NAME@{data['name']}. To see them: conduit agents --open\n"
        "To be reachable: conduit serve NAME --open -- CMD"
    )
    return output.print_result(args, data, text)
