"""The lifetime of agents that run in coding-agent hosts, and the decision to wake one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

WAKE_TIMEOUT_SECONDS = 20.0  # Codex can take 10 s to find a queued turn.


class SessionBackend(Protocol):
    """The cards and mailboxes that `HostSessionTracker` works on."""

    def open_card(self, name: str, description: str) -> None:
        """Create the card if necessary. With a `description`, it is offline unless attached."""

    def close_card(self, name: str, description: str) -> None:
        """Make the card idle. With a `description`, set it offline, or delete it if unused."""

    def set_wakeable(self, name: str, wakeable: bool) -> None: ...

    def is_idle(self, name: str) -> bool: ...

    def get_wake_key(self, name: str, budget: int) -> Hashable | None:
        """Return None unless an unread message needs a turn. Reading any message changes it."""

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Start a timer, and return the function that cancels it."""


@dataclass
class _AgentState:
    """The connections that have attached one agent, and those that wait to wake it."""

    description: str = ""
    connections: set[object] = field(default_factory=set)
    wakers: dict[object, Callable[[], None]] = field(default_factory=dict)
    budget: int = 0
    last_wake_key: Hashable | None = None
    cancel_wake_timer: Callable[[], None] | None = None  # Set from a wake until its timeout.
    is_turn_expected: bool = False


class HostSessionTracker:
    """Derives `online` and `wakeable` from open connections, so a killed process leaves neither.

    A waker exits once it has woken its session. The agent stays attached and wakeable for
    `WAKE_TIMEOUT_SECONDS` after that. The same unread messages never cause a second wake, which
    could loop at the cost of a model turn each time. The agent is reported as not wakeable instead.
    """

    def __init__(self, backend: SessionBackend) -> None:
        self._backend = backend
        self._agents: dict[str, _AgentState] = {}

    def attach(self, name: str, connection: object, description: str) -> None:
        self._backend.open_card(name, description)
        state = self._agents.setdefault(name, _AgentState())
        state.description = description or state.description
        state.connections.add(connection)

    def is_attached(self, name: str) -> bool:
        return name in self._agents

    def detach(self, name: str, connection: object) -> None:
        if state := self._agents.get(name):
            state.connections.discard(connection)
            self.update(name)

    def add_waker(self, name: str, call: object, budget: int, wake: Callable[[], None]) -> None:
        """Call `wake` once, when the agent is idle and has a message within `budget`."""
        state = self._agents.setdefault(name, _AgentState())
        state.wakers[call], state.budget = wake, budget
        self.update(name)

    def remove_waker(self, name: str, call: object) -> None:
        if (state := self._agents.get(name)) and state.wakers.pop(call, None):
            self.update(name)

    def update(self, name: str) -> None:
        """Call this whenever the agent's activity or mailbox may have changed."""
        if (state := self._agents.get(name)) is None:
            return
        if not (state.connections or state.wakers or state.cancel_wake_timer):
            del self._agents[name]
            self._backend.close_card(name, state.description)
            return
        has_failed = False
        if not self._backend.is_idle(name):
            state.is_turn_expected = False
        elif (state.wakers or state.cancel_wake_timer) and not state.is_turn_expected:
            wake_key = self._backend.get_wake_key(name, state.budget)
            has_failed = wake_key is not None and wake_key == state.last_wake_key
            if wake_key is not None and state.wakers and not has_failed:
                self._wake(name, state, wake_key)
        self._backend.set_wakeable(
            name, bool(state.wakers or state.cancel_wake_timer) and not has_failed
        )

    def _wake(self, name: str, state: _AgentState, wake_key: Hashable) -> None:
        if state.cancel_wake_timer:
            state.cancel_wake_timer()
        on_timeout = partial(self._on_wake_timeout, name, state)
        state.cancel_wake_timer = self._backend.call_later(WAKE_TIMEOUT_SECONDS, on_timeout)
        state.last_wake_key, state.is_turn_expected = wake_key, True
        state.wakers.pop(next(iter(state.wakers)))()

    def _on_wake_timeout(self, name: str, state: _AgentState) -> None:
        state.cancel_wake_timer, state.is_turn_expected = None, False
        self.update(name)
