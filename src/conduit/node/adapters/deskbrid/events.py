"""Telling subscribers when an agent, on any node, comes or goes."""

import time
from typing import Any

from conduit.api.requests import SocketCall
from conduit.model.cards import DirectoryEntry
from conduit.node.adapters.deskbrid.actions import get_if_type
from conduit.node.adapters.deskbrid.names import list_visible_entries
from conduit.node.adapters.deskbrid.serializer import create_agent_view
from conduit.node.client_connection import Call, ClientConnection
from conduit.node.operation_table import operation
from conduit.node.runtime import Runtime
from conduit.node.serializer import Json


class EventsAction(SocketCall, kw_only=True):
    """`events` lists event names, `agent.*` or `*`."""

    events: Any = None

    @property
    def patterns(self) -> set[str]:
        return {name for name in get_if_type(self.events, list) or () if isinstance(name, str)}


class SubscribeAction(EventsAction, tag="subscribe"):
    """Subscribes the connection to events."""


class UnsubscribeAction(EventsAction, tag="unsubscribe"):
    """Ends the connection's subscription to events."""


class PresenceNotifier:
    """Compares the online agents after each change to the directory, while anyone subscribes."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._patterns: dict[ClientConnection, set[str]] = {}
        self._online: dict[str, Json] = {}

    def count_patterns(self, connection: ClientConnection) -> int:
        return len(self._patterns.get(connection, ()))

    def subscribe(self, connection: ClientConnection, patterns: set[str]) -> None:
        if not self._patterns:
            self._runtime.subscriptions.add_directory_listener(self._compare)
        self._compare()
        if connection not in self._patterns:
            connection.call_on_close(self._runtime, lambda: self._remove(connection))
        self._patterns.setdefault(connection, set()).update(patterns)

    def unsubscribe(self, connection: ClientConnection, patterns: set[str]) -> None:
        self._patterns.get(connection, set()).difference_update(patterns)

    def _remove(self, connection: ClientConnection) -> None:
        del self._patterns[connection]
        if not self._patterns:
            self._runtime.subscriptions.remove_directory_listener(self._compare)

    def _compare(self) -> None:
        engine = self._runtime.engine
        entries = {entry.address: entry for entry in list_visible_entries(engine)}
        online = {
            a: e for a, e in entries.items() if e.card.online and engine.is_node_online(e.node)
        }
        for address in sorted(self._online.keys() - online.keys()):
            self._publish_departure(self._online.pop(address), entries.get(address))
        for address, entry in online.items():
            if address not in self._online:
                agent = self._online[address] = create_agent_view(engine, entry)
                self._publish("agent.connected", agent, "uid")

    def _publish_departure(self, last_view: Json, entry: DirectoryEntry | None) -> None:
        agent = create_agent_view(self._runtime.engine, entry) if entry else last_view
        if agent["heartbeat_timed_out"]:
            self._publish("agent.heartbeat_timeout", agent, "last_seen")
        else:
            self._publish("agent.disconnected", agent, "uid")

    def _publish(self, event: str, agent: Json, detail_key: str) -> None:
        data = {key: agent[key] for key in ("name", "session_id", "address", detail_key)}
        for connection, patterns in self._patterns.items():
            if patterns & {event, "agent.*", "*"}:
                connection.send_event(event, data | {"event": event, "timestamp": int(time.time())})


def get_notifier(runtime: Runtime) -> PresenceNotifier:
    return runtime.get_adapter_state(PresenceNotifier, lambda: PresenceNotifier(runtime))


@operation(SubscribeAction)
def subscribe(call: Call, request: SubscribeAction) -> Json:
    get_notifier(call.runtime).subscribe(call.connection, request.patterns)
    return {}


@operation(UnsubscribeAction)
def unsubscribe(call: Call, request: UnsubscribeAction) -> Json:
    get_notifier(call.runtime).unsubscribe(call.connection, request.patterns)
    return {}
