"""Which of this node's agents accept open requests, and their retained cards on the broker."""

from functools import partial

import msgspec

from conduit.bridges.base import BridgeContext
from conduit.bridges.open_mqtt import EXPOSED_FLAG, payloads
from conduit.bridges.open_mqtt.broker_client import BrokerClient, Purpose
from conduit.bridges.open_mqtt.payloads import CardTopics, OpenCard
from conduit.bridges.open_mqtt.topics import TopicScheme
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.links.broker_url import Broker
from conduit.links.mqtt_errors import FIRST_FAILURE_CODE, create_publish_error
from conduit.model.cards import Card

_MAX_CONFLICTS_PER_NAME = 8
_CONSENT_PREFIX = "consent/"


def is_public(broker: Broker) -> bool:
    return broker.anonymous and not broker.is_loopback


def check_consent(name: str, broker: Broker, allow_anyone: bool) -> None:
    """Refuse to expose the agent `name` on a public broker, unless `allow_anyone` is set."""
    if is_public(broker) and not allow_anyone:
        raise ConduitError(
            ErrorCode.NOT_ALLOWED,
            f"Anyone who can reach {broker.label} could command {name} and read its answers.",
            hint="If you intend that, add --allow-anyone. Otherwise use a broker with a password, "
            "or pair the machines.",
            example=Example("invite"),
        )


class Consent(msgspec.Struct, frozen=True):
    """The user's permission to expose one agent. The encoded field names are persisted."""

    display_name: str = msgspec.field(name="spelling")
    allow_anyone: bool = msgspec.field(name="anyone")
    is_published: bool = msgspec.field(name="published", default=False)


