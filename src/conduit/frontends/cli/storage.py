"""What the node keeps on disk: backup, restore and delete."""

import os
import time
from argparse import Namespace

lazy import msgspec

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import output
from conduit.frontends.cli.parser import Parser
from conduit.home import Home
from conduit.limits import MIB
lazy from conduit.client.restore import restore_backup
lazy from conduit.model.backups import BackupAccess

_DESCRIPTOR_PREFIXES = ("/dev/std", "/dev/fd/", "/proc/self/")


def configure_backup(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="it replaces an earlier backup only")


def run_backup(args: Namespace) -> int:
    """Write the node's key, team, agents, messages and files to FILE, while it keeps running.

    Example:
      conduit backup /var/backups/conduit/lab.zip
    """
    # The node writes the file, and would resolve these names to its own descriptors.
    if args.file == "-" or os.path.abspath(args.file).startswith(_DESCRIPTOR_PREFIXES):
        cause = "A backup cannot be written to stdout or a pipe."
        raise ConduitError(ErrorCode.BACKUP_FAILED, cause, hint="Give the path of a file.")
    data = Connection().call("backup", {"path": os.path.abspath(args.file)})
    text = (
        f"Backed up {data['node']} to {data['path']} ({data['size'] / MIB:,.1f} MiB).\n"
        "It is not encrypted, and holds the node's private key, its secrets and its messages. "
        "Whoever reads it can act as this node."
    )
    return output.print_result(args, data, text)


def configure_restore(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="from `conduit backup`")


def run_restore(args: Namespace) -> int:
    """Recreate a node from a backup, in a CONDUIT_HOME that holds none. It is not started.

    Example:
      conduit restore /var/backups/conduit/lab.zip && conduit up
    """
    home = Home()
    manifest = restore_backup(args.file, home)
    created_at = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(manifest.created_at))
    text = (
        f"Restored {manifest.node}, as of {created_at}, to {home.path}.\n"
        "Make sure that the original no longer runs, and then run: conduit up\n"
        "What may have run since the backup is marked `redelivered`, or fails as `interrupted`."
    )
    data = {"ok": True, "home": home.path} | msgspec.to_builtins(manifest)
    return output.print_result(args, data, text + _format_access(manifest.access))


def _format_access(access: BackupAccess) -> str:
    """Return whom the backup admits, since the owner may have withdrawn some of that since."""
    rows = [f"member {name}" for name in access.members]
    rows += [f"guest {name}, to {', '.join(agents)}" for name, agents in access.guests.items()]
    rows += [
        f"{', '.join(allow)}, to {name} (--allow)" for name, allow in access.allowed_callers.items()
    ]
    rows += [f"plain MQTT peers, to {name} (--open)" for name in access.open_agents]
    if not rows:
        return ""
    advice = "Withdraw again whatever you withdrew since, with `conduit remove` or `conduit serve`."
    if access.members:
        advice += " The members tell this node of the removals that they know."
    return "".join(["\n\nThe backup admits:\n", *(f"  {row}\n" for row in rows), advice])


def configure_delete(parser: Parser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID")


def run_delete(args: Namespace) -> int:
    """Erase the bodies and files of finished messages from this node's disk.

    Each keeps its id, so that a duplicate is still recognized. Other nodes keep their own copies.
      conduit delete ID
    """
    data = Connection().call("delete", {"as": args.agent_name, "request_ids": args.ids})
    lines = []
    for entry in data["deleted"]:
        lines.append(f"Deleted {entry['request_id']} from this node.")
        if holders := ", ".join(entry["other_copies"]):
            verb = (
                "has its own copy" if len(entry["other_copies"]) == 1 else "have their own copies"
            )
            lines.append(f"  {holders} {verb}, which this does not delete.")
        if request_ids := ", ".join(entry["files_shared_with"]):
            lines.append(f"  Its files stay until these are deleted too: {request_ids}")
    return output.print_result(args, data, "\n".join(lines))
