"""A request's files travel while they are being copied, and an offer alone delivers nothing."""

import random
from functools import partial

import pytest

from conduit.limits import MIB
from conduit.model.cards import Card, Method
from conduit.model.message import SendRequest
from conduit.protocol.wire import items as wire
from tests.simulation.files import remove_hashes
from tests.support.protocol_harness import list_unread

DATA = random.Random(0).randbytes(6 * MIB)


def create_request(attachments, to="desk@bob"):
    return SendRequest("desk", to, "work", b"{}", "large", attachments=attachments)


def offer_files(harness, node, attachments, to="desk@bob"):
    node.engine.offer_files(create_request(remove_hashes(attachments), to))
    harness.run_for(0.5)


def count_stored_bytes(node):
    return sum(map(len, node.files.contents.values()))


def test_files_travel_once_and_ahead_of_their_request(harness, ann, bob):
    attachments = ann.files.stage([DATA, b"small"])
    finish_copy = ann.files.begin_copy(attachments)
    offer_files(harness, ann, attachments)
    assert 2 * MIB < count_stored_bytes(bob) <= 3 * MIB
    assert not list_unread(bob)

    finish_copy(partial(ann.engine.send, create_request(attachments)))
    harness.run_for(0.5)
    assert bob.files.read_all(list_unread(bob)[0].envelope.attachments) == [DATA, b"small"]
    sent_frames = [frame for frame in harness.network.captured_frames if frame.sender is ann]
    assert sum(len(frame.data) for frame in sent_frames) < 1.02 * len(DATA)


@pytest.mark.parametrize("restarts", [False, True])
def test_files_that_no_request_claims_are_deleted(harness, ann, bob, restarts):
    offer_files(harness, ann, ann.files.stage([DATA]))
    assert count_stored_bytes(bob) == len(DATA)
    if restarts:
        bob.crash(0.1)
    harness.run_for(31)
    assert not bob.files.contents
    assert not ann.engine.has_unacknowledged_items


def test_request_with_other_content_replaces_an_abandoned_offer(harness, ann, bob):
    offer_files(harness, ann, ann.files.stage([DATA[::-1]]))
    ann.engine.send(create_request(ann.files.stage([DATA])))
    harness.run_for(31)
    assert list(bob.files.contents.values()) == [DATA]


def test_repeated_offer_leaves_the_files_of_the_stored_request(harness, ann, bob):
    attachments = ann.files.stage([b"kept"])
    ann.engine.send(create_request(attachments))
    harness.run_for()
    files = remove_hashes(attachments).files
    offer = wire.FileOffer("desk", "desk", "large", attachments.directory_name, files)
    harness.inject_items(ann, bob, offer)
    harness.run_for(31)
    assert bob.files.read_all(list_unread(bob)[0].envelope.attachments) == [b"kept"]


@pytest.mark.parametrize(
    "card", [Card("desk", allow=["other"]), Card("desk", methods={"other": Method()})]
)
def test_no_data_is_sent_for_a_call_that_the_card_refuses(harness, ann, bob, card):
    bob.engine.put_card(card)
    harness.run_for()
    offer_files(harness, ann, ann.files.stage([DATA]))
    assert not bob.files.contents


def test_offer_of_a_guest_is_ignored(harness, ann):
    guest = harness.add_node("guest", ann, is_guest=True)
    files = remove_hashes(guest.files.stage([DATA])).files
    harness.inject_items(guest, ann, wire.FileOffer("desk", "desk", "large", "0" * 32, files))
    harness.run_for()
    assert not ann.storage.get_records("download")
