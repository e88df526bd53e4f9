"""Serving a command as an agent, in the foreground or supervised by the node."""

import os
import shlex
from argparse import SUPPRESS, Namespace
lazy import asyncio
lazy from typing import Any

from conduit import limits
from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import extras, inputs, open_mode, output
from conduit.frontends.cli.parser import Parser
from conduit.model.exact_json import encode_json
from conduit.runners.executables import check_executable
lazy from conduit.frontends.cli.serving import serve_in_foreground
lazy from conduit.model.names import parse_address
lazy from conduit.runners.prompt import PLACEHOLDER, check_placeholder

_TOOL_KINDS = ("read", "search", "fetch", "edit", "move", "delete", "execute", "other", "all")


def configure_serve(parser: Parser) -> None:
    parser.takes_command = True
    parser.usage = "conduit serve NAME [options] -- CMD...\n       conduit serve NAME --stop"
    add = parser.add_argument
    add("name", metavar="NAME")
    add("misplaced_command", nargs="*", help=SUPPRESS)
    add("--method", metavar="M", help="the one method that CMD handles (default: any)")
    add("--schema", metavar="FILE", help="a JSON Schema for that method's params")
    add("--description", metavar="T", help="what it is good at")
    add("--capability", action="append", default=[], metavar="C", help="repeatable")
    add("--concurrency", type=inputs.parse_count, default=1, metavar="N", help="messages at once")
    add("--retry-safe", action="store_true", help="run a message again if it was interrupted")
    add("--timeout", type=inputs.parse_seconds, metavar="S", help="end a run that takes longer")
    add(
        "--max-attempts",
        type=inputs.parse_count,
        default=1,
        metavar="N",
        help="runs, if CMD exits 75",
    )
    add(
        "--grace-period",
        type=inputs.parse_seconds,
        default=0,
        metavar="S",
        help="time to finish on a stop",
    )
    add("--stream", action="store_true", help="send stdout as it is produced")
    add("--allow", action="append", default=[], metavar="A", help="agent, agent@node or *@node")
    add("--env", action="append", default=[], metavar="NAME", help="keep a variable, with --detach")
    add("--prompt", action="store_true", help="CMD is a model: give it the message as a prompt")
    add(
        "--runner",
        type=inputs.normalize_choice,
        choices=("command", "acp"),
        help="acp keeps an agent running",
    )
    add(
        "--permit",
        action="append",
        default=[],
        type=inputs.normalize_choice,
        choices=_TOOL_KINDS,
        metavar="KIND",
        help=f"what an ACP agent may do when it asks: {', '.join(_TOOL_KINDS)}",
    )
    add(
        "--approver", default="", metavar="ADDRESS", help="who decides what --permit does not cover"
    )
    inputs.add_budget_option(parser)
    open_mode.add_options(parser, "accept messages from plain MQTT peers too", exposes=True)
    add("--detach", action="store_true", help="keep it running, across restarts")
    add("--stop", action="store_true", help="stop serving NAME; its messages are kept")


def run_serve(args: Namespace) -> int:
    """Run CMD, without a shell, for each message to NAME.

    Its stdin is the text, or the params as JSON. Its stdout is the answer.
      conduit serve shout -- tr a-z A-Z
      conduit serve dusk --method research --schema research.json --detach -- ./research.sh
      conduit serve coder --runner acp --permit read --permit edit -- gemini --acp
      conduit serve reviewer --prompt -- claude -p
      conduit serve dusk --stop
    """
    if args.stop:
        return _stop_handlers(args)
    if args.misplaced_command or not args.command:
        command = shlex.join(args.misplaced_command + args.command) or "./handler.sh"
        raise ConduitError(
            ErrorCode.USAGE,
            "The command goes after --.",
            hint=f"Write: conduit serve {args.name} -- {command}",
        )
    schema = check_handler(args)
    open_mode.expose_agent(args)
    if args.detach:
        return _detach(args, schema)
    # asyncio's own loop starts a command in two thirds of the time that uvloop takes.
    asyncio.run(serve_in_foreground(args, schema))
    return output.OK


