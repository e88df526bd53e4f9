"""The engine's output: frames to send, events for local clients, and file I/O to perform."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from conduit.model.message import MessageRecord
from conduit.model.output import OutputCursor
from conduit.model.transport import Transport
from conduit.protocol.storage import AttachmentStorage


class MessagesChanged(Struct, gc=False):
    """These messages were created or changed, in this order."""

    messages: list[MessageRecord]


class MailboxReopened(Struct, gc=False):
    """A mailbox has unread messages that were leased or rate-limited, and are available again."""

    mailbox: str


class JobsAssigned(Struct, gc=False):
    """The handler `token` is to run these requests."""

    token: str
    messages: list[MessageRecord]


class JobCancelled(Struct, gc=False):
    """The handler `token` is to stop this request."""

    token: str
    message: MessageRecord


class ProgressReported(Struct, gc=False):
    """The recipient's handler sent a progress line for a message that this node sent."""

    message: MessageRecord
    text: str


class OutputReceived(Struct, gc=False):
    """The response to `Engine.poll_output` with `cursor`. `wire.OutputChunk` describes it."""

    message: MessageRecord
    cursor: OutputCursor
    offset: int
    text: str


class UploadProgressed(Struct, gc=False):
    """The other node has `done` of the `total` bytes of a message's attachments."""

    message: MessageRecord
    done: int
    total: int


class DirectoryChanged(Struct, gc=False):
    """A card, a peer's availability or the team changed."""


class PathValidated(Struct, gc=False):
    """The peer `node_id` answered a path challenge on `transport`."""

    node_id: str
    transport: Transport


class IdentityReset(Struct, gc=False):
    """This node was removed from its team, and has a new key. Commit, then create a new engine."""


type EngineEvent = (
    MessagesChanged
    | MailboxReopened
    | JobsAssigned
    | JobCancelled
    | ProgressReported
    | OutputReceived
    | UploadProgressed
    | DirectoryChanged
    | PathValidated
    | IdentityReset
)


class OutboundFrame(Struct, gc=False):
    """An encrypted frame, with the arguments of `Transport.send`."""

    transport: Transport
    to: str
    data: bytes
    on_accepted: Callable[[], None] | None = None


class FileTask(Struct, gc=False):
    """Blocking file I/O. The driver runs tasks in order, away from the engine's thread, and passes
    each one's return value or `OSError` to `Engine.complete_file_task`."""

    run: Callable[[AttachmentStorage], Any]
    on_done: Callable[[Any], None] | None = None


class Output(Struct, gc=False):
    """Everything that the commands since the last `Engine.collect_output` caused."""

    early_frames: list[OutboundFrame]  # These may leave before the commit.
    frames: list[OutboundFrame]
    events: list[EngineEvent]
    file_tasks: list[FileTask]
    sync_required: bool  # Commit before `frames` and `file_tasks`, and before telling clients.
    timeout: float  # Call `collect_output` again after this many seconds, at the latest.
