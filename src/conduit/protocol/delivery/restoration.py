"""The first start from a backup, and what the peers of such a node do.

The node that was backed up may have continued for any time. So whatever was unfinished in the
backup may have run, and its peers hold receipts and acknowledgements that this store does not show.
"""

import math

from conduit.model import states
from conduit.model.message import LOCAL_NODE_ID, MessageRecord, PendingItem
from conduit.protocol.delivery import outcomes
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.environment import Environment
from conduit.protocol.storage import RecordKind
from conduit.protocol.transport.connection import PeerConnection
from conduit.protocol.transport.peers import PeerTable


def begin_incarnation(environment: Environment) -> float | None:
    """On the first start from a backup, record the restore and return the backup's Unix time."""
    storage, kind = environment.storage, RecordKind.RESTORATION
    if (backup_time := storage.get_record(kind, "backup")) is None:
        return None
    storage.put_record(kind, "backup", None)
    storage.put_record(kind, "incarnation", b"%d" % environment.get_random_id())
    storage.put_record(kind, "time", b"%f" % environment.clock.unix_time)
    return float(backup_time)


class Restoration:
    """Marks the messages that may have run, and asks other nodes about those that were sent."""

    def __init__(
        self,
        environment: Environment,
        peers: PeerTable,
        state_machine: MessageStateMachine,
        dispatcher: Dispatcher,
    ) -> None:
        self._environment = environment
        self._storage = environment.storage
        self._peers = peers
        self._state_machine = state_machine
        self._dispatcher = dispatcher
        self._restored_at = float(self._storage.get_record(RecordKind.RESTORATION, "time") or 0)

    def recover_messages(self, mailboxes: list[str]) -> None:
        """Call this once, before the outboxes are loaded. `mailboxes` are the local agents."""
        for mailbox in mailboxes:
            for message in self._storage.iter_unread_replies(mailbox):
                self._state_machine.mark_restored(message)
        for node_id in (LOCAL_NODE_ID, *self._peers.connections):
            for message in self._storage.iter_unfinished(node_id):
                if not message.is_finished:
                    self._recover(message)
        for token in self._dispatcher.list_orphan_tokens():
            self._dispatcher.release_jobs(token, None)

    def repeat_requests(self, peer: PeerConnection) -> None:
        """`peer` was restored, so it may have run and forgotten any request that left for it."""
        peer.outbox.clear_requests()
        for message in self._storage.iter_unfinished(peer.node_id):
            if not message.outbound:
                continue
            if message.transmitted:
                self._state_machine.record_earlier_run(message)
                if message.envelope.pool:  # `peer` cannot say that it is unread.
                    self._state_machine.mark_restored(message)
            self._request_report(message)
            if message.pending_item == PendingItem.CANCEL:
                peer.outbox.enqueue_cancel(message)
            elif message.pending_item == PendingItem.REQUEST:
                peer.outbox.enqueue_request(message)

    def check_foreign_request(self, message: MessageRecord) -> None:
        """A foreign system does not know of restores, so its timestamp has to decide."""
        retention_seconds = self._environment.settings.retention_days * 86_400
        age_at_restore = self._restored_at - message.envelope.created_at
        if 0 < age_at_restore < retention_seconds and not message.is_finished:
            self._state_machine.mark_restored(message)

    def _recover(self, message: MessageRecord) -> None:
        state_machine, envelope = self._state_machine, message.envelope
        overdue_seconds = -math.inf
        if message.pending_item == PendingItem.HELD:
            overdue_seconds = self._environment.clock.now - envelope.not_before
            if overdue_seconds < 0:
                return  # The original node cannot have released it yet either.
        state_machine.mark_restored(message)
        # The recipient of a repeated request recognizes it, unless it has pruned the first.
        may_be_pruned = overdue_seconds > self._environment.settings.retention_days * 86_400
        is_unassigned = envelope.pool and message.pending_item == PendingItem.HELD
        if is_unassigned or may_be_pruned or (message.is_bridged and not message.transmitted):
            state_machine.transition_to(message, states.FAILED, outcomes.RESTORED)
        elif node_id := message.destination_node_id:
            if message.pending_item == PendingItem.HELD:
                item = PendingItem.REQUEST
                state_machine.reroute(message, node_id, envelope.recipient, envelope.digest, item)
            state_machine.mark_transmitted(message)
            self._request_report(message)

    def _request_report(self, message: MessageRecord) -> None:
        """Make a sent message pending again, if it has a receipt and no outcome.

        The recipient answers a duplicate request or cancel with its present report.
        """
        if message.pending_item or message.is_finished or message.state in states.TERMINAL_STATES:
            return
        item = PendingItem.CANCEL if message.cancel_requested else PendingItem.REQUEST
        self._state_machine.set_pending_item(message, item)
