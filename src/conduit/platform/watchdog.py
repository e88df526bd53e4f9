"""Kills a handler's commands if the handler's process dies, even from SIGKILL.

The watchdog is a shell blocked on a pipe, which costs almost no memory. When the handler's process
dies, the pipe closes, and the shell executes this module. The watchdog shares the handler's locks,
so the node sees the handler as dead only after every command has exited.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
lazy import asyncio
lazy import subprocess
lazy import tempfile
lazy from typing import IO, Any

from conduit.platform import process_groups
from conduit.platform.spawning import get_module_command

_WAIT_THEN_EXECUTE = 'read -r line; exec "$@"'


class Watchdog:
    """Starts and tracks the commands of one handler. Its process starts with the first command."""

    def __init__(self, state_directory: str, lock_descriptors: Sequence[int] = ()) -> None:
        self._state_directory = state_directory
        self._lock_descriptors = lock_descriptors
        self._leaders: dict[str, int] = {}
        self._state_file: IO[bytes] | None = None
        self._process: subprocess.Popen[bytes] | None = None

    async def start_command[P: asyncio.SubprocessProtocol](
        self,
        create_protocol: Callable[[], P],
        argv: Sequence[str],
        *,
        environment: Mapping[str, str],
        directory: str | None = None,
    ) -> tuple[WatchedCommand, P]:
        """Start `argv` in its own process group, and watch it until it is released."""
        tag = os.urandom(12).hex()
        try:
            self._track(tag, 0)  # The tag covers the interval in which the pid is unknown.
            transport, protocol = await process_groups.start_process_group(
                create_protocol, argv, environment=environment, directory=directory, tag=tag
            )
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):  # asyncio has killed only the leader.
                timeout = process_groups.TERMINATE_TIMEOUT_SECONDS
                await asyncio.to_thread(process_groups.kill_process_groups, {tag: 0}, (), timeout)
            self.release(tag)
            raise
        self._track(tag, transport.get_pid())
        return WatchedCommand(self, tag, transport), protocol

    def release(self, tag: str) -> None:
        """Stop watching the command `tag`. What it left in the background keeps running."""
        self._leaders.pop(tag, None)
        self._write_state()

    def close(self) -> None:
        """Stop the watchdog. If commands are still watched, it first kills them."""
        if self._process:
            if not self._leaders:
                self._process.kill()
            self._process.communicate()
            self._process = None
        if self._state_file:
            self._state_file.close()
            self._state_file = None

    def _track(self, tag: str, pid: int) -> None:
        if self._state_file is None:
            self._state_file = tempfile.TemporaryFile(dir=self._state_directory)  # noqa: SIM115
        self._leaders[tag] = pid
        self._write_state()
        if self._process is None or self._process.poll() is not None:
            descriptor = self._state_file.fileno()
            command = get_module_command(__name__, str(descriptor))
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WAIT_THEN_EXECUTE, "conduit-watchdog", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                pass_fds=[descriptor, *self._lock_descriptors],
                start_new_session=True,
            )

    def _write_state(self) -> None:
        """Overwrite the first line in one call, so that SIGKILL cannot leave it incomplete."""
        if self._state_file:
            os.pwrite(self._state_file.fileno(), json.dumps(self._leaders).encode() + b"\n", 0)


class WatchedCommand:
    """A running command, as returned by `Watchdog.start_command`."""

    def __init__(
        self, watchdog: Watchdog, tag: str, transport: asyncio.SubprocessTransport
    ) -> None:
        self.transport = transport
        self._watchdog = watchdog
        self._tag = tag

    async def terminate(self, *exited: asyncio.Future[Any]) -> None:
        """Stop the command and all of its descendants. See `terminate_process_group`."""
        pid = self.transport.get_pid()
        await process_groups.terminate_process_group(pid, *exited, tag=self._tag)

    def close(self) -> None:
        self.transport.close()
        self._watchdog.release(self._tag)


def _kill_watched_commands(state_descriptor: int) -> None:
    with open(state_descriptor, "rb") as state_file:
        if leaders := json.loads(state_file.readline()):
            process_groups.kill_process_groups(leaders)


if __name__ == "__main__":
    _kill_watched_commands(int(sys.argv[1]))
