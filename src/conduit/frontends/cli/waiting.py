"""Waiting for one message: live output, questions, and printing the outcome."""

import os
import sys
lazy import shlex
lazy from argparse import Namespace
lazy from typing import Any

from conduit.client.connection import Connection
from conduit.client.streamed_output import StreamedOutput
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import output
from conduit.frontends.cli.agent_name import warn_of_near_match
from conduit.model import states
from conduit.presentation.formatting import (
    describe_status,
    escape_control_characters,
    format_outcome,
    format_value,
)
lazy from conduit.client.output_directory import copy_to_directory, create_output_directory
lazy from conduit.frontends.cli import questions
lazy from conduit.frontends.cli.progress_display import StatusLine, call_with_attachments


def get_wait_fields(args: Namespace) -> dict[str, Any]:
    """Return the fields that say what to wait for. An option that was not given is omitted."""
    return {
        "as": args.agent_name,
        "timeout": args.timeout,
        "collect": args.until == states.ANSWERED,
        "parent": os.environ.get("CONDUIT_REQUEST_ID", ""),
    } | ({"until": args.until} if args.until else {})


def prepare_output_directory(args: Namespace) -> None:
    if directory := getattr(args, "output_directory", None):
        if args.until != states.ANSWERED:
            cause = "--output-directory is for an answer's files."
            raise ConduitError(ErrorCode.USAGE, cause, hint="Use `ask`, or add --until answered.")
        create_output_directory(directory)


def export_attachments(args: Namespace, status: dict[str, Any]) -> None:
    """Copy the answer's files to `--output-directory`, and put their new paths in `status`."""
    if directory := getattr(args, "output_directory", None):
        for file in status.get("attachments", ()):
            file["path"] = copy_to_directory(file["path"], directory)


def format_next_step(args: Namespace, status: dict[str, Any]) -> str:
    """Return the commands that continue with a message that is still in progress."""
    as_option = ["--as", args.agent_name] if args.agent_name else []
    wait_command = shlex.join(["conduit", "wait", status["request_id"], *as_option])
    if question := status.get("question"):
        return f"{questions.format_question(question, status)}\nThen continue: {wait_command}"
    return f"It is stored, so do not send it again. To follow it: {wait_command}"


class _OutputError(Exception):
    """Carries an OSError of stdout through `Connection.call`, which would take it for an outage."""


