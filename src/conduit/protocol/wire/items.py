"""The items that nodes exchange inside frames, in MessagePack. docs/protocol.md specifies them.

Applying an item twice has no further effect, so a repeated or replayed frame is harmless. An item
is an array of its tag and its fields: tags and field order are fixed, and fields may be appended.
"""

from typing import Annotated

from msgspec import Meta, Struct

from conduit import limits
from conduit.model.cards import AgentLoad
from conduit.model.message import Attachment, ErrorInfo, Question
from conduit.model.output import OutputCursor
from conduit.model.rooms import RoomHeader
from conduit.model.states import State

type Time = Annotated[float, Meta(ge=-1e10, le=1e11)]  # Within what a date can show.
type Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
type Text = Annotated[str, Meta(max_length=2 * limits.METHOD_LENGTH)]
type TransferId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,32}\Z")]
type PublicKey = Annotated[bytes, Meta(min_length=32, max_length=32)]
type KeyId = Annotated[bytes, Meta(min_length=8, max_length=8)]

MAX_WAIT_VERTICES = 5000

FEATURES: tuple[str, ...] = ()
"""The optional capabilities that this release announces to its peers."""


class WireStruct(Struct, array_like=True, gc=False):
    """A structure that is encoded as an array."""


class Item(WireStruct):
    """A tagged element of a frame. A recipient skips an item whose tag it does not know."""


# Delivery


class RequestOptions(WireStruct, omit_defaults=True):
    """The fields that most requests do not use. `model.message.Envelope` describes them."""

    ttl: Time | None = None
    expires_at: Time = 0.0  # In the sender's node time.
    thread: Text = ""
    reply_to: Text = ""
    chain: Text = ""
    parent_id: Text = ""
    hops: Count = 0
    ancestors: Annotated[tuple[Count, ...], Meta(max_length=limits.CHAIN_HOPS)] = ()
    files: list[Attachment] | None = None
    extra: bytes | None = None
    is_broadcast: bool = False
    no_reply: bool = False
    traceparent: Text = ""
    pool: Text = ""
    question: Question | None = None
    room: RoomHeader | None = None
    may_have_run: bool = False  # It was transmitted to an earlier incarnation of the recipient.
    transfer_id: TransferId = ""  # With `files`. It relates them to an earlier `FileOffer`.


class Request(WireStruct):
    """One message. It is retransmitted until a `StatusReport` for it arrives."""

    id: Text
    digest: Count
    method: Text
    params: bytes | None  # None repeats the params of the previous request in this frame.
    created_at: Time
    boot_id: Count
    sequence: Count
    is_awaited: bool = False
    delay_ack: bool = False
    options: RequestOptions | None = None


class RequestBatch(Item, tag=1):
    """Consecutive requests from one agent to another."""

    sender: Text
    recipient: Text
    predecessor_id: Text  # An unacknowledged request that must have arrived first, or empty.
    requests: list[Request]


class StatusReport(WireStruct):
    """The recipient's state of one request. It is retransmitted until a `ReportAck` lists it."""

    sender: Text
    id: Text
    digest: Count
    row_id: Count  # On the recipient's node. Zero if the report is not stored, and needs no ack.
    revision: Count
    history: Annotated[list[tuple[State, Time]], Meta(min_length=1, max_length=32)]
    result: bytes | None = None
    error: ErrorInfo | None = None
    cancel_requested: bool = False
    files: list[Attachment] | None = None
    attempt_count: Count = 0


class ReportBatch(Item, tag=2):
    """Reports on any requests of one node."""

    reports: list[StatusReport]


class ReportAck(Item, tag=3):
    """Acknowledges reports, each by its `row_id`, `revision` and `digest`."""

    reports: list[tuple[Count, Count, Count]]


class Cancel(Item, tag=4):
    """Withdraws a request, whether or not it arrived. It is retransmitted until reported."""

    sender: Text
    id: Text
    digest: Count
    recipient: Text
    method: Text
    expired: bool
    only_if_unread: bool = False  # A pool wants to move it. Otherwise it stays as it is.


class RequestNack(Item, tag=5):
    """The recipient has no space for a request at present."""

    sender: Text
    id: Text
    error: ErrorInfo


class Progress(Item, tag=6):
    """A handler's progress line. It is sent once, and never stored."""

    sender: Text
    id: Text
    text: Annotated[str, Meta(max_length=limits.ERROR_LENGTH)]


# Jobs


class OutputRequest(Item, tag=23):
    """Asks for one `OutputChunk` of a request. With `can_wait`, that comes once there is text."""

    sender: Text
    id: Text
    cursor: OutputCursor
    can_wait: bool


class OutputChunk(Item, tag=24):
    """The output after `cursor`, or from `offset` 0 if `cursor` is of different output."""

    sender: Text
    id: Text
    cursor: OutputCursor
    offset: Count
    text: str


class WaitVertex(WireStruct):
    """A running job, an unread request or a full queue. Any live successor can unblock it."""

    key: Count
    successors: list[Count]
    address: Text = ""  # Of a running job's agent.
    sender: Text = ""  # With `request_id`, it identifies an unread request.
    request_id: Text = ""


class WaitReport(Item, tag=25):
    """What the sender's handlers have been waiting for. It replaces the last report."""

    vertices: Annotated[list[WaitVertex], Meta(max_length=MAX_WAIT_VERTICES)]


# Transport


class Chunk(Item, tag=7):
    """Part of an attachment, or a fragment of an encoded item that exceeds a frame."""

    key: Text
    offset: Count
    total_size: Count  # Of the fragmented item. Zero for an attachment.
    data: bytes


