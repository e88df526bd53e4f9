"""Deskbrid's agent actions, with the names in its documentation."""

lazy from argparse import Namespace

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import inputs, output
from conduit.model import states
from conduit.sdk.deskbrid import add_delivery_fields
lazy from conduit.frontends.cli.parser import Parser


def configure_agent(parser: Parser) -> None:
    parser.sends_message = True
    parser.add_argument("fields", nargs="?", default="{}", metavar="JSON", help="JSON, @FILE or -")


def run_agent(args: Namespace) -> int:
    """Run one of Deskbrid's agent actions, and print its data. --as names the session.

    Examples:
      conduit agent.register '{"name": "worker-1", "capabilities": ["files"]}'
      conduit agent.message '{"to_session": "worker-1", "subject": "ping", "body": {"n": 1}}'
      conduit agent.broadcast '{"subject": "announce", "body": "hi", "exclude_self": true}'
      conduit agent.mailbox --as worker-1
      conduit agent.list
      conduit agent.get '{"name": "worker-1"}'
      conduit agent.heartbeat '{"name": "worker-1"}'
    """
    action = args.subcommand
    fields = inputs.read_json(args.fields, action)
    if not isinstance(fields, dict):
        raise ConduitError(
            ErrorCode.USAGE, f"{action} takes a JSON object.", hint=f"See: conduit {action} --help"
        )
    connection = Connection()
    try:
        data = connection.call(
            action, add_delivery_fields(action, fields) | {"as": args.agent_name}
        )
    except ConduitError as error:
        if error.code == ErrorCode.INVALID_REQUEST:
            raise ConduitError(
                error.code, error.message, hint=f"See: conduit {action} --help"
            ) from None
        raise
    leased = data.pop("leased", None)
    output.print_json(data)
    connection.ack_leases(leased)  # Only now, so that an output error loses nothing.
    state = data.get("state")
    if state in states.FAILURE_STATES:
        return output.FAILED
    return output.PENDING if state in (states.QUEUED, states.ACCEPTED) else output.OK
