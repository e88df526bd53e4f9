"""The product's guarantees, checked against each node's commits and what each agent receives."""

from collections import defaultdict
from contextlib import suppress
from functools import partial

from conduit.errors import ConduitError
from conduit.model import states
from conduit.model.message import LOCAL_NODE_ID
from tests.simulation.tracking import HANDLER_ERROR, Snapshot, require

# A clock offset is measured to within half of a round trip, and none over 20 s is used.
_TTL_TOLERANCE_SECONDS = 11
_ROW_OVERHEAD_BYTES = 1024


class InvariantChecker:
    def __init__(self, scheduler, nodes):
        self._nodes = nodes
        self._scheduler = scheduler
        self.messages = {}
        self.trace = []
        """What the agents observed, with the times. Equal seeds give equal traces."""
        self.clock_synchronized_ids = set()
        """The nodes that know each other's clock offsets, so that a ttl holds between them."""
        self.removed_ids = set()
        self.worker_ids = set()  # The nodes that were invited as workers.
        self.guest_rights = {}  # By the guest's id: the agents that it may be allowed to call.
        self.narrowed_nodes = {}  # Whose `bot` lost the method `legacy`: True once committed.
        self.rejected_ids = defaultdict(
            set
        )  # By node id: the peers whose removal it has committed.
        self.nodes_with_timeouts = set()
        self.wait_start_times = {}  # By the job that is blocked.
        self._interrupted_nodes = set()
        self._last_started_row_ids = {}

    # Commits

    def on_commit(self, node, record):
        message, snapshot = self.messages[record.envelope.id], Snapshot.from_record(record)
        if message.is_pooled:
            self._follow_assignment(node, record, message)
        if node in message.pruned_on:
            require(snapshot.is_final, "at most once", message)  # A replayed cancel's tombstone.
            return
        if node not in message.committed:
            if node is message.source:
                message.row_id = record.row_id
                message.deadline = self._scheduler.now + message.delay + (message.ttl or 0)
            if record.inbound:
                self._check_admission(node, record, message, snapshot)
        message.committed[node] = snapshot
        if record.inbound:
            message.recipient_states |= snapshot.passed_states
            self._check_dependents(node, record, message)
        if snapshot.error_code == "deadlock" and record.inbound and node not in message.finished_at:
            oldest_wait = min(self.wait_start_times.values(), default=self._scheduler.now)
            require(self._scheduler.now - oldest_wait > 2, "deadlock needs a long wait", message)
        if snapshot.is_final:
            message.finished_at.setdefault(node, self._scheduler.now)
        if snapshot.state == states.EXPIRED and self._is_ttl_exact(message):
            early_seconds = message.deadline - self._scheduler.now
            require(early_seconds < _TTL_TOLERANCE_SECONDS, "ttl keeps its length", message)

    def _follow_assignment(self, node, record, message):
        if node is message.source:
            worker_id = record.destination_node_id or message.node_ids[0]
            message.node_ids = (message.node_ids[0], worker_id)
            message.destination = next(n for n in self._nodes if worker_id in n.node_ids)
            is_in_team = worker_id == node.id or not self.guest_rights.keys() & message.node_ids
            require(is_in_team, "pool stays in the team", message)
        elif record.state not in states.TERMINAL_STATES:  # It may be a new attempt.
            message.pruned_on.discard(node)
            message.finished_at.pop(node, None)

    def _check_dependents(self, node, record, message):
        if record.state in states.TERMINAL_STATES and record.worker_token == "":
            for child in message.awaited_children:
                if child.is_question and child.source is node:
                    question = node.storage.find_message(LOCAL_NODE_ID, child.sender, child.id)
                    is_open = question is not None and question.is_active
                    require(not is_open, "question ends with its request", message)

    def _check_admission(self, node, record, message, snapshot):
        source_id = record.source_node_id
        require(source_id not in self.rejected_ids[node.id], "removed node is rejected", message)
        if snapshot.state not in states.FAILURE_STATES:
            self._check_contract(node, message)
        if message.is_from_guest:
            stored_bytes = sum(
                _ROW_OVERHEAD_BYTES + other.envelope.size
                for other in list_records(node)
                if other.source_node_id == source_id
            )
            quota = node.engine.settings.guest_quota_bytes
            require(stored_bytes <= quota, "guest quota", stored_bytes, message)

    def _check_contract(self, node, message):
        is_obsolete = (message.recipient, message.method) == ("bot", "legacy")
        require(not (is_obsolete and self.narrowed_nodes.get(node)), "contract is checked", message)
        if message.is_from_guest:
            rights = self.guest_rights[message.node_ids[0]]
            require(message.recipient in rights, "guest rights", message)

    def check_storage(self, node):
        """Compare the storage with what was committed, after a restart or after pruning."""
        records = {record.envelope.id: record for record in list_records(node)}
        for message in self.messages.values():
            if node not in message.committed or node in message.pruned_on:
                continue
            record = records.get(message.id)
            if record is None or record.is_pruned:
                self._check_pruning(node, message)
                message.pruned_on.add(node)
            else:
                is_equal = Snapshot.from_record(record) == message.committed[node]
                require(is_equal, "commit is durable", message)

    def _check_pruning(self, node, message):
        snapshot = message.committed[node]
        require(snapshot.is_final, "pruning keeps unanswered requests", message)
        if node is message.source and snapshot.state != states.CANCELLED:
            is_read = snapshot.outcome in message.collected_outcomes
            require(is_read, "pruning keeps unread replies", message)
        age = self._scheduler.now - message.finished_at[node]
        is_due = age + 0.1 >= node.engine.settings.retention_days * 86_400
        require(is_due, "clock step prunes nothing", message)

    # What the source reports to its clients

    def on_status_reported(self, record, snapshot):
        message = self.messages[record.envelope.id]
        self.trace.append((self._scheduler.now, message.id, repr(snapshot)))
        previous, message.reported = message.reported, snapshot
        node = message.source
        require(node in message.committed, "queued follows the sender's commit", message)
        if previous and previous.is_final:
            require(snapshot == previous, "terminal state is final", previous, message)
        if snapshot.state == states.ACCEPTED:
            has_carrier = node.broker_ids or len(node.engine.list_peer_ids()) > 1
            require(has_carrier or self.removed_ids, "accepted needs a broker or relay", message)
        self._check_receipts(message, snapshot)
        if snapshot.state == states.ANSWERED:
            self._check_reply(message, record, snapshot)
        elif snapshot.state in states.FAILURE_STATES:
            self._check_failure(message, record, snapshot)

    def _check_receipts(self, message, snapshot):
        """Only a reply may precede the recipient's commit, and only that of `read`."""
        claimed = snapshot.passed_states & {states.DELIVERED, states.READ}
        is_local = message.source is message.destination
        if claimed and (is_local or (message.start_count and snapshot.state == states.ANSWERED)):
            claimed = {states.DELIVERED}
        require(
            claimed <= message.recipient_states, "receipt follows the recipient's commit", message
        )

    def _check_reply(self, message, record, snapshot):
        node = message.source
        require(message.committed[node] == snapshot, "answered is on the sender's disk", message)
        require(message.was_replied_to, "answered needs a reply", message)
        reply = (node.storage.get_result(record), node.files.read_all(record.reply_attachments))
        require(reply == (message.result, message.reply_files), "reply is unaltered", message)

    def _check_failure(self, message, record, snapshot):
        require(self._has_cause(message, snapshot), "failure has a cause", snapshot.error, message)
        if message.is_from_guest and message.recipient == "bot":  # A collector chooses its text.
            require(snapshot.error != HANDLER_ERROR, "guest errors are redacted", message)
        if snapshot.is_final and snapshot.error_code != "not_allowed" and record.transmitted:
            remote = message.committed.get(message.destination)
            is_equal = remote and remote.state == snapshot.state
            if is_equal and not (message.is_from_guest or message.is_pooled):  # These are reworded.
                is_equal = remote.error == snapshot.error
            require(is_equal, "failure is the recipient's", message)

    def _has_cause(self, message, snapshot):
        if snapshot.state == states.CANCELLED:
            return message.is_cancelled or message.is_dependent
        if snapshot.state == states.EXPIRED:
            return message.ttl is not None
        return {
            "handler_failed": message.handler_error or message.has_exhausted_attempts,
            "handler_timeout": message.destination in self.nodes_with_timeouts,
            "deadlock": message.is_dependent,
            "already_finished": message.is_question,
            "interrupted": message.destination in self._interrupted_nodes,
            "unknown_method": message.destination in self.narrowed_nodes,
            "not_allowed": self.removed_ids or message.is_from_guest,
            "too_large": message.is_from_guest,
        }.get(snapshot.error_code)

    # What the agents receive

    def check_content(self, node, record):
        """`record` is being handed to an agent of `node`. Return its TrackedMessage."""
        message, envelope = self.messages[record.envelope.id], record.envelope
        is_addressee = envelope.recipient == message.recipient and (
            message.is_pooled or node is message.destination
        )
        require(is_addressee, "correct recipient", message)
        content = node.storage.get_params(record), node.files.read_all(envelope.attachments)
        require(content == (message.params, message.files), "request is unaltered", message)
        is_rejected = record.source_node_id in self.rejected_ids[node.id]
        require(not is_rejected, "removed node is rejected", message)
        self._check_contract(node, message)
        if (
            node.id in self.clock_synchronized_ids
            and message.source.id in self.clock_synchronized_ids
        ):
            is_due = self._scheduler.now + 0.01 >= message.not_before
            require(
                is_due or (message.is_pooled and message.start_count),
                "delay and backoff are kept",
                message,
            )
        return message

    def check_job(self, node, record):
        message = self.check_content(node, record)
        require(not message.is_question, "no handler answers a question", message)
        return message

    def check_not_overdue(self, message):
        if self._is_ttl_exact(message):
            late_seconds = self._scheduler.now - message.deadline
            require(late_seconds < _TTL_TOLERANCE_SECONDS, "ttl keeps its length", message)

    def on_handler_killed(self, handler, messages):
        self._interrupted_nodes.add(handler.node)
        for message in messages:
            message.may_run_again |= handler.retry_safe
        for message in self.messages.values():  # The node may have lost a reply's commit.
            if handler.retry_safe and handler.node in message.committed and message.start_count:
                message.may_run_again |= not message.committed[handler.node].is_final

    def on_retry_scheduled(self, handler, job, retry_count, delay):
        message = job.message
        require(retry_count < handler.max_attempts, "attempts are limited", message)
        message.may_run_again = True
        retry_at = self._scheduler.now + (delay or 0)
        handler.node.call_after_commit(partial(setattr, message, "not_before", retry_at))
        message.unsafe_jobs = [other for other in message.unsafe_jobs if other is not job]

    def on_job_started(self, handler, job):
        message = job.message
        if not handler.retry_safe:
            message.unsafe_jobs.append(job)
        # A pool may give a job to another worker while a retry-safe one is running it.
        is_allowed = not message.start_count or message.may_run_again or message.is_pooled
        require(is_allowed and len(message.unsafe_jobs) <= 1, "at most once", message)
        require(handler.node in message.committed, "job follows its commit", message)
        message.may_run_again = False
        running = [job.message for job in handler.running_jobs]
        lender_count = sum(any(map(job.lends_to, running)) for job in running)
        is_within_limit = len(running) - lender_count <= handler.concurrency
        require(is_within_limit, "concurrency limit", [job.id for job in running])
        # A request that an ancestor on this node waits for may overtake the queue.
        ancestors = (job for job in message.iter_lineage() if handler.node in job.committed)
        self._record_start(message, is_ordered=not any(job.lends_to(message) for job in ancestors))

    def on_request_collected(self, message, is_redelivered):
        require(not message.start_count or is_redelivered, "at most once", message)
        self._record_start(message, is_ordered=True)

    def _record_start(self, message, *, is_ordered):
        self.trace.append((self._scheduler.now, message.id, "started"))
        if is_ordered and not (message.start_count or message.is_pooled or message.delay):
            stream = (message.node_ids, message.sender, message.recipient)
            require(message.row_id > self._last_started_row_ids.get(stream, 0), "order", message)
            self._last_started_row_ids[stream] = message.row_id
        message.start_count += 1

    def on_outcome_collected(self, message_id, outcome, is_redelivered):
        message = self.messages[message_id]
        is_new = outcome not in message.collected_outcomes
        require(is_new or is_redelivered, "outcome is delivered once", message)
        message.collected_outcomes.append(outcome)

    def _is_ttl_exact(self, message):
        is_synchronized = self.clock_synchronized_ids.issuperset(
            {*message.node_ids, *(node.id for node in message.committed)}
        )
        return is_synchronized and message.ttl is not None and message.source in message.committed

    # Directories

    def check_directory(self, node):
        engine = node.engine
        for peer_id in engine.list_peer_ids():
            require(not engine.get_peer_status(peer_id).is_cloned, "no false clone report", node)
        for member_id in (node.id, *member_ids) if (member_ids := engine.list_member_ids()) else ():
            is_worker = member_id in self.worker_ids
            require(engine.is_worker(member_id) == is_worker, "role is the invitation's", node)
        if node.id in self.guest_rights:
            with suppress(ConduitError):  # The node has a `reviewer` of its own.
                entry = engine.resolve_address("reviewer")
                require(entry.node == LOCAL_NODE_ID, "bare name stays in the team", entry.address)
            names = {entry.name for entry in engine.list_directory() if entry.node}
            require(names <= {"bot", "desk", "reviewer"}, "guest sees only its agents", names)

    # The end of a run

    def find_unfinished(self, node_ids, ignored_ids):
        """Return a message from `node_ids` that has yet to end. A removed node confirms nothing."""
        for message in self.messages.values():
            if not message.committed or message.is_reply_deferred:
                continue
            source_id, destination_id = message.node_ids
            if source_id not in node_ids or destination_id in ignored_ids:
                continue
            snapshot = message.committed[message.source]
            has_ended = snapshot.is_final or (
                destination_id not in node_ids and snapshot.state in states.TERMINAL_STATES
            )
            is_collected = message.sender == "desk" and snapshot.state != states.CANCELLED
            if not has_ended or (
                is_collected and snapshot.outcome not in message.collected_outcomes
            ):
                return message
        return None

    def check_history(self):
        for message in self.messages.values():
            if message.reported and message.reported.claims_unread:
                require(not message.start_count, "unread never ran", message)


def list_records(node):
    """Return every message in the node's storage, without writing to it."""
    storage = node.storage
    return [*filter(None, map(storage.get_message, range(1, storage._last_row_id + 1)))]
