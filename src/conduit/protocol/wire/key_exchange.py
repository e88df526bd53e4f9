"""The traffic keys of one pair of nodes, and the data frames that they encrypt.

    prefix (34) | key id (8) | nonce (12) | AES-256-GCM ciphertext

Each direction has its own random key, which exists only in memory. The sender wraps it to the
recipient's prekey, and offers it in a key frame, which the identity keys authenticate. A recipient
that lacks a frame's key announces its prekey, and the sender offers a key again and retransmits.
A message is never encrypted with the static key.
"""

from collections.abc import Callable
from enum import Flag, auto
from typing import NamedTuple

import msgspec
lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from conduit.protocol.environment import Environment
from conduit.protocol.storage import RecordKind
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.crypto import (
    PEER_PREFIX_BYTES,
    PROTOCOL_VERSION,
    FrameKind,
    StaticCipher,
    get_node_id,
)
from conduit.protocol.wire.keyring import ROTATION_SECONDS, Keyring, verify_prekey, wrap_key

_NONCE_START = PEER_PREFIX_BYTES + 8
_CIPHERTEXT_START = _NONCE_START + 12
_KEY_BYTES = 32
_MAX_RECEIVE_KEYS = 16

DATA_FRAME_OVERHEAD = _CIPHERTEXT_START + 16


type _Aead = AESGCM  # An alias is evaluated lazily, so a node with no peer loads no OpenSSL.


class KeyAction(Flag):
    """What a key frame requires of the connection."""

    NONE = 0
    ANNOUNCE = auto()  # Send this node's prekey.
    OFFER = auto()  # Send the traffic key again, before the next data frame.
    RETRANSMIT = auto()  # The peer could not read what was sent, or nothing could be sent.


class _SendKey(NamedTuple):
    """The traffic key of outgoing frames, with the frame that offers it to the peer."""

    id: bytes
    cipher: _Aead
    prefix: bytes  # Of its frames, up to the nonce.
    offer_frame: bytes
    expires_at: float


