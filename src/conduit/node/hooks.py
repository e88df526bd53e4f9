"""The points at which an adapter takes over part of a native operation."""

from collections.abc import Awaitable, Callable

from conduit.api.requests import DoctorCall, SendCall
from conduit.bridges.base import Check
from conduit.model.cards import DirectoryEntry
from conduit.model.message import MessageRecord, SendRequest
from conduit.node.runtime import Runtime

type AddressHook = Callable[[Runtime, str], str]
type SendHook = Callable[[Runtime, SendCall, SendRequest], Awaitable[MessageRecord] | None]
type SetupCheckHook = Callable[[Runtime, DoctorCall], Awaitable[list[Check]]]
type RecipientCheckHook = Callable[[Runtime, DoctorCall, str], Awaitable[list[Check]] | None]

GREETING_FIELDS: dict[str, object] = {}
"""What the adapters add to the first line of every connection."""

ADDRESS_HOOKS: list[AddressHook] = []
"""Each returns the address that it is given, or a complete one if it leads to the adapter."""

SEND_HOOKS: list[SendHook] = []
"""One that returns an awaitable queues the message itself. None leaves it to the next."""

SETUP_CHECK_HOOKS: list[SetupCheckHook] = []
"""These run before `doctor` checks the connections, and may add one."""

RECIPIENT_CHECK_HOOKS: list[RecipientCheckHook] = []
"""One that returns an awaitable checks the route to `to` itself. It is also given the sender."""


def resolve_address(runtime: Runtime, address: str) -> DirectoryEntry:
    """Like `Engine.resolve_address`, but a bare name may also be one of an adapter's agents."""
    for hook in ADDRESS_HOOKS:
        address = hook(runtime, address)
    return runtime.engine.resolve_address(address)
