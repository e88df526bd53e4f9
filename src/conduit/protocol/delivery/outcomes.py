"""The errors with which the protocol itself ends a message."""

from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord

CANCELLED_UNSENT = ErrorInfo(ErrorCode.CANCELLED, "Cancelled before it left this node.")
CANCELLED_UNREAD = ErrorInfo(ErrorCode.CANCELLED, "Cancelled by the sender before it was read.")
CANCELLED_AFTER_READ = ErrorInfo(
    ErrorCode.CANCELLED, "Cancelled by the sender, after the recipient had read it."
)
CANCELLED_WHILE_RUNNING = ErrorInfo(
    ErrorCode.CANCELLED, "Cancelled by the sender. Its handler was stopped."
)
EXPIRED_UNSENT = ErrorInfo(ErrorCode.EXPIRED, "Its ttl ended before it could leave this node.")
EXPIRED_UNREAD = ErrorInfo(ErrorCode.EXPIRED, "Its ttl ended before it was read.")
_EXPIRED_IN_DOUBT = ErrorInfo(
    ErrorCode.INTERRUPTED,
    "Its ttl ended after it was handed out and never confirmed, so it may have been read.",
)
INTERRUPTED = ErrorInfo.of(
    ConduitError(
        ErrorCode.INTERRUPTED,
        "Its handler stopped before it answered, so the work may be partly done.",
        hint="Send it again if that is safe. The agent's owner can have such requests run again.",
        example=Example("serve", "NAME", retry_safe=True),
    )
)
RESTORED = ErrorInfo(
    ErrorCode.INTERRUPTED,
    "A node was restored from a backup, and this may have run since that backup, so it was not "
    "run again. Send it again if that is safe.",
)
WITHDRAWN = ErrorInfo(ErrorCode.WITHDRAWN, "Its sender moved it to another worker of the pool.")
ID_CONFLICT = ErrorInfo(
    ErrorCode.ID_CONFLICT, "The recipient already has another message with this id. Use a new id."
)
OUTCOME_PRUNED = ErrorInfo(
    ErrorCode.PRUNED, "The recipient finished with this long ago, and no longer knows the outcome."
)
_EARLIER_RUN_TEXT = "It may have run on an earlier worker of a pool, or before a node was restored."
_CANCELLED_AFTER_EARLIER_RUN = ErrorInfo(
    ErrorCode.CANCELLED, f"Cancelled by the sender. {_EARLIER_RUN_TEXT}"
)
_EXPIRED_AFTER_EARLIER_RUN = ErrorInfo(ErrorCode.INTERRUPTED, f"Its ttl ended. {_EARLIER_RUN_TEXT}")
ERRORS_AFTER_EARLIER_RUN = frozendict(
    {
        CANCELLED_UNSENT: _CANCELLED_AFTER_EARLIER_RUN,
        CANCELLED_UNREAD: _CANCELLED_AFTER_EARLIER_RUN,
        EXPIRED_UNSENT: _EXPIRED_AFTER_EARLIER_RUN,
        EXPIRED_UNREAD: _EXPIRED_AFTER_EARLIER_RUN,
    }
)
"""What replaces an error that says that nothing ran, if the message `has_earlier_run`."""


def get_stop_state(reason: ErrorInfo) -> states.State:
    """Return the state in which a request ends when its own node stops it for `reason`."""
    return states.CANCELLED if reason.code == ErrorCode.CANCELLED else states.FAILED


def get_expiry_error(message: MessageRecord) -> ErrorInfo:
    """Return the error of a request whose ttl elapsed on the recipient's node."""
    if message.is_restored:
        return RESTORED
    return _EXPIRED_IN_DOUBT if message.delivery_count else EXPIRED_UNREAD


def describe_refusal(refusal: ConduitError, *, is_restored: bool) -> ErrorInfo:
    """A refusal's code implies that nothing ran, which a restored node cannot know."""
    if is_restored and refusal.code != RESTORED.code:
        cause = f"{RESTORED.message} The restored node refuses it: {refusal.cause}"
        refusal = ConduitError(RESTORED.code, cause)
    return ErrorInfo.of(refusal)


def create_unconfirmed_error(event: str) -> ErrorInfo:
    """`event` is a past participle, such as "cancelled"."""
    clause = event if event == states.EXPIRED else f"was {event}"
    return ErrorInfo(
        ErrorCode.UNCONFIRMED,
        f"It {clause} after it left, and no receipt has come, so the recipient may have it.",
    )
