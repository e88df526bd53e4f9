"""The response to `metrics`, as Prometheus metric families. It needs the `metrics` extra."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import msgspec
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from conduit.api.responses import Metrics
from conduit.client.connection import Connection
from conduit.errors import ConduitError

_AGENT_GAUGES = (  # The metric's name, the field of `AgentMetrics`, and the help text.
    ("queue_depth", "queue_depth", "Unread requests."),
    ("queue_oldest_age_seconds", "oldest_seconds", "Age of the oldest unread request."),
    ("unread_answers", "unread_answers", "Answers that their sender has not collected."),
    ("handlers_running", "running", "Requests that handlers are running."),
    ("handler_slots", "slots", "Total concurrency of the attached handlers."),
)


class NodeCollector(Collector):
    """Queries the node at each scrape, and never starts it. `error` is that of the last query."""

    error: ConduitError | None = None

    def collect(self) -> Iterator[Metric]:
        metrics = self.error = None
        try:
            with Connection(exact_numbers=False, starts_node=False) as connection:
                metrics = msgspec.convert(connection.call("metrics"), Metrics)
        except ConduitError as error:
            self.error = error
        yield _create_gauge("up", "Whether the node responds.", (), [((), metrics is not None)])
        if metrics:
            yield from _iter_message_families(metrics)
            yield from _iter_node_families(metrics)


def _iter_message_families(metrics: Metrics) -> Iterator[Metric]:
    for name, field, text in _AGENT_GAUGES:
        samples = [([agent], getattr(values, field)) for agent, values in metrics.agents.items()]
        yield _create_gauge(name, text, ["agent"], samples)
    yield _create_gauge("outbox_depth", "Messages with no receipt.", (), [((), metrics.outbox)])
    yield _create_gauge(
        "outbox_oldest_age_seconds",
        "Age of the oldest message with no receipt.",
        (),
        [((), metrics.outbox_oldest_seconds)],
    )
    outcomes = CounterMetricFamily(
        "conduit_outcomes", "Messages that ended.", labels=["direction", "state", "code"]
    )
    for outcome in metrics.outcomes:
        outcomes.add_metric([outcome.direction, outcome.state, outcome.code], outcome.count)
    yield outcomes
    messages = HistogramMetricFamily(
        "conduit_message_duration_seconds",
        "Time from a message's first state on this node to its outcome.",
        labels=["direction"],
    )
    handlers = HistogramMetricFamily(
        "conduit_handler_duration_seconds", "Time of the handler run that ended a request."
    )
    bounds = [*map(floatToGoString, metrics.duration_bounds), "+Inf"]
    for name, durations in metrics.durations.items():
        family, labels = (handlers, []) if name == "handler" else (messages, [name])
        buckets = list(zip(bounds, accumulate(durations.counts), strict=True))
        family.add_metric(labels, buckets, durations.total_seconds)
    yield from (messages, handlers)


def _iter_node_families(metrics: Metrics) -> Iterator[Metric]:
    identity = [((metrics.node, metrics.version), 1)]
    yield _create_gauge("node_info", "The node's name and version.", ["node", "version"], identity)
    links = [((link.name, link.kind), link.up) for link in metrics.links]
    yield _create_gauge("link_up", "Whether a link or a bridge is up.", ["link", "kind"], links)
    offline_count = metrics.peers - metrics.peers_online
    peers = [(["online"], metrics.peers_online), (["offline"], offline_count)]
    yield _create_gauge("peers", "Paired nodes.", ["state"], peers)
    sizes = [([kind], size) for kind, size in metrics.disk_bytes.items()]
    yield _create_gauge("disk_used_bytes", "Size of the node's home.", ["kind"], sizes)
    free = [((), metrics.disk_free_bytes)]
    yield _create_gauge("disk_free_bytes", "Free space on the disk of the node's home.", (), free)


def _create_gauge(
    name: str, text: str, labels: Sequence[str], samples: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    family = GaugeMetricFamily(f"conduit_{name}", text, labels=labels)
    for label_values, value in samples:
        family.add_metric(label_values, float(value))
    return family
