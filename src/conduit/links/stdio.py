"""The link over the stdin and stdout of a command that runs `conduit link`, such as ssh."""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.links.base import MAX_BUFFERED_BYTES, MAX_INCOMING_BYTES, Link, LinkEvents
from conduit.links.retry import Reconnector
from conduit.platform.local_socket import connect_socket
from conduit.platform.process_groups import start_process_group, terminate_process_group

GREETING_PREFIX = b"conduit-link/1 "
GREETING_TIMEOUT_SECONDS = 20.0

_MAX_BANNER_BYTES = 256 * limits.KIB
_STDERR_TAIL_BYTES = 4096
_LENGTH_PREFIX_BYTES = 4
_EXIT_GRACE_SECONDS = 0.5

# A pattern for stderr, with its error code and hint. The first match wins.
_STDERR_PATTERNS = (
    (
        r"IDENTIFICATION HAS CHANGED|Host key for .* has changed",
        ErrorCode.SSH_HOST_KEY,
        "The host's key has changed. If you expected that, remove the old one with ssh-keygen -R.",
    ),
    (
        r"Host key verification failed",
        ErrorCode.SSH_HOST_KEY,
        "The host's key is not known yet. Log in once with ssh to check and accept it.",
    ),
    (
        r"Permission denied \(|Too many authentication failures|(?i:password|passphrase)",
        ErrorCode.SSH_REFUSED,
        "The login was refused or requires a password, which a background link cannot enter. "
        "Set up a key with ssh-copy-id, or load yours with ssh-add.",
    ),
    (
        r"conduit\W*(command )?not found|conduit: No such file|not found: conduit",
        ErrorCode.CONDUIT_MISSING,
        "conduit was not found on the remote side. Install it there, or give its path, "
        "as in ssh://HOST/path/to/conduit.",
    ),
)


class StreamTransport:
    """Frames on a byte stream, each prefixed with its length as four big-endian bytes."""

    shared = False
    max_frame = limits.FRAME_BYTES

    def __init__(
        self,
        write: Callable[[bytes], None],
        get_buffered_size: Callable[[], int],
        on_frame: Callable[[bytes], None],
    ) -> None:
        self._write = write
        self._get_buffered_size = get_buffered_size
        self._on_frame = on_frame
        self._buffer = bytearray()

    def send(self, to: str, frame: bytes, accepted: Callable[[], None] | None = None) -> None:
        # uvloop raises RuntimeError if the stream has closed and its owner is not yet notified.
        with contextlib.suppress(OSError, RuntimeError):
            if self._get_buffered_size() < MAX_BUFFERED_BYTES:
                self._write(len(frame).to_bytes(_LENGTH_PREFIX_BYTES) + frame)

    def feed(self, data: bytes) -> None:
        """Append `data` from the stream, and call `on_frame` for each complete frame."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH_PREFIX_BYTES:
            size = int.from_bytes(buffer[:_LENGTH_PREFIX_BYTES])
            if size > MAX_INCOMING_BYTES:
                raise ConduitError(
                    ErrorCode.BAD_STREAM,
                    "The link received bytes that are not a frame.",
                    hint="Make sure that its command has no terminal (no -t), and that nothing "
                    "else writes to its stdout.",
                )
            end = _LENGTH_PREFIX_BYTES + size
            if len(buffer) < end:
                return
            frame = buffer[_LENGTH_PREFIX_BYTES:end].take_bytes()
            del buffer[:end]
            self._on_frame(frame)


class CommandLink(Link):
    """Runs `argv`, and runs it again whenever it exits. `greeting` is the remote node's."""

    kind = "command"

    def __init__(
        self,
        events: LinkEvents,
        argv: Sequence[str],
        env: Mapping[str, str] | None,
        cwd: str | None,
        label: str,
    ) -> None:
        super().__init__(label, events)
        self.greeting: dict[str, Any] = {}
        self._argv = argv
        self._stored_environment = env or {}
        self._directory = cwd
        self._reconnector = Reconnector()

    async def run(self) -> None:
        await self._reconnector.run(self._run_command, self.set_status)

    def handle_resume(self) -> None:
        self._reconnector.handle_resume()

    def handle_greeting(self, greeting: dict[str, Any], transport: StreamTransport) -> None:
        self.greeting = greeting
        self.set_status(None)
        self.events.opened(self, transport)

    async def _run_command(self) -> None:
        process = await self._start_process()
        try:
            await asyncio.wait([process.ready_or_closed], timeout=GREETING_TIMEOUT_SECONDS)
            if not process.ready_or_closed.done():
                raise process.diagnose(f"did not reach conduit in {GREETING_TIMEOUT_SECONDS:g} s")
            self._reconnector.mark_connected()
            await process.closed.wait()
        finally:
            self.up = False
            await process.stop()
        raise process.stream_error or process.diagnose(f"ended with status {process.exit_status}")

    def _build_environment(self) -> dict[str, str]:
        """Stored variables override the node's, except the socket of an ssh agent that exited."""
        stored = dict(self._stored_environment)
        if "SSH_AUTH_SOCK" in stored:
            try:
                connect_socket(stored["SSH_AUTH_SOCK"]).close()
            except OSError:
                del stored["SSH_AUTH_SOCK"]
        return os.environ | stored

    async def _start_process(self) -> _LinkProcess:
        # The directory matters only to relative paths, so its removal must not stop the link.
        directory = self._directory if self._directory and os.path.isdir(self._directory) else None
        try:
            # The new session has no terminal, so the command cannot prompt.
            _, process = await start_process_group(
                lambda: _LinkProcess(self),
                self._argv,
                environment=self._build_environment(),
                directory=directory,
            )
        except OSError as error:
            raise ConduitError(
                ErrorCode.COMMAND_FAILED,
                f"Cannot run {self._argv[0]} ({error.strerror}).",
                hint="Install it, or give its path.",
            ) from None
        return process


