"""Inbound open requests: admission within rate limits, near-miss reports, and responses."""

import asyncio
import time
from collections import OrderedDict
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from conduit import limits
from conduit.bridges.base import BridgeContext
from conduit.bridges.open_mqtt import payloads
from conduit.bridges.open_mqtt.broker_client import BrokerClient
from conduit.bridges.open_mqtt.diagnostics import OpenDiagnostics
from conduit.bridges.open_mqtt.exposure import Exposure
from conduit.bridges.open_mqtt.payloads import MalformedPayloadError, OpenEnvelope, OpenHeader
from conduit.bridges.open_mqtt.topics import TopicScheme
from conduit.errors import ConduitError, ErrorCode
from conduit.links.mqtt_errors import FIRST_FAILURE_CODE, QUOTA_EXCEEDED, create_publish_error
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord, SendRequest, UnreadKind

MAX_UNREAD_MESSAGES = 1000
MAX_BYTES_PER_DAY = 64 * limits.MIB

_ROW_OVERHEAD_BYTES = limits.KIB
_MAX_UNACKED_REPLIES = 256
_MAX_TRACKED_STREAMS = 1000
_RECEIPT_DELAY_SECONDS = 0.05
_QUOTA_RETRY_SECONDS = 1.0
_MAILBOX_FULL = ErrorInfo(
    ErrorCode.MAILBOX_FULL, "The recipient is at its limit for open requests. Send it again later."
)
_CANCELLED_BEFORE_ARRIVAL = ErrorInfo(ErrorCode.CANCELLED, "Cancelled before it arrived.")
_REPLY_HAS_ATTACHMENTS = ErrorInfo(
    ErrorCode.TOO_LARGE,
    "The answer has files, which open mode cannot carry. Pair the machines instead.",
)
_decode_header = msgspec.json.Decoder(OpenHeader).decode


class TokenBucket:
    """Holds up to `capacity` tokens, and refills from empty in `refill_seconds`."""

    def __init__(self, capacity: float, refill_seconds: float) -> None:
        self._capacity = self._tokens = capacity
        self._rate = capacity / refill_seconds
        self._updated_at = time.monotonic()

    def try_consume(self, cost: float = 1) -> bool:
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._updated_at) * self._rate, self._capacity)
        self._updated_at = now
        if cost > self._tokens:
            return False
        self._tokens -= cost
        return True


