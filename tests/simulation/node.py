"""The real engine, storage and step function, under a driver that can crash at any point."""

import math
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

from conduit.errors import ConduitError
from conduit.protocol.clock import SystemClocks
from conduit.protocol.engine import Engine
from conduit.protocol.environment import Dependencies
from conduit.protocol.events import IdentityReset
from conduit.protocol.step import run_step
from conduit.store import retention
from conduit.store.storage import SqliteStorage
from tests.simulation.caches import acquire_database
from tests.simulation.files import MemoryAttachmentStorage
from tests.simulation.network import BrokerLink, DirectLink
from tests.support.log_file import MemoryLogFile
from tests.support.records import MemoryPrekeyStorage

EPOCH = 1.8e9
_STEP_DELAY_SECONDS = 0.001
_JOIN_RETRY_SECONDS = (0.02, 0.5)


class SimulatedCrash(Exception):
    """Raised at the crash point that `SimulatedNode.crash_countdown` selects."""


class NodeObserver:
    """A client process of a node, or a checker."""

    def on_start(self):
        """The node has a new engine."""

    def on_event(self, event):
        """The engine emitted `event`, which may not be committed yet."""

    def on_commit(self):
        pass


@dataclass(eq=False)
class _ClientCall:
    command: object
    on_result: object
    attempted_engine: Engine | None = None


