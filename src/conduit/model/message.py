"""A message: its immutable envelope, and its progress as one node records it."""

from enum import IntEnum
from typing import Annotated, Any
lazy import unicodedata

from msgspec import Meta, Struct, field

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.names import quote_text
from conduit.model.rooms import RoomAction, RoomHeader
from conduit.model.states import State

LOCAL_NODE_ID = ""
"""Stands for this node wherever a node id is expected."""

ATTEMPT_INCREMENT = 2**32
"""A digest is a CRC-32 of the content, plus this for each time that a pool assigned the message."""


class PendingItem(IntEnum):
    """The wire item that a message retransmits until the other node acknowledges it."""

    NONE = 0
    REQUEST = 1
    CANCEL = 2
    REPORT = 3
    HELD = 4  # None yet: the request waits for its delay, or for a pool's worker.


PENDING_TRANSITIONS = frozendict(
    {
        PendingItem.NONE: {PendingItem.REQUEST, PendingItem.CANCEL},
        PendingItem.REQUEST: {PendingItem.NONE, PendingItem.CANCEL},
        PendingItem.CANCEL: {PendingItem.NONE, PendingItem.CANCEL},
        PendingItem.HELD: {PendingItem.NONE},
    }
)
"""The legal changes of `OutboundState.pending_item`."""


class UnreadKind(IntEnum):
    """What waits in a mailbox: the request, for its recipient, or the outcome, for its sender."""

    NONE = 0
    REQUEST = 1
    REPLY = 2


class ErrorInfo(Struct, frozen=True):
    """Why a message failed or, while it is unfinished, why it is blocked."""

    code: Annotated[str, Meta(max_length=64)]
    message: Annotated[str, Meta(max_length=limits.ERROR_LENGTH)]

    @classmethod
    def of(cls, error: ConduitError) -> ErrorInfo:
        return cls(error.code[:64], error.message[: limits.ERROR_LENGTH])


_REDACTED_ERROR = ErrorInfo(
    ErrorCode.HANDLER_FAILED, "The handler failed. Its owner's log has the details."
)


class Attachment(Struct, frozen=True):
    """One attached file."""

    name: str
    size: Annotated[int, Meta(ge=0)]
    sha256: Annotated[str, Meta(max_length=64)]


class AttachmentSet(Struct, frozen=True):
    """The files of one request or reply, and the name of their directory in this node's home."""

    directory_name: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")] = field(name="folder")
    files: list[Attachment]

    @property
    def total_size(self) -> int:
        return sum(file.size for file in self.files)


class Question(Struct, frozen=True, array_like=True):
    """Marks a message by which a handler asks for input. Its `parent_id` is the request."""

    choices: Annotated[
        list[Annotated[str, Meta(max_length=limits.CHOICE_LENGTH)]], Meta(max_length=limits.CHOICES)
    ]
    is_approval: bool = False  # It goes to an approver, and not to the request's sender.


class Envelope(Struct, frozen=True, gc=False):
    """What the sender decided about a message, apart from its params."""

    id: str
    sender: str  # A mailbox of the source node.
    recipient: str  # A mailbox of the destination node.
    method: str
    created_at: float  # The sender's Unix time.
    size: int = 0  # The bytes of the params, `extra` and the attachments.
    digest: int = 0  # Distinguishes two messages that were given one id.
    is_awaited: bool = False  # The sender is waiting for the reply.
    delay_ack: bool = False  # Receipts may be delayed, so that the reply can replace them.
    retain_id: bool = False  # The sender chose `id`, so it outlives pruning.
    verified: bool = True
    ttl: float | None = None
    thread: str = ""  # Empty for the first message of a thread.
    reply_to: str = ""
    chain: str = ""  # Empty for the first message of a chain.
    parent_id: str = ""  # The request that the sender was handling.
    hops: int = 0
    ancestors: tuple[int, ...] = ()  # The lineage keys of the earlier messages of its chain.
    attachments: AttachmentSet | None = None
    extra: dict[str, Any] | None = None  # Fields that conduit carries and does not interpret.
    is_broadcast: bool = False
    no_reply: bool = False  # The message is finished once it is read.
    traceparent: str = ""
    pool: str = ""  # `any:NAME`. It is also the `recipient` while no worker has the message.
    not_before: float = 0.0  # In node time: when a delay ends and the ttl begins. Sender only.
    question: Question | None = None
    room: RoomHeader | None = None

    @property
    def is_post(self) -> bool:
        """Whether a room, and not an agent, made it: it carries a numbered post."""
        return self.room is not None and self.room.action >= RoomAction.DISTRIBUTE

    @property
    def is_passive_post(self) -> bool:
        """Whether it is a post that does not mention its recipient, and so starts no turn."""
        return self.room is not None and self.is_post and not self.room.is_mention

    @property
    def is_for_requester(self) -> bool:
        """Whether it is a question to the sender of its parent, which no handler is given."""
        return self.question is not None and not self.question.is_approval

    @property
    def chain_key(self) -> str:
        return self.chain or f"{self.sender}/{self.id}"


