"""The responses about messages."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from conduit.model.message import ErrorInfo

type StateName = Literal[
    "queued",
    "accepted",
    "delivered",
    "read",
    "answered",
    "failed",
    "expired",
    "cancelled",
    "skipped",
]
"""A message's state. "skipped" is for a recipient that a broadcast left out."""


class AttachedFile(Struct, gc=False):
    """An attachment, at its `path` in the node's home."""

    name: str
    size: int
    path: str


class StateChange(Struct, gc=False):
    """One entry of a message's history. `ts` is a Unix time."""

    state: StateName
    ts: float


class QuestionView(Struct, gc=False):
    """A handler's question. A `reply` to `request_id` answers it."""

    request_id: str
    text: str
    choices: list[str]
    is_approval: bool = False


class Outcome(Struct, gc=False):
    """The brief form of a status. `ok` says whether the message reached the requested state."""

    ok: bool
    request_id: str | None  # None for a recipient that a broadcast skipped.
    state: StateName
    result: Any = None
    error: ErrorInfo | None = None
    leased: list[int] | UnsetType = UNSET  # The numbers to `confirm`, after `collect`.
    reason: str | UnsetType = UNSET  # Why an unfinished message is not progressing.
    question: QuestionView | None = None  # What its handler asks, or the message itself does.


class Status(Outcome, kw_only=True):
    """All that the node knows of a message's progress."""

    sender: str = field(name="from")
    to: str
    method: str
    verified: bool = True
    history: list[StateChange] = []
    attachments: list[AttachedFile] = []  # The answer's files.
    number: int = 0
    reply_to: str | None = None
    thread: str = ""
    recipient_online: bool = True
    finished: bool = True  # Nothing more is expected. False while an ending is unconfirmed.
    attempt_count: int = 0
    no_reply: bool = False
    pool: str | None = None
    sender_removed: bool | UnsetType = UNSET  # In the response to `reply`.
    call: str | UnsetType = UNSET  # In a `status` event: the id of the waiting call.


class LogEntry(Status, kw_only=True):
    """A status together with its request."""

    params: Any = None
    request_attachments: list[AttachedFile] = []
    chain: str = ""
    parent: str | None = None
    hops: int = 0
    sent: bool = False
    withdrawn: bool = False
    awaited: bool = False  # The sender waits for the answer.
    queued_at: float = 0  # On this node's clock.
    truncated: bool = False  # `params` or `result` exceeded `most_bytes`, and was omitted.
    waiting: int | UnsetType = UNSET  # In the response to `stuck`.
    extra: dict[str, Any] | UnsetType | None = UNSET  # In the response to `sent`.
    unread: bool | UnsetType = UNSET  # Likewise.


class Message(Struct, gc=False):
    """A request, or with `kind` "answer" the outcome of a request that this agent sent."""

    request_id: str
    sender: str = field(name="from")
    to: str
    method: str
    params: Any
    ts: float
    kind: Literal["request", "answer"]
    reply_to: str | None
    thread: str
    verified: bool
    attachments: list[AttachedFile]
    redelivered: bool
    number: int
    no_reply: bool = False
    traceparent: str | None = None
    result: Any = None
    error: ErrorInfo | None = None
    state: StateName | UnsetType = UNSET  # Of an answer.
    question: QuestionView | None = None
    room: str | None = None  # Of a post: `room:NAME`, which is also its `thread`.
    sequence: int | None = None  # Of a post: its position in the room, from 1.
    mentioned: bool = False
    extra: dict[str, Any] | None = None  # Fields of the sender's that conduit only carries.

    @property
    def text(self) -> str | None:
        """The text of a plain-text message, and otherwise None."""
        is_plain = self.method == "message" and type(self.params) is dict and len(self.params) == 1
        text = self.params.get("text") if is_plain else None
        return text if isinstance(text, str) else None


class InboxPage(Struct):
    """The response to `inbox`. `leased` holds the numbers to `confirm`."""

    messages: list[Message]
    leased: list[int]


class BroadcastResult(Struct):
    """The response to `broadcast`."""

    ok: bool
    recipients: list[Status]
    leased: list[int] | UnsetType = UNSET


class SentPage(Struct):
    """The response to `sent`. `cursor` is empty on the last page."""

    messages: list[LogEntry]
    total: int
    cursor: str
