"""`conduit apply`: making the node's declared agents match a TOML file."""

import os
import shlex
import tomllib
from argparse import Action, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import inputs, open_mode, output, serve
from conduit.frontends.cli.commands import build_parser
from conduit.frontends.cli.parser import Parser
from conduit.frontends.cli.serving import create_registration
from conduit.model.exact_json import encode_json
from conduit.model.names import find_near_matches, format_list, parse_name, quote_text

_COMMAND_LINE_ONLY = ("--help", "--as", "--json", "--detach", "--stop")
_SYMBOLS = {"add": "+", "replace": "~", "stop": "-"}
_PLACEHOLDER_TOKEN = "validation"


def configure_apply(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="TOML, with a table [agents.NAME] for each")
    parser.add_argument("--dry-run", action="store_true", help="only print the difference")


def run_apply(args: Namespace) -> int:
    """Add, replace and stop detached handlers, so that the node's declared agents match FILE.

    An agent takes `command`, `directory`, and the options of `conduit serve` with underscores:
      [agents.dusk]
      command = ["./research.sh"]    # Paths are relative to FILE.
      concurrency = 4
      env = ["OPENAI_API_KEY"]       # Names only. The values come from this environment.
    """
    declarations = read_declarations(args.file)
    request = {"handlers": [handler for _, handler in declarations], "dry_run": args.dry_run}
    connection = Connection()
    exposed = {options.name: options for options, _ in declarations if options.open}
    if exposed and not args.dry_run:
        for change in connection.call("apply", request | {"dry_run": True})["changes"]:
            if change["action"] != "stop" and change["name"] in exposed:
                open_mode.expose_agent(exposed[change["name"]])
    data = connection.call("apply", request)
    lines = [
        f"{_SYMBOLS[change['action']]} {change['action']} {change['name']}"
        + (f": {', '.join(change['keys'])}" if change["keys"] else "")
        for change in data["changes"]
    ]
    if not lines:
        lines.append(f"No changes: the node matches {args.file}.")
    elif args.dry_run:
        lines.append("This was a dry run, so nothing was changed.")
    return output.print_result(args, data, "\n".join(lines))


def read_declarations(path: str) -> list[tuple[Namespace, dict[str, Any]]]:
    """Return each handler of the file `path`: as options of `serve`, and as a field of `apply`."""
    parser, _ = build_parser("serve")
    directory, text = os.path.dirname(os.path.abspath(path)), inputs.read_text(path, "FILE")
    with _locate_errors(path):
        agents = _parse_agents(text)
    declarations = []
    for name, entries in agents.items():
        with _locate_errors(f"{path}, [agents.{name}]"):
            entries = entries if isinstance(entries, list) else [entries]
            if not (entries and all(isinstance(entry, dict) for entry in entries)):
                raise _create_error("An agent is a table.", 'Give it: command = ["./handler.sh"]')
            if not any("description" in entry for entry in entries):
                entries[0]["description"] = ""  # Otherwise the card would keep an earlier one.
            declarations += [_declare_handler(parser, name, e, directory) for e in entries]
    return declarations


@contextmanager
def _locate_errors(location: str) -> Iterator[None]:
    try:
        yield
    except ConduitError as error:
        cause = f"{location}: {error.cause} Nothing was changed."
        raise ConduitError(error.code, cause, hint=error.hint) from None


def _create_error(cause: str, hint: str = "") -> ConduitError:
    return ConduitError(ErrorCode.INVALID_CONFIG, cause, hint=hint)


