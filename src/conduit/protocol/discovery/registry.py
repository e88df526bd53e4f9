"""This node's own agents: their cards, and whether they are alive."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from conduit import limits
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.cards import Card, check_method_name
from conduit.model.names import find_near_matches
from conduit.model.payloads import parse_body
from conduit.protocol.discovery.card_table import CardTable
from conduit.protocol.environment import Environment
from conduit.protocol.storage import RecordKind

MAX_MISSED_HEARTBEATS = 3


class Registry:
    """The local cards. A change of `online` or `wakeable` alone is published, but not stored."""

    def __init__(
        self, environment: Environment, node_name: str, published_cards: Iterable[Card]
    ) -> None:
        """`published_cards` are those of this node's stored profile."""
        self._clock = environment.clock
        self._storage = environment.storage
        self.table = CardTable()
        self.cards = self.table.by_mailbox
        self.revision = 0
        self.contract_revision = 0
        """Like `revision`, but it ignores changes of `online`."""
        self.last_heartbeat_at: dict[str, float] = {}
        self._changed: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._total_size = 0
        # A restart is no sign of life from an agent that had already missed its heartbeats.
        timed_out = {card.name for card in published_cards if card.heartbeat and not card.online}
        for mailbox, record in self._storage.get_records(RecordKind.AGENT).items():
            card = msgspec.json.decode(record, type=Card)
            # Handlers, connections and bridges say so when they are back.
            is_away = card.has_handler or card.needs_connection or "@" in mailbox
            online = not (is_away or mailbox in timed_out)
            self._set_card(replace(card, online=online, wakeable=False), len(record))
            if card.heartbeat:
                self._expect_heartbeat(card)
        if node_name not in self.cards:
            self.put_card(Card(node_name))

    def get_card(self, mailbox: str) -> Card:
        if mailbox in self.cards:
            return self.cards[mailbox]
        matches = find_near_matches(mailbox, self.cards)
        raise ConduitError(
            ErrorCode.UNKNOWN_AGENT,
            f"This node has no agent '{mailbox}'.",
            hint=f"Did you mean '{matches[0]}'?" if matches else "",
            example=None if matches else Example("register", mailbox),
        )

    def put_card(self, card: Card) -> None:
        if self.cards.get(card.name) != card:
            record = msgspec.json.encode(card)
            self._check_card(card, record)
            self._set_card(card, len(record))
            self._storage.put_record(RecordKind.AGENT, card.name, record)
            self.contract_revision += 1
        if card.heartbeat:
            self._expect_heartbeat(card)

    def register_implicit_agent(self, mailbox: str) -> None:
        """Create a mailbox for a name on its first use, so that replies can reach it."""
        if mailbox not in self.cards and "@" not in mailbox:
            self.put_card(Card(mailbox, is_implicit=True))

    def remove_card(self, mailbox: str) -> None:
        self.table.remove(mailbox)
        self._total_size -= self._sizes.pop(mailbox)
        self.last_heartbeat_at.pop(mailbox, None)
        self._storage.put_record(RecordKind.AGENT, mailbox, None)
        self._changed.add(mailbox)
        self.revision += 1
        self.contract_revision += 1

    def set_online(self, mailbox: str, online: bool) -> None:
        card = self.cards.get(mailbox)
        if card and card.online != online:
            self._set_card(replace(card, online=online), self._sizes[mailbox])

    def set_wakeable(self, mailbox: str, wakeable: bool) -> None:
        card = self.cards.get(mailbox)
        if card and card.wakeable != wakeable:
            self._set_card(replace(card, wakeable=wakeable), self._sizes[mailbox])

    def record_heartbeat(self, mailbox: str) -> None:
        card = self.get_card(mailbox)
        self._expect_heartbeat(card)
        if not card.has_handler:
            self.set_online(mailbox, True)

    def take_changed_mailboxes(self) -> set[str]:
        changed, self._changed = self._changed, set()
        return changed

    def handle_timer(self) -> None:
        for mailbox, heartbeat_at in self.last_heartbeat_at.items():
            card = self.cards[mailbox]
            if card.heartbeat and card.online and not card.has_handler:
                deadline = heartbeat_at + MAX_MISSED_HEARTBEATS * card.heartbeat
                if self._clock.now >= deadline:
                    self.set_online(mailbox, False)
                else:
                    self._clock.schedule_timer(deadline)

    def _check_card(self, card: Card, record: bytes) -> None:
        total_size = self._total_size - self._sizes.get(card.name, 0) + len(record)
        if len(record) > limits.CARD_BYTES or total_size > limits.CARDS_BYTES:
            raise ConduitError(
                ErrorCode.TOO_LARGE,
                "A card may be 256 KiB, and a node's cards 8 MiB together.",
                hint="Shorten the metadata or schemas, or unregister agents.",
            )
        parse_body(record, "card")
        for name, method in card.methods.items():
            check_method_name(name)
            method.check_schema()

    def _set_card(self, card: Card, size: int) -> None:
        self.table.put(card)
        self._total_size += size - self._sizes.get(card.name, 0)
        self._sizes[card.name] = size
        self._changed.add(card.name)
        self.revision += 1

    def _expect_heartbeat(self, card: Card) -> None:
        self.last_heartbeat_at[card.name] = now = self._clock.now
        if card.heartbeat:
            self._clock.schedule_timer(now + MAX_MISSED_HEARTBEATS * card.heartbeat)
