"""Adding and removing bridges, and links over a command's stdio, at both ends."""

import json
from typing import Any

import msgspec

from conduit.api.requests import AddConnectionCall, LinkCall, RemoveConnectionCall
from conduit.errors import ConduitError, ErrorCode
from conduit.model.invitation_code import parse_invitation_code
from conduit.model.names import format_list, parse_name, sanitize_name
from conduit.node.client_connection import Call
from conduit.node.connections import BRIDGE_FACTORIES, ConnectionConfig
from conduit.node.operation_table import DEFERRED, operation
from conduit.node.operations.team import join_over_link
from conduit.node.serializer import Json
lazy from conduit.links.stdio import StreamTransport


@operation(AddConnectionCall)
async def add_connection(call: Call, request: AddConnectionCall) -> Json:
    if request.kind == "command":
        return await _add_command_link(call, request)
    if request.kind not in BRIDGE_FACTORIES:
        cause = f"The kinds are: command, {format_list(BRIDGE_FACTORIES)}."
        raise ConduitError(ErrorCode.INVALID_REQUEST, cause)
    runtime, name = call.runtime, parse_name(request.name or request.kind)
    existing = runtime.connections.by_name.get(name)
    is_reserved = runtime.engine.is_namespace(name) and name != request.kind
    if existing.config.kind != request.kind if existing else is_reserved:
        hint = "Pick another, with --name."
        raise ConduitError(ErrorCode.NAME_TAKEN, f"The name '{name}' is taken.", hint=hint)
    connection = await runtime.connections.add(
        name, ConnectionConfig(request.kind, request.settings)
    )
    agents = [mailbox for mailbox in runtime.engine.local_cards if mailbox.endswith(f"@{name}")]
    return {"ok": True, **connection.describe(), "agents": sorted(agents)}


async def _add_command_link(call: Call, request: AddConnectionCall) -> Json:
    runtime, connections = call.runtime, call.runtime.connections
    existing = connections.find("command", argv=request.settings["argv"])
    suggested_name = sanitize_name(request.settings.pop("suggested_name", "command"))
    name = parse_name(request.name) if request.name else connections.get_unused_name(suggested_name)
    if connections.by_name.get(name, existing) is not existing:
        cause = f"There is already a connection '{name}'."
        raise ConduitError(ErrorCode.NAME_TAKEN, cause, hint="Pick another.")
    config = ConnectionConfig("command", request.settings)
    link = await connections.add(existing.name if existing else name, config)
    try:
        code = parse_invitation_code(str(getattr(link.connector, "greeting", {}).get("code")))
    except ConduitError:
        connections.remove(link.name)
        cause = "The remote machine runs another version of conduit."
        raise ConduitError(ErrorCode.LINK_FAILED, cause, hint="Upgrade the older one.") from None
    own_name = runtime.engine.node_name
    result = await join_over_link(
        runtime, link, code, own_name, merge=request.merge, is_new=not existing
    )
    return link.describe() | msgspec.structs.asdict(result)


@operation(RemoveConnectionCall)
def remove_connection(call: Call, request: RemoveConnectionCall) -> Json:
    connections, name = call.runtime.connections, parse_name(request.name)
    peer_id = call.runtime.engine.find_node_id(name)
    if name not in connections.by_name and peer_id:  # A link also has the name of its peer.
        links = connections.by_name.values()
        name = next((link.name for link in links if link.config.peer == peer_id), name)
    if not connections.is_stored(name):
        raise ConduitError(
            ErrorCode.UNKNOWN_CONNECTION,
            f"There is no connection '{name}'.",
            hint=f"There are: {format_list(connections.by_name) or 'none'}.",
        )
    connections.remove(name)
    return {"ok": True, "disconnected": name}


@operation(LinkCall)
def become_link(call: Call, request: LinkCall) -> Any:
    """Turn this connection into a stream of frames. Whoever can open the socket may pair."""
    runtime, connection, socket = call.runtime, call.connection, call.connection.transport
    code = runtime.engine.create_invitation("", [], [])
    transport = StreamTransport(
        socket.write,
        socket.get_write_buffer_size,
        lambda frame: runtime.connections.received(transport, frame),
    )

    def feed(data: bytes) -> None:
        try:
            transport.feed(data)
        except ConduitError:
            connection.close()

    def open_link() -> None:
        socket.write(b"conduit-link/1 " + json.dumps({"code": str(code)}).encode() + b"\n")
        runtime.connections.opened(None, transport)

    connection.set_raw_data_handler(feed)
    connection.call_on_close(runtime, lambda: runtime.engine.delete_invitation(code))
    connection.call_on_close(runtime, lambda: runtime.connections.closed(transport))
    connection.finish_call(call, None)
    connection.after_write(open_link)
    return DEFERRED
