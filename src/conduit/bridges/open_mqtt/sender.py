"""Outbound open requests: response handling, cancellation and probes."""

import asyncio
from uuid import uuid4

from conduit.bridges.base import BridgeContext
from conduit.bridges.open_mqtt import payloads
from conduit.bridges.open_mqtt.broker_client import BrokerClient, Purpose
from conduit.bridges.open_mqtt.diagnostics import OpenDiagnostics
from conduit.bridges.open_mqtt.payloads import MalformedPayloadError, OpenHeader, OpenResponse
from conduit.bridges.open_mqtt.peer_delivery import UNCHECKED
from conduit.bridges.open_mqtt.peers import OpenPeer, OpenPeerDirectory
from conduit.bridges.open_mqtt.topics import TopicScheme
from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.message import ErrorInfo, MessageRecord, UnreadKind

_MAX_TRACKED_MESSAGES = 1000
_NOT_CANCELLABLE = ErrorInfo(
    ErrorCode.NOT_ALLOWED, "This peer does not support cancellation, so it may still answer."
)


class OpenSender:
    """Applies peers' responses to the messages that this node sent.

    A message is tracked from its receipt or cancellation until its outcome, if the peer answers
    probes. Its state is queried again whenever the peer becomes reachable.
    """

    def __init__(
        self,
        context: BridgeContext,
        topics: TopicScheme,
        client: BrokerClient,
        peers: OpenPeerDirectory,
        diagnostics: OpenDiagnostics,
    ) -> None:
        self._context = context
        self._topics = topics
        self._client = client
        self._peers = peers
        self._diagnostics = diagnostics
        keys = [key.partition("/") for key in context.get_all_state()]
        self._sender_names = {name for kind, _, name in keys if kind == "sender"}
        self._tracked_row_ids = {int(row): None for kind, _, row in keys if kind == "followed"}
        self._probes: dict[str, asyncio.Event] = {}

    def get_filters(self) -> dict[str, Purpose]:
        topics = (self._topics.get_response_topic(name, "+") for name in self._sender_names)
        return dict.fromkeys(topics, Purpose.MESSAGES)

    async def subscribe_to_responses(self, sender: str) -> None:
        """Subscribe to responses for the agent `sender`, or raise the broker's refusal."""
        topic_filter = self._topics.get_response_topic(sender, "+")
        if self._client.is_subscribed(topic_filter):
            return
        if sender not in self._sender_names:
            self._sender_names.add(sender)
            self._context.put_state(f"sender/{sender}", b"")
        await self._client.sync_subscriptions()
        if error := self._client.refusals.get(topic_filter):
            raise error

    def handle_response(self, responder: str, requester: str, payload: bytes) -> bool:
        """Apply a response. Return False unless it concerns a message sent to `responder`."""
        if requester not in self._sender_names:
            return False
        response = payloads.decode(payload, OpenResponse)
        if probe := self._probes.get(response.request_id):
            probe.set()
            return True
        context, name = self._context, responder.lower()
        message = context.find_message(requester, response.request_id)
        if not (message and message.transmitted and not message.destination_node_id):
            return False
        if message.envelope.recipient != f"{name}@{context.name}":
            return False
        state, error = response.get_state(), response.get_error_info()
        if error and error.code == ErrorCode.WRONG_TOPIC:
            self._diagnostics.add_warning(requester, name, error.message)
        elif state != payloads.PROBED_STATE:
            self._diagnostics.clear_warning(requester, name)
        if state == states.ANSWERED:
            context.store_reply(message, payloads.compact_json(response.result))
        elif state in states.FAILURE_STATES:
            final_state = state if message.can_transition_to(state) else states.FAILED
            error = error or ErrorInfo(state, f"{name} reported the state {state}.")
            context.transition_to(message, final_state, error)
        elif state in (states.DELIVERED, states.READ):
            context.transition_to(message, state, error)
            if message.state not in states.TERMINAL_STATES and name in self._peers.by_name:
                self._track(self._peers.by_name[name], message)
        elif state == states.QUEUED and message.unread_kind == UnreadKind.REQUEST:
            context.transition_to(message, message.state, error)
        elif state not in (payloads.PROBED_STATE, *states.PROGRESS):
            raise MalformedPayloadError("it has no known state, result or error")
        return True

    def handle_message_change(self, peer: OpenPeer, message: MessageRecord) -> None:
        is_terminal = message.state in states.TERMINAL_STATES
        if is_terminal and not message.is_unconfirmed:
            if message.row_id in self._tracked_row_ids:
                self._untrack(message.row_id)
        elif message.transmitted and (is_terminal or message.cancel_requested):
            is_tracked = self._track(peer, message)
            if is_tracked and message.cancel_requested:
                self._query_state(peer, message)
            elif not (is_terminal or message.error):
                self._context.transition_to(message, message.state, _NOT_CANCELLABLE)

    def handle_peer_reachable(self, peer: OpenPeer) -> None:
        """Query the tracked messages, because the broker may have lost their outcomes."""
        for row_id in list(self._tracked_row_ids):
            message = self._context.get_message(row_id)
            if message is None:
                self._untrack(row_id)
            elif message.envelope.recipient == peer.mailbox and (
                message.unread_kind != UnreadKind.REQUEST
            ):
                self._query_state(peer, message)

    async def probe_peer(self, peer: OpenPeer, sender: str) -> None:
        """Return when the peer has responded to a probe, which starts no handler."""
        await self.subscribe_to_responses(sender)
        request_id, topic = uuid4().hex, self._peers.get_request_topic(peer, sender)
        responded = self._probes[request_id] = asyncio.Event()
        try:
            header = OpenHeader(request_id, sender, peer.display_name)
            payload = payloads.encode_envelope(header, payloads.PROBE_METHOD)
            reason_code = await self._client.publish_unmonitored(topic, payload)
            if error := self._client.get_ack_error(topic, reason_code or 0):
                raise error
            await responded.wait()
            self._diagnostics.clear_warning(sender, peer.name)
        finally:
            del self._probes[request_id]

    def _track(self, peer: OpenPeer, message: MessageRecord) -> bool:
        """Track `message` if the peer can be queried about it, and return whether it is tracked."""
        if message.row_id in self._tracked_row_ids:
            return True
        if not (peer.card and peer.card.answers_probes) or message.bridge_state == UNCHECKED:
            return False
        self._tracked_row_ids[message.row_id] = None
        self._context.put_state(f"followed/{message.row_id}", b"")
        if len(self._tracked_row_ids) > _MAX_TRACKED_MESSAGES:
            self._untrack(next(iter(self._tracked_row_ids)))
        return True

    def _untrack(self, row_id: int) -> None:
        del self._tracked_row_ids[row_id]
        self._context.put_state(f"followed/{row_id}", None)

    def _query_state(self, peer: OpenPeer, message: MessageRecord) -> None:
        if peer.card and peer.card.answers_probes:
            method = payloads.CANCEL_METHOD if message.cancel_requested else payloads.PROBE_METHOD
            header = OpenHeader(message.envelope.id, message.envelope.sender, peer.display_name)
            topic = self._peers.get_request_topic(peer, header.sender)
            self._client.publish(topic, payloads.encode_envelope(header, method))
