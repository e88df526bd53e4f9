"""Showing the invariant checker what a node commits, and what it then tells its clients."""

from functools import partial

from conduit.protocol import events
from tests.simulation.node import NodeObserver
from tests.simulation.tracking import Snapshot, require


class CommitObserver(NodeObserver):
    def __init__(self, node, checker):
        self._node = node
        self._checker = checker
        self.is_pruning = False

    def on_start(self):
        self._uncommitted, self._known_ids, self.is_pruning = {}, set(), False
        self._checker.check_storage(self._node)
        self.on_commit()

    def on_event(self, event):
        node, checker = self._node, self._checker
        if isinstance(event, events.DirectoryChanged):
            checker.check_directory(node)
        for record in event.messages if isinstance(event, events.MessagesChanged) else ():
            if record.envelope.room:
                continue
            self._uncommitted[record] = None
            if not record.source_node_id:
                snapshot = Snapshot.from_record(record)
                node.call_after_commit(partial(checker.on_status_reported, record, snapshot))

    def on_commit(self):
        node, checker = self._node, self._checker
        records, self._uncommitted = self._uncommitted, {}
        for record in records:
            checker.on_commit(node, record)
        if self.is_pruning:
            self.is_pruning = False
            checker.check_storage(node)
        removed_ids = set(node.engine.list_removed_ids())
        require(removed_ids <= checker.removed_ids, "worker cannot invite or remove", node)
        peer_ids = set(node.engine.list_peer_ids())
        self._known_ids |= peer_ids
        removed_guest_ids = (self._known_ids - peer_ids) & checker.removed_ids
        checker.rejected_ids[node.id] |= removed_ids | removed_guest_ids
        card = node.engine.local_cards.get("bot")
        if card and "legacy" not in card.methods:
            checker.narrowed_nodes[node] = True
