"""The commands for agent hosts: `install`, and those that the hosts then run."""

import json
import os
import sys
from argparse import SUPPRESS, Namespace
from dataclasses import replace

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import output
from conduit.frontends.cli.extras import require
from conduit.frontends.cli.inputs import add_budget_option
from conduit.frontends.cli.parser import Parser
from conduit.hosts import hermes, hooks
from conduit.hosts.catalog import Host, find_host, get_hosts, list_profiles
from conduit.hosts.launcher import Launcher
from conduit.hosts.session import find_enclosing_session
from conduit.model.names import parse_name
from conduit.presentation.prompts import DEFAULT_TURN_BUDGET
lazy from conduit.frontends.mcp.server import serve_stdio
lazy from conduit.hosts.install import ConfigChange, Installer
lazy from conduit.hosts.settings import has_wake_settings
lazy from conduit.platform.event_loop import run_event_loop


def configure_install(parser: Parser) -> None:
    parser.add_argument("hosts", nargs="*", metavar="HOST", help=", ".join(get_hosts()))
    parser.add_argument("--dry-run", action="store_true", help="print the changes, and make none")
    parser.add_argument("--remove", action="store_true", help="remove conduit from the hosts")
    parser.add_argument(
        "--experimental",
        action="store_true",
        help="turn on the opt-in settings that a host needs in order to be woken, without asking",
    )
    add_budget_option(parser)


def run_install(args: Namespace) -> int:
    """Add the skill, MCP server, hooks and plugin to the named agent hosts, or to all installed.

    Every other setting and comment in their files is preserved.
      conduit install
      conduit install claude codex --dry-run
      conduit install --remove
    """
    hosts = _select_hosts(args)
    installer = Installer(Launcher.from_current_process(), args.budget, dry_run=args.dry_run)
    mcp_error, host_names = _check_mcp_extra(), [host.name for host in hosts]
    changes: list[ConfigChange] = []
    notes = []
    for host in hosts:
        is_opted_in = not args.remove and _ask_for_wake_settings(host, args)
        for profile in list_profiles(host):
            if args.remove:
                changes += installer.remove(profile, host_names)
            else:
                changes += installer.install(
                    profile, mcp_error=mcp_error, with_wake_settings=is_opted_in
                )
        if host.wake_settings and not (args.remove or is_opted_in):
            command = f"conduit install {host.name} --experimental"
            notes.append(f"{_describe_wake_settings(host)} To turn it on: {command}")
    has_failed = any(change.action == "skipped" for change in changes)
    if args.json:
        rows = [change.as_json() for change in changes]
        report = {"ok": not has_failed, "dry_run": args.dry_run, "changes": rows, "notes": notes}
        output.print_json(report)
    else:
        _print_changes(args, hosts, changes, notes)
    return output.FAILED if has_failed else output.OK


def _print_changes(
    args: Namespace, hosts: list[Host], changes: list[ConfigChange], notes: list[str]
) -> None:
    prefix = "would be " if args.dry_run else ""
    rows = [(c.host, c.part, prefix + c.action, str(c.path)) for c in changes]
    output.print_table(("host", "part", "change", "file"), rows)
    for change in changes:
        if change.action == "skipped":
            output.print_text(
                f"\n{change.path}: {change.error_text}\n{change.lines or ''}".rstrip()
            )
    changed_names = {c.host for c in changes if c.action not in ("unchanged", "skipped")}
    if args.dry_run or not changed_names:
        output.print_text("\nNothing was changed.")
    elif not args.remove:
        steps = [host.next_step for host in hosts if host.name in changed_names and host.next_step]
        output.print_text("\n".join(["\nRestart any session that is open.", *steps]))
    for note in notes:
        output.print_text(note)


def _select_hosts(args: Namespace) -> list[Host]:
    if args.hosts:
        return list({host.name: host for host in map(find_host, args.hosts)}.values())
    hosts = get_hosts()
    if installed := [host for host in hosts.values() if args.remove or host.is_present()]:
        return installed
    raise ConduitError(
        ErrorCode.UNKNOWN_HOST,
        "Found no agent host on this machine.",
        hint=f"To set one up anyway, name it: {', '.join(hosts)}.",
    )


