"""Finding a deadlock in a graph of what waits for what."""

from collections import defaultdict, deque
from collections.abc import Mapping

from conduit.protocol.wire.items import WaitVertex

type Graph = Mapping[int, WaitVertex]


def find_stuck(graph: Graph) -> dict[int, WaitVertex]:
    """Return the vertices from which no path leads to something that is not waiting."""
    predecessors: defaultdict[int, list[int]] = defaultdict(list)
    for key, vertex in graph.items():
        for successor in vertex.successors:
            predecessors[successor].append(key)
    stuck = dict(graph)
    live = [key for key in predecessors if key not in graph]
    live += [key for key, vertex in graph.items() if not vertex.successors]
    while live:
        key = live.pop()
        stuck.pop(key, None)
        live += predecessors.pop(key, ())
    return stuck


def find_cycle(stuck: Graph, victim: int) -> list[WaitVertex]:
    """Return a shortest cycle through `victim`, or nothing if another request should fail.

    Every node must choose the same one: the unread request with the highest key.
    """
    parents: dict[int, int] = {}
    frontier = deque([victim])
    while frontier:
        key = frontier.popleft()
        for successor in stuck[key].successors:
            if stuck[successor].request_id and successor > victim:
                return []
            if successor not in parents:
                parents[successor] = key
                frontier.append(successor)
    if victim not in parents:
        return []
    cycle = [key := parents[victim]]
    while key != victim:
        cycle.append(key := parents[key])
    return [stuck[key] for key in reversed(cycle)]
