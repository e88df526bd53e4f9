"""The sender's side of delivery: checking and queueing a message, and applying its reports."""

from functools import partial
from zlib import crc32

import msgspec
from msgspec.structs import replace

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.cards import Card, DirectoryEntry, check_call, check_caller
from conduit.model.message import (
    ATTEMPT_INCREMENT,
    LOCAL_NODE_ID,
    AttachmentSet,
    Envelope,
    ErrorInfo,
    InboundState,
    MessageRecord,
    OutboundState,
    PendingItem,
    SendRequest,
    check_attachments,
)
from conduit.model.names import check_id, is_room_address, parse_address, parse_pool, quote_text
from conduit.model.payloads import is_same_json, parse_body
from conduit.model.states import State
from conduit.model.tracing import parse_traceparent
from conduit.protocol.delivery import outcomes
from conduit.protocol.delivery.admission import Admission
from conduit.protocol.delivery.chains import ChainTracker
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.pool_interface import EarlierAttempts, PoolPlacement
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.discovery.registry import Registry
from conduit.protocol.environment import Environment
from conduit.protocol.events import ProgressReported
from conduit.protocol.transport.connection import PeerConnection
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.transport.uploads import get_reply_prefix
from conduit.protocol.wire import items as wire

_RECEIPT_STATES = (states.DELIVERED, states.READ)


