"""The `a2a` command, and the `--a2a` form of `connect`."""

import json
from argparse import Namespace

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import extras, inputs, output
from conduit.frontends.cli.parser import Parser
lazy from conduit.frontends.a2a.push_notifications import parse_push_host
lazy from conduit.frontends.a2a.server import serve
lazy from conduit.frontends.http_server import LoopbackServer
lazy from conduit.platform.event_loop import run_event_loop

_DEFAULT_NAME = "a2a"


def configure_a2a(parser: Parser) -> None:
    parser.add_argument("agent", nargs="?", default="", metavar="AGENT", help="default: all")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="default: any free port")
    parser.add_argument(
        "--push-host",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="allow push notifications to this host (repeatable)",
    )
    add_argument = parser.add_mutually_exclusive_group().add_argument
    add_argument("--token-file", metavar="F", help="use the token in this file, not a new one")
    add_argument("--no-token", action="store_true", help="let every user of this machine call")


def run_a2a(args: Namespace) -> int:
    """Serve an agent of the team to A2A clients, or with no AGENT every agent under /NAME.

    It listens on 127.0.0.1, prints its URL and bearer token, and sends as `a2a` unless given --as.
      conduit a2a dusk
      conduit a2a --port 7450 --token-file a2a.token --push-host hooks.example.com
    """
    for module in ("a2a", "sse_starlette", "uvicorn"):
        extras.require(module, "a2a", "conduit a2a")
    push_hosts = [parse_push_host(text) for text in args.push_host]
    server, requires_token = LoopbackServer(args.port, _read_token(args)), not args.no_token

    def print_address() -> None:
        token = server.token if requires_token else None
        output.print_text(json.dumps({"url": server.url, "token": token}))

    run_event_loop(
        serve(
            server,
            args.agent,
            args.agent_name or _DEFAULT_NAME,
            print_address,
            requires_token=requires_token,
            push_hosts=push_hosts,
        )
    )
    return output.OK


def add_connect_options(parser: Parser) -> None:
    group = parser.add_argument_group("an A2A agent")
    group.add_argument(
        "--a2a", metavar="URL", help="its URL or its card's; --token-file gives its token or key"
    )
    group.add_argument(
        "--token-header",
        metavar="NAME",
        help="send the token in this header, whatever the card says",
    )


def connect(args: Namespace) -> int:
    extras.require("a2a", "a2a", "conduit connect --a2a")
    settings = {"url": args.a2a, "token": _read_token(args)}
    if args.token_header:
        if not args.token_file:
            raise ConduitError(ErrorCode.USAGE, "--token-header requires --token-file.")
        settings["token_header"] = args.token_header
    node = Connection()
    if not args.name and any(link["name"] == _DEFAULT_NAME for link in node.call("node")["links"]):
        raise ConduitError(
            ErrorCode.NAME_TAKEN,
            f"There is already a connection '{_DEFAULT_NAME}'.",
            hint="Give --name.",
        )
    fields = {"kind": "a2a", "name": args.name or _DEFAULT_NAME, "settings": settings}
    data = node.call("connect.add", fields)
    card = node.call("agents", {"name": data["agents"][0]})
    return output.print_result(args, data, f"Connected {card['address']}.\nTry: {card['example']}")


def _read_token(args: Namespace) -> str:
    if not args.token_file:
        return ""
    token = inputs.read_secret(args.token_file, "--token-file").strip()
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise ConduitError(
            ErrorCode.USAGE, f"--token-file: {args.token_file} must contain only the token."
        )
    return token
