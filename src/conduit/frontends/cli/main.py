"""Finds the command, parses its arguments, and reports its errors.

Agents run this for every message, so it loads and sets up only the one command that was asked for.
"""

import os
import sys

from conduit import __version__
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import output
from conduit.frontends.cli.commands import COMMANDS, build_parser, format_overview
lazy from conduit.model.names import find_near_matches, quote_text

# Exit status 2 promises that nothing was stored, which these errors cannot promise.
_UNKNOWN_OUTCOME_CODES = (ErrorCode.NODE_UNAVAILABLE, ErrorCode.INTERNAL_ERROR)


def main() -> None:
    # Python gives None for a stream that was closed, as by `2>&-`.
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if not sys.stdout:
        output.print_stderr("conduit: Its stdout is closed. To discard the output, use >/dev/null.")
        sys.exit(output.REFUSED)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:
        status = status or output.FAILED
    sys.stderr.flush()
    os._exit(status)  # Interpreter shutdown would add 10% to the time of a send.


def run(argv: list[str]) -> int:
    options = argv[: argv.index("--")] if "--" in argv else argv
    as_json = "--json" in options
    try:
        return _dispatch(argv)
    except SystemExit as exit_request:  # From --help.
        return exit_request.code if isinstance(exit_request.code, int) else 0
    except ConduitError as error:
        output.print_error(error, as_json)
        return output.FAILED if error.code in _UNKNOWN_OUTCOME_CODES else output.REFUSED
    except KeyboardInterrupt:
        output.print_error(ConduitError(ErrorCode.INTERRUPTED, "Interrupted."), as_json)
        return 130
    except BrokenPipeError:
        return output.FAILED
    except OSError as error:
        output.print_error(ConduitError(ErrorCode.OS_ERROR, f"{error}."), as_json)
        return output.FAILED
    except Exception as error:
        if os.environ.get("CONDUIT_DEBUG"):
            raise
        hint = "Please report it. CONDUIT_DEBUG=1 shows the traceback."
        cause = f"Internal error: {type(error).__name__}: {str(error)[:300]}."
        bug = ConduitError(ErrorCode.INTERNAL_ERROR, cause, hint=hint)
        output.print_error(bug, as_json)
        return output.FAILED


def _dispatch(argv: list[str]) -> int:
    name, rest = (argv[0], argv[1:]) if argv else ("--help", [])
    if name == "help" and rest and rest[0] in COMMANDS:
        build_parser(rest[0])[0].print_help()
        return output.OK
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name.startswith("-") and len(rest) > 1:  # As in `conduit --version send --to ...`.
        raise _create_unknown_command_error(name)
    if name in ("--help", "-h", "help"):
        print(format_overview())
        return output.OK
    if name in ("--version", "-V"):
        print(f"conduit {__version__}")
        return output.OK
    if name not in COMMANDS:
        raise _create_unknown_command_error(name)
    parser, command = build_parser(name)
    args = parser.parse(rest)
    return command(args)


def _create_unknown_command_error(name: str) -> ConduitError:
    if name.startswith("-"):
        hint = f"Write: conduit COMMAND {name}"
        return ConduitError(ErrorCode.USAGE, "Options go after the command.", hint=hint)
    matches = find_near_matches(name, COMMANDS)
    hint = f"Did you mean `conduit {matches[0]}`?" if matches else "See: conduit --help"
    return ConduitError(ErrorCode.USAGE, f"There is no command {quote_text(name)}.", hint=hint)
