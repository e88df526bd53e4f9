"""A broker can delay or drop frames. Nothing else that it does with them has an effect."""

import random

import pytest

from conduit.model import states
from conduit.model.cards import Card
from conduit.model.message import ErrorInfo
from conduit.protocol.events import ProgressReported
from conduit.protocol.wire import codec
from conduit.protocol.wire import items as wire
from conduit.protocol.wire.crypto import FrameKind
from tests.support.protocol_harness import (
    EventRecorder,
    create_request_batch,
    dump_storage,
    list_member_names,
    list_states,
    list_unread,
)


@pytest.fixture
def traffic(harness, ann, bob):
    """Messages in each state, with attachments, a fragmented item and a progress line."""
    recorder = EventRecorder(ann)
    harness.send(ann, "desk@bob", b'"the password"', attachments=ann.files.stage([b"the plans"]))
    harness.send(ann, "desk@bob", b'"%s"' % (b"x" * 200_000))
    cancelled = harness.send(ann, "desk@bob")
    harness.send(ann, "desk@bob", ttl=0.5)
    harness.send(ann, "desk@bob")
    harness.run_for()
    bob.engine.send_progress(list_unread(bob)[0], "half way")
    harness.run_for()
    bob.engine.reply(list_unread(bob)[0], b'"the answer"')
    ann.engine.cancel(cancelled)
    harness.run_for(2)
    assert list_states(ann) == ["answered", "delivered", "cancelled", "expired", "delivered"]
    assert [event.text for event in recorder.list_events(ProgressReported)] == ["half way"]


def test_frames_reveal_no_name_text_or_card(harness, ann, bob, traffic):
    bob.engine.put_card(Card("research", "knows the tides"))
    harness.run_for()
    assert ann.engine.resolve_address("research").card.description == "knows the tides"
    captured = b"".join(frame.data for frame in harness.network.captured_frames)
    for word in (b"desk", b"password", b"plans", b"answer", b"research", b"tides", b"xxxxx"):
        assert word not in captured


@pytest.mark.parametrize("should_restart", [False, True])
@pytest.mark.parametrize("order", [list, reversed])
def test_replaying_every_frame_changes_nothing(harness, ann, bob, traffic, order, should_restart):
    for node in (ann, bob) if should_restart else ():
        node.shut_down(0)
        harness.run_for(2)
    recorder = EventRecorder(ann)
    before = dump_storage(ann), dump_storage(bob), ann.engine._monitor.revision
    for node in (ann, bob):
        for frame in order(harness.list_frames_to(node)):
            harness.deliver(node, frame)
            harness.run_for(0.01)
    harness.run_for(3)

    assert (dump_storage(ann), dump_storage(bob), ann.engine._monitor.revision) == before
    assert not recorder.list_events(ProgressReported)


def test_replayed_frames_do_not_keep_a_peer_online(harness, ann, bob, traffic):
    harness.set_connected(bob, False)
    for _ in range(30):
        for frame in harness.list_frames_to(ann):
            harness.deliver(ann, frame)
        harness.run_for(2)
    assert not ann.engine.is_node_online(bob.id)


def iter_tampered(frame):
    indexes = {*range(80), *random.Random(0).sample(range(len(frame)), 10), len(frame) - 1}
    for index in sorted(indexes):
        yield frame[:index]
        yield frame[:index] + bytes([frame[index] ^ 1]) + frame[index + 1 :]
    yield frame + b"\0"
    for kind in set(FrameKind) - {frame[1]}:
        yield frame[:1] + bytes([kind]) + frame[2:]


def intercept_frame(harness, node, action, kind=FrameKind.DATA):
    """Return the frame that `action` sends to `node`, without delivering it."""
    harness.run_for()
    link, frame_count = harness.get_link(node), len(harness.list_frames_to(node))
    link.blackhole_count = 1
    action()
    harness.run_for(0.01)
    link.blackhole_count = 0
    return next(frame for frame in harness.list_frames_to(node)[frame_count:] if frame[1] == kind)


