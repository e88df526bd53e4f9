"""Starting a command in its own process group, and stopping it with all of its descendants."""

import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
lazy import asyncio
lazy from typing import Any

lazy import psutil

PROCESS_TAG_VARIABLE = "CONDUIT_PROCESS_TAG"
"""An inherited variable that identifies descendants that have left the group and its tree."""

TERMINATE_TIMEOUT_SECONDS = 3.0
_POLL_INTERVAL_SECONDS = 0.01


async def start_process_group[P: asyncio.SubprocessProtocol](
    create_protocol: Callable[[], P],
    argv: Sequence[str],
    *,
    environment: Mapping[str, str],
    directory: str | None = None,
    tag: str = "",
) -> tuple[asyncio.SubprocessTransport, P]:
    """Start `argv` with three pipes, as the leader of a new session and process group."""
    return await asyncio.get_running_loop().subprocess_exec(
        create_protocol,
        *argv,
        env={**environment, PROCESS_TAG_VARIABLE: tag} if tag else environment,
        cwd=directory,
        start_new_session=True,
    )


async def start_silent_process_group(
    argv: Sequence[str], *, environment: Mapping[str, str], directory: str | None
) -> asyncio.subprocess.Process:
    """Like `start_process_group`, with a pipe only for stdin. The output is discarded."""
    return await asyncio.create_subprocess_exec(
        *argv,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.DEVNULL,
        env=environment,
        cwd=directory,
        start_new_session=True,
    )


async def terminate_process_group(pid: int, *exited: asyncio.Future[Any], tag: str = "") -> None:
    """Send SIGTERM to the group `pid` and its descendants, and SIGKILL to any that remain.

    SIGKILL follows once the futures `exited` are done, or after `TERMINATE_TIMEOUT_SECONDS`.
    """
    processes = await asyncio.to_thread(find_processes, {tag: pid})
    _send_signal(processes, signal.SIGTERM)
    await asyncio.wait(exited, timeout=TERMINATE_TIMEOUT_SECONDS)
    await asyncio.to_thread(kill_process_groups, {tag: pid}, processes, TERMINATE_TIMEOUT_SECONDS)
    await asyncio.wait(exited, timeout=TERMINATE_TIMEOUT_SECONDS)


def kill_process_groups(
    leaders: Mapping[str, int], known: Sequence[psutil.Process] = (), timeout: float | None = None
) -> None:
    """Kill `known` and what `find_processes(leaders)` finds, and block until none is running."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while known := _send_signal(find_processes(leaders, known), signal.SIGKILL):
        if deadline is not None and time.monotonic() > deadline:
            return
        time.sleep(_POLL_INTERVAL_SECONDS)


def find_processes(
    leaders: Mapping[str, int], known: Sequence[psutil.Process] = ()
) -> list[psutil.Process]:
    """Return the running processes of some commands, and their descendants, parents first.

    `leaders` maps each command's tag to its session id, or to 0 if that is not yet known. A process
    matches if it is in one of the sessions, has one of the tags, or is in `known`.
    """
    session_ids, known_processes = set(leaders.values()) - {0}, set(known)
    matches: list[psutil.Process] = []
    children: dict[int, list[psutil.Process]] = {}
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid == os.getpid() or process.status() == psutil.STATUS_ZOMBIE:
                continue
            if (
                process in known_processes
                or os.getsid(pid) in session_ids
                or _get_tag(process) in leaders
            ):
                matches.append(process)
            else:
                children.setdefault(process.ppid(), []).append(process)
    for process in matches:  # The loop also visits the children that it appends.
        matches += children.pop(process.pid, ())
    return matches


def _get_tag(process: psutil.Process) -> str | None:
    try:
        return process.environ().get(PROCESS_TAG_VARIABLE) or None
    except psutil.AccessDenied:
        return None


def _send_signal(processes: Sequence[psutil.Process], number: int) -> list[psutil.Process]:
    """Return the `processes` that accepted the signal. Another user's, as under sudo, do not."""
    signalled = []
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
            signalled.append(process)
    return signalled