class _LinkProcess(asyncio.SubprocessProtocol):
    """One execution of a link's command."""

    def __init__(self, link: CommandLink) -> None:
        self._loop = asyncio.get_running_loop()
        self.ready_or_closed: asyncio.Future[None] = self._loop.create_future()
        self.closed = asyncio.Event()
        self.stream_error: ConduitError | None = None
        self.exit_status: int | None = None
        self._link = link
        self._exited: asyncio.Future[None] = self._loop.create_future()
        self._stderr_closed: asyncio.Future[None] = self._loop.create_future()
        self._transport: StreamTransport | None = None
        self._banner = bytearray()
        self._stderr_tail = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]
        elif not self.closed.is_set():
            try:
                if self._transport:
                    self._transport.feed(data)
                else:
                    self._read_greeting(data)
            except ConduitError as error:
                self.stream_error = error
                self._mark_closed()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._mark_closed()
        elif fd == 2:
            self._stderr_closed.set_result(None)

    def process_exited(self) -> None:
        self.exit_status = self._process.get_returncode()
        self._exited.set_result(None)
        # Output may still be in the pipe, and a descendant may keep stdout open indefinitely.
        self._loop.call_later(_EXIT_GRACE_SECONDS, self._mark_closed)

    async def stop(self) -> None:
        """Close stdin, which flushes it and normally ends the command, then terminate it."""
        self._mark_closed()
        try:
            if self._transport:
                self._link.events.closed(self._transport)
            self._stdin.close()
            await asyncio.wait([self._exited, self._stderr_closed], timeout=_EXIT_GRACE_SECONDS)
        finally:
            if not (self._exited.done() and self._stderr_closed.done()):
                await terminate_process_group(self._process.get_pid(), self._exited)
            self._process.close()

    def diagnose(self, outcome: str) -> ConduitError:
        """Return the error for `outcome`, with a hint that is chosen from the command's output."""
        output = self._stderr_tail.strip() or bytes(self._banner[-_STDERR_TAIL_BYTES:])
        text = output.decode(errors="replace").strip()
        last_line = "".join(c if c.isprintable() else " " for c in text.split("\n")[-1])[-300:]
        cause = f"{self._link.label} {outcome}" + (f" ({last_line})." if last_line else ".")
        if self._transport:
            return ConduitError(ErrorCode.LINK_LOST, f"{cause} It will be run again.")
        for pattern, code, hint in _STDERR_PATTERNS:
            # Earlier lines may be a login banner that mentions passwords.
            if re.search(pattern, text if code == ErrorCode.SSH_HOST_KEY else last_line):
                return ConduitError(code, cause, hint=hint)
        hint = "Check that the command runs `conduit link` on the remote side, with no prompt."
        return ConduitError(ErrorCode.COMMAND_FAILED, cause, hint=hint)

    def _read_greeting(self, data: bytes) -> None:
        self._banner += data
        line, newline, remainder = self._banner.partition(GREETING_PREFIX)[2].partition(b"\n")
        if not newline:
            if len(self._banner) > _MAX_BANNER_BYTES:
                raise self.diagnose("printed too much output before conduit's greeting")
            return
        try:
            greeting = json.loads(line)
        except ValueError, RecursionError:
            greeting = None
        if not isinstance(greeting, dict):
            raise self.diagnose("sent a malformed greeting")
        events = self._link.events
        transport = self._transport = StreamTransport(
            self._stdin.write,
            self._stdin.get_write_buffer_size,
            lambda frame: events.received(transport, frame),
        )
        self._banner.clear()
        self.ready_or_closed.set_result(None)
        self._link.handle_greeting(greeting, transport)
        transport.feed(bytes(remainder))

    def _mark_closed(self) -> None:
        self.closed.set()
        if not self.ready_or_closed.done():
            self.ready_or_closed.set_result(None)
