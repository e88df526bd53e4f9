"""Waiting for several messages at once, as `wait ID...` and `retry ID...` do."""

import asyncio
import sys
from argparse import Namespace
from typing import Any

import msgspec

from conduit.api.requests import WaitCall
from conduit.client.connection import Connection
from conduit.client.node_client import NodeClient
from conduit.frontends.cli import output, questions, waiting
from conduit.frontends.cli.progress_display import StatusLine, format_bar
from conduit.model import states
from conduit.platform.signals import raise_on_interrupt
from conduit.presentation.formatting import describe_status, format_outcome

type JsonObject = dict[str, Any]


def wait_for_all(args: Namespace, request_ids: list[str]) -> int:
    """Wait for every message, print the statuses in order, and return the exit status."""
    waiting.prepare_output_directory(args)
    return asyncio.run(_Gatherer(args, request_ids).run())


def print_statuses(args: Namespace, statuses: list[JsonObject]) -> int:
    """Print `statuses`, which may include refusals, and return the exit status for them all."""
    if args.json:
        output.print_json(statuses)
    else:
        for status in statuses:
            output.print_text(f"{status['request_id']} {_describe(args, status)}")
    exit_statuses = {
        output.get_exit_status(status) if "state" in status else output.REFUSED
        for status in statuses
    }
    if len(exit_statuses) > 1 and exit_statuses & {output.FAILED, output.REFUSED}:
        return output.FAILED
    return max(exit_statuses)


def _describe(args: Namespace, status: JsonObject) -> str:
    if "state" not in status:
        return f"refused ({status['error']['code']}): {status['error']['message']}"
    if status.get("question"):
        return f"{describe_status(status)}\n{waiting.format_next_step(args, status)}"
    if args.until != states.ANSWERED or status["state"] not in states.TERMINAL_STATES:
        return describe_status(status)
    # The indent keeps one answer's text from imitating the start of another.
    lines = format_outcome(status).splitlines()
    return "\n  ".join([*lines, *(f"attached: {file['path']}" for file in status["attachments"])])


class _Gatherer:
    """The waits are concurrent, since one job can be queued behind another that has a question."""

    def __init__(self, args: Namespace, request_ids: list[str]) -> None:
        self._args = args
        self._request_ids = request_ids
        self._client = NodeClient(exact_numbers=True)
        self._line = StatusLine() if sys.stderr.isatty() and not args.json else None
        self._statuses: dict[str, JsonObject] = {}
        self._leased_row_ids: list[int] = []

    async def run(self) -> int:
        async with self._client:
            request_ids = list(dict.fromkeys(self._request_ids))
            try:
                await self._wait_until_done(request_ids)
            except asyncio.CancelledError:  # Ctrl-C ends the wait, and the states are reported.
                pass
            finally:
                if self._line:
                    self._line.clear()
            unfinished = [id for id in request_ids if id not in self._statuses]
            for status in await asyncio.gather(*(self._wait(id, 0) for id in unfinished)):
                self._statuses[status["request_id"]] = status
            for status in self._statuses.values():
                waiting.export_attachments(self._args, status)
            exit_status = print_statuses(self._args, [self._statuses[i] for i in self._request_ids])
            self._client.ack_leases(self._leased_row_ids)
            return exit_status

    async def _wait_until_done(self, request_ids: list[str]) -> None:
        """Return early if there is a question that cannot be answered here."""
        finished: asyncio.Queue[asyncio.Task[JsonObject]] = asyncio.Queue()
        tasks: list[asyncio.Task[JsonObject]] = []
        timeout = self._args.timeout

        def start_waiting(request_id: str, after_question: str = "") -> None:
            tasks.append(asyncio.create_task(self._wait(request_id, timeout, after_question)))
            tasks[-1].add_done_callback(finished.put_nowait)

        try:
            for request_id in request_ids:
                start_waiting(request_id)
            while (done_count := len(self._statuses)) < len(request_ids):
                if self._line:
                    bar = format_bar(done_count, len(request_ids))
                    self._line.show(f"{bar} {done_count:,} of {len(request_ids):,}")
                status = (await finished.get()).result()
                if not status.get("question"):
                    self._statuses[status["request_id"]] = status
                elif self._answer_question(status):
                    start_waiting(status["request_id"], status["question"]["request_id"])
                else:
                    return
        finally:
            for task in tasks:
                self._client.abandon(task)

    def _answer_question(self, status: JsonObject) -> bool:
        if not questions.can_prompt(self._args):
            return False
        if self._line:
            self._line.clear()
        # asyncio's handler of Ctrl-C would not interrupt the prompt.
        try:
            with raise_on_interrupt(), Connection() as connection:
                return questions.prompt_and_reply(connection, status)
        except KeyboardInterrupt:
            return False

    async def _wait(self, request_id: str, timeout: float | None, after_question: str = "") -> Any:
        fields = waiting.get_wait_fields(self._args) | {
            "request_id": request_id,
            "timeout": timeout,
        }
        request = msgspec.convert(fields | {"after_question": after_question}, WaitCall)
        status = await self._client.call_json(request)
        self._leased_row_ids += status.pop("leased", ())
        return status