class Sender:
    """Creates the messages of local agents, and follows those that go to other nodes."""

    def __init__(
        self,
        environment: Environment,
        registry: Registry,
        directory: Directory,
        peers: PeerTable,
        state_machine: MessageStateMachine,
        admission: Admission,
        chains: ChainTracker,
        dispatcher: Dispatcher,
        pools: PoolPlacement,
        failover: EarlierAttempts,
    ) -> None:
        self._environment = environment
        self._clock = environment.clock
        self._storage = environment.storage
        self._registry = registry
        self._directory = directory
        self._peers = peers
        self._state_machine = state_machine
        self._admission = admission
        self._chains = chains
        self._dispatcher = dispatcher
        self._pools = pools
        self._failover = failover

    def send(self, request: SendRequest, entry: DirectoryEntry | None = None) -> MessageRecord:
        """Queue a message, or return the one that has its id. A refusal stores nothing."""
        if known := self._storage.find_message(LOCAL_NODE_ID, request.sender, check_id(request.id)):
            return self._resolve_duplicate_id(known, request)
        pool = parse_pool(request.to) if ":" in request.to else ""
        if pool:
            entry = self._pools.select_worker(pool, request)
        else:
            entry = entry or self._directory.resolve(request.to)
            if entry.card.allow:
                caller = self._directory.get_address(LOCAL_NODE_ID, request.sender)
                check_caller(entry.card, entry.address, caller, is_teammate=request.verified)
            if not request.defers_validation:
                check_call(entry.card, entry.address, request.method, request.params)
        is_held = entry is None or request.delay > 0
        entry = entry or DirectoryEntry(pool, "", pool, LOCAL_NODE_ID, Card(pool))
        envelope = self._create_envelope(request, entry, pool)
        if not entry.node:
            self._state_machine.check_capacity(entry.card.name, entry.address, envelope.size)
        if request.sender not in self._registry.cards:
            self._registry.register_implicit_agent(request.sender)
        pending_item = PendingItem.REQUEST if entry.node else PendingItem.NONE
        message = MessageRecord(
            envelope,
            LOCAL_NODE_ID,
            entry.node,
            OutboundState(self._environment.boot_id, PendingItem.HELD if is_held else pending_item),
            None if entry.node else InboundState(checked_revision=self._admission.revision),
            request.params,
            0.0 if request.ttl is None else self._clock.now + request.delay + request.ttl,
        )
        if request.defers_validation and message.inbound:
            message.inbound.checked_revision = -1
        if is_held:
            self._state_machine.insert(message, states.QUEUED)
            self._pools.hold(message)
        elif entry.node:
            self._state_machine.insert(message, states.QUEUED)
            self._peers.connections[entry.node].outbox.enqueue_request(message)
        else:
            self._state_machine.insert(
                message, states.QUEUED if message.is_bridged else states.DELIVERED
            )
            self._dispatcher.enqueue(message)
        if pool and not is_held:
            self._pools.add_assignment(message)
        if parent := request.parent:
            self._chains.count_child(parent)
            if request.is_awaited and not parent.is_detached:
                self._state_machine.add_dependent(parent, message)
        return message

    def record_refusal(
        self, sender: str, request_id: str, recipient: str, method: str, error: ErrorInfo
    ) -> None:
        """Store an unverified request that was refused before it could be sent, for the log."""
        envelope = Envelope(
            request_id, sender, recipient, method, self._clock.unix_time, verified=False
        )
        outbound = OutboundState(self._environment.boot_id)
        message = MessageRecord(envelope, LOCAL_NODE_ID, LOCAL_NODE_ID, outbound, InboundState())
        self._state_machine.insert(message, states.FAILED, error)

    def withdraw(self, message: MessageRecord, state: State) -> None:
        """End a message to another node as cancelled or expired, as far as this node can."""
        has_receipt = message.pending_item not in (PendingItem.REQUEST, PendingItem.HELD)
        item = PendingItem.CANCEL if message.transmitted else PendingItem.NONE
        self._state_machine.set_pending_item(message, item)
        peer = self._peers.connections[message.destination_node_id]
        if message.transmitted:
            peer.outbox.enqueue_cancel(message)
        else:
            peer.mark_send_pending()
        if not has_receipt:  # Otherwise only the recipient can say how it ends.
            error = (
                outcomes.EXPIRED_UNSENT if state == states.EXPIRED else outcomes.CANCELLED_UNSENT
            )
            if message.transmitted:
                error = outcomes.create_unconfirmed_error(state)
            self._state_machine.transition_to(message, state, error)

    def abandon(self, message: MessageRecord, reason: str) -> None:
        """End a message whose destination node will never be heard from again."""
        if message.envelope.pool and self._pools.can_run_again(message):
            self._pools.requeue(message)
            return
        if message.pending_item:
            self._state_machine.set_pending_item(message, PendingItem.NONE)
        if message.state in states.TERMINAL_STATES or message.is_finished:
            return
        if message.state in _RECEIPT_STATES:
            reason += " It had been delivered, so its work may still be done."
        elif message.transmitted:
            reason += " It had left, and no receipt came, so it may have arrived."
        error = ErrorInfo(ErrorCode.NOT_ALLOWED, reason)
        self._state_machine.transition_to(message, states.FAILED, error)

    def handle_accepted(self, messages: list[MessageRecord]) -> None:
        """A broker or a relay holds `messages`."""
        self._environment.begin_command()
        for message in messages:
            # A post has no position in its room's order until the room's node has it.
            if message.state == states.QUEUED and message.transmitted and not message.envelope.room:
                self._state_machine.transition_to(message, states.ACCEPTED, message.error, False)

    def handle_reports(self, peer: PeerConnection, batch: wire.ReportBatch) -> None:
        acks, byte_count = [], 0
        for report in batch.reports:
            message = self._storage.find_message(LOCAL_NODE_ID, report.sender, report.id)
            is_relevant = (
                message is not None
                and message.destination_node_id == peer.node_id
                and message.envelope.digest == report.digest
            ) or self._failover.adopt(peer.node_id, report, message)
            if message and is_relevant and not self._apply_report(peer, message, report):
                continue
            if report.row_id:
                acks.append((report.row_id, report.revision, report.digest))
                byte_count += len(report.result or b"")
        if acks:
            peer.acknowledge_reports(acks, byte_count)

    def handle_nack(self, peer: PeerConnection, nack: wire.RequestNack) -> None:
        message = self._find_sent_to(peer, nack.sender, nack.id)
        if message and message.pending_item == PendingItem.REQUEST:
            peer.outbox.pause_stream(message)
            reason = ErrorInfo(ErrorCode.MAILBOX_FULL, nack.error.message)
            self._state_machine.set_blocked_reason(message, reason)

    def handle_progress(self, peer: PeerConnection, progress: wire.Progress) -> None:
        if message := self._find_sent_to(peer, progress.sender, progress.id):
            self._environment.emit(ProgressReported(message, progress.text))

    def _find_sent_to(
        self, peer: PeerConnection, sender: str, request_id: str
    ) -> MessageRecord | None:
        message = self._storage.find_message(LOCAL_NODE_ID, sender, request_id)
        return message if message and message.destination_node_id == peer.node_id else None

    def _create_envelope(self, request: SendRequest, entry: DirectoryEntry, pool: str) -> Envelope:
        """Return the immutable part of a new message to `entry`."""
        envelope = Envelope(
            request.id,
            request.sender,
            entry.card.name,
            request.method,
            request.created_at or self._clock.unix_time,
            len(request.params),
            _compute_digest(request, pool or entry.card.name, request.params),
            request.is_awaited,
            request.delay_ack,
            request.retain_id,
            request.verified and not entry.card.private,
            request.ttl,
            is_broadcast=request.is_broadcast,
            no_reply=request.no_reply,
            pool=pool,
            not_before=self._clock.now + request.delay if pool or request.delay else 0.0,
            question=request.question,
            room=request.room,
        )
        if request.reply_to or request.thread:
            earlier = (
                self._storage.list_messages_with_id(request.reply_to) if request.reply_to else []
            )
            thread = request.thread or (earlier and earlier[0].envelope.thread) or request.reply_to
            reply_to = request.reply_to and check_id(request.reply_to)
            if is_room_address(thread):  # That thread has only posts. A private reply starts one.
                thread = reply_to or request.id
            envelope = replace(envelope, thread=check_id(thread), reply_to=reply_to)
        if request.room:
            envelope = replace(envelope, thread=entry.address)
        if parent := request.parent:
            self._chains.check_child(parent)
            envelope = replace(
                envelope,
                chain=parent.envelope.chain_key,
                parent_id=parent.envelope.id,
                hops=parent.envelope.hops + 1,
                ancestors=self._chains.get_lineage(parent)[-limits.CHAIN_HOPS :],
                traceparent=parent.envelope.traceparent,
            )
        if request.traceparent and (traceparent := parse_traceparent(request.traceparent)):
            envelope = replace(envelope, traceparent=traceparent)
        if request.extra:
            extra = msgspec.json.encode(request.extra)
            if len(extra) > limits.CARD_BYTES:
                cause = "Extra fields may be 256 KiB."
                raise ConduitError(ErrorCode.TOO_LARGE, cause, hint="Put data in params.")
            parse_body(extra, "extra fields")
            envelope = replace(envelope, extra=request.extra, size=envelope.size + len(extra))
        if attachments := request.attachments:
            check_attachments(attachments.files)
            size = envelope.size + attachments.total_size
            envelope = replace(envelope, attachments=attachments, size=size)
        return envelope

    def _resolve_duplicate_id(self, known: MessageRecord, request: SendRequest) -> MessageRecord:
        """Return `known` if `request` repeats it, and otherwise refuse the request."""
        recipient = known.envelope.pool or known.envelope.recipient
        address = self._directory.get_address(known.destination_node_id, recipient)
        if _is_same_address(request.to, address):
            parse_body(request.params)
            # Once the params are pruned, only the digest is left to compare.
            params = request.params if known.is_pruned else self._storage.get_params(known)
            digest = known.envelope.digest % ATTEMPT_INCREMENT
            if _compute_digest(request, recipient, params) == digest and is_same_json(
                params, request.params
            ):
                return known
        raise ConduitError(
            ErrorCode.ID_CONFLICT,
            f"{request.sender} already sent another message with the id {quote_text(request.id)}, "
            f"to {address}.",
            hint="Use a new id, or repeat that message exactly.",
        )

    def _apply_report(
        self, peer: PeerConnection, message: MessageRecord, report: wire.StatusReport
    ) -> bool:
        """Return False if the report must come again, since its files have not arrived."""
        assert message.outbound
        state_machine = self._state_machine
        state, error, attachments = report.history[-1][0], report.error, None
        # A stale report can only move a message forward. A restored recipient counts anew.
        is_new = report.revision >= message.outbound.next_revision
        is_correction = is_new and message.error is not None and message.is_unconfirmed
        transitions = states.CORRECTIONS if is_correction else states.TRANSITIONS[message.state]
        knows_of_cancel = report.cancel_requested or state in states.TERMINAL_STATES
        pending_item = message.outbound.pending_item
        if pending_item == PendingItem.REQUEST or (
            pending_item and (knows_of_cancel or not message.cancel_requested)
        ):
            state_machine.set_pending_item(message, PendingItem.NONE)
            peer.outbox.handle_report(message)
        is_movable = message.envelope.pool and message.is_active
        if is_movable and error and error.code == ErrorCode.WITHDRAWN and state in transitions:
            self._pools.requeue(message, is_confirmed_unread=not report.attempt_count)
            return True
        if state == states.ANSWERED and state in transitions:
            try:
                parse_body(report.result or b"", "result")
                if report.files and not (attachments := self._claim_reply_files(peer, report)):
                    return False
            except ConduitError as refusal:
                state, error = states.FAILED, ErrorInfo.of(refusal)
                if refusal.code == ErrorCode.DISK_FULL:
                    state_machine.set_blocked_reason(message, error)
                    return False
        if is_new:
            state_machine.record_report(message, report.revision, report.attempt_count)
        if state not in transitions:
            if is_new and state == message.state:
                state_machine.set_blocked_reason(message, error)
            return True
        if len(report.history) > 1:
            self._record_skipped_states(peer, message, report)
        if state == states.ANSWERED:
            state_machine.store_reply(message, report.result or b"", attachments)
        elif message.can_transition_to(state):
            is_unexplained = error is None and state in states.FAILURE_STATES
            state_machine.transition_to(
                message, state, ErrorInfo(state, state) if is_unexplained else error
            )
        return True

    def _claim_reply_files(
        self, peer: PeerConnection, report: wire.StatusReport
    ) -> AttachmentSet | None:
        """Return the reply's files, or None while they are still being transferred."""
        assert report.files
        check_attachments(report.files)
        prefix = get_reply_prefix(report.sender, report.id)
        attachments = peer.downloads.locate_files(prefix, report.files)
        retry = partial(self.handle_reports, peer, wire.ReportBatch([report]))
        return attachments if peer.downloads.claim_files(prefix, attachments, retry) else None

    def _record_skipped_states(
        self, peer: PeerConnection, message: MessageRecord, report: wire.StatusReport
    ) -> None:
        """Add the states whose own reports were overtaken, at their times on this node's clock."""
        offset, now, final_state = (
            peer.liveness.unix_offset,
            self._clock.unix_time,
            report.history[-1][0],
        )
        local_time = message.history[-1][1]
        for state, unix_time in report.history[:-1]:
            is_intermediate = state in _RECEIPT_STATES and final_state in states.TRANSITIONS[state]
            if is_intermediate and message.can_transition_to(state):
                local_time = min(max(unix_time - offset, local_time), now)
                self._state_machine.record_skipped_state(message, state, local_time)


def _is_same_address(typed: str, address: str) -> bool:
    if ":" in typed:
        return (parse_pool(typed) or typed) == address
    name, namespace = parse_address(typed)
    return address == f"{name}@{namespace}" or (not namespace and address.startswith(f"{name}@"))


def _compute_digest(request: SendRequest, recipient: str, params: bytes) -> int:
    header = f"{recipient} {request.method} {request.reply_to}"
    if request.attachments:
        header += "".join(f" {file.name} {file.sha256}" for file in request.attachments.files)
    return crc32(params, crc32(header.encode()))
