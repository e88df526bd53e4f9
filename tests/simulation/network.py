"""Brokers and direct links that lose, duplicate and reorder frames."""

import math
from collections import defaultdict
from typing import NamedTuple


class CapturedFrame(NamedTuple):
    time: float
    link: SimulatedLink
    sender: object
    to: str
    data: bytes

    def replay(self):
        self.link.transmit(self.sender, self.to, self.data, None)


class Network:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.loss_rate = self.duplication_rate = self.reordering_rate = 0.0
        self.links = []
        self.captured_frames = []

    def schedule_delivery(self, deliver, *args):
        scheduler, get_random = self.scheduler, self.scheduler.rng.random
        if get_random() >= self.loss_rate:
            delay = 3 * get_random() ** 3 if get_random() < self.reordering_rate else 0
            scheduler.call_later(0.002 + delay, deliver, *args)
        if get_random() < self.duplication_rate:
            scheduler.call_later(2 * get_random(), deliver, *args)

    def add_link(self, link):
        self.links.append(link)
        link.update_state()
        return link

    def update_links(self):
        for link in self.links:
            link.update_state()


class SimulatedTransport:
    """One node's `Transport` for one connection of a link."""

    def __init__(self, link, node):
        self.link = link
        self.node = node
        self.shared = link.is_shared
        self.max_frame = link.max_frame

    def send(self, to, frame, accepted=None):
        link, node = self.link, self.node
        assert len(frame) <= self.max_frame, f"{len(frame)} bytes exceed {self.max_frame=}"
        node.pass_crash_point()
        link.network.captured_frames.append(
            CapturedFrame(node.scheduler.now, link, node, to, frame)
        )
        if link.transports.get(node) is self and not link.blackhole_count:
            link.transmit(node, to, frame, accepted and node.bind_to_engine(accepted))


class SimulatedLink:
    """A link that reconnects by itself. An outage closes it. A blackhole silently drops frames."""

    def __init__(self, network, nodes, max_frame):
        self.network = network
        self.nodes = nodes
        self.max_frame = max_frame
        self.transports = {}
        self.outage_count = self.blackhole_count = 0

    @property
    def is_removed(self):
        return self.outage_count == math.inf

    def update_state(self):
        is_up = not self.outage_count and all(node.is_running for node in self.nodes)
        if is_up and not self.transports:
            self.transports = {node: SimulatedTransport(self, node) for node in self.nodes}
            for node, transport in self.transports.items():
                node.engine.add_transport(transport, self.get_endpoint_id(node))
            self.on_connected()
        elif self.transports and not is_up:
            transports, self.transports = self.transports, {}
            for node, transport in transports.items():
                node.remove_transport(transport)

    def on_connected(self):
        pass

    def deliver(self, node, frame):
        if node in self.transports and not self.blackhole_count:
            node.engine.receive_frame(self.transports[node], frame)


class DirectLink(SimulatedLink):
    is_shared = False

    def __init__(self, network, client, server, max_frame):
        super().__init__(network, [client, server], max_frame)
        self._server_id = server.id

    def get_endpoint_id(self, node):
        is_known = node is self.nodes[0] and self._server_id in node.engine.list_peer_ids()
        return self._server_id if is_known else ""

    def transmit(self, node, to, frame, accepted):
        self.network.schedule_delivery(self.deliver, self.nodes[node is self.nodes[0]], frame)


class Broker:
    def __init__(self, name, max_frame):
        self.name = name
        self.max_frame = max_frame
        self.subscribers = {}
        self.queued_frames = defaultdict(list)

    def publish(self, to, frame, *, is_persistent):
        link = self.subscribers.get(to)
        if link and link.transports:
            link.deliver(link.nodes[0], frame)
        elif is_persistent:
            self.queued_frames[to].append(frame)


class BrokerLink(SimulatedLink):
    is_shared = True

    def __init__(self, network, node, broker):
        super().__init__(network, [node], broker.max_frame)
        self.broker = broker
        self._node_id = node.id
        broker.subscribers[node.id] = self

    def get_endpoint_id(self, node):
        return self.broker.name

    def on_connected(self):
        for frame in self.broker.queued_frames.pop(self._node_id, ()):
            self.network.schedule_delivery(self.deliver, self.nodes[0], frame)

    def transmit(self, node, to, frame, accepted):
        self.network.schedule_delivery(self._publish, to, frame, accepted)

    def _publish(self, to, frame, accepted):
        self.broker.publish(to, frame, is_persistent=accepted is not None)
        if accepted:
            self.network.schedule_delivery(accepted)
