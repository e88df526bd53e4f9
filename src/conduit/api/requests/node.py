"""The requests about the node, its team and its connections."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType, field

from conduit import limits
from conduit.api.requests.base import (
    AgentCall,
    OpenModeOptions,
    Seconds,
    SocketCall,
)


class NodeCall(SocketCall, tag="node"):
    """Responds with the node's status."""


class DoctorCall(AgentCall, kw_only=True, tag="doctor"):
    """Runs the node's checks, and those of the route to `to`."""

    to: str = ""
    open: OpenModeOptions | None = None


class ConfigureCall(SocketCall, kw_only=True, tag="configure"):
    """Sets the chain limit."""

    chain_limit: Annotated[int, Meta(ge=1, le=10**9)]


class ConfigCall(SocketCall, kw_only=True, tag="config"):
    """Responds with every setting, or with the one that `key` names. `value` changes it first."""

    key: str = ""
    value: Any | UnsetType = UNSET


class BackupCall(SocketCall, kw_only=True, tag="backup"):
    """Writes a backup of the home to `path`."""

    path: str  # Absolute.


class DeleteCall(AgentCall, kw_only=True, tag="delete"):
    """`as` matters only for an id that several senders used."""

    request_ids: Annotated[list[str], Meta(min_length=1, max_length=10_000)]


class MetricsCall(SocketCall, tag="metrics"):
    """Responds with the node's metrics."""


class StopCall(SocketCall, kw_only=True, tag="stop"):
    """Stops the node."""

    replacing: bool = False


class InviteCall(SocketCall, kw_only=True, tag="invite"):
    """Creates an invitation, and responds with its code."""

    broker: str = ""
    listen: str = ""
    default_broker: str = ""  # For a node that has neither a broker nor a listener yet.
    agents: list[str] = []  # Makes it a guest's invitation.
    uses: Annotated[int, Meta(ge=1, le=limits.INVITATION_USES)] = 1
    expires: Annotated[float, Meta(ge=1, le=limits.LONGEST_WAIT_SECONDS)] | None = None  # Seconds.
    role: Literal["member", "worker"] | None = None  # None: a worker if `uses` is above 1.
    access_duration: Seconds = 0  # How long a guest's access lasts after it joins. Zero: no end.


class RevokeCall(SocketCall, kw_only=True, tag="invitations.revoke"):
    """Revokes an invitation."""

    invitation: str  # Its id, or its code.


class GuestsCall(SocketCall, tag="guests"):
    """Lists the guests."""


class InvitationsCall(SocketCall, tag="invitations"):
    """Lists the invitations."""


class JoinCall(SocketCall, kw_only=True, tag="join"):
    """Redeems an invitation's `code`."""

    code: str
    name: str = ""
    merge: bool = False
    broker: str = ""  # Another address or login for the broker that the code names.


class NodesCall(SocketCall, tag="nodes"):
    """Lists the team's nodes."""


class RemoveCall(SocketCall, kw_only=True, tag="remove"):
    """Removes a member or a guest."""

    node: str
    timeout: Seconds = 3
    confirm: bool = False  # Required if the removal expels other nodes too.


class AddConnectionCall(SocketCall, kw_only=True, tag="connect.add"):
    """Adds a command link or a bridge."""

    kind: str  # "command", or a kind of bridge.
    name: str = ""
    settings: dict[str, Any]
    merge: bool = False


class RemoveConnectionCall(SocketCall, kw_only=True, tag="connect.remove"):
    """Removes the link or bridge `name`."""

    name: str


class LinkCall(SocketCall, tag="link"):
    """Turns this connection into a link that carries frames."""


class OpenModeCall(SocketCall, kw_only=True):
    """The fields of every `open.*` request."""

    name: str = ""
    open: OpenModeOptions = field(default_factory=OpenModeOptions)


class OpenConnectCall(OpenModeCall, tag="open.connect"):
    """Connects open mode to its broker."""


class OpenExposeCall(OpenModeCall, tag="open.expose"):
    """Exposes the agent `name` in open mode."""


class OpenAgentsCall(OpenModeCall, kw_only=True, tag="open.agents"):
    """Lists the agents that open mode has discovered."""

    capability: str = ""
