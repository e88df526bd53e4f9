"""Links over a command's stdio, and bridges: connect, disconnect and link."""

import os
import shlex
from argparse import Namespace
from typing import Any

from conduit.client import startup
from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import a2a, hermes, open_mode, output
from conduit.frontends.cli.parser import Parser
from conduit.home import Home
lazy from conduit.links.targets import build_link_command
lazy from conduit.platform.pipes import forward_stdio

# What ssh and docker need in order to behave as they do in the user's own shell.
_KEPT_VARIABLES = ("PATH", "SSH_AUTH_SOCK", "DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG")


def configure_connect(parser: Parser) -> None:
    parser.takes_command = True
    parser.add_argument("target", nargs="?", help="ssh://[USER@]HOST[:PORT], or docker://NAME")
    parser.add_argument("--name", default="", metavar="N", help="what to call the connection")
    parser.add_argument("--merge", action="store_true", help="join two teams into one")
    open_mode.add_options(parser, "talk to plain MQTT peers from now on", exposes=True)
    hermes.configure(parser)
    a2a.add_connect_options(parser)


def run_connect(args: Namespace) -> int:
    """Link and pair with another node over what you already have, or bridge to another system.

    Every connection lasts across restarts.
      conduit connect ssh://me@lab
      conduit connect docker://worker
      conduit connect -- kubectl exec -i pod -- conduit link
      conduit connect --open --broker mqtt://lab
      conduit connect --hermes --name home
      conduit connect --a2a http://127.0.0.1:9999 --name weather
    """
    if args.a2a:
        if args.target or args.command or args.hermes or open_mode.get_request_field(args):
            raise ConduitError(ErrorCode.USAGE, "Connect to one thing at a time.")
        return a2a.connect(args)
    if open_mode.get_request_field(args):
        return open_mode.connect(args)
    if args.hermes and not (args.target or args.command):
        return hermes.connect(args)
    if args.hermes or bool(args.target) == bool(args.command):
        raise ConduitError(
            ErrorCode.USAGE, "Give exactly one target.", hint="See: conduit connect --help"
        )
    fields = {
        "kind": "command",
        "name": args.name,
        "merge": args.merge,
        "settings": _get_command_settings(args),
    }
    data = Connection().call("connect.add", fields)
    text = f"Linked and paired with {data['joined']}. To see who is there: conduit agents"
    return output.print_result(args, data, text)


def _get_command_settings(args: Namespace) -> dict[str, Any]:
    argv = args.command or build_link_command(args.target)
    host = (args.target or "").partition("://")[2].rpartition("@")[2].split("/")[0].split(":")[0]
    return {
        "argv": argv,
        "env": {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ},
        "cwd": os.getcwd() if args.command else "/",
        "label": args.target or f"command {shlex.quote(os.path.basename(argv[0]))}",
        "suggested_name": host or os.path.basename(argv[0]),
    }


def configure_disconnect(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help="as `conduit status` lists it")


def run_disconnect(args: Namespace) -> int:
    """Drop a link or a bridge. A paired node stays in the team until `conduit remove`.

    Example:
      conduit disconnect lab
    """
    data = Connection().call("connect.remove", {"name": args.name})
    return output.print_result(args, data, f"Disconnected {data['disconnected']}.")


def run_link(args: Namespace) -> int:
    """Join stdin and stdout to this machine's node. `conduit connect` runs this remotely."""
    if os.isatty(0):
        raise ConduitError(
            ErrorCode.USAGE,
            "This is the remote end of a link.",
            hint="Run `conduit connect` instead.",
        )
    connection = startup.connect(Home())
    connection.settimeout(None)
    connection.sendall(b'{"type":"link"}\n')
    forward_stdio(connection.fileno())
    return output.OK
