"""Issuing, listing and revoking invitations."""

import time
from typing import Any

from conduit import limits
from conduit.api.requests import InvitationsCall, InviteCall, RevokeCall
from conduit.api.responses import InvitationView, InviteResult
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.invitation_code import PREFIX, parse_invitation_code
from conduit.model.names import parse_address, quote_text
from conduit.node.client_connection import Call
from conduit.node.connections import ConnectionConfig, ManagedConnection
from conduit.node.operation_table import operation
from conduit.node.runtime import Runtime
from conduit.protocol.engine import Invitation, InvitationTerms, get_invitation_id
lazy from conduit.links.broker_url import DEFAULT_BROKER, format_host_port, parse_broker
lazy from conduit.links.tls import embed_ca
lazy from conduit.platform.interfaces import list_ipv4_addresses

_MAX_OFFERED_ADDRESSES = 6


@operation(InviteCall)
async def invite(call: Call, request: InviteCall) -> InviteResult:
    """Create an invitation, and first the link that its code names if there is none."""
    runtime, connections, terms = call.runtime, call.runtime.connections, _create_terms(request)
    runtime.engine.check_full_member("invite")
    agents = [_get_own_mailbox(runtime, name) for name in request.agents]
    if request.listen:
        link = await _listen(runtime, request.listen)
    elif request.broker:
        link, _ = await connect_broker(runtime, request.broker)
    elif existing := runtime.broker_migration.get_team_broker() or connections.find("listen"):
        link = existing
        await link.connector.wait_until_ready()
    else:
        link, _ = await connect_broker(runtime, request.default_broker or DEFAULT_BROKER)
    settings, label = link.config.settings, link.connector.label
    addresses = _list_addresses(settings["host"], settings["port"]) if "port" in settings else []
    url = embed_ca(settings["url"]) if "url" in settings else ""
    code = runtime.engine.create_invitation(url, addresses, agents, terms)
    return InviteResult(
        code=str(code),
        expires=code.expires,
        route=addresses[0] if addresses else label,
        public_broker=label == parse_broker(DEFAULT_BROKER).label,
        id=get_invitation_id(code),
        role=_get_role(agents, terms),
        uses=terms.uses,
    )


def _get_own_mailbox(runtime: Runtime, address: str) -> str:
    """A guest trusts only this node, so it is offered no agent of another node or of a bridge."""
    name, namespace = parse_address(address)
    if namespace and namespace != runtime.engine.node_name:
        raise ConduitError(
            ErrorCode.NOT_ALLOWED,
            f"A guest can reach only this node's own agents, and not {name}@{namespace}.",
            hint="Serve an agent here that forwards requests, and invite the guest to that: "
            f"conduit serve {name}-proxy --detach -- conduit ask --to {name}@{namespace} -",
        )
    return runtime.engine.get_card(name).name


def _create_terms(request: InviteCall) -> InvitationTerms:
    if request.agents and request.role:
        raise ConduitError(ErrorCode.USAGE, "A guest's invitation takes no role.")
    if request.access_duration and not request.agents:
        raise ConduitError(ErrorCode.USAGE, "Only a guest's access can have a duration.")
    is_worker = request.role == "worker" or (
        request.uses > 1 and not (request.role or request.agents)
    )
    lifetime = request.expires or limits.INVITATION_SECONDS
    return InvitationTerms(request.uses, lifetime, is_worker, request.access_duration)


def _get_role(agents: list[str], terms: InvitationTerms) -> str:
    return "guest" if agents else "worker" if terms.is_worker else "member"


@operation(InvitationsCall)
def list_invitations(call: Call, request: InvitationsCall) -> list[InvitationView]:
    invitations = call.runtime.engine.list_invitations().items()
    return [_create_view(call.runtime, *pair) for pair in invitations]


@operation(RevokeCall)
def revoke_invitation(call: Call, request: RevokeCall) -> InvitationView:
    engine, invitation_id = call.runtime.engine, request.invitation.strip().lower()
    if invitation_id.startswith(PREFIX):
        invitation_id = get_invitation_id(parse_invitation_code(invitation_id))
    engine.revoke_invitation(invitation_id)
    return _create_view(call.runtime, invitation_id, engine.list_invitations()[invitation_id])


def _create_view(runtime: Runtime, invitation_id: str, invitation: Invitation) -> InvitationView:
    state = "used" if len(invitation.joins) >= invitation.terms.uses else "expired"
    if invitation.is_revoked or invitation.is_open(time.time()):
        state = "revoked" if invitation.is_revoked else "open"
    return InvitationView(
        id=invitation_id,
        expires=invitation.expires,
        used_by=list(map(runtime.engine.get_node_name, invitation.joins)),
        state=state,
        role=_get_role(invitation.agents, invitation.terms),
        uses=invitation.terms.uses,
        agents=invitation.agents,
    )


async def connect_broker(runtime: Runtime, url: str) -> tuple[ManagedConnection, bool]:
    """Return the link to this broker, and whether it is new."""
    connections, label = runtime.connections, parse_broker(url).label
    existing = connections.find_broker(label)
    if existing and existing.connector.up:
        return existing, False
    name = existing.name if existing else connections.get_unused_name("broker")
    return await connections.add(name, ConnectionConfig("mqtt", {"url": url.strip()})), not existing


async def _listen(runtime: Runtime, address: str) -> ManagedConnection:
    host, separator, port_text = address.strip().rpartition(":")
    if not (separator and port_text.isdecimal() and int(port_text) < 65536):
        raise ConduitError(
            ErrorCode.INVALID_ADDRESS,
            f"{quote_text(address)} is not HOST:PORT.",
            example=Example("invite", listen="0.0.0.0:7447"),
        )
    connections, port = runtime.connections, int(port_text)
    settings: dict[str, Any] = {"host": host.strip("[]") or "0.0.0.0"}
    existing = connections.find("listen", **settings, **({"port": port} if port else {}))
    if existing and existing.connector.up:
        return existing
    name = existing.name if existing else connections.get_unused_name("listen")
    listener = await connections.add(name, ConnectionConfig("listen", settings | {"port": port}))
    listener.config.settings["port"] = getattr(listener.connector, "port", port)
    connections.save(listener)
    return listener


def _list_addresses(host: str, port: int) -> list[str]:
    hosts = [host]
    if host in ("0.0.0.0", "::"):
        hosts = list_ipv4_addresses()[:_MAX_OFFERED_ADDRESSES]
    return [f"ws://{format_host_port(host, port)}" for host in hosts]
