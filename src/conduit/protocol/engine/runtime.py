"""The engine's interface to its driver: output, timers, file tasks and settings."""

import math
from typing import Any

from conduit.model.message import MessageRecord
from conduit.model.schemas import ValidationPending
from conduit.model.settings import Settings
from conduit.protocol.delivery.statistics import OutcomeStatistics
from conduit.protocol.engine.rooms import RoomInterface
from conduit.protocol.events import DirectoryChanged, FileTask, MessagesChanged, Output

_LAZY_COMMIT_SECONDS = 0.05
_PROMPT_COMMIT_SECONDS = 0.005


class RuntimeInterface(RoomInterface):
    """What `step.run_step` and the driver's maintenance call."""

    _commit_deadline = math.inf  # Of the changes that no output depends on.
    _directory_revision = _membership_revision = -1

    @property
    def settings(self) -> Settings:
        return self._environment.settings

    @property
    def retention_cutoff(self) -> float:
        """A finished message whose `updated_at` is no later than this is due for pruning."""
        self._environment.clock.refresh()
        return self._environment.clock.retention_time - self.settings.retention_days * 86_400

    @property
    def statistics(self) -> OutcomeStatistics:
        return self._state_machine.statistics

    @property
    def has_unacknowledged_items(self) -> bool:
        """Whether an online peer has yet to acknowledge a request, a cancel or a report."""
        return any(
            peer.path and not peer.outbox.is_idle for peer in self._peers.connections.values()
        )

    def get_setting(self, key: str) -> Any:
        return self._environment.get_setting(key)

    def change_setting(self, key: str, value: Any) -> None:
        self._environment.begin_command()
        self._environment.change_setting(key, value)

    def request_commit(self) -> None:
        """Have the next step commit everything, including what the driver wrote to the storage."""
        self._environment.begin_command()
        self._storage.require_sync()

    def request_commit_soon(self) -> None:
        """Commit within a few milliseconds, with any other change that comes meanwhile."""
        deadline = self._environment.clock.now + _PROMPT_COMMIT_SECONDS
        self._commit_deadline = min(self._commit_deadline, deadline)

    def check_foreign_request(self, message: MessageRecord) -> None:
        """Mark a bridge's request as possibly run, if it was created before a restore."""
        self._restoration.check_foreign_request(message)

    def get_pending_validation(self, mailbox: str) -> ValidationPending | None:
        """Return a slow validation that withholds an unread request of `mailbox`."""
        return self._admission.get_pending_validation(mailbox)

    def handle_messages_deleted(self) -> None:
        self.request_commit()
        self._quota.recount()

    def complete_file_task(self, task: FileTask, result: object) -> None:
        """`result` is the return value of `task.run`, or the `OSError` that it raised."""
        if task.on_done and not self._team.restart_required:
            self._environment.begin_command()
            task.on_done(result)

    def check_system_clock(self) -> bool:
        """Return whether the system clock was set since the last call. Call it periodically."""
        clock = self._environment.clock
        clock.refresh()
        was_set = clock.was_set()
        if was_set or clock.is_anchor_stale():
            self._environment.begin_command()
            clock.save_anchor()
        return was_set

    def collect_output(self) -> Output:
        """Finish what the commands so far began, and run the timers that are due."""
        environment, clock, storage = self._environment, self._environment.clock, self._storage
        if environment.begin_pass():
            if not self._team.restart_required:
                self._run_due_work()
            self._emit_changes()
        if storage.sync_required or not storage.is_dirty:
            self._commit_deadline = math.inf
        elif clock.now >= self._commit_deadline:
            self._commit_deadline = math.inf
            storage.require_sync()
        else:
            self._commit_deadline = min(self._commit_deadline, clock.now + _LAZY_COMMIT_SECONDS)
        events = environment.take_events()
        if not events:
            environment.end_step()
        timeout = max(min(clock.next_deadline, self._commit_deadline) - clock.now, 0)
        file_tasks = environment.take_file_tasks()
        return Output(
            *self._frames.take_frames(), events, file_tasks, storage.sync_required, timeout
        )

    def _run_due_work(self) -> None:
        if self._environment.clock.take_due_timer():
            self._handle_timer()
        if self._membership.revision != self._membership_revision:
            self._membership_revision = self._membership.revision
            self._posts.announce_closures()
        self._assign_work()
        self._enqueue_reports()
        self._synchronizer.publish_changes()
        self._frames.flush_peers()

    def _assign_work(self) -> None:
        """Repeat until nothing changes, since an assignment can end a message, and the reverse."""
        message = self._state_machine.take_linked_change()
        while True:
            while message:
                self._pools.handle_change(message)
                self._canceller.handle_change(message)
                self._handle_room_message(message)
                message = self._state_machine.take_linked_change()
            self._pools.schedule()
            self._dispatcher.dispatch()
            if not (message := self._state_machine.take_linked_change()):
                return

    def _handle_timer(self) -> None:
        self._environment.resume_deferred()
        self._keyring.handle_timer()
        self._team.handle_timer()
        self._registry.handle_timer()
        self._rate_limiter.handle_timer()
        self._expiry.handle_timer()
        self._dispatcher.handle_timer()
        self._timeouts.handle_timer()
        self._deadlocks.handle_timer()
        self._output.handle_timer()
        self._monitor.handle_timer()
        self._pools.handle_timer()
        self._loads.handle_timer()

    def _enqueue_reports(self) -> None:
        connections = self._peers.connections
        for message in self._state_machine.take_reports_due():
            if peer := connections.get(message.source_node_id):
                peer.outbox.enqueue_report(message)
            else:
                self._state_machine.set_report_pending(message, False)

    def _emit_changes(self) -> None:
        if changed := self._state_machine.take_changed():
            self._environment.emit(MessagesChanged(changed))
            self._loads.schedule_report()
        revision = self._directory.revision + self._monitor.revision + self._loads.revision
        revision += self._router.revision
        if revision != self._directory_revision:
            self._directory_revision = revision
            self._environment.emit(DirectoryChanged())
