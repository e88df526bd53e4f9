"""The connection itself: choosing a session, ping and disconnect."""

from typing import Any

from conduit.api.requests import SocketCall
from conduit.errors import ConduitError, ErrorCode
from conduit.model.names import quote_text
from conduit.node.adapters.deskbrid.actions import NamedAction, action, get_if_type, require_text
from conduit.node.adapters.deskbrid.bindings import SessionBinding, get_binding_table
from conduit.node.adapters.deskbrid.names import DEFAULT_SESSION, get_mailbox, get_registration
from conduit.node.client_connection import Call
from conduit.node.hooks import GREETING_FIELDS
from conduit.node.operation_table import DEFERRED, operation
from conduit.node.serializer import Json
from conduit.platform.user_session import get_user_id

GREETING_FIELDS.update(protocol="deskbrid-v2", session=DEFAULT_SESSION, uid=get_user_id())


class ConnectAction(SocketCall, kw_only=True, tag="connect"):
    """Binds the connection to `session`."""

    session: str
    profile: Any = None


class CreateSessionAction(NamedAction, tag="session.create"):
    """Creates the session `name`."""


class SwitchSessionAction(NamedAction, tag="session.switch"):
    """Binds the connection to the session `name`."""


class ResumeSessionAction(NamedAction, tag="session.resume"):
    """Resumes the session `name`."""


class DestroySessionAction(NamedAction, tag="session.destroy"):
    """Removes the session `name`."""


class PingAction(SocketCall, tag="ping"):
    """Tests the connection."""


class DisconnectAction(SocketCall, tag="disconnect"):
    """Closes the connection."""


def _enter_session(call: Call, display_name: str) -> None:
    binding = get_binding_table(call.runtime).bind(call.connection, display_name)
    binding.record_activity(is_heartbeat=True)


@operation(ConnectAction)
def connect(call: Call, request: ConnectAction) -> Json:
    _enter_session(call, require_text(request.session, "session"))
    return {"session": request.session, "profile": get_if_type(request.profile, str)}


@action(CreateSessionAction)
def create_session(call: Call, request: CreateSessionAction) -> Json:
    binding = SessionBinding(call.runtime.engine, require_text(request.name, "name"))
    binding.create_session(connection_bound=True)
    return {"ok": True, "session": request.name}


@action(SwitchSessionAction)
def switch_session(call: Call, request: SwitchSessionAction) -> Json:
    name = require_text(request.name, "name")
    if get_mailbox(name) not in (DEFAULT_SESSION, *call.runtime.engine.local_cards):
        raise ConduitError(
            ErrorCode.INTERNAL_ERROR,
            f"session {quote_text(name)} not found.",
            hint="Make it with session.create, or use connect.",
        )
    _enter_session(call, name)
    return {"ok": True, "session": request.name}


@action(ResumeSessionAction)
def resume_session(call: Call, request: ResumeSessionAction) -> Json:
    """Missed heartbeats never suspend a session here, so there is nothing to undo."""
    return {"ok": True, "session": request.name}


@action(DestroySessionAction)
def destroy_session(call: Call, request: DestroySessionAction) -> Json:
    engine = call.runtime.engine
    binding = SessionBinding(engine, require_text(request.name, "name"))
    card = engine.local_cards.get(binding.session)
    if not (card and get_registration(card)) or card.has_handler or card.name == engine.node_name:
        return {"ok": False, "error": f"session {quote_text(request.name)} not found"}
    for mailbox in binding.mailboxes:
        if mailbox != engine.node_name:
            engine.unregister_agent(mailbox)
    return {"ok": True, "destroyed": request.name}


@operation(PingAction, requires_storage=False)
def ping(call: Call, request: PingAction) -> object:
    call.connection.finish_call(call, {"type": "pong", "id": "ping", "seq": call.seq})
    return DEFERRED


@operation(DisconnectAction, requires_storage=False, is_ordered=True)
def disconnect(call: Call, request: DisconnectAction) -> object:
    """The call stays open, so that no later line is acted on."""
    call.connection.send_line({"type": "disconnected", "id": "dc", "seq": call.seq})
    call.connection.after_write(call.connection.close)
    return DEFERRED
