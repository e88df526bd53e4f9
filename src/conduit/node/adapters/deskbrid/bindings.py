"""Each connection's Deskbrid session: whom it sends as, and whose messages it collects."""

import time

import msgspec
from msgspec.structs import replace

from conduit.model.cards import Card
from conduit.model.names import parse_name
from conduit.node.adapters.deskbrid.actions import Action
from conduit.node.adapters.deskbrid.names import (
    ADAPTER_NAME,
    DEFAULT_SESSION,
    DeskbridRegistration,
    get_mailbox,
    get_registration,
)
from conduit.node.client_connection import Call, ClientConnection
from conduit.node.runtime import Runtime
from conduit.platform.user_session import get_user_id
from conduit.protocol.engine import Engine


class SessionBinding:
    """A connection's use of one session. With no `connection`, it lasts for one request."""

    def __init__(
        self, engine: Engine, display_name: str, connection: ClientConnection | None = None
    ) -> None:
        self._engine = engine
        self._display_name = display_name
        self._registered: list[str] = []
        self.session = get_mailbox(display_name)
        self.connection = connection
        self.last_action: str | None = None

    @property
    def agent_names(self) -> list[str]:
        """The session's agents. Unrelated clients share the default session, so only its own."""
        cards = self._engine.local_cards
        candidates = self._registered if self.session == DEFAULT_SESSION else cards
        return [
            name
            for name in candidates
            if (registration := get_registration(cards.get(name)))
            and name != registration.session == self.session
            and not cards[name].has_handler
        ]

    @property
    def mailboxes(self) -> list[str]:
        """Those that it collects from. It sends as the first."""
        names = self.agent_names
        return [*names, self.session] if self.session == DEFAULT_SESSION else [self.session, *names]

    @property
    def sender(self) -> str:
        return self.mailboxes[0] if self.session == DEFAULT_SESSION else self.session

    def register(
        self, card: Card, display_name: str, owner: str, *, connection_bound: bool
    ) -> None:
        """Publish `card` as an agent of this session."""
        previous = get_registration(self._engine.local_cards.get(card.name))
        since_ms = previous.since_ms if previous else time.time_ns() // 1_000_000
        registration = DeskbridRegistration(display_name, self.session, get_user_id(), since_ms)
        data = card.adapter_data | {ADAPTER_NAME: msgspec.to_builtins(registration)}
        self._engine.put_card(
            replace(card, owner=owner, connection_bound=connection_bound, adapter_data=data)
        )

    def add_agent(self, mailbox: str) -> None:
        if mailbox not in self._registered:
            self._registered.append(mailbox)

    def create_session(self, *, connection_bound: bool, is_implicit: bool = False) -> None:
        """Make the session an agent, unless an agent of its name exists already."""
        existing = self._engine.local_cards.get(self.session)
        if existing is None or (existing.is_implicit and not is_implicit):
            card = Card(
                self.session,
                agent_type="session",
                metadata={"auto_registered": True},
                online=not connection_bound,
                is_implicit=is_implicit,
            )
            self.register(card, self._display_name, self.session, connection_bound=connection_bound)

    def record_activity(self, *, is_heartbeat: bool) -> None:
        """Record activity on the connection. With `is_heartbeat`, it counts for all its agents."""
        # A client that only passes through the default session would leave its broadcasts unread.
        is_implicit = self.session == DEFAULT_SESSION and bool(self._registered)
        self.create_session(connection_bound=True, is_implicit=is_implicit)
        for mailbox in self.mailboxes:
            if is_heartbeat or self._engine.get_card(mailbox).needs_connection:
                self._engine.record_heartbeat(mailbox)


class BindingTable:
    """The binding of each connection that has used a Deskbrid action."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.bindings: dict[ClientConnection, SessionBinding] = {}

    def bind(self, connection: ClientConnection, display_name: str) -> SessionBinding:
        """Move `connection` to a session."""
        binding = SessionBinding(self._runtime.engine, display_name, connection)
        binding.create_session(connection_bound=True, is_implicit=True)  # A refusal moves nothing.
        previous = self.bindings.get(connection)
        if previous and previous.session == binding.session:
            return previous
        self.bindings[connection] = binding
        if previous:
            self._release(previous)
        else:
            connection.call_on_close(
                self._runtime, lambda: self._release(self.bindings.pop(connection))
            )
        return binding

    def _release(self, binding: SessionBinding) -> None:
        mailboxes, engine = set(binding.mailboxes), self._runtime.engine
        for other in self.bindings.values():
            if mailboxes and other.session == binding.session:
                mailboxes.difference_update(other.mailboxes)
        for mailbox in sorted(mailboxes):
            if (card := engine.local_cards.get(mailbox)) and card.needs_connection:
                engine.set_online(mailbox, False)


def get_binding_table(runtime: Runtime) -> BindingTable:
    return runtime.get_adapter_state(BindingTable, lambda: BindingTable(runtime))


def get_binding(call: Call, request: Action) -> SessionBinding:
    engine, table = call.runtime.engine, get_binding_table(call.runtime)
    if request.session_name is None:
        return table.bindings.get(call.connection) or table.bind(call.connection, DEFAULT_SESSION)
    return SessionBinding(engine, parse_name(request.session_name or engine.node_name))


def begin_action(call: Call, request: Action, *, is_heartbeat: bool = True) -> SessionBinding:
    """Return the binding that `request` acts through, and record its activity."""
    binding = get_binding(call, request)
    if binding.connection:
        binding.record_activity(is_heartbeat=is_heartbeat)
        binding.last_action = request.action_type
    elif is_heartbeat:
        binding.create_session(connection_bound=False)
    return binding
