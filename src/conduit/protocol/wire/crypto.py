"""Identity keys, the frame layout, and the frames that identity keys encrypt.

    version (1) | kind (1) | to (16) | from (16, or for a handshake the key: 32) | body

The body of a handshake or key frame is a 24-byte nonce and XChaCha20-Poly1305 ciphertext, under
the pair's static key from libsodium's crypto_kx. Those frames carry no message. `key_exchange`
describes the body of a data frame.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from hashlib import blake2b

from nacl import bindings
from nacl.exceptions import CryptoError

PROTOCOL_VERSION = 2
PEER_PREFIX_BYTES = 34
_HANDSHAKE_PREFIX_BYTES = 50
_NONCE_BYTES = 24
MIN_FRAME_BYTES = PEER_PREFIX_BYTES + 36
"""No valid frame is shorter than the prefix, a data frame's key id and nonce, and a tag."""


class FrameKind(IntEnum):
    """The second byte of a frame."""

    KEY = 1  # From a paired node, under the static key.
    HANDSHAKE = 2  # From an unpaired node, under the static key.
    DATA = 3  # From a paired node, under a traffic key.


@lru_cache(maxsize=16384)
def get_node_id(public_key: bytes) -> str:
    return blake2b(public_key, digest_size=16).hexdigest()


def is_usable_key(public_key: bytes) -> bool:
    """Some Ed25519 points can verify a signature, and yet yield no shared key."""
    try:
        bindings.crypto_sign_ed25519_pk_to_curve25519(public_key)
    except CryptoError:
        return False
    return True


def verify_signature(public_key: bytes, purpose: bytes, body: bytes, signature: bytes) -> bool:
    try:
        bindings.crypto_sign_open(signature + purpose + body, public_key)
    except CryptoError:
        return False
    return len(signature) == bindings.crypto_sign_BYTES


def get_claimed_sender_id(frame: bytes) -> str:
    """Return the node id in a key or data frame. Only decryption authenticates it."""
    return frame[18:PEER_PREFIX_BYTES].hex()


def get_claimed_sender_key(frame: bytes) -> bytes:
    """Return the public key in a handshake frame. Only decryption authenticates it."""
    return frame[18:_HANDSHAKE_PREFIX_BYTES]


class Identity:
    """This node's Ed25519 key pair."""

    def __init__(self, seed: bytes) -> None:
        self.public_key, self._secret_key = bindings.crypto_sign_seed_keypair(seed)
        self.node_id = get_node_id(self.public_key)
        # Anyone on a broker sees topics, and whoever knows a client id can evict its owner.
        self.client_id = blake2b(b"client id", key=seed, digest_size=11).hexdigest()

    def sign(self, purpose: bytes, body: bytes) -> bytes:
        return bindings.crypto_sign(purpose + body, self._secret_key)[: bindings.crypto_sign_BYTES]

    def create_cipher(
        self, peer_key: bytes, get_random_bytes: Callable[[int], bytes]
    ) -> StaticCipher | None:
        """Return the cipher shared with the owner of `peer_key`, or None if that is unusable."""
        is_client = self.public_key < peer_key
        derive_keys = (
            bindings.crypto_kx_client_session_keys
            if is_client
            else bindings.crypto_kx_server_session_keys
        )
        try:
            receive_key, send_key = derive_keys(
                bindings.crypto_sign_ed25519_pk_to_curve25519(self.public_key),
                bindings.crypto_sign_ed25519_sk_to_curve25519(self._secret_key),
                bindings.crypto_sign_ed25519_pk_to_curve25519(peer_key),
            )
        except CryptoError:
            return None
        return StaticCipher(self.public_key, peer_key, receive_key, send_key, get_random_bytes)


class StaticCipher:
    """Encrypts key and handshake frames, with one key for each direction of a pair."""

    def __init__(
        self,
        own_key: bytes,
        peer_key: bytes,
        receive_key: bytes,
        send_key: bytes,
        get_random_bytes: Callable[[int], bytes],
    ) -> None:
        self._own_key = own_key
        self._peer_key = peer_key
        self._receive_key = receive_key
        self._send_key = send_key
        self._get_random_bytes = get_random_bytes

    def get_prefix(self, kind: FrameKind) -> bytes:
        """Return the bytes before the body of a frame to this peer."""
        to, own_id = (bytes.fromhex(get_node_id(key)) for key in (self._peer_key, self._own_key))
        sender = self._own_key if kind == FrameKind.HANDSHAKE else own_id
        return bytes([PROTOCOL_VERSION, kind]) + to + sender

    def encrypt_frame(self, kind: FrameKind, plaintext: bytes) -> bytes:
        prefix, nonce = self.get_prefix(kind), self._get_random_bytes(_NONCE_BYTES)
        encrypt = bindings.crypto_aead_xchacha20poly1305_ietf_encrypt
        return prefix + nonce + encrypt(plaintext, prefix, nonce, self._send_key)

    def decrypt_frame(self, frame: bytes) -> bytes | None:
        """Return the plaintext, or None if `frame` is not authentic."""
        start = _HANDSHAKE_PREFIX_BYTES if frame[1] == FrameKind.HANDSHAKE else PEER_PREFIX_BYTES
        end = start + _NONCE_BYTES
        if len(frame) < end + bindings.crypto_aead_xchacha20poly1305_ietf_ABYTES:
            return None  # PyNaCl would raise ValueError.
        try:
            return bindings.crypto_aead_xchacha20poly1305_ietf_decrypt(
                frame[end:], frame[:start], frame[start:end], self._receive_key
            )
        except CryptoError:
            return None
