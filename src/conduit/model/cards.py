"""An agent's contract, and the checks that a message must pass against it."""

from functools import cached_property
from typing import Any

from msgspec import Struct, field

from conduit import limits
from conduit.errors import TEXT_PLACEHOLDER, ConduitError, ErrorCode, Example
from conduit.model.names import find_near_matches, format_list, quote_text
from conduit.model.payloads import parse_body as parse_body
from conduit.model.schemas import Schema, example

TEXT_METHOD = "message"


class Method(Struct, frozen=True, dict=True, omit_defaults=True):
    """One declared method, with the JSON Schemas of its params and its result."""

    description: str = ""
    params: dict[str, Any] | None = None
    result: dict[str, Any] | None = None

    @cached_property
    def schema(self) -> Schema | None:
        return None if self.params is None else Schema(self.params, is_blocking=False)

    def check_schema(self) -> None:
        if self.schema:
            self.schema.check_compilation()


class Card(Struct, frozen=True, omit_defaults=True):
    """An agent as its node stores and publishes it. The encoded field names are persisted."""

    name: str  # `name`, or `name@bridge` for an agent behind a bridge.
    description: str = ""
    agent_type: str | None = None
    capabilities: list[str] = []
    metadata: Any = {}
    methods: dict[str, Method] = {}
    any_method: bool = False  # It takes other methods besides those declared.
    allow: list[str] = []  # Who may call: `agent`, `agent@node` or `*@node`. Empty for anyone.
    online: bool = True
    heartbeat: float = 0.0
    has_handler: bool = field(name="served", default=False)
    is_implicit: bool = field(name="implied", default=False)  # Created by first use of its name.
    private: bool = False  # It is not published to other nodes, and gets no broadcast.
    plain_command: bool = False  # A command that is no model handles its plain text.
    wakeable: bool = False  # A message starts a turn in its idle session.
    owner: str = ""  # Agents with one owner share one copy of a broadcast.
    connection_bound: bool = False  # It is online only while a client is connected for it.
    slots: int = 0  # The sum of its handlers' concurrency.
    retry_safe: bool = False  # All of its handlers are.
    adapter_data: dict[str, Any] = {}  # By adapter. The core only stores it.

    @property
    def broadcast_key(self) -> str:
        """Agents of one node with the same key receive one copy of a broadcast in all."""
        return self.name if self.has_handler else self.owner or self.name

    @property
    def needs_connection(self) -> bool:
        return self.connection_bound and not self.has_handler

    def has_capability(self, capability: str) -> bool:
        """Return whether the card lists `capability`, ignoring case. An empty one matches all."""
        expected = capability.strip().lower()
        return not expected or expected in map(str.lower, self.capabilities)


class AgentLoad(Struct, frozen=True, array_like=True):
    """What an agent is doing now. It changes too often for the card, and is not stored."""

    activity: str = "idle"  # "idle", "working" or "blocked"
    since: float = 0.0  # The node time at which `activity`, or the oldest running request, began.
    queue_depth: int = 0
    # The running requests, except the pool jobs of the node that is told this:
    foreign_count: int = 0
    foreign_row_id: int = 0  # Of the newest.


class DirectoryEntry(Struct, frozen=True):
    """An agent together with its address and route."""

    name: str
    namespace: str  # The name of its node or bridge.
    address: str
    node: str  # The id of the node that takes its messages, or LOCAL_NODE_ID.
    card: Card


def check_method_name(method: str) -> str:
    if len(method) > limits.METHOD_LENGTH or not method.isprintable():
        raise ConduitError(
            ErrorCode.UNKNOWN_METHOD,
            f"{quote_text(method)} is not a method name.",
            hint=f"Use up to {limits.METHOD_LENGTH} printable characters.",
        )
    return method


def check_call(card: Card, address: str, method: str, params: bytes) -> None:
    """Refuse a call that `card` does not accept, with an example of one that it does.

    Raises `ValidationPending` while a slow validation is running.
    """
    value = parse_body(params)
    declared = card.methods.get(method)
    if declared is None:
        check_method_name(method)
        if card.methods and not card.any_method:
            raise _create_unknown_method_error(card, address, method)
    elif (schema := declared.schema) and (error := schema.get_validation_error(value, len(params))):
        raise ConduitError(
            ErrorCode.INVALID_PARAMS,
            f"{address} does not take these params for {quote_text(method)}: {error}.",
            example=create_example(card, address, method),
        )


def check_caller(card: Card, address: str, caller: str, *, is_teammate: bool) -> None:
    """Apply `card.allow`. A non-member chooses its agent names, so no bare name admits it."""
    name, _, namespace = caller.partition("@")
    patterns = [caller, f"*@{namespace}", *([name] if is_teammate else [])]
    if card.allow and not any(pattern in card.allow for pattern in patterns):
        raise ConduitError(
            ErrorCode.NOT_ALLOWED,
            f"{address} accepts no messages from {caller}.",
            hint="Its owner can allow that caller.",
            example=Example("serve", address.partition("@")[0], allow=caller),
        )


def create_example(card: Card, address: str, method: str | None = None) -> Example:
    """Return a valid call of `method`, or of the card's first method."""
    method = next(iter(card.methods), TEXT_METHOD) if method is None else method
    schema = card.methods[method].params if method in card.methods else None
    if method == TEXT_METHOD and (schema is None or schema.get("required") == ["text"]):
        return Example("ask", TEXT_PLACEHOLDER, to=address)
    return Example("ask", to=address, method=method, params=example(schema))


def _create_unknown_method_error(card: Card, address: str, method: str) -> ConduitError:
    matches = find_near_matches(method, card.methods)
    cause = (
        "takes no plain text" if method == TEXT_METHOD else f"has no method {quote_text(method)}"
    )
    choices = f"It takes: {format_list(card.methods)}."
    return ConduitError(
        ErrorCode.UNKNOWN_METHOD,
        f"{address} {cause}.",
        hint=f"Did you mean {quote_text(matches[0])}?" if matches else choices,
        example=create_example(card, address, matches[0] if matches else None),
    )
