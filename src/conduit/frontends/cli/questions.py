"""Showing a handler's question, and prompting for its answer on a terminal."""

import shlex
import sys
from argparse import Namespace
lazy from typing import Any

from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import output
from conduit.presentation.formatting import escape_control_characters, format_one_line


def can_prompt(args: Namespace) -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty() and not args.json


def format_question(question: dict[str, Any], status: dict[str, Any]) -> str:
    """Return the question of the message `status`, with the command that answers it."""
    answer = question["choices"][0] if question["choices"] else "your answer"
    command = [
        "conduit",
        "reply",
        question["request_id"],
        "--as",
        _get_caller(status),
        "--",
        answer,
    ]
    return f"{_describe(question, status)}\nTo answer: {format_one_line(shlex.join(command), 1000)}"


def prompt_and_reply(connection: Connection, status: dict[str, Any]) -> bool:
    """Read an answer to the question of `status`, and send it. Return False at the end of input."""
    question = status["question"]
    output.print_stderr(_describe(question, status))
    if (answer := _read_answer(question["choices"])) is None:
        return False
    fields = {"as": _get_caller(status), "request_id": question["request_id"], "result": answer}
    try:
        connection.call("reply", fields)
    except ConduitError as error:
        if error.code != ErrorCode.ALREADY_FINISHED:
            raise
        output.print_stderr("That question is no longer open.")
    return True


def _read_answer(choices: list[str]) -> str | None:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return None
        answer = line.strip()
        if answer and (not choices or answer in choices):
            return answer
        matches = [choice for choice in choices if choice.casefold() == answer.casefold()]
        if len(matches) == 1:
            return matches[0]
        if choices:
            output.print_stderr(f"Answer with one of: {_format_choices(choices)}")


def _describe(question: dict[str, Any], status: dict[str, Any]) -> str:
    # The indent keeps the question's text from imitating conduit's own.
    lines = [f"  {line}" for line in escape_control_characters(question["text"]).splitlines()]
    if question["choices"]:
        lines.append(f"Choices: {_format_choices(question['choices'])}")
    return "\n".join([f"{status['to']} asks:", *lines])


def _format_choices(choices: list[str]) -> str:
    return ", ".join(map(format_one_line, choices))


def _get_caller(status: dict[str, Any]) -> str:
    return str(status["from"]).partition("@")[0]