class OutboundState(Struct, gc=False):
    """The part of a record that exists on the sender's node."""

    boot_id: int  # Of the engine that stored it. With `row_id`, it orders the sender's messages.
    pending_item: PendingItem = PendingItem.NONE
    next_revision: int = 0  # A report with a lower revision is stale.
    delivery_count: int = 0  # How often the outcome was handed to the sender.
    attempt_count: int = 0  # How often the recipient was handed the request, as it reported.
    sequence: int = 0  # Replaces `row_id` in that order, for a message that was held.


class InboundState(Struct, gc=False):
    """The part of a record that exists on the recipient's node."""

    source_boot_id: int = 0
    sequence: int = 0  # The source's row id. Zero if a cancel arrived in place of the request.
    report_pending: bool = False
    revision: int = 0  # Increases with each change that the source must be told.
    delivery_count: int = 0  # How often the request was handed to the recipient.
    worker_token: str = ""  # The handler to which it is assigned.
    lender_row_id: int = 0  # The ancestor whose slot it was given.
    retry_safe: bool = False
    is_error_private: bool = False  # `error` came from a handler or a bridge.
    checked_revision: int = -1  # The contract revision that admitted it. Not stored.
    assigned_at: float = 0.0  # In node time.
    paused_at: float = 0.0  # In node time. Zero unless a question of this run is open.
    paused_seconds: float = 0.0  # How long this run waited for input before `paused_at`.
    retry_count: int = 0  # How often a handler failed it temporarily.
    retry_at: float = 0.0  # In node time.
    stop_reason: ErrorInfo | None = None  # Why this node told the handler to stop.
    is_detached: bool = False  # Marks an unstored copy that only occupies a handler's slot.

    @property
    def run_count(self) -> int:
        """The hand-overs that did not end in a temporary failure."""
        return self.delivery_count - self.retry_count


