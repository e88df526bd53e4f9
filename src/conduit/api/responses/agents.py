"""The responses about agents, rooms and handlers."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field


class MethodView(Struct):
    """One method of a card, with the JSON Schemas of its params and result."""

    description: str
    params: dict[str, Any] | None
    result: dict[str, Any] | None = None
    example: str | UnsetType = UNSET


class CardView(Struct, kw_only=True):
    """An agent's contract and availability."""

    name: str
    node: str
    address: str
    online: bool
    description: str
    agent_type: str | None
    capabilities: list[str]
    metadata: Any
    methods: dict[str, MethodView]
    any_method: bool
    heartbeat: float
    served: bool
    implied: bool
    verified: bool
    unread: int | None  # None for an agent of another node.
    activity: str = "idle"
    activity_since: float | None = None  # A Unix time.
    queue_depth: int = 0
    wakeable: bool = False
    example: str | UnsetType = UNSET


class RoomView(Struct, kw_only=True):
    """A room. `node` numbers its posts, and `last_sequence` is the newest that this node has."""

    name: str
    address: str
    node: str
    online: bool
    closed: bool
    members: list[str]
    last_sequence: int
    ok: bool = True  # False, with a `reason`, while a join or a leave is queued.
    reason: str | UnsetType = UNSET


class RunningRequest(Struct):
    """A request that a handler has had since the Unix time `since`."""

    request_id: str
    sender: str = field(name="from")
    method: str
    since: float


class HandlerView(Struct, kw_only=True):
    """One row of `handlers`. With no `methods`, it takes any."""

    address: str
    name: str
    command: list[str]
    detached: bool
    online: bool
    queue_depth: int
    methods: list[str] = []
    concurrency: int = 0
    running: list[RunningRequest] = []
    logs: str | UnsetType = UNSET


class UnserveResult(Struct, kw_only=True):
    """The response to `unserve`. `unresponsive` counts handlers that did not exit."""

    ok: bool
    name: str
    stopped: int
    unresponsive: int


class AgentChange(Struct):
    """One line of the difference that `apply` found."""

    name: str
    action: Literal["add", "replace", "stop"]
    keys: list[str]  # What a replacement changes. A variable is `$NAME`.


class ApplyResult(Struct, kw_only=True):
    """The response to `apply`."""

    ok: bool = True
    dry_run: bool
    changes: list[AgentChange]
