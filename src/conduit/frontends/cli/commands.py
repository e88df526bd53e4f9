"""The table of commands.

A command `x` is `configure_x(parser)` and `run_x(args) -> exit status` in its module. The
docstring of `run_x` is its help, with any examples in it.
"""

import sys
lazy from argparse import Namespace
lazy from collections.abc import Callable

from conduit.frontends.cli.parser import Parser

_OTHER_DESKBRID_ACTIONS = ("broadcast", "mailbox", "register", "list", "get", "heartbeat")

# Each row is a command, its module, and its summary. A row with no summary is not listed.
SECTIONS = {
    "Start here": [
        ("demo", "demo", "watch two scratch nodes work together"),
        ("invite", "team", "print a one-use code for another machine"),
        ("join", "team", "join the machine that printed a code"),
        ("serve", "serve", "make a command into an agent"),
        ("agents", "agents", "list agents and their methods"),
        ("ask", "send", "send a message, and print the answer"),
    ],
    "Messages": [
        ("send", "send", "send a message, and wait until it is delivered"),
        ("wait", "send", "wait for the answer to a message"),
        ("status", "node", "show a message's state, or the node's"),
        ("cancel", "send", "cancel a message"),
        ("retry", "jobs", "send a finished message again"),
        ("broadcast", "send", "send to every agent, or to those with a capability"),
        ("inbox", "inbox", "collect your messages"),
        ("reply", "inbox", "answer a message that you collected"),
        ("log", "log", "list recent messages"),
        ("room", "rooms", "create, join or read a group conversation"),
        ("ui", "ui", "open a live page of the team and its messages"),
    ],
    "Agents": [
        ("register", "agents", "publish a card for an agent that collects its own messages"),
        ("heartbeat", "agents", "report that a registered agent is alive"),
        ("unregister", "agents", "remove an agent"),
        ("handlers", "jobs", "list handlers, their running requests and their stderr"),
    ],
    "Inside a handler": [
        ("progress", "jobs", "show a line of progress to the waiting sender"),
        ("request-input", "jobs", "ask the sender a question, and print the reply"),
    ],
    "Agent hosts": [
        ("install", "hosts", "set up Claude Code, Codex, Hermes and other coding agents"),
        ("whoami", "hosts", "print the agent name of this host session"),
        ("mcp", "hosts", "serve conduit's tools over MCP"),
        ("hook", "hosts", "what a host's hooks run, to bring in new messages"),
    ],
    "Machines": [
        ("nodes", "team", "list the team's machines"),
        ("remove", "team", "remove a machine from the team"),
        ("connect", "connect", "link over ssh or docker, or bridge to another system"),
        ("disconnect", "connect", "drop a link or a bridge"),
        ("doctor", "doctor", "diagnose why messages do not arrive"),
        ("config", "config", "show or change the node's settings"),
        ("up", "node", "start the node"),
        ("down", "node", "stop the node"),
    ],
    "Operations": [
        ("apply", "apply", "make the node's declared agents match a TOML file"),
        ("backup", "storage", "write the running node to a file"),
        ("restore", "storage", "recreate a node from a backup"),
        ("delete", "storage", "erase finished messages from this node's disk"),
        ("metrics", "metrics", "print or serve Prometheus metrics"),
    ],
    "For programs": [
        ("a2a", "a2a", "serve the team's agents to A2A clients"),
        ("agent.message", "deskbrid", "and the six other agent.* actions of Deskbrid"),
        *((f"agent.{name}", "deskbrid", "") for name in _OTHER_DESKBRID_ACTIONS),
        ("link", "connect", "the remote end of `connect ssh://...`"),
        ("completion", "completion", "print a shell's completion script"),
    ],
}
COMMANDS = {name: module for rows in SECTIONS.values() for name, module, _ in rows}


def build_parser(name: str) -> tuple[Parser, Callable[[Namespace], int]]:
    """Import the command `name`, and return its parser and its `run_` function."""
    module_name = f"conduit.frontends.cli.{COMMANDS[name]}"
    __import__(module_name)
    module, stem = sys.modules[module_name], name.partition(".")[0].replace("-", "_")
    run = getattr(module, f"run_{stem}")
    parser = Parser(prog=f"conduit {name}", description=(run.__doc__ or "").strip())
    parser.set_defaults(subcommand=name)
    if configure := getattr(module, f"configure_{stem}", None):
        configure(parser)
    parser.add_common_options()
    return parser, run


def format_overview() -> str:
    lines = ["conduit: any agent messages any other, and the sender learns what really happened."]
    for heading, rows in SECTIONS.items():
        lines += ["", f"{heading}:"]
        lines += [f"  {name:<16}{summary}" for name, _, summary in rows if summary]
    lines += ["", "`conduit COMMAND --help` has options and examples."]
    lines += ["Exit status: 0 done, 1 failed, 2 refused, 3 stored and still in progress."]
    return "\n".join(lines)
