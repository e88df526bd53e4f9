"""The simulated nodes with their agents, how they join, and when they have converged."""

from conduit import limits
from conduit.model.cards import Card
from conduit.protocol.membership.invitations import InvitationTerms
from tests.simulation.clients import Collector
from tests.simulation.commit_observer import CommitObserver
from tests.simulation.handlers import ServedAgent
from tests.simulation.invariants import InvariantChecker
from tests.simulation.network import Broker, Network
from tests.simulation.node import SimulatedNode
from tests.simulation.workload import Workload

_FRAME_SIZES = (limits.FRAME_BYTES, 4096, 2048)
_MAX_NODES = 6


class SimulatedCluster:
    def __init__(self, scheduler, options):
        self._options = options
        self.scheduler, self._rng = scheduler, scheduler.rng
        self.nodes = []
        self.network = Network(scheduler)
        self.checker = InvariantChecker(scheduler, self.nodes)
        self.brokers = [Broker(name, self._rng.choice(_FRAME_SIZES)) for name in ("east", "west")]
        self.workload = Workload(scheduler, self.checker, self.nodes, options)
        self.room = None
        self.settings = {
            "retention_days": options.retention_seconds / 86_400,
            "guest_quota_bytes": options.guest_quota_bytes,
        }
        self.commit_observers, self.served_agents, self.collectors = {}, {}, {}
        self.inviter_ids = {}  # By the id of each node that has begun to join.
        self.joined_ids = set()
        self.founding_ids = set()
        self.granted_agents = {}  # By guest id. None while a join is in progress.

    @property
    def founder(self):
        return self.nodes[0]

    @property
    def guest_ids(self):
        return self.granted_agents.keys()

    def add_node(self):
        clock_skew = self._rng.choice((0, 600, -600))
        node = SimulatedNode(f"machine{len(self.nodes)}", self.network, clock_skew)
        for key, value in self.settings.items():
            node.engine.change_setting(key, value)
        node.engine.register_implicit_agent("reviewer")
        node.storage.commit()
        self.commit_observers[node] = CommitObserver(node, self.checker)
        self.served_agents[node] = ServedAgent(node, self.checker, self.workload)
        self.collectors[node] = Collector(node, self.checker)
        node.observers = [
            table[node] for table in (self.commit_observers, self.served_agents, self.collectors)
        ]
        for observer in node.observers:
            observer.on_start()
        self.nodes.append(node)
        return node

    def join_node(self):
        """A new node joins, or a removed one returns under its old name."""
        rng, member_ids = self._rng, self.joined_ids - self.guest_ids - self.checker.worker_ids
        inviter = rng.choice([node for node in self.nodes if node.id in member_ids])
        unpaired = [node for node in self.nodes[1:] if node.id not in self.inviter_ids]
        if not inviter.is_running or (not unpaired and len(self.nodes) == _MAX_NODES):
            return
        joiner = unpaired[0] if unpaired else self.add_node()
        self.inviter_ids[joiner.id] = inviter.id
        if rng.random() < 0.5:
            broker = rng.choice(self.brokers)
            inviter.connect_to_broker(broker)
            link = joiner.connect_to_broker(broker)
        else:
            link = joiner.connect_to_node(inviter, rng.choice(_FRAME_SIZES))
        is_guest = len(self.nodes) > 2 and rng.random() < self._options.guest_rate
        if is_guest:
            self.workload.hosts[joiner] = inviter
        elif rng.random() < self._options.worker_rate:
            self.checker.worker_ids.add(joiner.id)
        self.invite(inviter, joiner, link, ["bot", "reviewer"] if is_guest else [])

    def invite(self, inviter, joiner, link, agents):
        """With `agents`, `joiner` becomes a guest of those agents alone."""
        joiner_id, rights = joiner.id, self.checker.guest_rights
        if agents:
            self.granted_agents[joiner_id] = None
            rights[joiner_id] = {*rights.get(joiner_id, ()), *agents}

        def create_invitation(engine):
            if agents:
                engine.put_card(Card("reviewer"))
            terms = InvitationTerms(is_worker=joiner_id in self.checker.worker_ids)
            return engine.create_invitation("", [], agents, terms)

        def on_result(error):
            if not error:
                self.joined_ids.add(joiner_id)
                if agents:
                    self.granted_agents[joiner_id] = rights[joiner_id] = set(agents)

        inviter.call(create_invitation, lambda code: joiner.join(code, link, on_result))

    def get_divergence(self):
        """Return why the nodes have not converged, or None if they have."""
        if not all(node.is_running for node in self.nodes):
            return "a node is down"
        links = [link for link in self.network.links if not link.is_removed]
        if any(link.outage_count or link.blackhole_count for link in links):
            return "a link is down"
        if not self.founding_ids and len(self.joined_ids) < len(self.nodes):
            return "a join has no response"
        team = self._list_team()
        team_ids = {node.id for node in team}
        missing_ids = self.joined_ids - self.guest_ids - team_ids
        if missing_ids := sorted(filter(self._must_be_member, missing_ids)):
            return f"the team lacks {missing_ids}"
        guests = [
            node
            for node in self.nodes
            if self.granted_agents.get(node.id)
            and self.inviter_ids[node.id] in team_ids
            and node.id not in self.checker.removed_ids
        ]
        for node in team:
            if divergence := self._get_node_divergence(node, team, guests):
                return f"{node} {divergence}"
        for guest in guests:
            names = {entry.name for entry in guest.engine.list_directory() if entry.node}
            if names != self.granted_agents[guest.id]:
                return f"the guest {guest} lists {sorted(names)}"
        node_ids = team_ids | {guest.id for guest in guests}
        half_joined_ids = {*node.engine.list_peer_ids() for node in team} - node_ids
        if message := self.checker.find_unfinished(node_ids, half_joined_ids):
            return f"this has not ended: {message}"
        if self.room and (divergence := self.room.get_divergence(team_ids)):
            return divergence
        for node in team:
            for peer_id in sorted(team_ids):
                if any(record.pending_item for record in node.storage.iter_unfinished(peer_id)):
                    return f"{node} is still retransmitting"
        return None

    def _get_node_divergence(self, node, team, guests):
        engine = node.engine
        if engine.list_removed_ids() != self.founder.engine.list_removed_ids():
            return "disagrees about removals"
        own_guests = [guest for guest in guests if self.inviter_ids[guest.id] == node.id]
        for peer in (*team, *own_guests):
            if peer is not node and not engine.is_synchronized(peer.id):
                return f"is not synchronized with {peer}"
        if not {entry.namespace for entry in engine.list_directory()} >= {
            peer.name for peer in team
        }:
            return "lists too few agents"
        return None

    def _list_team(self):
        """Return the founder's members, except any whose inviter left before introducing it."""
        founder = self.founder
        return [
            node
            for node in self.nodes
            if node is founder
            or (
                node.id in self.joined_ids
                and founder.engine.is_member(node.id)
                and (self._must_be_member(node.id) or node.engine.is_member(founder.id))
            )
        ]

    def _must_be_member(self, node_id):
        """Return whether neither this node nor any through which it joined was removed."""
        if node_id in self.checker.removed_ids or node_id not in self.joined_ids:
            return False
        is_founding = node_id in self.founding_ids or node_id == self.founder.id
        return is_founding or self._must_be_member(self.inviter_ids[node_id])
