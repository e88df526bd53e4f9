"""Invitations, removed nodes and guests."""

import pytest
from msgspec.structs import replace
from nacl import bindings

from conduit import limits
from conduit.errors import ConduitError
from conduit.model.cards import Card
from conduit.model.message import ErrorInfo
from conduit.protocol.storage import RecordKind
from conduit.protocol.wire import codec, crypto
from conduit.protocol.wire import items as wire
from tests.support.protocol_harness import (
    create_request_batch,
    dump_storage,
    get_identity,
    list_member_names,
    list_unread,
)


def create_removal_update(*nodes):
    return wire.MembershipUpdate([], [wire.Removal(node.id, []) for node in nodes])


def test_code_is_single_use_expires_and_requires_its_secret(harness, ann):
    code, late_code = harness.invite(ann), harness.invite(ann)
    bob, eve = harness.add_node("bob"), harness.add_node("eve")
    assert harness.join(eve, replace(code, secret=bytes(16))) == "wrong_code"
    assert harness.join(bob, code) is None
    assert harness.join(eve, code) == "used_code"
    harness.run_for(limits.INVITATION_SECONDS)
    assert harness.join(eve, replace(late_code, expires=2**40)) == "expired_code"
    assert list_member_names(ann) == ["bob"]


def test_guest_code_cannot_be_edited_into_a_member_code(harness, ann):
    eve = harness.add_node("eve")
    code = replace(harness.invite(ann, is_guest=True), guest=False)
    eve.join(code, harness.get_link(eve), lambda _: None)
    harness.run_for(2)
    assert list_member_names(ann) == list_member_names(eve) == []


def test_removed_node_is_rejected_and_messages_to_it_fail(harness, ann, bob):
    cat = harness.add_node("cat", ann)
    harness.set_connected(bob, False)
    pending = harness.send(cat, "desk@bob")
    harness.remove(ann, bob)
    assert (pending.state, pending.error.code) == ("failed", "not_allowed")

    before = dump_storage(cat)
    harness.inject_items(bob, cat, create_request_batch(), create_removal_update(ann))
    for frame in harness.list_frames_to(cat):
        harness.deliver(cat, frame)
    assert dump_storage(cat) == before
    assert list_member_names(cat) == ["ann"]


def test_removed_node_returns_only_with_a_new_key(harness, ann, bob):
    old_id, old_frames = bob.id, harness.list_frames_to(ann)
    harness.remove(ann, bob)
    assert bob.id != old_id
    for frame in old_frames:  # Its first join request is among them.
        harness.deliver(ann, frame)
    assert list_member_names(ann) == []
    assert harness.join(bob, harness.invite(ann)) is None
    assert ann.engine.list_peer_ids() == [bob.id]


def test_send_in_the_step_of_this_nodes_removal_is_refused(harness, ann, bob):
    harness.deliver(bob, harness.create_data_frame(ann, bob, create_removal_update(bob)))
    with pytest.raises(ConduitError, match="no agent"):
        harness.send(bob, "desk@ann")


def test_removal_voids_later_pairings_and_expels_no_other_member(harness, ann, bob):
    cat = harness.add_node("cat", ann)
    cat_id = cat.id
    for node in (bob, cat):
        harness.set_connected(node, False)
    harness.remove(ann, bob)
    harness.set_connected(ann, False)
    harness.broker.queued_frames.clear()
    for node in (bob, cat):
        harness.set_connected(node, True)
    eve = harness.add_node("eve", bob)  # Neither bob nor cat knows of the removal.
    harness.run_for(12)
    assert list_member_names(cat) == ["ann", "bob", "eve"]

    harness.set_connected(bob, False)
    removals = list(ann.engine._membership.removals.values())
    harness.inject_items(ann, eve, wire.MembershipUpdate([], removals))
    harness.run_for(12)
    assert (cat.id, list_member_names(cat), list_member_names(eve)) == (cat_id, ["ann"], [])
    harness.set_connected(ann, True)
    harness.inject_items(eve, ann, create_request_batch())
    assert (list_member_names(ann), list_unread(ann)) == (["cat"], [])

    assert harness.join(eve, harness.invite(ann)) is None
    assert list_member_names(cat) == ["ann", "eve"]


def test_member_cannot_pair_a_key_that_yields_no_shared_key(harness, ann, bob, monkeypatch):
    order_two_point = bytes.fromhex("ec" + "ff" * 30 + "7f")
    key = bindings.crypto_core_ed25519_add(crypto.Identity(bytes(32)).public_key, order_two_point)
    # The owner of such a key gets a valid signature in one attempt of two.
    monkeypatch.setattr("conduit.protocol.membership.records.verify_signature", lambda *_: True)
    joiner = wire.Attestation(key, "odd", get_identity(bob).public_key, 0.0, b"")
    pairing = wire.Pairing(bob.engine._membership.create_attestation(key, "bob"), joiner)
    harness.inject_items(bob, ann, wire.MembershipUpdate([pairing], []))
    assert list_member_names(ann) == ["bob"]


