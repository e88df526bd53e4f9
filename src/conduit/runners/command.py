"""Running a command for each request, without a shell. Its stdin is the text or the params."""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from conduit.client.node_client import NodeClient
from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import TEXT_METHOD
from conduit.model.tracing import TRACEPARENT_VARIABLE
from conduit.runners.launcher import STDERR_TAIL_BYTES, CommandLauncher
from conduit.runners.results import StdoutCollector, stage_reply
from conduit.sdk.output_sender import OutputSender
from conduit.sdk.values import RetryLater, StagedReply, WorkItem

_PIPE_DRAIN_TIMEOUT_SECONDS = 1.0
_MAX_EXTRA_BYTES = 100 * 1024  # Linux limits one environment variable to 128 KiB.
_TEMPORARY_FAILURE_STATUS = 75  # EX_TEMPFAIL of sysexits.h.
_STDIN, _STDOUT, _STDERR = 0, 1, 2

type InvocationBuilder = Callable[[list[str], WorkItem], tuple[list[str], bytes]]
"""Returns the argv and the stdin for one request."""


def build_plain_invocation(argv: list[str], work: WorkItem) -> tuple[list[str], bytes]:
    text = work.decode_message().text if work.method == TEXT_METHOD else None
    return argv, msgspec.json.format(work.params, indent=-1) if text is None else text.encode()


class _CommandProtocol(asyncio.SubprocessProtocol):
    """Collects the output of one run."""

    def __init__(self, stdout: StdoutCollector, on_stderr: Callable[[bytes], None]) -> None:
        loop = asyncio.get_running_loop()
        self.stderr_tail = b""
        self.exited: asyncio.Future[None] = loop.create_future()
        self.pipes_closed: asyncio.Future[None] = loop.create_future()
        self.stdout_failed: asyncio.Future[ConduitError] = loop.create_future()
        self._stdout = stdout
        self._open_pipes = {_STDOUT, _STDERR}
        self._on_stderr = on_stderr

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDERR:
            self.stderr_tail = (self.stderr_tail + data)[-STDERR_TAIL_BYTES:]
            self._on_stderr(data)
        elif not self.stdout_failed.done():
            try:
                self._stdout.append(data)
            except ConduitError as error:
                self.stdout_failed.set_result(error)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open_pipes.discard(fd)
        if not self._open_pipes and not self.pipes_closed.done():
            self.pipes_closed.set_result(None)

    def process_exited(self) -> None:
        self.exited.set_result(None)


