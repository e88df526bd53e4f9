"""Finding agents, and registering those that collect their own messages."""

from argparse import Namespace
lazy import os
lazy import shlex
lazy from typing import Any

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import inputs, open_mode, output
from conduit.presentation.formatting import format_one_line, format_value
lazy from conduit.frontends.cli.parser import Parser
lazy from conduit.model.names import parse_name
lazy from conduit.notify_options import build_notify_fields
lazy from conduit.presentation import prompts


def configure_agents(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", default="", metavar="NAME", help="show one contract")
    parser.add_argument("--capability", default="", metavar="C", help="only agents that have it")
    open_mode.add_options(parser, "look at the cards of plain MQTT peers instead")
    parser.add_argument("--prompt", action="store_true", help="as a paragraph for a system prompt")


def run_agents(args: Namespace) -> int:
    """List the agents that this node can reach, or show one agent's contract.

    Examples:
      conduit agents --capability review
      conduit agents dusk
    """
    connection = Connection(exact_numbers=False)
    cards = open_mode.list_cards(connection, args)
    if cards is None:
        cards = connection.call("agents", {"name": args.name, "capability": args.capability})
    if args.prompt:
        return _print_prompt(args, [cards] if args.name else cards, connection.call("node")["node"])
    if args.json:
        output.print_json(cards)
    elif args.name:
        output.print_text(_format_contract(cards))
    elif args.open:
        output.print_table(
            ("agent", "state", "takes", "about"), [_format_row(card) for card in cards]
        )
    elif cards:
        output.print_table(
            ("agent", "state", "takes", "about"), [_format_row(card) for card in cards]
        )
        best = max(cards, key=lambda card: (card["served"], card["online"], bool(card["methods"])))
        example = connection.call("agents", {"name": best["address"]})["example"]
        output.print_text(f"\nTry: {example}\nFor an agent's contract: conduit agents NAME")
    else:
        output.print_text(f"No agent has the capability {args.capability!r}.")
    return output.OK


def _print_prompt(args: Namespace, cards: list[dict[str, Any]], node: str) -> int:
    own_address = f"{parse_name(args.agent_name)}@{node}" if args.agent_name else None
    others = [card for card in cards if card["address"] != own_address]
    text = prompts.format_roster_prompt(others)
    return output.print_result(
        args, {"prompt": text, "fingerprint": prompts.compute_fingerprint(others)}, text
    )


def _format_state(card: dict[str, Any]) -> str:
    return "online" if card["online"] else "offline"


def _format_row(card: dict[str, Any]) -> tuple[str, ...]:
    methods = ", ".join([*card["methods"], *["anything"] * card["any_method"]])
    tags = [*card["capabilities"], *["unverified"] * (not card["verified"])]
    summary = card["description"] + (f" [{', '.join(tags)}]" if tags else "")
    return card["address"], _format_state(card), methods, summary.strip()


def _format_contract(card: dict[str, Any]) -> str:
    lines = [
        f"{card['address']} ({_format_state(card)}{'' if card['verified'] else ', unverified'})"
    ]
    details = {
        "about": card["description"],
        "type": card["agent_type"],
        "capabilities": ", ".join(card["capabilities"]),
        "metadata": card["metadata"] and format_value(card["metadata"]),
    }
    lines += [f"  {key}: {format_one_line(value, 2000)}" for key, value in details.items() if value]
    for name, method in card["methods"].items():
        lines += ["", f"  {format_one_line(name)}"]
        lines += [f"    {line}" for line in method["description"].splitlines()]
        lines.append(f"    params: {format_value(method['params'] or 'any JSON')}")
        if method.get("result"):
            lines.append(f"    result: {format_value(method['result'])}")
        lines.append(f"    {method['example']}")
    if not card["methods"]:
        lines += ["", "  It takes plain text, or any method:", f"    {card['example']}"]
    return "\n".join(lines)


def configure_register(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--description", metavar="T", help="what it is good at")
    open_mode.add_options(parser, "accept messages from plain MQTT peers too", exposes=True)
    parser.add_argument("--type", metavar="T", help="its role, such as worker")
    parser.add_argument("--capability", action="append", default=[], metavar="C", help="repeatable")
    parser.add_argument("--metadata", default="{}", metavar="JSON", help="JSON, @FILE or -")
    parser.add_argument(
        "--heartbeat",
        type=inputs.parse_seconds,
        default=0,
        metavar="S",
        help="show it offline after three missed heartbeats",
    )
    group = parser.add_argument_group("notifying a person of waiting requests")
    group.add_argument("--notify-command", metavar="PROGRAM", help="it gets a summary on stdin")
    group.add_argument("--notify-url", metavar="URL", help="an Apprise URL, @FILE or -")
    group.add_argument("--notify-text", action="store_true", help="include the start of the text")
    group.add_argument("--no-notify", action="store_true", help="stop notifying")


def run_register(args: Namespace) -> int:
    """Publish a card for an agent that collects its own messages with `inbox`.

    Example:
      conduit register scout --description "Finds things out" --capability research
      conduit register alice --notify-url @ntfy-url.txt
    """
    fields = {
        "name": args.name,
        "description": args.description,
        "agent_type": args.type,
        "capabilities": args.capability,
        "metadata": inputs.read_json(args.metadata, "--metadata"),
        "heartbeat": args.heartbeat,
        "open": args.open,
        **_read_notify_options(args),
    }
    open_mode.expose_agent(args)
    card = Connection().call("register", fields)
    text = (
        f"Registered {card['address']}. To collect its messages: conduit inbox --as {card['name']}"
    )
    return output.print_result(args, card, text)


def _read_notify_options(args: Namespace) -> dict[str, Any]:
    url, command = args.notify_url, args.notify_command
    if url and (url == "-" or url.startswith("@")):
        url = inputs.read_secret(url.removeprefix("@"), "--notify-url")
    if command is not None:
        try:
            command = (
                [os.path.abspath(command)]
                if os.path.isfile(command) and os.sep in command
                else shlex.split(command)
            )
        except ValueError as error:
            raise ConduitError(ErrorCode.USAGE, f"--notify-command: {error}.") from None
        command[:1] = map(os.path.expanduser, command[:1])
    return build_notify_fields(command, url, include_text=args.notify_text, remove=args.no_notify)


def configure_heartbeat(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")


def run_heartbeat(args: Namespace) -> int:
    """Report that an agent registered with --heartbeat is alive.

    Example:
      conduit heartbeat scout
    """
    card = Connection().call("heartbeat", {"name": args.name})
    return output.print_result(args, card, f"{card['address']} is {_format_state(card)}.")


configure_unregister = configure_heartbeat


def run_unregister(args: Namespace) -> int:
    """Remove an agent and stop its handlers. Its unread requests fail.

    Example:
      conduit unregister scout
    """
    data = Connection().call("unregister", {"name": args.name})
    failed = f" Unread messages failed back to their senders: {data['failed']}."
    return output.print_result(
        args, data, f"Unregistered {data['name']}.{failed if data['failed'] else ''}"
    )