class ChunkAck(Item, tag=8):
    """The first `offset` bytes of a transfer have arrived. For a file, it requests the rest."""

    key: Text
    offset: Count


class FileOffer(Item, tag=34):
    """The files of a request that will follow. They have no `sha256` yet."""

    sender: Text
    recipient: Text
    id: Text
    transfer_id: TransferId
    files: list[Attachment]


class Forward(Item, tag=9):
    """Another node's encrypted frame, on its way through a relay node."""

    to: Text
    hops: Count
    store_and_forward: bool  # Hold it if the destination is unreachable.
    token: Count  # Unless zero, the relay responds with `ForwardAck`.
    frame: bytes


class ForwardAck(Item, tag=10):
    """A relay node has taken the `Forward` with this `token`."""

    token: Count


class Ping(Item, tag=11):
    """Asks for a frame in return, on the same path."""


class Disconnect(Item, tag=12):
    """The sender is shutting down."""


class PeerRevoked(Item, tag=13):
    """The sender ignores the recipient from now on. A member is also sent the removal."""

    has_expired: bool = False  # The recipient is a guest whose access duration has elapsed.


class TransferAbort(Item, tag=19):
    """The sender cannot read the attachment with this `key`."""

    key: Text


class LossProbe(Item, tag=30):
    """Asks for the acknowledgements of everything received so far, and then a `LossProbeAck`."""

    probe_id: Count


class LossProbeAck(Item, tag=31):
    """Whatever preceded the probe and is still unacknowledged was lost."""

    probe_id: Count
    received_bytes: Count  # Of all data frames from the recipient, since the sender started.


class PathChallenge(Item, tag=32):
    """Asks for a `PathResponse` on the same transport."""

    nonce: Annotated[bytes, Meta(max_length=32)]


class PathResponse(Item, tag=33):
    """Echoes the nonce of a `PathChallenge`."""

    nonce: Annotated[bytes, Meta(max_length=32)]


# Membership and discovery


class Attestation(Struct, array_like=True, frozen=True):
    """One node's signed statement that it has `name`, and pairs with the key `other`."""

    key: PublicKey
    name: Text
    other: PublicKey
    at: Time
    signature: bytes
    worker_name: Text = ""  # From an inviter: `other` is only a worker, and has this name.


class Pairing(Struct, array_like=True, frozen=True):
    """Two matching attestations, which make their nodes members of one team."""

    inviter: Attestation
    joiner: Attestation


class Removal(Struct, array_like=True, frozen=True):
    """Removes `node`, and voids each of its pairings that the remover did not know."""

    node: Text
    retained_pairing_ids: list[Text]
    remover_key: bytes = b""  # With `signature`, it lets a worker pass the removal on.
    signature: bytes = b""


class GuestRevocation(Struct, array_like=True, frozen=True):
    """A node withdrew access from its guest. The members keep this in case the node is restored."""

    host_key: bytes
    guest_id: Text
    nonce: Count  # A guest can be admitted and removed repeatedly.
    signature: bytes


class SyncSummary(Item, tag=14):
    """The membership records and profile versions that the sender has."""

    record_ids: list[Text]
    versions: dict[Text, Count]


class MembershipUpdate(Item, tag=15):
    """Membership records that the recipient may lack."""

    pairings: list[Pairing]
    removals: list[Removal]
    guest_revocations: list[GuestRevocation] = []


class ProfileUpdate(Item, tag=16):
    """The entries of a node's profile that changed after `base_version`, or with 0 all of them."""

    node_id: Text
    version: Count
    base_version: Count
    entries: dict[Text, bytes | None]  # None deletes an entry.
    signature: bytes  # The node's, over `version` and all entries of that version.


class LoadReport(Item, tag=20):
    """The load of each of the sender's agents that is not idle. It replaces the last report."""

    loads: Annotated[dict[Text, AgentLoad], Meta(max_length=10_000)]


# These items travel alone, in frames that the two identity keys encrypt.


class JoinRequest(Item, tag=17):
    """Asks to join, with an invitation's secret."""

    secret: bytes
    attempt: Count
    name: Text
    attestation: Attestation | None  # None from a guest.
    teammates: Annotated[dict[Text, Text], Meta(max_length=10_000)]
    merge: bool


class JoinResponse(Item, tag=18):
    """Answers the `JoinRequest` with the same `attempt`."""

    attempt: Count
    name: Text
    pairing: Pairing | None = None
    error: ErrorInfo | None = None


class Prekey(Struct, array_like=True, frozen=True):
    """A node's short-lived public key, signed by its identity key. The highest version wins."""

    id: KeyId
    version: Count
    public_key: bytes
    signature: bytes
    incarnation: Count = 0  # Changes each time that the node is restored from a backup.


class PrekeyAnnouncement(Item, tag=21):
    """The sender's current prekey."""

    prekey: Prekey
    rejected_key_id: bytes  # A traffic key of the recipient's that the sender lacks, or empty.
    requests_prekey: bool
    features: Annotated[list[Text], Meta(max_length=64)]


class TrafficKeyOffer(Item, tag=22):
    """The key of the sender's data frames, wrapped to one of the recipient's prekeys."""

    key_id: KeyId
    prekey_id: KeyId
    wrapped_key: bytes


class Header(WireStruct):
    """The first element of every data frame."""

    boot_id: Count  # Random for each run of the sender.
    node_time: Time
    unix_time: Time
    echoed_boot_id: Count  # The recipient's, as last received.
    echoed_node_time: Time  # The recipient's, as last received and advanced by the time since.
    sync_digest: bytes  # Of the sender's `SyncSummary`.
    is_probe: bool  # The sender considers the recipient offline.
    duplicate_identity: bool  # The sender receives from two machines with the recipient's key.
