"""Converting records and cards to the socket's response types."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, cast

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from conduit.api.responses import (
    AttachedFile,
    CardView,
    LogEntry,
    Message,
    MethodView,
    Outcome,
    QuestionView,
    StateChange,
    StateName,
    Status,
)
from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.cards import AgentLoad, DirectoryEntry, create_example
from conduit.model.message import AttachmentSet, ErrorInfo, MessageRecord, UnreadKind
from conduit.model.questions import is_approval_request
from conduit.node.blocked_reasons import LoadGetter, get_blocked_reason, get_blocking_error
from conduit.protocol.engine import Engine
from conduit.store.payload_log import REFERENCE_PREFIX, get_payload_size
from conduit.store.storage import SqliteStorage

type Json = dict[str, Any]

_STATE_NAMES = cast(dict[str, StateName], {state: state.value for state in states.State})
_PRUNED = ErrorInfo(
    ErrorCode.PRUNED, "It was answered, and the result has since been deleted from this node."
)


class LazyPayload:
    """A large payload, which is read from the disk only as its line is written to a client."""

    __slots__ = ("load",)

    def __init__(self, load: Callable[[], bytes]) -> None:
        self.load = load


def resolve_payload(value: object) -> Raw:
    """The `enc_hook` of every encoder that is given this module's output."""
    if not isinstance(value, LazyPayload):
        raise NotImplementedError(type(value))
    return Raw(value.load())


