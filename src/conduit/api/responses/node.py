"""The responses about the node and its team."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType


class NodeView(Struct, kw_only=True):
    """One row of `nodes`."""

    name: str
    online: bool
    fingerprint: str
    role: str
    links: list[str]
    cloned: bool
    protocol_version: int | None  # None if the node has not been heard yet.
    path: Literal["direct", "broker", "relay"] | None = None  # None while it is offline.
    path_reason: str = ""  # Why the path is not direct.
    team_role: str | UnsetType = UNSET  # Of the row with the role "self": "member" or "worker".
    courier: str | None = None
    neighbours: list[str] = []
    rtt_ms: float | None = None
    clock_offset: float = 0


class NodeStatus(Struct, kw_only=True):
    """The response to `node`."""

    node: str
    pid: int
    socket: str
    links: list[dict[str, Any]]  # Each has `name`, `kind`, `address`, `up` and `error`.
    outbox: int | None
    home: str
    version: str
    fingerprint: str
    commits: int
    removal: str | None = None  # Says that its team or its host removed this node.
    notified: list[str] = []  # The agents that have a notification target.
    error: dict[str, Any] | None


class InviteResult(Struct):
    """The response to `invite`."""

    code: str
    expires: int
    route: str
    public_broker: bool
    id: str  # Identifies the invitation in `invitations`. It is not a secret.
    role: str  # "member", "worker" or "guest"
    uses: int


class InvitationView(Struct):
    """One row of `invitations`. `used_by` holds the names of the nodes that joined with it."""

    id: str
    expires: float
    used_by: list[str]
    state: str  # "open", "used", "expired" or "revoked"
    role: str
    uses: int
    agents: list[str]


class GuestView(Struct):
    """One row of `guests`: a guest of the member `host`, and the agents that it may call."""

    name: str
    fingerprint: str
    host: str
    agents: list[str]
    expires: float | None  # A Unix time.


class JoinResult(Struct, kw_only=True):
    """The response to `join`."""

    ok: bool = True
    node: str
    joined: str
    guest: bool
    role: str
    nodes: list[str]


class RemoveResult(Struct, kw_only=True):
    """The response to `remove`. `expelled` includes `removed`."""

    ok: bool = True
    removed: str
    expelled: list[str]
    open_invitations: list[str]  # The ids of those that it used, and that would admit it again.
    unconfirmed: list[str]
