"""Deleting a prekey makes recorded frames unreadable, and loses no message."""

from contextlib import suppress
from unittest.mock import patch

import msgspec
import pytest
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from conduit.protocol.storage import RecordKind
from conduit.protocol.wire import codec, key_exchange
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.crypto import FrameKind, Identity
from conduit.protocol.wire.keyring import GRACE_SECONDS, ROTATION_SECONDS, Keyring
from tests.support.protocol_harness import create_request_batch, list_unread

REQUEST, REPLY = b'"the request text"', b'"the reply text"'
MONTH_SECONDS = 31 * 86_400
SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def decrypt_with_stored_keys(harness, *nodes):
    """Return all the plaintext that two nodes' stores and prekey files yield from the frames."""
    identities = [Identity(node.storage.get_record(RecordKind.IDENTITY, "seed")) for node in nodes]
    static_ciphers = [
        own.create_cipher(peer.public_key, bytes) for own, peer in (identities, identities[::-1])
    ]
    prekeys = [
        hpke.MLKEM768X25519PrivateKey(
            mlkem.MLKEM768PrivateKey.from_seed_bytes(seed[:64]),
            x25519.X25519PrivateKey.from_private_bytes(seed[64:]),
        )
        for node in nodes
        for _, _, seed, *_ in msgspec.msgpack.decode(node.prekeys.data)
    ]
    traffic_keys, plaintexts = set(), []
    for frame in (captured.data for captured in harness.network.captured_frames):
        for plaintext in filter(None, (cipher.decrypt_frame(frame) for cipher in static_ciphers)):
            plaintexts.append(plaintext)
            offer = codec.decode_static_key_item(plaintext)
            for prekey in prekeys if isinstance(offer, wire.TrafficKeyOffer) else ():
                with suppress(InvalidTag):
                    info = frame[2:34] + offer.key_id
                    traffic_keys.add(SUITE.decrypt(offer.wrapped_key, prekey, info))
        for key in traffic_keys:
            with suppress(InvalidTag):
                plaintexts.append(AESGCM(key).decrypt(frame[42:54], frame[54:], frame[:42]))
    return b"".join(plaintexts)


def exchange_message(harness, sender, recipient, timeout=1):
    message = harness.send(sender, f"desk@{recipient.name}", REQUEST)
    assert harness.scheduler.run_until(lambda: message.state == "delivered", timeout)
    recipient.engine.reply(list_unread(recipient)[0], REPLY)
    assert harness.scheduler.run_until(lambda: message.state == "answered", timeout)


def skip_time(harness, seconds, *nodes):
    """Suspend `nodes` for `seconds`, which spares simulating their keepalives."""
    for node in nodes:
        node.suspend(seconds)
    harness.run_for(seconds + 2)


def test_recorded_frames_open_only_until_the_prekey_is_deleted(harness, ann, bob):
    exchange_message(harness, ann, bob)
    first_seeds = [msgspec.msgpack.decode(node.prekeys.data)[0][2] for node in (ann, bob)]
    for seconds in (0, ROTATION_SECONDS, GRACE_SECONDS - 10):
        skip_time(harness, seconds, ann, bob)
        plaintext = decrypt_with_stored_keys(harness, ann, bob)
        assert REQUEST in plaintext and REPLY in plaintext

    harness.run_for(10)
    plaintext = decrypt_with_stored_keys(harness, ann, bob)
    assert b"bob" in plaintext  # The join request is under the static key.
    assert REQUEST not in plaintext and REPLY not in plaintext
    for node, seed in zip((ann, bob), first_seeds, strict=True):
        assert seed[:32] not in node.prekeys.data + node.database.serialize()
    exchange_message(harness, ann, bob)


def test_running_node_forgets_the_traffic_keys_of_a_deleted_prekey(harness, ann, bob):
    frames = [harness.create_data_frame(ann, bob, create_request_batch(name)) for name in "ab"]
    skip_time(harness, ROTATION_SECONDS, ann, bob)
    harness.deliver(bob, frames[0])
    skip_time(harness, GRACE_SECONDS, ann, bob)
    harness.deliver(bob, frames[1])
    assert [record.envelope.id for record in list_unread(bob)] == ["a"]


def test_no_private_prekey_is_in_the_store(harness, ann, bob):
    exchange_message(harness, ann, bob)
    [[_, _, seed, *_]] = msgspec.msgpack.decode(bob.prekeys.data)
    assert not any(seed[start : start + 32] in bob.database.serialize() for start in (0, 32, 64))


