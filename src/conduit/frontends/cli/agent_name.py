"""Warning of a mistyped `--as`, since the first use of a name creates an agent."""

lazy from argparse import Namespace

from conduit.client.connection import Connection
from conduit.frontends.cli import output


def warn_of_near_match(args: Namespace, connection: Connection) -> None:
    """Call this before a command that acts as `args.agent_name` even if that is a new name."""
    if args.agent_name and "@" not in args.agent_name:
        check = connection.call("check_name", {"as": args.agent_name})
        if match := check["near_match"]:
            output.print_stderr(
                f"conduit: This node has no agent '{check['name']}' yet. Did you mean '{match}'? "
                f"To remove the new agent: conduit unregister {check['name']}"
            )


def report_new_mailbox(args: Namespace, connection: Connection) -> None:
    """Call this before `inbox`, whose empty result would otherwise hide a typo."""
    if args.agent_name:
        check = connection.call("check_name", {"as": args.agent_name})
        if not (check["exists"] or check["near_match"]):  # `inbox` itself reports a near match.
            output.print_stderr(
                f"conduit: Created the agent '{check['name']}'. "
                f"If that is a typo: conduit unregister {check['name']}"
            )
