"""What the sender needs of pools. `jobs/` implements it, and builds on this package."""

from typing import Protocol

from conduit.model.cards import DirectoryEntry
from conduit.model.message import MessageRecord, SendRequest
from conduit.protocol.wire.items import StatusReport


class PoolPlacement(Protocol):
    """The part of `jobs.pools.PoolScheduler` that places and moves a message."""

    def select_worker(self, pool: str, request: SendRequest) -> DirectoryEntry | None: ...
    def hold(self, message: MessageRecord) -> None: ...
    def add_assignment(self, message: MessageRecord) -> None: ...
    def can_run_again(self, message: MessageRecord) -> bool: ...
    def requeue(self, message: MessageRecord, *, is_confirmed_unread: bool = False) -> None: ...


class EarlierAttempts(Protocol):
    """The part of `jobs.failover.Failover` that takes a report from an abandoned worker."""

    def adopt(self, node_id: str, report: StatusReport, message: MessageRecord | None) -> bool: ...
