"""The interfaces through which the protocol reaches durable state."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Protocol

from conduit.model.message import Attachment, AttachmentSet, MessageRecord, PendingItem


class RecordKind(StrEnum):
    """The kinds of small key-value record. The values are persisted."""

    IDENTITY = "self"
    SETTING = "setting"
    CLOCK = "clock"
    COUNTER = "counter"
    PAIRING = "pairing"
    REMOVAL = "removal"
    GUEST_REVOCATION = "guest revocation"
    INVITATION = "invitation"
    NON_MEMBER = "outsider"
    FORMER_PEER_NAME = "farewell"
    DIRECT_PEER = "neighbour"
    CLOCK_OFFSET = "offset"
    PEER_PREKEY = "prekey"
    PEER_PROTOCOL = "protocol"
    PROFILE = "profile"
    PROFILE_ENTRY = "profile entry"
    AGENT = "agent"
    RATE_LIMIT = "rate limit"
    DOWNLOAD = "download"
    CONNECTION = "connection"
    NETWORK = "network"
    HANDLER = "handler"
    HANDLER_CONTRACT = "contract"
    NOTIFICATION = "notification"
    BRIDGE_STATE = "bridge state"
    ROOM = "room"
    ROOM_REPLICA = "room replica"
    POOL_ATTEMPT = "pool attempt"
    RESTORATION = "restoration"


class Storage(Protocol):
    """A node's durable state. Writes accumulate in one transaction, which `commit` makes durable.

    A message has one `MessageRecord` object, whichever query returned it. Queries see uncommitted
    changes. Any method can raise `StorageError`, after which the storage must be reopened.
    """

    @property
    def sync_required(self) -> bool:
        """Whether output of this step depends on a change that is not yet committed."""

    @property
    def is_dirty(self) -> bool: ...

    def require_sync(self) -> None:
        """Have the next step commit the changes so far, including those saved without `sync`."""

    def commit(self) -> None: ...

    def get_records(self, kind: RecordKind, prefix: str = "") -> dict[str, bytes]:
        """Return the records of `kind` whose keys begin with `prefix`, oldest first."""

    def get_record(self, kind: RecordKind, key: str) -> bytes | None: ...

    def put_record(self, kind: RecordKind, key: str, value: bytes | None) -> None:
        """Write a record, or delete it if `value` is None."""

    def insert_message(self, message: MessageRecord) -> None:
        """Store a new message, and assign its `row_id`."""

    def save_message(self, message: MessageRecord, sync: bool = True) -> None:
        """Store a change. Without `sync`, no output depends on it, so its commit can wait."""

    def save_route(self, message: MessageRecord) -> None:
        """Store a change that includes the destination or the envelope."""

    def allocate_sequence(self) -> int:
        """Return a number above every row id so far, and below the later ones of this boot."""

    def save_result(self, message: MessageRecord, result: bytes) -> None:
        """Store an answer, as `save_message` does without `sync`."""

    def get_params(self, message: MessageRecord) -> bytes: ...

    def get_result(self, message: MessageRecord) -> bytes: ...

    def get_message(self, row_id: int) -> MessageRecord | None: ...

    def find_message(
        self, source_node_id: str, sender: str, request_id: str
    ) -> MessageRecord | None:
        """Return the newest match. A pool can send one id here again, after a withdrawal."""

    def find_messages(
        self, source_node_id: str, sender: str, request_ids: list[str]
    ) -> dict[str, MessageRecord]:
        """Look up a batch of one sender's ids with one query."""

    def list_messages_with_id(self, request_id: str) -> list[MessageRecord]: ...

    def iter_unread_requests(self, mailbox: str, after: int = 0) -> Iterator[MessageRecord]:
        """Yield lazily, oldest first, from past the row id `after`. So do all `iter_` methods."""

    def iter_unread_replies(self, mailbox: str) -> Iterator[MessageRecord]: ...

    def iter_bridge_replies(self, bridge: str) -> Iterator[MessageRecord]:
        """Yield the unread outcomes of every sender behind `bridge`."""

    def iter_unanswered(self, mailbox: str) -> Iterator[MessageRecord]: ...

    def iter_assigned(self) -> Iterator[MessageRecord]:
        """Yield the requests that are assigned to a handler."""

    def iter_unfinished(self, node_id: str) -> Iterator[MessageRecord]:
        """Yield the messages to or from `node_id` that are not terminal or have a pending item."""

    def iter_chain(self, chain: str) -> Iterator[MessageRecord]: ...

    def iter_thread(self, thread: str) -> Iterator[MessageRecord]: ...

    def list_expiring(self, limit: int) -> list[MessageRecord]:
        """Return up to `limit` messages that have a deadline, earliest first."""

    def iter_unread_keys(self, mailbox: str) -> Iterator[tuple[int, str, str]]:
        """Yield the row id, source node and sender of each unread request, oldest first."""

    def load_unread_totals(self) -> Iterable[tuple[str, int, int]]:
        """Return each mailbox with its count and bytes of unread requests. For start-up only."""

    def load_pending_items(self) -> Iterable[tuple[int, PendingItem, str, str, str]]:
        """Return (row id, item, other node, sender, recipient) in row order. For start-up only."""

    def list_assigned_pool_jobs(self) -> list[MessageRecord]:
        """Return the unfinished pool messages that have a worker. For start-up only."""

    def get_stored_bytes(self, source_node_id: str, overhead: int) -> int:
        """Return the size of the messages kept from a node, plus `overhead` for each."""

    def was_pruned(
        self, source_node_id: str, sender: str, recipient: str, boot_id: int, sequence: int
    ) -> bool: ...


class PrekeyStorage(Protocol):
    """The private prekeys. They are kept apart from `Storage`, so that no backup holds them."""

    def load(self) -> bytes | None: ...

    def save(self, data: bytes) -> None:
        """Replace the stored data durably, and erase the previous data."""


class AttachmentStorage(Protocol):
    """Attachment files. The methods block, so the protocol calls them only within a `FileTask`."""

    def get_free_bytes(self) -> int: ...

    def get_sizes(self, attachments: AttachmentSet) -> list[int]:
        """Return how many bytes of each file are stored."""

    def read(self, directory_name: str, file: Attachment, offset: int, length: int) -> bytes: ...

    def write(self, directory_name: str, file: Attachment, offset: int, data: bytes) -> None: ...

    def finish(self, attachments: AttachmentSet) -> Attachment | None:
        """Make received files durable. If one fails its hash, delete them all and return it."""

    def delete(self, directory_name: str) -> None: ...
