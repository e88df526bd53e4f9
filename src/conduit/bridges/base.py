"""The interface between the node and every bridge.

A bridge named N represents foreign agents, whose mailboxes here are `handle@N`. Their messages are
checked, stored, ordered and reported like any other. One stays `queued`, or `accepted` if it came
from another node, until the bridge has evidence of more.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from conduit.links.connector import Connector
from conduit.model.cards import Card, DirectoryEntry
from conduit.model.message import AttachmentSet, ErrorInfo, MessageRecord, SendRequest
from conduit.model.rooms import Room


class Check(Struct):
    """One line of `conduit doctor`."""

    name: str
    ok: bool
    detail: str
    fix: str = ""


class BridgeContext(Protocol):
    """A bridge's access to its node. A change takes effect at once, and is durable after
    `wait_for_commit`. Await that before the foreign system sees anything that depends on it."""

    name: str
    files: Path
    """An attachment is at `files / attachments.directory_name / name`."""

    @property
    def node_name(self) -> str: ...

    @property
    def client_id(self) -> str:
        """A secret that is stable for this node, from which to derive MQTT client ids."""

    async def wait_for_commit(self) -> None: ...

    def is_configured(self) -> bool:
        """Return whether the bridge starts again with the node, as opposed to being removed."""

    def get_state(self, key: str) -> bytes | None: ...

    def get_all_state(self) -> dict[str, bytes]: ...

    def put_state(self, key: str, value: bytes | None) -> None: ...

    # Agents

    def list_agents(self) -> list[Card]:
        """Return the cards of this bridge's agents."""

    def get_card(self, mailbox: str) -> Card | None:
        """Return the card of any agent of this node."""

    def publish_card(self, card: Card) -> None:
        """Add or update the agent whose handle is `card.name`."""

    def unregister_agent(self, mailbox: str) -> None:
        """Remove an agent, and fail its unread requests."""

    def set_online(self, mailbox: str, online: bool) -> None: ...

    def list_directory(self) -> list[DirectoryEntry]: ...

    def list_rooms(self) -> list[Room]:
        """A bridged member posts by sending to a room's `mailbox`."""

    def is_node_online(self, node_id: str) -> bool: ...

    def get_unread_count(self, mailbox: str) -> int: ...

    # Reading messages

    def get_sender_address(self, message: MessageRecord) -> str: ...

    def get_recipient_address(self, message: MessageRecord) -> str: ...

    def get_params(self, message: MessageRecord) -> bytes: ...

    def get_result(self, message: MessageRecord) -> bytes: ...

    def get_message(self, row_id: int) -> MessageRecord | None: ...

    def find_message(self, sender: str, request_id: str) -> MessageRecord | None:
        """Return the message that the local mailbox `sender` sent with `request_id`."""

    def list_earlier_in_thread(self, message: MessageRecord) -> list[MessageRecord]:
        """Between the same two agents: the message that it replies to, then the latest few."""

    # Delivering to foreign agents

    def iter_pending(self, mailbox: str, after: int = 0) -> Iterator[MessageRecord]:
        """Yield the requests that are neither `delivered` nor `read`, oldest first, lazily."""

    def list_started(self, mailbox: str) -> list[MessageRecord]:
        """Return the requests that are `read`. After a restart, their work may have stopped."""

    def is_available(self, message: MessageRecord) -> bool:
        """Return whether `message` is unread, not leased and not expired."""

    def consume_rate_limit(self, message: MessageRecord, hourly_limit: int) -> bool:
        """Count `message` against its sender's limit. If that is exhausted, block the message."""

    def set_bridge_state(
        self, message: MessageRecord, text: str = "", *, transmitted: bool = True
    ) -> None:
        """Record whether the foreign system may have `message`, and `text` for after a restart."""

    def transition_to(
        self, message: MessageRecord, state: str, error: ErrorInfo | None = None
    ) -> None:
        """Advance `message` if it still can. With its present state, set why it is blocked."""

    def store_reply(
        self, message: MessageRecord, result: bytes, attachments: AttachmentSet | None = None
    ) -> None: ...

    def send_progress(self, message: MessageRecord, text: str) -> None: ...

    def append_output(self, message: MessageRecord, text: str, offset: int) -> None:
        """Stream `text`, which begins at byte `offset` of the output. A repeat is harmless."""

    def request_input(
        self, message: MessageRecord, text: str, question_id: str, choices: Sequence[str] = ()
    ) -> MessageRecord:
        """Ask the sender of `message`. The same `question_id` again sends nothing new."""

    # Sending for foreign agents

    def send(self, request: SendRequest, card: Card | None = None) -> MessageRecord:
        """Send as `request.sender`. The same id again sends nothing new.

        `card` replaces the stored card of a local recipient, for this message's validation.
        """

    def cancel(self, message: MessageRecord) -> None: ...

    def record_failure(
        self, sender: str, request_id: str, recipient: str, method: str, error: ErrorInfo
    ) -> None:
        """Store a request that was refused before it could be sent, so that the log shows it."""

    def iter_replies(self) -> Iterator[MessageRecord]:
        """Yield what this bridge's agents sent and has ended, until `ack_reply` is called."""

    def ack_reply(self, message: MessageRecord) -> None: ...

    def request_notification(self, message: MessageRecord) -> None:
        """Have `Bridge.handle_message_change` called for `message` again, after the next commit."""


class Bridge(Connector):
    """It is created anew from its stored `settings` each time the node starts."""

    accepts_local_senders = False
    """Whether a client of the local socket may send as one of this bridge's agents."""

    def __init__(self, context: BridgeContext, settings: dict[str, Any]) -> None:
        super().__init__()
        self.context = context
        self.settings = settings

    async def verify_settings(self) -> None:
        """Raise if `run` could not connect. This must not disturb a running bridge of this name."""

    @abstractmethod
    def handle_message_change(self, message: MessageRecord) -> None:
        """A message to or from one of this bridge's agents is new, is cancelled, or has changed."""

    def handle_directory_change(self) -> None:
        """Agents came, went or changed their cards."""

    def get_active_request(self, mailbox: str) -> MessageRecord | None:
        """Return the request that `mailbox` is handling: the parent of what is sent as it."""
        return None

    def handle_removal(self) -> None:
        """It is being removed for good. End any message that is neither pending nor started."""

    def get_details(self) -> dict[str, Any]:
        """Return more fields for `connect` and `status` to show."""
        return {}

    async def run_checks(self) -> list[Check]:
        name = f"bridge {self.context.name}"
        if error := self.last_error:
            return [Check(name, False, error.cause, error.remedy)]
        return [Check(name, self.up, f"connected to {self.label}")]
