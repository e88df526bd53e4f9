"""The hourly budget of requests that each sender may have an agent start."""

import math
from collections.abc import Callable, Iterable

import msgspec

from conduit.errors import ErrorCode
from conduit.model.message import ErrorInfo, MessageRecord
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.environment import Environment
from conduit.protocol.membership.team import Membership
from conduit.protocol.storage import RecordKind

_WINDOW_SECONDS = 3600
_BUCKET_SECONDS = 60

type _Buckets = dict[int, int]  # Request counts, by the time at which they leave the window.


class RateLimiter:
    """A sliding window per sender and recipient. It is stored, so a restart refills nothing."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        state_machine: MessageStateMachine,
        on_refill: Callable[[str], None],
    ) -> None:
        """`on_refill` is called with a mailbox whose blocked requests may be within budget."""
        self._clock = environment.clock
        self._storage = environment.storage
        self._membership = membership
        self._state_machine = state_machine
        self._on_refill = on_refill
        records = self._storage.get_records(RecordKind.RATE_LIMIT)
        self._windows = {
            key: msgspec.json.decode(data, type=_Buckets) for key, data in records.items()
        }
        self._refill_at: dict[str, float] = {}
        for key in list(self._windows):
            if not self._get_buckets(key):
                self._put_buckets(key, {})

    def get_key(self, message: MessageRecord) -> str:
        """A non-member chooses its agent names freely, so all of them share one limit."""
        envelope, node_id = message.envelope, message.source_node_id
        sender = envelope.sender
        if node_id and not self._membership.is_member(node_id):
            sender = "*"
        elif not envelope.verified:
            sender = "*@" + sender.partition("@")[2]
        return f"{envelope.recipient}/{node_id}/{sender}"

    def is_within_limit(self, message: MessageRecord, hourly_limit: int) -> bool:
        return (
            not hourly_limit
            or sum(self._get_buckets(self.get_key(message)).values()) < hourly_limit
        )

    def consume(self, message: MessageRecord, hourly_limit: int) -> bool:
        """Count `message` against its sender's limit. If that is exhausted, block the message."""
        if not hourly_limit:
            return True
        key, envelope = self.get_key(message), message.envelope
        buckets = self._get_buckets(key)
        if sum(buckets.values()) < hourly_limit:
            end = math.ceil((self._clock.now + _WINDOW_SECONDS) / _BUCKET_SECONDS) * _BUCKET_SECONDS
            self._put_buckets(key, buckets | {end: buckets.get(end, 0) + 1})
            return True
        refill_at = min(*buckets, self._refill_at.get(envelope.recipient, math.inf))
        self._refill_at[envelope.recipient] = refill_at
        self._clock.schedule_timer(refill_at)
        reason = (
            f"{envelope.recipient} gives each sender {hourly_limit} turns an hour, and "
            f"{envelope.sender.partition('/')[0]} has used them. It is held until one is free. "
            "The agent's owner can raise its budget."
        )
        self._state_machine.set_blocked_reason(message, ErrorInfo(ErrorCode.TURN_BUDGET, reason))
        return False

    def consume_for_stream(
        self, head: MessageRecord, followers: Iterable[MessageRecord], hourly_limit: int
    ) -> bool:
        """Like `consume`, and also block or unblock `followers`, which are given newest first."""
        if not self.consume(head, hourly_limit):
            for message in followers:
                if _is_over_budget(message):
                    break  # An earlier call blocked the older ones.
                if not message.error:
                    self.consume(message, hourly_limit)
            return False
        if _is_over_budget(head):
            self._state_machine.set_blocked_reason(head, None)
            if self.is_within_limit(head, hourly_limit):
                for message in filter(_is_over_budget, followers):
                    self._state_machine.set_blocked_reason(message, None)
        return True

    def refund(self, message: MessageRecord) -> None:
        """Take back the last `consume` for `message`'s sender."""
        key = self.get_key(message)
        if buckets := self._get_buckets(key):
            self._put_buckets(key, buckets | {max(buckets): buckets[max(buckets)] - 1})

    def handle_timer(self) -> None:
        for mailbox, refill_at in list(self._refill_at.items()):
            if refill_at <= self._clock.now:
                del self._refill_at[mailbox]
                self._on_refill(mailbox)
            else:
                self._clock.schedule_timer(refill_at)

    def _get_buckets(self, key: str) -> _Buckets:
        buckets = self._windows.get(key, {}).items()
        return {end: count for end, count in buckets if count and end > self._clock.now}

    def _put_buckets(self, key: str, buckets: _Buckets) -> None:
        self._windows[key] = buckets
        record = msgspec.json.encode(buckets) if buckets else None
        self._storage.put_record(RecordKind.RATE_LIMIT, key, record)


def _is_over_budget(message: MessageRecord) -> bool:
    return message.error is not None and message.error.code == ErrorCode.TURN_BUDGET
