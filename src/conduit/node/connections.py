"""The links and bridges that the user set up: stored by name, and kept running."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, cast

import msgspec

from conduit.bridges.base import Bridge, BridgeContext
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.links.base import Link
from conduit.links.connector import Connector
from conduit.model.message import MessageRecord
from conduit.model.transport import Transport
from conduit.node.bridge_context import EngineBridgeContext
from conduit.node.scheduler import Scheduler
from conduit.protocol.engine import Engine, PeerPath
from conduit.protocol.storage import RecordKind, Storage
lazy from conduit.bridges.a2a.bridge import A2ABridge
lazy from conduit.bridges.hermes.bridge import HermesBridge
lazy from conduit.bridges.open_mqtt.bridge import OpenBridge
lazy from conduit.links.mqtt import MqttLink
lazy from conduit.links.stdio import CommandLink
lazy from conduit.links.websocket import WebSocketDialer, WebSocketListener

log = logging.getLogger(__name__)

BRIDGE_FACTORIES: frozendict[str, Callable[[BridgeContext, dict[str, Any]], Bridge]] = frozendict(
    a2a=lambda context, settings: A2ABridge(context, settings),
    open=lambda context, settings: OpenBridge(context, settings),
    hermes=lambda context, settings: HermesBridge(context, settings),
)
"""By kind. A bridge's module is imported only when its factory is called."""

_INTERRUPTIBLE_KINDS = frozenset({"a2a", "hermes"})
"""Bridges that cannot resume every running call, and whose constructors change no state."""


class ConnectionConfig(msgspec.Struct):
    """The stored form of a link or a bridge. The field names are persisted."""

    kind: str
    settings: dict[str, Any]
    peer: str = ""  # The node that a point-to-point link leads to, once it is paired.


class ManagedConnection:
    """A running link or bridge."""

    def __init__(
        self, name: str, config: ConnectionConfig, connector: Connector, task: asyncio.Task[None]
    ) -> None:
        self.name = name
        self.config = config
        self.connector = connector
        self.task = task

    def describe(self) -> dict[str, Any]:
        connector = self.connector
        return {
            "name": self.name,
            "kind": self.config.kind,
            "address": connector.label,
            "up": connector.up,
            "error": connector.last_error.as_json() if connector.last_error else None,
            **(connector.get_details() if isinstance(connector, Bridge) else {}),
        }


