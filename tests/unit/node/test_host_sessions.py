import pytest

from conduit.node.host_sessions import HostSessionTracker


class FakeBackend:
    def __init__(self):
        self.idle, self.wake_key, self.wakeable, self.is_open = True, None, False, False
        self.wake_count = 0
        self.tracker = HostSessionTracker(self)

    def open_card(self, name, description):
        self.is_open = True

    def close_card(self, name, description):
        self.is_open = self.wakeable = False

    def set_wakeable(self, name, wakeable):
        self.wakeable = wakeable

    def is_idle(self, name):
        return self.idle

    def get_wake_key(self, name, budget):
        return self.wake_key

    def call_later(self, seconds, callback):
        self.fire_timer = callback
        return lambda: None

    def add_waker(self):
        def wake():
            self.wake_count += 1

        self.tracker.add_waker("agent", object(), 30, wake)

    def change(self, **attributes):
        vars(self).update(attributes)
        self.tracker.update("agent")


@pytest.fixture
def backend():
    return FakeBackend()


def test_wake_that_starts_no_turn_is_reported_and_not_repeated(backend):
    backend.add_waker()
    backend.change(wake_key=1)
    backend.add_waker()
    assert (backend.wake_count, backend.wakeable) == (1, True)
    backend.fire_timer()
    assert (backend.wake_count, backend.wakeable) == (1, False)
    backend.change(wake_key=None)
    assert backend.wakeable


def test_turn_is_repeated_only_if_it_read_a_message(backend):
    backend.change(wake_key=1)
    for next_key, expected_wake_count in ((2, 1), (2, 2), (2, 2)):
        backend.add_waker()
        assert backend.wake_count == expected_wake_count
        backend.change(idle=False, wake_key=next_key)
        backend.change(idle=True)
    assert not backend.wakeable


def test_card_stays_open_between_a_wake_and_its_timeout(backend):
    backend.tracker.attach("agent", "connection", "Claude Code in app")
    backend.add_waker()
    backend.change(wake_key=1)
    backend.tracker.detach("agent", "connection")
    assert (backend.is_open, backend.wakeable) == (True, True)
    backend.fire_timer()
    assert (backend.is_open, backend.wakeable) == (False, False)
