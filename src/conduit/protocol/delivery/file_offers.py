"""Transferring a request's files while its client is still copying and hashing them.

An offer only saves time. It is sent once and never stored, no agent sees its files, and the request
that follows has their hashes and fetches whatever is missing.
"""

from contextlib import suppress

from conduit.errors import ConduitError
from conduit.model.cards import check_call
from conduit.model.message import LOCAL_NODE_ID, SendRequest, check_attachments
from conduit.model.names import check_id, is_mailbox
from conduit.model.schemas import ValidationPending
from conduit.protocol.delivery.admission import Admission
from conduit.protocol.discovery.directory import Directory
from conduit.protocol.membership.team import Membership
from conduit.protocol.storage import Storage
from conduit.protocol.transport.connection import PeerConnection
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.transport.uploads import get_request_prefix
from conduit.protocol.wire.items import FileOffer


class FileOffers:
    """Both ends of an offer. One that would be refused is dropped, and the request reports why."""

    def __init__(
        self,
        storage: Storage,
        membership: Membership,
        directory: Directory,
        peers: PeerTable,
        admission: Admission,
    ) -> None:
        self._storage = storage
        self._membership = membership
        self._directory = directory
        self._peers = peers
        self._admission = admission

    def send_offer(self, request: SendRequest) -> None:
        """Offer `request.attachments`, if it is new and goes straight to an online member."""
        attachments, sender = request.attachments, request.sender
        if not attachments or ":" in request.to:
            return
        with suppress(ConduitError, ValidationPending):
            entry = self._directory.resolve(request.to)
            peer = self._peers.connections.get(entry.node)
            if not (peer and peer.path and self._membership.is_member(entry.node)):
                return
            if self._storage.find_message(LOCAL_NODE_ID, sender, check_id(request.id)):
                return
            check_call(entry.card, entry.address, request.method, request.params)
            check_attachments(attachments.files)
            transfer_id, files = attachments.directory_name, attachments.files
            prefix = get_request_prefix(sender, request.id, transfer_id)
            peer.outbox.add_growing_files(prefix, attachments)
            peer.enqueue_items(FileOffer(sender, entry.card.name, request.id, transfer_id, files))

    def handle_offer(self, peer: PeerConnection, offer: FileOffer) -> None:
        node_id = peer.node_id
        if not (self._membership.is_member(node_id) and is_mailbox(offer.sender)):
            return
        if self._storage.find_message(node_id, offer.sender, offer.id):
            return  # The directory belongs to that message.
        with suppress(ConduitError):
            self._admission.check_caller(node_id, offer.sender, offer.recipient)
            check_attachments(offer.files)
            prefix = get_request_prefix(offer.sender, offer.id, offer.transfer_id)
            attachments = peer.downloads.locate_files(prefix, offer.files, offer.transfer_id)
            peer.downloads.prefetch_files(prefix, attachments)
