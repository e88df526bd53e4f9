"""The handler processes of the agent `bot`, which every node serves."""

from collections import deque
from dataclasses import dataclass
from functools import partial

from conduit import limits
from conduit.model import states
from conduit.model.cards import Card, Method
from conduit.model.message import LOCAL_NODE_ID, ErrorInfo
from conduit.protocol import events
from conduit.protocol.delivery.workers import WorkerConfig
from tests.simulation.node import NodeObserver
from tests.simulation.tracking import HANDLER_ERROR, TrackedMessage

_SCHEMA = {"type": "object", "required": ["secret"]}
_CANCELLED_ERROR = ErrorInfo("cancelled", "Stopped.")
_WAIT_TIMEOUT_SECONDS = 3


def send_reply(node, row_id, message, error, engine):
    record = engine.find_job("bot", row_id) or node.storage.get_message(row_id)
    if record and record.state not in states.TERMINAL_STATES:
        error = error or message.handler_error
        message.was_replied_to |= error is None
        engine.reply(record, message.result, error, node.files.stage(message.reply_files))


def choose_work_seconds(rng):
    return rng.choice((0, 0, 0.01, 0.05, 1.5))


class ServedAgent(NodeObserver):
    """One handler for all methods, or a second one for the method `commit`."""

    def __init__(self, node, checker, workload):
        self._node = node
        self._methods = ["write", "commit", "legacy"]
        is_split = node.scheduler.rng.random() < 0.3
        method_sets = [{"write", "legacy"}, {"commit"}] if is_split else [set()]
        self.handlers = [
            Handler(node, checker, workload, f"handler{index}", methods)
            for index, methods in enumerate(method_sets)
        ]

    def on_start(self):
        card = Card(
            "bot",
            methods={name: Method(params=_SCHEMA) for name in self._methods},
            has_handler=True,
            slots=sum(handler.concurrency for handler in self.handlers),
            retry_safe=all(handler.retry_safe for handler in self.handlers),
        )
        self._node.engine.put_card(card)
        for handler in self.handlers:
            handler.reconnect()

    def on_event(self, event):
        for handler in self.handlers:
            handler.on_event(event)

    def kill_handlers(self):
        for handler in self.handlers:
            handler.kill()

    def remove_legacy_method(self):
        self._methods = ["write", "commit"]
        self.kill_handlers()
        self.on_start()


@dataclass(eq=False)
class Job:
    """One run of a request in a handler, from its receipt until its reply is acknowledged."""

    row_id: int
    message: TrackedMessage
    output: str = ""
    awaited: TrackedMessage | None = None
    wait_records: tuple | None = None  # The arguments of `Engine.begin_wait`.
    reply: object = None  # The command that ends it, once its work is done.


