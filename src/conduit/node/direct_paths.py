"""Automatic direct paths: when this node listens, what it offers, and which members it dials."""

import asyncio
import socket
from contextlib import suppress
from functools import partial
from typing import cast

import msgspec

from conduit.errors import ConduitError
from conduit.links.base import Link
from conduit.model.transport import Transport
from conduit.node.connections import Connections
from conduit.node.scheduler import Scheduler
from conduit.protocol.engine import Engine, PeerStatus, Role
from conduit.protocol.storage import RecordKind, Storage
lazy from conduit.links.broker_url import is_loopback
lazy from conduit.links.direct_paths import (
    MAX_OFFERED_ADDRESSES,
    DirectDialer,
    DirectOffer,
    bind_listener,
    create_listener,
)
lazy from conduit.links.websocket import WebSocketListener, WebSocketTransport
lazy from conduit.platform.interfaces import list_interface_addresses

_PROFILE_KEY = "direct"
_PORT_KEY = "direct port"
_POLL_INTERVAL_SECONDS = 2.0
_SECOND_DIALER_DELAY_SECONDS = 0.5


class DirectPaths:
    """It is active while `direct_paths` is on, and this node has a broker and another member.

    It is also the `LinkEvents` of its own listener and dialers.
    """

    def __init__(
        self, engine: Engine, storage: Storage, scheduler: Scheduler, connections: Connections
    ) -> None:
        self._engine = engine
        self._storage = storage
        self._scheduler = scheduler
        self._connections = connections
        self._listener: tuple[WebSocketListener, asyncio.Task[None]] | None = None
        self._listen_error: ConduitError | None = None
        self._is_loopback_only = False
        self._addresses: list[str] = []
        self._dialers: dict[str, tuple[bytes, DirectDialer, asyncio.Task[None]]] = {}
        self._peer_ids: dict[WebSocketTransport, str] = {}  # Empty until it is validated.
        self._online_ids: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._state: object = None

    # Queries

    def describe_transport(self, transport: Transport) -> str | None:
        """Return a label for `transport` if it is a direct path."""
        if transport not in self._peer_ids:
            return None
        return f"direct to {transport.get_address('peername')}"

    def explain_indirect_path(self, peer: PeerStatus) -> str:
        """Return why `peer` is not on a direct path, or an empty string if it is."""
        if peer.path_kind == "direct":
            return ""
        if peer.role != Role.MEMBER:
            return "only members of a team find direct paths"
        if not self._engine.settings.direct_paths:
            return "direct_paths is off on this node"
        if self._listen_error:
            return self._listen_error.cause
        if not self._listener:
            return "this node has no broker, so it opens no port"
        offer = self._get_offer(peer.node_id)
        if offer is None:
            return f"{peer.name} offers no address: it has no broker, or direct_paths is off there"
        if peer.node_id in self._dialers:
            error = self._dialers[peer.node_id][1].last_error
            return error.cause if error else "connecting"
        if self._is_loopback_only:
            return "this node's broker is on loopback, so it dials only loopback"
        if any(map(is_loopback, offer.addresses)):
            return f"the broker of {peer.name} is on loopback, so it listens only there"
        return f"{peer.name} has no routable address"

    # Commands

    def reconcile(self) -> None:
        """Bring the listener and the dialers in line with the settings, links and profiles."""
        engine = self._engine
        state = (engine.network_revision, engine.settings.direct_paths)
        if state == self._state:
            return
        self._state = state
        brokers = self._connections.list_broker_links()
        member_ids = engine.list_member_ids() if brokers and engine.settings.direct_paths else []
        is_loopback_only = all(link.broker.is_loopback for link in brokers)
        if self._listener and not (member_ids and is_loopback_only == self._is_loopback_only):
            self._stop()
        if member_ids and not self._listener:
            self._start(is_loopback_only)
        if self._listener:
            self._update_dialers(member_ids)
        else:
            engine.set_profile_entry(_PROFILE_KEY, None)

    def handle_path_validated(self, node_id: str, transport: Transport) -> None:
        if transport in self._peer_ids:
            self._peer_ids[transport] = node_id
            transport.mark_authenticated()
            self._update_dialer_need(node_id)

    def handle_resume(self) -> None:
        for transport in list(self._peer_ids):
            transport.abort()
        for _, dialer, _ in self._dialers.values():
            dialer.handle_resume()

    # `links.base.LinkEvents`

    def opened(self, link: Link, transport: Transport) -> None:
        self._peer_ids[cast("WebSocketTransport", transport)] = ""
        self._scheduler.call_guarded(self._engine.add_automatic_transport, transport)

    def received(self, transport: Transport, frame: bytes) -> None:
        self._scheduler.call_guarded(self._engine.receive_frame, transport, frame)

    def closed(self, transport: Transport) -> None:
        self._update_dialer_need(self._peer_ids.pop(cast("WebSocketTransport", transport)))
        self._scheduler.call_guarded(self._engine.remove_transport, transport)

    def _start(self, is_loopback_only: bool) -> None:
        """Listen on the previous port if possible, so that peers find it with the broker down."""
        stored_port = int(self._storage.get_record(RecordKind.NETWORK, _PORT_KEY) or 0)
        try:
            listening_socket = bind_listener(stored_port, is_loopback_only=is_loopback_only)
        except ConduitError as error:
            self._listen_error = error
            return
        self._listen_error, self._is_loopback_only = None, is_loopback_only
        listener = create_listener(self, self._get_token())
        listener.port = listening_socket.getsockname()[1]
        self._storage.put_record(RecordKind.NETWORK, _PORT_KEY, b"%d" % listener.port)
        task = self._scheduler.spawn(listener.serve(listening_socket))
        task.add_done_callback(partial(_close_socket, listening_socket))
        self._listener, self._addresses = (listener, task), self._list_own_addresses()
        self._publish_offer()
        self._schedule_poll()

    def _stop(self) -> None:
        assert self._listener and self._timer
        self._listener[1].cancel()
        self._timer.cancel()
        self._listener = None
        self._update_dialers([])

    def _get_token(self) -> bytes:
        return self._engine.derive_secret(b"direct path token")

    def _list_own_addresses(self) -> list[str]:
        return ["127.0.0.1"] if self._is_loopback_only else list_interface_addresses()

    def _publish_offer(self) -> None:
        assert self._listener
        addresses = self._addresses[:MAX_OFFERED_ADDRESSES]
        offer = DirectOffer(addresses, self._listener[0].port, self._get_token())
        self._engine.set_profile_entry(_PROFILE_KEY, msgspec.msgpack.encode(offer))

    def _get_offer(self, node_id: str) -> DirectOffer | None:
        with suppress(msgspec.DecodeError):
            entry = self._engine.get_profile_entry(node_id, _PROFILE_KEY) or b""
            return msgspec.msgpack.decode(entry, type=DirectOffer)
        return None

    def _update_dialers(self, member_ids: list[str]) -> None:
        engine = self._engine
        entries = {
            node_id: engine.get_profile_entry(node_id, _PROFILE_KEY) for node_id in member_ids
        }
        for node_id, (entry, _, task) in list(self._dialers.items()):
            if entries.get(node_id) != entry:
                task.cancel()
                del self._dialers[node_id]
        for transport, node_id in list(self._peer_ids.items()):
            if node_id and node_id not in entries:
                transport.abort()
        online_ids = set(filter(engine.is_node_online, member_ids))
        for node_id, new_entry in entries.items():
            if node_id not in self._dialers and new_entry:
                self._start_dialer(node_id, new_entry)
            elif node_id in self._dialers and node_id in online_ids - self._online_ids:
                self._dialers[node_id][1].handle_resume()
        self._online_ids = online_ids

    def _start_dialer(self, node_id: str, entry: bytes) -> None:
        offer = self._get_offer(node_id)
        if offer is None:
            return
        if addresses := offer.list_dialable_addresses(is_loopback_only=self._is_loopback_only):
            # Both nodes dial, since either may be behind a NAT. Usually the first one is enough.
            delay = 0 if self._engine.node_id < node_id else _SECOND_DIALER_DELAY_SECONDS
            challenge = partial(self._send_challenge, node_id)
            dialer = DirectDialer(self, offer, addresses, challenge, delay)
            self._dialers[node_id] = (entry, dialer, self._scheduler.spawn(dialer.run()))
            self._update_dialer_need(node_id)

    def _send_challenge(self, node_id: str, transport: Transport) -> None:
        self._scheduler.call_guarded(self._engine.validate_path, node_id, transport)

    def _update_dialer_need(self, node_id: str) -> None:
        if node_id in self._dialers:
            self._dialers[node_id][1].set_needed(node_id not in self._peer_ids.values())

    def _schedule_poll(self) -> None:
        self._timer = self._scheduler.loop.call_later(
            _POLL_INTERVAL_SECONDS, self._scheduler.call_guarded, self._poll
        )

    def _poll(self) -> None:
        """Detect a change of network, and move peers back to direct paths that are still open."""
        self._schedule_poll()
        previous, self._addresses = self._addresses, self._list_own_addresses()
        if previous != self._addresses:
            self._handle_address_change({*previous} - {*self._addresses})
        for transport, node_id in self._peer_ids.items():
            peer = self._engine.get_peer_status(node_id)
            if peer and peer.path_kind != "direct":
                self._engine.validate_path(node_id, transport)

    def _handle_address_change(self, removed_addresses: set[str]) -> None:
        self._publish_offer()
        for transport in list(self._peer_ids):
            if transport.get_address("sockname") in removed_addresses:
                transport.abort()
        for _, dialer, _ in self._dialers.values():
            dialer.handle_resume()
        for link in self._connections.list_broker_links():
            connection = link.session.connection
            if connection is None or connection.local_address in removed_addresses:
                link.handle_resume()


def _close_socket(listening_socket: socket.socket, _: object) -> None:
    """The listener's task may be cancelled before it starts."""
    with suppress(OSError):
        listening_socket.close()
