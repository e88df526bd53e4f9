"""A peer written from docs/protocol.md, with none of conduit's code. This pins the wire format."""

import base64
import os
from hashlib import blake2b

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import json, msgpack
from nacl import bindings as sodium

from tests.support.protocol_harness import list_member_names, list_unread

KEY_FRAME, HANDSHAKE_FRAME, DATA_FRAME = 1, 2, 3
REQUEST_BATCH, REPORT_BATCH, REPORT_ACK, SYNC_SUMMARY, PROFILE_UPDATE = 1, 2, 3, 14, 16
JOIN_REQUEST, JOIN_RESPONSE, PREKEY_ANNOUNCEMENT, TRAFFIC_KEY_OFFER = 17, 18, 21, 22
BOOT_ID = 7
SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def compute_hash(data, size):
    return blake2b(data, digest_size=size).digest()


def get_profile_signature_input(version, entries):
    hashes = sorted(compute_hash(msgpack.encode(entry), 32) for entry in entries.items())
    return b"conduit profile 2" + version.to_bytes(8) + compute_hash(b"".join(hashes), 64)


class ReferencePeer:
    def __init__(self, harness, node, code):
        self._harness, self._node = harness, node
        data = base64.b32decode(code.removeprefix("conduit1").upper(), padded=False)
        assert compute_hash(data[:-4], 4) == data[-4:]
        self.peer_key, self.secret, _, _, _, _, version, *_ = msgpack.decode(data[:-4])
        assert version == 2
        self.key, self._private_key = sodium.crypto_sign_keypair()
        self.id = compute_hash(self.key, 16).hex()
        role = "client" if self.key < self.peer_key else "server"
        self._receive_key, self._send_key = getattr(sodium, f"crypto_kx_{role}_session_keys")(
            sodium.crypto_sign_ed25519_pk_to_curve25519(self.key),
            sodium.crypto_sign_ed25519_sk_to_curve25519(self._private_key),
            sodium.crypto_sign_ed25519_pk_to_curve25519(self.peer_key),
        )
        self._prekey_parts = (
            mlkem.MLKEM768PrivateKey.generate(),
            x25519.X25519PrivateKey.generate(),
        )
        self._traffic_key_id, self._traffic_key = os.urandom(8), os.urandom(32)
        self._peer_traffic_keys = {}
        self.last_header = None

    def sign(self, data):
        return sodium.crypto_sign(data, self._private_key)[:64]

    def join(self):
        """Return the attestation, and the items that the node sends in response."""
        terms = [self.key, "far", self.peer_key, self._node.get_unix_time()]
        attestation = [*terms, self.sign(b"conduit vow 1" + msgpack.encode(terms))]
        request = [JOIN_REQUEST, self.secret, 5, "far", attestation, {}, False]
        return attestation, self.send_static(HANDSHAKE_FRAME, request)

    def exchange_keys(self, peer_prekey):
        prekey_id, _, public_key, signature, *_ = peer_prekey
        signed = b"conduit prekey 2" + msgpack.encode(peer_prekey[:3])
        sodium.crypto_sign_open(signature + signed, self.peer_key)
        hybrid_key = hpke.MLKEM768X25519PublicKey(
            mlkem.MLKEM768PublicKey.from_public_bytes(public_key[:1184]),
            x25519.X25519PublicKey.from_public_bytes(public_key[1184:]),
        )
        info = self._get_prefix(DATA_FRAME)[2:] + self._traffic_key_id
        wrapped_key = SUITE.encrypt(self._traffic_key, hybrid_key, info)
        self.send_static(
            KEY_FRAME, [TRAFFIC_KEY_OFFER, self._traffic_key_id, prekey_id, wrapped_key]
        )

        own_key = b"".join(part.public_key().public_bytes_raw() for part in self._prekey_parts)
        terms = [b"prekey-1", 1, own_key]
        prekey = [*terms, self.sign(b"conduit prekey 2" + msgpack.encode(terms))]
        self.send_static(KEY_FRAME, [PREKEY_ANNOUNCEMENT, prekey, b"", False, ["future"]])

    def send_static(self, kind, item, version=2):
        prefix, nonce = self._get_prefix(kind, version), os.urandom(24)
        encrypt = sodium.crypto_aead_xchacha20poly1305_ietf_encrypt
        return self._exchange(
            prefix + nonce + encrypt(msgpack.encode(item), prefix, nonce, self._send_key)
        )

    def send_items(self, *items):
        times = [self._harness.scheduler.now, self._node.get_unix_time()]
        header = [BOOT_ID, *times, *self.last_header[:2], b"", False, False]
        prefix, nonce = self._get_prefix(DATA_FRAME) + self._traffic_key_id, os.urandom(12)
        plaintext = msgpack.encode([header, items])
        return self._exchange(
            prefix + nonce + AESGCM(self._traffic_key).encrypt(nonce, plaintext, prefix)
        )

    def _get_prefix(self, kind, version=2):
        sender = self.key if kind == HANDSHAKE_FRAME else bytes.fromhex(self.id)
        return bytes([version, kind]) + compute_hash(self.peer_key, 16) + sender

    def _exchange(self, frame):
        """Send a frame, and return the fields of the items that come back, by tag."""
        frame_count = len(self._harness.list_frames_to(self))
        self._harness.deliver(self._node, frame)
        self._harness.run_for(0.05)
        frames = self._harness.list_frames_to(self)[frame_count:]
        return {item[0]: item[1:] for frame in frames for item in self._decrypt(frame)}

    def _decrypt(self, frame):
        assert frame[0] == 2
        if frame[1] == DATA_FRAME:
            key = self._peer_traffic_keys[frame[34:42]]
            self.last_header, items = msgpack.decode(
                key.decrypt(frame[42:54], frame[54:], frame[:42])
            )
            return items
        start = 34 if frame[1] == KEY_FRAME else 50
        prefix, nonce, ciphertext = frame[:start], frame[start : start + 24], frame[start + 24 :]
        decrypt = sodium.crypto_aead_xchacha20poly1305_ietf_decrypt
        item = msgpack.decode(decrypt(ciphertext, prefix, nonce, self._receive_key))
        if item[0] == TRAFFIC_KEY_OFFER:
            _, key_id, _, wrapped_key = item
            private_key = hpke.MLKEM768X25519PrivateKey(*self._prekey_parts)
            secret = SUITE.decrypt(wrapped_key, private_key, prefix[2:] + key_id)
            self._peer_traffic_keys[key_id] = AESGCM(secret)
        return [item]