class Exposure:
    """An agent is exposed while its card has `open` and this bridge has a `Consent` for it."""

    def __init__(
        self,
        context: BridgeContext,
        broker: Broker,
        topics: TopicScheme,
        client: BrokerClient,
        presence_topic: str,
    ) -> None:
        self._context = context
        self._is_broker_public = is_public(broker)
        self._topics = topics
        self._client = client
        self._presence_topic = presence_topic
        self._consents = {
            key.removeprefix(_CONSENT_PREFIX): msgspec.json.decode(record, type=Consent)
            for key, record in context.get_all_state().items()
            if key.startswith(_CONSENT_PREFIX)
        }
        self._is_presence_refused = False
        self._retained: dict[str, bytes] = {}
        self._publish_errors: dict[str, ConduitError] = {}
        self._conflicts: dict[str, set[str]] = {}  # Presence topics of clients that use a name.

    def add_consent(self, display_name: str, allow_anyone: bool) -> None:
        name = display_name.lower()
        is_published = self.get_card(name) is not None and self._consents[name].is_published
        self._save_consent(name, Consent(display_name, allow_anyone, is_published))

    def renew_consents(self, broker: Broker, allow_anyone: bool) -> None:
        """Check that each exposed agent may move to `broker`, and record `allow_anyone`."""
        for name in self.list_names():
            consent = self._consents[name]
            check_consent(name, broker, allow_anyone or consent.allow_anyone)
            self.add_consent(consent.display_name, allow_anyone or consent.allow_anyone)

    def get_card(self, name: str) -> Card | None:
        """Return the card of the agent `name` if it is exposed."""
        consent = self._consents.get(name)
        if not consent or (self._is_broker_public and not consent.allow_anyone):
            return None
        card = self._context.get_card(name)
        return card if card and EXPOSED_FLAG in card.adapter_data else None

    def list_names(self) -> list[str]:
        return [name for name in self._consents if self.get_card(name)]

    def list_errors(self) -> list[ConduitError]:
        return list(self._publish_errors.values())

    def has_name_conflict(self, name: str) -> bool:
        return name in self._conflicts

    def get_request_filter(self, name: str) -> str:
        return self._topics.get_request_topic("+", name)

    def get_filters(self) -> dict[str, Purpose]:
        filters: dict[str, Purpose] = {}
        for name in self.list_names():
            near_misses = self._topics.list_near_miss_filters(self._consents[name].display_name)
            filters |= dict.fromkeys(near_misses, Purpose.MONITORING)
            filters[self.get_request_filter(name)] = Purpose.MESSAGES
        return filters

    def handle_connection_change(self) -> None:
        self._retained.clear()
        self._publish_errors.clear()
        self._conflicts.clear()
        self._is_presence_refused = False

    def handle_card(self, name: str, payload: bytes) -> None:
        """If another client replaced an exposed agent's card, have `publish_cards` restore it."""
        if not self.get_card(name):
            return
        if payload:
            presence = payloads.decode(payload, OpenCard).topics.presence
            known = self._conflicts.get(name, set())
            is_own = presence == self._presence_topic or (
                self._is_presence_refused and not presence
            )
            if is_own or presence in known or len(known) >= _MAX_CONFLICTS_PER_NAME:
                return  # One republish informs the other client. More would loop indefinitely.
            self._conflicts[name] = {*known, presence}
        else:
            self._conflicts.pop(name, None)
        self._retained.pop(self._topics.get_card_topic(name), None)

    def publish_cards(self) -> None:
        """Publish the cards that changed. A card is retained only while its topic is subscribed."""
        for name, consent in list(self._consents.items()):
            card, topic = self.get_card(name), self._topics.get_card_topic(name)
            request_filter = self.get_request_filter(name)
            if card and self._client.is_subscribed(request_filter):
                if self._presence_topic not in self._retained:
                    self._retain(self._presence_topic, b"online")
                self._retain(topic, self._encode_card(card))
                if not consent.is_published:
                    self._save_consent(name, msgspec.structs.replace(consent, is_published=True))
            elif card and consent.is_published and request_filter in self._client.refusals:
                self._retain(topic, b"")
            elif not card and consent.is_published and self._retain(topic, b""):
                self._save_consent(name, None)

    def publish_departure(self, *, remove_cards: bool) -> None:
        """Clear presence, since a clean disconnect fires no will.

        Cards normally stay, so that senders can validate and queue requests.
        """
        if self._retained:
            self._retain(self._presence_topic, b"")
        for name, consent in self._consents.items():
            if remove_cards and consent.is_published:
                self._retain(self._topics.get_card_topic(name), b"")

    def _encode_card(self, card: Card) -> bytes:
        topics = CardTopics(
            self._topics.get_request_topic("{from}", card.name),
            self._topics.get_response_topic("{from}", card.name),
            "" if self._is_presence_refused else self._presence_topic,
        )
        return payloads.encode(
            OpenCard(
                card.name,
                **payloads.get_contract_fields(card),
                online=card.online,
                topics=topics,
                drops_duplicates=True,
                answers_probes=True,
                keeps_order=True,
            )
        )

    def _retain(self, topic: str, payload: bytes) -> bool:
        """Publish a retained `payload` if it changed. Return False if that is not possible."""
        if self._retained.get(topic) == payload:
            return True
        self._publish_errors.pop(topic, None)
        if len(payload) > payloads.MAX_CARD_BYTES or self._client.get_size_error(topic, payload):
            self._publish_errors[topic] = ConduitError(
                ErrorCode.TOO_LARGE,
                f"The card for {topic} is too large to publish.",
                hint="Shorten its schemas or metadata.",
            )
        elif self._client.publish(topic, payload, partial(self._handle_ack, topic), retain=True):
            self._retained[topic] = payload
            return True
        return False

    def _handle_ack(self, topic: str, reason_code: int) -> None:
        if reason_code < FIRST_FAILURE_CODE:
            return
        if topic == self._presence_topic:
            self._is_presence_refused = True  # Otherwise every agent would appear offline.
            self.publish_cards()
        else:
            error = create_publish_error(self._client.label, topic, reason_code)
            self._publish_errors[topic] = error

    def _save_consent(self, name: str, consent: Consent | None) -> None:
        if consent:
            self._consents[name] = consent
        else:
            del self._consents[name]
        record = msgspec.json.encode(consent) if consent else None
        self._context.put_state(_CONSENT_PREFIX + name, record)
