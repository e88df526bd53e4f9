"""The `ui` command."""

import asyncio
import json
from argparse import Namespace

from conduit.client.connection import Connection
from conduit.frontends.cli import extras, output
from conduit.frontends.cli.parser import Parser
from conduit.frontends.web.launcher import BrowserLauncher
from conduit.model.names import parse_name
from conduit.platform.user_session import has_display
lazy from conduit.frontends.http_server import LoopbackServer
lazy from conduit.frontends.web.app import build_app, is_public_path


def configure_ui(parser: Parser) -> None:
    parser.add_argument("--port", type=int, default=0, metavar="N", help="default: any free port")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def run_ui(args: Namespace) -> int:
    """Open a live page where you read messages, reply to them and call agents.

    It listens on 127.0.0.1, and its address holds a token that is valid until you stop it.
      conduit ui
      conduit ui --port 7440 --no-browser    # then, elsewhere: ssh -L 7440:127.0.0.1:7440 HOST
    """
    for module in ("starlette", "uvicorn"):
        extras.require(module, "web", "conduit ui")
    agent_name = args.agent_name and parse_name(args.agent_name)
    server, connection = LoopbackServer(args.port), Connection()
    node_name = connection.call("node")["node"]  # Reports a start-up failure in the terminal.
    connection.close()
    url = f"{server.url}/#token={server.token}"  # A browser never sends the fragment.
    if args.json:
        output.print_text(json.dumps({"url": url, "token": server.token}))
    else:
        output.print_text(url)
        output.print_stderr(
            f"Showing {node_name}. Anyone with this address can read and send its messages. "
            "Ctrl-C stops it."
        )
    launcher = BrowserLauncher()
    try:
        if has_display() and not args.no_browser:
            _open_browser(launcher, url)
        app = build_app(connection.home, agent_name, launcher.delete_redirect_file)
        asyncio.run(server.serve(app, public=is_public_path))
    finally:
        launcher.delete_redirect_file()
    return output.OK


def _open_browser(launcher: BrowserLauncher, url: str) -> None:
    try:
        launcher.open_url(url)
    except OSError as error:
        output.print_stderr(f"Cannot start a browser ({error}). Open the address above.")
