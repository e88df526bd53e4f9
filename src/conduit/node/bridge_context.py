"""The node's implementation of `bridges.base.BridgeContext`, which documents the methods."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.cards import Card, DirectoryEntry
from conduit.model.message import (
    LOCAL_NODE_ID,
    AttachmentSet,
    ErrorInfo,
    MessageRecord,
    SendRequest,
)
from conduit.model.rooms import Room
from conduit.model.schemas import ValidationPending
from conduit.node.scheduler import Scheduler
from conduit.protocol.engine import Engine
from conduit.protocol.storage import RecordKind, Storage

_MAX_EARLIER_IN_THREAD = 50


class EngineBridgeContext:
    """Gives one bridge the commands and queries that it needs, and no other engine access."""

    def __init__(
        self, name: str, engine: Engine, storage: Storage, scheduler: Scheduler, files: Path
    ) -> None:
        self.name = name
        self.files = files
        self._engine = engine
        self._storage = storage
        self._scheduler = scheduler

    @property
    def node_name(self) -> str:
        return self._engine.node_name

    @property
    def client_id(self) -> str:
        return self._engine.client_id

    async def wait_for_commit(self) -> None:
        self._engine.request_commit()
        while not await self._scheduler.wait_until(lambda: True, 60):
            pass

    def is_configured(self) -> bool:
        return self._storage.get_record(RecordKind.CONNECTION, self.name) is not None

    def get_state(self, key: str) -> bytes | None:
        return self._storage.get_record(RecordKind.BRIDGE_STATE, f"{self.name}/{key}")

    def get_all_state(self) -> dict[str, bytes]:
        records = self._storage.get_records(RecordKind.BRIDGE_STATE, f"{self.name}/")
        return {key.partition("/")[2]: value for key, value in records.items()}

    def put_state(self, key: str, value: bytes | None) -> None:
        self._storage.put_record(RecordKind.BRIDGE_STATE, f"{self.name}/{key}", value)
        self._engine.request_commit()

    def remove_agents_and_state(self) -> None:
        """The bridge is being removed for good, so nothing more will come of what it started."""
        error = ErrorInfo(
            ErrorCode.INTERRUPTED, f"{self.name} was disconnected before the answer came."
        )
        for card in self.list_agents():
            for message in self.list_started(card.name):
                self.transition_to(message, states.FAILED, error)
            self.unregister_agent(card.name)
        for key in self.get_all_state():
            self.put_state(key, None)

    def list_agents(self) -> list[Card]:
        cards, suffix = self._engine.local_cards, f"@{self.name}"
        return [card for mailbox, card in cards.items() if mailbox.endswith(suffix)]

    def get_card(self, mailbox: str) -> Card | None:
        return self._engine.find_card(LOCAL_NODE_ID, mailbox)

    def publish_card(self, card: Card) -> None:
        self._engine.put_card(replace(card, name=f"{card.name}@{self.name}"))

    def unregister_agent(self, mailbox: str) -> None:
        self._engine.unregister_agent(mailbox)

    def set_online(self, mailbox: str, online: bool) -> None:
        self._engine.set_online(mailbox, online)

    def list_directory(self) -> list[DirectoryEntry]:
        return list(self._engine.list_directory())

    def list_rooms(self) -> list[Room]:
        return self._engine.list_rooms()

    def is_node_online(self, node_id: str) -> bool:
        return self._engine.is_node_online(node_id)

    def get_unread_count(self, mailbox: str) -> int:
        return self._engine.get_unread_count(mailbox)

    def get_sender_address(self, message: MessageRecord) -> str:
        return self._engine.get_address(message.source_node_id, message.envelope.sender)

    def get_recipient_address(self, message: MessageRecord) -> str:
        return self._engine.get_address(message.destination_node_id, message.envelope.recipient)

    def get_params(self, message: MessageRecord) -> bytes:
        return self._storage.get_params(message)

    def get_result(self, message: MessageRecord) -> bytes:
        return self._storage.get_result(message)

    def get_message(self, row_id: int) -> MessageRecord | None:
        return self._storage.get_message(row_id)

    def find_message(self, sender: str, request_id: str) -> MessageRecord | None:
        return self._storage.find_message(LOCAL_NODE_ID, sender, request_id)

    def list_earlier_in_thread(self, message: MessageRecord) -> list[MessageRecord]:
        envelope = message.envelope
        if not envelope.thread:
            return []
        thread = [
            *self._storage.list_messages_with_id(envelope.thread),
            *self._storage.iter_thread(envelope.thread),
        ]
        earlier = [
            other
            for other in dict.fromkeys(thread)
            if other.row_id < message.row_id
            and other.source_node_id == message.source_node_id
            and (other.envelope.sender, other.envelope.recipient)
            == (envelope.sender, envelope.recipient)
        ]
        earlier.sort(key=lambda other: (other.envelope.id != envelope.reply_to, -other.row_id))
        return earlier[:_MAX_EARLIER_IN_THREAD]

    def iter_pending(self, mailbox: str, after: int = 0) -> Iterator[MessageRecord]:
        return self._engine.iter_pending(mailbox, after)

    def list_started(self, mailbox: str) -> list[MessageRecord]:
        return list(self._storage.iter_unanswered(mailbox))

    def is_available(self, message: MessageRecord) -> bool:
        return self._engine.is_available(message)

    def consume_rate_limit(self, message: MessageRecord, hourly_limit: int) -> bool:
        return self._engine.consume_rate_limit(message, hourly_limit)

    def set_bridge_state(
        self, message: MessageRecord, text: str = "", *, transmitted: bool = True
    ) -> None:
        self._engine.set_bridge_state(message, text, transmitted=transmitted)

    def transition_to(
        self, message: MessageRecord, state: str, error: ErrorInfo | None = None
    ) -> None:
        if state in states.State:
            self._engine.transition_to(message, states.State(state), error)

    def store_reply(
        self, message: MessageRecord, result: bytes, attachments: AttachmentSet | None = None
    ) -> None:
        if message.can_transition_to(states.ANSWERED):
            try:
                self._engine.reply(message, result, None, attachments)
            except ConduitError as error:
                self.transition_to(message, states.FAILED, ErrorInfo.of(error))

    def send_progress(self, message: MessageRecord, text: str) -> None:
        self._engine.send_progress(message, text)

    def append_output(self, message: MessageRecord, text: str, offset: int) -> None:
        self._engine.append_output(message, text, offset)

    def request_input(
        self, message: MessageRecord, text: str, question_id: str, choices: Sequence[str] = ()
    ) -> MessageRecord:
        while True:
            try:
                return self._engine.request_input(message, question_id, text, list(choices))
            except ValidationPending as pending:  # Only a room's author can have a schema here.
                pending.future.result()

    def send(self, request: SendRequest, card: Card | None = None) -> MessageRecord:
        entry = self._engine.get_local_entry(card) if card else None
        try:
            message = self._engine.send(request, entry)
        except ValidationPending:  # The foreign system may never offer it again, so it is stored.
            request.defers_validation = True
            message = self._engine.send(request, entry)
        if request.created_at:
            self._engine.check_foreign_request(message)
        return message

    def cancel(self, message: MessageRecord) -> None:
        self._engine.cancel(message)

    def record_failure(
        self, sender: str, request_id: str, recipient: str, method: str, error: ErrorInfo
    ) -> None:
        self._engine.record_refusal(sender, request_id, recipient, method, error)

    def iter_replies(self) -> Iterator[MessageRecord]:
        return self._storage.iter_bridge_replies(self.name)

    def ack_reply(self, message: MessageRecord) -> None:
        self._engine.acknowledge_reply(message)

    def request_notification(self, message: MessageRecord) -> None:
        self._engine.request_notification(message)
