"""The open peers that the user has addressed, with their last known cards."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from conduit.bridges.base import BridgeContext
from conduit.bridges.open_mqtt import payloads
from conduit.bridges.open_mqtt.broker_client import BrokerClient, Purpose
from conduit.bridges.open_mqtt.payloads import MalformedPayloadError, OpenCard
from conduit.bridges.open_mqtt.topics import TopicScheme, expand_template
from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import Card
from conduit.model.names import is_mailbox, quote_text

RETAINED_TIMEOUT_SECONDS = 0.7
"""MQTT does not signal that a topic has no retained message, so a lookup ends by timeout."""

_MAX_LISTED_CARDS = 200


class OpenPeer:
    """One peer's state. Only `OpenPeerDirectory` writes it."""

    def __init__(self, mailbox: str, display_name: str, card: OpenCard | None = None) -> None:
        self.mailbox = mailbox
        self.name = mailbox.partition("@")[0]
        self.display_name = display_name  # Topics are case-sensitive, and names are not.
        self.card = card
        self.card_error: ConduitError | None = None  # Why its latest card is unusable.
        self.has_current_card = False  # `card` is from this broker and prefix.
        self.is_card_retained = False  # The broker delivered the card on this connection.
        self.is_reachable = False
        self.lookup_lock = asyncio.Lock()  # Stops a later send from overtaking a lookup.
        self.lookup_count = 0  # The lookups that hold or wait for `lookup_lock`.
        self._changed = asyncio.Event()

    @property
    def presence_topic(self) -> str:
        return self.card.topics.presence if self.card else ""

    def notify_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def wait_until(
        self, condition: Callable[[], object], timeout: float | None = None
    ) -> None:
        """Evaluate `condition` after each `notify_waiters`, until it is true or `timeout` ends."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._changed.wait()


class _StoredPeer(msgspec.Struct):
    """The persisted record of an open peer."""

    display_name: str = msgspec.field(name="spelling")
    card: OpenCard | None = None
    origin: str = ""


class OpenPeerDirectory:
    """Tracks peers' cards and presence, and calls `on_reachable` when a peer comes online."""

    def __init__(
        self,
        context: BridgeContext,
        topics: TopicScheme,
        client: BrokerClient,
        on_reachable: Callable[[OpenPeer], None],
    ) -> None:
        self.by_name: dict[str, OpenPeer] = {}
        self._context = context
        self._topics = topics
        self._client = client
        self._on_reachable = on_reachable
        self._origin = f"{client.label} {topics.prefix}"
        self._presence: dict[str, bool] = {}
        self._listings: list[dict[str, OpenCard]] = []
        for card in context.list_agents():
            name = card.name.partition("@")[0]
            record = context.get_state(f"peer/{name}")
            stored = msgspec.json.decode(record, type=_StoredPeer) if record else _StoredPeer(name)
            peer = self.by_name[name] = OpenPeer(card.name, stored.display_name, stored.card)
            peer.has_current_card = bool(stored.card) and stored.origin == self._origin

    def get_filters(self) -> dict[str, Purpose]:
        names = {"+"} if self._listings else set()
        names |= {*(peer.name, peer.display_name) for peer in self.by_name.values()}
        listed = (card.topics.presence for cards in self._listings for card in cards.values())
        presence_topics = {*(peer.presence_topic for peer in self.by_name.values()), *listed} - {""}
        self._presence = {topic: self._presence.get(topic, False) for topic in presence_topics}
        card_topics = map(self._topics.get_card_topic, names)
        return dict.fromkeys([*card_topics, *presence_topics], Purpose.STATE)

    def get_request_topic(self, peer: OpenPeer, sender: str) -> str:
        template = (peer.card and peer.card.topics.request) or self._topics.template
        return expand_template(template, sender, peer.display_name)

    def add_unchecked(self, display_name: str) -> Card:
        """Create a mailbox for a peer that may have no card, and return a card with no contract."""
        peer = self._get_or_add_peer(display_name)
        if peer.card is None:
            self._store_card(peer, None)
            self._update_reachability(peer)
        return Card(peer.mailbox, private=True)

    async def look_up_peer(self, display_name: str) -> OpenPeer:
        """Return a peer that has a usable card, now or when it was last online."""
        peer, client = self._get_or_add_peer(display_name), self._client
        peer.lookup_count += 1
        try:
            async with peer.lookup_lock:
                if client.is_connected and not (peer.has_current_card or peer.card_error):
                    await self._fetch_card(peer)
        finally:
            peer.lookup_count -= 1
        error = peer.card_error or self._get_subscription_error(peer)
        if peer.has_current_card and not error:
            return peer
        if not (peer.lookup_count or self._context.get_card(peer.mailbox)):
            self.by_name.pop(peer.name, None)
            await client.sync_subscriptions()
        raise error or self._create_no_card_error(display_name)

    def _get_subscription_error(self, peer: OpenPeer) -> ConduitError | None:
        """Return the broker's refusal of the peer's card or presence topic, if there is one."""
        refusals = self._client.refusals
        if not refusals:
            return None
        card_topic = self._topics.get_card_topic(peer.display_name)
        return refusals.get(card_topic) or refusals.get(peer.presence_topic)

    async def list_cards(self) -> list[Card]:
        """Return the cards that are retained under the prefix. None of them is stored."""
        cards: dict[str, OpenCard] = {}
        self._listings.append(cards)
        try:
            await self._client.sync_subscriptions()
            if error := self._client.refusals.get(self._topics.get_card_topic("+")):
                raise error
            await asyncio.sleep(RETAINED_TIMEOUT_SECONDS)
            await self._client.sync_subscriptions()
            await asyncio.sleep(RETAINED_TIMEOUT_SECONDS / 2)
            return [
                _convert_card(
                    f"{name}@{self._context.name}", card, card.online and self._is_present(card)
                )
                for name, card in sorted(cards.items())
            ]
        finally:
            self._listings = [listing for listing in self._listings if listing is not cards]
            await self._client.sync_subscriptions()

    def handle_card(self, display_name: str, payload: bytes) -> None:
        name = display_name.lower()
        peer = self.by_name.get(name)
        if peer and display_name not in (peer.display_name, name if peer.card is None else None):
            peer = None
        listings = [listing for listing in self._listings if len(listing) < _MAX_LISTED_CARDS]
        if not (peer or (listings and is_mailbox(name) and "@" not in name)):
            return
        try:
            card, card_error = self._parse_card(display_name, payload) if payload else None, None
            if card and peer:
                peer.display_name = display_name
                self._store_card(peer, card)
        except ConduitError as error:
            card, card_error = None, error
        if card:
            for listing in listings:
                listing[name] = card
        if peer:
            peer.is_card_retained, peer.card_error = card is not None, card_error
            self._update_reachability(peer)

    def handle_presence(self, topic: str, payload: bytes) -> bool:
        """Record presence, and return False if `topic` is not a known presence topic."""
        if topic not in self._presence:
            return False
        self._presence[topic] = bool(payload)
        for peer in self.by_name.values():
            self._update_reachability(peer)
        return True

    def handle_connection_change(self) -> None:
        self._presence = dict.fromkeys(self._presence, False)
        for peer in self.by_name.values():
            peer.is_card_retained = False
            self._update_reachability(peer)

    async def _fetch_card(self, peer: OpenPeer) -> None:
        await self._client.sync_subscriptions()
        await peer.wait_until(
            lambda: peer.has_current_card or peer.card_error, RETAINED_TIMEOUT_SECONDS
        )
        await self._client.sync_subscriptions()
        if peer.presence_topic:
            await peer.wait_until(lambda: peer.is_reachable, RETAINED_TIMEOUT_SECONDS / 2)

    def _get_or_add_peer(self, display_name: str) -> OpenPeer:
        name = display_name.lower()
        if name not in self.by_name:
            self.by_name[name] = OpenPeer(f"{name}@{self._context.name}", display_name)
        peer = self.by_name[name]
        if peer.card is None:
            peer.display_name = display_name
        return peer

    def _is_present(self, card: OpenCard) -> bool:
        """A node accepts requests while the agent's handler is stopped, so presence overrides."""
        topic = card.topics.presence
        return self._presence.get(topic, False) if topic else card.online

    def _update_reachability(self, peer: OpenPeer) -> None:
        card, was_reachable, is_connected = peer.card, peer.is_reachable, self._client.is_connected
        peer.is_reachable = bool(
            card and peer.is_card_retained and is_connected and self._is_present(card)
        )
        is_online = peer.is_reachable and card.online if card else is_connected
        self._context.set_online(peer.mailbox, is_online)
        if peer.is_reachable and not was_reachable:
            self._on_reachable(peer)
        peer.notify_waiters()

    def _parse_card(self, display_name: str, payload: bytes) -> OpenCard:
        subject = f"The card at {self._topics.get_card_topic(display_name)}"
        try:
            if len(payload) > payloads.MAX_CARD_BYTES:
                raise MalformedPayloadError("it is over 64 KiB")
            card = payloads.decode(payload, OpenCard)
        except MalformedPayloadError as error:
            hint = "Its owner must publish a valid one."
            raise ConduitError(
                ErrorCode.INVALID_CARD, f"{subject} is unusable ({error}).", hint=hint
            ) from None
        for topic, is_template in ((card.topics.request, True), (card.topics.presence, False)):
            if topic and not self._topics.is_allowed_in_card(topic, is_template=is_template):
                raise ConduitError(
                    ErrorCode.INVALID_CARD,
                    f"{subject} names {quote_text(topic)}, which is not a plain topic under "
                    f"{self._topics.prefix}/.",
                    hint="Agree on one prefix, and set it with --topic.",
                )
        return card

    def _store_card(self, peer: OpenPeer, card: OpenCard | None) -> None:
        existing = self._context.get_card(peer.mailbox)
        if existing is None or card != peer.card or (card and not peer.has_current_card):
            is_online = existing is not None and existing.online
            self._context.publish_card(_convert_card(peer.name, card or OpenCard(), is_online))
            stored = _StoredPeer(peer.display_name, card, self._origin)
            self._context.put_state(f"peer/{peer.name}", payloads.encode(stored))
            peer.card, peer.has_current_card = card, card is not None

    def _create_no_card_error(self, display_name: str) -> ConduitError:
        default_topic = self._topics.get_request_topic("{from}", display_name)
        return ConduitError(
            ErrorCode.UNKNOWN_AGENT,
            f"{display_name} has no card at {self._topics.get_card_topic(display_name)} on "
            f"{self._client.label}, so its request topic is unknown.",
            hint="Serve it with --open, list the peers with `conduit agents --open`, or add "
            f"--unchecked to publish once to {default_topic}",
        )


def _convert_card(name: str, card: OpenCard, is_online: bool) -> Card:
    return Card(name, **payloads.get_contract_fields(card), online=is_online, private=True)
