"""What each agent is doing, and how many requests wait for it."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from conduit.model.cards import AgentLoad
from conduit.protocol.environment import Environment
from conduit.protocol.membership.team import Membership, Role
from conduit.protocol.transport.connection import PeerConnection
from conduit.protocol.transport.liveness import KEEPALIVE_SECONDS
from conduit.protocol.transport.peers import PeerTable
from conduit.protocol.wire.items import LoadReport

IDLE = AgentLoad()
_NO_NODE = "-"
_REPORT_DELAY_SECONDS = 0.25
_IDLE_REPORT_COUNT = 3  # A report can be lost, so even "all are idle" is repeated.


class LoadTracker:
    """Tells the online peers the local agents' load, and remembers theirs. Nothing is stored."""

    def __init__(
        self,
        environment: Environment,
        membership: Membership,
        peers: PeerTable,
        get_queue_depths: Callable[[], dict[str, int]],
        get_busy_since: Callable[[], dict[str, float]],
        count_foreign_jobs: Callable[[str, str], tuple[int, int]],
    ) -> None:
        """`get_busy_since` gives the node time of each served agent's oldest running request."""
        self._clock = environment.clock
        self._membership = membership
        self._peers = peers
        self._get_queue_depths = get_queue_depths
        self._get_busy_since = get_busy_since
        self._count_foreign_jobs = count_foreign_jobs
        self._declared: dict[str, AgentLoad] = {}
        self._remote: dict[str, dict[str, AgentLoad]] = {}
        self._reported: dict[str, AgentLoad] = {}
        self._report_due_at = math.inf
        self._repeat_at = math.inf
        self._repeats_left = 0
        self.revision = 0
        """Increases when an agent's `activity` changes, here or on a peer."""

    def get_loads(self, node_id: str) -> dict[str, AgentLoad]:
        """Return the load of each agent of `node_id` that is not idle with an empty queue."""
        if node_id:
            return self._remote.get(node_id, {}) if self._peers.is_online(node_id) else {}
        loads = self._declared | {
            mailbox: AgentLoad("working", since, 0, *self._count_foreign_jobs(mailbox, _NO_NODE))
            for mailbox, since in self._get_busy_since().items()
        }
        for mailbox, depth in self._get_queue_depths().items():
            loads[mailbox] = replace(loads.get(mailbox, IDLE), queue_depth=depth)
        return loads

    def get_declared_activity(self, mailbox: str) -> str:
        return self._declared.get(mailbox, IDLE).activity

    def set_activity(self, mailbox: str, activity: str) -> None:
        """Record the activity that an agent without a handler declares."""
        if activity == self.get_declared_activity(mailbox):
            return
        if activity == IDLE.activity:
            del self._declared[mailbox]
        else:
            self._declared[mailbox] = AgentLoad(activity, self._clock.now)
        self.revision += 1
        self.schedule_report(0)

    def schedule_report(self, delay: float = _REPORT_DELAY_SECONDS) -> None:
        """The load may have changed. Changes within `delay` share one report."""
        self._report_due_at = min(self._report_due_at, self._clock.now + delay)
        self._clock.schedule_timer(self._report_due_at)

    def handle_report(self, peer: PeerConnection, report: LoadReport) -> None:
        previous = self._remote.get(peer.node_id, {})
        offset = peer.liveness.clock_offset
        self._remote[peer.node_id] = {
            mailbox: replace(load, since=load.since and load.since - offset)
            for mailbox, load in report.loads.items()
        }
        self.revision += _get_activities(previous) != _get_activities(report.loads)

    def handle_peer_returned(self, peer: PeerConnection) -> None:
        self._remote.pop(peer.node_id, None)
        if self._reported:
            self._send_report(peer)

    def handle_timer(self) -> None:
        now = self._clock.now
        if now >= min(self._report_due_at, self._repeat_at):
            loads, self._report_due_at = self.get_loads(""), math.inf
            if loads != self._reported or now >= self._repeat_at:
                self.revision += _get_activities(loads) != _get_activities(self._reported)
                has_update = loads or self._reported
                self._repeats_left = _IDLE_REPORT_COUNT if has_update else self._repeats_left - 1
                self._reported = loads
                self._repeat_at = now + KEEPALIVE_SECONDS if self._repeats_left > 1 else math.inf
                for peer in self._peers.connections.values():
                    if peer.path:
                        self._send_report(peer)
        self._clock.schedule_timer(min(self._report_due_at, self._repeat_at))

    def _send_report(self, peer: PeerConnection) -> None:
        node = self._membership.nodes[peer.node_id]
        if node.role == Role.MEMBER:
            loads = dict(self._reported)
            for mailbox, load in self._reported.items():
                if load.foreign_count:
                    count, row_id = self._count_foreign_jobs(mailbox, peer.node_id)
                    loads[mailbox] = replace(load, foreign_count=count, foreign_row_id=row_id)
            peer.enqueue_items(LoadReport(loads))
        elif node.role == Role.GUEST:
            loads = {
                name: replace(self._reported[name], foreign_count=0, foreign_row_id=0)
                for name in node.agents
                if name in self._reported
            }
            peer.enqueue_items(LoadReport(loads))


def _get_activities(loads: dict[str, AgentLoad]) -> dict[str, str]:
    return {name: load.activity for name, load in loads.items() if load.activity != IDLE.activity}
