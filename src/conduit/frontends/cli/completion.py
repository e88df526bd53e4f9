"""Shell completion, made by shtab from the same parsers that the commands use."""

import argparse

import shtab

from conduit.frontends.cli import output
from conduit.frontends.cli.commands import SECTIONS, build_parser
from conduit.frontends.cli.parser import Parser


def configure_completion(parser: Parser) -> None:
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS)


def run_completion(args: argparse.Namespace) -> int:
    """Print the completion script for a shell.

    Example, for ~/.bashrc:
      eval "$(conduit completion bash)"
    """
    root = argparse.ArgumentParser(prog="conduit")
    commands = root.add_subparsers()
    for rows in SECTIONS.values():
        for name, _, summary in rows:
            parents = [build_parser(name)[0]]
            commands.add_parser(name, help=summary or name, parents=parents, add_help=False)
    script = shtab.complete(root, args.shell)
    return output.print_result(args, {"script": script}, script)
