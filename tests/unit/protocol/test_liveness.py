"""Only a fresh frame shows that a peer is running, and measures its clock."""

from types import SimpleNamespace

import pytest

from conduit.protocol.transport.liveness import PEER_TIMEOUT_SECONDS, LivenessTracker
from conduit.protocol.wire.items import Header

OWN_BOOT_ID = 1


@pytest.fixture
def clock():
    return SimpleNamespace(now=1000.0, unix_time=1000.0)


@pytest.fixture
def tracker(clock):
    tracker = LivenessTracker(clock, None)
    clock.now += 100
    return tracker


def create_header(node_time, echoed_node_time, boot_id=7, echoed_boot_id=OWN_BOOT_ID):
    return Header(
        boot_id, node_time, node_time, echoed_boot_id, echoed_node_time, b"", False, False
    )


@pytest.mark.parametrize(
    ("age", "is_fresh"), [(-2.1, False), (-1.9, True), (0, True), (19.9, True), (20.1, False)]
)
def test_freshness_depends_on_the_age_of_the_echo(clock, tracker, age, is_fresh):
    assert tracker.process_header(create_header(5.0, clock.now - age), OWN_BOOT_ID) is is_fresh


def test_echo_of_another_boot_is_stale(clock, tracker):
    assert not tracker.process_header(create_header(5.0, clock.now, echoed_boot_id=2), OWN_BOOT_ID)


def test_reordered_frame_is_stale(clock, tracker):
    assert tracker.process_header(create_header(5.0, clock.now), OWN_BOOT_ID)
    assert not tracker.process_header(create_header(4.9, clock.now), OWN_BOOT_ID)


def test_clock_offset_comes_from_the_shortest_round_trip(clock, tracker):
    tracker.process_header(create_header(clock.now + 499.9, clock.now - 0.2), OWN_BOOT_ID)
    assert (tracker.rtt, tracker.clock_offset) == pytest.approx((0.2, 500))
    clock.now += 10
    tracker.process_header(create_header(clock.now + 499, clock.now - 6), OWN_BOOT_ID)
    assert (tracker.rtt, tracker.clock_offset) == pytest.approx((6, 500))


def test_restart_is_no_clone_but_alternating_boots_are(clock, tracker):
    for boot_id, is_cloned in ((7, False), (8, False), (7, True)):
        clock.now += 5
        assert tracker.process_header(create_header(clock.now, clock.now, boot_id), OWN_BOOT_ID)
        assert tracker.is_cloned is is_cloned
    clock.now += 61
    assert not tracker.is_cloned


def test_idle_peers_stay_online_with_one_frame_in_ten_seconds(harness, ann, bob):
    start_time = harness.scheduler.now
    harness.run_for(100)
    assert ann.engine.is_node_online(bob.id)
    assert 9 <= harness.count_frames(ann, start_time) <= 11


def test_silent_peer_times_out_and_returns(harness, ann, bob):
    harness.get_link(bob).blackhole_count = 1
    harness.run_for(PEER_TIMEOUT_SECONDS - 3)
    assert ann.engine.is_node_online(bob.id)
    harness.run_for(3)
    assert not ann.engine.is_node_online(bob.id)
    harness.get_link(bob).blackhole_count = 0
    harness.run_for(3)
    assert ann.engine.is_node_online(bob.id)


def test_unacknowledged_retransmission_marks_a_peer_offline_early(harness, ann, bob):
    harness.get_link(bob).blackhole_count = 1
    harness.send(ann, "desk@bob")
    harness.run_for(3.1)
    assert not ann.engine.is_node_online(bob.id)


def test_shutdown_and_restart_are_noticed_at_once(harness, ann, bob):
    bob.shut_down(5)
    harness.run_for(0.01)
    assert not ann.engine.is_node_online(bob.id)
    harness.run_for(5.5)
    assert ann.engine.is_node_online(bob.id)