def test_frames_that_a_broker_held_open_within_the_grace_period(harness, ann, bob):
    bob.shut_down(MONTH_SECONDS)
    harness.run_for()
    harness.send(ann, "desk@bob", REQUEST)
    harness.run_for()
    ann.shut_down(2 * MONTH_SECONDS)
    harness.run_for(MONTH_SECONDS + 1)
    assert len(list_unread(bob)) == 1


def test_a_held_key_offer_is_repeated_in_case_the_peer_consumed_it(harness, ann, bob):
    bob.shut_down(60)
    harness.run_for()
    harness.send(ann, "desk@bob", REQUEST, sender="first")
    harness.run_for(30)
    harness.broker.queued_frames.clear()  # As if `bob` had taken them while it stopped.
    second = harness.send(ann, "desk@bob", REQUEST)
    harness.run_for()
    ann.shut_down(MONTH_SECONDS)
    harness.run_for(60)
    assert [message.envelope.id for message in list_unread(bob)] == [second.envelope.id]


def test_sender_that_was_absent_for_a_month_encrypts_again(harness, ann, bob):
    old_prekey_id = bob.engine._keyring.get_current().id
    ann.shut_down(MONTH_SECONDS)
    for seconds in (ROTATION_SECONDS, MONTH_SECONDS - ROTATION_SECONDS - 4):
        skip_time(harness, seconds, bob)
    harness.run_for(0.001)
    assert not bob.engine._keyring.has_prekey(old_prekey_id)
    exchange_message(harness, ann, bob)


@pytest.mark.parametrize("prekey_data", [None, b"", b"\xc1 damaged"])
@pytest.mark.parametrize("clock_step", [0, -MONTH_SECONDS])
def test_home_restored_without_its_prekeys_loses_nothing(
    harness, ann, bob, prekey_data, clock_step
):
    bob.shut_down(5)
    bob.prekeys.data, bob.clock_skew = prekey_data, clock_step
    harness.run_for()
    exchange_message(harness, ann, bob, timeout=8)
    exchange_message(harness, bob, ann)


def test_request_waits_for_a_prekey_and_never_uses_the_static_key(harness, ann, bob):
    harness.set_connected(bob, False)
    ann.storage.put_record(RecordKind.PEER_PREKEY, bob.id, None)
    ann.shut_down(0)
    harness.run_for()
    start_time, message = harness.scheduler.now, harness.send(ann, "desk@bob", REQUEST)
    harness.run_for(30)
    frames = [frame.data for frame in harness.network.captured_frames if frame.time >= start_time]
    cipher = harness.create_static_cipher(bob, ann)
    items = [codec.decode_static_key_item(cipher.decrypt_frame(frame)) for frame in frames]
    assert {type(item) for item in items} == {wire.PrekeyAnnouncement}
    assert (message.state, message.transmitted) == ("queued", False)

    harness.set_connected(bob, True)
    harness.run_for(5)
    assert message.state == "delivered"


def test_items_under_the_static_key_are_ignored(harness, ann, bob):
    batch = create_request_batch()
    for plaintext in (batch, (harness.create_header(ann, bob), [batch])):
        for kind in FrameKind:
            harness.deliver(
                bob, harness.encrypt_static_frame(ann, bob, codec.encode(plaintext), kind)
            )
    assert not list_unread(bob)


def test_prekey_without_the_peers_signature_is_not_used(harness, ann, bob):
    eve = harness.add_node("eve")
    forged = msgspec.structs.replace(eve.engine._keyring.get_current(), version=2**60)
    announcement = codec.encode(wire.PrekeyAnnouncement(forged, b"", False, []))
    before = ann.storage.get_record(RecordKind.PEER_PREKEY, bob.id)
    harness.deliver(ann, harness.encrypt_static_frame(bob, ann, announcement, FrameKind.KEY))
    assert ann.storage.get_record(RecordKind.PEER_PREKEY, bob.id) == before


def test_hpke_runs_for_each_key_and_not_for_each_frame(harness, ann, bob):
    with (
        patch.object(key_exchange, "wrap_key", wraps=key_exchange.wrap_key) as wrap_key,
        patch.object(
            Keyring, "unwrap_key", autospec=True, side_effect=Keyring.unwrap_key
        ) as unwrap,
    ):
        for _ in range(50):
            exchange_message(harness, ann, bob)
        assert (wrap_key.call_count, unwrap.call_count) == (0, 0)
        skip_time(harness, ROTATION_SECONDS, ann, bob)
        exchange_message(harness, ann, bob)
        assert 2 <= wrap_key.call_count <= 4 and 2 <= unwrap.call_count <= 4