def _parse_agents(text: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise _create_error(f"It is not valid TOML: {error}.") from None
    _check_keys(document, ["agents"])
    agents = document.get("agents")
    if not isinstance(agents, dict):  # A truncated file must not stop every agent.
        hint = "To stop every declared agent, leave only the line: [agents]"
        raise _create_error("It has no table [agents.NAME].", hint)
    if len(set(map(parse_name, agents))) < len(agents):
        raise _create_error("Two agents have names that differ only in case.")
    return agents


def _check_keys(table: dict[str, Any], known_keys: list[str]) -> None:
    for key in table:
        if key not in known_keys:
            matches = find_near_matches(key.strip().lower().replace("-", "_"), known_keys)
            choices = f"The keys are: {format_list(known_keys, len(known_keys))}."
            hint = f"Did you mean '{matches[0]}'?" if matches else choices
            raise _create_error(f"There is no key {quote_text(key)}.", hint)


def _declare_handler(
    parser: Parser, name: str, entry: dict[str, Any], file_directory: str
) -> tuple[Namespace, dict[str, Any]]:
    actions = {
        action.dest: action
        for action in parser._actions
        if action.option_strings and action.option_strings[0] not in _COMMAND_LINE_ONLY
    }
    _check_keys(entry, ["command", "directory", *actions])
    command = _get_command(entry)
    _check_for_secrets(entry)
    directory = _resolve_path(file_directory, "directory", entry.get("directory", "."))
    if not os.path.isdir(directory):
        raise _create_error(f"The directory {directory} does not exist.")
    if isinstance(schema := entry.get("schema"), dict):
        entry["schema"] = _encode_schema(schema)
    elif schema is not None and not str(schema).lstrip().startswith("{"):
        entry["schema"] = _resolve_path(file_directory, "schema", schema)
    words = [*_format_option(actions[key], entry[key]) for key in sorted(entry.keys() & actions)]
    options = parser.parse([parse_name(name), *words, "--", *command])
    with chdir(directory):
        schema = serve.check_handler(options)
        open_mode.get_request_field(options)
        options.options = [word for word in options.options if not word.startswith("--schema=")]
        spec = serve.create_detach_fields(options, schema)
    registration = create_registration(options, schema, _PLACEHOLDER_TOKEN)
    try:
        fields = msgspec.to_builtins(registration)
        msgspec.convert(fields, type(registration))
    except msgspec.ValidationError as error:
        raise _create_error(f"{error}.") from None
    return options, spec | {"contract": fields}


def _get_command(entry: dict[str, Any]) -> list[str]:
    command = entry.get("command")
    if isinstance(command, list) and command and all(isinstance(word, str) for word in command):
        if any("\0" in word for word in command):
            raise _create_error("`command` contains a null character.")
        return command
    try:
        example = shlex.split(command) if isinstance(command, str) else []
    except ValueError:
        example = []
    hint = f"It runs without a shell. Write: command = {encode_json(example or ['./handler.sh'])}"
    raise _create_error("`command` must be an array of strings.", hint)


def _check_for_secrets(entry: dict[str, Any]) -> None:
    """The errors do not repeat the value."""
    names = entry.get("env", [])
    if isinstance(names, dict) or "=" in str(names):
        hint = 'Write env = ["NAME"], and export NAME before you run this.'
        raise _create_error("`env` takes the names of variables, and never their values.", hint)
    try:
        has_login = "@" in urlsplit(str(entry.get("broker", ""))).netloc
    except ValueError:
        raise _create_error("`broker` is not a URL.") from None
    if has_login:
        hint = "Omit `broker`, and set CONDUIT_BROKER before you run this."
        raise _create_error("`broker` holds a login, which is a secret.", hint)


def _resolve_path(file_directory: str, key: str, path: Any) -> str:
    if not isinstance(path, str) or "\0" in path:
        raise _create_error(f"`{key}` must be a path.")
    return os.path.normpath(os.path.join(file_directory, os.path.expanduser(path)))


def _encode_schema(schema: dict[str, Any]) -> str:
    try:
        return encode_json(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise _create_error(f"`schema` is not JSON: {error}.") from None


def _format_option(action: Action, value: Any) -> list[str]:
    """Return the arguments of `serve` for one key of the file."""
    key, option = action.dest, action.option_strings[0]
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise _create_error(f"`{key}` must be true or false, without quotes.")
        return [option] if value else []
    is_repeatable = isinstance(action.default, list)
    is_number = action.type in (inputs.parse_count, inputs.parse_seconds)
    values = value if is_repeatable and isinstance(value, list) else [value]
    for item in values:
        if type(item) not in ((int, float, str) if is_number else (str,)):
            expected = "an array of strings" if is_repeatable else "a string"
            raise _create_error(f"`{key}` must be {'a number' if is_number else expected}.")
        try:
            if callable(action.type):
                action.type(str(item))
        except ArgumentTypeError as error:
            raise _create_error(f"`{key}`: {error}.") from None
    return [f"{option}={item}" for item in values]
