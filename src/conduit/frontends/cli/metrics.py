"""`conduit metrics`: the node's figures, for Prometheus."""

import sys
from argparse import Namespace

lazy from prometheus_client import CollectorRegistry, generate_latest, start_http_server

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import extras, output
from conduit.frontends.cli.parser import Parser
lazy from conduit.frontends.prometheus import NodeCollector

_HOST = "127.0.0.1"


def configure_metrics(parser: Parser) -> None:
    parser.add_argument("--port", type=int, metavar="N", help="serve them on 127.0.0.1; 0 for any")


def run_metrics(args: Namespace) -> int:
    """Print the node's metrics as Prometheus text, or serve them. It never starts the node.

    Examples:
      conduit metrics
      conduit metrics --port 9464
    """
    if args.json and args.port is None:
        output.print_json(Connection(starts_node=False).call("metrics"))
        return output.OK
    extras.require("prometheus_client", "metrics", "`conduit metrics`")
    registry, collector = CollectorRegistry(), NodeCollector()
    registry.register(collector)
    if args.port is None:
        sys.stdout.write(generate_latest(registry).decode())
        if collector.error:
            output.print_error(collector.error, as_json=False)
        return output.FAILED if collector.error else output.OK
    if not 0 <= args.port <= 65535:
        raise ConduitError(ErrorCode.USAGE, f"--port {args.port} is not between 0 and 65535.")
    try:
        server, thread = start_http_server(args.port, _HOST, registry)
    except OSError as error:
        cause = f"Cannot listen on {_HOST}:{args.port}: {error.strerror}."
        raise ConduitError(ErrorCode.PORT_UNAVAILABLE, cause, hint="Use another --port.") from None
    url = f"http://{_HOST}:{server.server_port}/metrics"
    output.print_result(args, {"ok": True, "url": url}, url)
    thread.join()
    return output.OK