class CommandRunner:
    """The handler of `conduit serve NAME -- CMD`. `worker_token` is that of its `WorkerLock`."""

    def __init__(
        self,
        launcher: CommandLauncher,
        client: NodeClient,
        worker_token: str,
        *,
        build_invocation: InvocationBuilder = build_plain_invocation,
        echo_stderr: bool = False,
        streams: bool = False,
    ) -> None:
        self._launcher = launcher
        self._client = client
        self._home = client.home
        self._streams = streams
        # The node does not sweep a directory with this prefix while the worker's lock is held.
        self._scratch_prefix = f"work-{worker_token}-"
        self._build_invocation = build_invocation
        self._echo_stderr = echo_stderr

    async def handle(self, work: WorkItem) -> Any:
        """Run the command for `work`, and return its output and files as the result."""
        scratch_directory = Path(
            tempfile.mkdtemp(dir=self._home.files, prefix=self._scratch_prefix)
        )
        reply_directory = scratch_directory / "reply"
        keeps_output = False
        try:
            reply_directory.mkdir()
            async with OutputSender(self._client, work) as output:
                on_text = output.append if self._streams else None
                with StdoutCollector(scratch_directory / "stdout", on_text) as stdout:
                    await self._run_command(work, scratch_directory, stdout)
                    result = stdout.finish()
            if stdout.is_binary or (reply_directory.is_dir() and os.listdir(reply_directory)):
                try:
                    bundle = await asyncio.to_thread(stage_reply, self._home, scratch_directory)
                except ConduitError as error:
                    keeps_output = True
                    stdout.save()
                    raise ConduitError(
                        error.code,
                        f"The command succeeded, but its files cannot be sent. {error.message}",
                        hint=f"Its output is in {scratch_directory} until the handler stops.",
                    ) from None
                return StagedReply(result, bundle)
            return result
        finally:
            if not keeps_output:
                _delete_directory(scratch_directory)

    def _record_stderr(self, work: WorkItem, data: bytes) -> None:
        self._launcher.log.append(f"request {work.request_id} from {work.sender}", data)
        if self._echo_stderr:  # It may repeat a peer's text, so drop control characters.
            text = data.decode(errors="replace")
            sys.stderr.write("".join(c for c in text if c.isprintable() or c in "\n\t"))

    def _get_variables(self, work: WorkItem, scratch_directory: Path) -> dict[str, str]:
        if work.attachments:
            attachment_directory = Path(work.attachments[0].path).parent
        else:
            attachment_directory = scratch_directory / "attachments"
            attachment_directory.mkdir()
        extra = {"CONDUIT_EXTRA": _encode_extra(work.extra)} if work.extra else {}
        if work.traceparent:
            extra[TRACEPARENT_VARIABLE] = work.traceparent
        return extra | {
            "CONDUIT_HOME": self._home.path,
            "CONDUIT_AGENT": work.to.partition("@")[0],
            "CONDUIT_FROM": work.sender,
            "CONDUIT_METHOD": work.method,
            "CONDUIT_REQUEST_ID": work.request_id,
            "CONDUIT_ROOM": work.room or "",
            "CONDUIT_VERIFIED": "true" if work.verified else "false",
            "CONDUIT_ATTACHMENTS": str(attachment_directory),
            "CONDUIT_REPLY_DIR": str(scratch_directory / "reply"),
        }

    async def _run_command(
        self, work: WorkItem, scratch_directory: Path, stdout: StdoutCollector
    ) -> None:
        """Run the command until it exits, collecting its output in `stdout`."""
        argv, stdin = self._build_invocation(self._launcher.argv, work)
        command, protocol = await self._launcher.start(
            lambda: _CommandProtocol(stdout, partial(self._record_stderr, work)),
            self._get_variables(work, scratch_directory),
            argv,
        )
        try:
            pipe: Any = command.transport.get_pipe_transport(_STDIN)
            if not pipe.is_closing():  # The command may have exited already.
                pipe.write(stdin)
                pipe.close()
            endings: list[asyncio.Future[Any]] = [protocol.exited, protocol.stdout_failed]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if protocol.exited.done() and not protocol.pipes_closed.done():
                # A background child may keep the pipes open indefinitely.
                await asyncio.wait([protocol.pipes_closed], timeout=_PIPE_DRAIN_TIMEOUT_SECONDS)
        finally:
            if not protocol.exited.done():
                await command.terminate(protocol.exited, protocol.pipes_closed)
            command.close()
        if protocol.stdout_failed.done():
            raise protocol.stdout_failed.result()
        if status := command.transport.get_returncode():
            ending = f"exited with status {status}" if status > 0 else f"died of signal {-status}"
            stderr_tail = protocol.stderr_tail.decode(errors="replace").strip()
            detail = f": {stderr_tail}" if stderr_tail else "."
            if status == _TEMPORARY_FAILURE_STATUS:
                raise RetryLater(message=f"The handler {ending}{detail}")
            raise ConduitError(ErrorCode.HANDLER_FAILED, f"The handler {ending}{detail}")


def _encode_extra(extra: dict[str, Any]) -> str:
    """Return `extra` as the value of CONDUIT_EXTRA."""
    text = msgspec.json.encode(extra)
    if len(text) > _MAX_EXTRA_BYTES:
        cause = f"The message's `extra` is {len(text):,} bytes, and a command takes 100 KiB."
        raise ConduitError(ErrorCode.TOO_LARGE, cause, hint="Put the data in the params.")
    return text.decode()


def _delete_directory(scratch_directory: Path) -> None:
    """Delete a scratch directory. One with content goes to a thread, since it may be large."""
    try:
        for name in os.listdir(scratch_directory):
            os.rmdir(scratch_directory / name)
        os.rmdir(scratch_directory)
    except OSError:
        # Not awaited, so that a cancellation cannot discard a finished result.
        asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, scratch_directory, True)
