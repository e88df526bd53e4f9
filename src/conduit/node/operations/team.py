"""Inviting, joining, listing and removing nodes."""

import asyncio
import time

from conduit.api.requests import GuestsCall, JoinCall, NodesCall, RemoveCall
from conduit.api.responses import GuestView, JoinResult, NodeView, RemoveResult
from conduit.errors import ConduitError, ErrorCode
from conduit.model.invitation_code import InvitationCode, parse_invitation_code
from conduit.model.names import OPEN_NAMESPACE, format_list, parse_name
from conduit.node.client_connection import Call
from conduit.node.connections import ConnectionConfig, ManagedConnection
from conduit.node.operation_table import operation
from conduit.node.operations.invitations import connect_broker
from conduit.node.runtime import Runtime
from conduit.protocol.engine import PROTOCOL_VERSION, PeerStatus, create_expired_code_error

_JOIN_REQUEST_COUNT = 10
_EXPIRED_JOIN_REQUEST_COUNT = 3
_INVITER_SYNC_SECONDS = 3.0
_TEAM_SYNC_SECONDS = 0.5


@operation(JoinCall)
async def join(call: Call, request: JoinCall) -> JoinResult:
    runtime, connections, code = (
        call.runtime,
        call.runtime.connections,
        parse_invitation_code(request.code),
    )
    name = parse_name(request.name) if request.name else runtime.engine.node_name
    if name == OPEN_NAMESPACE:
        cause = "The name 'open' stands for open mode."
        raise ConduitError(ErrorCode.INVALID_NAME, cause, hint="Pick another.")
    runtime.engine.check_invitation(code, name)
    try:
        if code.broker:
            link, is_new = await connect_broker(runtime, request.broker or code.broker)
        else:
            existing = connections.find("direct", urls=code.addresses)
            link_name = existing.name if existing else connections.get_unused_name("direct")
            link = await connections.add(
                link_name, ConnectionConfig("direct", {"urls": code.addresses})
            )
            is_new = existing is None
    except ConduitError as error:
        raise create_expired_code_error() if code.expires < time.time() else error from None
    return await join_over_link(runtime, link, code, name, merge=request.merge, is_new=is_new)


async def join_over_link(
    runtime: Runtime,
    link: ManagedConnection,
    code: InvitationCode,
    name: str,
    *,
    merge: bool,
    is_new: bool,
) -> JoinResult:
    """Join through a link that is up. If it `is_new`, it is kept only if that succeeds."""
    engine, wait_until = runtime.engine, runtime.scheduler.wait_until
    try:
        inviter_id = await _run_handshake(runtime, link, code, name, merge)
    except ConduitError, asyncio.CancelledError:
        engine.cancel_join()
        if is_new and not runtime.error:
            runtime.connections.remove(link.name)
        raise
    if link.config.kind != "mqtt":
        link.config.peer = inviter_id
        runtime.connections.save(link)
    await wait_until(
        lambda: engine.is_synchronized(inviter_id) or inviter_id not in engine.list_peer_ids(),
        _INVITER_SYNC_SECONDS,
    )
    await wait_until(
        lambda: all(map(engine.is_synchronized, engine.list_peer_ids())), _TEAM_SYNC_SECONDS
    )
    return JoinResult(
        node=engine.node_name,
        joined=engine.get_node_name(inviter_id),
        guest=code.guest,
        role="guest" if code.guest else engine.team_role,
        nodes=sorted(map(engine.get_node_name, engine.list_peer_ids())),
    )


async def _run_handshake(
    runtime: Runtime, link: ManagedConnection, code: InvitationCode, name: str, merge: bool
) -> str:
    """Return the inviter's node id."""
    attempt = runtime.engine.begin_join(code, name, merge=merge)
    is_expired = code.expires < time.time()  # By this node's clock. The inviter's decides.
    for _ in range(_EXPIRED_JOIN_REQUEST_COUNT if is_expired else _JOIN_REQUEST_COUNT):
        for transport in runtime.connections.list_transports(link):
            runtime.engine.send_join_request(transport)
        if await runtime.scheduler.wait_until(lambda: attempt.response, 1):
            break
    if attempt.response is None and is_expired:
        raise create_expired_code_error()
    if attempt.response is None:
        raise ConduitError(
            ErrorCode.NO_ANSWER,
            f"The inviting node did not answer through {link.connector.label}.",
            hint="Check that it is running (`conduit status` there), and try the code again.",
        )
    if error := attempt.response.error:
        raise ConduitError(error.code, error.message)
    return attempt.inviter_id


