"""agent.register, agent.heartbeat, agent.list and agent.get."""

from typing import Any

from conduit.api.requests import RegisterCall
from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import DirectoryEntry
from conduit.model.names import quote_text
from conduit.node.adapters.deskbrid.actions import (
    Action,
    NamedAction,
    action,
    get_if_type,
    parse_milliseconds,
    require_text,
)
from conduit.node.adapters.deskbrid.bindings import begin_action, get_binding, get_binding_table
from conduit.node.adapters.deskbrid.events import get_notifier
from conduit.node.adapters.deskbrid.names import (
    DEFAULT_SESSION,
    get_mailbox,
    list_visible_entries,
    resolve_name,
)
from conduit.node.adapters.deskbrid.serializer import create_agent_view
from conduit.node.client_connection import Call
from conduit.node.operations.agents import create_registered_card
from conduit.node.runtime import Runtime
from conduit.node.serializer import Json


class RegisterAction(NamedAction, kw_only=True, tag="agent.register"):
    """Registers the agent `name` in the connection's session."""

    agent_type: Any = None
    capabilities: Any = None
    metadata: Any = {}
    heartbeat_interval_ms: Any = None


class HeartbeatAction(NamedAction, tag="agent.heartbeat"):
    """Records a heartbeat of the agent `name`."""


class ListAgentsAction(Action, tag="agent.list"):
    """Lists the agents."""


class GetAgentAction(NamedAction, tag="agent.get"):
    """Describes the agent `name`."""


@action(RegisterAction)
def register_agent(call: Call, request: RegisterAction) -> Json:
    runtime, display_name = call.runtime, require_text(request.name, "name")
    binding, mailbox = get_binding(call, request), get_mailbox(display_name)
    heartbeat = parse_milliseconds(request.heartbeat_interval_ms) or 0
    # The default session, and the node's own agent, stand in for callers that chose no session.
    owner = binding.session
    if request.session_name == "":
        owner = mailbox
    elif binding.session == DEFAULT_SESSION:
        owner = next(iter(binding.agent_names), mailbox)
    capabilities = get_if_type(request.capabilities, list) or ()
    native_request = RegisterCall(
        name=mailbox,
        agent_type=get_if_type(request.agent_type, str),
        capabilities=[name for name in capabilities if isinstance(name, str)],
        metadata=request.metadata,
        heartbeat=heartbeat,
    )
    is_bound = bool(binding.connection) and not heartbeat and mailbox != runtime.engine.node_name
    card = create_registered_card(runtime, native_request)
    binding.register(card, display_name, owner, connection_bound=is_bound)
    binding.add_agent(mailbox)
    begin_action(call, request)
    return {"registered": True, "agent": _create_local_view(runtime, mailbox)}


@action(HeartbeatAction)
def record_heartbeat(call: Call, request: HeartbeatAction) -> Json:
    """It binds no session, so a connection made only for this changes no other agent's liveness."""
    mailbox = get_mailbox(require_text(request.name, "name"))
    try:
        call.runtime.engine.record_heartbeat(mailbox)
    except ConduitError as error:
        if request.session_name is not None:
            raise
        cause = f"agent {quote_text(request.name.strip())} is not registered"
        raise ConduitError(ErrorCode.INTERNAL_ERROR, cause) from error
    view = _create_local_view(call.runtime, mailbox) | {"last_action": request.action_type}
    return {"ok": True, "agent": view}


@action(ListAgentsAction)
def list_agents(call: Call, request: ListAgentsAction) -> Any:
    def create_response() -> Json:
        agents = _create_views(call.runtime, list_visible_entries(call.runtime.engine))
        return {"agents": sorted(agents, key=lambda agent: agent["name"]), "count": len(agents)}

    begin_action(call, request, is_heartbeat=False)
    return call.runtime.run_after_startup_sync(create_response)


@action(GetAgentAction)
def get_agent(call: Call, request: GetAgentAction) -> Any:
    def create_response() -> Json:
        try:
            entry = resolve_name(call.runtime.engine, name)
        except ConduitError as error:
            if error.code != ErrorCode.UNKNOWN_AGENT:
                raise
            return {"agent": None, "found": False}
        return {"agent": _create_views(call.runtime, [entry])[0], "found": True}

    name = require_text(request.name, "name")
    begin_action(call, request, is_heartbeat=False)
    return call.runtime.run_after_startup_sync(create_response)


def _create_local_view(runtime: Runtime, mailbox: str) -> Json:
    return _create_views(
        runtime, [runtime.engine.get_local_entry(runtime.engine.get_card(mailbox))]
    )[0]


def _create_views(runtime: Runtime, entries: list[DirectoryEntry]) -> list[Json]:
    """Include what is known of the agents that a connection to this node holds."""
    count_patterns = get_notifier(runtime).count_patterns
    connected = {
        mailbox: {"last_action": binding.last_action, "subscriptions": count_patterns(connection)}
        for connection, binding in get_binding_table(runtime).bindings.items()
        for mailbox in binding.mailboxes
    }
    return [
        create_agent_view(runtime.engine, entry)
        | ({} if entry.node else connected.get(entry.card.name, {}))
        for entry in entries
    ]
