"""The request batches that wait for a slow validation, so that other streams need not."""

from collections.abc import Callable
from functools import partial

from conduit.model.schemas import ValidationPending
from conduit.protocol.environment import Environment
from conduit.protocol.transport.connection import PeerConnection, PeerState
from conduit.protocol.transport.window import WINDOW_BYTES, WINDOW_ITEMS
from conduit.protocol.wire.items import RequestBatch

_MAX_STREAMS_PER_PEER = 4

type _StreamKey = tuple[str, str, str]  # The node id, the sender and the recipient.


class DeferredBatches:
    """Holding a batch is like a delay in the network, and dropping one is like a loss."""

    def __init__(
        self, environment: Environment, handle: Callable[[PeerConnection, RequestBatch], None]
    ) -> None:
        self._environment = environment
        self._handle = handle
        self._streams: dict[_StreamKey, list[RequestBatch]] = {}

    def begin(self, peer: PeerConnection, batch: RequestBatch, pending: ValidationPending) -> None:
        """Handle `batch` again once `pending` has ended. It replaces an earlier transmission."""
        key = (peer.node_id, batch.sender, batch.recipient)
        stream_count = sum(node_id == peer.node_id for node_id, _, _ in self._streams)
        if key in self._streams or stream_count < _MAX_STREAMS_PER_PEER:
            self._streams[key] = [batch]
            self._environment.defer(key, pending, partial(self._resume, peer, key))
        peer.schedule_keepalive(self._environment.clock.now)  # Silence would read as offline.

    def append(self, peer: PeerConnection, batch: RequestBatch) -> None:
        """Hold a batch that is out of order, if its stream waits for a validation."""
        if batches := self._streams.get((peer.node_id, batch.sender, batch.recipient)):
            requests = [*held.requests for held in batches[1:]]
            size = sum(len(request.params or b"") for request in requests)
            if batch.requests and len(requests) < WINDOW_ITEMS and size < WINDOW_BYTES:
                batches.append(batch)

    def _resume(self, peer: PeerConnection, key: _StreamKey) -> None:
        for batch in self._streams.pop(key):
            if peer.state != PeerState.REVOKED:
                self._handle(peer, batch)
