"""Counts and durations of the messages that have ended since this engine started."""

from bisect import bisect_left
from collections import Counter

from conduit.errors import ErrorCode
from conduit.model.message import MessageRecord

DURATION_BOUNDS_SECONDS = (0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0)


class DurationHistogram:
    """`counts` has an element for each of DURATION_BOUNDS_SECONDS, and one for longer durations."""

    def __init__(self) -> None:
        self.counts = [0] * (len(DURATION_BOUNDS_SECONDS) + 1)
        self.total_seconds = 0.0


class OutcomeStatistics:
    """A message between two local agents counts as both "sent" and "received"."""

    def __init__(self) -> None:
        self.outcome_counts: Counter[tuple[str, str, str]] = Counter()
        """By direction, state and error code. A code that is not conduit's counts as "other"."""
        self.durations = {name: DurationHistogram() for name in ("sent", "received", "handler")}

    def record_outcome(self, message: MessageRecord, node_time: float) -> None:
        """Count `message`, which has just entered a terminal state."""
        code = message.error.code if message.error else ""
        if code == ErrorCode.UNCONFIRMED:  # The recipient's report will replace this outcome.
            return
        if code and code not in ErrorCode:
            code = "other"
        seconds = max(message.history[-1][1] - message.history[0][1], 0)
        samples = []
        if message.outbound:
            self.outcome_counts["sent", message.state, code] += 1
            samples.append(("sent", seconds))
        if inbound := message.inbound:
            self.outcome_counts["received", message.state, code] += 1
            samples.append(("received", seconds))
            if inbound.worker_token:
                samples.append(("handler", node_time - inbound.assigned_at))
        for name, duration in samples:
            histogram = self.durations[name]
            histogram.counts[bisect_left(DURATION_BOUNDS_SECONDS, duration)] += 1
            histogram.total_seconds += duration