@pytest.fixture
def guest(harness, ann, bob):
    ann.engine.put_card(Card("vault"))
    return harness.add_node("guest", ann, is_guest=True)


def test_guest_sees_and_reaches_only_its_agents(harness, ann, bob, guest):
    addresses = {entry.address for entry in guest.engine.list_directory() if entry.node}
    assert addresses == {"desk@ann"}
    assert guest.id not in bob.engine.list_peer_ids()

    frame_count = len(harness.list_frames_to(bob))
    harness.inject_items(
        guest,
        ann,
        create_request_batch("1", recipient="vault"),
        create_request_batch("2", sender="boss@hermes"),
        create_request_batch("3"),
        wire.Forward(bob.id, 0, True, 0, bytes(5000)),
        wire.SyncSummary([], {}),
    )
    assert [message.envelope.id for message in list_unread(ann)] == ["3"]
    assert not list_unread(ann, "vault")
    assert all(len(frame) < 5000 for frame in harness.list_frames_to(bob)[frame_count:])
    assert guest.storage.get_records(RecordKind.PROFILE).keys() == {guest.id, ann.id}


def test_only_members_receive_the_addresses_for_direct_paths(harness, ann, bob, guest):
    ann.engine.set_profile_entry("direct", b"addresses of ann")
    guest.engine.set_profile_entry("direct", b"addresses of the guest")
    harness.run_for(2)
    assert bob.engine.get_profile_entry(ann.id, "direct") == b"addresses of ann"
    assert guest.engine.get_profile_entry(ann.id, "direct") is None
    assert ann.engine.get_profile_entry(guest.id, "direct") is None


def test_guest_changes_neither_the_team_nor_other_nodes_messages(harness, ann, bob, guest):
    harness.set_connected(bob, False)
    envelope = harness.send(ann, "desk@bob").envelope
    harness.run_for()
    before = dump_storage(ann)
    report = wire.StatusReport("desk", envelope.id, envelope.digest, 1, 9, [("answered", 0)], b"1")
    harness.inject_items(
        guest,
        ann,
        create_removal_update(ann, bob),
        wire.ReportBatch([report]),
        wire.RequestNack("desk", envelope.id, ErrorInfo("mailbox_full", "Full.")),
        wire.SyncSummary([], {ann.id: 2**61}),
        guest.engine._profiles.own.create_update(guest.id, 0),
    )
    assert dump_storage(ann) == before


def test_host_cannot_send_to_its_guest_or_publish_a_bridge(harness, ann, guest):
    ann.engine.put_card(Card("bot@hermes"))
    assert harness.join(guest, ann.engine.create_invitation("", [], ["bot@hermes"])) is None
    harness.inject_items(ann, guest, create_request_batch())
    assert not list_unread(guest)
    assert not guest.engine.is_namespace("hermes")


def test_guest_that_became_a_member_is_no_guest_after_removal(harness, ann, bob, guest):
    assert harness.join(guest, harness.invite(bob)) is None
    assert list_member_names(ann) == ["bob", "guest"]
    harness.set_connected(guest, False)
    harness.remove(bob, guest)
    harness.inject_items(guest, ann, create_request_batch())
    assert not list_unread(ann)


def test_host_cannot_claim_that_its_guests_team_removed_it(harness, ann, guest):
    harness.add_node("friend", guest)
    attempt = guest.engine.begin_join(harness.invite(ann, is_guest=True), "guest")
    response = wire.JoinResponse(attempt.request.attempt, "", error=ErrorInfo("removed", "Reset."))
    harness.deliver(guest, harness.encrypt_static_frame(ann, guest, codec.encode(response)))
    harness.run_for()
    assert attempt.response == response
    assert list_member_names(guest) == ["friend"]


def test_replayed_revocation_does_not_end_a_new_invitation(harness, ann, guest):
    harness.remove(ann, guest)
    old_frames = harness.list_frames_to(guest)
    assert ann.id not in guest.engine.list_peer_ids()
    assert harness.join(guest, harness.invite(ann, is_guest=True)) is None
    for frame in old_frames:
        harness.deliver(guest, frame)
    assert ann.id in guest.engine.list_peer_ids()


def test_reply_in_the_step_of_a_removal_leaves_no_report_pending(harness, ann, bob):
    list_jobs = harness.serve(bob)
    harness.send(ann, "bot@bob")
    harness.run_for()
    [job] = list_jobs()
    removal = wire.MembershipUpdate([], [wire.Removal(bob.id, [])])
    bob.engine.receive_frame(
        harness.get_link(bob).transports[bob], harness.create_data_frame(ann, bob, removal)
    )
    bob.engine.reply(job, b"null")
    harness.run_for(2)
    assert not bob.engine.list_peer_ids()
    assert not bob.storage.get_message(job.row_id).pending_item