class MessageWaiter:
    """Makes one `send`, `retry` or `wait` call for a command, and prints its outcome."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._connection = Connection()
        self._connection.on_event = self._handle_event
        self._line = StatusLine() if sys.stderr.isatty() and not args.json else None
        self._output = StreamedOutput()
        self._withheld_text = ""
        self._is_at_line_start = True
        self._was_output_restarted = False
        self._should_report_queued = False

    def run(self, operation: str, fields: dict[str, Any]) -> int:
        """Return the exit status."""
        prepare_output_directory(self._args)
        if operation == "send":
            warn_of_near_match(self._args, self._connection)
        streams = self._args.until == states.ANSWERED and not self._args.json
        # With no status line, a job could wait for a worker until the timeout, and never say so.
        is_pool = fields.get("to", "").strip().lower().startswith("any:")
        self._should_report_queued = is_pool and streams and not self._line
        follows = self._line is not None or self._should_report_queued
        live_fields = {"stream": streams, "follow": follows}
        wait_fields = get_wait_fields(self._args)
        wait_fields["request_id"] = fields.get("new_id") or fields["request_id"]
        try:
            status = self._call(
                operation, fields | live_fields, getattr(self._args, "attach", None)
            )
            while status.get("question") and questions.can_prompt(self._args):
                self._end_line()
                if not questions.prompt_and_reply(self._connection, status):
                    break
                live_fields["after_question"] = status["question"]["request_id"]
                live_fields["cursor"] = self._output.cursor
                status = self._call("wait", wait_fields | live_fields)
        except KeyboardInterrupt as interrupt:
            # Ctrl-C ends the wait and not the message, so report the message's state.
            until = {"until": self._args.until or states.DELIVERED}
            try:
                status = self._connection.call("wait", wait_fields | until | {"timeout": 0})
            except ConduitError as error:
                if error.code == ErrorCode.UNKNOWN_MESSAGE:  # The send had not been stored yet.
                    raise interrupt from None
                raise
            if status["ok"] and fields.get("pinned"):
                raise  # It may be an earlier message with this --id, so 0 could be false.
        return self._print_status(status)

    def _call(self, operation: str, fields: dict[str, Any], paths: list[str] | None = None) -> Any:
        try:
            if paths:
                return call_with_attachments(self._connection, operation, fields, paths, self._line)
            return self._connection.call(operation, fields)
        except _OutputError as error:
            raise error.args[0] from None
        finally:
            self._clear_status_line()

    def _handle_event(self, name: str, data: dict[str, Any]) -> None:
        if name == "output":
            try:
                if self._output.is_empty and self._args.subcommand == "wait":
                    self._print_attribution()
                self._print_output(*self._output.add_event(data))
            except OSError as error:
                raise _OutputError(error) from None
        elif self._line and (self._is_at_line_start or not sys.stdout.isatty()):
            self._line.show_event(name, data)
        elif name == "status" and self._should_report_queued:
            self._should_report_queued = False
            if data["to"] == data["pool"] and data["state"] == states.QUEUED:
                output.print_stderr(f"conduit: {data['request_id']} {describe_status(data)}")

    def _print_attribution(self) -> None:
        """Start the streamed answer as `wait` starts any other, with who it is from."""
        with Connection() as connection:
            fields = {"as": self._args.agent_name, "request_id": self._args.ids[0]}
            status = connection.call("status", fields)
        empty_answer = status | {"state": states.ANSWERED, "result": "", "error": None}
        self._print_output(format_outcome(empty_answer), False)

    def _print_output(self, text: str, is_restart: bool) -> None:
        self._clear_status_line()
        if is_restart:
            self._end_line()
            self._was_output_restarted = True
            output.print_stderr("conduit: The handler was run again, and its output restarts here.")
        text = self._withheld_text + text
        self._withheld_text = "\r" if text.endswith("\r") else ""  # It may be half of a CRLF.
        if text := escape_control_characters(text.removesuffix("\r")):
            print(text, end="", flush=True)
            self._is_at_line_start = text.endswith("\n")

    def _end_line(self) -> None:
        if self._withheld_text or not self._is_at_line_start:
            print(flush=True)
        self._withheld_text, self._is_at_line_start = "", True

    def _clear_status_line(self) -> None:
        if self._line:
            self._line.clear()

    def _print_status(self, status: dict[str, Any]) -> int:
        """Print the final `status` of a wait, and return the exit status for it."""
        args, leased = self._args, status.pop("leased", None)
        exit_status = output.get_exit_status(status)
        export_attachments(args, status)
        if not self._output.is_empty:
            self._print_output(*self._output.add_result(status["result"]))
            self._end_line()
        if args.json:
            output.print_json(status)
        elif status["ok"] and args.until == states.ANSWERED:
            if self._was_output_restarted and not sys.stdout.isatty():
                # The reader has already consumed text that is not part of the answer.
                command = shlex.join(["conduit", "wait", status["request_id"]])
                output.print_stderr(f"conduit: It was answered. For the answer alone: {command}")
                return output.FAILED
            self._print_answer(status)
            if not (self._output.is_empty or isinstance(status["result"], str)):
                output.print_stderr("conduit: The streamed text is not the whole answer.")
                exit_status = exit_status if sys.stdout.isatty() else output.FAILED
        elif args.subcommand == "wait" and exit_status == output.FAILED:
            output.print_text(format_outcome(status))
        else:
            text = f"{status['request_id']} {describe_status(status)}"
            if exit_status == output.PENDING:
                text += f"\n{format_next_step(args, status)}"
            is_error = not status["ok"] and (args.subcommand == "ask" or not self._output.is_empty)
            output.print_text(text, sys.stderr if is_error else sys.stdout)
        self._connection.ack_leases(leased)
        return exit_status

    def _print_answer(self, status: dict[str, Any]) -> None:
        if self._output.is_empty or not isinstance(status["result"], str):
            result = format_value(status["result"], 2 if sys.stdout.isatty() else None)
            output.print_text(format_outcome(status) if self._args.subcommand == "wait" else result)
        for file in status["attachments"]:
            output.print_stderr(f"attached: {file['path']}")
