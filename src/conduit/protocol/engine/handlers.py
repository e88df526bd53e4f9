"""The engine's interface for handlers. `delivery.dispatcher.Dispatcher` describes the methods."""

from conduit.model import states
from conduit.model.message import MessageRecord
from conduit.protocol.delivery.workers import WorkerConfig
from conduit.protocol.engine.parts import EngineParts


class HandlerInterface(EngineParts):
    """A handler is identified by its token. Its work comes in `JobsAssigned` events."""

    def attach_handler(self, config: WorkerConfig, active_row_ids: set[int]) -> None:
        self._environment.begin_command()
        self._dispatcher.attach(config, active_row_ids)

    def drain_handler(self, token: str) -> None:
        self._environment.begin_command()
        self._dispatcher.drain(token)

    def pause_dispatch(self) -> None:
        self._environment.begin_command()
        self._dispatcher.pause()

    def suspend_handler(self, token: str) -> None:
        self._environment.begin_command()
        self._dispatcher.suspend(token)

    def release_jobs(self, token: str, started_row_ids: set[int] | None) -> None:
        self._environment.begin_command()
        self._dispatcher.release_jobs(token, started_row_ids)

    def acknowledge_start(self, token: str, row_ids: list[int]) -> None:
        self._environment.begin_command()
        self._dispatcher.acknowledge_start(token, row_ids)

    def begin_wait(
        self, job: MessageRecord, awaited: MessageRecord, target_state: str = states.ANSWERED
    ) -> None:
        """Only a wait for the answer makes a child depend on `job`. Other children outlive it."""
        self._environment.begin_command()
        self._dispatcher.begin_wait(job, awaited)
        self._deadlocks.schedule_check()
        is_child = awaited.envelope.parent_id == job.envelope.id
        if is_child and target_state == states.ANSWERED and not job.is_detached:
            self._state_machine.add_dependent(job, awaited)

    def end_wait(self, job: MessageRecord, awaited: MessageRecord) -> None:
        self._dispatcher.end_wait(job, awaited)

    def list_orphan_tokens(self) -> list[str]:
        """Return the handlers that have jobs and are not attached."""
        return self._dispatcher.list_orphan_tokens()

    def list_jobs(self, token: str) -> list[MessageRecord]:
        return self._dispatcher.list_jobs(token)

    def find_job(self, mailbox: str, row_id: int) -> MessageRecord | None:
        return self._dispatcher.find_job(mailbox, row_id)

    def infer_parent(self, mailbox: str) -> MessageRecord | None:
        return self._dispatcher.infer_parent(mailbox)
