"""This node's prekeys: short-lived key pairs, whose deletion gives forward secrecy.

A peer wraps its traffic key to the current prekey with HPKE (RFC 9180). The KEM is the hybrid of
ML-KEM-768 and X25519.
"""

from contextlib import suppress
from functools import cache

import msgspec

# A node with no peer never pays for this import.
lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives import hpke
lazy from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

from conduit.protocol.environment import Environment
from conduit.protocol.storage import RecordKind
from conduit.protocol.wire.codec import DECODE_ERRORS, encode
from conduit.protocol.wire.crypto import Identity, verify_signature
from conduit.protocol.wire.items import Prekey

ROTATION_SECONDS = 24 * 3600
GRACE_SECONDS = 7 * 24 * 3600
"""How long a replaced prekey is kept, for frames that a broker or a relay still holds."""

_SIGNATURE_PURPOSE = b"conduit prekey 2"
_MLKEM_SEED_BYTES = 64
_X25519_BYTES = 32


class _PrivatePrekey(msgspec.Struct, array_like=True):
    """One stored key pair. The times are in node time."""

    id: bytes
    version: int
    seed: bytes
    created_at: float
    replaced_at: float | None = None
    incarnation: int = 0

    def derive_keys(self) -> tuple[mlkem.MLKEM768PrivateKey, x25519.X25519PrivateKey]:
        return (
            mlkem.MLKEM768PrivateKey.from_seed_bytes(self.seed[:_MLKEM_SEED_BYTES]),
            x25519.X25519PrivateKey.from_private_bytes(self.seed[_MLKEM_SEED_BYTES:]),
        )


class Keyring:
    """The current prekey and those within their grace period. The first is created on demand.

    A restored node keeps no prekey of an earlier incarnation. So it can decrypt a frame only if the
    sender had already learned of the restore.
    """

    def __init__(self, environment: Environment, identity: Identity) -> None:
        self._environment = environment
        self._identity = identity
        self._keys: list[_PrivatePrekey] = []
        with suppress(*DECODE_ERRORS):  # Peers encrypt again to a new prekey, so no loss is fatal.
            stored = environment.prekey_storage.load() or b""
            self._keys = msgspec.msgpack.decode(stored, type=list[_PrivatePrekey])
        self._current: Prekey | None = None
        record = environment.storage.get_record(RecordKind.RESTORATION, "incarnation")
        self._incarnation = int(record or 0)
        if any(key.incarnation != self._incarnation for key in self._keys):
            self._save([])

    def get_current(self) -> Prekey:
        if self._current is None:
            if not self._keys:
                self._rotate()
            key = self._keys[-1]
            public_key = b"".join(
                part.public_key().public_bytes_raw() for part in key.derive_keys()
            )
            unsigned = Prekey(key.id, key.version, public_key, b"", key.incarnation)
            signature = self._identity.sign(_SIGNATURE_PURPOSE, _get_terms(unsigned))
            self._current = msgspec.structs.replace(unsigned, signature=signature)
        return self._current

    def has_prekey(self, prekey_id: bytes) -> bool:
        return any(key.id == prekey_id for key in self._keys)

    def unwrap_key(self, prekey_id: bytes, wrapped_key: bytes, context: bytes) -> bytes | None:
        """Return the key that `wrap_key` wrapped, or None if invalid or the prekey is gone."""
        for key in self._keys:
            if key.id == prekey_id:
                with suppress(InvalidTag, ValueError):
                    private_key = hpke.MLKEM768X25519PrivateKey(*key.derive_keys())
                    return _get_suite().decrypt(wrapped_key, private_key, context)
        return None

    def handle_timer(self) -> None:
        """Replace the current prekey once it is due, and delete those past their grace period."""
        if not self._keys:
            return
        clock = self._environment.clock
        if abs(clock.now - self._keys[-1].created_at) >= ROTATION_SECONDS:
            self._rotate()
        deadlines = {
            key.id: key.replaced_at + GRACE_SECONDS for key in self._keys if key.replaced_at
        }
        if any(deadline <= clock.now for deadline in deadlines.values()):
            self._save([key for key in self._keys if deadlines.get(key.id, 1e99) > clock.now])
        for deadline in (*deadlines.values(), self._keys[-1].created_at + ROTATION_SECONDS):
            if deadline > clock.now:
                clock.schedule_timer(deadline)

    def _rotate(self) -> None:
        clock, get_random_bytes = self._environment.clock, self._environment.get_random_bytes
        version = int(clock.unix_time * 1000)  # Above the versions of a lost key file too.
        if self._keys:
            self._keys[-1].replaced_at = clock.now
            version = max(version, self._keys[-1].version + 1)
        seed = get_random_bytes(_MLKEM_SEED_BYTES + _X25519_BYTES)
        key = _PrivatePrekey(get_random_bytes(8), version, seed, clock.now, None, self._incarnation)
        self._save([*self._keys, key])
        self._current = None
        clock.schedule_timer(clock.now + ROTATION_SECONDS)

    def _save(self, keys: list[_PrivatePrekey]) -> None:
        self._environment.prekey_storage.save(encode(keys))
        self._keys = keys


def verify_prekey(prekey: Prekey, identity_key: bytes) -> bool:
    return verify_signature(identity_key, _SIGNATURE_PURPOSE, _get_terms(prekey), prekey.signature)


def _get_terms(prekey: Prekey) -> bytes:
    terms = (prekey.id, prekey.version, prekey.public_key)
    return encode((*terms, prekey.incarnation) if prekey.incarnation else terms)


def wrap_key(key: bytes, prekey: Prekey, context: bytes) -> bytes | None:
    """Encrypt `key` to `prekey`, bound to `context`. Return None if the prekey is malformed."""
    with suppress(ValueError):
        public_key = hpke.MLKEM768X25519PublicKey(
            mlkem.MLKEM768PublicKey.from_public_bytes(prekey.public_key[:-_X25519_BYTES]),
            x25519.X25519PublicKey.from_public_bytes(prekey.public_key[-_X25519_BYTES:]),
        )
        return _get_suite().encrypt(key, public_key, context)
    return None


@cache
def _get_suite() -> hpke.Suite:
    return hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
