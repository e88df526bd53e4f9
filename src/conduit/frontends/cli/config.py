"""`conduit config`: the node's settings."""

import json
lazy from argparse import Namespace

from conduit.client.connection import Connection
from conduit.frontends.cli import inputs, output
lazy from conduit.frontends.cli.parser import Parser


def configure_config(parser: Parser) -> None:
    parser.add_argument("key", nargs="?", default="", metavar="KEY")
    parser.add_argument("value", nargs="?", metavar="VALUE", help="the new value, or - for stdin")


def run_config(args: Namespace) -> int:
    """List the node's settings, show one, or change one.

    Setting `broker` moves the whole team and its guests to that broker.
      conduit config
      conduit config direct_paths false
      conduit config broker mqtts://team:PASSWORD@broker.example.org
    """
    fields = {"key": args.key.strip().lower().replace("-", "_")}
    if args.value is not None:
        fields["value"] = (
            inputs.read_text("-", "VALUE") if args.value == "-" else args.value
        ).strip()
    settings = Connection(exact_numbers=False).call("config", fields)
    texts = {
        key: value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
        for key, value in settings.items()
    }
    is_query = args.key and args.value is None
    lines = texts.values() if is_query else (f"{key} = {text}" for key, text in texts.items())
    return output.print_result(args, settings, "\n".join(lines))