class Handler:
    """A handler process. It survives a restart of its node, and is restarted if it is killed."""

    def __init__(self, node, checker, workload, name, methods):
        self.node = node
        self._checker = checker
        self._workload = workload
        self._name = name
        self._methods = frozenset(methods)
        self._scheduler, self._rng = node.scheduler, node.scheduler.rng
        self.concurrency = self._rng.choice((1, 1, 3))
        self.retry_safe = self._rng.random() < 0.5
        self.max_attempts = self._rng.choice((1, 3))
        self._timeout = self._rng.choice((0, 0, 0, 0, 1))
        self._acknowledges = self._rng.random() < 0.5
        self._process_count = 0
        if self._timeout:
            checker.nodes_with_timeouts.add(node)
        self._start_process()

    # The process and its connection

    @property
    def _is_attached(self):
        return self.node.is_running and self._attached_engine is self.node.engine

    def _start_process(self):
        self._process_count += 1
        self._token = f"{self._name}-{self._process_count}"
        self._attached_engine = None
        self._jobs = []
        self._unstarted_jobs = deque()
        self.running_jobs = []

    def _bind_to_process(self, callback, *args):
        token = self._token
        return lambda *results: callback(*args, *results) if token == self._token else None

    def _call_later(self, delay, callback, *args):
        self._scheduler.call_later(delay, self._bind_to_process(callback, *args))

    def _call_after_commit(self, callback, *args):
        self.node.call_after_commit(self._bind_to_process(callback, *args))

    def _call_if_attached(self, callback, *args):
        """Call now, or after a suspension. Otherwise `_attach` makes up for the call."""
        if self.node.engine and self._attached_engine is self.node.engine:
            self.node.bind_to_engine(self._bind_to_process(callback, *args))()

    def kill(self):
        self._checker.on_handler_killed(self, [job.message for job in self._jobs])
        for job in self._jobs:
            self._end_wait(job)
        if self.node.engine:
            self.node.engine.suspend_handler(self._token)
        self._start_process()
        if self.node.engine:
            self.reconnect()

    def reconnect(self):
        attach = self.node.bind_to_engine(self._bind_to_process(self._attach))
        self._scheduler.call_later(self._rng.choice((0, 0, 0.005, 0.4)), attach)

    def _attach(self):
        engine = self.node.engine
        if self._is_attached:
            return
        self._attached_engine = engine
        for token in engine.list_orphan_tokens():
            if token.startswith(self._name) and token != self._token:
                engine.release_jobs(token, None)
        config = WorkerConfig(
            self._token,
            "bot",
            self._methods,
            self.concurrency,
            self.retry_safe,
            acknowledges=self._acknowledges,
            timeout=self._timeout,
            max_attempts=self.max_attempts,
        )
        engine.attach_handler(config, {job.row_id for job in self._jobs})
        for job in self._jobs:
            job.wait_records = None
            self._send_output(job, 0)
            self._register_wait(job)
            if job.reply:
                job.reply()

    def on_event(self, event):
        match event:
            case events.JobsAssigned(self._token, records):
                for record in records:
                    message = self._checker.check_job(self.node, record)
                    self._call_after_commit(self._receive_job, Job(record.row_id, message))
            case events.JobCancelled(self._token, record):
                self._call_after_commit(self._stop_job, record.row_id)
            case events.MessagesChanged() if self._is_attached:
                for job in self.running_jobs:
                    if job.wait_records and job.wait_records[1].state in states.TERMINAL_STATES:
                        awaited = job.awaited
                        self._end_wait(job)
                        job.awaited = awaited  # After a crash before the commit, it waits again.
                        self._call_after_commit(self._finish_job, job)

    # Running a job

    def _receive_job(self, job):
        self._jobs.append(job)
        self._unstarted_jobs.append(job)
        self._call_later(self._rng.choice((0, 0, 0.002, 0.02)), self._start_next_job)

    def _start_next_job(self):
        if not self._unstarted_jobs:
            return
        self.running_jobs.append(job := self._unstarted_jobs.popleft())
        self._checker.on_job_started(self, job)
        if self._acknowledges:
            self._call_if_attached(
                lambda: self.node.engine.acknowledge_start(self._token, [job.row_id])
            )
        on_sent = self._bind_to_process(self._on_child_sent, job)
        if job.message.output:
            self._produce_output(job)
        elif not self._workload.send_from_handler(self.node, job.row_id, job.message, on_sent):
            self._call_later(choose_work_seconds(self._rng), self._finish_job, job)

    def _produce_output(self, job):
        if job not in self.running_jobs or job.output == job.message.output:
            self._finish_job(job)
            return
        start = len(job.output)
        job.output = job.message.output[: start + len(job.message.output) // 3 + 1]
        self._call_if_attached(self._send_output, job, start)
        self._call_later(self._rng.choice((0, 0.02, 0.7)), self._produce_output, job)

    def _send_output(self, job, start):
        if job.output and (record := self.node.engine.find_job("bot", job.row_id)):
            offset = len(job.output[:start].encode())
            if self.node.engine.append_output(record, job.output[start:], offset) < offset:
                self._send_output(job, 0)

    def _stop_job(self, row_id):
        for job in self._jobs:
            if job.row_id == row_id:
                delay = self._rng.choice((0, 0, 0, 0.3, 12))
                self._call_later(delay, self._finish_job, job, _CANCELLED_ERROR)

    def _finish_job(self, job, error=None):
        if job.reply:
            return
        (self.running_jobs if job in self.running_jobs else self._unstarted_jobs).remove(job)
        self._end_wait(job)
        is_temporary = error is None and self._rng.random() < job.message.temporary_failure_rate
        job.reply = partial(self._send_reply, job, error, is_temporary)
        self._call_if_attached(job.reply)

    def _send_reply(self, job, error, is_temporary):
        engine, delay = self.node.engine, self._rng.choice((0, 0.2, None))
        if not is_temporary:
            send_reply(self.node, job.row_id, job.message, error, engine)
        elif record := engine.find_job("bot", job.row_id):
            if engine.retry_later(record, delay):
                self._checker.on_retry_scheduled(self, job, record.inbound.retry_count, delay)
            else:
                job.message.has_exhausted_attempts = True
                send_reply(self.node, job.row_id, job.message, HANDLER_ERROR, engine)
        self._call_after_commit(self._jobs.remove, job)

    # Waiting for a child or a question

    def _on_child_sent(self, job, child):
        if child and not job.reply and (child.is_question or self._rng.random() < 0.6):
            job.awaited = child
            job.message.awaited_children.append(child)
            self._call_if_attached(self._register_wait, job)
            is_unanswered = child.is_question and child.recipient != "desk"
            self._check_wait_timeout(job, is_unanswered or self._rng.random() < 0.3)
        else:
            self._call_later(choose_work_seconds(self._rng), self._finish_job, job)

    def _check_wait_timeout(self, job, has_timeout):
        """Most waits have no timeout, so only slot lending or deadlock detection ends them.

        Neither helps if the recipient's node has left the team, or its mailbox is full.
        """
        if has_timeout or self._checker.removed_ids or limits.UNREAD_MESSAGES == 1:
            self._call_later(_WAIT_TIMEOUT_SECONDS, self._finish_job, job)
        elif job.awaited:
            # A suspension can last a month, which is too long to poll through.
            delay = 60 if self.node.is_suspended else _WAIT_TIMEOUT_SECONDS
            self._call_later(delay, self._check_wait_timeout, job, False)

    def _register_wait(self, job):
        if not (child := job.awaited):
            return
        record = self.node.engine.find_job("bot", job.row_id)
        awaited = self.node.storage.find_message(LOCAL_NODE_ID, child.sender, child.id)
        if record and awaited and awaited.state not in states.TERMINAL_STATES:
            job.wait_records = (record, awaited)
            self.node.engine.begin_wait(record, awaited)
            self._checker.wait_start_times[job] = self._scheduler.now
        else:
            self._call_after_commit(self._finish_job, job)

    def _end_wait(self, job):
        if job.wait_records and self.node.engine and self._attached_engine is self.node.engine:
            self.node.engine.end_wait(*job.wait_records)
        if job in self._checker.wait_start_times and self.node.engine:
            self.node.call_after_commit(partial(self._checker.wait_start_times.pop, job, None))
        job.awaited = job.wait_records = None
