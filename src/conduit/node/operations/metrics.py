"""The node's figures for monitoring. They hold no message text, and their lists are bounded."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path
lazy import shutil

from conduit import __version__
from conduit.api.requests import MetricsCall
from conduit.api.responses import (
    AgentMetrics,
    DurationMetrics,
    LinkMetrics,
    Metrics,
    OutcomeCount,
)
from conduit.node.client_connection import Call
from conduit.node.operation_table import operation
from conduit.node.runtime import Runtime
from conduit.protocol.engine import DURATION_BOUNDS_SECONDS

_MAX_AGENTS = 100
_OTHER_AGENTS = "(other)"


@operation(MetricsCall)
async def get_metrics(call: Call, request: MetricsCall) -> Metrics:
    runtime, engine = call.runtime, call.runtime.engine
    agents = await _measure_agents(runtime)
    outbox_count, oldest_at = await runtime.read_history(lambda history: history.measure_outbox())
    links = [connection.describe() for connection in runtime.connections.by_name.values()]
    peer_ids, statistics = engine.list_peer_ids(), engine.statistics
    return Metrics(
        node=engine.node_name,
        version=__version__,
        agents=agents,
        outbox=outbox_count,
        outbox_oldest_seconds=_get_age(oldest_at),
        outcomes=[OutcomeCount(*key, count) for key, count in statistics.outcome_counts.items()],
        duration_bounds=list(DURATION_BOUNDS_SECONDS),
        durations={
            name: DurationMetrics(list(histogram.counts), histogram.total_seconds)
            for name, histogram in statistics.durations.items()
        },
        links=[LinkMetrics(link["name"], link["kind"], link["up"]) for link in links],
        peers=len(peer_ids),
        peers_online=sum(map(engine.is_node_online, peer_ids)),
        disk_bytes=await asyncio.to_thread(_measure_disk_use, Path(runtime.home.path)),
        disk_free_bytes=shutil.disk_usage(runtime.home.path).free,
    )


async def _measure_agents(runtime: Runtime) -> dict[str, AgentMetrics]:
    """Return the served and the busiest agents by name, and the sum of the rest."""
    requests, answers = await runtime.read_history(
        lambda history: (history.measure_unread_requests(), history.count_unread_answers())
    )
    cards = runtime.engine.local_cards
    served = {name for name, card in cards.items() if card.has_handler}
    names = sorted(
        {*cards, *requests, *answers},
        key=lambda name: (name not in served, -requests.get(name, (0, 0))[0], name),
    )
    # Strangers choose the names behind a bridge.
    agents = {name: AgentMetrics() for name in [n for n in names if "@" not in n][:_MAX_AGENTS]}

    def get_entry(name: str) -> AgentMetrics:
        return agents.get(name) or agents.setdefault(_OTHER_AGENTS, AgentMetrics())

    for name, (count, oldest_at) in requests.items():
        entry = get_entry(name)
        entry.queue_depth += count
        entry.oldest_seconds = max(entry.oldest_seconds, _get_age(oldest_at))
    for name, count in answers.items():
        get_entry(name).unread_answers += count
    for handler in runtime.handlers.list_attached():
        entry = get_entry(handler.config.mailbox)
        entry.slots += handler.config.concurrency
        entry.running += len(runtime.engine.list_jobs(handler.config.token))
    return agents


def _get_age(unix_time: float | None) -> float:
    return 0 if unix_time is None else max(time.time() - unix_time, 0)


def _measure_disk_use(home_path: Path) -> dict[str, int]:
    sizes = {"store": 0, "files": 0, "other": 0}
    for directory, _, names in home_path.walk():
        for name in names:
            top_name = (directory / name).relative_to(home_path).parts[0]
            kind = "files" if top_name == "files" else "other"
            if top_name.startswith(("store.db", "payloads")):
                kind = "store"
            with suppress(FileNotFoundError):
                sizes[kind] += os.lstat(directory / name).st_size
    return sizes
