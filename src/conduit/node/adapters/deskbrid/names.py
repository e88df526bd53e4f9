"""Mapping between Deskbrid's names, which are any text, and conduit's."""

from contextlib import suppress
from hashlib import blake2b
from unicodedata import normalize

import msgspec

from conduit.errors import ConduitError
from conduit.model.cards import Card, DirectoryEntry
from conduit.model.names import parse_name, sanitize_name
from conduit.protocol.engine import Engine

ADAPTER_NAME = "deskbrid"
DEFAULT_SESSION = "default"
"""The session in which every connection starts. Each node has its own."""


class DeskbridRegistration(msgspec.Struct, frozen=True):
    """This adapter's data on a card that it created. The encoded field names are persisted."""

    display_name: str = msgspec.field(name="spelling")
    session: str  # The mailbox of the session that registered it.
    uid: int
    since_ms: int


def get_registration(card: Card | None) -> DeskbridRegistration | None:
    if card and ADAPTER_NAME in card.adapter_data:
        with suppress(msgspec.ValidationError):  # Another node may have published anything.
            return msgspec.convert(card.adapter_data[ADAPTER_NAME], DeskbridRegistration)
    return None


def get_mailbox(display_name: str) -> str:
    display_name = normalize("NFKC", display_name)  # Names that look the same are the same.
    try:
        return parse_name(display_name)
    except ConduitError:
        digest = blake2b(display_name.strip().lower().encode(), digest_size=4).hexdigest()
        return f"{sanitize_name(display_name)[:48]}-{digest}"


def resolve_name(engine: Engine, text: str) -> DirectoryEntry:
    """Resolve a session id, a name or an address. As on Deskbrid, a local session comes first."""
    mailbox = get_mailbox(text)
    card = engine.local_cards.get(mailbox)
    if card and (get_registration(card) or mailbox == DEFAULT_SESSION):
        return engine.get_local_entry(card)
    name, separator, namespace = text.strip().removeprefix("@").rpartition("@")
    namespace = namespace.strip().lower()
    is_address = separator and engine.is_namespace(namespace)
    return engine.resolve_address(
        f"{get_mailbox(name)}@{namespace}" if is_address else mailbox, text
    )


def list_visible_entries(engine: Engine) -> list[DirectoryEntry]:
    """Return the agents that `conduit agents` lists."""
    return [entry for entry in engine.list_directory() if not entry.card.private]


def find_entry(engine: Engine, node_id: str, mailbox: str) -> DirectoryEntry | None:
    with suppress(ConduitError):
        return engine.resolve_address(engine.get_address(node_id, mailbox))
    return None


def get_label(engine: Engine, entry: DirectoryEntry) -> str:
    """Return an agent's display name, with `@node` wherever that alone would not reach it."""
    registration = get_registration(entry.card)
    display_name = registration.display_name if registration else entry.name
    if not (entry.card.private or (entry.node and entry.name == DEFAULT_SESSION)):
        with suppress(ConduitError):
            if resolve_name(engine, display_name).address == entry.address:
                return display_name
    return f"{display_name}@{entry.namespace}"


def get_mailbox_label(engine: Engine, node_id: str, mailbox: str) -> str:
    entry = find_entry(engine, node_id, mailbox)
    return get_label(engine, entry) if entry else engine.get_address(node_id, mailbox)
