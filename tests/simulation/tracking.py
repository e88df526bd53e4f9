"""The simulation's own record of each message, independent of any node's."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from conduit.model import states
from conduit.model.message import ErrorInfo
from tests.simulation.node import SimulatedNode

SECRET = b"confidential text"
"""Every payload contains this, and no frame may."""
HANDLER_ERROR = ErrorInfo("handler_failed", "Traceback in /home/owner/private.py")


class InvariantViolation(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


def require(condition, invariant, *details):
    if not condition:
        raise InvariantViolation(invariant, " ".join(map(str, details)))


class Snapshot(NamedTuple):
    """A `MessageRecord`'s state at one time."""

    state: str
    error: ErrorInfo | None
    passed_states: frozenset

    @classmethod
    def from_record(cls, record):
        return cls(record.state, record.error, frozenset(state for state, _ in record.history))

    def __repr__(self):
        return f"{self.state}/{self.error_code}" if self.error else str(self.state)

    @property
    def error_code(self):
        return self.error and self.error.code

    @property
    def outcome(self):
        return self.state, self.error

    @property
    def is_final(self):
        return self.state in states.TERMINAL_STATES and self.error_code != states.UNCONFIRMED

    @property
    def claims_unread(self):
        is_withdrawn = self.is_final and self.state in (states.CANCELLED, states.EXPIRED)
        return is_withdrawn and " before it " in self.error.message


@dataclass(eq=False)
class TrackedMessage:
    """What was requested, and what has been observed since."""

    id: str
    source: SimulatedNode
    sender: str
    destination: SimulatedNode
    recipient: str
    method: str
    ttl: float | None
    params: bytes = field(repr=False)
    files: list = field(repr=False)
    result: bytes = field(repr=False)
    reply_files: list = field(repr=False)
    handler_error: ErrorInfo | None = field(repr=False)
    parent: TrackedMessage | None = field(repr=False)
    is_pooled: bool = False  # Then `destination` follows the source's assignments.
    is_question: bool = False
    delay: float = 0.0
    output: str = field(default="", repr=False)  # What its handler streams, if anything.
    temporary_failure_rate: float = field(default=0.0, repr=False)
    is_reply_deferred: bool = False  # Its collector replies only in the last phase.
    node_ids: tuple = field(default=(), repr=False)  # Of both ends, when it was sent.
    is_from_guest: bool = False
    is_cancelled: bool = False
    row_id: int = 0  # On the source.
    not_before: float = 0.0  # The end of its delay or its backoff.
    deadline: float = math.inf
    reported: Snapshot | None = None  # What the source last showed a client.
    committed: dict = field(default_factory=dict)  # A Snapshot for each node.
    recipient_states: set = field(default_factory=set, repr=False)  # That any has committed.
    finished_at: dict = field(default_factory=dict, repr=False)
    pruned_on: set = field(default_factory=set)
    start_count: int = 0
    may_run_again: bool = False
    unsafe_jobs: list = field(default_factory=list, repr=False)  # Runs that forbid another.
    has_exhausted_attempts: bool = field(default=False, repr=False)
    was_replied_to: bool = False
    received_output: str = field(default="", repr=False)
    awaited_children: list = field(default_factory=list, repr=False)
    collected_outcomes: list = field(default_factory=list, repr=False)

    @property
    def is_dependent(self):
        """Whether the end of its parent cancels it."""
        return self.parent is not None and (
            self.is_question or self in self.parent.awaited_children
        )

    def iter_lineage(self):
        """Yield this message, and then its ancestors."""
        message = self
        while message:
            yield message
            message = message.parent

    def lends_to(self, other):
        """Return whether this one's handler has waited for `other` or for an ancestor of it."""
        return any(ancestor in self.awaited_children for ancestor in other.iter_lineage())
