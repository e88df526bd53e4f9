"""The only code that changes a message, together with everything that follows from a change."""

import math
from collections import OrderedDict

from msgspec.structs import replace

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.message import (
    PENDING_TRANSITIONS,
    AttachmentSet,
    ErrorInfo,
    InboundState,
    MessageRecord,
    OutboundState,
    PendingItem,
    UnreadKind,
)
from conduit.model.states import State
from conduit.protocol.delivery.outcomes import ERRORS_AFTER_EARLIER_RUN
from conduit.protocol.delivery.statistics import OutcomeStatistics
from conduit.protocol.environment import Environment

_MAX_REVISION = 2**62
_STATE_NAMES = {state: state.value for state in State}  # A history is encoded faster without enums.
_DEPENDENT_SWEEP_INTERVAL = 16


class MessageStateMachine:
    """Each method saves the record, and notes who must be told: local clients, or its source."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._clock = environment.clock
        self._storage = environment.storage
        self.statistics = OutcomeStatistics()
        self._changed: dict[int, MessageRecord] = {}
        self._reports_due: dict[int, MessageRecord] = {}
        self._linked_changes: OrderedDict[int, MessageRecord] = OrderedDict()
        self._unread_counts: dict[str, int] = {}
        self._unread_bytes: dict[str, int] = {}
        for mailbox, count, size in self._storage.load_unread_totals():
            self._unread_counts[mailbox], self._unread_bytes[mailbox] = count, size
        self._next_expiry = -math.inf  # So that the first timer looks at the stored deadlines.

    # Queries and output

    def get_unread_count(self, mailbox: str) -> int:
        return self._unread_counts.get(mailbox, 0)

    def get_unread_counts(self) -> dict[str, int]:
        return {mailbox: count for mailbox, count in self._unread_counts.items() if count}

    def check_capacity(self, mailbox: str, address: str, size: int) -> None:
        """Refuse a request of `size` bytes if `mailbox` is full."""
        count = self._unread_counts.get(mailbox)
        if count and (
            count >= limits.UNREAD_MESSAGES
            or self._unread_bytes[mailbox] + size > limits.UNREAD_BYTES
        ):
            raise ConduitError(
                ErrorCode.MAILBOX_FULL,
                f"{address} has {count:,} unread messages "
                f"({self._unread_bytes[mailbox] // limits.MIB:,} MiB), which is all that a mailbox "
                "holds.",
                hint="It takes more once it has read some.",
            )

    def take_changed(self) -> list[MessageRecord]:
        changed, self._changed = list(self._changed.values()), {}
        return changed

    def take_linked_change(self) -> MessageRecord | None:
        """Return the next changed question, pool job, room message or request with dependents."""
        return self._linked_changes.popitem(last=False)[1] if self._linked_changes else None

    def take_reports_due(self) -> list[MessageRecord]:
        """Return the messages whose source node must be sent a new report."""
        due, self._reports_due = list(self._reports_due.values()), {}
        return due

    def schedule_expiry(self, deadline: float) -> None:
        self._next_expiry = min(self._next_expiry, deadline)
        self._clock.schedule_timer(deadline)

    def take_due_expiry(self) -> bool:
        """Return whether a ttl may have elapsed. If so, the caller schedules the next expiry."""
        if self._next_expiry > self._clock.now:
            self._clock.schedule_timer(self._next_expiry)
            return False
        self._next_expiry = math.inf
        return True

    def request_notification(self, message: MessageRecord) -> None:
        """List `message` among the changed ones, although it has not changed."""
        self._changed[message.row_id] = message

    # The state

    def insert(self, message: MessageRecord, state: State, error: ErrorInfo | None = None) -> None:
        """Store a new message. If it is unfinished and for this node, it becomes unread."""
        clock = self._clock
        message.state, message.error, message.updated_at = state, error, clock.retention_time
        if message.outbound and state == states.DELIVERED:
            message.history.append((_STATE_NAMES[states.QUEUED], clock.unix_time))
        message.history.append((_STATE_NAMES[state], clock.unix_time))
        self._storage.insert_message(message)
        if error:
            self.statistics.record_outcome(message, clock.now)
        self._changed[message.row_id] = message
        if message.expires_at:
            self.schedule_expiry(message.expires_at)
        if inbound := message.inbound:
            if error is None and not (message.outbound and message.outbound.pending_item):
                self._set_unread(message, UnreadKind.REQUEST)
                if message.envelope.room:
                    self._linked_changes[message.row_id] = message
            if message.source_node_id:
                inbound.report_pending = True
                self._reports_due[message.row_id] = message

    def transition_to(
        self,
        message: MessageRecord,
        state: State,
        error: ErrorInfo | None = None,
        sync: bool = True,
    ) -> None:
        """Without `sync`, no output may depend on the change until a later commit."""
        assert state in states.TRANSITIONS[message.state] or message.can_transition_to(state)
        if error and message.has_earlier_run:
            error = ERRORS_AFTER_EARLIER_RUN.get(error, error)
        was_read = message.state == states.READ
        message.state, message.error = state, error
        message.history.append((_STATE_NAMES[state], self._clock.unix_time))
        unread_kind = UnreadKind.NONE
        if state in states.TERMINAL_STATES:
            self.statistics.record_outcome(message, self._clock.now)
            message.expires_at = 0.0
            if message.inbound:
                message.inbound.worker_token = ""
            if message.outbound and message.outbound.pending_item == PendingItem.HELD:
                message.outbound.pending_item = PendingItem.NONE
            # The sender is told the outcome, unless it caused it or said that it needs none.
            is_declined = message.envelope.no_reply and (was_read or state == states.ANSWERED)
            is_own_cancel = state == states.CANCELLED and message.cancel_requested
            if message.envelope.room and message.envelope.is_post:
                is_declined = True
            if message.outbound and not (is_own_cancel or is_declined):
                unread_kind, message.outbound.delivery_count = UnreadKind.REPLY, 0
        elif state == states.READ or (state == states.DELIVERED and message.is_bridged):
            message.expires_at = 0.0
        elif message.unread_kind == UnreadKind.REQUEST:
            unread_kind = UnreadKind.REQUEST
        if message.unread_kind != unread_kind:
            self._set_unread(message, unread_kind)
        self._record_update(message, sync)

    def store_reply(
        self,
        message: MessageRecord,
        result: bytes,
        attachments: AttachmentSet | None,
        sync: bool = True,
    ) -> None:
        message.reply_attachments = attachments
        self._storage.save_result(message, result)
        self.transition_to(message, states.ANSWERED, None, sync)

    def fail_privately(self, message: MessageRecord, error: ErrorInfo) -> None:
        """Fail `message` with a handler's or a bridge's text, which only members may see."""
        assert message.inbound
        message.inbound.is_error_private = True
        self.transition_to(message, states.FAILED, error)

    def record_skipped_state(self, message: MessageRecord, state: State, unix_time: float) -> None:
        """Note that `message` passed `state`. The caller then makes the transition past it."""
        message.state, message.error = state, None
        message.history.append((_STATE_NAMES[state], unix_time))

    def set_blocked_reason(self, message: MessageRecord, reason: ErrorInfo | None) -> None:
        """Say why an unfinished message is not progressing, or with None that it is again."""
        if message.error != reason and message.state not in states.TERMINAL_STATES:
            message.error = reason
            self._record_update(message)

    def request_cancel(self, message: MessageRecord) -> None:
        message.cancel_requested = True
        self._record_update(message)

    def mark_restored(self, message: MessageRecord) -> None:
        message.is_restored = True
        self._storage.save_message(message)

    def set_bridge_state(self, message: MessageRecord, text: str, transmitted: bool) -> None:
        message.bridge_state, message.transmitted = text, transmitted
        self._storage.save_message(message)

    # Held messages

    def reroute(
        self, message: MessageRecord, node_id: str, recipient: str, digest: int, item: PendingItem
    ) -> None:
        """Give a message of a local agent a new destination, and forget the previous one."""
        self._set_unread(message, UnreadKind.NONE)
        envelope = message.envelope = replace(message.envelope, recipient=recipient, digest=digest)
        sequence = self._storage.allocate_sequence()
        message.outbound = OutboundState(self._environment.boot_id, item, sequence=sequence)
        message.destination_node_id, message.inbound = node_id, None if node_id else InboundState()
        message.transmitted, message.error = False, None
        if envelope.ttl is not None:
            message.expires_at = envelope.not_before + envelope.ttl
            self.schedule_expiry(message.expires_at)
        self._storage.save_route(message)
        self._record_update(message)

    def deliver_locally(self, message: MessageRecord) -> None:
        """Make a message that was held unread in its local mailbox."""
        self._set_unread(message, UnreadKind.REQUEST)
        if not message.is_bridged:
            self.transition_to(message, states.DELIVERED)

    def record_earlier_run(self, message: MessageRecord) -> None:
        message.has_earlier_run = True
        self._storage.save_message(message)

    def return_to_queued(self, message: MessageRecord) -> None:
        """The one step backwards: a pool has taken `message` from its worker."""
        self.record_skipped_state(message, states.QUEUED, self._clock.unix_time)
        self._record_update(message)

    # Dependents

    def add_dependent(self, parent: MessageRecord, message: MessageRecord) -> None:
        """Have `message` cancelled when `parent` ends."""
        row_ids = parent.dependent_row_ids
        if message.row_id in row_ids:
            return
        if row_ids and len(row_ids) % _DEPENDENT_SWEEP_INTERVAL == 0:
            dependents = filter(None, map(self._storage.get_message, row_ids))
            row_ids = tuple(
                m.row_id for m in dependents if m.envelope.question or not m.is_finished
            )
        parent.dependent_row_ids = (*row_ids, message.row_id)
        if message.envelope.question and message.is_active and (inbound := parent.inbound):
            inbound.paused_at = inbound.paused_at or self._clock.now
        self._storage.save_message(parent, False)
        if message.envelope.is_for_requester:
            parent.question_row_ids += (message.row_id,)
            self._changed[parent.row_id] = parent
            if parent.can_transition_to(states.READ):
                self.transition_to(parent, states.READ)

    def close_question(self, parent: MessageRecord, question: MessageRecord) -> None:
        if (inbound := parent.inbound) and inbound.paused_at:
            dependents = filter(None, map(self._storage.get_message, parent.dependent_row_ids))
            if not any(message.envelope.question and message.is_active for message in dependents):
                inbound.paused_seconds += self._clock.now - inbound.paused_at
                inbound.paused_at = 0.0
                self._storage.save_message(parent)
        if question.row_id in parent.question_row_ids:
            row_ids = (row_id for row_id in parent.question_row_ids if row_id != question.row_id)
            parent.question_row_ids = tuple(row_ids)
            self._changed[parent.row_id] = parent
            self._storage.save_message(parent)

    # The mailbox

    def count_delivery(self, message: MessageRecord, change: int = 1) -> None:
        """Count a hand-over of the unread request or outcome, or with -1 take one back."""
        part = message.outbound if message.unread_kind == UnreadKind.REPLY else message.inbound
        assert part
        part.delivery_count += change
        self._storage.save_message(message)

    def mark_read(self, message: MessageRecord) -> None:
        """A collector has confirmed the unread request or outcome."""
        if message.unread_kind == UnreadKind.REQUEST and message.state != states.READ:
            self.transition_to(message, states.READ)
        else:
            # If a crash loses this, an outcome is handed over again, marked as redelivered.
            sync = message.unread_kind == UnreadKind.REQUEST
            self._set_unread(message, UnreadKind.NONE)
            message.updated_at = self._clock.retention_time
            self._storage.save_message(message, sync)

    def assign(
        self, message: MessageRecord, token: str, retry_safe: bool, lender_row_id: int
    ) -> None:
        """Take an unread request out of its mailbox, for the handler `token`."""
        inbound = message.inbound
        assert inbound
        inbound.worker_token, inbound.retry_safe = token, retry_safe
        inbound.lender_row_id = lender_row_id
        inbound.delivery_count += 1
        inbound.assigned_at = self._clock.now
        inbound.paused_at = inbound.paused_seconds = 0.0
        if inbound.retry_at:
            inbound.retry_at = 0.0
            self.set_blocked_reason(message, None)
        self._set_unread(message, UnreadKind.NONE)
        self._storage.save_message(message)

    def unassign(self, message: MessageRecord, *, was_started: bool) -> None:
        """Return an assigned request to its mailbox."""
        assert message.inbound
        message.inbound.worker_token = ""
        message.inbound.delivery_count -= not was_started
        self._set_unread(message, UnreadKind.REQUEST)
        self._storage.save_message(message)
        if message.expires_at:
            self.schedule_expiry(message.expires_at)
        if message.dependent_row_ids:
            self._linked_changes[message.row_id] = message

    def schedule_retry(self, message: MessageRecord, delay: float, reason: ErrorInfo) -> None:
        """Return a request that failed temporarily to its mailbox, until `delay` has elapsed."""
        assert message.inbound
        message.inbound.retry_count += 1
        message.inbound.retry_at = self._clock.now + delay
        self.unassign(message, was_started=True)
        self.set_blocked_reason(message, reason)

    def set_stop_reason(self, message: MessageRecord, reason: ErrorInfo) -> None:
        assert message.inbound
        message.inbound.stop_reason = reason
        self._storage.save_message(message)

    def record_contract_check(self, message: MessageRecord, revision: int) -> None:
        assert message.inbound
        message.inbound.checked_revision = revision

    def expire_now(self, message: MessageRecord) -> None:
        """The source says that the ttl has elapsed, and its clock is the one that counts."""
        if message.expires_at > self._clock.now:
            message.expires_at = self._clock.now
            self.schedule_expiry(message.expires_at)
            self._storage.save_message(message)

    # Retransmission

    def mark_transmitted(self, message: MessageRecord) -> None:
        if not message.transmitted:
            message.transmitted = True
            self._storage.save_message(message)

    def set_pending_item(self, message: MessageRecord, item: PendingItem) -> None:
        """Change what the sender retransmits. From then on, only the recipient decides expiry."""
        outbound = message.outbound
        assert outbound and item in PENDING_TRANSITIONS[outbound.pending_item]
        outbound.pending_item, message.expires_at = item, 0.0
        self._storage.save_message(message)

    def record_report(self, message: MessageRecord, revision: int, attempt_count: int) -> None:
        assert message.outbound
        message.outbound.attempt_count = attempt_count
        message.outbound.next_revision = min(revision, _MAX_REVISION) + 1
        self._storage.save_message(message, False)

    def set_report_pending(self, message: MessageRecord, is_pending: bool) -> None:
        """Report the present state again, or stop reporting it. Losing this change is harmless."""
        assert message.inbound
        message.inbound.report_pending = is_pending
        self._storage.save_message(message, False)
        if is_pending:
            self._reports_due[message.row_id] = message

    def _record_update(self, message: MessageRecord, sync: bool = True) -> None:
        message.updated_at = self._clock.retention_time
        self._changed[message.row_id] = message
        self._storage.save_message(message, sync)
        envelope = message.envelope
        if envelope.pool or envelope.question or envelope.room or message.dependent_row_ids:
            self._linked_changes[message.row_id] = message
        if message.source_node_id and (inbound := message.inbound):
            inbound.revision += 1
            inbound.report_pending = True
            self._reports_due[message.row_id] = message

    def _set_unread(self, message: MessageRecord, unread_kind: UnreadKind) -> None:
        change = (unread_kind is UnreadKind.REQUEST) - (message.unread_kind is UnreadKind.REQUEST)
        message.unread_kind = unread_kind
        if change:
            mailbox, size = message.envelope.recipient, message.envelope.size
            self._unread_counts[mailbox] = self._unread_counts.get(mailbox, 0) + change
            self._unread_bytes[mailbox] = self._unread_bytes.get(mailbox, 0) + change * size
