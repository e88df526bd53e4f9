"""The clients of each node that are not handlers: a collector, and followers of output."""

from functools import partial

from conduit.model import states
from conduit.model.cards import Card
from conduit.model.message import LOCAL_NODE_ID, UnreadKind
from conduit.model.output import OutputCursor
from conduit.protocol import events
from tests.simulation.handlers import choose_work_seconds, send_reply
from tests.simulation.node import NodeObserver
from tests.simulation.tracking import require

_POLL_INTERVAL_SECONDS = 0.5


class Collector(NodeObserver):
    """Collects one batch at a time for `desk`, and sometimes exits before it confirms."""

    def __init__(self, node, checker):
        self.node = node
        self._checker = checker
        self._scheduler, self._rng = node.scheduler, node.scheduler.rng
        self._deferred_replies = []

    def on_start(self):
        self.node.engine.put_card(Card("desk"))
        self._is_busy = False
        self._schedule_collection()

    def on_event(self, event):
        match event:
            case events.MailboxReopened("desk"):
                self._schedule_collection()
            case events.MessagesChanged(records) if any(record.unread_kind for record in records):
                self._schedule_collection()

    def send_deferred_replies(self):
        replies, self._deferred_replies = self._deferred_replies, []
        for reply in replies:
            self.node.call(reply)

    def _schedule_collection(self):
        if not self._is_busy:
            self._is_busy = True
            self._call_later(self._collect)

    def _call_later(self, callback):
        delay = choose_work_seconds(self._rng)
        self._scheduler.call_later(delay, self.node.bind_to_engine(callback))

    def _collect(self):
        node, checker = self.node, self._checker
        batch = node.engine.collect("desk", self, self._rng.choice((1, 9)))
        self._is_busy = bool(batch)
        for record in batch:
            is_redelivered = record.delivery_count > 1
            if record.unread_kind == UnreadKind.REPLY:
                arguments = (record.envelope.id, (record.state, record.error), is_redelivered)
                node.call_after_commit(partial(checker.on_outcome_collected, *arguments))
            else:
                message = checker.check_content(node, record)
                checker.check_not_overdue(message)
                node.call_after_commit(partial(self._read, record.row_id, message, is_redelivered))
        if batch:
            confirm = partial(self._confirm, [record.row_id for record in batch])
            node.call_after_commit(partial(self._call_later, confirm))

    def _read(self, row_id, message, is_redelivered):
        self._checker.on_request_collected(message, is_redelivered)
        reply = partial(send_reply, self.node, row_id, message, None)
        if message.start_count > 1:
            return
        if message.is_reply_deferred:
            self._deferred_replies.append(reply)
        else:
            self._scheduler.call_later(choose_work_seconds(self._rng), self.node.call, reply)

    def _confirm(self, row_ids):
        if self._rng.random() < 0.1:
            self.node.engine.release_leases(self)
        else:
            self.node.engine.confirm_leases(self, row_ids)
        self._is_busy = False
        self._schedule_collection()


class OutputReader(NodeObserver):
    """Polls for the streamed output of one message. It keeps its cursor across restarts."""

    def __init__(self, message):
        self._message, self._node = message, message.source
        self._cursor = OutputCursor()
        self._node.observers.append(self)
        self.on_start()

    def on_start(self):
        self._poll_periodically()

    def on_event(self, event):
        message = self._message
        if not (isinstance(event, events.OutputReceived) and event.cursor == self._cursor):
            return
        if event.message.envelope.id == message.id and event.text:
            received = message.received_output + event.text
            is_next = event.offset == self._cursor.offset and message.output.startswith(received)
            require(is_next, "output has no gap or repeat", event.offset, message)
            message.received_output, self._cursor = received, self._cursor.advance(event.text)
            self._node.call_after_commit(self._poll)

    def _poll_periodically(self):
        if self._poll():
            poll = self._node.bind_to_engine(self._poll_periodically)
            self._node.scheduler.call_later(_POLL_INTERVAL_SECONDS, poll)

    def _poll(self):
        """Return whether the message is unfinished."""
        record = self._node.storage.find_message(
            LOCAL_NODE_ID, self._message.sender, self._message.id
        )
        if record is None or record.state in states.TERMINAL_STATES:
            return False
        self._node.engine.poll_output(record, self._cursor, can_wait=True)
        return True