class FrameCipher:
    """Encrypts and decrypts the frames of one peer."""

    def __init__(
        self,
        environment: Environment,
        keyring: Keyring,
        static: StaticCipher,
        peer_key: bytes,
        on_restored: Callable[[str], None],
    ) -> None:
        """`on_restored` gets the peer's id, before any frame is encrypted to a new incarnation."""
        self._on_restored = on_restored
        self._environment = environment
        self._keyring = keyring
        self._static = static
        self._peer_key = peer_key
        self._peer_id = get_node_id(peer_key)
        storage = environment.storage
        record = storage.get_record(RecordKind.PEER_PREKEY, self._peer_id)
        self._prekey = msgspec.msgpack.decode(record, type=wire.Prekey) if record else None
        self._other_version = storage.get_record(RecordKind.PEER_PROTOCOL, self._peer_id)
        self._send_key: _SendKey | None = None
        self._receive_keys: dict[bytes, tuple[AESGCM, bytes]] = {}  # With the prekey's id.
        self.features: frozenset[str] = frozenset()
        """What the peer announced, since this engine started."""

    @property
    def protocol_version(self) -> int | None:
        """The version that the peer was last heard to speak, if it was ever heard."""
        if self._prekey:
            return PROTOCOL_VERSION
        return int(self._other_version) if self._other_version else None

    def prepare_send_key(self) -> bytes | None:
        """Return the frame that offers the traffic key, or None if no key can be wrapped yet."""
        key, now = self._send_key, self._environment.clock.now
        if key and now < key.expires_at:
            return key.offer_frame
        if self._prekey is None:
            return None
        get_random_bytes = self._environment.get_random_bytes
        key_id, secret = get_random_bytes(8), get_random_bytes(_KEY_BYTES)
        prefix = self._static.get_prefix(FrameKind.DATA) + key_id
        wrapped_key = wrap_key(secret, self._prekey, prefix[2:])
        if wrapped_key is None:
            return None
        offer = codec.encode(wire.TrafficKeyOffer(key_id, self._prekey.id, wrapped_key))
        offer_frame = self._static.encrypt_frame(FrameKind.KEY, offer)
        self._send_key = _SendKey(
            key_id, AESGCM(secret), prefix, offer_frame, now + ROTATION_SECONDS
        )
        return offer_frame

    def encrypt_frame(self, plaintext: bytes) -> bytes:
        key = self._send_key
        assert key, "prepare_send_key has returned an offer"
        nonce = self._environment.get_random_bytes(12)
        return key.prefix + nonce + key.cipher.encrypt(nonce, plaintext, key.prefix)

    def decrypt_frame(self, frame: bytes) -> bytes | None:
        """Return a data frame's plaintext, or None if it is not authentic.

        Raises KeyError, whose argument is the key's id, if the frame's key is unknown.
        """
        cipher = self._receive_keys[frame[PEER_PREFIX_BYTES:_NONCE_START]][0]
        nonce, ciphertext = (
            frame[_NONCE_START:_CIPHERTEXT_START],
            memoryview(frame)[_CIPHERTEXT_START:],
        )
        try:
            return cipher.decrypt(nonce, ciphertext, frame[:_NONCE_START])
        except InvalidTag:
            return None

    def create_announcement(self, rejected_key_id: bytes = b"") -> bytes:
        """Return a key frame with this node's prekey. It requests the peer's if that is unknown."""
        announcement = wire.PrekeyAnnouncement(
            self._keyring.get_current(), rejected_key_id, self._prekey is None, list(wire.FEATURES)
        )
        return self._static.encrypt_frame(FrameKind.KEY, codec.encode(announcement))

    def receive_key_frame(self, frame: bytes) -> tuple[KeyAction, bytes]:
        """Apply a key frame. Return what to do, and the id of a key that had to be rejected."""
        item = codec.decode_static_key_item(self._static.decrypt_frame(frame))
        if isinstance(item, wire.TrafficKeyOffer):
            return self._receive_offer(item, frame[2:PEER_PREFIX_BYTES] + item.key_id)
        if not isinstance(item, wire.PrekeyAnnouncement):
            return KeyAction.NONE, b""
        self.features = frozenset(item.features)
        # A rejection names a fresh random id, so it is no replay, and its prekey is current.
        is_rejection = self._send_key is not None and item.rejected_key_id == self._send_key.id
        action = KeyAction.ANNOUNCE if item.requests_prekey else KeyAction.NONE
        if self.learn_prekey(item.prekey, force=is_rejection) or is_rejection:
            action |= KeyAction.OFFER | KeyAction.RETRANSMIT
        return action, b""

    def learn_prekey(self, prekey: wire.Prekey, *, force: bool = False) -> bool:
        """Adopt `prekey` if it is newer, or with `force` if it differs. Return whether it was."""
        known = self._prekey
        if known and (known == prekey or not (force or prekey.version > known.version)):
            return False
        if not verify_prekey(prekey, self._peer_key):
            return False
        self._prekey, self._send_key = prekey, None
        self._environment.storage.put_record(
            RecordKind.PEER_PREKEY, self._peer_id, codec.encode(prekey)
        )
        if prekey.incarnation != (known.incarnation if known else 0):
            self._on_restored(self._peer_id)
        return True

    def receive_other_version(self, frame: bytes) -> bool:
        """Note the version of an authentic frame of another protocol. Return whether that is new.

        Every version encrypts frames of kind 1 with the static key, so they identify the sender.
        """
        version = b"%d" % frame[0]
        if self._prekey or version == self._other_version or frame[1] != FrameKind.KEY:
            return False
        if self._static.decrypt_frame(frame) is None:
            return False
        self._other_version = version
        self._environment.storage.put_record(RecordKind.PEER_PROTOCOL, self._peer_id, version)
        return True

    def handle_timer(self) -> None:
        """Forget the traffic keys that expired, or whose prekey was deleted."""
        for key_id, (_, prekey_id) in list(self._receive_keys.items()):
            if not self._keyring.has_prekey(prekey_id):
                del self._receive_keys[key_id]
        if self._send_key and self._send_key.expires_at <= self._environment.clock.now:
            self._send_key = None

    def _receive_offer(
        self, offer: wire.TrafficKeyOffer, context: bytes
    ) -> tuple[KeyAction, bytes]:
        if offer.key_id in self._receive_keys:
            return KeyAction.NONE, b""
        secret = self._keyring.unwrap_key(offer.prekey_id, offer.wrapped_key, context)
        if secret is None or len(secret) != _KEY_BYTES:
            return KeyAction.ANNOUNCE, offer.key_id
        self._receive_keys[offer.key_id] = (AESGCM(secret), offer.prekey_id)
        if len(self._receive_keys) > _MAX_RECEIVE_KEYS:
            del self._receive_keys[next(iter(self._receive_keys))]
        # A new key usually means that the peer restarted, and so has lost this node's key.
        return KeyAction.OFFER | (KeyAction.NONE if self._prekey else KeyAction.ANNOUNCE), b""
