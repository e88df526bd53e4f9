"""The requests about agents, their rooms and their handlers."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType, field

from conduit import limits
from conduit.api.requests.base import (
    Activity,
    AgentCall,
    HandlerToken,
    Number,
    RowsCall,
    Seconds,
    SocketCall,
)
from conduit.model.cards import Method

# Agents


class AgentsCall(SocketCall, kw_only=True, tag="agents"):
    """Lists cards: all, the one for `name`, or those with `capability`."""

    name: str = ""
    capability: str = ""
    examples: bool = False


class CheckNameCall(AgentCall, tag="check_name"):
    """Says whether `as` is an agent of this node, and if not, which one it may be a typo of."""


class NotificationTarget(Struct, kw_only=True, omit_defaults=True):
    """Where a person is told of waiting requests: a `command` or a `url`. It is persisted."""

    command: list[str] = []
    url: str = ""  # An Apprise URL, which is a secret.
    cwd: str = ""
    env: dict[str, str] = {}  # Added to the node's environment.
    include_text: bool = False


class RegisterCall(SocketCall, kw_only=True, tag="register"):
    """Creates or updates a local agent's card."""

    name: str
    description: str | None = None
    agent_type: str | None = None
    capabilities: list[str] = []
    metadata: Any = {}
    heartbeat: Seconds = 0
    open: bool = False
    notify: NotificationTarget | UnsetType | None = UNSET  # None removes the present target.


class HeartbeatCall(SocketCall, kw_only=True, tag="heartbeat"):
    """Records that the agent `name` is alive."""

    name: str


class UnregisterCall(SocketCall, kw_only=True, tag="unregister"):
    """Removes the agent `name`, and fails its unread requests."""

    name: str


class AttachSessionCall(AgentCall, kw_only=True, tag="session.attach"):
    """With a `description`, the agent is online only while a connection has attached it."""

    description: str = ""


class DetachSessionCall(AgentCall, tag="session.detach"):
    """Undoes this connection's `session.attach`."""


class WaitForWakeCall(AgentCall, kw_only=True, tag="session.wait"):
    """Responds once the agent is idle and a message needs a turn. It leases nothing."""

    timeout: Seconds = limits.LONGEST_WAIT_SECONDS
    budget: Number = 0


class ActivityCall(AgentCall, kw_only=True, tag="activity"):
    """Updates what an agent that collects its own messages is doing. None leaves a field as is."""

    activity: Activity | None = None
    wakeable: bool | None = None
    online: bool | None = None


# Rooms


class RoomCall(AgentCall, kw_only=True):
    """A request about the room `name`, which may be written `room:NAME`."""

    name: str


class RoomCreateCall(RoomCall, tag="room.create"):
    """Creates a room on this node."""


class RoomJoinCall(RoomCall, tag="room.join"):
    """Adds the agent to the room's members."""


class RoomLeaveCall(RoomCall, tag="room.leave"):
    """Removes the agent from the room's members."""


class RoomHistoryCall(RoomCall, kw_only=True, tag="room.history"):
    """Responds with the newest posts before the sequence number `before`, up to 16 MiB."""

    limit: Annotated[int, Meta(ge=1, le=10_000)] = 1000
    before: Number = 0


class RoomListCall(SocketCall, tag="room.list"):
    """Lists the team's rooms."""


# Handlers


class ServeCall(AgentCall, kw_only=True, tag="serve"):
    """Attaches this connection as a handler, which then receives `work` events."""

    token: HandlerToken
    methods: dict[str, Method] = {}
    any_method: bool = False
    description: str | None = None
    capabilities: list[str] = []
    allow: list[str] = []
    concurrency: Annotated[int, Meta(ge=1, le=10_000)] = 1
    retry_safe: bool = False
    budget: Number = 0
    is_persistent: bool = field(name="warm", default=False)  # The node infers `parent` for it.
    plain_command: bool = False  # Plain-text broadcasts skip it.
    acknowledges: bool = False  # It sends `started` before it begins each request.
    holds_slots: bool = False  # Only its `brief` reply frees a request's slot.
    open: bool = False
    active_row_ids: list[Number] | None = field(name="holding", default=None)  # On a reconnect.
    # With `holds_slots`, those of `holding` whose `brief` reply has not been sent.
    running_row_ids: list[Number] = field(name="running", default=[])
    detached_as: str = ""
    timeout: Seconds = 0  # For each request. Zero for none.
    max_attempts: Annotated[int, Meta(ge=1, le=1000)] = 1
    grace_period: Seconds = 0  # How much longer `unserve` waits for it.
    command: list[str] = []  # For `handlers` to show.


class StartedCall(RowsCall, tag="started"):
    """Reports that the handler is about to begin these requests."""


class LeaveCall(SocketCall, kw_only=True, tag="leave"):
    """Detaches the handler with `token`. The requests that it has not begun are requeued."""

    token: HandlerToken
    started_row_ids: list[Number] = field(name="begun", default=[])


class DetachCall(SocketCall, kw_only=True, tag="detach"):
    """Starts a handler that the node supervises."""

    agent: str
    args: list[str]  # The arguments of `conduit serve`.
    stdin: str
    cwd: str
    env: dict[str, str]


class DeclaredHandler(Struct, kw_only=True, omit_defaults=True):
    """One handler of `apply`: the fields of `detach`, and the `serve` that it will send."""

    agent: str
    args: list[str]
    stdin: str
    cwd: str
    env: dict[str, str]
    contract: ServeCall | None = None  # It is validated before any handler is changed.


class ApplyCall(SocketCall, kw_only=True, tag="apply"):
    """Makes `handlers` the node's whole set of declared handlers."""

    handlers: list[DeclaredHandler]
    dry_run: bool = False


class UnserveCall(AgentCall, tag="unserve"):
    """Stops the agent's handlers."""


class HandlersCall(SocketCall, kw_only=True, tag="handlers"):
    """Lists the handlers, with their running requests."""

    name: str = ""
    logs: bool = False  # Adds the recent stderr of each agent's handlers.
