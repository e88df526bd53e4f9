"""An agent's card as the union of what its handlers declare."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from conduit.api.requests import RegisterCall, ServeCall
from conduit.errors import ConduitError
from conduit.model.cards import TEXT_METHOD, Card, Method, check_method_name
from conduit.model.names import parse_address, parse_name
from conduit.protocol.engine import Engine
from conduit.protocol.storage import RecordKind, Storage


class CardFlag(NamedTuple):
    """An adapter's entry in `Card.adapter_data`. One handler's flag applies to the whole agent."""

    is_requested: Callable[[RegisterCall | ServeCall], bool]
    create_conflict_error: Callable[[str], ConduitError]
    """Given the mailbox, for a new handler that lacks the flag of one of its siblings."""


CARD_FLAGS: dict[str, CardFlag] = {}
"""By key in `Card.adapter_data`. The adapters add them."""


class HandlerContract(Struct, frozen=True, omit_defaults=True):
    """One handler's part of a card. The field names are persisted."""

    methods: dict[str, Method] = {}
    any_method: bool = False
    allow: list[str] = []
    capabilities: list[str] = []
    flags: list[str] = []  # Keys of `CARD_FLAGS`.
    plain_command: bool = False  # It takes plain text, and is a plain command.
    concurrency: int = 0
    retry_safe: bool = False


class ContractTable:
    """Stores each handler's contract under a slot: its detached key, or else its token.

    A contract outlasts its handler, so that a card is whole while its handlers restart. It goes
    when a new handler attaches and its own is no longer expected.
    """

    def __init__(self, engine: Engine, storage: Storage) -> None:
        self._engine = engine
        self._storage = storage

    def publish(
        self,
        mailbox: str,
        slot: str,
        request: ServeCall,
        sibling_slots: Collection[str] | None,
    ) -> None:
        """Add a handler's contract to the card, beside those of `sibling_slots` (None: all)."""
        card = self._engine.local_cards.get(mailbox) or Card(mailbox)
        stored = self._load(mailbox)
        if sibling_slots is None:
            sibling_slots = stored.keys() - {slot} if slot in stored else ["unknown"]
        # The card stands in for a sibling whose own contract is not stored.
        card_contract = HandlerContract(
            card.methods, card.any_method, card.allow, [], list_card_flags(card), card.plain_command
        )
        siblings = {
            key: stored.get(key, card_contract) for key in sibling_slots if card.has_handler
        }
        own = _create_contract(request)
        if slot not in stored and request.active_row_ids is None:
            for name in {*sibling.flags for sibling in siblings.values()} - {*own.flags}:
                raise CARD_FLAGS[name].create_conflict_error(mailbox)
        contracts = [*siblings.values(), own]
        adapter_data = {
            key: data for key, data in card.adapter_data.items() if key not in CARD_FLAGS
        }
        adapter_data |= {name: True for contract in contracts for name in contract.flags}
        dropped = {
            *contract.capabilities for key, contract in stored.items() if key not in siblings
        }
        capabilities = [name for name in card.capabilities if name not in dropped]
        capabilities += [*contract.capabilities for contract in contracts]
        self._engine.put_card(
            replace(
                card,
                description=card.description
                if request.description is None
                else request.description,
                capabilities=list(dict.fromkeys(capabilities)),
                methods={**contract.methods for contract in contracts},
                any_method=any(contract.any_method for contract in contracts),
                allow=sorted({*contract.allow for contract in contracts}),
                adapter_data=adapter_data,
                plain_command=any(contract.plain_command for contract in contracts),
                slots=sum(contract.concurrency for contract in contracts),
                retry_safe=all(contract.retry_safe for contract in contracts),
                has_handler=True,
                online=True,
                is_implicit=False,
            )
        )
        for key in stored.keys() - siblings.keys() - {slot}:
            self._storage.put_record(RecordKind.HANDLER_CONTRACT, f"{mailbox}/{key}", None)
        if stored.get(slot) != own:
            record = msgspec.json.encode(own)
            self._storage.put_record(RecordKind.HANDLER_CONTRACT, f"{mailbox}/{slot}", record)

    def clear(self, mailbox: str) -> None:
        for key in self._storage.get_records(RecordKind.HANDLER_CONTRACT, f"{mailbox}/"):
            self._storage.put_record(RecordKind.HANDLER_CONTRACT, key, None)

    def _load(self, mailbox: str) -> dict[str, HandlerContract]:
        records = self._storage.get_records(RecordKind.HANDLER_CONTRACT, f"{mailbox}/")
        return {
            key.partition("/")[2]: msgspec.json.decode(record, type=HandlerContract)
            for key, record in records.items()
        }


def check_contract(request: ServeCall) -> None:
    """Raise what `publish` would raise for the callers, method names and schemas of `request`."""
    for name, method in _create_contract(request).methods.items():
        check_method_name(name)
        method.check_schema()


def list_card_flags(card: Card) -> list[str]:
    return [name for name in CARD_FLAGS if name in card.adapter_data]


def list_requested_flags(request: RegisterCall | ServeCall) -> list[str]:
    return [name for name, flag in CARD_FLAGS.items() if flag.is_requested(request)]


def _create_contract(request: ServeCall) -> HandlerContract:
    any_method = request.any_method or not request.methods
    return HandlerContract(
        request.methods,
        any_method,
        sorted(set(map(_parse_caller_pattern, request.allow))),
        request.capabilities,
        list_requested_flags(request),
        request.plain_command and (any_method or TEXT_METHOD in request.methods),
        request.concurrency,
        request.retry_safe,
    )


def _parse_caller_pattern(text: str) -> str:
    if text.strip().startswith("*@"):
        return "*@" + parse_name(text.strip()[2:])
    return "@".join(filter(None, parse_address(text)))
