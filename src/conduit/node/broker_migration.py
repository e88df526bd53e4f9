"""Moving a team and its guests to another broker.

The node that starts a move connects to the new broker, and publishes a `BrokerMove` in its profile.
Each member that sees it connects too, and publishes it for its own guests. A node leaves an old
broker only after a path challenge has reached each of its peers without that broker.
"""

import asyncio
import time
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import get_retry_delay, iter_backoff_delays
from conduit.model.transport import Transport
from conduit.node.connections import ConnectionConfig, Connections, ManagedConnection, get_broker_id
from conduit.node.scheduler import Scheduler
from conduit.protocol.engine import BROKER_MOVE_KEY, Engine
from conduit.protocol.storage import RecordKind, Storage
lazy from conduit.links.broker_url import parse_broker
lazy from conduit.links.tls import embed_ca

_TEAM = "team"
_BACKOFF_SECONDS = (0.25, 30.0)


class BrokerMove(Struct, frozen=True, order=True):
    """A profile entry, so the field names are in the protocol. The greatest one is current."""

    version: Annotated[int, Meta(ge=0, le=2**62)]
    url: str
    replaced_broker_ids: list[str]


class BrokerMigration:
    """Carries out the moves that this node's team and its hosts have published."""

    def __init__(
        self, engine: Engine, storage: Storage, scheduler: Scheduler, connections: Connections
    ) -> None:
        self._engine = engine
        self._storage = storage
        self._scheduler = scheduler
        self._connections = connections
        self.error: ConduitError | None = None
        """Why this node cannot connect to a new broker."""
        self._moves: dict[str, BrokerMove] = {}  # By `_TEAM`, or by the id of a host.
        self._validated: dict[str, set[str]] = {}  # The broker ids on which each peer responded.
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._revision = -1

    def get_team_broker(self) -> ManagedConnection | None:
        """Return the broker link that new invitations use."""
        move = self._moves.get(_TEAM)
        moved = move and self._connections.find_broker(parse_broker(move.url).label)
        return moved or self._connections.find("mqtt")

    def list_retained_links(self) -> dict[str, list[str]]:
        """Return the name of each replaced link, with the ids of the peers that may need it."""
        moves = [move for source, move in self._moves.items() if self._is_applied(source, move)]
        old_ids = {*move.replaced_broker_ids for move in moves}
        old_ids -= {get_broker_id(parse_broker(move.url).label) for move in self._moves.values()}
        retained = {}
        for name, link in self._connections.by_name.items():
            broker_id = get_broker_id(link.connector.label)
            if link.config.kind == "mqtt" and broker_id in old_ids:
                retained[name] = [
                    node_id
                    for node_id in self._engine.list_broker_peer_ids()
                    if not self._validated.get(node_id, set()) - {broker_id}
                ]
        return retained

    async def start_move(self, url: str) -> None:
        """Connect to the broker at `url`, and then move the team and its guests there."""
        self._engine.check_full_member("move the team to another broker")
        await self._connect(url.strip())
        url = embed_ca(url)
        current = self._moves.get(_TEAM)
        version = max(int(time.time() * 1000), current.version + 1 if current else 0)
        new_id = get_broker_id(parse_broker(url).label)
        move = BrokerMove(version, url, sorted(self._engine.list_team_broker_ids() - {new_id}))
        self._record_applied(_TEAM, move)
        self._moves[_TEAM] = move
        self._wake()

    def reconcile(self) -> None:
        """Look for new moves in the profiles."""
        engine = self._engine
        if self._revision == engine.network_revision:
            return
        self._revision, moves = engine.network_revision, dict[str, BrokerMove]()
        team_ids = {engine.node_id, *engine.list_member_ids()}
        for node_id in (engine.node_id, *engine.list_peer_ids()):
            # A worker passes a move on to its guests, but no member takes its word for one.
            is_trusted = node_id == engine.node_id or not engine.is_worker(node_id)
            if is_trusted and (entry := engine.get_profile_entry(node_id, BROKER_MOVE_KEY)):
                with suppress(msgspec.DecodeError, ConduitError):
                    move = msgspec.msgpack.decode(entry, type=BrokerMove)
                    parse_broker(move.url)
                    source = _TEAM if node_id in team_ids else node_id
                    moves[source] = max(move, moves.get(source, move))
        if _TEAM in moves and self._is_abandoned(moves[_TEAM]):
            engine.set_profile_entry(BROKER_MOVE_KEY, None)
        if moves != self._moves or (moves and not self.error):
            self._moves = moves
            self._wake()

    def handle_path_validated(self, node_id: str, transport: Transport) -> None:
        if transport.shared and (link := self._connections.get_link(transport)):
            self._validated.setdefault(node_id, set()).add(get_broker_id(link.label))
            self._retire_unused_links()

    def _wake(self) -> None:
        self._changed.set()
        if self._task is None:
            self._task = self._scheduler.spawn(self._run())

    async def _run(self) -> None:
        backoff = iter_backoff_delays(*_BACKOFF_SECONDS)
        while True:
            self._changed.clear()
            await self._apply_moves()
            self._retire_unused_links()
            delay = get_retry_delay(self.error, backoff) if self.error else None
            if waiting_ids := {*node_ids for node_ids in self.list_retained_links().values()}:
                for node_id in filter(self._engine.is_node_online, waiting_ids):
                    for transport in self._connections.list_broker_transports():
                        self._engine.validate_path(node_id, transport)
                delay = delay or next(backoff)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), delay)
                backoff = iter_backoff_delays(*_BACKOFF_SECONDS)

    async def _apply_moves(self) -> None:
        last_error = None
        for source, move in list(self._moves.items()):
            if self._is_applied(source, move) or not self._is_affected(source, move):
                continue
            broker = parse_broker(move.url)
            existing = self._connections.find_broker(broker.label)
            own_broker = parse_broker(existing.config.settings["url"]) if existing else None
            # A node that has a login of its own for that broker keeps it.
            own_username = own_broker.addresses[0].username if own_broker else None
            try:
                if own_username in (None, broker.addresses[0].username):
                    await self._connect(move.url)
            except ConduitError as error:
                last_error = error
            else:
                self._record_applied(source, move)
        self.error = last_error

    def _is_affected(self, source: str, move: BrokerMove) -> bool:
        """A node that uses no broker, or that joined through another since, ignores a move."""
        own_ids = {get_broker_id(link.label) for link in self._connections.list_broker_links()}
        moved_ids = {*move.replaced_broker_ids, get_broker_id(parse_broker(move.url).label)}
        return bool(own_ids & moved_ids if source == _TEAM else own_ids)

    def _is_abandoned(self, move: BrokerMove) -> bool:
        """Whether the user has disconnected from its broker, so new guests must not go there."""
        link = self._connections.find_broker(parse_broker(move.url).label)
        return link is None and self._is_applied(_TEAM, move)

    def _is_applied(self, source: str, move: BrokerMove) -> bool:
        record = self._storage.get_record(RecordKind.NETWORK, f"broker move/{source}")
        return record == b"%d" % move.version

    def _record_applied(self, source: str, move: BrokerMove) -> None:
        self._storage.put_record(RecordKind.NETWORK, f"broker move/{source}", b"%d" % move.version)
        self._validated.clear()
        self._engine.request_commit()
        if source == _TEAM:
            self._engine.set_profile_entry(BROKER_MOVE_KEY, msgspec.msgpack.encode(move))

    async def _connect(self, url: str) -> None:
        connections, broker = self._connections, parse_broker(url)
        links = connections.list_broker_links()
        is_team_remote = any(not link.broker.is_loopback for link in links)
        if broker.is_loopback and is_team_remote and self._engine.list_peer_ids():
            raise ConduitError(
                ErrorCode.INVALID_BROKER,
                f"{broker.label} is a loopback address, which other machines cannot reach.",
                hint="Give an address that every node can reach.",
            )
        async with connections.change_lock:
            existing = connections.find_broker(broker.label)
            if not (existing and existing.connector.up and existing.config.settings["url"] == url):
                name = existing.name if existing else connections.get_unused_name("broker")
                await connections.add(name, ConnectionConfig("mqtt", {"url": url}))

    def _retire_unused_links(self) -> None:
        while unused := [name for name, ids in self.list_retained_links().items() if not ids]:
            broker_id = get_broker_id(self._connections.by_name[unused[0]].connector.label)
            self._connections.remove(unused[0])
            for broker_ids in self._validated.values():
                broker_ids.discard(broker_id)
