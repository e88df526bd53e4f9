"""The messages that the agents send, and what their senders do afterwards."""

from functools import partial

import msgspec
from msgspec.structs import replace

from conduit.errors import ConduitError
from conduit.model.message import LOCAL_NODE_ID, SendRequest
from tests.simulation.clients import OutputReader
from tests.simulation.files import remove_hashes
from tests.simulation.tracking import HANDLER_ERROR, SECRET, TrackedMessage, require

_MAX_MESSAGES = 60


class Workload:
    def __init__(self, scheduler, checker, nodes, options):
        self._scheduler, self._rng = scheduler, scheduler.rng
        self._checker = checker
        self._nodes = nodes
        self._options = options
        self.hosts = {}  # By guest.
        self.defers_replies = options.has_long_absence

    def send_from_client(self):
        """Send requests to one agent, from `desk` or from `script`, which reads no reply."""
        rng = self._rng
        source, sender = rng.choice(self._nodes), rng.choice(("desk", "desk", "desk", "script"))
        destination, recipient = self._choose_destination(source), rng.choice(("bot", "desk"))
        for _ in range(rng.choice((1, 1, 1, 1, 3))):
            self._send(self._create_message(source, sender, destination, recipient))

    def send_in_both_directions(self):
        """Two nodes call each other's `bot` at the same time, which can lead to a deadlock."""
        first = self._rng.choice(self._nodes)
        second = self._choose_destination(first)
        for source, destination in ((first, second), (second, first)):
            self._send(self._create_message(source, "desk", destination, "bot"))

    def send_from_handler(self, node, parent_row_id, parent, on_sent):
        """Sometimes send a question or some requests from `parent`'s handler, and return True.

        `on_sent` then gets the last message, or None if that was refused.
        """
        rng = self._rng
        if len(self._checker.messages) >= _MAX_MESSAGES:
            return False
        if rng.random() < self._options.question_rate:
            self._send_question(node, parent_row_id, parent, on_sent)
            return True
        if rng.random() >= self._options.child_rate:
            return False
        destination = rng.choice(
            (parent.source, parent.source, node, self._choose_destination(node))
        )
        recipient = rng.choice(("bot", "bot", "bot", "desk"))
        for remaining in reversed(range(rng.choice((1, 1, 3)))):
            message = self._create_message(node, "bot", destination, recipient, parent)
            self._send(message, parent_row_id, None if remaining else on_sent)
        return True

    def _send_question(self, node, parent_row_id, parent, on_sent):
        question = self._create_message(node, "bot", parent.source, "desk", parent)
        question.recipient, question.method, question.is_question = parent.sender, "message", True
        question.params = msgspec.json.encode({"text": SECRET.decode()})
        question.ttl, question.delay, question.files = None, 0, []

        def request_input(engine):
            if job := engine.find_job("bot", parent_row_id):
                record = engine.request_input(job, question.id, SECRET.decode(), [])
                question.node_ids = (node.id, record.destination_node_id or node.id)
            return job

        node.call(
            request_input,
            lambda job: on_sent(None if isinstance(job, ConduitError | None) else question),
        )

    def _choose_destination(self, source):
        rng = self._rng
        others = [node for node in self._nodes if node is not source and node not in self.hosts]
        others = [self.hosts[source]] if source in self.hosts else others or [source]
        return source if rng.random() < 0.05 else others[int(len(others) * rng.random() ** 2)]

    def _create_payload(self, message_id):
        padding = "x" * self._rng.choice((0, 0, 0, 0, 0, 0, 1500, 5000))
        is_shared = self._rng.random() < 0.3  # Equal params are sent once in a frame.
        return b'{"secret":"%s %s"}' % (
            SECRET,
            b"" if is_shared else (message_id + padding).encode(),
        )

    def _create_files(self):
        sizes = self._rng.choice(((0,), (10, 0), (4000,))) if self._rng.random() < 0.1 else ()
        return [(SECRET * size)[:size] for size in sizes]

    def _create_message(self, source, sender, destination, recipient, parent=None):
        rng, messages = self._rng, self._checker.messages
        message_id = f"m{len(messages)}"
        message = messages[message_id] = TrackedMessage(
            message_id,
            source,
            sender,
            destination,
            recipient,
            method=rng.choice(("write", "write", "commit", "legacy")),
            ttl=rng.choice((0, 0.004, 0.5, 30, 600)) if rng.random() < 0.3 else None,
            params=self._create_payload(message_id),
            files=self._create_files(),
            result=self._create_payload(message_id),
            reply_files=self._create_files(),
            handler_error=HANDLER_ERROR if rng.random() < 0.1 else None,
            parent=parent,
        )
        message.delay = rng.choice((0.05, 2)) if rng.random() < 0.08 else 0
        if recipient == "desk":
            message.is_reply_deferred = self.defers_replies and not parent and rng.random() < 0.3
            return message
        message.is_pooled = message.method != "legacy" and rng.random() < self._options.pool_rate
        message.temporary_failure_rate = rng.choice((0, 0, 0, 0, 0.7))
        if rng.random() < 0.15:
            message.output = f"{SECRET.decode()} {message_id} é€🐟" * rng.choice((1, 150))
            message.result = msgspec.json.encode(message.output)
        return message

    def _send(self, message, parent_row_id=0, on_sent=None):
        rng, source = self._rng, message.source
        is_invalid = message.recipient == "bot" and rng.random() < 0.05
        request = SendRequest(
            message.sender,
            "any:bot" if message.is_pooled else f"{message.recipient}@{message.destination.name}",
            message.method,
            b"{}" if is_invalid else message.params,
            message.id,
            retain_id=rng.random() < 0.4,
            delay_ack=rng.random() < 0.5,
            ttl=message.ttl,
            delay=message.delay,
            attachments=source.files.stage(message.files),
        )

        message.not_before = self._scheduler.now + message.delay

        def send(engine):
            parent = engine.find_job("bot", parent_row_id) or source.storage.get_message(
                parent_row_id
            )
            destination_id = engine.send(replace(request, parent=parent)).destination_node_id
            message.node_ids = (source.id, destination_id or source.id)
            message.is_from_guest = bool(destination_id) and source.id in self._checker.guest_rights

        def on_result(error):
            if is_invalid:
                require(error and not message.committed, "contract is checked", message)
            elif not error:
                require(message.committed, "queued follows the sender's commit", message)
                self._follow_up(message, request)
                if message.output:
                    OutputReader(message)
            if on_sent:
                on_sent(None if error else message)

        if request.attachments and not parent_row_id and rng.random() < 0.6:
            self._offer_files(message, request, partial(source.call, send, on_result))
        else:
            source.call(send, on_result)

    def _offer_files(self, message, request, on_copied):
        """Offer the files when half is copied. An abandoned copy of other files may come first."""
        source, rng = message.source, self._rng
        abandoned = source.files.stage([data[::-1] for data in message.files])
        for attachments in (abandoned, request.attachments)[rng.random() < 0.7 :]:
            offer = replace(request, attachments=remove_hashes(attachments))
            source.call(lambda engine, offer=offer: engine.offer_files(offer))
        finish_copy = source.files.begin_copy(request.attachments)
        self._scheduler.call_later(rng.choice((0, 0.004, 0.05)), finish_copy, on_copied)

    def _follow_up(self, message, request):
        """A sender may cancel, repeat its request, or reuse the id by mistake."""
        source, choice = message.source, self._rng.random()
        if choice < 0.2:
            delay = self._rng.choice((0, 0.003, 0.03, 0.5))
            self._scheduler.call_later(delay, source.call, partial(self.cancel, message))
        elif choice < 0.3 and request.retain_id:
            source.call(lambda engine: engine.send(request))
        elif choice < 0.4 and request.retain_id:
            source.call(
                lambda engine: engine.send(replace(request, params=b'{"secret":"other"}')),
                lambda result: require(isinstance(result, ConduitError), "unique id", message),
            )

    def cancel(self, message, engine):
        message.is_cancelled = True
        if record := message.source.storage.find_message(LOCAL_NODE_ID, message.sender, message.id):
            engine.cancel(record)
