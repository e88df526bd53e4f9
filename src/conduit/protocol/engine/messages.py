"""The engine's interface for sending, collecting and answering messages."""

from collections.abc import Hashable, Iterator

from conduit import limits
from conduit.errors import ConduitError
from conduit.model import states
from conduit.model.cards import DirectoryEntry
from conduit.model.message import (
    AttachmentSet,
    ErrorInfo,
    MessageRecord,
    SendRequest,
    UnreadKind,
)
from conduit.model.names import is_room_address
from conduit.model.rooms import RoomAction
from conduit.model.states import State
from conduit.protocol.engine.rooms import RoomInterface
from conduit.protocol.events import ProgressReported
from conduit.protocol.wire.items import Progress


class MessageInterface(RoomInterface):
    """A command that raises a `ConduitError` has changed nothing."""

    # Sending

    def send(self, request: SendRequest, entry: DirectoryEntry | None = None) -> MessageRecord:
        """Queue a message for `entry` or `request.to`, or return the one that has its id."""
        if ":" in request.to and is_room_address(request.to):
            return self.send_to_room(request, RoomAction.POST)
        self._environment.begin_command()
        message = self._sender.send(request, entry)
        if request.ttl == 0 and message.expires_at and not request.delay:
            self._expiry.expire(message)
        return message

    def offer_files(self, request: SendRequest) -> None:
        """Begin to transfer `request.attachments`, which are still being written."""
        self._environment.begin_command()
        self._file_offers.send_offer(request)

    def cancel(self, message: MessageRecord) -> None:
        self._environment.begin_command()
        self._canceller.cancel(message)

    # Answering

    def reply(
        self,
        message: MessageRecord,
        result: bytes,
        error: ErrorInfo | None = None,
        attachments: AttachmentSet | None = None,
        *,
        sync: bool = True,
    ) -> None:
        """End an unfinished request of a local agent with `result`, or with `error`.

        Without `sync`, an answer to another node leaves at once and is committed later. The caller
        must not report it as stored until then.
        """
        self._environment.begin_command()
        if message.envelope.room and error is None and not message.is_detached:
            try:
                self._post_reply(message, result, attachments)
            except ConduitError as refusal:
                if not (message.worker_token or message.is_bridged):
                    raise
                error = ErrorInfo.of(refusal)
        self._receiver.reply(message, result, error, attachments, sync=sync)
        if error is None:
            self._output.discard(message)
        if message.envelope.question:  # So that a wait in this same step finds it closed.
            self._canceller.handle_change(message)

    def send_progress(self, message: MessageRecord, text: str) -> None:
        self._environment.begin_command()
        envelope, text = message.envelope, text[-limits.ERROR_LENGTH :]
        if not message.source_node_id:
            self._environment.emit(ProgressReported(message, text))
        elif self._peers.is_online(message.source_node_id):
            peer = self._peers.connections[message.source_node_id]
            peer.enqueue_items(Progress(envelope.sender, envelope.id, text))

    # Collecting

    def get_unread_count(self, mailbox: str) -> int:
        """Return the number of unread requests."""
        return self._state_machine.get_unread_count(mailbox)

    def get_unread_payload(self, message: MessageRecord) -> bytes:
        return self._mailboxes.get_unread_payload(message)

    def is_available(self, message: MessageRecord) -> bool:
        """Return whether `message` is unread and not leased. One that is overdue expires."""
        self._environment.begin_command()
        return self._mailboxes.is_available(message)

    def is_leased(self, message: MessageRecord) -> bool:
        return self._mailboxes.is_leased(message)

    def iter_unread(self, mailbox: str) -> Iterator[MessageRecord]:
        """Yield what `collect` could lease. What is overdue or now refused ends instead."""
        self._environment.begin_command()
        return self._mailboxes.iter_unread(mailbox)

    def find_message_needing_turn(self, mailbox: str, hourly_limit: int) -> MessageRecord | None:
        """Return the first message that `collect` could lease and that is no notification."""
        self._environment.begin_command()
        return self._mailboxes.find_message_needing_turn(mailbox, hourly_limit)

    def collect(
        self, mailbox: str, holder: Hashable, limit: int, hourly_limit: int = 0
    ) -> list[MessageRecord]:
        self._environment.begin_command()
        return self._mailboxes.collect(mailbox, holder, limit, hourly_limit)

    def lease(self, message: MessageRecord, holder: Hashable) -> bool:
        """Lease what is unread of `message`. Return False if nothing is available."""
        if message.expires_at:
            self._environment.begin_command()
        else:
            self._environment.request_step()
        if is_available := self._mailboxes.is_available(message):
            self._mailboxes.lease(message, holder)
        return is_available

    def confirm_leases(self, holder: Hashable, row_ids: list[int]) -> None:
        self._environment.begin_command()
        self._mailboxes.confirm(holder, row_ids)

    def release_leases(
        self, holder: Hashable, row_ids: list[int] | None = None, *, unseen: bool = False
    ) -> None:
        self._environment.begin_command()
        self._mailboxes.release(holder, row_ids, unseen=unseen)

    def consume_rate_limit(self, message: MessageRecord, hourly_limit: int) -> bool:
        """Count `message` against its sender's limit. If that is exhausted, block the message."""
        self._environment.begin_command()
        return self._rate_limiter.consume(message, hourly_limit)

    # For adapters, which deliver messages themselves

    def iter_pending(self, mailbox: str, after: int) -> Iterator[MessageRecord]:
        """Yield what a bridge has yet to deliver, given the highest row id that it has seen."""
        return filter(self.is_available, self._held.iter_for_bridge(mailbox, after))

    def transition_to(self, message: MessageRecord, state: State, error: ErrorInfo | None) -> None:
        """Advance `message` if it still can. With its present state, set why it is blocked."""
        self._environment.begin_command()
        if not message.can_transition_to(state):
            if state == message.state:
                self._state_machine.set_blocked_reason(message, error)
        elif state == states.FAILED and error:
            self._state_machine.fail_privately(message, error)
        else:
            self._state_machine.transition_to(message, state, error)

    def set_bridge_state(self, message: MessageRecord, text: str, *, transmitted: bool) -> None:
        """`transmitted` says that a foreign system may have the message."""
        self._environment.begin_command()
        if message.destination_node_id:
            transmitted = message.transmitted  # There it means that the other node may have it.
        self._state_machine.set_bridge_state(message, text, transmitted)

    def acknowledge_reply(self, message: MessageRecord) -> None:
        """The sender has been given `message`'s outcome."""
        if message.unread_kind == UnreadKind.REPLY:
            self._environment.begin_command()
            self._state_machine.mark_read(message)

    def request_notification(self, message: MessageRecord) -> None:
        """List `message` in the next `MessagesChanged`, whose output follows a commit."""
        self._environment.begin_command()
        self._state_machine.request_notification(message)

    def record_refusal(
        self, sender: str, request_id: str, recipient: str, method: str, error: ErrorInfo
    ) -> None:
        """Store an unverified request that was refused before it could be sent, for the log."""
        self._environment.begin_command()
        self._sender.record_refusal(sender, request_id, recipient, method, error)
