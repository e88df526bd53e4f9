"""Node time drives deadlines and retention, whatever the system clock does."""

import pytest

from tests.support.protocol_harness import list_states, list_unread

DAY_SECONDS = 86_400


@pytest.fixture
def finished_message(harness, ann):
    message = harness.send(ann, "desk@ann")
    ann.engine.cancel(message)
    harness.run_for()


@pytest.mark.parametrize("step", [-3600, 3600])
@pytest.mark.parametrize("stepped_name", ["ann", "bob"])
def test_ttl_keeps_its_length_across_a_clock_step(harness, ann, bob, stepped_name, step):
    message = harness.send(ann, "desk@bob", ttl=30)
    harness.run_for(1)
    node = {"ann": ann, "bob": bob}[stepped_name]
    node.clock_skew += step
    node.check_system_clock()
    harness.run_for(28.5)
    assert len(list_unread(bob)) == 1
    harness.run_for(1)
    assert message.state == "expired"


def test_start_with_the_clock_a_year_ahead_prunes_nothing(harness, ann, finished_message):
    ann.reboot(1)
    ann.clock_skew += 365 * DAY_SECONDS
    harness.run_for(2)
    ann.prune()
    assert list_states(ann) == ["cancelled"]


def test_machine_that_reboots_daily_still_prunes(harness, ann, finished_message):
    for day in range(1, 32):
        harness.run_for(DAY_SECONDS - 5)
        ann.check_system_clock()
        harness.run_for()
        ann.reboot(1)
        harness.run_for(2)
        ann.prune()
        assert list_states(ann) == (["cancelled"] if day <= 30 else [])