class Serializer:
    """Builds what clients see of messages and agents."""

    def __init__(self, engine: Engine, storage: SqliteStorage, files_directory: str) -> None:
        self._engine = engine
        self._storage = storage
        self._files_directory = files_directory

    def is_online(self, message: MessageRecord) -> bool:
        """Return whether what must take `message` next, a node or a bridged agent, is there."""
        if not message.is_bridged:
            return self._engine.is_node_online(message.destination_node_id)
        card = self._engine.local_cards.get(message.envelope.recipient)
        return card is not None and card.online

    def create_outcome(
        self, message: MessageRecord, target_state: str, get_loads: LoadGetter | None = None
    ) -> Outcome:
        request_id, state = message.envelope.id, _STATE_NAMES[message.state]
        if message.state == states.ANSWERED:
            if message.is_pruned:
                return Outcome(False, request_id, state, None, _PRUNED)
            return Outcome(
                target_state != states.CANCELLED, request_id, state, self._get_result(message)
            )
        if message.envelope.no_reply and target_state == states.ANSWERED:
            target_state = states.READ
        is_ok = states.has_reached(state, target_state) or (
            state == target_state and not message.is_unconfirmed
        )
        outcome = Outcome(is_ok, request_id, state, None, get_blocking_error(self._engine, message))
        if not is_ok and (reason := get_blocked_reason(self._engine, message, get_loads)):
            outcome.reason = reason.text
        if message.question_row_ids and (question := self._engine.get_open_question(message)):
            outcome.question = self._create_question(question)
        return outcome

    def _create_question(self, message: MessageRecord) -> QuestionView | None:
        if not (question := message.envelope.question):
            return None
        params = msgspec.json.decode(self._storage.get_params(message))
        text = params.get("text") if isinstance(params, dict) else None
        text = text if isinstance(text, str) else ""
        is_approval = is_approval_request(message.envelope)
        return QuestionView(message.envelope.id, text, question.choices, is_approval)

    def create_status(self, message: MessageRecord, target_state: str = states.DELIVERED) -> Status:
        return self._create_status(Status, message, target_state)

    def create_log_entries(
        self, messages: list[MessageRecord], max_bytes: int | None
    ) -> list[LogEntry]:
        """A payload of more than `max_bytes` is omitted."""
        get_loads, get_peer = cache(self._engine.get_loads), cache(self._engine.get_peer_status)
        entries = []
        for message in messages:
            envelope, peer = message.envelope, get_peer(message.source_node_id)
            entry = self._create_status(LogEntry, message, states.DELIVERED, get_loads)
            if envelope.attachments:
                entry.request_attachments = self.list_files(envelope.attachments)
            entry.params = self._get_params(message)
            entry.chain = envelope.chain_key
            entry.parent = envelope.parent_id or None
            entry.hops = envelope.hops
            entry.sent = not message.source_node_id
            entry.withdrawn = message.cancel_requested
            entry.awaited = envelope.is_awaited and not envelope.no_reply
            entry.queued_at = envelope.created_at - (peer.unix_offset if peer else 0)
            if max_bytes is not None:
                if self.get_size(message, "params") > max_bytes:
                    entry.params, entry.truncated = None, True
                if entry.result is not None and self.get_size(message, "result") > max_bytes:
                    entry.result, entry.truncated = None, True
            entries.append(entry)
        return entries

    def get_size(self, message: MessageRecord, column: str) -> int:
        """Return the size in bytes of the "params" or the "result"."""
        stored = message.stored_params if column == "params" else message.stored_result
        return get_payload_size(stored or self._storage.load_stored_payload(message, column))

    def create_request(self, message: MessageRecord) -> Message | Json:
        """Return `message` as its recipient sees it."""
        envelope, get_address = message.envelope, self._engine.get_address
        view = Message(
            envelope.id,
            get_address(message.source_node_id, envelope.sender),
            get_address(message.destination_node_id, envelope.recipient),
            envelope.method,
            self._get_params(message),
            envelope.created_at,
            "request",
            envelope.reply_to or None,
            envelope.thread or envelope.id,
            envelope.verified,
            self.list_files(envelope.attachments) if envelope.attachments else [],
            message.delivery_count > 1 or message.is_restored,
            message.row_id,
            envelope.no_reply,
            envelope.traceparent or None,
        )
        if envelope.question:
            view.question = self._create_question(message)
        if header := envelope.room:
            view.room, view.sequence = envelope.thread, header.sequence
            view.mentioned = header.is_mention
        if not envelope.extra:
            return view
        # Extra fields also appear beside the others, and never in place of one.
        view.extra = envelope.extra
        fields = {field.encode_name: getattr(view, field.name) for field in _MESSAGE_FIELDS}
        return {
            key: value
            for key, value in (envelope.extra | fields).items()
            if value is not msgspec.UNSET
        }

    def create_post(self, post: MessageRecord) -> Message:
        """Return a post as its room's history shows it."""
        view, header = self.create_request(post), post.envelope.room
        assert header and isinstance(view, Message)
        view.request_id, view.sender = header.post_id, header.author
        view.room = view.thread = post.envelope.recipient
        return view

    def create_unread(self, message: MessageRecord) -> Message | Json:
        """Return what waits in a mailbox: a request, or the outcome of one."""
        if message.unread_kind != UnreadKind.REPLY:
            return self.create_request(message)
        envelope, result = message.envelope, self._get_result(message)
        return Message(
            request_id=envelope.id,
            sender=self._engine.get_address(message.destination_node_id, envelope.recipient),
            to=self._engine.get_address(message.source_node_id, envelope.sender),
            method=envelope.method,
            params=result,
            ts=message.history[-1][1],
            kind="answer",
            reply_to=envelope.id,
            thread=envelope.thread or envelope.id,
            verified=envelope.verified,
            attachments=self.list_files(message.reply_attachments),
            redelivered=message.delivery_count > 1 or message.is_restored,
            number=message.row_id,
            result=result,
            error=message.error,
            state=_STATE_NAMES[message.state],
        )

    def create_cards(
        self, entries: list[DirectoryEntry], *, examples: bool = False
    ) -> list[CardView]:
        loads = {node_id: self._engine.get_loads(node_id) for node_id in {e.node for e in entries}}
        return [self._create_card(entry, loads[entry.node], examples) for entry in entries]

    def create_card(self, entry: DirectoryEntry, *, examples: bool = False) -> CardView:
        return self.create_cards([entry], examples=examples)[0]

    def create_local_card(self, mailbox: str, *, examples: bool = False) -> CardView:
        entry = self._engine.get_local_entry(self._engine.get_card(mailbox))
        return self.create_card(entry, examples=examples)

    def _create_card(
        self, entry: DirectoryEntry, loads: Mapping[str, AgentLoad], examples: bool
    ) -> CardView:
        card, load = entry.card, loads.get(entry.card.name, AgentLoad())
        view = CardView(
            name=entry.name,
            node=entry.namespace,
            address=entry.address,
            online=card.online and self._engine.is_node_online(entry.node),
            description=card.description,
            agent_type=card.agent_type,
            capabilities=card.capabilities,
            metadata=card.metadata,
            methods={
                name: MethodView(method.description, method.params, method.result)
                for name, method in card.methods.items()
            },
            any_method=card.any_method or not card.methods,
            heartbeat=card.heartbeat,
            served=card.has_handler,
            implied=card.is_implicit,
            verified=not card.private,
            unread=None if entry.node else load.queue_depth,
            activity=load.activity,
            activity_since=self._engine.get_activity_start(load),
            queue_depth=load.queue_depth,
            wakeable=card.online and (card.wakeable or card.has_handler),
        )
        if examples:
            view.example = create_example(card, entry.address).format_command()
            for name, method in view.methods.items():
                method.example = create_example(card, entry.address, name).format_command()
        return view

    def _create_status[S: Status](
        self,
        status_type: type[S],
        message: MessageRecord,
        target_state: str,
        get_loads: LoadGetter | None = None,
    ) -> S:
        envelope, get_address = message.envelope, self._engine.get_address
        outcome = self.create_outcome(message, target_state, get_loads)
        if outcome.ok and (reason := get_blocked_reason(self._engine, message, get_loads)):
            outcome.reason = reason.text
        if envelope.question and not outcome.question:
            outcome.question = self._create_question(message)
        if message.inbound:
            attempt_count = message.inbound.delivery_count
        else:
            was_read = any(state == states.READ for state, _ in message.history)
            reported_count = message.outbound.attempt_count if message.outbound else 0
            attempt_count = max(reported_count, int(was_read))
        return status_type(
            *astuple(outcome),
            sender=get_address(message.source_node_id, envelope.sender),
            to=get_address(message.destination_node_id, envelope.recipient),
            method=envelope.method,
            verified=envelope.verified,
            history=[StateChange(_STATE_NAMES[state], ts) for state, ts in message.history],
            attachments=self.list_files(message.reply_attachments),
            number=message.row_id,
            reply_to=envelope.reply_to or None,
            thread=envelope.thread or envelope.id,
            recipient_online=self.is_online(message),
            finished=message.is_finished,
            attempt_count=attempt_count,
            no_reply=envelope.no_reply,
            pool=envelope.pool or None,
        )

    def _get_params(self, message: MessageRecord) -> Raw | LazyPayload:
        return self._wrap(
            message.stored_params or self._storage.load_stored_payload(message, "params")
        )

    def _get_result(self, message: MessageRecord) -> Raw | LazyPayload:
        return self._wrap(
            message.stored_result or self._storage.load_stored_payload(message, "result")
        )

    def _wrap(self, stored: bytes) -> Raw | LazyPayload:
        if stored[:1] == REFERENCE_PREFIX:
            return LazyPayload(partial(self._storage.resolve_reference, stored))
        return Raw(stored)

    def list_files(self, attachments: AttachmentSet | None) -> list[AttachedFile]:
        if attachments is None:
            return []
        directory = f"{self._files_directory}/{attachments.directory_name}"
        return [AttachedFile(f.name, f.size, f"{directory}/{f.name}") for f in attachments.files]


_MESSAGE_FIELDS = msgspec.structs.fields(Message)
