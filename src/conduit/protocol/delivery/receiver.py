"""The recipient's side of delivery: storing requests once and in order, and ending them."""

from functools import partial

from msgspec.structs import replace

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.cards import Card, check_call
from conduit.model.message import (
    LOCAL_NODE_ID,
    AttachmentSet,
    Envelope,
    ErrorInfo,
    InboundState,
    MessageRecord,
    UnreadKind,
    check_attachments,
)
from conduit.model.names import ROOM_PREFIX, check_id
from conduit.model.payloads import parse_body
from conduit.model.questions import select_choice
from conduit.model.schemas import ValidationPending
from conduit.model.states import State
from conduit.model.tracing import parse_traceparent
from conduit.protocol.delivery import outcomes
from conduit.protocol.delivery.admission import Admission
from conduit.protocol.delivery.deferred_batches import DeferredBatches
from conduit.protocol.delivery.dispatcher import Dispatcher
from conduit.protocol.delivery.mailboxes import Mailboxes
from conduit.protocol.delivery.quotas import GuestQuota
from conduit.protocol.delivery.request_checks import (
    are_valid_names,
    check_room_header,
    has_arrived,
    is_superseded,
)
from conduit.protocol.delivery.state_machine import MessageStateMachine
from conduit.protocol.environment import Environment
from conduit.protocol.membership.team import Membership
from conduit.protocol.transport.connection import PeerConnection
from conduit.protocol.transport.uploads import get_request_prefix
from conduit.protocol.wire import items as wire

_TEMPORARY_REFUSALS = (ErrorCode.MAILBOX_FULL, ErrorCode.DISK_FULL)

type _Recipient = tuple[Card, str] | ConduitError
"""The recipient's card and address, or why the sender may not call it."""


