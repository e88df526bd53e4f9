"""Bulk transfers through a broker that limits each client's rate, in simulated time."""

import pytest

from conduit.limits import FRAME_BYTES, KIB
from conduit.model import states
from tests.support.protocol_harness import ProtocolHarness

_LATENCY_SECONDS = 0.02


class RateLimitedLink:
    """Applies a token bucket, with one second of burst, to what `link` publishes."""

    def __init__(self, link, rate, *, counts_bytes, drops_excess):
        self.byte_count = 0
        self._scheduler = link.network.scheduler
        self._transmit, link.transmit = link.transmit, self._transmit_within_limit
        self._rate, self._tokens, self._updated_at = rate, rate, self._scheduler.now
        self._counts_bytes, self._drops_excess = counts_bytes, drops_excess

    def _transmit_within_limit(self, node, to, frame, accepted):
        now, cost = self._scheduler.now, len(frame) if self._counts_bytes else 1
        self.byte_count += len(frame)
        self._tokens = min(self._rate, self._tokens + (now - self._updated_at) * self._rate)
        self._updated_at = now
        if self._tokens >= cost or not self._drops_excess:
            self._tokens -= cost
            delay = _LATENCY_SECONDS + max(0, -self._tokens / self._rate)
            self._scheduler.call_later(delay, self._transmit, node, to, frame, accepted)


def send_file(harness, sender, size):
    return [harness.send(sender, "desk@bob", attachments=sender.files.stage([bytes(size)]))]


def send_large_params(harness, sender, size):
    return [harness.send(sender, "desk@bob", b'"%b"' % (b"x" * size))]


def send_many_requests(harness, sender, size):
    count = size // (FRAME_BYTES - 2 * KIB)
    texts = (b"%d" % index + b"x" * (FRAME_BYTES - 2 * KIB) for index in range(count))
    return [harness.send(sender, "desk@bob", b'"%b"' % text) for text in texts]


@pytest.mark.parametrize("send", [send_file, send_large_params, send_many_requests])
@pytest.mark.parametrize(
    ("rate", "counts_bytes", "drops_excess", "size", "min_utilization", "max_overhead"),
    [
        (10, False, True, 8_000_000, 0.8, 1.6),
        (10, False, False, 8_000_000, 0.8, 1.02),
        (64 * KIB, True, False, 3_000_000, 0.8, 1.02),
        (512 * KIB, True, True, 8_000_000, 0.8, 1.5),
        (2, False, True, 8_000_000, 0.5, 1.6),  # Probes must not use up so low a limit.
    ],
)
def test_transfer_approaches_the_limit(
    send, rate, counts_bytes, drops_excess, size, min_utilization, max_overhead
):
    harness = ProtocolHarness()
    ann = harness.add_node("ann")
    bob = harness.add_node("bob", ann)
    uplink, _ = [
        RateLimitedLink(
            harness.get_link(node), rate, counts_bytes=counts_bytes, drops_excess=drops_excess
        )
        for node in (ann, bob)
    ]
    started_at, messages = harness.scheduler.now, send(harness, ann, size)
    harness.scheduler.run_until(lambda: messages[-1].state == states.DELIVERED, 300)
    ideal_seconds = size / (rate if counts_bytes else rate * FRAME_BYTES)
    utilization = ideal_seconds / (harness.scheduler.now - started_at)
    assert {message.state for message in messages} == {states.DELIVERED}
    assert utilization >= min_utilization
    assert uplink.byte_count <= max_overhead * size
