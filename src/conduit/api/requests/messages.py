"""The requests that send, collect, answer and list messages."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, field

from conduit import limits
from conduit.api.requests.base import (
    EMPTY_PARAMS,
    AgentCall,
    Number,
    OpenModeOptions,
    RowsCall,
    Seconds,
    SocketCall,
    TargetState,
)
from conduit.model.cards import TEXT_METHOD
from conduit.model.message import AttachmentSet, ErrorInfo

# Sending


class WaitOptions(AgentCall, kw_only=True):
    """How long a call waits for a message, and for which state."""

    until: TargetState | None = None  # None selects a default that depends on the call.
    timeout: Seconds | None = None  # None selects a default that depends on `until`.
    collect: bool = False  # Lease the outcome, so that the inbox does not return it again.
    follow: bool = False  # Send `status` and `progress` events during the wait.
    brief: bool = False  # Respond with an `Outcome` in place of a `Status`.
    parent: str = ""  # The id of the request that the caller is handling.
    infer_parent: bool = True  # Without `parent`, use the request that its handler is running.
    stream: bool = False  # Send `output` events during the wait.
    cursor: str = ""  # Of the last `output` event that the caller has.
    after_question: str = ""  # The id of an open question that does not end the wait.


class MessageOptions(WaitOptions, kw_only=True):
    """The content of a new message."""

    method: str = TEXT_METHOD
    params: Raw = EMPTY_PARAMS
    text: str | None = None  # Plain text, in place of `method` and `params`.
    request_id: str = ""
    retain_id: bool = field(name="pinned", default=False)
    ttl: Seconds | None = None
    no_reply: bool = False  # The message is finished once it is read.
    traceparent: str = ""


class SendCall(MessageOptions, kw_only=True, tag="send"):
    """Sends one message to the address `to`."""

    to: str
    delay: Seconds = 0
    reply_to: str = ""
    thread: str = ""
    attachments: AttachmentSet | None = field(name="bundle", default=None)
    attach: list[str] | None = None  # Absolute paths that the node copies, in place of `bundle`.
    extra: dict[str, Any] | None = None
    open: OpenModeOptions | None = None
    unchecked: bool = False


class OfferFilesCall(SendCall, tag="offer_files"):
    """Announces a `send` whose `bundle` is still being copied, so that the transfer can begin."""


class BroadcastCall(MessageOptions, kw_only=True, tag="broadcast"):
    """Sends a message to every agent, or to those with `capability`."""

    capability: str = ""
    exclude_self: bool = False


class SentMessageCall(WaitOptions, kw_only=True):
    """A request about a message that was sent earlier."""

    request_id: str


class WaitCall(SentMessageCall, tag="wait"):
    """Responds once the message reaches `until`, or after `timeout`."""


class StatusCall(SentMessageCall, tag="status"):
    """Responds with the message's present status."""


class CancelCall(SentMessageCall, tag="cancel"):
    """Withdraws the message, or stops its handler."""


class RetryCall(SentMessageCall, kw_only=True, tag="retry"):
    """Sends a finished message's content again, under `new_id` or a generated id."""

    new_id: str = ""
    traceparent: str = ""


# Collecting and answering


class InboxCall(AgentCall, kw_only=True, tag="inbox"):
    """Leases the agent's unread messages to this connection."""

    peek: bool = False
    unanswered: bool = False
    timeout: Seconds = 0
    limit: Annotated[int, Meta(ge=1, le=limits.UNREAD_MESSAGES)] = 1000
    budget: Number = 0  # Requests an hour from each sender, for a collector that wakes a model.
    row_ids: list[Number] | None = field(name="numbers", default=None)  # Collect only these.
    check_name: bool = False  # A likely misspelling of `as` gets a `warning`, and no mailbox.


class ConfirmCall(RowsCall, tag="confirm"):
    """Ends leases, because the agent has received the messages."""


class ReleaseCall(RowsCall, kw_only=True, tag="release"):
    """Ends leases, and makes the messages unread again."""

    unseen: bool = False  # No agent saw the messages, so they are not marked `redelivered`.


class ReceivedMessageCall(AgentCall, kw_only=True):
    """A request about a received message. `number` or `from` resolves an ambiguous id."""

    request_id: str
    row_id: Number = field(name="number", default=0)
    sender: str = field(name="from", default="")


class ReplyCall(ReceivedMessageCall, kw_only=True, tag="reply"):
    """Answers a request with `result`, or fails it with `error`."""

    result: Raw = Raw(b"null")
    error: ErrorInfo | None = None
    attachments: AttachmentSet | None = field(name="bundle", default=None)
    attach: list[str] | None = None
    brief: bool = False
    is_temporary: bool = False  # `error` may not recur, so a further attempt is worthwhile.
    retry_after: Seconds | None = None


class ProgressCall(ReceivedMessageCall, kw_only=True, tag="progress"):
    """Passes a progress line to the request's sender."""

    text: str


class OutputCall(ReceivedMessageCall, kw_only=True, tag="output"):
    """Appends `text` to the streamed output of a running request."""

    text: str
    offset: Number  # The size of the output before `text`, in bytes of UTF-8.


class RequestInputCall(ReceivedMessageCall, kw_only=True, tag="request_input"):
    """Asks a question on behalf of a running request, and waits for the reply."""

    text: str
    question_id: str = ""
    choices: list[str] = []
    approver: str = ""  # The address to ask, in place of the request's sender.
    timeout: Seconds | None = None


# History


class LogCall(SocketCall, kw_only=True, tag="log"):
    """Lists the node's messages that match every given filter."""

    limit: int = 50
    before: Number = 0  # A message's number, to page back from.
    oldest_first: bool = False  # `limit` keeps the oldest matches, in place of the newest.
    thread: str = ""
    chain: str | list[str] = ""
    agent: str = ""  # The sender or the recipient: a name on any node, or an address.
    recipient: str = ""  # A name or an address.
    needs_reply: list[str] = []  # Local agents: their unread requests, and read but awaited ones.
    state: str = ""
    since: float = 0  # A Unix time.
    search: str = ""
    stuck: bool = False  # Only messages that wait for a receipt, or to be read.
    unfinished: bool = False  # Only messages that wait for a receipt, a reader or an answer.
    rooms: bool = True  # False omits the posts of rooms.
    latest: bool = False  # Only the last matching message of each thread.
    among: list[Number] | None = None  # Restricts the search to these numbers.
    row_ids: list[Number] | None = field(name="numbers", default=None)  # In place of a search.
    max_bytes: Number | None = field(name="most_bytes", default=64 * limits.KIB)


class SentCall(AgentCall, kw_only=True, tag="sent"):
    """Lists a page of the agent's messages to `to`, last changed first."""

    to: str = ""
    request_id: str = ""  # Exactly this message, in place of a search.
    limit: int = 50
    cursor: str = ""  # From the previous page.
    prefix: str = ""  # Of the id.
    thread: str = ""
    states: list[str] | None = None  # Here a cancel is `unconfirmed` until it is confirmed.
    since: float = 0


class StuckCall(SocketCall, tag="stuck"):
    """Lists the messages that are not progressing."""


class ListenCall(SocketCall, kw_only=True, tag="listen"):
    """Subscribes the connection to changes of messages or of the agent directory."""

    topics: set[Literal["mail", "roster"]]
