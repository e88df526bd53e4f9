"""The invitation code that a user carries from one machine to another."""

import base64
from contextlib import suppress
from hashlib import blake2b
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from conduit.errors import ConduitError, ErrorCode, Example

PREFIX = "conduit1"
_CHECKSUM_BYTES = 4


class InvitationCode(Struct, array_like=True, frozen=True):
    """All that a node needs to join. The field order is part of the protocol."""

    key: Annotated[bytes, Meta(min_length=32, max_length=32)]  # The inviter's public key.
    secret: bytes
    expires: Annotated[int, Meta(ge=0, le=2**63 - 1)]  # A Unix time.
    guest: bool
    broker: str  # A broker's URL, or empty.
    addresses: list[str]  # Where the inviter listens. Both are empty for a command's stdio.
    protocol_version: int = 1

    def __str__(self) -> str:
        body = msgspec.msgpack.encode(self)
        return PREFIX + base64.b32encode(body + _get_checksum(body), padded=False).decode().lower()


def parse_invitation_code(text: str) -> InvitationCode:
    """Read a code as it comes out of a chat or an email: wrapped, quoted, or in another case."""
    characters = "".join(text.split()).lower().strip("\ufeff'\"`.")
    if not characters.startswith(PREFIX):
        raise ConduitError(
            ErrorCode.INVALID_CODE,
            f"That is not an invitation code: one starts with '{PREFIX}'.",
            hint="Create one on the other machine.",
            example=Example("invite"),
        )
    with suppress(ValueError, RecursionError, OverflowError):
        data = base64.b32decode(characters.removeprefix(PREFIX), casefold=True, padded=False)
        body = data[:-_CHECKSUM_BYTES]
        if _get_checksum(body) == data[-_CHECKSUM_BYTES:]:
            return msgspec.msgpack.decode(body, type=InvitationCode)
    raise ConduitError(
        ErrorCode.CODE_CHECKSUM_MISMATCH,
        "The code is mangled: part of it is missing or changed.",
        hint="Copy it again, whole.",
    )


def _get_checksum(body: bytes) -> bytes:
    return blake2b(body, digest_size=_CHECKSUM_BYTES).digest()
