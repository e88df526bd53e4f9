"""Stopping the jobs that run longer than their handler's timeout."""

from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.receiver import Receiver
from conduit.protocol.environment import Environment

_STOP_SECONDS = 10.0  # After this, the job fails although its handler has not stopped.
_MIN_INTERVAL_SECONDS = 0.05


class JobTimeouts:
    """The time during which one of a job's questions is open does not count."""

    def __init__(
        self, environment: Environment, dispatcher: Dispatcher, receiver: Receiver
    ) -> None:
        self._clock = environment.clock
        self._dispatcher = dispatcher
        self._receiver = receiver

    def handle_timer(self) -> None:
        for worker in self._dispatcher.list_workers():
            timeout = worker.config.timeout
            for job in list(worker.jobs.values()) if timeout else ():
                assert job.inbound
                if job.is_detached and job.inbound.stop_reason:
                    continue
                elapsed = (job.inbound.paused_at or self._clock.now) - job.inbound.assigned_at
                remaining = timeout - elapsed + job.inbound.paused_seconds
                if remaining <= 0 and job.is_detached:  # Only its command is left to end.
                    self._dispatcher.cancel_job(job)
                    continue
                if remaining <= 0:
                    text = (
                        f"Its handler was stopped, since it ran longer than timeout={timeout:g} s."
                    )
                    self._receiver.stop(job, ErrorInfo(ErrorCode.HANDLER_TIMEOUT, text))
                    remaining += _STOP_SECONDS
                if remaining <= 0:
                    self._fail_running_job(job, timeout)
                else:
                    delay = max(remaining, _MIN_INTERVAL_SECONDS)
                    self._clock.schedule_timer(self._clock.now + delay)

    def _fail_running_job(self, job: MessageRecord, timeout: float) -> None:
        text = f"Its handler ran longer than timeout={timeout:g} s, and has not stopped yet."
        self._dispatcher.detach_job(job)
        self._receiver.end(job, states.FAILED, ErrorInfo(ErrorCode.HANDLER_TIMEOUT, text))
