"""One seed's run: a team forms, works while faults are injected, and must then converge."""

import math
import random
from contextlib import ExitStack
from dataclasses import replace
from hashlib import blake2b
from unittest.mock import patch

from conduit import limits
from conduit.protocol.delivery import job_queue
from conduit.protocol.transport import notices, streams, window
from conduit.store import commit_log
from tests.simulation.caches import memoize_pure_functions, release_database
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.faults import FaultInjector
from tests.simulation.options import ScenarioOptions
from tests.simulation.rooms import SimulatedRoom
from tests.simulation.scheduler import EventScheduler
from tests.simulation.tracking import SECRET, require

_CONVERGENCE_TIMEOUT_SECONDS = 150
_REDUCED_LIMITS = (  # A short run can then reach them.
    ([limits], "UNREAD_MESSAGES", 1),
    ([window], "WINDOW_ITEMS", 2),
    ([streams, notices], "MAX_CACHED_MESSAGES", 1),
    ([job_queue], "_MAX_CACHED_MESSAGES", 1),
    ([commit_log], "_MAX_ENTRY_BYTES", 500),
)


def simulate(seed, **options):
    """Return the finished scenario, or raise if an invariant is violated.

    `options` replace the fields of `ScenarioOptions` that the seed selects.
    """
    rng = random.Random(seed)
    with memoize_pure_functions(), ExitStack() as stack:
        for modules, name, value in _REDUCED_LIMITS:
            for module in modules if rng.random() < 0.2 else ():
                stack.enter_context(patch.object(module, name, value))
        scenario = Scenario(rng, replace(ScenarioOptions.choose(rng), **options))
        try:
            scenario.run()
        except Exception as error:
            error.add_note(f"To reproduce: python -m soak.simulate --first {seed} --seeds 1")
            raise
        finally:
            for node in scenario.cluster.nodes:
                release_database(node.database)
    return scenario


class Scenario:
    def __init__(self, rng, options):
        self._options = options
        self._rng = rng
        self.scheduler = EventScheduler(rng)
        self.cluster = SimulatedCluster(self.scheduler, options)
        self.checker, self.network = self.cluster.checker, self.cluster.network
        self._injector = FaultInjector(self.cluster)
        self.injected_faults = []

    def get_trace_digest(self):
        """Hash the events. HPKE is randomized, so a frame contributes its size, not its bytes."""
        frames = [(f.time, f.sender, f.to, len(f.data)) for f in self.network.captured_frames]
        return blake2b(repr((frames, self.checker.trace)).encode()).hexdigest()

    def run(self):
        self._form_team()
        self._run_workload_with_faults()
        self._end_faults()
        self._wait_for_convergence()
        if self._options.has_long_absence:
            self._prune_after_retention_period()
        self.checker.check_history()
        for frame in self.network.captured_frames:
            is_opaque = SECRET not in frame.data and b"machine" not in frame.data
            require(is_opaque, "frames reveal no text or name")

    def _form_team(self):
        cluster = self.cluster
        cluster.joined_ids.add(cluster.add_node().id)
        for _ in range(self._options.joiner_count):
            cluster.join_node()
            self.scheduler.run_for(0.03)
        self._wait_for_convergence()
        cluster.founding_ids = set(cluster.joined_ids)
        self.checker.clock_synchronized_ids = set(cluster.joined_ids)
        if self._options.has_room:
            cluster.room = SimulatedRoom(
                [n for n in cluster.nodes if n.id not in cluster.guest_ids]
            )
            self.scheduler.run_for(0.05)
            for member in cluster.room.members:
                member.join_or_post()

    def _run_workload_with_faults(self):
        rng, network = self._rng, self.network
        network.loss_rate, network.duplication_rate, network.reordering_rate = (
            rng.choice((0, 0.05, 0.3)) for _ in range(3)
        )
        for _ in range(rng.randint(8, 24)):
            if self.cluster.room and rng.random() < 0.6:
                rng.choice(self.cluster.room.members).join_or_post()
            if (choice := rng.random()) < 0.1:
                self.cluster.workload.send_in_both_directions()
            elif choice < 0.5:
                self.cluster.workload.send_from_client()
            else:
                self.injected_faults.append(fault := rng.choice(self._options.faults))
                getattr(self._injector, fault)()
            self.scheduler.run_for(rng.choice((0, 0, 0.001, 0.003, 0.005, 0.03, 0.4)))
        self.scheduler.run_for(rng.choice((0, 0, 2)))

    def _end_faults(self):
        cluster, network = self.cluster, self.network
        network.loss_rate = network.duplication_rate = network.reordering_rate = 0
        cluster.settings["guest_quota_bytes"] = limits.GIB
        for node in cluster.nodes:
            node.crash_countdown = math.inf
            node.call(lambda engine: engine.change_setting("guest_quota_bytes", limits.GIB))
            # A removed node may have been the only relay.
            if self.checker.removed_ids and (
                node.id in cluster.inviter_ids or node is cluster.founder
            ):
                node.connect_to_broker(cluster.brokers[0])

    def _prune_after_retention_period(self):
        """After a month the nodes prune, all frames are replayed, and late replies are sent."""
        seconds = limits.KEEP_FINISHED_SECONDS + 2 * 86_400
        for node in self.cluster.nodes:
            node.suspend(seconds)
        self.scheduler.run_for(seconds + 0.1)
        self._injector.prune_messages()
        self.scheduler.run_for(0.01)
        for frame in list(self.network.captured_frames):
            frame.replay()
        self.cluster.workload.defers_replies = False
        for message in self.checker.messages.values():
            message.is_reply_deferred = False
        for collector in self.cluster.collectors.values():
            collector.send_deferred_replies()
        self._wait_for_convergence()

    def _wait_for_convergence(self):
        get_divergence = self.cluster.get_divergence
        if not self.scheduler.run_until(lambda: not get_divergence(), _CONVERGENCE_TIMEOUT_SECONDS):
            require(False, "convergence", get_divergence())
