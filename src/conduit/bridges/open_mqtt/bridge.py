"""The open-mode bridge: one MQTT session, and the dispatch of its messages."""

import asyncio
import contextlib
import time
from hashlib import blake2b
from typing import Any

from conduit import limits
from conduit.bridges.base import Bridge, BridgeContext, Check
from conduit.bridges.broker_checks import check_broker, create_failed_check
from conduit.bridges.open_mqtt import payloads
from conduit.bridges.open_mqtt.broker_client import BrokerClient, Purpose
from conduit.bridges.open_mqtt.diagnostics import OpenDiagnostics
from conduit.bridges.open_mqtt.exposure import Exposure
from conduit.bridges.open_mqtt.peer_delivery import UNCHECKED, PeerDelivery
from conduit.bridges.open_mqtt.peers import OpenPeer, OpenPeerDirectory
from conduit.bridges.open_mqtt.receiver import OpenReceiver
from conduit.bridges.open_mqtt.sender import OpenSender
from conduit.bridges.open_mqtt.topics import DEFAULT_TEMPLATE, TopicScheme
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.links.broker_url import DEFAULT_BROKER, parse_broker
from conduit.links.mqtt_connection import MqttConnection
from conduit.links.mqtt_packets import MqttOptions, Will, topic_matches
from conduit.links.mqtt_probe import RoundTripProbe
from conduit.links.mqtt_session import MqttSession
from conduit.model.message import MessageRecord, SendRequest

_DUPLICATE_WINDOW_SECONDS = 0.05
_FIRST_CONNECT_TIMEOUT_SECONDS = 5.0


