"""The invitations that this node has issued."""

from hashlib import blake2b

import msgspec
from msgspec import Struct

from conduit import limits
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.invitation_code import InvitationCode
from conduit.model.names import quote_text
from conduit.protocol.environment import Environment
from conduit.protocol.storage import RecordKind
from conduit.protocol.wire import codec

_ID_LENGTH = 12
# For this long after it expires, a code is refused as expired and not as unknown.
_EXPIRED_RETENTION_SECONDS = 7 * 24 * 3600


class InvitationTerms(Struct, frozen=True):
    """What an invitation grants, beyond a guest's agents. The field names are persisted."""

    uses: int = 1
    lifetime: float = limits.INVITATION_SECONDS
    is_worker: bool = False
    access_duration: float = 0.0  # Of a guest's access, from its join. Zero for no end.


class Invitation(Struct):
    """An issued code, stored under the hash of its secret. The field names are persisted."""

    expires: float  # A Unix time.
    agents: list[str]  # Empty unless it is for a guest.
    terms: InvitationTerms = InvitationTerms()
    joins: dict[str, str] = {}  # By node id: the id of the pairing, or for a guest nothing.
    is_revoked: bool = False

    def is_open(self, unix_time: float) -> bool:
        return (
            not self.is_revoked and unix_time <= self.expires and len(self.joins) < self.terms.uses
        )


class InvitationTable:
    """An invitation's id is a prefix of its secret's hash, so the id is no secret."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        records = environment.storage.get_records(RecordKind.INVITATION)
        self._invitations = {
            key: msgspec.msgpack.decode(record, type=Invitation) for key, record in records.items()
        }

    def create(self, agents: list[str], terms: InvitationTerms) -> tuple[bytes, int]:
        """Return the new secret, and the Unix time at which it expires."""
        now = self._environment.clock.unix_time
        for key, invitation in list(self._invitations.items()):
            if invitation.expires + _EXPIRED_RETENTION_SECONDS < now:
                self._put(key, None)
        secret, expires = self._environment.get_random_bytes(16), round(now + terms.lifetime)
        self._put(_hash_secret(secret), Invitation(expires, agents, terms))
        return secret, expires

    def list_by_id(self) -> dict[str, Invitation]:
        """Return the invitations, including used, revoked and recently expired ones."""
        return {key[:_ID_LENGTH]: invitation for key, invitation in self._invitations.items()}

    def get(self, secret: bytes) -> Invitation:
        if invitation := self._invitations.get(_hash_secret(secret)):
            return invitation
        raise create_code_error(ErrorCode.CODE_UNKNOWN, "The inviting node never made this code.")

    def check_open(self, invitation: Invitation) -> None:
        if invitation.is_revoked:
            raise create_code_error(ErrorCode.REVOKED_CODE, "This code was revoked.")
        if len(invitation.joins) >= (uses := invitation.terms.uses):
            count = "once" if uses == 1 else f"{uses} times"
            raise create_code_error(
                ErrorCode.USED_CODE, f"This code was already used, and works {count}."
            )
        if invitation.expires < self._environment.clock.unix_time:
            raise create_expired_code_error()

    def record_join(self, secret: bytes, node_id: str, pairing_id: str) -> None:
        invitation = self.get(secret)
        invitation.joins[node_id] = pairing_id
        self._put(_hash_secret(secret), invitation)

    def revoke(self, invitation_id: str) -> None:
        for key, invitation in self._invitations.items():
            if key[:_ID_LENGTH] == invitation_id:
                invitation.is_revoked = True
                self._put(key, invitation)
                return
        raise ConduitError(
            ErrorCode.CODE_UNKNOWN,
            f"This node issued no invitation with the id {quote_text(invitation_id[:_ID_LENGTH])}.",
            hint="Revoke it on the node that issued it.",
            example=Example("invite", list=True),
        )

    def delete(self, code: InvitationCode) -> None:
        if (key := _hash_secret(code.secret)) in self._invitations:
            self._put(key, None)

    def _put(self, key: str, invitation: Invitation | None) -> None:
        if invitation:
            self._invitations[key] = invitation
        else:
            del self._invitations[key]
        record = codec.encode(invitation) if invitation else None
        self._environment.storage.put_record(RecordKind.INVITATION, key, record)


def create_expired_code_error() -> ConduitError:
    cause = "This code expired. By default, one lasts 15 minutes."
    return create_code_error(ErrorCode.EXPIRED_CODE, cause)


def create_code_error(code: ErrorCode, cause: str) -> ConduitError:
    hint = "Get a new code from the inviting machine."
    return ConduitError(code, cause, hint=hint, example=Example("invite"))


def get_invitation_id(code: InvitationCode) -> str:
    return _hash_secret(code.secret)[:_ID_LENGTH]


def _hash_secret(secret: bytes) -> str:
    return blake2b(secret, digest_size=16).hexdigest()
