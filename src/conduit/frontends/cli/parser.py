"""The argument parser that every command shares."""

import argparse
import os
import sys
lazy from typing import Any, NoReturn

from conduit.errors import ConduitError, ErrorCode

_TEXT_HINT = "If that is the message's text, put -- before it."


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Formats help at a fixed width, and keeps the line breaks of descriptions."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=28, width=96)  # Measuring would import shutil.


class _StoreOnce(argparse.Action):
    """Like argparse's `store`, but refuses a repeat, which would discard the earlier value."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if option_string and not getattr(parser, "allows_repeats", False):
            given_options = vars(namespace).setdefault("given_options", set())
            if self.dest in given_options:
                parser.error(f"{option_string} is given more than once, and takes one value")
            given_options.add(self.dest)
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """Raises `ConduitError` for misuse. Call `parse`, which honours the attributes below."""

    takes_command = False
    """Whether everything after `--` is a command to run, given as `args.command`."""
    sends_message = False
    """Whether exit status 0 means that a message was stored. If so, `--help` must stand alone."""
    needs_only_text = False
    """Whether TEXT alone is a valid call. If so, a lone `--help` may be TEXT, and exits 2."""
    allows_repeats = False
    """Whether the last of a repeated option wins, as in the stored argv of a detached handler."""

    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", _HelpFormatter)
        # argparse's own `-h` would also match text such as "-hello".
        options |= {"add_help": False, "allow_abbrev": False}
        super().__init__(**options)
        self.register("action", None, _StoreOnce)
        self.register("action", "store", _StoreOnce)
        self.add_argument("--help", action="help", help="show this help, as does -h")

    def add_common_options(self) -> None:
        self.add_argument(
            "--as",
            dest="agent_name",
            metavar="NAME",
            default=os.environ.get("CONDUIT_AGENT", ""),
            help="the agent to act as (default: CONDUIT_AGENT, or the node's own agent)",
        )
        self.add_argument("--json", action="store_true", help="print one JSON value, errors too")

    def error(self, message: str) -> NoReturn:
        may_be_text = self.sends_message and message.startswith("unrecognized arguments: -")
        raise ConduitError(
            ErrorCode.USAGE,
            f"{message[0].upper()}{message[1:]}.",
            hint=f"{_TEXT_HINT + ' ' if may_be_text else ''}See: {self.prog} --help",
        )

    def parse(self, argv: list[str]) -> argparse.Namespace:
        separator_index = argv.index("--") if "--" in argv else len(argv)
        options = ["--help" if word == "-h" else word for word in argv[:separator_index]]
        remainder = argv[separator_index:]
        if self.sends_message and "--help" in options and (len(argv) > 1 or self.needs_only_text):
            if len(argv) == 1:  # A handler's stdout is its result.
                self.print_help(sys.stderr)
            help_command = self.prog.replace(" ", " help ", 1)
            raise ConduitError(
                ErrorCode.USAGE,
                "Nothing was sent, because an argument is -h or --help.",
                hint=f"{_TEXT_HINT} For help alone: {help_command}",
            )
        arguments = options if self.takes_command else options + remainder
        args, unparsed = self.parse_known_args(arguments)
        if unparsed:  # As in `reply ID --as NAME TEXT`. The intermixed parser is slower.
            args = self.parse_intermixed_args(arguments)
        args.options = options
        args.command = remainder[1:] if self.takes_command else []
        return args
