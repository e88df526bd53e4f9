"""A message's states, and the legal transitions between them.

The CLI imports this module on every run, so it uses only the standard library.
"""

from enum import StrEnum


class State(StrEnum):
    """How far a message has progressed, according to the evidence that a node has."""

    QUEUED = "queued"
    ACCEPTED = "accepted"
    DELIVERED = "delivered"
    READ = "read"
    ANSWERED = "answered"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


QUEUED, ACCEPTED, DELIVERED, READ, ANSWERED, FAILED, EXPIRED, CANCELLED = State

PROGRESS: tuple[str, ...] = (QUEUED, ACCEPTED, DELIVERED, READ, ANSWERED)
FAILURE_STATES: frozenset[str] = frozenset({FAILED, EXPIRED, CANCELLED})
TERMINAL_STATES = FAILURE_STATES | {ANSWERED}

TRANSITIONS: frozendict[str, frozenset[str]] = frozendict(
    {
        QUEUED: TERMINAL_STATES | {ACCEPTED, DELIVERED, READ},
        ACCEPTED: TERMINAL_STATES | {DELIVERED, READ},
        DELIVERED: TERMINAL_STATES | {READ},
        READ: TERMINAL_STATES - {EXPIRED},
        ANSWERED: frozenset(),
        FAILED: frozenset(),
        EXPIRED: frozenset(),
        CANCELLED: frozenset(),
    }
)

UNCONFIRMED = "unconfirmed"
"""The error code of a failure state that the recipient has not confirmed."""

CORRECTIONS = TRANSITIONS[ACCEPTED]
"""The states to which the recipient's report can still change an unconfirmed failure."""

_RANKS = {state: rank for rank, state in enumerate(PROGRESS)}


def has_reached(state: str, target_state: str) -> bool:
    """Return whether `state` is `target_state` or later in PROGRESS. A failure reaches nothing."""
    return target_state in _RANKS and _RANKS.get(state, -1) >= _RANKS[target_state]
