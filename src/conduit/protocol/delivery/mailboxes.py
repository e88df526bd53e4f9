"""Collecting messages. One is leased first, and is read only once the collector confirms it."""

from collections.abc import Callable, Hashable, Iterator

from msgspec import Struct

from conduit import limits
from conduit.model import states
from conduit.model.message import MessageRecord, UnreadKind
from conduit.protocol.delivery.admission import Admission
from conduit.protocol.delivery.outcomes import get_expiry_error
from conduit.protocol.delivery.rate_limits import RateLimiter
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.environment import Environment

MAX_BATCH_BYTES = 16 * limits.MIB


class _Lease(Struct, gc=False):
    """It lapses if the message changes state, for what is unread is then something else."""

    message: MessageRecord
    state_change: tuple[str, float]  # The last entry of the history when it was granted.
    is_budgeted: bool


class Mailboxes:
    """The leases on unread requests and outcomes. A holder is whatever identifies a collector."""

    def __init__(
        self,
        environment: Environment,
        state_machine: MessageStateMachine,
        admission: Admission,
        rate_limiter: RateLimiter,
        on_reopen: Callable[[str], None],
    ) -> None:
        """`on_reopen` is called with a mailbox to which a leased message has returned."""
        self._clock = environment.clock
        self._storage = environment.storage
        self._state_machine = state_machine
        self._admission = admission
        self._rate_limiter = rate_limiter
        self._on_reopen = on_reopen
        self._leases: dict[int, _Lease] = {}
        self._notification_cursors: dict[str, int] = {}  # Up to this row, all are notifications.
        self._by_holder: dict[Hashable, dict[int, _Lease]] = {}

    def is_leased(self, message: MessageRecord) -> bool:
        lease = self._leases.get(message.row_id)
        return lease is not None and lease.state_change is message.history[-1]

    def is_available(self, message: MessageRecord) -> bool:
        """Return whether `message` is unread and not leased. If its ttl has elapsed, expire it."""
        if not message.unread_kind or (self._leases and self.is_leased(message)):
            return False
        if message.expires_at and message.expires_at <= self._clock.now:
            self._state_machine.transition_to(message, states.EXPIRED, get_expiry_error(message))
            return False
        return True

    def is_withdrawable(self, message: MessageRecord) -> bool:
        """Return whether `message` is an unread request that can safely run elsewhere."""
        inbound = message.inbound
        if inbound is None or message.unread_kind != UnreadKind.REQUEST or self.is_leased(message):
            return False
        return not message.is_restored and (not inbound.run_count or inbound.retry_safe)

    def iter_unread(self, mailbox: str) -> Iterator[MessageRecord]:
        """Yield what could be handed to `mailbox`: outcomes first, and then requests."""
        yield from filter(self.is_available, self._storage.iter_unread_replies(mailbox))
        if self._state_machine.get_unread_count(mailbox):
            withheld: set[tuple[str, str]] = set()  # Senders whose next request is being validated.
            for message in filter(self.is_available, self._storage.iter_unread_requests(mailbox)):
                if withheld and (message.source_node_id, message.envelope.sender) in withheld:
                    continue
                if self._admission.recheck(message):
                    yield message
                elif message.unread_kind == UnreadKind.REQUEST:
                    withheld.add((message.source_node_id, message.envelope.sender))

    def find_message_needing_turn(self, mailbox: str, hourly_limit: int) -> MessageRecord | None:
        """Spends none of `hourly_limit`, but marks the requests that exceed it as held."""
        if reply := next(
            filter(self.is_available, self._storage.iter_unread_replies(mailbox)), None
        ):
            return reply
        is_leading_notification, cursor = True, self._notification_cursors.get(mailbox, 0)
        for message in self._storage.iter_unread_requests(mailbox, cursor):
            room = message.envelope.room
            is_notification = message.envelope.no_reply and not (room and room.is_mention)
            is_leading_notification = is_leading_notification and is_notification
            if is_leading_notification:
                self._notification_cursors[mailbox] = message.row_id
            if is_notification or not self.is_available(message):
                continue
            if not self._rate_limiter.is_within_limit(message, hourly_limit):
                self._rate_limiter.consume(message, hourly_limit)  # It fails, and holds it.
            elif self._admission.recheck(message):
                return message
        return None

    def get_unread_payload(self, message: MessageRecord) -> bytes:
        if message.unread_kind == UnreadKind.REPLY:
            return self._storage.get_result(message)
        return self._storage.get_params(message)

    def collect(
        self, mailbox: str, holder: Hashable, limit: int, hourly_limit: int = 0
    ) -> list[MessageRecord]:
        """Lease up to `limit` messages. `hourly_limit` is each sender's budget of requests."""
        batch: list[MessageRecord] = []
        size = 0
        for message in self.iter_unread(mailbox):
            is_request = message.unread_kind == UnreadKind.REQUEST
            is_budgeted = bool(hourly_limit) and is_request and not message.envelope.is_passive_post
            if not is_budgeted or self._rate_limiter.consume(message, hourly_limit):
                self.lease(message, holder, is_budgeted)
                batch.append(message)
                size += len(self.get_unread_payload(message))
                if len(batch) >= limit or size >= MAX_BATCH_BYTES:
                    break
        return batch

    def lease(self, message: MessageRecord, holder: Hashable, is_budgeted: bool = False) -> None:
        lease = self._leases[message.row_id] = _Lease(message, message.history[-1], is_budgeted)
        self._by_holder.setdefault(holder, {})[message.row_id] = lease
        self._state_machine.count_delivery(message)

    def confirm(self, holder: Hashable, row_ids: list[int]) -> None:
        for lease in self._end_leases(holder, row_ids):
            self._state_machine.mark_read(lease.message)

    def release(self, holder: Hashable, row_ids: list[int] | None, *, unseen: bool = False) -> None:
        """Return messages to their mailboxes: `row_ids`, or all of `holder`'s.

        With `unseen`, no agent saw them, so the hand-over does not count.
        """
        mailboxes = set()
        for lease in self._end_leases(holder, row_ids):
            message = lease.message
            is_reply = message.unread_kind == UnreadKind.REPLY
            mailboxes.add(message.envelope.sender if is_reply else message.envelope.recipient)
            if message.expires_at:
                self._state_machine.schedule_expiry(message.expires_at)
            if unseen:
                self._state_machine.count_delivery(message, -1)
                if lease.is_budgeted:
                    self._rate_limiter.refund(message)
        for mailbox in sorted(mailboxes):
            self._on_reopen(mailbox)

    def _end_leases(self, holder: Hashable, row_ids: list[int] | None) -> list[_Lease]:
        """Remove leases, and return those that had not lapsed."""
        held, valid = self._by_holder.get(holder, {}), []
        for row_id in list(held) if row_ids is None else row_ids:
            lease = held.pop(row_id, None)
            if lease and self._leases.get(row_id) is lease:
                del self._leases[row_id]
                if lease.state_change is lease.message.history[-1]:
                    valid.append(lease)
        if not held:
            self._by_holder.pop(holder, None)
        return valid