def test_reference_peer_joins_asks_and_answers(harness, ann):
    far = ReferencePeer(harness, ann, str(harness.invite(ann)))
    attestation, received = far.join()
    attempt, name, pairing, error, *_ = received[JOIN_RESPONSE]
    assert (attempt, name, pairing[1][:5], error) == (5, "ann", attestation, None)
    assert list_member_names(ann) == ["far"]
    far.exchange_keys(received[PREKEY_ANNOUNCEMENT][0])

    entries = {"card/echo": b'{"name": "echo"}', "routes": b'{"brokers": ["broker"]}'}
    signature = far.sign(get_profile_signature_input(1, entries))
    update = [PROFILE_UPDATE, far.id, 1, 0, entries, signature]
    received = far.send_items(update, [SYNC_SUMMARY, [], {}])
    _, version, base_version, entries, signature = received[PROFILE_UPDATE]
    sodium.crypto_sign_open(signature + get_profile_signature_input(version, entries), far.peer_key)
    assert (base_version, json.decode(entries["card/desk"])["name"]) == (0, "desk")
    assert ann.engine.is_node_online(far.id)
    versions = dict(sorted({ann.id: version, far.id: 1}.items()))
    record_id = compute_hash(msgpack.encode([part[:5] for part in pairing]), 10).hex()
    summary = [SYNC_SUMMARY, [record_id], versions]
    assert far.last_header[5] == compute_hash(msgpack.encode(summary), 8)

    request = ["hello", 9, "work", b"[1]", ann.get_unix_time(), BOOT_ID, 1]
    [[report]] = far.send_items([REQUEST_BATCH, "echo", "desk", "", [request]])[REPORT_BATCH]
    sender, request_id, digest, row_id, revision, history, *_ = report
    assert (sender, request_id, digest, history[-1][0]) == ("echo", "hello", 9, "delivered")
    far.send_items([REPORT_ACK, [[row_id, revision, digest]]])
    [record] = list_unread(ann)
    assert (ann.storage.get_params(record), record.pending_item) == (b"[1]", 0)

    message = harness.send(ann, "echo@far", b"[2]")
    sender, recipient, _, [[request_id, digest, method, params, *_]] = far.send_items()[
        REQUEST_BATCH
    ]
    assert (sender, recipient, method, params) == ("desk", "echo", "work", b"[2]")
    report = [sender, request_id, digest, 4, 1, [["answered", ann.get_unix_time()]], params]
    assert far.send_items([REPORT_BATCH, [report]])[REPORT_ACK] == [[[4, 1, digest]]]
    assert (message.state, ann.storage.get_result(message)) == ("answered", b"[2]")


def test_unknown_items_and_appended_fields_are_skipped(harness, ann):
    far = ReferencePeer(harness, ann, str(harness.invite(ann)))
    far.exchange_keys(far.join()[1][PREKEY_ANNOUNCEMENT][0])
    request = [
        "hello",
        9,
        "work",
        b"[1]",
        ann.get_unix_time(),
        BOOT_ID,
        1,
        False,
        False,
        None,
        "new",
    ]
    far.send_items(
        [999, "an item of a later release"],
        [REPORT_ACK, "a malformed item"],
        [REQUEST_BATCH, "echo", "desk", "", [request], "a field of a later release"],
    )
    assert [record.envelope.id for record in list_unread(ann)] == ["hello"]


def test_messages_for_a_protocol_1_peer_wait_until_it_is_upgraded(harness, ann):
    far = ReferencePeer(harness, ann, str(harness.invite(ann)))
    prekey = far.join()[1][PREKEY_ANNOUNCEMENT][0]
    assert ann.engine.get_peer_status(far.id).protocol_version is None

    old_request = [1, "echo", "hello", 9, "desk", "work", b"[1]", ann.get_unix_time(), BOOT_ID, 1]
    far.send_static(KEY_FRAME, [[BOOT_ID, 0, 0, 0, 0, b"", True, False], [old_request]], version=1)
    ann.shut_down(0)
    harness.run_for()
    assert ann.engine.get_peer_status(far.id).protocol_version == 1
    assert not ann.engine.is_node_online(far.id)
    assert not list_unread(ann)

    far.exchange_keys(prekey)
    far.send_items()
    assert ann.engine.get_peer_status(far.id).protocol_version == 2
    assert ann.engine.is_node_online(far.id)
