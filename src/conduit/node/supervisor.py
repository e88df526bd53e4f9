"""Keeps each `serve --detach` running, in one host process for all of them.

A handler holds a lock for as long as it runs. So it can outlive this node, and the next node waits
for the lock instead of starting a second one.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
lazy import argparse

import msgspec

from conduit.home import Home
from conduit.platform.locks import wait_for_lock
from conduit.platform.shared_host import HostedTask, SharedHost
from conduit.platform.spawning import get_module_command
from conduit.platform.threads import run_in_daemon_thread

log = logging.getLogger(__name__)

_INHERITED_VARIABLES = ("HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TMPDIR", "TZ")
_MAX_RESTART_DELAY_SECONDS = 30.0
_MIN_HEALTHY_SECONDS = 5.0
_CLOSE_TIMEOUT_SECONDS = 3.0
_LOG_TAIL_BYTES = 2000


class HandlerSpec(msgspec.Struct):
    """A `conduit serve` to keep running. The field names are public and persisted."""

    agent: str
    args: list[str]  # The arguments of `conduit serve`.
    stdin: str  # The schema, as JSON.
    cwd: str
    env: dict[str, str]
    is_declared: bool = False  # `apply` manages it.

    @property
    def method(self) -> str | None:
        """The one method that it serves, or None for any."""
        parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
        parser.add_argument("--method", nargs="?")
        options = list(takewhile(lambda argument: argument != "--", self.args))
        method: str | None = parser.parse_known_args(options)[0].method
        return method


class Supervisor:
    """Starts each spec's handler, and starts it again whenever it ends."""

    def __init__(self, home: Home, on_exit: Callable[[], None]) -> None:
        self._home = home
        self._on_exit = on_exit
        self.specs: dict[str, HandlerSpec] = {}
        self.exit_reasons: dict[str, str] = {}
        """The end of the log of each handler that has exited."""
        self._keys_with_work: set[str] = set()
        self._children: dict[str, HostedTask] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._is_closing = False
        environment = {
            name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ
        }
        self._host = SharedHost(
            get_module_command("conduit.frontends.cli.handler_host"),
            environment | {"CONDUIT_HOME": home.path},
            f"{home.run}/handler-host.log",
        )

    def add(self, key: str, spec: HandlerSpec) -> None:
        self.specs[key] = spec
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._supervise(key))

    def remove(self, key: str, *, terminate: bool) -> None:
        """Do not start the handler again. Use `terminate` for one that cannot be sent an event."""
        self.specs.pop(key, None)
        if terminate and (child := self._children.get(key)):
            child.terminate()

    def record_work(self, key: str) -> None:
        """The handler was given a request. So it can start, and needs no delay before a restart."""
        self._keys_with_work.add(key)

    async def wait_for_exit(self, keys: list[str], timeout: float) -> None:
        if tasks := [self._tasks[key] for key in keys if key in self._tasks]:
            await asyncio.wait(tasks, timeout=timeout)

    def stop_restarting(self) -> None:
        self._is_closing = True

    async def close(self, busy_keys: set[str] | None) -> None:
        """Wait for the idle handlers, which exit once they see the node stopped.

        Busy ones finish, and wait for the node. With None, all wait for the node that replaces it.
        """
        self.stop_restarting()
        if busy_keys is not None:
            idle_keys = [key for key in self.specs if key not in busy_keys]
            await self.wait_for_exit(idle_keys, _CLOSE_TIMEOUT_SECONDS)
            for key in idle_keys:
                self.remove(key, terminate=True)

    async def _supervise(self, key: str) -> None:
        """Run the detached handler `key`, and restart it with backoff when it exits."""
        lock_path, log_path = (f"{self._home.run}/handler-{key}.{end}" for end in ("lock", "log"))
        delay = 0.0
        try:
            while self._should_run(key):
                lock = await run_in_daemon_thread(partial(wait_for_lock, lock_path))
                started_at = time.monotonic()
                self._keys_with_work.discard(key)
                await self._run_once(key, lock, log_path)
                self._on_exit()
                if self._should_run(key):
                    log.warning("the handler of %s ended, and starts again", self.specs[key].agent)
                    ran_long = time.monotonic() - started_at >= _MIN_HEALTHY_SECONDS
                    is_healthy = ran_long or key in self._keys_with_work
                    delay = 0 if is_healthy else min(2 * delay + 0.05, _MAX_RESTART_DELAY_SECONDS)
                    await asyncio.sleep(delay)
        except OSError as error:
            self.exit_reasons[key] = str(error)
            self._on_exit()
            return
        finally:
            del self._tasks[key]
        if not self._is_closing:
            self.exit_reasons.pop(key, None)
            for path in (lock_path, log_path):
                Path(path).unlink(missing_ok=True)

    def _should_run(self, key: str) -> bool:
        return key in self.specs and not self._is_closing

    async def _run_once(self, key: str, lock: int, log_path: str) -> None:
        try:
            if not self._should_run(key):
                return
            child = self._host.start_task(
                msgspec.json.encode([key, self.specs[key]]), lock, log_path
            )
        except OSError as error:
            self.exit_reasons[key] = f"{error.strerror}: {error.filename}"
            return
        finally:
            os.close(lock)
        self._children[key] = child
        await child.wait()
        del self._children[key]
        self.exit_reasons[key] = _read_log_tail(Path(log_path))


def _read_log_tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace").strip()
    return ""
