"""Everything that depends on one engine. After a failure, the daemon replaces it whole."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from conduit.errors import ConduitError, ErrorCode, StorageError
from conduit.home import Home
from conduit.model.message import MessageRecord
from conduit.model.states import CANCELLED
from conduit.node.broker_migration import BrokerMigration
from conduit.node.connections import Connections
from conduit.node.direct_paths import DirectPaths
from conduit.node.handlers import HandlerRegistry
from conduit.node.notifications.notifier import Notifier
from conduit.node.output_follower import OutputFollowers
from conduit.node.scheduler import Scheduler
from conduit.node.serializer import Serializer
from conduit.node.subscriptions import Subscriptions
from conduit.node.supervisor import Supervisor
from conduit.node.waiters import WaiterRegistry
from conduit.platform.clocks import get_boot_id, get_uptime
from conduit.protocol import events
from conduit.protocol.clock import SystemClocks
from conduit.protocol.engine import Engine, PeerPath
from conduit.protocol.environment import Dependencies
from conduit.protocol.step import run_step
from conduit.store.attachments import FileAttachmentStorage
from conduit.store.history import HistoryReader
from conduit.store.prekeys import FilePrekeyStorage
from conduit.store.storage import SqliteStorage

_STARTUP_SYNC_SECONDS = 2.0
_CLOSE_TIMEOUT_SECONDS = 3.0
_MIN_BATCH_SIZE = 32
_SECONDS_PER_REQUEST = 40e-6


class Runtime:
    """The engine with its storage, and the parts that connect it to clients and to the network.

    It is the engine's `step.Driver`.
    """

    def __init__(
        self,
        home: Home,
        initial_name: str,
        supervisor: Supervisor,
        on_closed: Callable[[ConduitError | None], None],
        request_stop: Callable[[bool], None],
    ) -> None:
        """`on_closed` receives the error that undid the uncommitted changes, if there were any."""
        self.home = home
        self.request_stop = request_stop
        self.error: ConduitError | None = None
        """Why this runtime is closed."""
        self.is_restarting = False
        """Whether it closed with no failure, so that a client need only connect again."""
        self._on_closed = on_closed
        self._started_at = time.monotonic()
        self._is_identity_reset = False
        self._changed_messages: list[MessageRecord] = []  # For the bridges, after the commit.
        self._is_directory_changed = False
        self._awaiting_commit: list[Callable[[], None]] = []
        self._adapter_state: dict[type, Any] = {}
        self.retention_changed = asyncio.Event()
        self.garbage_lock = asyncio.Lock()
        """Held while payloads or files are removed from the disk, or a backup copies them."""
        self.cancelled_with_files: asyncio.Queue[MessageRecord] = asyncio.Queue()
        self.scheduler = scheduler = Scheduler(self._run_step, self._close)
        self.storage = storage = SqliteStorage.open(Path(home.store))
        self.files = FileAttachmentStorage(Path(home.files))
        self._file_thread = ThreadPoolExecutor(1, "conduit-files")
        try:
            assert storage.payloads
            self.history = HistoryReader(Path(home.store), storage.payloads)
            dependencies = Dependencies(
                storage,
                FilePrekeyStorage(Path(home.path, "prekeys")),
                SystemClocks(get_uptime, time.time, get_boot_id()),
                os.urandom,
                scheduler.schedule_step,
            )
            self.engine = engine = Engine(dependencies, initial_name)
            storage.commit()  # On a full disk, fail before any link connects.
            self.serializer = Serializer(engine, storage, home.files)
            self.waiters = WaiterRegistry(engine, scheduler, self.serializer)
            self.output_followers = OutputFollowers(engine, storage, scheduler)
            self.subscriptions = Subscriptions()
            self.notifier = Notifier(engine, storage, scheduler)
            self.handlers = HandlerRegistry(
                home, engine, storage, scheduler, self.serializer, supervisor
            )
            self.connections = Connections(engine, storage, scheduler, self.files.root)
            self.direct_paths = DirectPaths(engine, storage, scheduler, self.connections)
            self.broker_migration = BrokerMigration(engine, storage, scheduler, self.connections)
        except BaseException:
            scheduler.close()
            storage.close()
            raise

    def get_adapter_state[T](self, state_type: type[T], create: Callable[[], T]) -> T:
        """Return an adapter's one instance of `state_type`, which lasts as long as this runtime."""
        if state_type not in self._adapter_state:
            self._adapter_state[state_type] = create()
        state: T = self._adapter_state[state_type]
        return state

    def describe_path(self, path: PeerPath) -> str:
        label = None if path.relay_node_id else self.direct_paths.describe_transport(path.transport)
        return label or self.connections.describe_path(path)

    # Waiting

    @property
    def startup_sync_remaining(self) -> float:
        """How much longer a node that has just started should wait to hear from its peers."""
        remaining = self._started_at + _STARTUP_SYNC_SECONDS - time.monotonic()
        engine = self.engine
        is_over = remaining <= 0 or all(map(engine.is_synchronized, engine.list_peer_ids()))
        return 0 if is_over else remaining

    async def wait_for_startup_sync(self) -> None:
        while remaining := self.startup_sync_remaining:
            await self.scheduler.wait_until(lambda: not self.startup_sync_remaining, remaining)

    def run_after_startup_sync[T](self, function: Callable[[], T]) -> T | Coroutine[Any, Any, T]:
        """Return `function()`, or on a node that just started, a coroutine that calls it."""

        async def run_later() -> T:
            await self.wait_for_startup_sync()
            return function()

        return run_later() if self.startup_sync_remaining else function()

    async def wait_for_commit(self) -> None:
        self.engine.request_commit()
        await self.scheduler.wait_until(lambda: True, 3600)

    def call_after_next_commit(self, callback: Callable[[], None]) -> None:
        """Call `callback` once the changes so far are committed, without forcing a commit now."""
        if not self._awaiting_commit:
            self.engine.request_commit_soon()
        self._awaiting_commit.append(callback)

    async def read_history[T](self, query: Callable[[HistoryReader], T]) -> T:
        """Run `query` in a thread, once the tables show every change so far."""
        self.storage.apply_commit_log()
        await self.wait_for_commit()
        return await asyncio.to_thread(query, self.history)

    def is_batch_full(self, request_count: int) -> bool:
        """Return whether a client with `request_count` requests in the next commit should pause.

        On a fast disk, small batches let the processes along the path work at the same time. On a
        slow one, a commit should cover all that is waiting.
        """
        count_per_peer = request_count / (self.engine.send_pending_count or 1)
        return (
            count_per_peer >= _MIN_BATCH_SIZE
            and count_per_peer * _SECONDS_PER_REQUEST >= self.storage.commit_seconds
        )

    # The step

    def handle_events(self, engine_events: list[events.EngineEvent]) -> None:
        """Pass each of one step's events to the components that act on it."""
        for event in engine_events:
            match event:
                case events.MessagesChanged():
                    self.waiters.handle_changes(event.messages)
                    self.output_followers.handle_changes(event.messages)
                    self.subscriptions.handle_changes(event.messages)
                    self.notifier.handle_changes(event.messages)
                    for message in event.messages:
                        if message.state is CANCELLED and message.envelope.attachments:
                            self.cancelled_with_files.put_nowait(message)
                    if self.connections.bridges:
                        self._changed_messages += event.messages
                case events.JobsAssigned():
                    self.handlers.start_jobs(event.token, event.messages)
                case events.JobCancelled():
                    self.handlers.cancel_job(event.token, event.message)
                case events.MailboxReopened():
                    self.waiters.wake_collectors(event.mailbox)
                case events.ProgressReported():
                    self.waiters.report_progress(event.message, text=event.text)
                case events.OutputReceived():
                    self.output_followers.handle_output(event)
                case events.UploadProgressed():
                    self.waiters.report_progress(event.message, done=event.done, total=event.total)
                case events.DirectoryChanged():
                    self._is_directory_changed = True
                    self.subscriptions.handle_directory_change()
                case events.PathValidated():
                    self.direct_paths.handle_path_validated(event.node_id, event.transport)
                    self.broker_migration.handle_path_validated(event.node_id, event.transport)
                case events.IdentityReset():
                    self._is_identity_reset = True
                    self.connections.remove_links()
                    self.engine.request_commit()

    def release_output(self, file_tasks: list[events.FileTask]) -> None:
        if file_tasks:
            self._file_thread.submit(self._run_file_tasks, file_tasks)
        if self._awaiting_commit and not self.storage.is_dirty:
            callbacks, self._awaiting_commit = self._awaiting_commit, []
            for callback in callbacks:
                callback()
        self.scheduler.release_callbacks()
        if self._is_identity_reset:
            self._close(None)
            return
        if self._changed_messages:
            messages, self._changed_messages = self._changed_messages, []
            self.connections.notify_bridges(messages)
        if self._is_directory_changed:
            self._is_directory_changed = False
            self.connections.notify_directory_change()
            self.scheduler.call_guarded(self.direct_paths.reconcile)
            self.scheduler.call_guarded(self.broker_migration.reconcile)

    def _run_step(self) -> float:
        return run_step(self.engine, self.storage, self)

    def _run_file_tasks(self, tasks: list[events.FileTask]) -> None:
        """Runs in the file thread."""
        for task in tasks:
            try:
                result = task.run(self.files)
            except OSError as error:
                result = error
            with suppress(RuntimeError):  # The event loop has closed.
                self.scheduler.loop.call_soon_threadsafe(
                    self.scheduler.call_guarded, self.engine.complete_file_task, task, result
                )

    # Closing

    def shut_down(self) -> None:
        """Commit, tell the peers, and close."""
        self.scheduler.call_guarded(self.engine.disconnect_peers)
        self.scheduler.step()
        if not self.error:
            with suppress(StorageError):
                self.storage.checkpoint()
        self._close(None)

    async def wait_closed(self) -> None:
        """Wait for the links and bridges to finish closing, which may still read the storage."""
        await self.scheduler.wait_closed(_CLOSE_TIMEOUT_SECONDS)
        await asyncio.to_thread(self._file_thread.shutdown, cancel_futures=True)
        is_damaged = self.error is not None and self.error.code == ErrorCode.STORE_DAMAGED
        self.storage.close(is_damaged=is_damaged)

    def _close(self, error: ConduitError | None) -> None:
        if not self.error:
            self.error = error or ConduitError(
                ErrorCode.STORE_UNAVAILABLE, "The node is restarting."
            )
            self.is_restarting = error is None
            self.scheduler.close()
            self._on_closed(error)
