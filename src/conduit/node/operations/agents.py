"""Registering agents, and listing them."""

from typing import Any
from uuid import uuid7

from msgspec import UNSET
from msgspec.structs import replace

from conduit.api.requests import (
    ActivityCall,
    AgentsCall,
    CheckNameCall,
    HeartbeatCall,
    NotificationTarget,
    RegisterCall,
    UnregisterCall,
)
from conduit.api.responses import CardView
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.cards import Card
from conduit.model.names import find_misspelled, is_room_address, parse_name, quote_text
from conduit.node.client_connection import Call
from conduit.node.contracts import list_card_flags, list_requested_flags
from conduit.node.hooks import resolve_address
from conduit.node.operation_table import operation
from conduit.node.operations.host_sessions import get_session_tracker
from conduit.node.runtime import Runtime
from conduit.node.serializer import Json
lazy from conduit.node.notifications.channels import validate_target


@operation(RegisterCall)
def register_agent(call: Call, request: RegisterCall) -> Any:
    runtime = call.runtime

    def register() -> CardView:
        card = create_registered_card(runtime, request)
        runtime.engine.put_card(card)
        if request.notify is not UNSET:
            runtime.notifier.set_target(card.name, request.notify)
        return runtime.serializer.create_local_card(card.name)

    async def validate_and_register(target: NotificationTarget) -> CardView:
        await validate_target(target)
        return register()

    return validate_and_register(request.notify) if request.notify else register()


def create_registered_card(runtime: Runtime, request: RegisterCall) -> Card:
    """Return the agent's present card, with the fields of `request`."""
    mailbox = parse_name(request.name)
    card = runtime.engine.local_cards.get(mailbox) or Card(mailbox)
    # With no handler attached or expected, the agent collects for itself, and heartbeats count.
    has_handler = card.has_handler and runtime.handlers.is_served(mailbox)
    flags = list_requested_flags(request) + (list_card_flags(card) if has_handler else [])
    return replace(
        card,
        description=card.description if request.description is None else request.description,
        agent_type=request.agent_type,
        capabilities=list(dict.fromkeys(name.strip() for name in request.capabilities)),
        metadata=request.metadata,
        heartbeat=request.heartbeat,
        has_handler=has_handler,
        plain_command=has_handler and card.plain_command,
        online=card.online or not has_handler,
        is_implicit=False,
        owner="",
        connection_bound=get_session_tracker(runtime).is_attached(mailbox)
        and card.connection_bound,
        adapter_data=dict.fromkeys(flags, True),
    )


@operation(CheckNameCall)
def check_name(call: Call, request: CheckNameCall) -> Json:
    mailbox, cards = call.get_agent(request), call.runtime.engine.local_cards
    exists = mailbox in cards
    near_match = None if exists else find_misspelled(mailbox, cards)
    return {"name": mailbox, "exists": exists, "near_match": near_match}


@operation(HeartbeatCall)
def record_heartbeat(call: Call, request: HeartbeatCall) -> CardView:
    mailbox = parse_name(request.name)
    call.runtime.engine.record_heartbeat(mailbox)
    return call.runtime.serializer.create_local_card(mailbox)


@operation(ActivityCall)
def set_activity(call: Call, request: ActivityCall) -> CardView:
    engine, mailbox = call.runtime.engine, call.get_agent(request)
    engine.register_implicit_agent(mailbox)
    if request.wakeable is not None:
        engine.set_wakeable(mailbox, request.wakeable)
    if request.online is not None and not engine.get_card(mailbox).has_handler:
        engine.set_online(mailbox, request.online)
    if request.activity is not None:
        engine.set_activity(mailbox, request.activity)
        get_session_tracker(call.runtime).update(mailbox)
    return call.runtime.serializer.create_local_card(mailbox)


@operation(UnregisterCall)
async def unregister_agent(call: Call, request: UnregisterCall) -> Json:
    runtime, mailbox = call.runtime, parse_name(request.name)
    if mailbox == runtime.engine.node_name:
        cause = f"{mailbox} is this node's own agent, which always exists."
        raise ConduitError(ErrorCode.NOT_ALLOWED, cause)
    await runtime.handlers.stop_handlers(mailbox)
    runtime.engine.get_card(mailbox)
    runtime.handlers.delete_contracts(mailbox)
    runtime.notifier.set_target(mailbox, None)
    runtime.engine.leave_rooms(mailbox, uuid7().hex)
    return {"ok": True, "name": mailbox, "failed": runtime.engine.unregister_agent(mailbox)}


@operation(AgentsCall)
def list_agents(call: Call, request: AgentsCall) -> Any:
    runtime = call.runtime

    def create_response() -> CardView | list[CardView]:
        if is_room_address(request.name):
            cause = f"{quote_text(request.name)} is a room, which has members and no card."
            raise ConduitError(ErrorCode.INVALID_NAME, cause, example=Example("room", "list"))
        if request.name:
            entry = resolve_address(runtime, request.name)
            return runtime.serializer.create_card(entry, examples=True)
        # Models read this list, and unverified peers write the private cards.
        entries = [
            entry
            for entry in runtime.engine.list_directory()
            if not entry.card.private and entry.card.has_capability(request.capability)
        ]
        return runtime.serializer.create_cards(entries, examples=request.examples)

    return runtime.run_after_startup_sync(create_response)
