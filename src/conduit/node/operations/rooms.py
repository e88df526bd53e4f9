"""Creating, joining, leaving and reading rooms. A post is a `send` to `room:NAME`."""

from collections.abc import Awaitable, Coroutine
from itertools import islice
from typing import Any
from uuid import uuid7

import msgspec

from conduit.api.requests import (
    DoctorCall,
    RoomCall,
    RoomCreateCall,
    RoomHistoryCall,
    RoomJoinCall,
    RoomLeaveCall,
    RoomListCall,
)
from conduit.api.responses import Message, RoomView
from conduit.bridges.base import Check
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model import states
from conduit.model.message import LOCAL_NODE_ID, SendRequest
from conduit.model.names import is_room_address
from conduit.model.rooms import Room, RoomAction, create_non_member_error
from conduit.node.blocked_reasons import get_blocked_reason
from conduit.node.client_connection import Call
from conduit.node.hooks import RECIPIENT_CHECK_HOOKS
from conduit.node.operation_table import operation
from conduit.node.operations.sending import get_default_timeout, get_sender
from conduit.node.runtime import Runtime
from conduit.protocol.engine import MAX_BATCH_BYTES
lazy from conduit.node import diagnostics

_SYNC_SECONDS = 30.0
_DISCOVERY_SECONDS = 0.5


@operation(RoomCreateCall)
async def create_room(call: Call, request: RoomCreateCall) -> RoomView:
    runtime, mailbox = call.runtime, get_sender(call, request)
    await runtime.wait_for_startup_sync()
    runtime.engine.create_room(request.name, mailbox)
    return _create_view(runtime, runtime.engine.resolve_room(request.name, mailbox))


@operation(RoomJoinCall)
def join_room(call: Call, request: RoomJoinCall) -> Coroutine[Any, Any, RoomView]:
    return _change_membership(call, request, RoomAction.JOIN)


@operation(RoomLeaveCall)
def leave_room(call: Call, request: RoomLeaveCall) -> Coroutine[Any, Any, RoomView]:
    return _change_membership(call, request, RoomAction.LEAVE)


async def _change_membership(call: Call, request: RoomCall, action: RoomAction) -> RoomView:
    """Ask the room's node, and wait until this node has the new member list and the history."""
    runtime, mailbox = call.runtime, get_sender(call, request)
    engine, wait_until = runtime.engine, runtime.scheduler.wait_until
    await runtime.wait_for_startup_sync()
    # A room that another node has just created may still be on its way.
    await wait_until(
        lambda: any(r.name in request.name for r in engine.list_rooms()), _DISCOVERY_SECONDS
    )
    room = engine.resolve_room(request.name, mailbox)
    # While the room's node is offline, the agent's join may be queued.
    is_current = not room.is_closed and engine.is_node_online(room.node_id)
    if action == RoomAction.LEAVE and is_current and not room.has_local_member(mailbox):
        cause = f"{engine.get_address(LOCAL_NODE_ID, mailbox)} is not a member of {room.mailbox}."
        raise ConduitError(ErrorCode.NOT_ALLOWED, cause, example=Example("room", "list"))
    send_request = SendRequest(mailbox, request.name, action.name.lower(), b"{}", uuid7().hex)
    message = engine.send_to_room(send_request, action)
    timeout = get_default_timeout(runtime, message, states.DELIVERED)
    await wait_until(lambda: not message.is_active, timeout)
    if message.error and not message.is_active:
        engine.acknowledge_reply(message)
        raise ConduitError(message.error.code, message.error.message)

    def get_room() -> Room:
        return engine.resolve_room(request.name, mailbox)

    if message.is_active:
        view, reason = _create_view(runtime, get_room()), get_blocked_reason(engine, message)
        view.ok, view.reason = False, reason.text if reason else "No answer has come."
        return view
    sequence = msgspec.json.decode(runtime.storage.get_result(message))["sequence"]

    def is_synchronized() -> bool:
        room = get_room()
        if action == RoomAction.LEAVE:
            return not room.has_local_member(mailbox)
        return room.has_local_member(mailbox) and engine.get_last_sequence(room) >= sequence

    await wait_until(is_synchronized, _SYNC_SECONDS)
    return _create_view(runtime, get_room())


@operation(RoomListCall)
def list_rooms(call: Call, request: RoomListCall) -> Any:
    runtime = call.runtime
    return runtime.run_after_startup_sync(
        lambda: [_create_view(runtime, room) for room in runtime.engine.list_rooms()]
    )


@operation(RoomHistoryCall)
def get_history(call: Call, request: RoomHistoryCall) -> list[Message]:
    runtime, mailbox = call.runtime, get_sender(call, request)
    room = runtime.engine.resolve_room(request.name, mailbox)
    if room.node_id and not room.is_closed and LOCAL_NODE_ID not in room.members:
        address = runtime.engine.get_address(LOCAL_NODE_ID, mailbox)
        raise create_non_member_error(address, mailbox, room.name)
    page, size = [], 0
    for post in islice(runtime.engine.iter_posts(room, request.before or 2**62), request.limit):
        page.append(runtime.serializer.create_post(post))
        size += runtime.serializer.get_size(post, "params")
        if size >= MAX_BATCH_BYTES:
            break
    return page[::-1]


def _check_if_room(
    runtime: Runtime, request: DoctorCall, mailbox: str
) -> Awaitable[list[Check]] | None:
    return _check_room(runtime, request.to, mailbox) if is_room_address(request.to) else None


RECIPIENT_CHECK_HOOKS.append(_check_if_room)


async def _check_room(runtime: Runtime, address: str, mailbox: str) -> list[Check]:
    """Check that the room is open, and the route to the node that numbers its posts."""
    await runtime.wait_for_startup_sync()
    room = _create_view(runtime, runtime.engine.resolve_room(address, mailbox))
    if room.closed:
        cause = f"{room.address} is closed, because its node {room.node} is no longer in the team."
        return [Check("room", False, cause, f"Run `conduit room create {room.name}`.")]
    detail = f"{room.node} numbers the posts of {room.address}; members: {len(room.members):,}"
    # Every node has an agent with its own name.
    checks = await diagnostics.check_recipient(runtime, f"{room.node}@{room.node}")
    is_local = room.node == runtime.engine.node_name
    return [
        Check("room", True, detail),
        *(check for check in checks if check.name in ("route", "probe") and not is_local),
    ]


def _create_view(runtime: Runtime, room: Room) -> RoomView:
    engine = runtime.engine
    return RoomView(
        name=room.name,
        address=room.mailbox,
        node=engine.get_node_name(room.node_id),
        online=not room.is_closed and engine.is_node_online(room.node_id),
        closed=room.is_closed,
        members=sorted(
            engine.get_address(node_id, mailbox)
            for node_id, mailboxes in room.members.items()
            for mailbox in mailboxes
        ),
        last_sequence=engine.get_last_sequence(room),
    )
