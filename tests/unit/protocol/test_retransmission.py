"""An item is sent again until it is acknowledged, with a timeout that doubles."""

import math

import pytest

from conduit import limits
from conduit.protocol.transport.window import RetransmitTimer
from tests.support.protocol_harness import list_unread

PARAMS = b'"%s"' % (b"x" * 3000)  # Larger than any key frame.


def test_timeout_doubles_up_to_16_seconds():
    timer, timeouts = RetransmitTimer(), []
    for _ in range(6):
        timeouts.append(timer.get_deadline([100.0], 0.0, 100.0) - 100.0)
        timer.record_retransmit(100.0)
    assert timeouts == [1, 2, 4, 8, 16, 16]


def test_timeout_is_at_least_three_round_trips():
    assert RetransmitTimer().get_deadline([100.0], 2.0, 100.0) == 106.0


def test_backoff_resets_when_nothing_is_in_flight():
    timer = RetransmitTimer()
    timer.record_retransmit(100.0)
    assert timer.get_deadline([], 0.0, 100.0) == math.inf
    assert timer.get_deadline([100.0], 0.0, 100.0) == 101.0


def test_ack_restarts_the_timeout_only_of_items_sent_no_earlier():
    timer = RetransmitTimer()
    timer.record_ack(sent_at=100.0, now=100.9)
    assert timer.get_deadline([100.0], 0.0, 100.9) == 101.9
    assert timer.get_deadline([99.5, 100.0], 0.0, 100.9) == 100.5


def test_acknowledged_request_is_sent_once(harness, ann, bob):
    start_time = harness.scheduler.now
    harness.send(ann, "desk@bob", PARAMS)
    harness.run_for(60)
    assert harness.count_frames(ann, start_time, len(PARAMS)) == 1


def test_lost_request_is_retransmitted_after_one_second(harness, ann, bob):
    harness.get_link(bob).blackhole_count = 1
    message = harness.send(ann, "desk@bob")
    harness.run_for(0.1)
    harness.get_link(bob).blackhole_count = 0
    harness.run_for(0.8)
    assert message.state == "queued"
    harness.run_for(0.2)
    assert message.state == "delivered"


def test_request_behind_a_lost_one_waits_for_it(harness, ann, bob):
    harness.get_link(bob).blackhole_count = 1
    harness.send(ann, "desk@bob")
    harness.run_for(0.1)
    harness.get_link(bob).blackhole_count = 0
    harness.send(ann, "desk@bob")
    harness.run_for(0.1)
    assert not list_unread(bob)
    harness.run_for(1)
    assert [record.envelope.id for record in list_unread(bob)] == ["m0", "m1"]


@pytest.mark.parametrize("should_restart", [False, True])
def test_lost_reply_is_retransmitted(harness, ann, bob, should_restart):
    message = harness.send(ann, "desk@bob")
    harness.run_for()
    harness.get_link(ann).blackhole_count = 1
    bob.engine.reply(list_unread(bob)[0], b"42")
    harness.run_for()
    harness.get_link(ann).blackhole_count = 0
    assert message.state == "delivered"
    if should_restart:
        bob.crash(0)
    harness.run_for(2)
    assert (message.state, ann.storage.get_result(message)) == ("answered", b"42")
    assert not list(bob.storage.iter_unfinished(ann.id))


def test_full_mailbox_pauses_the_stream_until_it_has_space(harness, ann, bob, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_MESSAGES", 1)
    _, blocked = harness.send(ann, "desk@bob"), harness.send(ann, "desk@bob")
    harness.run_for(5)
    assert (blocked.state, blocked.error.code) == ("queued", "mailbox_full")
    bob.engine.reply(list_unread(bob)[0], b"null")
    harness.run_for(1.1)
    assert (blocked.state, blocked.error) == ("delivered", None)
