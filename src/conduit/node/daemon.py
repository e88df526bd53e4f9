"""A node from start to stop, including its recovery from a failure of the storage or the engine."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

from conduit import __version__
from conduit.errors import ConduitError, ErrorCode, StorageError
from conduit.home import Home
from conduit.model.names import OPEN_NAMESPACE, parse_name, sanitize_name
from conduit.node import maintenance
from conduit.node.adapters import load_adapters
from conduit.node.client_connection import ClientConnection
from conduit.node.operations import load_operations
from conduit.node.runtime import Runtime
from conduit.node.supervisor import Supervisor
from conduit.platform.local_socket import start_socket_server
from conduit.platform.signals import add_stop_handler

log = logging.getLogger(__name__)

_RECOVERY_DELAY_SECONDS = 1.0
_SOCKET_CHECK_SECONDS = 2.0
_REPORT_TIMEOUT_SECONDS = 2.0


class NodeState(Enum):
    """RUNNING and RECOVERING alternate. DAMAGED lasts until the user stops the node."""

    RUNNING = auto()
    RECOVERING = auto()
    DAMAGED = auto()
    STOPPING = auto()


class Daemon:
    """Owns the socket and the supervisor, which last, and a `Runtime`, which recovery replaces."""

    def __init__(self, home: Home, drain_seconds: float) -> None:
        """After a signal, running requests have `drain_seconds` to finish."""
        self._home = home
        self._drain_seconds = drain_seconds
        self._drain_task: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._initial_name = _get_initial_name()
        self._connections: set[ClientConnection] = set()
        self._stop_requested = asyncio.Event()
        self._is_being_replaced = False
        self._supervisor = Supervisor(home, lambda: self._runtime.scheduler.schedule_step())
        self._state = NodeState.RUNNING
        self._runtime = self._create_runtime()

    async def run(self, on_ready: Callable[[], None] | None) -> bool:
        """Run until stopped. Return whether another node is to replace this one."""
        home = self._home
        self._loop.set_exception_handler(self._handle_uncaught_exception)
        Path(home.stopped).unlink(missing_ok=True)
        server = await start_socket_server(home.socket, self._create_connection)
        add_stop_handler(lambda _: self._handle_signal(), ignore_hangup=True)
        log.info("conduit %s is up as %s", __version__, self._runtime.engine.node_name)
        if on_ready:
            on_ready()
        while not self._stop_requested.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop_requested.wait(), _SOCKET_CHECK_SECONDS)
            if not (self._stop_requested.is_set() or os.path.exists(home.socket)):
                self.request_stop(True)  # No client can reach this node, so let another start.
        server.close()
        Path(home.socket).unlink(missing_ok=True)
        await self._shut_down()
        log.info("stopped")
        return self._is_being_replaced

    def request_stop(self, is_being_replaced: bool = False) -> None:
        """Unless a newer node replaces this one, ask waiting clients not to start it again."""
        self._is_being_replaced = is_being_replaced
        self._supervisor.stop_restarting()
        if not is_being_replaced:
            with suppress(OSError):
                Path(self._home.stopped).touch()
        self._stop_requested.set()

    def _handle_signal(self) -> None:
        """A second signal ends the drain."""
        if self._drain_task or not self._drain_seconds or self._state != NodeState.RUNNING:
            self.request_stop()
        else:
            self._drain_task = self._runtime.scheduler.spawn(self._drain(self._runtime))
            self._drain_task.add_done_callback(lambda _: self.request_stop(self._is_being_replaced))

    async def _drain(self, runtime: Runtime) -> None:
        """Start no more requests. Wait for the running ones, and for their replies to arrive."""
        engine, wait_until = runtime.engine, runtime.scheduler.wait_until
        engine.pause_dispatch()
        if count := runtime.handlers.count_running():
            log.info("waiting up to %g s for running requests: %d", self._drain_seconds, count)
        if not await wait_until(lambda: not runtime.handlers.count_running(), self._drain_seconds):
            log.warning(
                "stopping with requests still running: %d", runtime.handlers.count_running()
            )
        await wait_until(lambda: not engine.has_unacknowledged_items, _REPORT_TIMEOUT_SECONDS)

    def _create_connection(self) -> ClientConnection:
        connection = ClientConnection(lambda: self._runtime)
        self._connections.add(connection)
        connection.on_close.append(lambda: self._connections.discard(connection))
        return connection

    def _create_runtime(self) -> Runtime:
        runtime = Runtime(
            self._home,
            self._initial_name,
            self._supervisor,
            self._replace_runtime,
            self.request_stop,
        )
        for task in maintenance.MAINTENANCE_TASKS:
            runtime.scheduler.spawn(task(runtime))
        return runtime

    def _replace_runtime(self, error: ConduitError | None) -> None:
        """The runtime has closed, because of `error`, or with None because of a new identity."""
        for connection in list(self._connections):
            connection.abort(error)
        if self._state != NodeState.RUNNING:
            return
        if error and error.code == ErrorCode.STORE_DAMAGED:
            self._state = NodeState.DAMAGED
        else:
            self._state = NodeState.RECOVERING
            self._recovery = self._loop.create_task(self._recover(bool(error)))

    async def _recover(self, should_wait: bool) -> None:
        await self._runtime.wait_closed()
        while self._state == NodeState.RECOVERING:
            await asyncio.sleep(_RECOVERY_DELAY_SECONDS if should_wait else 0)
            should_wait = True
            if self._state == NodeState.RECOVERING:
                with suppress(StorageError):
                    self._runtime, self._state = self._create_runtime(), NodeState.RUNNING

    def _handle_uncaught_exception(
        self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]
    ) -> None:
        if isinstance(error := context.get("exception"), Exception):
            self._runtime.scheduler.handle_exception(error)
        else:
            loop.default_exception_handler(context)

    async def _shut_down(self) -> None:
        self._state = NodeState.STOPPING
        busy_keys = self._runtime.handlers.list_busy_keys()
        self._runtime.shut_down()
        await self._runtime.wait_closed()
        await self._supervisor.close(None if self._is_being_replaced else busy_keys)


async def run_daemon(
    home: Home, on_ready: Callable[[], None] | None, drain_seconds: float = 0
) -> bool:
    load_operations()
    load_adapters()
    gc.freeze()
    gc.enable()
    return await Daemon(home, drain_seconds).run(on_ready)


def _get_initial_name() -> str:
    chosen = os.environ.get("CONDUIT_NODE", "")
    try:
        name = parse_name(chosen) if chosen else sanitize_name(socket.gethostname().split(".")[0])
    except ConduitError as error:
        raise ConduitError(error.code, f"CONDUIT_NODE: {error.cause}", hint=error.hint) from None
    return f"{name}-node" if name == OPEN_NAMESPACE else name
