"""The attempts of pool jobs that were left on an offline node, and may still be running there."""

import msgspec
from msgspec import Struct

from conduit.model import states
from conduit.model.message import MessageRecord, PendingItem
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.environment import Environment
from conduit.protocol.jobs.held import HeldMessages
from conduit.protocol.storage import RecordKind
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.wire import items as wire

_CANCEL_INTERVAL_SECONDS = 1.0


class AbandonedAttempt(Struct, array_like=True):
    """It is stored until its node reports an outcome."""

    row_id: int
    node_id: str
    cancel: wire.Cancel

    @property
    def key(self) -> str:
        return _get_key(self.node_id, self.cancel.sender, self.cancel.id)


class Failover:
    """The first answer of any attempt wins, and the other attempts are then cancelled."""

    def __init__(
        self,
        environment: Environment,
        peers: PeerTable,
        state_machine: MessageStateMachine,
        held: HeldMessages,
    ) -> None:
        self._environment = environment
        self._peers = peers
        self._state_machine = state_machine
        self._held = held
        self._attempts = {
            key: msgspec.msgpack.decode(record, type=AbandonedAttempt)
            for key, record in environment.storage.get_records(RecordKind.POOL_ATTEMPT).items()
        }
        self._next_cancel_at = 0.0

    def has_attempt(self, message: MessageRecord, node_id: str) -> bool:
        envelope = message.envelope
        return _get_key(node_id, envelope.sender, envelope.id) in self._attempts

    def abandon(self, message: MessageRecord) -> None:
        """Hold `message` again, and remember its attempt if another node may have it."""
        if message.transmitted:
            envelope = message.envelope
            names = (envelope.sender, envelope.id, envelope.digest, envelope.recipient)
            cancel = wire.Cancel(*names, envelope.method, expired=False)
            attempt = AbandonedAttempt(message.row_id, message.destination_node_id, cancel)
            self._attempts[attempt.key] = attempt
            record = msgspec.msgpack.encode(attempt)
            self._environment.storage.put_record(RecordKind.POOL_ATTEMPT, attempt.key, record)
            self._environment.clock.schedule_timer(self._next_cancel_at)
        self._held.reclaim(message)

    def adopt(self, node_id: str, report: wire.StatusReport, message: MessageRecord | None) -> bool:
        """Take a report that is not of the current attempt. Return True if it now is."""
        attempt = self._attempts.get(_get_key(node_id, report.sender, report.id))
        state = report.history[-1][0]
        if not attempt or attempt.cancel.digest != report.digest:
            return False
        if state not in states.TERMINAL_STATES:
            return False
        self._remove(attempt)
        if not (message and message.is_active and state == states.ANSWERED):
            return False
        if message.pending_item != PendingItem.HELD:
            self.abandon(message)
        recipient = attempt.cancel.recipient
        self._state_machine.reroute(message, node_id, recipient, report.digest, PendingItem.NONE)
        self._state_machine.mark_transmitted(message)
        return True

    def handle_timer(self) -> None:
        clock = self._environment.clock
        if not self._attempts:
            return
        if clock.now >= self._next_cancel_at:
            self._next_cancel_at = clock.now + _CANCEL_INTERVAL_SECONDS
            for attempt in list(self._attempts.values()):
                self._cancel_if_obsolete(attempt)
        clock.schedule_timer(self._next_cancel_at)

    def _cancel_if_obsolete(self, attempt: AbandonedAttempt) -> None:
        peer = self._peers.connections.get(attempt.node_id)
        if peer is None:
            self._remove(attempt)
        elif peer.path:
            message = self._environment.storage.get_message(attempt.row_id)
            # Until the job is over, an attempt that has started may still win.
            is_active = message is not None and message.is_active
            peer.enqueue_items(msgspec.structs.replace(attempt.cancel, only_if_unread=is_active))

    def _remove(self, attempt: AbandonedAttempt) -> None:
        del self._attempts[attempt.key]
        self._environment.storage.put_record(RecordKind.POOL_ATTEMPT, attempt.key, None)


def _get_key(node_id: str, sender: str, request_id: str) -> str:
    return f"{node_id}/{sender}/{request_id}"
