"""One node's whole protocol, behind one interface: commands in, and one typed `Output` out.

A driver passes in frames and commands, and calls `step.run_step` whenever the engine requests it.
Every method that changes state is a command. The others are queries. The engine's parts are
private, and callers must not modify the records and cards that it returns.
"""

from conduit.protocol.delivery.mailboxes import MAX_BATCH_BYTES
from conduit.protocol.delivery.statistics import DURATION_BOUNDS_SECONDS
from conduit.protocol.delivery.workers import WorkerConfig
from conduit.protocol.discovery.profiles import BROKER_MOVE_KEY
from conduit.protocol.engine.agents import AgentInterface
from conduit.protocol.engine.handlers import HandlerInterface
from conduit.protocol.engine.jobs import JobInterface
from conduit.protocol.engine.messages import MessageInterface
from conduit.protocol.engine.network import NetworkInterface, PeerStatus
from conduit.protocol.engine.rooms import RoomInterface
from conduit.protocol.engine.runtime import RuntimeInterface
from conduit.protocol.engine.team import TeamInterface
from conduit.protocol.membership.invitations import (
    Invitation,
    InvitationTerms,
    create_expired_code_error,
    get_invitation_id,
)
from conduit.protocol.membership.team import Role
from conduit.protocol.transport.connection import Path as PeerPath
from conduit.protocol.wire.crypto import PROTOCOL_VERSION

# The engine, and the values and constants that its commands and queries use.
__all__ = [
    "BROKER_MOVE_KEY",
    "DURATION_BOUNDS_SECONDS",
    "MAX_BATCH_BYTES",
    "PROTOCOL_VERSION",
    "Engine",
    "Invitation",
    "InvitationTerms",
    "PeerPath",
    "PeerStatus",
    "Role",
    "WorkerConfig",
    "create_expired_code_error",
    "get_invitation_id",
]


class Engine(
    MessageInterface,
    HandlerInterface,
    JobInterface,
    AgentInterface,
    TeamInterface,
    NetworkInterface,
    RuntimeInterface,
    RoomInterface,
):
    """Each base class is one group of commands and queries. They share `EngineParts`."""
