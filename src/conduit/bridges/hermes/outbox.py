"""Messages from bots: sending each drained envelope, and tracking the one reply that it is owed."""

import time
from collections.abc import Iterator

import msgspec

from conduit.bridges.base import BridgeContext
from conduit.bridges.hermes import formatting
from conduit.bridges.hermes.formatting import RelayReply
from conduit.bridges.hermes.local_endpoint import DEFAULT_PROFILE
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.cards import Card, DirectoryEntry
from conduit.model.message import ErrorInfo, MessageRecord, SendRequest
from conduit.model.names import is_room_address

REPLY_TIMEOUT_SECONDS = 570.0  # A bot whose chat is closed stops waiting for a reply after 600 s.
OFFLINE_REPLY_TIMEOUT_SECONDS = 60.0

_STATE_KEY_PREFIX = "envelope "


class RelayEnvelope(msgspec.Struct):
    """What a bot's `message_agent` call leaves in the gateway's outbox."""

    id: str
    created_at: float
    from_profile: str
    target_connection: str
    target_handle: str
    message: str


class _PendingReply(msgspec.Struct):
    """A drained envelope for which `bot_relay.reply` has not been called.

    Attributes:
        deadline: The wall time after which the bot gets `notice`, or a default notice.
        immediate_reply: The reply, if it does not depend on the message's outcome.
        connection_key: The connection that drained the envelope. A reply on another is ignored.
    """

    sender: str
    deadline: float = msgspec.field(name="due")
    immediate_reply: RelayReply | None = msgspec.field(name="refusal", default=None)
    notice: RelayReply | None = None
    connection_key: str = DEFAULT_PROFILE


