"""Running many long-lived tasks in one child process, which saves an interpreter for each.

A `HostedTask` behaves like a process: it has a lock and a log, it can be terminated and awaited,
and it outlives its parent. The parent passes each task's descriptors over the host's stdin, which
is a socket. One of them is a control socket: a byte on it requests termination, and the host closes
it when the task has ended. The host exits once its stdin is closed and no task remains.
"""

import asyncio
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple
lazy import tempfile

_DESCRIPTORS_PER_TASK = 4


class HostedTask:
    """The parent's handle on one task."""

    def __init__(self, control: socket.socket, on_exit: Callable[[], None]) -> None:
        self._control = control
        self._on_exit = on_exit

    def terminate(self) -> None:
        """Cancel the task, as SIGTERM would a process."""
        with suppress(OSError):
            self._control.send(b"\0")

    async def wait(self) -> None:
        """Wait until the task has ended, or its host has died. Call this exactly once."""
        try:
            with suppress(ConnectionError):
                await asyncio.get_running_loop().sock_recv(self._control, 1)
        finally:
            self._control.close()
            self._on_exit()


class SharedHost:
    """The parent's side. It starts the host `argv` with the first task, and again after a crash."""

    def __init__(self, argv: Sequence[str], environment: Mapping[str, str], log_path: str) -> None:
        self._argv = argv
        self._environment = environment
        self._log_path = log_path
        self._channel: socket.socket | None = None
        self._task_count = 0

    def start_task(self, spec: bytes, lock_descriptor: int, log_path: str) -> HostedTask:
        """Start a task that receives `spec`, and shares the lock until it ends. Raises OSError."""
        with (
            ExitStack() as cleanup,
            tempfile.TemporaryFile(dir=os.path.dirname(log_path)) as spec_file,
            open(log_path, "wb") as log_file,
        ):
            spec_file.write(spec)
            spec_file.seek(0)
            control, host_control = socket.socketpair()
            cleanup.enter_context(control)
            with host_control:
                control.setblocking(False)
                files = [host_control.fileno(), spec_file.fileno(), log_file.fileno()]
                self._send_descriptors([*files, lock_descriptor])
            cleanup.pop_all()
        self._task_count += 1
        return HostedTask(control, self._handle_task_exit)

    def _send_descriptors(self, descriptors: list[int]) -> None:
        if self._channel:
            try:
                socket.send_fds(self._channel, [b"\0"], descriptors)
                return
            except ConnectionError, BlockingIOError:  # The host has died, or is not reading.
                self._close_channel()
        self._channel = self._start_host()
        socket.send_fds(self._channel, [b"\0"], descriptors)

    def _start_host(self) -> socket.socket:
        channel, host_channel = socket.socketpair()
        with ExitStack() as cleanup, host_channel, open(self._log_path, "wb") as log_file:
            cleanup.enter_context(channel)
            process = subprocess.Popen(
                self._argv,
                stdin=host_channel.fileno(),
                stdout=log_file,
                stderr=log_file,
                env=self._environment,
                cwd="/",
                start_new_session=True,
                umask=0o022,
            )
            cleanup.pop_all()
        threading.Thread(target=process.wait, daemon=True).start()  # Reaps it.
        channel.setblocking(False)
        return channel

    def _handle_task_exit(self) -> None:
        self._task_count -= 1
        if not self._task_count:
            self._close_channel()

    def _close_channel(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None


class TaskResources(NamedTuple):
    """What a task receives in the host. The descriptors are closed when the task ends."""

    spec: bytes
    log_descriptor: int
    lock_descriptor: int


type TaskFunction = Callable[[TaskResources], Coroutine[Any, Any, None]]


class TaskHost:
    """The host's side. It calls `run_task`, which must not raise, for each task."""

    def __init__(self, run_task: TaskFunction) -> None:
        self._run_task = run_task
        self._loop = asyncio.get_running_loop()
        self._channel = socket.socket(fileno=0)
        self._tasks: set[asyncio.Task[None]] = set()
        self._channel_closed = asyncio.Event()

    async def run(self) -> None:
        self._loop.add_reader(self._channel, self._receive_task)
        await self._channel_closed.wait()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def stop(self) -> None:
        """Cancel every task, and accept no more."""
        self._close_channel()
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()

    def _receive_task(self) -> None:
        """Start the task whose file descriptors have arrived on the channel."""
        data, descriptors, _, _ = socket.recv_fds(self._channel, 1, _DESCRIPTORS_PER_TASK)
        if not data or len(descriptors) < _DESCRIPTORS_PER_TASK:
            # At the limit on descriptors, the parent starts another host for further tasks.
            for descriptor in descriptors:
                os.close(descriptor)
            self._close_channel()
            return
        control, spec_descriptor, log_descriptor, lock_descriptor = descriptors
        with open(spec_descriptor, "rb") as spec_file:
            resources = TaskResources(spec_file.read(), log_descriptor, lock_descriptor)
        task = self._loop.create_task(self._run_task(resources))
        self._tasks.add(task)

        def read_control() -> None:
            self._loop.remove_reader(control)
            with suppress(ConnectionError):
                if os.read(control, 1):  # End of file means only that the parent has exited.
                    task.cancel()

        def release_resources(_: object) -> None:
            self._tasks.discard(task)
            self._loop.remove_reader(control)
            for descriptor in (log_descriptor, lock_descriptor, control):
                os.close(descriptor)

        self._loop.add_reader(control, read_control)
        task.add_done_callback(release_resources)

    def _close_channel(self) -> None:
        if not self._channel_closed.is_set():
            self._channel_closed.set()
            self._loop.remove_reader(self._channel)
            with open(os.devnull, "rb") as null_device:  # Descriptor 0 must not be reused.
                os.dup2(null_device.fileno(), self._channel.detach())
