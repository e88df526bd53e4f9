"""The disk space that each guest's requests may occupy."""

from conduit.errors import ConduitError, ErrorCode
from conduit.model.message import AttachmentSet
from conduit.protocol.environment import Environment
from conduit.protocol.membership.team import Membership
from conduit.protocol.transport.connection import PeerConnection

_ROW_OVERHEAD_BYTES = 1024


class GuestQuota:
    """Counts a guest's stored requests, finished or not, and its incomplete downloads."""

    def __init__(self, environment: Environment, membership: Membership) -> None:
        self._environment = environment
        self._membership = membership
        self._stored_bytes: dict[str, int] = {}

    def check(self, peer: PeerConnection, size: int, attachments: AttachmentSet | None) -> None:
        """Refuse a request of `size` bytes, which includes its `attachments`."""
        if error := self.get_error(peer, size, attachments):
            raise error

    def get_error(
        self, peer: PeerConnection, size: int, attachments: AttachmentSet | None = None
    ) -> ConduitError | None:
        node_id, quota = peer.node_id, self._environment.settings.guest_quota_bytes
        if self._membership.is_member(node_id):
            return None
        if self._membership.are_guests_suspended:
            cause = (
                "The host was restored from a backup. "
                "The message waits until it has confirmed its guests with a member of its team."
            )
            return ConduitError(ErrorCode.MAILBOX_FULL, cause)
        hint = "The host's owner can raise the setting guest_quota_bytes."
        if size and size + _ROW_OVERHEAD_BYTES > quota:
            cause = f"The message has {size:,} bytes, and a guest's disk quota is {quota:,}."
            return ConduitError(ErrorCode.TOO_LARGE, cause, hint=hint)
        if node_id not in self._stored_bytes:
            storage = self._environment.storage
            self._stored_bytes[node_id] = storage.get_stored_bytes(node_id, _ROW_OVERHEAD_BYTES)
        used_bytes = self._stored_bytes[node_id] + peer.downloads.get_reserved_bytes(attachments)
        if used_bytes + size + _ROW_OVERHEAD_BYTES <= quota:
            return None
        cause = (
            f"This guest has used its disk quota of {quota:,} bytes on the host. "
            "The message waits until earlier ones are pruned."
        )
        return ConduitError(ErrorCode.MAILBOX_FULL, cause, hint=hint)

    def charge(self, peer: PeerConnection, size: int) -> None:
        if peer.node_id in self._stored_bytes:
            self._stored_bytes[peer.node_id] += size + _ROW_OVERHEAD_BYTES

    def recount(self) -> None:
        """Messages were deleted, so read the totals from the storage again."""
        self._stored_bytes = {}