class BotOutbox:
    """Owns the stored pending replies of one bridge. It does no I/O, and outlives connections."""

    def __init__(self, context: BridgeContext) -> None:
        self._context = context
        self._pending = {
            key.removeprefix(_STATE_KEY_PREFIX): msgspec.json.decode(value, type=_PendingReply)
            for key, value in context.get_all_state().items()
            if key.startswith(_STATE_KEY_PREFIX)
        }

    def accept_envelope(
        self,
        envelope: RelayEnvelope,
        sender: str,
        connection_key: str,
        parent: MessageRecord | None,
    ) -> None:
        """Send `envelope` as the mailbox `sender`, unless it is a duplicate."""
        if envelope.id in self._pending:
            return
        target = f"{envelope.target_handle}@{envelope.target_connection}"
        matches = (
            entry
            for entry in list_targets(self._context)
            if formatting.encode_target(f"{entry.name}@{entry.namespace}") == target
        )
        recipient, now = next(matches, None), time.time()
        deadline = min(envelope.created_at, now) + REPLY_TIMEOUT_SECONDS
        if recipient and not is_agent_online(recipient, self._context):
            deadline = min(deadline, now + OFFLINE_REPLY_TIMEOUT_SECONDS)
        pending = _PendingReply(sender, deadline, connection_key=connection_key)
        content = formatting.parse_bot_message(envelope.message)
        address = recipient.address if recipient else target
        is_notification = content.no_reply or is_room_address(address)
        request = SendRequest(
            sender,
            address,
            content.method,
            content.params,
            envelope.id,
            retain_id=True,
            parent=parent,
            no_reply=content.no_reply,
            extra={"instructions": content.instructions} if content.instructions else None,
        )
        try:
            self._context.send(request)
        except ConduitError as error:
            text = f"{error.cause} {error.hint}".strip()
            pending.immediate_reply = formatting.format_failure(error.code, text, recipient)
            if content.no_reply and not self._context.find_message(sender, envelope.id):
                # No bot waits for this reply, so only the log can show the failure.
                info = ErrorInfo.of(error)
                self._context.record_failure(sender, envelope.id, address, content.method, info)
        else:
            if is_notification:  # Without a reply, the gateway would offer the envelope again.
                pending.immediate_reply = {"reply": ""}
        self._pending[envelope.id] = pending
        self._context.put_state(_STATE_KEY_PREFIX + envelope.id, msgspec.json.encode(pending))

    def list_envelope_ids(self, connection_key: str) -> list[str]:
        return [
            envelope_id
            for envelope_id, pending in self._pending.items()
            if pending.connection_key == connection_key
        ]

    def get_reply_delay(self, connection_key: str) -> float:
        """Return the seconds until the next deadline of an envelope from `connection_key`."""
        envelope_ids = self.list_envelope_ids(connection_key)
        deadlines = [self._pending[envelope_id].deadline for envelope_id in envelope_ids]
        return min(deadlines) - time.time() if deadlines else REPLY_TIMEOUT_SECONDS

    def get_due_reply(self, envelope_id: str) -> tuple[RelayReply, bool] | None:
        """Return the reply to send now, and whether it is the message's outcome.

        Only the first reply reaches the bot, so nothing is sent before the outcome or the deadline.
        """
        pending, message = self._pending[envelope_id], self._find_message(envelope_id)
        if pending.immediate_reply:
            return pending.immediate_reply, False
        if message is None:
            return {
                "error": "conduit no longer has the message.",
                "reason": ErrorCode.PRUNED,
            }, False
        if time.time() >= pending.deadline:
            return pending.notice or self._format_timeout_notice(message), False
        if message.state in states.TERMINAL_STATES:
            return self.format_outcome(message), True
        return None

    def mark_replied(self, envelope_id: str, *, is_outcome: bool) -> None:
        """An outcome that the reply did not contain becomes a late reply."""
        if is_outcome and (message := self._find_message(envelope_id)):
            self._context.ack_reply(message)
        del self._pending[envelope_id]
        self._context.put_state(_STATE_KEY_PREFIX + envelope_id, None)

    def release_sender(self, message: MessageRecord, notice: str) -> None:
        """End the bot's wait for `message` with `notice`. The message remains in progress."""
        pending = self._pending[message.envelope.id]
        pending.deadline, pending.notice = 0, formatting.format_notice(notice)
        self._context.request_notification(message)

    def list_awaited_messages(self, sender: str, parent: MessageRecord) -> list[MessageRecord]:
        """Return the messages that `sender` sent while handling `parent`, and still waits for."""
        messages = (
            self._find_message(envelope_id)
            for envelope_id, pending in self._pending.items()
            if pending.sender == sender
        )
        parent_id = parent.envelope.id
        return [item for item in messages if item and item.envelope.parent_id == parent_id]

    def iter_late_replies(self) -> Iterator[MessageRecord]:
        """Yield finished messages from bots whose outcome no `bot_relay.reply` will carry."""
        for message in self._context.iter_replies():
            if message.envelope.id not in self._pending:
                yield message

    def format_outcome(self, message: MessageRecord) -> RelayReply:
        if error := message.error:
            return formatting.format_failure(error.code, error.message, self._find_entry(message))
        request_id = message.envelope.id
        text = formatting.format_result(self._context.get_result(message))
        if attachments := message.reply_attachments:
            names = ", ".join(file.name for file in attachments.files)
            text = f"[Attached: {names}. For their paths: conduit status {request_id}]\n{text}"
        return {"reply": formatting.truncate_text(formatting.escape_references(text), request_id)}

    def _find_message(self, envelope_id: str) -> MessageRecord | None:
        return self._context.find_message(self._pending[envelope_id].sender, envelope_id)

    def _find_entry(self, message: MessageRecord) -> DirectoryEntry | None:
        address = self._context.get_recipient_address(message)
        directory = self._context.list_directory()
        return next((entry for entry in directory if entry.address == address), None)

    def _format_timeout_notice(self, message: MessageRecord) -> RelayReply:
        entry = self._find_entry(message)
        is_online = entry is not None and is_agent_online(entry, self._context)
        return formatting.format_notice(
            f"{self._context.get_recipient_address(message)} "
            f"{'has not replied yet' if is_online else 'is offline'}. Your message is stored, so "
            "do not resend it. The reply will arrive as a new message."
        )


def list_targets(context: BridgeContext) -> list[DirectoryEntry]:
    """Return the agents, and as `NAME@room` each room of which one of the bots is a member."""
    mailboxes, entries = {card.name for card in context.list_agents()}, context.list_directory()
    namespaces = {context.name, *(entry.namespace for entry in entries)}
    room_namespace = "room"
    while room_namespace in namespaces:  # A node or a bridge can have that name.
        room_namespace += "_"
    for room in context.list_rooms():
        if not room.is_closed and any(map(room.has_local_member, mailboxes)):
            card = Card(room.name, "A group conversation. A post wakes those it mentions as @name.")
            entries.append(
                DirectoryEntry(room.name, room_namespace, room.mailbox, room.node_id, card)
            )
    return entries


def is_agent_online(entry: DirectoryEntry, context: BridgeContext) -> bool:
    return entry.card.online and context.is_node_online(entry.node)