class Connections:
    """Starts and stops the connections, and passes the links' events to the engine."""

    def __init__(self, engine: Engine, storage: Storage, scheduler: Scheduler, files: Path) -> None:
        self._engine = engine
        self._storage = storage
        self._scheduler = scheduler
        self._files = files
        self.by_name: dict[str, ManagedConnection] = {}
        self.bridges: dict[str, Bridge] = {}
        self._links: dict[Transport, Link | None] = {}  # None for one that `conduit link` opened.
        self.change_lock = asyncio.Lock()
        """For concurrent calls that would each start the same connection."""
        for name, record in storage.get_records(RecordKind.CONNECTION).items():
            try:
                self._start(name, msgspec.json.decode(record, type=ConnectionConfig))
            except ConduitError as error:
                log.error("%s cannot start: %s", name, error)
        self._publish_brokers()

    # Queries

    def find(self, kind: str, **settings: Any) -> ManagedConnection | None:
        """Return the first connection of `kind` whose settings include `settings`."""
        for connection in self.by_name.values():
            config = connection.config
            if config.kind == kind and settings.items() <= config.settings.items():
                return connection
        return None

    def find_broker(self, label: str) -> ManagedConnection | None:
        links = (link for link in self.by_name.values() if link.config.kind == "mqtt")
        return next((link for link in links if link.connector.label == label), None)

    def list_broker_links(self) -> list[MqttLink]:
        """Return the stored broker links. One that is still on its first attempt is left out."""
        return [
            cast("MqttLink", connection.connector)
            for name, connection in self.by_name.items()
            if connection.config.kind == "mqtt" and self.is_stored(name)
        ]

    def list_broker_transports(self) -> list[Transport]:
        return [transport for transport in self._links if transport.shared]

    def get_link(self, transport: Transport) -> Link | None:
        return self._links.get(transport)

    def is_stored(self, name: str) -> bool:
        return self._storage.get_record(RecordKind.CONNECTION, name) is not None

    def get_unused_name(self, stem: str) -> str:
        names = (stem, *(f"{stem[:60]}-{number}" for number in range(2, len(self.by_name) + 3)))
        return next(name for name in names if name not in self.by_name)

    def list_transports(self, connection: ManagedConnection) -> list[Transport]:
        return [
            transport for transport, link in self._links.items() if link is connection.connector
        ]

    def describe_path(self, path: PeerPath) -> str:
        if path.relay_node_id:
            return f"via {self._engine.get_node_name(path.relay_node_id)}"
        link = self._links.get(path.transport)
        return link.label if link else "conduit link"

    # Changes

    async def add(self, name: str, config: ConnectionConfig) -> ManagedConnection:
        """Start a connection, and keep it only if it comes up. It replaces one of the same name.

        It is stored only then, so that refused credentials never reach the disk.
        """
        # Stopping a bridge interrupts its running calls, so invalid settings must not stop it.
        if name in self.bridges and config.kind in _INTERRUPTIBLE_KINDS:
            factory = BRIDGE_FACTORIES[config.kind]
            await factory(self._create_context(name), config.settings).verify_settings()
        previous = self.by_name.get(name)
        if previous:
            await asyncio.wait([self._stop(name)])
        try:
            connection = self._start(name, config)
            await connection.connector.wait_until_ready()
        except ConduitError, asyncio.CancelledError:
            if not self._scheduler.is_closed:
                if previous is None:
                    self.remove(name)
                else:
                    if name in self.by_name:
                        self._stop(name)
                    self._start(name, previous.config)
            raise
        self.save(connection)
        return connection

    def save(self, connection: ManagedConnection) -> None:
        record = msgspec.json.encode(connection.config)
        self._storage.put_record(RecordKind.CONNECTION, connection.name, record)
        self._publish_brokers()

    def remove(self, name: str) -> None:
        self._storage.put_record(RecordKind.CONNECTION, name, None)
        if connection := self.by_name.get(name):
            if bridge := self.bridges.get(name):
                bridge.handle_removal()
                self._create_context(name).remove_agents_and_state()
            peer_ids = self._list_linked_peers(connection)
            self._stop(name)
            for peer_id in peer_ids - {other.config.peer for other in self.by_name.values()}:
                self._engine.remove_direct_link(peer_id)
        self._publish_brokers()

    def _list_linked_peers(self, connection: ManagedConnection) -> set[str]:
        """Return the peers that `connection` leads to. The only listener includes offline ones."""
        listeners = [other for other in self.by_name.values() if other.config.kind == "listen"]
        if listeners != [connection]:
            return {connection.config.peer} if connection.config.peer else set()
        transports, engine = self.list_transports(connection), self._engine
        peers = filter(None, map(engine.get_peer_status, engine.list_peer_ids()))
        return {p.node_id for p in peers if p.path is None or p.path.transport in transports}

    def remove_links(self) -> None:
        for name in self.by_name.keys() - self.bridges.keys():
            self.remove(name)

    def remove_links_to_former_peers(self) -> None:
        peer_ids = self._engine.list_peer_ids()
        for name, connection in list(self.by_name.items()):
            if connection.config.peer and connection.config.peer not in peer_ids:
                self.remove(name)

    def handle_resume(self) -> None:
        for connection in self.by_name.values():
            connection.connector.handle_resume()

    # The engine's events, for the bridges

    def notify_bridges(self, messages: list[MessageRecord]) -> None:
        for message in dict.fromkeys(messages):
            envelope = message.envelope
            mailboxes = [envelope.sender] if message.outbound else []
            mailboxes += [envelope.recipient] if message.inbound else []
            for name in {mailbox.partition("@")[2] for mailbox in mailboxes} & self.bridges.keys():
                self._scheduler.call_guarded(self.bridges[name].handle_message_change, message)

    def notify_directory_change(self) -> None:
        for bridge in self.bridges.values():
            self._scheduler.call_guarded(bridge.handle_directory_change)

    # `links.base.LinkEvents`

    def opened(self, link: Link | None, transport: Transport) -> None:
        self._links[transport] = link
        self._scheduler.call_guarded(
            self._engine.add_transport, transport, self._get_endpoint_id(link)
        )

    def received(self, transport: Transport, frame: bytes) -> None:
        self._scheduler.call_guarded(self._engine.receive_frame, transport, frame)

    def closed(self, transport: Transport) -> None:
        self._links.pop(transport, None)
        self._scheduler.call_guarded(self._engine.remove_transport, transport)

    def _get_endpoint_id(self, link: Link | None) -> str:
        """Return a broker's id, or the node that a point-to-point link is expected to lead to."""
        if link and link.kind == "mqtt":
            return get_broker_id(link.label)
        connections = self.by_name.values()
        return next((other.config.peer for other in connections if other.connector is link), "")

    def _publish_brokers(self) -> None:
        self._engine.set_brokers([get_broker_id(link.label) for link in self.list_broker_links()])

    def _start(self, name: str, config: ConnectionConfig) -> ManagedConnection:
        connector: Connector
        if factory := BRIDGE_FACTORIES.get(config.kind):
            connector = self.bridges[name] = factory(self._create_context(name), config.settings)
        else:
            connector = self._create_link(config)
        task = self._scheduler.spawn(connector.run())
        task.add_done_callback(partial(_report_crash, connector))
        connection = self.by_name[name] = ManagedConnection(name, config, connector, task)
        return connection

    def _stop(self, name: str) -> asyncio.Task[None]:
        self.bridges.pop(name, None)
        task = self.by_name.pop(name).task
        task.cancel()
        return task

    def _create_context(self, name: str) -> EngineBridgeContext:
        return EngineBridgeContext(name, self._engine, self._storage, self._scheduler, self._files)

    def _create_link(self, config: ConnectionConfig) -> Link:
        settings = config.settings
        match config.kind:
            case "mqtt":
                return MqttLink(self, settings["url"], self._engine.node_id, self._engine.client_id)
            case "command":
                return CommandLink(
                    self, *(settings[key] for key in ("argv", "env", "cwd", "label"))
                )
            case "listen":
                return WebSocketListener(self, settings["host"], settings["port"])
            case _:
                return WebSocketDialer(self, settings["urls"])


def get_broker_id(label: str) -> str:
    return blake2b(label.encode(), digest_size=6).hexdigest()


def _report_crash(connector: Connector, task: asyncio.Task[None]) -> None:
    error = None if task.cancelled() else task.exception()
    if isinstance(error, ConduitError):
        connector.set_status(error)
    elif error:
        cause, hint = "It met a bug, and the node's log has the details.", "Restart the node."
        connector.set_status(
            ConduitError(ErrorCode.INTERNAL_ERROR, cause, hint=hint, example=Example("down"))
        )
