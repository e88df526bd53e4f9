"""Checks on another node's request that need only the request and the record with its id."""

from conduit.errors import ConduitError, ErrorCode
from conduit.model import states
from conduit.model.message import ATTEMPT_INCREMENT, Envelope, MessageRecord
from conduit.model.names import ROOM_PREFIX, is_mailbox
from conduit.model.rooms import RoomAction


def are_valid_names(sender: str, recipient: str) -> bool:
    """A room sends only to itself, on another node."""
    if is_mailbox(recipient):
        return is_mailbox(sender)
    return is_mailbox(recipient.removeprefix(ROOM_PREFIX)) and (
        sender == recipient or is_mailbox(sender)
    )


def check_room_header(envelope: Envelope) -> None:
    action = envelope.room.action if envelope.room else RoomAction.COPY
    is_from_room = envelope.sender == envelope.recipient
    if action == RoomAction.COPY or (action == RoomAction.DISTRIBUTE) != is_from_room:
        raise ConduitError(ErrorCode.INVALID_REQUEST, "The message's room header is invalid.")


def is_superseded(known: MessageRecord, digest: int) -> bool:
    """Return whether `digest` is of a pool's later attempt at the request that `known` ended."""
    attempts, difference = divmod(digest - known.envelope.digest, ATTEMPT_INCREMENT)
    return attempts > 0 and not difference and known.state in states.FAILURE_STATES


def has_arrived(message: MessageRecord | None) -> bool:
    """A tombstone does not show that the requests before it have arrived."""
    return bool(message and message.inbound and message.inbound.sequence)
