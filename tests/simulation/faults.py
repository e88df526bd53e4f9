"""The faults and changes that a scenario injects. Each is a method that `FAULTS` names."""

from functools import partial

from conduit.errors import ConduitError
from conduit.protocol.membership.records import create_removal
from conduit.protocol.wire.items import MembershipUpdate
from tests.simulation.tracking import require

FAULTS = (
    "crash_node",
    "crash_node",
    "reboot_node",
    "restart_node",
    "suspend_node",
    "kill_handler",
    "cancel_running_job",
    "narrow_contract",
    "disconnect_link",
    "blackhole_link",
    "drop_broker_sessions",
    "step_clock",
    "replay_frames",
    "prune_messages",
    "join_node",
    "remove_node",
    "change_guest_rights",
    "administer_as_worker",
    "crash_pool_worker",
)
_YEAR_SECONDS = 365 * 86_400


def _require_refusal(result):
    require(isinstance(result, ConduitError), "worker cannot invite or remove")


class FaultInjector:
    def __init__(self, cluster):
        self._cluster = cluster
        self._checker = cluster.checker
        self._scheduler, self._rng = cluster.scheduler, cluster.scheduler.rng
        self._stepped_nodes = set()

    def _choose_duration(self):
        return self._rng.choice((0, 0.01, 0.01, 0.3, 0.3, 0.3, 1.5, 1.5, 4, 30))

    def _choose_running_node(self):
        nodes = [node for node in self._cluster.nodes if node.is_running]
        return self._rng.choice(nodes) if nodes else None

    def crash_node(self):
        node = self._rng.choice(self._cluster.nodes)
        node.crash_countdown, node.crash_downtime = self._rng.randrange(8), self._choose_duration()

    def reboot_node(self):
        """Across a reboot only the system clock measures time, so a wrong one changes a ttl."""
        if node := self._choose_running_node():
            node.reboot(self._choose_duration())
            self._cluster.served_agents[node].kill_handlers()
            if self._rng.random() < 0.2:
                self._stepped_nodes.add(node)
                node.clock_skew += self._rng.choice((-_YEAR_SECONDS, _YEAR_SECONDS))
            if node in self._stepped_nodes:
                self._checker.clock_synchronized_ids.difference_update(node.node_ids)

    def restart_node(self):
        if node := self._choose_running_node():
            node.shut_down(self._choose_duration())

    def suspend_node(self):
        if node := self._choose_running_node():
            node.suspend(self._choose_duration())

    def kill_handler(self):
        agent = self._cluster.served_agents[self._rng.choice(self._cluster.nodes)]
        self._rng.choice(agent.handlers).kill()

    def cancel_running_job(self):
        """The owner of an agent cancels a request that it is running."""
        for node, agent in self._cluster.served_agents.items():
            for job in agent.handlers[0].running_jobs[:1] if node.is_running else ():
                if record := node.engine.find_job("bot", job.row_id):
                    job.message.is_cancelled = True
                    node.engine.cancel_received(record)

    def narrow_contract(self):
        if node := self._choose_running_node():
            self._checker.narrowed_nodes.setdefault(node, False)
            self._cluster.served_agents[node].remove_legacy_method()

    def disconnect_link(self):
        self._impair_link(self._rng.choice(self._cluster.network.links), "outage_count")

    def blackhole_link(self):
        self._impair_link(self._rng.choice(self._cluster.network.links), "blackhole_count")

    def _impair_link(self, link, counter_name):
        def add_to_counter(change):
            setattr(link, counter_name, getattr(link, counter_name) + change)
            link.update_state()

        add_to_counter(1)
        self._scheduler.call_later(self._choose_duration(), add_to_counter, -1)

    def drop_broker_sessions(self):
        for broker in self._cluster.brokers:
            broker.queued_frames.clear()
            for link in broker.subscribers.values():
                self._impair_link(link, "outage_count")

    def step_clock(self):
        if node := self._choose_running_node():
            self._stepped_nodes.add(node)
            node.clock_skew += self._rng.choice((-86_400, -3600, -5, 5, 3600, _YEAR_SECONDS))
            delay = 2 * self._rng.random()
            self._scheduler.call_later(delay, node.bind_to_engine(node.check_system_clock))

    def replay_frames(self):
        for frame in self._rng.choices(self._cluster.network.captured_frames, k=4):
            frame.replay()

    def prune_messages(self):
        for node in self._cluster.nodes:
            if node.is_running:
                node.run_step()  # So that the checker has seen what is pruned.
            if node.is_running:
                self._cluster.commit_observers[node].is_pruning = True
                node.prune()

    def join_node(self):
        self._cluster.join_node()

    def remove_node(self):
        cluster = self._cluster
        trusted_ids = cluster.founding_ids - cluster.guest_ids - self._checker.removed_ids
        trusted_ids -= self._checker.worker_ids
        remover = self._rng.choice([node for node in cluster.nodes if node.id in trusted_ids])
        node_id = self._rng.choice(cluster.nodes[1:]).id
        is_joining = node_id in cluster.guest_ids and not cluster.granted_agents[node_id]
        if remover.is_running and node_id in remover.engine.list_peer_ids() and not is_joining:
            self._checker.removed_ids.add(node_id)
            remover.call(
                lambda engine: node_id in engine.list_peer_ids() and engine.remove_node(node_id)
            )

    def administer_as_worker(self):
        """A worker tries to invite and to remove, and then sends its own signed removal anyway."""
        founder_id = self._cluster.founder.id
        for node in self._cluster.nodes:
            if not (node.is_running and node.engine.team_role == "worker"):
                continue
            if peer := node.engine._peers.connections.get(founder_id):
                for command in (
                    lambda engine: engine.create_invitation("", [], []),
                    lambda engine: engine.remove_node(founder_id),
                ):
                    node.call(command, _require_refusal)
                removal = create_removal(node.engine._membership.identity, founder_id, [])
                peer.enqueue_items(MembershipUpdate([], [removal]))

    def crash_pool_worker(self):
        """A node that runs another's pool job stays down until that job may be reassigned."""
        for node, agent in self._cluster.served_agents.items():
            for message in (job.message for job in agent.handlers[0].running_jobs):
                if message.is_pooled and message.source is not node and node.is_running:
                    node.shut_down(self._rng.choice((11, 13, 20)))
                    if self._rng.random() < 0.5:
                        cancel = partial(self._cluster.workload.cancel, message)
                        delay = self._rng.choice((10.3, 10.5, 12))
                        self._scheduler.call_later(delay, message.source.call, cancel)
                    return

    def change_guest_rights(self):
        """A guest joins again, with a code for other agents."""
        cluster, removed_ids = self._cluster, self._checker.removed_ids
        for guest, host in cluster.workload.hosts.items():
            is_paired = (
                cluster.granted_agents.get(guest.id) and cluster.inviter_ids[guest.id] == host.id
            )
            if is_paired and not removed_ids & {guest.id, host.id}:
                link = next(link for link in reversed(cluster.network.links) if guest in link.nodes)
                agents = self._rng.choice((["desk"], ["bot"], ["bot", "desk", "reviewer"]))
                cluster.invite(host, guest, link, agents)