class OpenReceiver:
    """Stores open requests as unverified messages, and publishes their state to the senders.

    A message's `bridge_state` is its `OpenHeader` as JSON.
    """

    def __init__(
        self,
        context: BridgeContext,
        topics: TopicScheme,
        client: BrokerClient,
        exposure: Exposure,
        diagnostics: OpenDiagnostics,
    ) -> None:
        self._context = context
        self._topics = topics
        self._client = client
        self._exposure = exposure
        self._diagnostics = diagnostics
        self._storage_budget = TokenBucket(MAX_BYTES_PER_DAY, 24 * 3600)
        self._near_miss_budget = TokenBucket(100, 3600)
        self._response_budget = TokenBucket(2000, 60)  # For responses to no new request.
        self._last_request_ids: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._unacked_row_ids: set[int] = set()
        self._unreported_row_ids: set[int] = set()
        self._has_waiting_replies = False
        self._delayed_receipts: dict[int, MessageRecord] = {}
        self._receipt_timer: asyncio.TimerHandle | None = None
        self._retry_timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        for timer in filter(None, (self._receipt_timer, self._retry_timer)):
            timer.cancel()

    def handle_envelope(self, topic: str, payload: bytes) -> None:
        envelope, extra = payloads.decode_envelope(payload)
        sender, name = envelope.sender.lower(), envelope.to.lower()
        if not self._exposure.get_card(name):
            raise MalformedPayloadError("its recipient is not exposed on this node")
        expected_topic = self._topics.get_request_topic(envelope.sender, name)
        mailbox = f"{sender}@{self._context.name}"
        if topic != expected_topic:
            self._report_near_miss(envelope, mailbox, topic, expected_topic)
            return
        self._diagnostics.clear_warning(sender, name)
        existing = self._context.find_message(mailbox, str(envelope.request_id))
        if envelope.method in (payloads.PROBE_METHOD, payloads.CANCEL_METHOD):
            is_for_recipient = existing and existing.envelope.recipient == name
            self._handle_query(envelope, existing if is_for_recipient else None)
        elif not existing and self._is_out_of_order(envelope.predecessor_id, mailbox, name):
            return  # The sender times out, and retransmits from the missing predecessor.
        elif existing or self._has_capacity(name, len(payload)):
            self._store_request(envelope, extra, mailbox, is_duplicate=existing is not None)
        else:
            self._diagnostics.count_drop("flooding")
            if self._response_budget.try_consume():
                self._publish_stateless(envelope.header, states.QUEUED, _MAILBOX_FULL)

    def handle_message_change(self, message: MessageRecord) -> None:
        """Publish the committed state of a message from an open peer."""
        row_id = message.row_id
        if not message.bridge_state or row_id in self._unacked_row_ids:
            return
        if message.unread_kind != UnreadKind.REPLY:
            if row_id not in self._delayed_receipts:
                self._publish_receipt(message)
            return
        self._unreported_row_ids.discard(row_id)
        self._delayed_receipts.pop(row_id, None)
        if len(self._unacked_row_ids) < _MAX_UNACKED_REPLIES:
            topic, payload = self._encode_response(message)
            if self._client.publish(topic, payload, partial(self._handle_ack, message, topic)):
                self._unacked_row_ids.add(row_id)
                return
        self._has_waiting_replies = True

    def handle_connection_change(self) -> None:
        self._unacked_row_ids.clear()
        self._publish_waiting_replies()

    def _publish_receipt(self, message: MessageRecord) -> None:
        is_first = message.row_id in self._unreported_row_ids
        self._unreported_row_ids.discard(message.row_id)
        # A handler that was assigned the request at once is about to start, so `read` follows.
        if not (is_first and message.state == states.DELIVERED and message.worker_token):
            self._client.publish(*self._encode_response(message))

    def _is_out_of_order(self, predecessor_id: str, mailbox: str, name: str) -> bool:
        return bool(
            predecessor_id
            and self._last_request_ids.get((mailbox, name)) != predecessor_id
            and not self._context.find_message(mailbox, predecessor_id)
        )

    def _has_capacity(self, name: str, size: int) -> bool:
        if self._context.get_unread_count(name) >= MAX_UNREAD_MESSAGES:
            return False
        return self._storage_budget.try_consume(size + _ROW_OVERHEAD_BYTES)

    def _store_request(
        self, envelope: OpenEnvelope, extra: dict[str, Any], mailbox: str, *, is_duplicate: bool
    ) -> None:
        """Submit an open peer's request to a local agent, as an unverified message."""
        request = SendRequest(
            mailbox,
            f"{envelope.to}@{self._context.node_name}",
            envelope.method,
            payloads.compact_json(envelope.params),
            str(envelope.request_id),
            retain_id=True,
            verified=False,
            reply_to=envelope.reply_to or "",
            extra=extra,
            created_at=envelope.unix_time,
        )
        # A refused request is not stored, but its successor is still in order.
        self._last_request_ids[mailbox, envelope.to.lower()] = request.id
        if len(self._last_request_ids) > _MAX_TRACKED_STREAMS:
            self._last_request_ids.popitem(last=False)
        try:
            message = self._context.send(request)
        except ConduitError as error:
            self._respond_if_allowed(envelope.header, states.FAILED, ErrorInfo.of(error))
            return
        if is_duplicate:
            self._repeat_response(message)
            return
        header = payloads.encode(envelope.header).decode()
        self._context.set_bridge_state(message, header, transmitted=False)
        if envelope.delay_ack:
            self._delayed_receipts[message.row_id] = message
            if self._receipt_timer is None:
                self._schedule_receipts(message.row_id)
        else:
            self._unreported_row_ids.add(message.row_id)

    def _schedule_receipts(self, last_row_id: int) -> None:
        self._receipt_timer = asyncio.get_running_loop().call_later(
            _RECEIPT_DELAY_SECONDS, self._publish_delayed_receipts, last_row_id
        )

    def _publish_delayed_receipts(self, last_row_id: int) -> None:
        """Publish receipts for the requests up to `last_row_id` that still have no outcome."""
        self._receipt_timer = None
        for row_id in [row_id for row_id in self._delayed_receipts if row_id <= last_row_id]:
            self._context.request_notification(self._delayed_receipts.pop(row_id))
        if self._delayed_receipts:
            self._schedule_receipts(next(reversed(self._delayed_receipts)))

    def _handle_query(self, envelope: OpenEnvelope, message: MessageRecord | None) -> None:
        is_cancel = envelope.method == payloads.CANCEL_METHOD
        if message is None and is_cancel:
            self._respond_if_allowed(envelope.header, states.CANCELLED, _CANCELLED_BEFORE_ARRIVAL)
        elif message is None:
            self._respond_if_allowed(envelope.header, payloads.PROBED_STATE, None)
        else:
            if is_cancel and not message.cancel_requested:
                self._context.cancel(message)
            self._repeat_response(message)

    def _report_near_miss(
        self, envelope: OpenEnvelope, mailbox: str, topic: str, expected_topic: str
    ) -> None:
        if not self._near_miss_budget.try_consume():
            self._diagnostics.count_drop("flooding")
            return
        sender, name = envelope.sender.lower(), envelope.to.lower()
        printable = "".join(c if c.isprintable() else "?" for c in topic[:300])
        text = (
            f"{sender} published to {printable}, but {name} listens on {expected_topic}, so "
            f"nothing was run. Publish to {expected_topic}, as the card at "
            f"{self._topics.get_card_topic(name)} says."
        )
        error = ErrorInfo(ErrorCode.WRONG_TOPIC, text)
        self._diagnostics.add_warning(sender, name, text)
        # A distinct id lets the same request run when it arrives on the right topic.
        request_id = f"near-miss:{envelope.request_id}"[: limits.ID_LENGTH]
        if not self._context.find_message(mailbox, request_id):
            method = envelope.method[: limits.METHOD_LENGTH]
            self._context.record_failure(mailbox, request_id, name, method, error)
        self._respond_if_allowed(envelope.header, states.FAILED, error)

    def _respond_if_allowed(self, request: OpenHeader, state: str, error: ErrorInfo | None) -> None:
        if self._response_budget.try_consume():
            self._publish_stateless(request, state, error)
        else:
            self._diagnostics.count_drop("flooding")

    def _publish_stateless(self, request: OpenHeader, state: str, error: ErrorInfo | None) -> None:
        """Respond to a request that has no stored message."""
        topic = self._topics.get_response_topic(request.sender, request.to.lower())
        self._client.publish(topic, payloads.encode_response(request, state, error=error))

    def _repeat_response(self, message: MessageRecord) -> None:
        """Publish the message's state again, after the next commit, which it may depend on."""
        if self._response_budget.try_consume(1 + len(self._context.get_result(message)) / 10_000):
            self._context.request_notification(message)
        else:
            self._diagnostics.count_drop("flooding")

    def _handle_ack(self, message: MessageRecord, topic: str, reason_code: int) -> None:
        self._unacked_row_ids.discard(message.row_id)
        if reason_code == QUOTA_EXCEEDED:
            self._retry_timer = self._retry_timer or asyncio.get_running_loop().call_later(
                _QUOTA_RETRY_SECONDS, self._retry_replies
            )
            return
        if reason_code >= FIRST_FAILURE_CODE:
            text = create_publish_error(self._client.label, topic, reason_code).message
            self._diagnostics.add_warning(message.envelope.recipient, message.envelope.sender, text)
        self._context.ack_reply(message)
        if self._has_waiting_replies and not self._unacked_row_ids:
            self._publish_waiting_replies()

    def _retry_replies(self) -> None:
        self._retry_timer = None
        self._publish_waiting_replies()

    def _publish_waiting_replies(self) -> None:
        replies = list(islice(self._context.iter_replies(), _MAX_UNACKED_REPLIES))
        self._has_waiting_replies = len(replies) == _MAX_UNACKED_REPLIES
        for message in replies:
            self._context.request_notification(message)

    def _encode_response(self, message: MessageRecord) -> tuple[str, bytes]:
        """Return the topic and payload that report the state of `message`."""
        request = _decode_header(message.bridge_state)
        topic = self._topics.get_response_topic(request.sender, message.envelope.recipient)
        result = self._context.get_result(message) if message.state == states.ANSWERED else None
        payload = payloads.encode_response(request, message.state, result, message.public_error)
        size_error = self._client.get_size_error(topic, payload)
        if size_error or message.reply_attachments:
            error = ErrorInfo.of(size_error) if size_error else _REPLY_HAS_ATTACHMENTS
            payload = payloads.encode_response(request, states.FAILED, error=error)
        return topic, payload