@operation(NodesCall)
async def list_nodes(call: Call, request: NodesCall) -> list[NodeView]:
    runtime, engine, connections = call.runtime, call.runtime.engine, call.runtime.connections
    await runtime.wait_for_startup_sync()
    links = [link for name, link in connections.by_name.items() if name not in connections.bridges]
    own = NodeView(
        name=engine.node_name,
        online=True,
        fingerprint=engine.node_id,
        role="self",
        team_role=engine.team_role,
        links=[link.connector.label for link in links],
        cloned=engine.is_cloned,
        protocol_version=PROTOCOL_VERSION,
    )
    peers = filter(None, map(engine.get_peer_status, engine.list_peer_ids()))
    views = [_create_node_view(runtime, peer) for peer in peers]
    return [own, *sorted(views, key=lambda view: view.name)]


def _create_node_view(runtime: Runtime, peer: PeerStatus) -> NodeView:
    engine, path = runtime.engine, peer.path
    return NodeView(
        name=peer.name,
        online=path is not None,
        fingerprint=peer.node_id,
        role="worker" if engine.is_worker(peer.node_id) else peer.role,
        links=list(dict.fromkeys(map(runtime.describe_path, engine.list_paths(peer.node_id)))),
        cloned=peer.is_cloned,
        protocol_version=peer.protocol_version,
        path=peer.path_kind,
        path_reason=runtime.direct_paths.explain_indirect_path(peer),
        courier=engine.get_node_name(path.relay_node_id) if path and path.relay_node_id else None,
        neighbours=list(map(engine.get_node_name, peer.direct_peer_ids)),
        rtt_ms=round(peer.rtt * 1000, 2) if path else None,
        clock_offset=round(peer.unix_offset, 3),
    )


@operation(GuestsCall)
def list_guests(call: Call, request: GuestsCall) -> list[GuestView]:
    engine = call.runtime.engine
    return [
        GuestView(
            guest.name, guest.node_id, engine.get_node_name(host_id), guest.agents, guest.expires
        )
        for host_id, guest in engine.list_guests()
    ]


@operation(RemoveCall)
async def remove_node(call: Call, request: RemoveCall) -> RemoveResult:
    """Remove a member or guest. Expelling dependent members requires `confirm`."""
    runtime, engine, name = call.runtime, call.runtime.engine, parse_name(request.node)
    await runtime.wait_for_startup_sync()
    if name == engine.node_name:
        hint = "Remove it from another member."
        raise ConduitError(ErrorCode.NOT_ALLOWED, f"{name} is this node.", hint=hint)
    node_id, dependents = engine.find_node_id(name), []
    if node_id:
        if engine.is_member(node_id):
            engine.check_full_member("remove a node")
        dependent_ids = engine.list_dependent_members(node_id)
        dependents = sorted(map(engine.get_node_name, dependent_ids))
        if dependents and not request.confirm:
            raise ConduitError(
                ErrorCode.CONFIRMATION_REQUIRED,
                f"Removing {name} would also expel {format_list(dependents, 100)}, which this "
                "node reaches only through it.",
                hint="To keep those, first link them to another node.",
            )
        for expelled_id in (*dependent_ids, node_id):
            engine.remove_node(expelled_id)
    else:  # Asking again shows who has confirmed since.
        node_id = next(
            (id for id in engine.list_removed_ids() if engine.get_node_name(id) == name), None
        )
    if node_id is None:
        others = format_list(map(engine.get_node_name, engine.list_peer_ids())) or "none"
        cause = f"There is no node '{name}'."
        raise ConduitError(ErrorCode.UNKNOWN_NODE, cause, hint=f"The others are: {others}.")
    await runtime.scheduler.wait_until(
        lambda: not any(map(engine.is_node_online, engine.list_unconfirmed_members(node_id))),
        request.timeout,
    )
    runtime.connections.remove_links_to_former_peers()
    unconfirmed = sorted(map(engine.get_node_name, engine.list_unconfirmed_members(node_id)))
    open_invitations = [
        invitation_id
        for invitation_id, invitation in engine.list_invitations().items()
        if node_id in invitation.joins and invitation.is_open(time.time())
    ]
    return RemoveResult(
        removed=name,
        expelled=[name, *dependents],
        unconfirmed=unconfirmed,
        open_invitations=open_invitations,
    )
