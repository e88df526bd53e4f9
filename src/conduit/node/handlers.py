"""The clients that serve agents: sending them work, replacing them, and noticing that they died."""

import asyncio
import os
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import msgspec

from conduit.api.framing import CancelEvent
from conduit.api.requests import ServeCall
from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.model import states
from conduit.model.message import MessageRecord
from conduit.node.contracts import ContractTable
from conduit.node.scheduler import Scheduler
from conduit.node.serializer import Serializer
from conduit.node.subscriptions import EventSink
from conduit.node.supervisor import HandlerSpec, Supervisor
from conduit.platform.locks import is_lock_released
from conduit.platform.threads import run_in_daemon_thread
from conduit.protocol.engine import Engine, WorkerConfig
from conduit.protocol.storage import RecordKind, Storage

_RECONNECT_SECONDS = 10.0  # After a restart of the node, for a handler that holds no lock.
_STOP_TIMEOUT_SECONDS = 15.0
_EXIT_TIMEOUT_SECONDS = 2.0


@dataclass(eq=False)
class AttachedHandler:
    """A handler with an open connection."""

    config: WorkerConfig
    sink: EventSink
    detached_key: str  # The key under which the supervisor runs it, or empty.
    command: list[str]
    grace_period: float


class HandlerRegistry:
    """Connects the engine's handlers to their sockets, and the detached ones to the supervisor."""

    def __init__(
        self,
        home: Home,
        engine: Engine,
        storage: Storage,
        scheduler: Scheduler,
        serializer: Serializer,
        supervisor: Supervisor,
    ) -> None:
        self._home = home
        self._engine = engine
        self._storage = storage
        self._scheduler = scheduler
        self._serializer = serializer
        self._supervisor = supervisor
        self._contracts = ContractTable(engine, storage)
        self.declaration_lock = asyncio.Lock()
        """Held by an `apply`, from its comparison to its last change."""
        self._attached: dict[str, AttachedHandler] = {}  # By token.
        # The handlers whose exit is awaited, with the jobs that they started, if that is known.
        self._disconnected: dict[str, set[int] | None] = {}
        self._unverified_keys: set[str] = set()  # Detached handlers that have yet to start once.
        for token in engine.list_orphan_tokens():
            self._watch_for_exit(token, _RECONNECT_SECONDS, None)
        records = storage.get_records(RecordKind.HANDLER)
        for key in supervisor.specs.keys() - records.keys():
            supervisor.remove(key, terminate=True)
        for key, record in records.items():
            supervisor.add(key, msgspec.json.decode(record, type=HandlerSpec))

    def is_served(self, mailbox: str) -> bool:
        """Return whether a handler of `mailbox` is attached, or is to be kept running."""
        return bool(self._list_detached_keys(mailbox) or self._list_attached(mailbox))

    def list_busy_keys(self) -> set[str]:
        attached = self._attached.items()
        return {
            handler.detached_key for token, handler in attached if self._engine.list_jobs(token)
        }

    def count_running(self) -> int:
        return sum(len(self._engine.list_jobs(token)) for token in self._attached)

    def list_specs(self) -> list[HandlerSpec]:
        return list(self._supervisor.specs.values())

    def has_undeclared_handler(self, mailbox: str) -> bool:
        """Return whether `mailbox` has a handler that `apply` did not create."""
        return any(not handler.detached_key for handler in self._list_attached(mailbox)) or any(
            spec.agent == mailbox and not spec.is_declared for spec in self.list_specs()
        )

    def list_attached(self) -> list[AttachedHandler]:
        return list(self._attached.values())

    def list_unattached_specs(self) -> list[HandlerSpec]:
        """Return the detached handlers that are starting, or are down."""
        keys = {handler.detached_key for handler in self._attached.values()}
        return [spec for key, spec in self._supervisor.specs.items() if key not in keys]

    # Attaching and leaving

    def attach(self, mailbox: str, request: ServeCall, sink: EventSink) -> AttachedHandler:
        """Register a handler for `mailbox`. Its jobs are sent to `sink`."""
        key, token = request.detached_as, request.token
        if key and key not in self._supervisor.specs:
            raise ConduitError(ErrorCode.STOPPED, f"{mailbox} is no longer to be served.")
        self._release_dead_handlers(mailbox)
        replaced_keys = self._list_replaced_keys(key) if key in self._unverified_keys else []
        sibling_slots = None
        if request.active_row_ids is None:
            keys = set(self._list_detached_keys(mailbox)) - self._unverified_keys - {*replaced_keys}
            tokens = (h.config.token for h in self._list_attached(mailbox) if not h.detached_key)
            sibling_slots = sorted({*keys, *tokens} - {key, token})
        self._contracts.publish(mailbox, key or token, request, sibling_slots)
        if key in self._unverified_keys:
            self._unverified_keys.remove(key)
            record = msgspec.json.encode(self._supervisor.specs[key])
            self._storage.put_record(RecordKind.HANDLER, key, record)
            self._retire(mailbox, replaced_keys, "drain")
        config = WorkerConfig(
            token,
            mailbox,
            frozenset(() if request.any_method else request.methods),
            request.concurrency,
            request.retry_safe,
            request.budget,
            request.is_persistent,
            request.acknowledges,
            request.timeout,
            request.max_attempts,
            request.holds_slots,
        )
        handler = self._attached[token] = AttachedHandler(
            config, sink, key, request.command, request.grace_period
        )
        self._engine.attach_handler(config, set(request.active_row_ids or ()))
        if request.holds_slots:
            self._engine.restore_slots(token, request.running_row_ids)
        return handler

    def leave(self, token: str, started_row_ids: set[int] | None) -> None:
        self._suspend(token)
        self._engine.release_jobs(token, started_row_ids)

    def handle_disconnect(self, handler: AttachedHandler, *, has_closed_cleanly: bool) -> None:
        """After a clean close, a job that the handler did not acknowledge was never started."""
        token = handler.config.token
        if self._attached.get(token) is handler:
            started_row_ids = None
            if has_closed_cleanly and handler.config.acknowledges:
                jobs = self._engine.list_jobs(token)
                started_row_ids = {job.row_id for job in jobs if job.state == states.READ}
            self._suspend(token)
            self._watch_for_exit(token, 0, started_row_ids)

    def acknowledge_start(self, sink: EventSink, row_ids: list[int]) -> None:
        for token, handler in self._attached.items():
            if handler.sink is sink:
                self._engine.acknowledge_start(token, row_ids)

    # The engine's events

    def start_jobs(self, token: str, messages: list[MessageRecord]) -> None:
        handler, create_request = self._attached[token], self._serializer.create_request
        self._supervisor.record_work(handler.detached_key)
        for message in messages:
            handler.sink.send_event("work", create_request(message))

    def cancel_job(self, token: str, message: MessageRecord) -> None:
        if handler := self._attached.get(token):
            handler.sink.send_event("cancel", CancelEvent(message.row_id))

    # Detached handlers

    async def start_detached(self, spec: HandlerSpec, timeout: float) -> None:
        """Run `spec`. Once it has attached, it is stored and replaces those of the same method."""
        key, supervisor = os.urandom(8).hex(), self._supervisor
        self._unverified_keys.add(key)
        supervisor.add(key, spec)
        try:
            await self._scheduler.wait_until(
                lambda: key not in self._unverified_keys or key in supervisor.exit_reasons, timeout
            )
        finally:  # The caller may have pressed Ctrl-C.
            reason = supervisor.exit_reasons.get(key) or "it did not start in time."
            if has_failed := key in self._unverified_keys:
                self._unverified_keys.remove(key)
                supervisor.remove(key, terminate=True)
        if has_failed:
            raise ConduitError(ErrorCode.HANDLER_FAILED, f"Cannot serve {spec.agent}: {reason}")

    async def stop_handlers(self, mailbox: str) -> tuple[int, int]:
        """Stop all of an agent's handlers. Return how many stopped, and how many did not."""
        keys, attached = self._list_detached_keys(mailbox), self._list_attached(mailbox)
        attached_keys = {handler.detached_key for handler in attached}
        count = len(attached) + len(set(keys) - attached_keys)
        self._retire(mailbox, [*keys, *attached_keys], "stop")

        def count_remaining() -> int:
            return sum(self._attached.get(handler.config.token) is handler for handler in attached)

        # A handler that is running nothing has no reason to be slow.
        jobs = [*self._engine.list_jobs(handler.config.token) for handler in attached]
        is_busy = any(job.state == states.READ for job in jobs)
        timeout = _STOP_TIMEOUT_SECONDS if is_busy else _STOP_TIMEOUT_SECONDS / 3
        timeout += max((handler.grace_period for handler in attached if is_busy), default=0)
        if await self._scheduler.wait_until(lambda: not count_remaining(), timeout):
            await self._supervisor.wait_for_exit(keys, _EXIT_TIMEOUT_SECONDS)
        return count - count_remaining(), count_remaining()

    def drain_declared(self, mailbox: str, kept_methods: Container[str | None]) -> bool:
        """Retire `mailbox`'s declared handlers of other methods. Return whether there were any."""
        specs = self._supervisor.specs
        keys = [
            key
            for key in self._list_detached_keys(mailbox)
            if specs[key].is_declared and specs[key].method not in kept_methods
        ]
        self._retire(mailbox, keys, "drain")
        return bool(keys)

    def delete_contracts(self, mailbox: str) -> None:
        self._contracts.clear(mailbox)

    def _retire(self, mailbox: str, keys: list[str], event: str) -> None:
        """Send `event` to the handlers with these detached keys. An empty key is the foreground."""
        attached = [h for h in self._list_attached(mailbox) if h.detached_key in keys]
        for key in filter(None, keys):
            self._storage.put_record(RecordKind.HANDLER, key, None)
            self._supervisor.remove(key, terminate=all(h.detached_key != key for h in attached))
        for handler in attached:
            self._engine.drain_handler(handler.config.token)
            handler.sink.send_event(event, {})
        self._engine.request_commit()

    def _list_attached(self, mailbox: str) -> list[AttachedHandler]:
        return [handler for handler in self._attached.values() if handler.config.mailbox == mailbox]

    def _list_detached_keys(self, mailbox: str) -> list[str]:
        return [key for key, spec in self._supervisor.specs.items() if spec.agent == mailbox]

    def _list_replaced_keys(self, key: str) -> list[str]:
        specs = self._supervisor.specs
        others = set(self._list_detached_keys(specs[key].agent)) - self._unverified_keys
        return [other for other in others if specs[other].method == specs[key].method]

    def _suspend(self, token: str) -> None:
        if handler := self._attached.pop(token, None):
            self._engine.suspend_handler(token)
            if not self._list_attached(handler.config.mailbox):
                self._engine.set_online(handler.config.mailbox, False)

    def _release_dead_handlers(self, mailbox: str) -> None:
        """Release the jobs of exited handlers now, ahead of the notification of their exit."""
        tokens = [handler.config.token for handler in self._list_attached(mailbox)]
        for token in (*tokens, *self._engine.list_orphan_tokens()):
            if is_lock_released(self._home.worker_lock(token), wait=False):
                self.leave(
                    token, None if token in self._attached else self._disconnected.get(token)
                )
                Path(self._home.worker_lock(token)).unlink(missing_ok=True)

    def _watch_for_exit(self, token: str, delay: float, started_row_ids: set[int] | None) -> None:
        if token not in self._disconnected:
            self._scheduler.spawn(self._release_after_exit(token, delay))
        self._disconnected[token] = started_row_ids

    async def _release_after_exit(self, token: str, delay: float) -> None:
        """Release a handler's jobs once its lock is free or, if it has none, after `delay`."""
        path = self._home.worker_lock(token)
        if os.path.exists(path):
            await run_in_daemon_thread(lambda: is_lock_released(path, wait=True))
            Path(path).unlink(missing_ok=True)
        else:
            await asyncio.sleep(delay)
        started_row_ids = self._disconnected.pop(token)
        if token not in self._attached:
            self._engine.release_jobs(token, started_row_ids)
