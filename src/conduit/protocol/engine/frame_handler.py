"""Authenticating each incoming frame, and passing its items to the parts that apply them."""

from collections.abc import Callable
from typing import Any

from conduit.protocol.delivery.receiver import Receiver
from conduit.protocol.delivery.sender import Sender
from conduit.protocol.engine.team_changes import TeamCoordinator
from conduit.protocol.environment import Environment
from conduit.protocol.events import DirectoryChanged
from conduit.protocol.gossip.load import LoadTracker
from conduit.protocol.gossip.synchronizer import Synchronizer
from conduit.protocol.membership.team import Membership
from conduit.protocol.transport.connection import Path, PeerConnection, PeerState
from conduit.protocol.transport.frames import FrameBuilder
from conduit.protocol.transport.monitor import PeerMonitor
from conduit.protocol.transport.path_validation import PathValidator
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.transport.relay import Relay
from conduit.protocol.wire import codec, crypto
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.crypto import FrameKind

# Nothing in these items tells a replayed one from a new one.
_FRESH_ONLY_ITEMS = frozenset(
    {
        wire.Progress,
        wire.FileOffer,
        wire.LoadReport,
        wire.WaitReport,
        wire.Disconnect,
        wire.PeerRevoked,
    }
)


class FrameHandler:
    """A frame that is malformed or not authentic is dropped in silence."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        peers: PeerTable,
        frames: FrameBuilder,
        relay: Relay,
        monitor: PeerMonitor,
        synchronizer: Synchronizer,
        loads: LoadTracker,
        path_validator: PathValidator,
        team: TeamCoordinator,
        sender: Sender,
        receiver: Receiver,
    ) -> None:
        self._environment = environment
        self._membership = membership
        self._peers = peers
        self._relay = relay
        self._monitor = monitor
        self._synchronizer = synchronizer
        self._loads = loads
        self._team = team
        self._item_handlers: dict[type, Callable[[PeerConnection, Any], None]] = {
            wire.RequestBatch: receiver.handle_requests,
            wire.Cancel: receiver.handle_cancel,
            wire.ReportAck: receiver.handle_report_ack,
            wire.ReportBatch: sender.handle_reports,
            wire.RequestNack: sender.handle_nack,
            wire.Progress: sender.handle_progress,
            wire.Chunk: self._handle_chunk,
            wire.ChunkAck: lambda peer, ack: peer.outbox.handle_chunk_ack(ack),
            wire.TransferAbort: lambda peer, abort: peer.downloads.receive_abort(abort),
            wire.LossProbe: PeerConnection.handle_loss_probe,
            wire.LossProbeAck: lambda peer, ack: peer.outbox.handle_probe_ack(ack),
            wire.PathChallenge: path_validator.handle_challenge,
            wire.PathResponse: path_validator.handle_response,
            wire.Forward: self._handle_forward,
            wire.ForwardAck: lambda _, ack: frames.handle_forward_ack(ack),
            wire.Ping: lambda peer, _: peer.enqueue_frame(_get_arrival_path(peer)),
            wire.Disconnect: lambda peer, _: monitor.mark_offline(peer),
            wire.PeerRevoked: team.handle_revocation,
            wire.SyncSummary: synchronizer.handle_summary,
            wire.MembershipUpdate: team.handle_membership_update,
            wire.ProfileUpdate: synchronizer.handle_profile_update,
            wire.LoadReport: loads.handle_report,
        }

    def add_item_handlers(
        self, handlers: dict[type, Callable[[PeerConnection, Any], None]]
    ) -> None:
        self._item_handlers |= handlers

    def receive_frame(self, frame: bytes, path: Path) -> None:
        if len(frame) < crypto.MIN_FRAME_BYTES or self._team.restart_required:
            return
        version, kind = frame[0], frame[1]
        if kind == FrameKind.HANDSHAKE:
            if version == crypto.PROTOCOL_VERSION and not path.relay_node_id:
                self._team.handle_handshake_frame(path.transport, frame)
        elif peer := self._peers.find(crypto.get_claimed_sender_id(frame)):
            if version != crypto.PROTOCOL_VERSION:
                if peer.cipher.receive_other_version(frame):
                    self._environment.emit(DirectoryChanged())
            elif kind == FrameKind.KEY:
                peer.receive_key_frame(frame, path)
            elif (plaintext := peer.decrypt_data_frame(frame, path)) and (
                decoded := codec.decode_frame(plaintext)
            ):
                self._handle_data_frame(peer, path, *decoded)

    def is_from_member(self, frame: bytes) -> bool:
        """Return whether `frame` claims to be from a member, and is not part of a join."""
        if len(frame) < crypto.MIN_FRAME_BYTES or frame[1] == FrameKind.HANDSHAKE:
            return False
        return self._membership.is_member(crypto.get_claimed_sender_id(frame))

    def _handle_data_frame(
        self, peer: PeerConnection, path: Path, header: wire.Header, items: list[Any]
    ) -> None:
        if peer.state == PeerState.REVOKED:
            peer.liveness.process_header(header, self._environment.boot_id)
            if wire.PeerRevoked not in map(type, items):
                self._team.notify_revoked_peer(peer, path)
            return
        is_fresh = peer.process_header(header, path)
        last_params = None
        for item in items:
            item_type = type(item)
            if item_type is wire.RequestBatch and item.requests:
                if item.requests[0].params is None:
                    item.requests[0].params = last_params
                last_params = item.requests[-1].params
            elif not is_fresh and item_type in _FRESH_ONLY_ITEMS:
                continue
            self._item_handlers[item_type](peer, item)
            if item_type is wire.Disconnect or peer.node_id not in self._peers.connections:
                return
        if is_fresh:
            has_returned = self._monitor.handle_fresh_frame(peer, header, path)
            if peer.path:
                self._synchronizer.compare_digests(peer, header, has_returned)
            if has_returned:
                self._loads.handle_peer_returned(peer)

    def _handle_chunk(self, peer: PeerConnection, chunk: wire.Chunk) -> None:
        item = peer.downloads.receive_chunk(chunk)
        if item is not None and type(item) not in (wire.Disconnect, wire.PeerRevoked):
            self._item_handlers[type(item)](peer, item)

    def _handle_forward(self, peer: PeerConnection, item: wire.Forward) -> None:
        path = _get_arrival_path(peer)
        if path.relay_node_id or not self._membership.is_member(peer.node_id):
            return
        if item.to == self._membership.identity.node_id:
            self.receive_frame(item.frame, Path(path.transport, peer.node_id))
        else:
            self._relay.forward(peer, item)


def _get_arrival_path(peer: PeerConnection) -> Path:
    assert peer.last_path, "one of its frames is being handled"
    return peer.last_path
