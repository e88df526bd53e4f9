"""Simulated time: a queue of callbacks, and the one random generator of a run."""

import heapq
import itertools

_MAX_EVENTS_PER_RUN = 200_000


class EventScheduler:
    def __init__(self, rng):
        self.rng = rng
        self.now = 0.0
        self._events = []
        self._sequence = itertools.count()

    def call_later(self, delay, callback, *args):
        heapq.heappush(self._events, (self.now + delay, next(self._sequence), callback, args))

    def run_for(self, seconds):
        end, events = self.now + seconds, self._events
        for _ in range(_MAX_EVENTS_PER_RUN):
            if not events or events[0][0] > end:
                self.now = end
                return
            self.now, _, callback, args = heapq.heappop(events)
            callback(*args)
        raise AssertionError(f"livelock: over {_MAX_EVENTS_PER_RUN} events in {seconds} s")

    def run_until(self, condition, timeout):
        """Return whether `condition` became true within `timeout` seconds."""
        deadline, interval = self.now + timeout, 0.02
        while not condition():
            if self.now >= deadline:
                return False
            self.run_for(interval)
            interval = min(2 * interval, 1.0)
        return True
