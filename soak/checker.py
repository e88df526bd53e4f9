"""Compares what senders were told with what recipients recorded. It imports none of conduit."""

from collections import Counter, defaultdict
from typing import NamedTuple

VIOLATIONS = (
    "lost",
    "repeated",
    "reordered",
    "falsely reported",
    "over concurrency",
    "wrong ttl",
    "leaked",
)

CONCURRENCY = {
    "once": 32,
    "retry": 32,
    "forwarder": 4,
    "serial": 1,
    "pooled": 4,
    "streamer": 8,
    "asker": 8,
}
"""The `--concurrency` of each agent that has a handler. The agent `inbox` collects instead."""
RETRY_SAFE_AGENTS = ("retry", "forwarder", "serial", "streamer", "asker")
PRIVATE_TEXT = "internal-detail"
"""The text of every handler failure. Members must see it, and guests must not."""
TTL_TOLERANCE_SECONDS = 20
"""How long faults may delay a request between its dispatch and its observation."""


class SentMessage(NamedTuple):
    """A message that its node reported as `queued`, with the final status that its sender saw.

    Times are from the monotonic clock, which all processes share and no fault changes.
    """

    stream: str  # Identifies the sender and recipient between which order must hold.
    index: int  # The position in `stream`.
    recipient: str
    size: int = 0
    ttl: float | None = None
    sent_at: float = 0
    must_fail: bool = False  # The handler raises an exception for it.
    is_from_guest: bool = False
    outcome: str = "queued"  # A state, or an error code.
    result: object = None
    error_text: str = ""
    finished_by: float = 0


class Observation(NamedTuple):
    """A recipient's record that it received a request."""

    request_id: str
    pid: int
    redelivered: bool
    running_count: int = 1  # The requests in progress in that process, including this one.
    observed_at: float = 0


def find_violations(messages, observations, killed_pids, leaks=()):
    """Return, for each name in `VIOLATIONS`, the request ids that violate that invariant.

    `messages` maps request ids to `SentMessage`. `observations` maps each recipient's address to
    its `Observation`s in order, and `killed_pids` to those of its processes that were killed.
    A pool is one recipient, `any:NAME`, with the observations of all its workers.
    `leaks` lists what a node outside the team was found to hold without permission.
    """
    violations = {name: [] for name in VIOLATIONS} | {"leaked": list(leaks)}
    by_request = defaultdict(list)
    for recipient, recorded in observations.items():
        last_indexes = {}
        for observation in recorded:
            message = messages.get(observation.request_id)
            earlier = by_request[observation.request_id]
            if message is None or message.recipient != recipient:
                names = ["falsely reported"]
            else:
                names = _check_observation(
                    message, observation, earlier, last_indexes, killed_pids[recipient]
                )
            for name in names:
                violations[name].append(observation.request_id)
            earlier.append(observation)

    interruption_counts = Counter()
    for request_id, message in messages.items():
        interruption_counts[message.recipient] += message.outcome == "interrupted"
        if name := _check_outcome(
            request_id,
            message,
            by_request[request_id],
            killed_pids[message.recipient],
            interruption_counts[message.recipient],
        ):
            violations[name].append(request_id)
    return violations


def _check_observation(message, observation, earlier, last_indexes, killed_pids):
    """Yield the violations in `observation`, and record its index in `last_indexes`."""
    agent = _get_agent(message)
    if observation.running_count > CONCURRENCY.get(agent, 1):
        yield "over concurrency"
    if earlier:
        was_killed = agent in RETRY_SAFE_AGENTS and earlier[-1].pid in killed_pids
        if not (observation.redelivered and (agent == "inbox" or was_killed)):
            yield "repeated"
        return
    if message.index < last_indexes.get(message.stream, -1):
        yield "reordered"
    last_indexes[message.stream] = message.index
    if message.ttl is not None and not observation.redelivered:
        age = observation.observed_at - message.sent_at
        if age > message.ttl + TTL_TOLERANCE_SECONDS:
            yield "wrong ttl"


def _check_outcome(request_id, message, observations, killed_pids, interruption_count):
    """Return the invariant that the final status of `message` violates, or None."""
    agent = _get_agent(message)
    match message.outcome:
        case "answered":
            is_true = observations and message.result == [request_id, message.size]
        case "handler_failed":
            has_detail = PRIVATE_TEXT in message.error_text
            if has_detail and message.is_from_guest:
                return "leaked"
            is_true = observations and message.must_fail and (has_detail or message.is_from_guest)
        case "expired" | "interrupted" if message.outcome == "expired" or agent == "inbox":
            # For a collector, `interrupted` means that the ttl ended with a lease unconfirmed.
            if message.ttl is not None and message.finished_by < message.sent_at + message.ttl:
                return "wrong ttl"
            is_true = message.ttl is not None and not (
                observations and message.outcome == "expired"
            )
        case "interrupted":
            is_true = (
                agent not in RETRY_SAFE_AGENTS
                and all(observation.pid in killed_pids for observation in observations)
                and interruption_count <= CONCURRENCY[agent] * len(killed_pids)
            )
        case _:
            return "lost"
    return None if is_true else "falsely reported"


def _get_agent(message):
    return message.recipient.removeprefix("any:").partition("@")[0]
