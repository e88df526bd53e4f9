"""Ordered delivery of requests to one open peer, with retransmission only where it is safe.

The peer's card selects one of three modes:

- With `drops_duplicates` and `keeps_order`, requests are pipelined. Each names its unconfirmed
  predecessor, and a timeout retransmits from the oldest (go-back-N).
- With only `drops_duplicates`, one request is retransmitted until the peer confirms it.
- Otherwise each request is published at most once, after the broker acknowledged the previous one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from conduit.bridges.base import BridgeContext
from conduit.bridges.delivery_loop import Completion, DeliveryLoop
from conduit.bridges.open_mqtt import payloads
from conduit.bridges.open_mqtt.broker_client import BrokerClient
from conduit.bridges.open_mqtt.diagnostics import OpenDiagnostics
from conduit.bridges.open_mqtt.peers import OpenPeer
from conduit.bridges.open_mqtt.topics import TopicScheme, expand_template
from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import iter_backoff_delays
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord, UnreadKind

# The persisted values of `bridge_state`. Either one forbids publishing a message twice.
UNCHECKED = "unchecked"
_AT_MOST_ONCE = "once"

_WINDOW_MESSAGES = 256
_WINDOW_BYTES = 4 * payloads.MAX_PAYLOAD_BYTES
_RETRANSMIT_SECONDS = (2.0, 10.0)
_UNCONFIRMED = ErrorInfo(
    states.UNCONFIRMED,
    "The connection ended before the broker acknowledged it. This peer does not promise to drop "
    "duplicates, so it was not sent again, and may or may not have arrived.",
)


def _is_pending(message: MessageRecord) -> bool:
    return message.unread_kind == UnreadKind.REQUEST


class PeerDelivery:
    """Publishes the pending messages of `peer`'s mailbox.

    `subscribe_to_responses` is awaited with the sender's name before each publish.
    """

    def __init__(
        self,
        context: BridgeContext,
        peer: OpenPeer,
        topics: TopicScheme,
        client: BrokerClient,
        diagnostics: OpenDiagnostics,
        subscribe_to_responses: Callable[[str], Awaitable[None]],
    ) -> None:
        self._context = context
        self._peer = peer
        self._topics = topics
        self._client = client
        self._diagnostics = diagnostics
        self._subscribe_to_responses = subscribe_to_responses
        self._loop = DeliveryLoop(
            context, peer.mailbox, self._deliver, max_in_flight=_WINDOW_MESSAGES
        )
        self._backoff = iter_backoff_delays(*_RETRANSMIT_SECONDS)
        self._return_count = 0
        self._rewind_count = 0
        self._is_waiting = False
        # The state of pipelined delivery.
        self._in_flight: dict[int, tuple[asyncio.Future[None], int]] = {}
        self._in_flight_bytes = 0
        self._last_by_sender: dict[str, MessageRecord] = {}
        self._uncommitted: list[tuple[MessageRecord, str, bytes, bool]] = []
        self._has_uncommitted = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._publish_after_commits())
                await self._loop.run()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None  # The node detects a store failure by its type.
        finally:
            if self._timer:
                self._timer.cancel()

    def handle_message_change(self, message: MessageRecord) -> None:
        if _is_pending(message):
            if message.row_id not in self._in_flight:
                self._loop.notify()
        elif entry := self._in_flight.pop(message.row_id, None):
            confirmed, size = entry
            self._in_flight_bytes -= size
            if not confirmed.done():
                confirmed.set_result(None)
        if self._is_waiting:
            self._peer.notify_waiters()

    def handle_peer_reachable(self) -> None:
        """Retransmit now, because the broker may have lost what was in flight."""
        self._return_count += 1
        if self._in_flight:
            self._rewind()

    async def _deliver(self, message: MessageRecord) -> Completion | None:
        envelope, peer = message.envelope, self._peer
        has_route = peer.card or message.bridge_state == UNCHECKED
        if "@" in envelope.sender or envelope.attachments or not has_route:
            raise ConduitError(
                ErrorCode.NOT_ALLOWED,
                "Open mode carries messages only from this node's own agents, with no files, and "
                "to a peer that has a card or with --unchecked.",
            )
        rewind_count = self._rewind_count
        if not self._can_publish(message):
            await self._wait_until(lambda: not _is_pending(message) or self._can_publish(message))
        await self._subscribe_to_responses(envelope.sender)
        if rewind_count != self._rewind_count or not _is_pending(message):
            return None
        card = peer.card
        if card and card.keeps_order and card.drops_duplicates and not message.bridge_state:
            return self._enqueue_pipelined(message)
        if self._in_flight:
            await self._wait_until(lambda: not self._in_flight)
        if rewind_count == self._rewind_count:
            await self._deliver_serially(message)
        return None

    def _can_publish(self, message: MessageRecord) -> bool:
        if self._in_flight_bytes > _WINDOW_BYTES:
            return False
        if message.bridge_state == UNCHECKED:
            return self._client.is_connected
        return self._peer.is_reachable

    async def _wait_until(
        self, condition: Callable[[], object], timeout: float | None = None
    ) -> None:
        self._is_waiting = True
        await self._peer.wait_until(condition, timeout)
        self._is_waiting = False

    def _encode(self, message: MessageRecord, predecessor_id: str | None) -> tuple[str, bytes]:
        """Return the topic and payload of `message`, or raise if the payload is too large."""
        peer, template = self._peer, self._topics.template
        if peer.card and message.bridge_state != UNCHECKED:
            template = peer.card.topics.request or template
        topic = expand_template(template, message.envelope.sender, peer.display_name)
        params = self._context.get_params(message)
        payload = payloads.encode_request(message, peer.display_name, params, predecessor_id)
        if error := self._client.get_size_error(topic, payload):
            raise error
        return topic, payload

    def _enqueue_pipelined(self, message: MessageRecord) -> Completion:
        sender = message.envelope.sender
        predecessor = self._last_by_sender.get(sender)
        # A cancelled or expired predecessor is still named, as earlier requests may be in flight.
        predecessor_id = predecessor.envelope.id if predecessor and self._in_flight else ""
        topic, payload = self._encode(message, predecessor_id)
        self._uncommitted.append((message, topic, payload, message.transmitted))
        self._has_uncommitted.set()
        if not message.transmitted:
            self._context.set_bridge_state(message)
        if not self._in_flight:
            self._last_by_sender.clear()
        self._last_by_sender[sender] = message
        confirmed = asyncio.get_running_loop().create_future()
        self._in_flight[message.row_id] = confirmed, len(payload)
        self._in_flight_bytes += len(payload)
        if self._timer is None:
            self._start_timer()
        return lambda: confirmed

    async def _publish_after_commits(self) -> None:
        """Publish pipelined requests in batches, each after the commit of `transmitted`."""
        while True:
            await self._has_uncommitted.wait()
            self._has_uncommitted.clear()
            batch, self._uncommitted = self._uncommitted, []
            await self._context.wait_for_commit()
            for message, topic, payload, was_transmitted in batch:
                if _is_pending(message):
                    on_ack = partial(self._handle_pipelined_ack, message, topic, was_transmitted)
                    self._client.publish(topic, payload, on_ack)

    def _handle_pipelined_ack(
        self, message: MessageRecord, topic: str, was_transmitted: bool, reason_code: int
    ) -> None:
        try:
            self._apply_ack(message, topic, reason_code, was_transmitted)
        except ConduitError as error:
            self._context.transition_to(message, states.FAILED, ErrorInfo.of(error))

    def _start_timer(self) -> None:
        """Time the oldest request, so that another sender's progress cannot hide its loss."""
        self._timer = asyncio.get_running_loop().call_later(
            next(self._backoff), self._handle_timeout, next(iter(self._in_flight))
        )

    def _handle_timeout(self, row_id: int) -> None:
        self._timer = None
        if row_id in self._in_flight:
            self._rewind()
            return
        self._backoff = iter_backoff_delays(*_RETRANSMIT_SECONDS)
        if self._in_flight:
            self._start_timer()

    def _rewind(self) -> None:
        self._rewind_count += 1
        self._loop.rewind()
        for confirmed, _ in self._in_flight.values():
            if not confirmed.done():
                confirmed.set_result(None)
        self._in_flight.clear()
        self._in_flight_bytes = 0
        self._peer.notify_waiters()

    async def _deliver_serially(self, message: MessageRecord) -> None:
        def is_finished() -> bool:
            return not _is_pending(message) or bool(message.transmitted and message.bridge_state)

        backoff = iter_backoff_delays(*_RETRANSMIT_SECONDS)
        while not is_finished():
            await self._wait_until(lambda: is_finished() or self._can_publish(message))
            await self._subscribe_to_responses(message.envelope.sender)
            return_count = self._return_count
            if self._can_publish(message) and _is_pending(message):
                await self._publish_once(message)
            await self._wait_until(
                lambda: is_finished() or self._return_count > return_count,  # noqa: B023
                next(backoff),
            )
        if message.state == states.QUEUED:
            self._context.transition_to(message, states.FAILED, _UNCONFIRMED)

    async def _publish_once(self, message: MessageRecord) -> None:
        context, card, was_transmitted = self._context, self._peer.card, message.transmitted
        topic, payload = self._encode(message, None)
        mode = message.bridge_state or ("" if card and card.drops_duplicates else _AT_MOST_ONCE)
        context.set_bridge_state(message, mode)
        if was_transmitted and mode:  # The card no longer promises to drop duplicates.
            return
        await context.wait_for_commit()
        if not (self._client.is_connected and _is_pending(message)):
            context.set_bridge_state(message, mode, transmitted=was_transmitted)
            return
        # A peer that drops duplicates sends receipts, which are better evidence than a PUBACK.
        publish = self._client.publish_unmonitored if mode else self._client.publish_and_wait
        reason_code = await publish(topic, payload)
        if reason_code is None or message.state not in (states.QUEUED, states.ACCEPTED):
            return
        if self._client.get_ack_error(topic, reason_code):
            context.set_bridge_state(message, mode, transmitted=was_transmitted)
        elif mode:
            self._diagnostics.clear_warning(message.envelope.sender, self._peer.name)
        self._apply_ack(message, topic, reason_code, was_transmitted)

    def _apply_ack(
        self, message: MessageRecord, topic: str, reason_code: int, was_transmitted: bool
    ) -> None:
        """Record a PUBACK. Raise its error if the message certainly cannot be delivered."""
        if message.state not in (states.QUEUED, states.ACCEPTED):
            return
        error = self._client.get_ack_error(topic, reason_code) if reason_code else None
        if error is None:
            self._context.transition_to(message, states.ACCEPTED)
            return
        self._diagnostics.add_warning(message.envelope.sender, self._peer.name, error.message)
        if message.bridge_state == UNCHECKED or not (error.retriable or was_transmitted):
            raise error
        self._context.transition_to(message, message.state, ErrorInfo.of(error))