class Receiver:
    """Handles the requests and cancels of other nodes, and the replies of local agents."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        state_machine: MessageStateMachine,
        admission: Admission,
        quota: GuestQuota,
        mailboxes: Mailboxes,
        dispatcher: Dispatcher,
    ) -> None:
        self._clock = environment.clock
        self._storage = environment.storage
        self._membership = membership
        self._state_machine = state_machine
        self._admission = admission
        self._quota = quota
        self._mailboxes = mailboxes
        self._dispatcher = dispatcher
        self._deferred = DeferredBatches(environment, self.handle_requests)

    def handle_requests(self, peer: PeerConnection, batch: wire.RequestBatch) -> None:
        node_id, sender = peer.node_id, batch.sender
        if not are_valid_names(sender, batch.recipient):
            return
        request_ids = [batch.predecessor_id, *(request.id for request in batch.requests)]
        known = self._storage.find_messages(node_id, sender, request_ids)
        is_in_order = not batch.predecessor_id or has_arrived(known.get(batch.predecessor_id))
        recipient: _Recipient
        try:
            recipient = self._admission.check_caller(node_id, sender, batch.recipient)
        except ConduitError as error:
            recipient = error
        for request in batch.requests:
            message = known.get(request.id)
            if message and is_superseded(message, request.digest):
                message = None
            if self._is_duplicate(peer, batch, request, message):
                is_in_order = has_arrived(message)
            elif is_in_order:  # Otherwise it comes again, behind the one that was lost.
                try:
                    message = self._store_request(peer, batch, request, recipient)
                except ValidationPending as pending:
                    self._deferred.begin(peer, batch, pending)
                    return
                if message:
                    known[request.id] = message
                is_in_order = message is not None
        if not is_in_order:
            self._deferred.append(peer, batch)

    def handle_cancel(self, peer: PeerConnection, cancel: wire.Cancel) -> None:
        known = self._storage.find_message(peer.node_id, cancel.sender, cancel.id)
        state = states.EXPIRED if cancel.expired else states.CANCELLED
        error = outcomes.EXPIRED_UNREAD if cancel.expired else outcomes.CANCELLED_UNREAD
        if cancel.only_if_unread:
            error = outcomes.WITHDRAWN
        if known is None or is_superseded(known, cancel.digest):
            self._store_tombstone(peer, cancel, state, error)
        elif known.envelope.digest != cancel.digest:
            self._report_once(peer, cancel.sender, cancel, state, error)
        elif cancel.only_if_unread and self._mailboxes.is_withdrawable(known):
            self.end(known, state, error)
        elif (
            cancel.expired
            or cancel.only_if_unread
            or known.cancel_requested
            or known.state in states.TERMINAL_STATES
        ):
            if cancel.expired:
                self._state_machine.expire_now(known)
            self._state_machine.set_report_pending(known, True)
        else:
            self.cancel(known)

    def handle_report_ack(self, peer: PeerConnection, ack: wire.ReportAck) -> None:
        for row_id, revision, digest in ack.reports:
            message = self._storage.get_message(row_id)
            if message and message.source_node_id == peer.node_id and (inbound := message.inbound):
                is_current = inbound.revision == revision and message.envelope.digest == digest
                if is_current and inbound.report_pending:
                    self._state_machine.set_report_pending(message, False)
                    peer.outbox.handle_report_ack(message)

    def cancel(self, message: MessageRecord) -> None:
        """Cancel an unfinished request. One that is running ends once its handler has stopped."""
        self._state_machine.request_cancel(message)
        if message.worker_token or (message.is_bridged and not message.unread_kind):
            self._dispatcher.cancel_job(message)
        elif message.is_bridged and message.transmitted:
            self.end(message, states.CANCELLED, outcomes.create_unconfirmed_error("cancelled"))
        elif message.state == states.READ or message.delivery_count or message.is_restored:
            self.end(message, states.CANCELLED, outcomes.CANCELLED_AFTER_READ)
        else:
            self.end(message, states.CANCELLED, outcomes.CANCELLED_UNREAD)

    def stop(self, message: MessageRecord, reason: ErrorInfo) -> None:
        """End a request for a reason of this node's, once its handler, if any, has stopped."""
        if not message.worker_token:
            self.end(message, outcomes.get_stop_state(reason), reason)
        elif not message.is_stopping:
            self._state_machine.set_stop_reason(message, reason)
            self._dispatcher.cancel_job(message)

    def end(self, message: MessageRecord, state: State, error: ErrorInfo) -> None:
        """End a request for a reason of the node's own."""
        self._dispatcher.finish_job(message)
        self._state_machine.transition_to(message, state, error)

    def reply(
        self,
        message: MessageRecord,
        result: bytes,
        error: ErrorInfo | None = None,
        attachments: AttachmentSet | None = None,
        *,
        sync: bool = True,
    ) -> None:
        """End an unfinished request with its result, or with `error`."""
        parse_body(result, "result")
        if attachments:
            check_attachments(attachments.files)
        if message.envelope.question and error is None:
            result = select_choice(message.envelope.question, result)
        state_machine, is_automatic = (
            self._state_machine,
            message.worker_token or message.is_bridged,
        )
        self._dispatcher.finish_job(message)
        assert message.inbound
        if message.inbound.is_detached:
            return
        if message.state != states.READ and not message.is_bridged:
            state_machine.record_skipped_state(message, states.READ, self._clock.unix_time)
        if error is None:
            state_machine.store_reply(
                message, result, attachments, sync or not message.source_node_id
            )
        elif reason := message.inbound.stop_reason:
            state_machine.transition_to(message, outcomes.get_stop_state(reason), reason)
        elif message.cancel_requested and error.code == ErrorCode.CANCELLED:
            state_machine.transition_to(message, states.CANCELLED, error)
        elif is_automatic:
            state_machine.fail_privately(message, error)
        else:
            state_machine.transition_to(message, states.FAILED, error)

    def abandon(self, message: MessageRecord, reason: str | None) -> None:
        """The source node is no longer a peer. With a `reason`, its request must not run."""
        if reason and message.state not in states.TERMINAL_STATES:
            if message.unread_kind == UnreadKind.REQUEST:
                self.end(message, states.FAILED, ErrorInfo(ErrorCode.NOT_ALLOWED, reason))
            elif message.worker_token or message.is_bridged:
                self.cancel(message)
        self._state_machine.set_report_pending(message, False)

    def _is_duplicate(
        self,
        peer: PeerConnection,
        batch: wire.RequestBatch,
        request: wire.Request,
        known: MessageRecord | None,
    ) -> bool:
        """Return whether `request`'s id was seen before. If so, report on it."""
        if known and known.envelope.digest == request.digest:
            self._state_machine.set_report_pending(known, True)
        elif known:
            self._report_once(peer, batch.sender, request, states.FAILED, outcomes.ID_CONFLICT)
        elif self._storage.was_pruned(
            peer.node_id, batch.sender, batch.recipient, request.boot_id, request.sequence
        ):
            self._report_once(peer, batch.sender, request, states.FAILED, outcomes.OUTCOME_PRUNED)
        else:
            return False
        return True

    def _store_request(
        self,
        peer: PeerConnection,
        batch: wire.RequestBatch,
        request: wire.Request,
        recipient: _Recipient,
    ) -> MessageRecord | None:
        """Store `request` as delivered or as refused. Return None if it must come again."""
        params, options, refusal, expires_at = request.params or b"", request.options, None, 0.0
        parent = None
        is_restored = options is not None and options.may_have_run
        envelope = Envelope(
            request.id,
            batch.sender,
            batch.recipient,
            request.method,
            request.created_at,
            len(params),
            request.digest,
            request.is_awaited,
            request.delay_ack,
        )
        try:
            if options:
                envelope = self._add_options(peer, envelope, options)
                if options.ttl is not None:
                    expires_at = max(options.expires_at - peer.liveness.clock_offset, 1.0)
            if options and envelope.is_for_requester:
                parent = self._admission.find_question_parent(peer.node_id, envelope)
                recipient = Card(batch.recipient), batch.recipient
            if isinstance(recipient, ConduitError):
                raise recipient.with_traceback(None)
            if ":" in batch.recipient:
                check_room_header(envelope)
            check_id(request.id)
            check_call(*recipient, request.method, params)
            is_expired = expires_at and expires_at <= self._clock.now
            if is_restored and (is_expired or "@" in batch.recipient):  # A bridge cannot mark it.
                raise ConduitError(outcomes.RESTORED.code, outcomes.RESTORED.message)
            if is_expired:
                raise ConduitError(ErrorCode.EXPIRED, outcomes.EXPIRED_UNREAD.message)
            self._state_machine.check_capacity(batch.recipient, recipient[1], envelope.size)
            self._quota.check(peer, envelope.size, envelope.attachments)
            if envelope.attachments and not self._claim_files(
                peer, batch, request, envelope.attachments
            ):
                return None
        except ConduitError as error:
            refusal = error
            if error.code not in _TEMPORARY_REFUSALS:
                refusal = self._quota.get_error(peer, 0) or error
            if refusal.code in _TEMPORARY_REFUSALS:
                peer.enqueue_items(
                    wire.RequestNack(batch.sender, request.id, ErrorInfo.of(refusal))
                )
                return None
            envelope = replace(envelope, size=0, attachments=None, extra=None)
            params, expires_at = b"null", 0.0
        inbound = InboundState(
            request.boot_id, request.sequence, checked_revision=self._admission.revision
        )
        message = MessageRecord(
            envelope, peer.node_id, LOCAL_NODE_ID, None, inbound, params, expires_at
        )
        message.is_restored = is_restored
        self._quota.charge(peer, envelope.size)
        if refusal:
            state = states.EXPIRED if refusal.code == ErrorCode.EXPIRED else states.FAILED
            error_info = outcomes.describe_refusal(refusal, is_restored=is_restored)
            self._state_machine.insert(message, state, error_info)
        else:
            state = states.ACCEPTED if "@" in batch.recipient else states.DELIVERED
            self._state_machine.insert(message, state)
            self._dispatcher.enqueue(message)
            if parent:
                self._state_machine.add_dependent(parent, message)
        return message

    def _add_options(
        self, peer: PeerConnection, envelope: Envelope, options: wire.RequestOptions
    ) -> Envelope:
        """Validate a peer's `options`, and return `envelope` with them applied."""
        if options.hops > limits.CHAIN_HOPS:
            raise ConduitError(ErrorCode.HOP_LIMIT, f"A chain ends after {limits.CHAIN_HOPS} hops.")
        extra = parse_body(options.extra, "extra fields") if options.extra else None
        size, attachments = envelope.size + len(options.extra or b""), None
        if options.files:
            check_attachments(options.files)
            prefix = get_request_prefix(envelope.sender, envelope.id, options.transfer_id)
            attachments = peer.downloads.locate_files(prefix, options.files, options.transfer_id)
            size += attachments.total_size
        # A guest could otherwise name a running chain, to borrow a handler's slot.
        is_member = self._membership.is_member(peer.node_id)
        is_for_room = envelope.recipient.startswith(ROOM_PREFIX)
        return replace(
            envelope,
            size=size,
            ttl=options.ttl,
            thread=options.thread,
            reply_to=options.reply_to,
            chain=options.chain if is_member else "",
            parent_id=options.parent_id,
            hops=options.hops,
            ancestors=options.ancestors if is_member else (),
            attachments=attachments,
            extra=extra if isinstance(extra, dict) else None,
            is_broadcast=options.is_broadcast,
            no_reply=options.no_reply,
            traceparent=options.traceparent and parse_traceparent(options.traceparent),
            pool=options.pool if is_member else "",
            question=None if is_for_room else options.question,
            room=options.room if is_for_room else None,
        )

    def _claim_files(
        self,
        peer: PeerConnection,
        batch: wire.RequestBatch,
        request: wire.Request,
        attachments: AttachmentSet,
    ) -> bool:
        assert request.options
        prefix = get_request_prefix(batch.sender, request.id, request.options.transfer_id)
        alone = wire.RequestBatch(batch.sender, batch.recipient, "", [request])
        return peer.downloads.claim_files(
            prefix, attachments, partial(self.handle_requests, peer, alone)
        )

    def _store_tombstone(
        self, peer: PeerConnection, cancel: wire.Cancel, state: State, error: ErrorInfo
    ) -> None:
        """Store the ending in place of the request, which is then a duplicate if it arrives."""
        peer.downloads.discard_request(cancel.sender, cancel.id)
        has_valid_names = are_valid_names(cancel.sender, cancel.recipient)
        if not has_valid_names or self._quota.get_error(peer, 0):
            return
        names = (cancel.id, cancel.sender, cancel.recipient, cancel.method)
        envelope = Envelope(*names, self._clock.unix_time, digest=cancel.digest, retain_id=True)
        tombstone = MessageRecord(envelope, peer.node_id, LOCAL_NODE_ID, None, InboundState())
        self._quota.charge(peer, 0)
        self._state_machine.insert(tombstone, state, error)

    def _report_once(
        self,
        peer: PeerConnection,
        sender: str,
        item: wire.Request | wire.Cancel,
        state: State,
        error: ErrorInfo,
    ) -> None:
        """Report an ending that is not stored. If the report is lost, `item` comes again."""
        history = [(state, self._clock.unix_time)]
        report = wire.StatusReport(sender, item.id, item.digest, 0, 0, history, error=error)
        peer.enqueue_items(wire.ReportBatch([report]))
