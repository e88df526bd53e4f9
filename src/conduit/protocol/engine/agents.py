"""The engine's interface for local agents and the directory."""

from collections.abc import Mapping
from types import MappingProxyType

from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.cards import AgentLoad, Card, DirectoryEntry
from conduit.model.message import LOCAL_NODE_ID, ErrorInfo, MessageRecord
from conduit.protocol.delivery.outcomes import create_unconfirmed_error
from conduit.protocol.engine.parts import EngineParts


class AgentInterface(EngineParts):
    """A local agent is identified by its mailbox: `name`, or `name@bridge`."""

    @property
    def local_cards(self) -> Mapping[str, Card]:
        return MappingProxyType(self._registry.cards)

    def get_card(self, mailbox: str) -> Card:
        """Return a local agent's card, or raise `unknown_agent`."""
        return self._registry.get_card(mailbox)

    def get_heartbeat_time(self, mailbox: str) -> float | None:
        """Return the Unix time of a local agent's last heartbeat since this engine started."""
        clock, heartbeat_at = self._environment.clock, self._registry.last_heartbeat_at.get(mailbox)
        return None if heartbeat_at is None else clock.unix_time - (clock.now - heartbeat_at)

    def put_card(self, card: Card) -> None:
        self._environment.begin_command()
        self._registry.put_card(card)

    def register_implicit_agent(self, mailbox: str) -> None:
        self._environment.begin_command()
        self._registry.register_implicit_agent(mailbox)

    def unregister_agent(self, mailbox: str) -> int:
        """Remove an agent, and fail its unread requests. Return their number."""
        self._environment.begin_command()
        address = self._directory.get_address(LOCAL_NODE_ID, mailbox)
        unread = ErrorInfo(
            ErrorCode.UNKNOWN_AGENT, f"{address} was unregistered before it read this."
        )
        failed_count = 0
        for message in self._storage.iter_unread_requests(mailbox):
            error = create_unconfirmed_error("dropped") if message.transmitted else unread
            self._receiver.end(message, states.FAILED, error)
            failed_count += 1
        self._registry.remove_card(mailbox)
        self._loads.set_activity(mailbox, "idle")
        return failed_count

    def set_online(self, mailbox: str, online: bool) -> None:
        self._environment.begin_command()
        self._registry.set_online(mailbox, online)

    def set_wakeable(self, mailbox: str, wakeable: bool) -> None:
        self._environment.begin_command()
        self._registry.set_wakeable(mailbox, wakeable)

    def get_declared_activity(self, mailbox: str) -> str:
        return self._loads.get_declared_activity(mailbox)

    def record_heartbeat(self, mailbox: str) -> None:
        self._environment.begin_command()
        self._registry.record_heartbeat(mailbox)

    def set_activity(self, mailbox: str, activity: str) -> None:
        self._environment.begin_command()
        self._loads.set_activity(mailbox, activity)

    # The directory

    def resolve_address(self, address: str, label: str = "") -> DirectoryEntry:
        """An error calls the address `label`, if that is given."""
        return self._directory.resolve(address, label)

    def get_address(self, node_id: str, mailbox: str) -> str:
        return self._directory.get_address(node_id, mailbox)

    def get_local_entry(self, card: Card) -> DirectoryEntry:
        return self._directory.create_entry(LOCAL_NODE_ID, card)

    def find_card(self, node_id: str, mailbox: str) -> Card | None:
        return self._directory.find_card(node_id, mailbox)

    def list_directory(self) -> list[DirectoryEntry]:
        return self._directory.list_entries()

    def list_named(self, name: str) -> list[DirectoryEntry]:
        """Return the agents called `name`, on any node or bridge."""
        return self._directory.list_named(name)

    def is_namespace(self, name: str) -> bool:
        """Return whether a node or a bridge has this name."""
        return self._directory.is_namespace(name)

    def get_loads(self, node_id: str) -> Mapping[str, AgentLoad]:
        """Return the load of each agent of `node_id` that is not idle with an empty queue."""
        return self._loads.get_loads(node_id)

    def get_activity_seconds(self, load: AgentLoad) -> float:
        """Return how long `load.activity` has lasted. Setting a system clock changes nothing."""
        self._environment.clock.refresh()
        return max(self._environment.clock.now - load.since, 0) if load.since else 0.0

    def get_unchanged_seconds(self, message: MessageRecord) -> float:
        """Return the time since `message` last changed. Setting a system clock changes nothing."""
        self._environment.clock.refresh()
        return max(self._environment.clock.retention_time - message.updated_at, 0)

    def get_activity_start(self, load: AgentLoad) -> float | None:
        """Return the Unix time at which `load.activity` began."""
        clock = self._environment.clock
        return clock.unix_time - (clock.now - load.since) if load.since else None
