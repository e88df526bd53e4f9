"""Attachments, and items that exceed a frame, travel in chunks and resume after a loss."""

import random

import pytest

from conduit.limits import MIB
from conduit.protocol.transport.uploads import TRANSFER_WINDOW_BYTES
from tests.support.protocol_harness import ProtocolHarness, list_unread

DATA = random.Random(0).randbytes(6 * MIB)


def count_sent_bytes(harness, node):
    return sum(len(frame.data) for frame in harness.network.captured_frames if frame.sender is node)


def count_stored_bytes(node):
    return sum(map(len, node.files.contents.values()))


def run_until_stored(harness, node, byte_count):
    for _ in range(2000):
        if count_stored_bytes(node) >= byte_count:
            return
        harness.run_for(0.001)
    pytest.fail(f"{node} stored fewer than {byte_count} bytes")


def test_files_arrive_in_both_directions_and_are_sent_once(harness, ann, bob):
    message = harness.send(ann, "desk@bob", attachments=ann.files.stage([DATA, b"", b"small"]))
    harness.run_for(2)
    [request] = list_unread(bob)
    assert bob.files.read_all(request.envelope.attachments) == [DATA, b"", b"small"]
    assert count_sent_bytes(harness, ann) < 1.02 * len(DATA)

    bob.engine.reply(request, b"null", None, bob.files.stage([DATA[:MIB]]))
    harness.run_for(2)
    assert ann.files.read_all(message.reply_attachments) == [DATA[:MIB]]


def test_no_file_data_is_sent_for_a_refused_request(harness, ann, bob):
    bob.engine.unregister_agent("desk")
    message = harness.send(ann, "desk@bob", attachments=ann.files.stage([DATA]))
    harness.run_for(2)
    assert message.error.code == "unknown_agent"
    assert count_sent_bytes(harness, ann) < 20_000


def test_transfer_stops_at_its_window_without_acks(harness, ann, bob):
    harness.send(ann, "desk@bob", attachments=ann.files.stage([DATA]))
    run_until_stored(harness, bob, MIB)
    harness.get_link(bob).blackhole_count = 1
    harness.run_for(0.1)
    assert count_sent_bytes(harness, ann) < count_stored_bytes(bob) + 1.3 * TRANSFER_WINDOW_BYTES


@pytest.mark.parametrize("restarted_name", ["ann", "bob"])
def test_transfer_resumes_after_a_crash(harness, ann, bob, restarted_name):
    harness.send(ann, "desk@bob", attachments=ann.files.stage([DATA]))
    run_until_stored(harness, bob, 4 * MIB)
    {"ann": ann, "bob": bob}[restarted_name].crash(0.1)
    harness.run_for(0.09)
    sent_bytes, missing_bytes = count_sent_bytes(harness, ann), len(DATA) - count_stored_bytes(bob)
    harness.run_for(10)
    assert bob.files.read_all(list_unread(bob)[0].envelope.attachments) == [DATA]
    assert count_sent_bytes(harness, ann) - sent_bytes < missing_bytes + MIB


@pytest.mark.parametrize("content", [b"altered!", b"short", None])
def test_damaged_file_fails_only_its_own_message(harness, ann, bob, content):
    attachments = ann.files.stage([b"original"])
    ann.files.delete(attachments.directory_name)
    if content:
        ann.files.write(attachments.directory_name, attachments.files[0], 0, content)
    damaged = harness.send(ann, "desk@bob", attachments=attachments)
    later = harness.send(ann, "desk@bob")
    harness.run_for(2)
    assert (damaged.error.code, later.state) == ("damaged_file", "delivered")
    assert not bob.files.contents


def test_full_disk_blocks_a_request_until_there_is_space(harness, ann, bob):
    bob.files.free_bytes = 0
    message = harness.send(ann, "desk@bob", attachments=ann.files.stage([b"data"]))
    harness.run_for(3)
    assert (message.state, message.error.code) == ("queued", "mailbox_full")
    bob.files.free_bytes = 2**40
    harness.run_for(2)
    assert message.state == "delivered"


def test_cancel_deletes_partial_files(harness, ann, bob):
    message = harness.send(ann, "desk@bob", attachments=ann.files.stage([DATA]))
    run_until_stored(harness, bob, MIB)
    ann.engine.cancel(message)
    harness.run_for(2)
    assert (message.error.code, bob.files.contents) == ("cancelled", {})


def test_large_params_and_result_survive_loss():
    harness = ProtocolHarness(max_frame=8192)
    ann = harness.add_node("ann")
    bob = harness.add_node("bob", ann)
    harness.network.loss_rate, payload = 0.05, b'"%s"' % DATA[:50_000].hex().encode()
    message = harness.send(ann, "desk@bob", payload)
    assert harness.scheduler.run_until(lambda: list_unread(bob), 120)
    bob.engine.reply(request := list_unread(bob)[0], bob.storage.get_params(request))
    assert harness.scheduler.run_until(lambda: message.state == "answered", 120)
    assert ann.storage.get_result(message) == payload


def test_request_with_the_longest_fields_fits_the_smallest_frames():
    harness = ProtocolHarness(max_frame=2048)
    ann = harness.add_node("ann")
    harness.add_node("bob", ann)
    fields = {"method": "🐟" * 256, "thread": "🌊" * 128, "reply_to": "🌙" * 128}
    message = harness.send(ann, "desk@bob", b"1" * 18, **fields)
    harness.run_for(2)
    assert message.state == "delivered"