class MessageRecord(Struct, eq=False, weakref=True):
    """One request and its outcome. Only `MessageStateMachine` and the store write its fields.

    A message between two agents of one node has a single record, with both `outbound` and
    `inbound` set. Otherwise each node's record has one of them.
    """

    envelope: Envelope
    source_node_id: str
    destination_node_id: str
    outbound: OutboundState | None
    inbound: InboundState | None
    # JSON text, a reference into the payload log, or None until loaded. Read through the store.
    stored_params: bytes | None = None
    expires_at: float = 0.0  # In node time. Zero once this node no longer decides expiry.
    row_id: int = 0  # Increases, and is never reused on this node.
    state: State = State.QUEUED
    history: list[tuple[str, float]] = field(default_factory=list)  # With Unix times.
    error: ErrorInfo | None = None
    unread_kind: UnreadKind = UnreadKind.NONE
    updated_at: float = 0.0  # In retention time.
    transmitted: bool = False  # A copy may have left for another node or a foreign system.
    cancel_requested: bool = False
    is_pruned: bool = False  # The payloads and files are deleted, and only the id is retained.
    reply_attachments: AttachmentSet | None = None
    bridge_state: str = ""  # An adapter's own data.
    stored_result: bytes | None = None
    dependent_row_ids: tuple[int, ...] = ()  # Its questions, and the children that were awaited.
    question_row_ids: tuple[int, ...] = ()  # The open questions to its sender.
    is_restored: bool = False  # It may have been handed over between a backup and its restore.
    # It may have started on an earlier worker of its pool, or on its destination before a restore.
    has_earlier_run: bool = False

    @property
    def is_bridged(self) -> bool:
        """Whether a bridge of this node delivers it, as opposed to a mailbox."""
        return not self.destination_node_id and "@" in self.envelope.recipient

    @property
    def is_unconfirmed(self) -> bool:
        return self.error is not None and self.error.code == states.UNCONFIRMED

    @property
    def is_finished(self) -> bool:
        """Whether nothing more is expected of the recipient."""
        if self.state in states.TERMINAL_STATES:
            return not self.is_unconfirmed
        return self.envelope.no_reply and self.state == states.READ and not self.worker_token

    @property
    def sequence(self) -> int:
        """Orders this node's messages by when they set out or arrived."""
        return (self.outbound and self.outbound.sequence) or self.row_id

    @property
    def is_active(self) -> bool:
        """Whether it has neither ended nor been cancelled."""
        return not (self.cancel_requested or self.state in states.TERMINAL_STATES)

    @property
    def is_detached(self) -> bool:
        return self.inbound is not None and self.inbound.is_detached

    @property
    def is_stopping(self) -> bool:
        """Whether its handler is to stop, by the sender's wish or this node's."""
        inbound = self.inbound
        return self.cancel_requested or bool(
            inbound and (inbound.stop_reason or inbound.is_detached)
        )

    @property
    def worker_token(self) -> str:
        return self.inbound.worker_token if self.inbound else ""

    @property
    def pending_item(self) -> PendingItem:
        if self.outbound:
            return self.outbound.pending_item
        is_pending = self.inbound and self.inbound.report_pending
        return PendingItem.REPORT if is_pending else PendingItem.NONE

    @property
    def delivery_count(self) -> int:
        """How often the part that is now unread, the request or the outcome, was handed out."""
        part = self.outbound if self.unread_kind == UnreadKind.REPLY else self.inbound
        return part.delivery_count if part else 0

    @property
    def public_error(self) -> ErrorInfo | None:
        """`error` as a guest or an open peer may see it: with no handler's text."""
        is_private = self.state == states.FAILED and self.inbound and self.inbound.is_error_private
        return _REDACTED_ERROR if is_private else self.error

    def can_transition_to(self, state: str) -> bool:
        if self.error and self.is_unconfirmed:
            return state in states.CORRECTIONS
        return state in states.TRANSITIONS[self.state]


class SendRequest(Struct, gc=False):
    """A local agent's request to send one message. `Envelope` describes the shared fields."""

    sender: str
    to: str  # An address, as the sender typed it.
    method: str
    params: bytes
    id: str
    retain_id: bool = False
    delay_ack: bool = False
    is_awaited: bool = False
    ttl: float | None = None
    parent: MessageRecord | None = None  # The request that the sender is handling.
    no_reply: bool = False
    traceparent: str = ""
    reply_to: str = ""
    thread: str = ""
    attachments: AttachmentSet | None = None
    extra: dict[str, Any] | None = None
    verified: bool = True
    is_broadcast: bool = False
    created_at: float | None = None  # The time that a foreign sender gave.
    delay: float = 0.0
    question: Question | None = None
    room: RoomHeader | None = None
    defers_validation: bool = False  # The params are checked only on arrival or at the hand-over.


def check_attachments(files: list[Attachment]) -> None:
    """Refuse files that are too large, or whose names could escape or collide in a directory."""
    if len(files) > limits.ATTACHMENTS:
        raise ConduitError(
            ErrorCode.TOO_LARGE,
            f"A message takes {limits.ATTACHMENTS} files at most.",
            hint="Send an archive.",
        )
    used_names = set()
    for file in files:
        name = file.name
        if file.size > limits.ATTACHMENT_BYTES:
            cause = f"{quote_text(name)} is over 1 GiB."
            raise ConduitError(ErrorCode.TOO_LARGE, cause, hint="Split it.")
        folded_name = unicodedata.normalize("NFC", name).casefold()
        is_plain = name.isprintable() and "/" not in name and len(name.encode()) < 256
        if not is_plain or name in ("", ".", "..") or folded_name in used_names:
            raise ConduitError(
                ErrorCode.INVALID_ATTACHMENT,
                f"{quote_text(name)} is not a plain, unique file name.",
                hint="Rename the file.",
            )
        used_names.add(folded_name)