def _describe_wake_settings(host: Host) -> str:
    settings = " and ".join(
        f"{'.'.join(map(str, key_path))}={json.dumps(value)}"
        for key_path, value in host.wake_settings.items()
    )
    return f"{host.title} needs the opt-in setting {settings} {host.wake_settings_purpose}."


def _ask_for_wake_settings(host: Host, args: Namespace) -> bool:
    """Return whether the user consents to the host's opt-in settings, or already has."""
    if not host.wake_settings:
        return False
    if args.experimental or has_wake_settings(host):
        return True
    if args.json or args.dry_run or not (sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    print(f"{_describe_wake_settings(host)} Turn it on? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _check_mcp_extra() -> str | None:
    try:
        require("mcp", "mcp", "The MCP server")
    except ConduitError as error:
        return f"{error.message}\nThen run `conduit install` again."
    return None


def run_whoami(args: Namespace) -> int:
    """Print the agent name of the host session that runs this command.

    The session's MCP server and hooks use the same name, and no other open session has it.
      conduit inbox --as "$(conduit whoami)"
    """
    name = args.agent_name
    if session := find_enclosing_session():
        name = None
        if session.is_hermes_server:
            directory = hermes.get_profile_directory(os.environ.get("HERMES_SESSION_PROFILE", ""))
            session = replace(session, session_key=directory)
            name = session.explicit_name or hermes.find_bot_address(
                Connection().call("node"), directory
            )
        elif session.is_shared_process:
            session = replace(session, session_key=os.environ.get("CODEX_SESSION_ID", ""))
        name = name or session.reserve_name()
    if not name:
        raise ConduitError(
            ErrorCode.NO_HOST_SESSION,
            "No supported agent host is running this command.",
            hint="Pick a name that `conduit agents` does not list, and pass it with --as NAME.",
        )
    return output.print_result(args, {"name": name}, name)


def run_mcp(args: Namespace) -> int:
    """Serve conduit's tools to an agent host, over MCP on stdio. `conduit install` sets this up.

    Example:
      claude mcp add --scope user conduit -- conduit mcp
    """
    require("mcp", "mcp", "The MCP server")
    has_as_option = args.agent_name != os.environ.get("CONDUIT_AGENT", "")
    run_event_loop(serve_stdio(parse_name(args.agent_name) if has_as_option else ""))
    return output.OK


def configure_hook(parser: Parser) -> None:
    parser.add_argument("host", metavar="HOST")
    parser.add_argument(
        "--wake",
        action="store_true",
        help="wait until the idle session has a message, then wake it",
    )
    parser.add_argument("--pid", type=int, help=SUPPRESS)
    parser.add_argument("--session", default="", help=SUPPRESS)
    add_budget_option(parser)


def run_hook(args: Namespace) -> int:
    """Report a session's activity, and add its messages to its turn.

    Hosts run this with an event on stdin. `conduit install` sets it up.
    """
    # Exit status 2, which is a refusal elsewhere, would make a host block the user's prompt.
    try:
        host, launcher = find_host(args.host), Launcher.from_current_process()
        budget = args.budget or DEFAULT_TURN_BUDGET
        if args.wake:
            return hooks.run_waker(host, args.pid, args.session, launcher, budget)
        return hooks.run_hook(host, _read_event(), launcher, budget)
    except ConduitError as error:
        output.print_stderr(f"conduit: {error.message}")
        return output.FAILED


def _read_event() -> dict[str, object]:
    try:
        event = json.load(sys.stdin.buffer)
    except ValueError as error:
        raise ConduitError(ErrorCode.USAGE, f"The hook's input is not JSON: {error}.") from None
    if not isinstance(event, dict):
        raise ConduitError(ErrorCode.USAGE, "The hook's input must be a JSON object.")
    return event