class OpenBridge(Bridge):
    """Exchanges plain JSON with unpaired MQTT clients.

    The persisted settings are `url`, `topic`, and `standing`, which is true if bare names may
    resolve to this bridge without `--open`.
    """

    def __init__(self, context: BridgeContext, settings: dict[str, Any]) -> None:
        super().__init__(context, settings)
        self.broker = parse_broker(str(settings.get("url") or DEFAULT_BROKER))
        self.topics = topics = TopicScheme(str(settings.get("topic") or DEFAULT_TEMPLATE))
        self.label = self.broker.label
        self.is_persistent = bool(settings.get("standing"))
        presence_topic = topics.get_node_topic(self._derive_token("topics"), "presence")
        self._probe_topic = topics.get_node_topic(self._derive_token("topics"), "probe")
        self._probe = RoundTripProbe()
        self._active_probe_count = 0
        self._task: asyncio.Task[Any] | None = None
        self._needs_sync = asyncio.Event()
        self._deliveries: dict[str, PeerDelivery] = {}
        self._previous_message = ("", b"", 0.0)
        self.client = client = BrokerClient(self.label, self._get_filters, self._is_stopping)
        self._diagnostics = diagnostics = OpenDiagnostics(context)
        self.peers = OpenPeerDirectory(context, topics, client, self._handle_peer_reachable)
        self.exposure = Exposure(context, self.broker, topics, client, presence_topic)
        self.sender = OpenSender(context, topics, client, self.peers, diagnostics)
        self._receiver = OpenReceiver(context, topics, client, self.exposure, diagnostics)
        options = MqttOptions(
            self._derive_token("client"),
            max_incoming=limits.PARAMS_BYTES,
            will=Will(presence_topic, b""),
            coalesce_writes=True,
        )
        self._session = MqttSession(self.broker, options, self)

    async def run(self) -> None:
        self._task = asyncio.current_task()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._session.run())
                while True:
                    self._needs_sync.clear()
                    for name, peer in self.peers.by_name.items():
                        if name not in self._deliveries and self.context.get_card(peer.mailbox):
                            self._deliveries[name] = self._create_delivery(peer)
                            tasks.create_task(self._deliveries[name].run())
                    await self.client.sync_subscriptions()
                    self.exposure.publish_cards()
                    await self._needs_sync.wait()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None  # The node detects a store failure by its type.
        finally:
            self._receiver.close()

    async def wait_for_first_attempt(self, timeout: float = _FIRST_CONNECT_TIMEOUT_SECONDS) -> None:
        """Give a bridge that has just started up to `timeout` seconds to connect."""
        with contextlib.suppress(ConduitError, TimeoutError):
            await asyncio.wait_for(self.wait_until_ready(), timeout)

    async def look_up_peer(self, display_name: str) -> OpenPeer:
        """Return a peer that has a card. While the broker is down, only a stored card counts."""
        if not (self.up or self.last_error):
            await self.wait_for_first_attempt()
        peer = self.peers.by_name.get(display_name.lower())
        if self.last_error and not (peer and peer.has_current_card):
            raise self.last_error
        return await self.peers.look_up_peer(display_name)

    def can_send_immediately(self, display_name: str) -> bool:
        """Whether a send needs no `look_up_peer` first."""
        peer = self.peers.by_name.get(display_name.lower())
        return bool(peer and peer.is_reachable and not (peer.card_error or peer.lookup_count))

    def check_request(self, request: SendRequest, display_name: str) -> None:
        """Raise if open mode cannot carry `request`."""
        if request.attachments:
            raise ConduitError(
                ErrorCode.NOT_ALLOWED,
                "Open mode carries no files.",
                hint="Pair the machines first.",
                example=Example("invite"),
            )
        if request.method in (payloads.PROBE_METHOD, payloads.CANCEL_METHOD):
            cause = f"The method {request.method} is reserved."
            raise ConduitError(ErrorCode.UNKNOWN_METHOD, cause, example=Example("doctor"))
        header = payloads.OpenHeader(request.id, request.sender, display_name)
        payload = payloads.encode_envelope(
            header, request.method, request.params, extra=request.extra
        )
        topic = self.topics.get_request_topic(request.sender, display_name)
        if error := self.client.get_size_error(topic, payload):
            raise error

    def queue_unchecked(self, request: SendRequest, display_name: str) -> MessageRecord:
        """Queue `request` for one publish to this node's own template, ignoring any card."""
        message = self.context.send(request, self.peers.add_unchecked(display_name))
        self.context.set_bridge_state(message, UNCHECKED, transmitted=False)
        return message

    def has_unsent_messages(self) -> bool:
        pending = (self.context.iter_pending(card.name) for card in self.context.list_agents())
        return any(not message.transmitted for messages in pending for message in messages)

    def handle_directory_change(self) -> None:
        self._needs_sync.set()

    def handle_resume(self) -> None:
        self._session.handle_resume()

    def handle_message_change(self, message: MessageRecord) -> None:
        name, _, namespace = message.envelope.recipient.partition("@")
        if namespace != self.context.name:
            self._receiver.handle_message_change(message)
        elif peer := self.peers.by_name.get(name):
            self.sender.handle_message_change(peer, message)
            if delivery := self._deliveries.get(name):
                delivery.handle_message_change(message)

    def get_details(self) -> dict[str, Any]:
        return {
            "topic": self.topics.template,
            "exposed": self.exposure.list_names(),
            "dropped": self._diagnostics.get_drop_counts(),
        }

    async def run_checks(self) -> list[Check]:
        name = f"bridge {self.context.name}"
        checks = await check_broker(name, self, self._session, self._verify_round_trip)
        errors = [*self.client.refusals.values(), *self.exposure.list_errors()]
        checks += [create_failed_check(f"{name}: ACL", error) for error in errors]
        for agent in self.exposure.list_names():
            if self.exposure.has_name_conflict(agent):
                cause = (
                    f"Another client of {self.label} is also {agent}, and receives its requests."
                )
                checks.append(Check(f"{name}: {agent}", False, cause, "Rename one of them."))
            elif self.client.is_subscribed(self.exposure.get_request_filter(agent)):
                detail = f"{agent} listens on {self.topics.get_request_topic('{from}', agent)}"
                checks.append(Check(f"{name}: {agent}", True, detail))
        fix = "Make the sender's topic and the recipient's subscription agree."
        checks += [
            Check(f"{name}: topics", False, text, fix) for text in self._diagnostics.list_warnings()
        ]
        counts = [
            f"{count:,} {kind}" for kind, count in self._diagnostics.get_drop_counts().items()
        ]
        return [*checks, Check(f"{name}: dropped", True, ", ".join(counts) or "nothing")]

    async def prepare_connection(self, connection: MqttConnection) -> None:
        if not connection.retain_available:
            raise ConduitError(
                ErrorCode.BROKER_REFUSED,
                f"{self.label} does not support retained messages, which open mode's cards need.",
                hint="Enable them, or pair the machines instead.",
            )
        self.client.set_connection(connection)
        self.peers.handle_connection_change()
        self.exposure.handle_connection_change()
        self._receiver.handle_connection_change()
        await self.client.sync_subscriptions()
        if connection.closed.done():
            raise connection.closed.result()

    def handle_connected(self, connection: MqttConnection) -> None:
        self.exposure.publish_cards()
        self.set_status(None)

    def handle_disconnected(self, connection: MqttConnection) -> None:
        self.up = False
        if self._is_stopping():
            self.exposure.publish_departure(remove_cards=not self.context.is_configured())
        else:
            self.client.set_connection(None)
            self.peers.handle_connection_change()

    def handle_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if self._is_duplicate_delivery(topic, payload) or self._is_stopping():
            return
        if topic == self._probe_topic:
            self._probe.handle_payload(payload)
        elif len(payload) > payloads.MAX_PAYLOAD_BYTES:
            self._diagnostics.count_drop("oversized")
        else:
            try:
                self._dispatch_message(topic, payload, retained)
            except payloads.MalformedPayloadError:
                filters = map(self.exposure.get_request_filter, self.exposure.list_names())
                if any(
                    topic_matches(name, topic) for name in (*filters, *self.sender.get_filters())
                ):
                    self._diagnostics.count_drop("junk")

    def _dispatch_message(self, topic: str, payload: bytes, retained: bool) -> None:
        match self.topics.split_levels(topic):
            case [name, "card"]:
                self.peers.handle_card(name, payload)
                self._needs_sync.set()  # The card may name a new presence topic.
                if not retained:
                    self.exposure.handle_card(name, payload)
            case [responder, requester, "res"] if self.sender.handle_response(
                responder, requester, payload
            ):
                pass
            case _ if not self.peers.handle_presence(topic, payload):
                self._receiver.handle_envelope(topic, payload)

    def _is_duplicate_delivery(self, topic: str, payload: bytes) -> bool:
        """A broker may send one copy for each matching subscription, and the filters overlap."""
        now, (last_topic, last_payload, last_time) = time.monotonic(), self._previous_message
        is_recent = now - last_time < _DUPLICATE_WINDOW_SECONDS
        is_duplicate = is_recent and topic == last_topic and payload == last_payload
        self._previous_message = ("", b"", 0.0) if is_duplicate else (topic, payload, now)
        return is_duplicate and not topic.endswith(("/card", "/presence"))

    def _derive_token(self, purpose: str) -> str:
        """Return a stable id that reveals neither the node's team identity nor its other ids."""
        text = f"{self.context.client_id} {self.context.name} {purpose}"
        return blake2b(text.encode(), digest_size=11).hexdigest()

    def _is_stopping(self) -> bool:
        return self._task is not None and self._task.cancelling() > 0

    def _create_delivery(self, peer: OpenPeer) -> PeerDelivery:
        return PeerDelivery(
            self.context,
            peer,
            self.topics,
            self.client,
            self._diagnostics,
            self.sender.subscribe_to_responses,
        )

    def _handle_peer_reachable(self, peer: OpenPeer) -> None:
        self.sender.handle_peer_reachable(peer)
        if delivery := self._deliveries.get(peer.name):
            delivery.handle_peer_reachable()

    def _get_filters(self) -> dict[str, Purpose]:
        # Responses are subscribed first, since a card's arrival triggers state queries.
        filters = self.sender.get_filters() | self.exposure.get_filters() | self.peers.get_filters()
        return filters | ({self._probe_topic: Purpose.STATE} if self._active_probe_count else {})

    async def _verify_round_trip(self, connection: MqttConnection) -> None:
        self._active_probe_count += 1
        try:
            await self.client.sync_subscriptions()
            if error := self.client.refusals.get(self._probe_topic):
                raise error
            await self._probe.verify_round_trip(connection, self._probe_topic)
        finally:
            self._active_probe_count -= 1
            self._needs_sync.set()
