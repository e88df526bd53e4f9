"""The engine's interface for what a running job does: output, questions, retries and stopping."""

from collections.abc import Generator
from contextlib import contextmanager

from msgspec.structs import replace

from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.cards import Card, DirectoryEntry
from conduit.model.message import LOCAL_NODE_ID, ErrorInfo, MessageRecord, Question
from conduit.model.output import OutputCursor
from conduit.model.questions import create_question_request
from conduit.protocol.delivery.workers import Worker
from conduit.protocol.engine.parts import EngineParts


class JobInterface(EngineParts):
    """A job is a request that a local agent has received."""

    def append_output(self, job: MessageRecord, text: str, offset: int) -> int:
        """Add what is new of `text`, which begins at byte `offset`. Return the output's size."""
        self._environment.begin_command()
        if job.state in states.TERMINAL_STATES or job.is_detached:
            return offset + len(text.encode(errors="replace"))
        return self._output.append(job, text, offset)

    def poll_output(self, message: MessageRecord, cursor: OutputCursor, *, can_wait: bool) -> None:
        """Ask for a sent message's output. Repeat the call if no `OutputReceived` follows."""
        self._environment.begin_command()
        self._output.poll(message, cursor, can_wait=can_wait)

    def request_input(
        self,
        job: MessageRecord,
        question_id: str,
        text: str,
        choices: list[str],
        approver: str = "",
    ) -> MessageRecord:
        """Send a question to `job`'s sender or to `approver`, or return the one with its id."""
        self._environment.begin_command()
        known = self._storage.find_message(LOCAL_NODE_ID, job.envelope.recipient, question_id)
        if known and known.envelope.question and known.envelope.parent_id == job.envelope.id:
            return known
        if job.is_stopping or not job.is_active:
            cause = "That request has ended, so nobody can be asked about it."
            raise ConduitError(ErrorCode.ALREADY_FINISHED, cause)
        reply_to = ""
        if job.envelope.room and not approver:  # Its author's node has no request to attach it to.
            approver, reply_to = job.envelope.room.author, job.envelope.id
        entry = self._get_approver(job, approver) if approver else self._get_requester(job)
        question = Question(choices, is_approval=bool(approver))
        request = create_question_request(job, entry, question_id, text, question)
        request.reply_to = reply_to
        return self._sender.send(request, entry)

    def get_open_question(self, message: MessageRecord) -> MessageRecord | None:
        """Return the oldest question about `message` that its sender has yet to answer."""
        questions = map(self._storage.get_message, message.question_row_ids)
        return next(filter(None, questions), None)

    def retry_later(self, job: MessageRecord, delay: float | None) -> bool:
        """`job` failed temporarily. Return False if it has no attempt left, and must be ended."""
        self._environment.begin_command()
        return self._dispatcher.retry_later(job, delay)

    def find_slot_holder(self, job: MessageRecord) -> Worker | None:
        """Return the handler that runs `job`, if it has `holds_slots`."""
        token = job.worker_token
        workers = self._dispatcher.list_workers() if token else ()
        return next((w for w in workers if w.config.token == token and w.config.holds_slots), None)

    @contextmanager
    def retain_slot(self, job: MessageRecord) -> Generator[None]:
        """Keep the slot of `job`, which the block ends while its handler is still running."""
        worker = self.find_slot_holder(job)
        lender_row_id = worker.find_lender(job.row_id) if worker else 0
        yield
        if worker:
            worker.add_finished_job(job, lender_row_id)

    def restore_slots(self, token: str, running_row_ids: list[int]) -> None:
        """Give handler `token` back the slots of its requests that have ended and still run."""
        worker = next(w for w in self._dispatcher.list_workers() if w.config.token == token)
        for job in filter(None, map(self._storage.get_message, running_row_ids)):
            is_own = job.inbound and job.envelope.recipient == worker.config.mailbox
            if is_own and job.state in states.TERMINAL_STATES and job.row_id not in worker.jobs:
                worker.add_finished_job(job)

    def cancel_received(self, job: MessageRecord) -> None:
        """Cancel a request on behalf of its recipient's owner."""
        self._environment.begin_command()
        if job.state not in states.TERMINAL_STATES:
            address = self._directory.get_address(LOCAL_NODE_ID, job.envelope.recipient)
            reason = ErrorInfo(ErrorCode.CANCELLED, f"Cancelled by the owner of {address}.")
            self._receiver.stop(job, reason)

    def list_pool_workers(self, pool: str) -> list[DirectoryEntry]:
        """Return the online workers of the address `any:NAME`."""
        return self._pool_workers.list_online(pool)

    def list_pool_candidates(self, job: MessageRecord) -> list[DirectoryEntry]:
        """Return those of `list_pool_workers` that take the sender and the method of `job`."""
        return self._pool_workers.list_candidates(job.envelope)

    def get_remaining_delay(self, message: MessageRecord) -> float:
        self._environment.clock.refresh()
        return max(message.envelope.not_before - self._environment.clock.now, 0)

    def _get_requester(self, job: MessageRecord) -> DirectoryEntry:
        """A question needs no contract, and no card: a guest publishes none."""
        node_id, mailbox = job.source_node_id, job.envelope.sender
        if node_id and node_id not in self._peers.connections:
            cause = "The node that sent this request was removed, so it cannot be asked."
            raise ConduitError(ErrorCode.NOT_ALLOWED, cause)
        card = self._directory.find_card(node_id, mailbox) or Card(mailbox)
        return self._directory.create_entry(node_id, replace(card, methods={}, allow=[]))

    def _get_approver(self, job: MessageRecord, address: str) -> DirectoryEntry:
        entry = self._directory.resolve(address)
        if (entry.node, entry.card.name) == (job.source_node_id, job.envelope.sender):
            raise ConduitError(
                ErrorCode.NOT_ALLOWED,
                f"{entry.address} sent this request, so it cannot also approve it.",
                hint="Send the request under another agent name.",
            )
        return entry
