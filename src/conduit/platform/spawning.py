"""Starting processes, and becoming a daemon.

The CLI imports this module on every run, so it defers `subprocess`. It uses no argument of
`os.posix_spawn` that a Python build may lack, such as `setsid`.
"""

import os
import sys
lazy import resource
lazy import subprocess
lazy from collections.abc import Iterable, Mapping
lazy from contextlib import suppress

_MAX_OPEN_FILES = 8192


def get_module_command(module: str, *arguments: str) -> list[str]:
    """Return the argv that runs `module` in this interpreter, ignoring the working directory."""
    return [sys.executable, "-P", "-m", module, *arguments]


def start_daemon(argv: list[str], environment: Mapping[str, str]) -> str:
    """Run a program that calls `daemonize`, and return its output once it has closed it."""
    reader, writer = os.pipe()
    with open(reader, encoding="utf-8", errors="replace") as pipe:
        try:
            pid = os.posix_spawn(
                argv[0],
                argv,
                environment,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, writer, 1),
                    (os.POSIX_SPAWN_DUP2, writer, 2),
                ],
                setsigmask=(),
            )
        finally:
            os.close(writer)
        output = pipe.read()
    try:  # noqa: SIM105
        os.waitpid(pid, 0)
    except ChildProcessError:
        pass  # The calling program ignores SIGCHLD, so the kernel has reaped the child.
    return output


def start_in_background(argv: list[str]) -> None:
    """Start a program that outlives this process, with no terminal and no standard streams."""
    null = subprocess.DEVNULL
    subprocess.Popen(argv, stdin=null, stdout=null, stderr=null, start_new_session=True)


def get_parent_pid() -> int:
    """Return the id of the parent process. It changes when that process exits."""
    return os.getppid()


def replace_process(
    argv: list[str], environment: Mapping[str, str], descriptors: Iterable[int]
) -> None:
    """Run a program in place of this one, with the same process id and with `descriptors` open."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.execve(argv[0], argv, environment)


def daemonize() -> None:
    """Continue in a new session, as a child of init, with no inherited descriptor above stderr."""
    os.setsid()
    if os.fork():
        os._exit(0)
    os.closerange(3, 4096)


def restrict_new_files() -> None:
    """Make the files that this process and its children create accessible to this user only."""
    os.umask(0o077)


def close_output() -> None:
    """Redirect stdout and stderr to the null device, which makes `start_daemon` return."""
    with open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), 1)
        os.dup2(null_device.fileno(), 2)


def raise_open_file_limit() -> None:
    """Raise the soft limit on descriptors to `_MAX_OPEN_FILES`, or as far as is permitted."""
    with suppress(ValueError, OSError):
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        target = _MAX_OPEN_FILES if hard_limit < 0 else min(hard_limit, _MAX_OPEN_FILES)
        if 0 <= soft_limit < target:
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard_limit))