def assert_ignored(harness, node, frames):
    """The node stores nothing. Its only response is its public prekey, for an unknown key id."""
    before, frame_count = dump_storage(node), len(harness.network.captured_frames)
    for frame in frames:
        harness.deliver(node, frame)
    harness.run_for(0.002)
    assert dump_storage(node) == before
    responses = [f.data for f in harness.network.captured_frames[frame_count:] if f.sender is node]
    assert [frame[1] for frame in responses] in ([], [FrameKind.KEY])


def test_altered_or_truncated_request_is_ignored(harness, ann, bob):
    frame = intercept_frame(harness, bob, lambda: harness.send(ann, "desk@bob"))
    assert_ignored(harness, bob, iter_tampered(frame))
    harness.deliver(bob, frame)
    assert len(list_unread(bob)) == 1


def test_reflected_or_misdelivered_request_is_ignored(harness, ann, bob):
    cat = harness.add_node("cat", ann)
    frame = intercept_frame(harness, bob, lambda: harness.send(ann, "desk@bob"))
    swapped = frame[:2] + frame[18:34] + frame[2:18] + frame[34:]
    readdressed = frame[:2] + bytes.fromhex(cat.id) + frame[18:]
    assert_ignored(harness, ann, [frame, swapped])
    assert_ignored(harness, cat, [frame, readdressed])


@pytest.mark.parametrize("is_member", [False, True])
def test_forged_request_is_ignored(harness, ann, bob, is_member):
    eve = harness.add_node("eve", ann if is_member else None)
    harness.run_for()
    batch = create_request_batch()
    plaintext = codec.encode((harness.create_header(ann, bob), [batch]))
    frame = harness.encrypt_data_frame(eve, bob, plaintext)
    forged_frames = [
        frame[:18] + bytes.fromhex(ann.id) + frame[34:],
        harness.encrypt_static_frame(eve, bob, codec.encode(batch)),
    ]
    assert_ignored(harness, bob, forged_frames)
    harness.deliver(bob, harness.encrypt_data_frame(ann, bob, plaintext))
    assert len(list_unread(bob)) == 1


def test_altered_join_request_or_response_is_ignored(harness, ann):
    cat = harness.add_node("cat")
    attempt = cat.engine.begin_join(harness.invite(ann), "cat")
    transport, kind = harness.get_link(cat).transports[cat], FrameKind.HANDSHAKE
    request = intercept_frame(harness, ann, lambda: cat.engine.send_join_request(transport), kind)
    assert_ignored(harness, ann, iter_tampered(request))
    assert_ignored(harness, cat, [request])

    response = intercept_frame(harness, cat, lambda: harness.deliver(ann, request), kind)
    plaintext = codec.encode(wire.JoinResponse(attempt.request.attempt, "eve"))
    forged = harness.encrypt_static_frame(harness.add_node("eve"), cat, plaintext)
    assert_ignored(harness, cat, [*iter_tampered(response), forged])
    harness.deliver(cat, response)
    assert list_member_names(cat) == ["ann"]


def test_stale_report_does_not_undo_a_newer_one(harness, ann, bob):
    message = harness.send(ann, "desk@bob")
    harness.run_for()
    old_frames = harness.list_frames_to(ann)
    bob.engine.transition_to(
        list_unread(bob)[0], states.DELIVERED, ErrorInfo("turn_budget", "Held.")
    )
    harness.run_for()
    for frame in old_frames:
        harness.deliver(ann, frame)
    assert message.error.code == "turn_budget"


def test_repeated_unconfirmed_report_is_one_outcome(harness, ann, bob):
    message = harness.send(ann, "desk@bob")
    harness.run_for()
    bob.engine.reply(list_unread(bob)[0], b"null", ErrorInfo(states.UNCONFIRMED, "Unknown."))
    harness.run_for()
    for frame in harness.list_frames_to(ann):
        harness.deliver(ann, frame)
    assert [state for state, _ in message.history] == ["queued", "delivered", "read", "failed"]
