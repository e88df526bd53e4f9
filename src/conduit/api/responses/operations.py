"""The responses about backups, deletion and metrics."""

from msgspec import Struct


class BackupResult(Struct, kw_only=True):
    """The response to `backup`."""

    ok: bool = True
    path: str
    size: int
    node: str


class DeletedMessage(Struct):
    """A message that `delete` erased, and what of it remains."""

    request_id: str
    other_copies: list[str]  # The nodes and bridged systems that have their own.
    files_shared_with: list[str]  # The ids of the messages here that keep its files on disk.


class DeleteResult(Struct, kw_only=True):
    """The response to `delete`."""

    ok: bool = True
    deleted: list[DeletedMessage]


class AgentMetrics(Struct):
    """The load of one local agent."""

    queue_depth: int = 0
    oldest_seconds: float = 0
    unread_answers: int = 0
    running: int = 0
    slots: int = 0


class OutcomeCount(Struct):
    """How many messages have ended in one way since the node started."""

    direction: str  # "sent" or "received".
    state: str
    code: str
    count: int


class DurationMetrics(Struct):
    """A histogram. `counts` has an element for each of `duration_bounds`, and one for the rest."""

    counts: list[int]
    total_seconds: float


class LinkMetrics(Struct):
    """The state of one link or bridge."""

    name: str
    kind: str
    up: bool


class Metrics(Struct, kw_only=True):
    """The response to `metrics`."""

    node: str
    version: str
    agents: dict[str, AgentMetrics]
    outbox: int
    outbox_oldest_seconds: float
    outcomes: list[OutcomeCount]
    duration_bounds: list[float]
    durations: dict[str, DurationMetrics]  # Of "sent", "received" and "handler".
    links: list[LinkMetrics]
    peers: int
    peers_online: int
    disk_bytes: dict[str, int]  # Of "store", "files" and "other".
    disk_free_bytes: int
