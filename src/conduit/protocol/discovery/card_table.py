"""The cards of one node."""

from conduit.model.cards import Card


class CardTable:
    """Cards by mailbox, with an index by the name before any `@bridge`."""

    def __init__(self) -> None:
        self.by_mailbox: dict[str, Card] = {}
        self.by_name: dict[str, dict[str, Card]] = {}

    def put(self, card: Card) -> None:
        self.by_mailbox[card.name] = card
        self.by_name.setdefault(card.name.partition("@")[0], {})[card.name] = card

    def remove(self, mailbox: str) -> None:
        if self.by_mailbox.pop(mailbox, None):
            name = mailbox.partition("@")[0]
            del self.by_name[name][mailbox]
            if not self.by_name[name]:
                del self.by_name[name]