def check_handler(args: Namespace) -> dict[str, Any] | None:
    """Refuse options or a command that cannot work in this directory. Return the schema."""
    _check_runner_options(args)
    schema = _read_schema(args)
    check_executable(args.command[0], os.environ.get("PATH", os.defpath))
    return schema


def _stop_handlers(args: Namespace) -> int:
    data = Connection().call("unserve", {"as": args.name})
    if unresponsive_count := data.get("unresponsive"):
        text = (
            f"{unresponsive_count} of the handlers of {data['name']} did not exit, and may be "
            "suspended or hung. Resume or kill the process. Its messages are kept."
        )
        output.print_result(args, data | {"ok": False}, text)
        return output.FAILED
    summary = "Stopped serving" if data["stopped"] else "Nothing was serving"
    return output.print_result(args, data, f"{summary} {data['name']}. Its messages are kept.")


def _check_runner_options(args: Namespace) -> None:
    is_acp = args.runner == "acp"
    if is_acp and args.prompt:
        raise ConduitError(
            ErrorCode.USAGE, "An ACP agent always gets prompts.", hint="Omit --prompt."
        )
    if args.permit and not is_acp:
        raise ConduitError(
            ErrorCode.USAGE, "--permit answers an ACP agent's requests.", hint="Add --runner acp."
        )
    if args.approver:
        if not is_acp:
            cause = "--approver answers an ACP agent's requests."
            raise ConduitError(ErrorCode.USAGE, cause, hint="Add --runner acp.")
        parse_address(args.approver)
    if args.timeout == 0:
        raise ConduitError(ErrorCode.USAGE, "--timeout must be above 0.", hint="Omit it for none.")
    if PLACEHOLDER in args.command and not args.prompt:
        raise ConduitError(
            ErrorCode.USAGE, f"Only --prompt fills in {PLACEHOLDER}.", hint="Add it, before the --."
        )
    if is_acp:
        extras.require("acp", "mcp", "--runner acp")
    if args.prompt:
        check_placeholder(args.command)


def _read_schema(args: Namespace) -> dict[str, Any] | None:
    if args.schema is None:
        return None
    if args.method is None:
        raise ConduitError(
            ErrorCode.USAGE, "--schema describes one method.", hint="Name it, with --method."
        )
    is_inline = args.schema == "-" or args.schema.lstrip().startswith(("{", "@"))
    schema = inputs.read_json(args.schema if is_inline else f"@{args.schema}", "--schema")
    if not isinstance(schema, dict):
        raise ConduitError(
            ErrorCode.INVALID_SCHEMA, """A schema is an object, such as {"type": "object"}."""
        )
    return schema


def create_detach_fields(args: Namespace, schema: dict[str, Any] | None) -> dict[str, Any]:
    """Return the fields of `detach`, which run the handler in this directory and environment."""
    env = {"PATH": os.environ.get("PATH", os.defpath)}
    for name in args.env:
        if name not in os.environ:
            raise ConduitError(
                ErrorCode.USAGE,
                f"--env cannot read the variable {name.partition('=')[0]} from the environment.",
                hint="Export it, and give only its name, with no value.",
            )
        env[name] = os.environ[name]
    options = [word for word in args.options if word not in ("--detach", "--json")]
    if schema is not None:
        options += ["--schema", "-"]  # The contract must not depend on a file that can change.
    return {
        "agent": args.name,
        "args": [*open_mode.remove_broker_option(options), "--", *args.command],
        "stdin": encode_json(schema),
        "cwd": os.getcwd(),
        "env": env,
    }


def _detach(args: Namespace, schema: dict[str, Any] | None) -> int:
    """Have the node run this `serve` command, with only `PATH` and the `--env` variables."""
    spec = create_detach_fields(args, schema)
    card = Connection().call("detach", spec | {"timeout": limits.HANDLER_START_SECONDS})
    example = card["methods"].get(args.method, card)["example"]
    text = (
        f"Serving {card['address']}, until `conduit serve {card['name']} --stop`.\nTry: {example}"
    )
    return output.print_result(args, card, text)