class SimulatedNode:
    """One machine. It is the `step.Driver` of its engine, as `node.runtime.Runtime` is."""

    def __init__(self, name, network, clock_skew=0.0):
        self.name = name
        self.network = network
        self.scheduler = network.scheduler
        self.clock_skew = clock_skew
        self.database = acquire_database()
        self._log_file = MemoryLogFile()
        self.files = MemoryAttachmentStorage()
        self.prekeys = MemoryPrekeyStorage()
        self.observers = []
        self.engine = self.storage = None
        self.is_suspended = False
        self.node_ids = []  # A removed node takes a new key.
        self.broker_ids = []
        self.crash_countdown = math.inf
        """The number of crash points that it passes before it crashes."""
        self.crash_downtime = 0.0
        self._booted_at = self.scheduler.now
        self._calls = []
        self._is_step_scheduled = False
        self.start()

    def __repr__(self):
        return self.name

    @property
    def id(self):
        return self.node_ids[-1]

    @property
    def is_running(self):
        return self.engine is not None and not self.is_suspended

    def get_uptime(self):
        return self.scheduler.now - self._booted_at

    def get_unix_time(self):
        return EPOCH + self.scheduler.now + self.clock_skew

    # Lifecycle

    def start(self):
        self._notifications, self._file_tasks = [], deque()
        self._timer_deadline, self._is_identity_reset = math.inf, False
        self.storage = SqliteStorage(self.database, self._log_file)
        clocks = SystemClocks(self.get_uptime, self.get_unix_time, f"boot at {self._booted_at}")
        dependencies = Dependencies(
            self.storage, self.prekeys, clocks, self.scheduler.rng.randbytes, self.schedule_step
        )
        self.engine = Engine(dependencies, self.name)
        self.storage.commit()
        if self.engine.node_id not in self.node_ids:
            self.node_ids.append(self.engine.node_id)
            self._remove_links()
        self.engine.set_brokers(self.broker_ids)
        for observer in self.observers:
            observer.on_start()
        self._reconnect()

    def crash(self, downtime):
        self.crash_countdown, self.engine = math.inf, None
        self.storage.close()
        self.files.truncate_unsynced()
        self.network.update_links()
        self.scheduler.call_later(downtime, self.start)

    def reboot(self, downtime):
        """Crash, and start again with the uptime at zero."""
        self.crash(downtime)
        self._booted_at = self.scheduler.now + downtime

    def shut_down(self, downtime):
        self.engine.disconnect_peers()
        self.run_step()
        if self.engine:
            self.crash(downtime)

    def suspend(self, seconds):
        """No timer runs for `seconds`, and all connections close."""

        def resume():
            self.is_suspended, self._timer_deadline = False, math.inf
            self.run_step()  # The node notices a suspension only after it has resumed.
            if self.engine:
                self.engine.handle_resume()
                self._reconnect()

        self.run_step()
        if self.engine:
            self.is_suspended = True
            self.network.update_links()
            self.scheduler.call_later(seconds, resume)

    def pass_crash_point(self):
        self.crash_countdown -= 1
        if self.crash_countdown < 0:
            raise SimulatedCrash

    def _reconnect(self):
        self.network.update_links()
        for call in list(self._calls):
            self._attempt_call(call)

    # Maintenance, as in node/maintenance.py

    def check_system_clock(self):
        if self.engine.check_system_clock():
            self.engine.handle_resume()

    def prune(self):
        engine, storage = self.engine, self.storage
        garbage, after, cutoff = retention.Garbage(), 0, engine.retention_cutoff
        while after is not None:
            after = retention.prune_page(storage, cutoff, after, garbage)
        engine.handle_messages_deleted()

        def delete_directories():
            for name in garbage.directory_names:
                if not retention.is_directory_referenced(storage, name):
                    self.files.delete(name)

        self.call_after_commit(delete_directories)

    # Links

    def connect_to_broker(self, broker):
        if broker.name not in self.broker_ids:
            self.broker_ids.append(broker.name)
            if self.engine:
                self.engine.set_brokers(self.broker_ids)
            self.network.add_link(BrokerLink(self.network, self, broker))
        return broker.subscribers[self.id]

    def connect_to_node(self, server, max_frame):
        return self.network.add_link(DirectLink(self.network, self, server, max_frame))

    def remove_transport(self, transport):
        if self.engine:
            self.engine.remove_transport(transport)

    def _remove_links(self):
        self.broker_ids = []
        for link in self.network.links:
            if self in link.nodes:
                link.outage_count = math.inf

    def join(self, code, link, on_result, merge=False):
        """Repeat a join request until the inviter responds. `on_result` gets its error or None."""
        attempt = engine = None
        delays = iter(_JOIN_RETRY_SECONDS)

        def poll():
            nonlocal attempt, engine
            if self.is_running:
                if engine is not self.engine:
                    engine = self.engine
                    attempt = engine.begin_join(code, self.name, merge=merge)
                if response := attempt.response:
                    self.call_after_commit(lambda: on_result(response.error))
                    self.run_step()
                    if engine is self.engine or response.error:
                        return
                elif transport := link.transports.get(self):
                    engine.send_join_request(transport)
            if self.is_suspended:
                self.bind_to_engine(poll)()
            elif not link.is_removed:
                self.scheduler.call_later(next(delays, 1), poll)

        poll()

    # Clients

    def call(self, command, on_result=None):
        """Run `command(engine)`, and after the commit pass its result or error to `on_result`.

        Like a real client, this repeats the command on the next engine if the response is lost.
        """
        self._calls.append(call := _ClientCall(command, on_result))
        if self.is_running:
            self._attempt_call(call)

    def _attempt_call(self, call):
        if call.attempted_engine is self.engine:
            return
        call.attempted_engine = self.engine
        try:
            result = call.command(self.engine)
        except ConduitError as error:
            result = error

        def respond():
            self._calls.remove(call)
            if call.on_result:
                call.on_result(result)

        self.call_after_commit(respond)

    def call_after_commit(self, callback):
        self._notifications.append(callback)
        self.schedule_step()

    def bind_to_engine(self, callback):
        """Return `callback` as a function that does nothing once the current engine has ended."""
        engine = self.engine

        def run():
            if engine is self.engine and self.is_suspended:
                self._calls.append(_ClientCall(lambda _: run(), None))
            elif engine is self.engine:
                callback()

        return run

    # The step

    def schedule_step(self):
        if not self._is_step_scheduled:
            self._is_step_scheduled = True
            self.scheduler.call_later(_STEP_DELAY_SECONDS, self._run_scheduled_step)

    def _run_scheduled_step(self):
        self._is_step_scheduled = False
        self.run_step()

    def run_step(self):
        if not self.is_running:
            return
        # What happens before `release_output` is part of this step, and schedules no other.
        self._was_step_scheduled, self._is_step_scheduled = self._is_step_scheduled, True
        try:
            timeout = run_step(self.engine, SimpleNamespace(commit=self._commit), self)
        except SimulatedCrash:
            self._is_step_scheduled = False
            self.crash(self.crash_downtime)
            return
        deadline = self.scheduler.now + timeout + _STEP_DELAY_SECONDS
        if self._is_identity_reset:
            self.crash(0)
        elif deadline < self._timer_deadline - _STEP_DELAY_SECONDS:
            self._timer_deadline = deadline
            self.scheduler.call_later(timeout + _STEP_DELAY_SECONDS, self._on_timer, deadline)

    def _on_timer(self, deadline):
        if deadline == self._timer_deadline:
            self._timer_deadline = math.inf
            self.run_step()

    def _commit(self):
        self.pass_crash_point()
        self.storage.commit()
        for observer in self.observers:
            observer.on_commit()
        self.pass_crash_point()

    def handle_events(self, events):
        for event in events:
            if isinstance(event, IdentityReset):
                self._is_identity_reset = True
                self.engine.request_commit()
            for observer in self.observers:
                observer.on_event(event)

    def release_output(self, file_tasks):
        self._is_step_scheduled = self._was_step_scheduled
        for task in file_tasks:
            self._file_tasks.append(task)
            delay = self.scheduler.rng.choice((0, 0, 0.002, 0.02))
            self.scheduler.call_later(delay, self.bind_to_engine(self._run_file_task))
        notifications, self._notifications = self._notifications, []
        for notify in notifications:
            self.pass_crash_point()
            notify()

    def _run_file_task(self):
        task = self._file_tasks.popleft()
        try:
            result = task.run(self.files)
        except OSError as error:
            result = error
        self.engine.complete_file_task(task, result)
