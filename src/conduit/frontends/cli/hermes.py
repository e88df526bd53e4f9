"""The Hermes form of `conduit connect`."""

import os
from argparse import Namespace
from typing import Any
lazy from pathlib import Path

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import inputs, output
from conduit.frontends.cli.parser import Parser
lazy from conduit.bridges.hermes.http_endpoint import parse_origin
lazy from conduit.bridges.hermes.local_endpoint import get_root_home

_DEFAULT_NAME = "hermes"


def configure(parser: Parser) -> None:
    add = parser.add_argument_group("a Hermes gateway").add_argument
    add(
        "--hermes",
        nargs="?",
        const=True,
        metavar="URL",
        help="this machine's gateway, or an older one at URL, such as http://127.0.0.1:9119",
    )
    add("--token-file", metavar="F", help="a file that contains URL's token, or - for stdin")
    add("--user", metavar="NAME", help="sign in to URL with a password instead")
    add("--password-file", metavar="F", help="a file that contains that password, or - for stdin")
    add("--receive-only", action="store_true", help="leave the bots' outboxes to Hermes Desktop")
    add("--bot-mode", action="store_true", help="turn Bot Mode on, so that the bots can send")
    add("--budget", type=inputs.parse_count, metavar="N", help="turns per sender and hour (120)")


def connect(args: Namespace) -> int:
    settings = _create_settings(args)
    node = Connection()
    name = _choose_name(node, args.name, settings.get("url") or settings["home"])
    data = node.call("connect.add", {"kind": "hermes", "name": name, "settings": settings})
    for warning in data["warnings"]:
        output.print_stderr(f"conduit: {warning}")
    text = f"Connected to Hermes {data['version']}. Its bots: {', '.join(data['agents'])}"
    return output.print_result(args, data, text)


def _create_settings(args: Namespace) -> dict[str, Any]:
    """Return the bridge's settings for the options in `args`, or raise a usage error."""
    if bool(args.user) != bool(args.password_file) or (args.user and args.token_file):
        raise ConduitError(
            ErrorCode.USAGE,
            "The credential options conflict or are incomplete.",
            hint="Use either --token-file, or --user with --password-file.",
        )
    if args.bot_mode and args.receive_only:
        raise ConduitError(
            ErrorCode.USAGE,
            "--bot-mode lets bots send, and --receive-only prevents it.",
            hint="Use only one of them.",
        )
    settings: dict[str, Any] = {"receive_only": args.receive_only, "bot_mode": args.bot_mode}
    if args.hermes is not True:
        settings["url"] = parse_origin(args.hermes)
    elif args.token_file or args.user:
        raise ConduitError(
            ErrorCode.USAGE,
            "This machine's gateway takes no credential.",
            hint="Remove the credential options, or give a URL after --hermes.",
        )
    else:
        settings["home"] = str(_find_gateway_home())
    if args.token_file:
        settings["token"] = inputs.read_secret(args.token_file, "--token-file").strip()
    if args.user:
        password = inputs.read_secret(args.password_file, "--password-file")
        settings |= {"user": args.user, "password": password}
    if args.budget:
        settings["budget"] = args.budget
    return settings


def _find_gateway_home() -> Path:
    """Return HERMES_HOME, or the root home if HERMES_HOME is a profile with no control socket."""
    home = Path(os.environ.get("HERMES_HOME", "").strip() or "~/.hermes").expanduser().resolve()
    return home if any(home.glob("gateway.sock*")) else get_root_home(home)


def _choose_name(node: Connection, requested_name: str, address: str) -> str:
    """Reuse the name of a connection to `address`, and never replace another one by default."""
    links = node.call("node", {})["links"]
    addresses = {link["name"]: link["address"] for link in links if link["kind"] == "hermes"}
    existing_name = next((name for name in addresses if addresses[name] == address), None)
    if existing_name and inputs.normalize_choice(requested_name) not in ("", existing_name):
        raise ConduitError(
            ErrorCode.NAME_TAKEN,
            f"That gateway is already connected as '{existing_name}', and two connections would "
            "claim each other's messages.",
            hint=f"To rename it, first run: conduit disconnect {existing_name}",
        )
    if not (requested_name or existing_name) and _DEFAULT_NAME in addresses:
        raise ConduitError(
            ErrorCode.NAME_TAKEN,
            f"Another gateway is connected as '{_DEFAULT_NAME}'.",
            hint=f"To add this one, use --name. To replace the other, use --name {_DEFAULT_NAME}.",
        )
    return requested_name or existing_name or _DEFAULT_NAME
