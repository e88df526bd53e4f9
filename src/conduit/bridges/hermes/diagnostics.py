"""What `connect`, `status` and `doctor` report about a gateway."""

import os
from typing import Any

from conduit.bridges.base import Check
from conduit.bridges.hermes.gateway import Dialect
from conduit.bridges.hermes.http_endpoint import is_cleartext_remote, is_loopback
from conduit.bridges.hermes.local_endpoint import DEFAULT_PROFILE
from conduit.bridges.hermes.session import GatewaySession
from conduit.errors import ConduitError, Example
from conduit.model.names import format_list

_DIALECT_DESCRIPTIONS = {
    Dialect.CHAT: "in a dedicated chat, because the gateway has no relay",
    Dialect.BLOCKING: "through the relay's blocking deliver",
    Dialect.RECEIPTS: "through the relay's deliver with receipts",
}
_LOG_HINT = "See the gateway's log."


def describe_session(session: GatewaySession | None) -> dict[str, Any]:
    """Return the bridge's fields in `status --json`. `session` is the latest one, if any."""
    return {
        "dialect": session.gateway.dialect if session else None,
        "relay": bool(session and session.gateway.has_relay),
        "bot_mode": bool(session and _has_bot_mode(session)),
        "bot_homes": _get_bot_homes(session) if session else {},
        "warnings": _list_warnings(session) if session else [],
    }


def check_disconnected(bridge_name: str, label: str, error: ConduitError | None) -> Check:
    """Return the failed check of a bridge that has no session."""
    name = f"bridge {bridge_name}"
    if error and error.example and error.example.options.get("hermes"):
        command = _create_reconnect_example(bridge_name).format_command()
        return Check(name, False, error.cause, f"{error.hint} Try: {command}")
    fix = f"To remove this connection, run: conduit disconnect {bridge_name}"
    return Check(name, False, error.message if error else f"connecting to {label}", fix)


def _create_reconnect_example(bridge_name: str) -> Example:
    """Without `--name`, the command would add a second relay, and leave queued messages behind."""
    return Example("connect", hermes=True, name=bridge_name)


def check_session(name: str, session: GatewaySession) -> list[Check]:
    gateway = session.gateway
    detail = (
        f"Hermes {gateway.endpoint.version} at {gateway.endpoint.label}: {len(session.bots)} bots "
        f"receive {_DIALECT_DESCRIPTIONS[gateway.dialect]}"
    )
    checks = [Check(name, True, detail), _check_sending(f"{name} sending", session)]
    for mailbox, bot in session.bots.items():
        if error := bot.delivery_error:
            checks.append(Check(f"{name} delivery to {mailbox}", False, error.message, _LOG_HINT))
    for profile, error in gateway.connection_errors.items():
        checks.append(Check(f"{name} profile {profile}", False, error.cause, error.hint))
    for mailbox, profile in session.unserved_mailboxes.items():
        if profile not in gateway.connection_errors:
            detail = f"The gateway does not serve this profile, so messages to {mailbox} wait."
            checks.append(Check(f"{name} profile {profile}", False, detail, _LOG_HINT))
    for task in session.list_periodic_tasks():
        if task.last_error:
            checks.append(Check(f"{name} {task.name}", False, task.last_error.message, _LOG_HINT))
    return checks


def _has_bot_mode(session: GatewaySession) -> bool:
    return any(profile.has_bot_mode for profile in session.profiles)


def _get_bot_homes(session: GatewaySession) -> dict[str, str]:
    """Map each profile's home to its mailbox, from which a bot's tools learn their address."""
    gateway = session.gateway
    if not (gateway.is_local or is_loopback(gateway.endpoint.label)):
        return {}
    return {
        os.path.realpath(profile.path): mailbox
        for profile in session.profiles
        if profile.path and (mailbox := session.get_mailbox(profile.name)) in session.bots
    }


def _check_sending(name: str, session: GatewaySession) -> Check:
    gateway = session.gateway
    if not gateway.has_relay:
        detail = "Its bots have no message_agent, and send through the skill or MCP."
        return Check(name, True, detail, "On the gateway's machine, run: conduit install hermes")
    if not session.drains_outbox:
        return Check(name, True, "Receive-only: conduit drains no outbox and writes no roster.")
    if not _has_bot_mode(session):
        detail = "Bot Mode is off, so its bots have no message_agent."
        return Check(name, True, detail, "To turn it on, connect again with --bot-mode.")
    named_bots = [bot.mailbox for bot in session.bots.values() if bot.profile != DEFAULT_PROFILE]
    if gateway.dialect is Dialect.RECEIPTS and not gateway.is_local and named_bots:
        detail = f"{format_list(named_bots)} cannot send: a URL reaches only the default outbox."
        command = _create_reconnect_example(session.name).format_command()
        fix = f"On the gateway's machine, connect again with no URL: {command}"
        return Check(name, False, detail, fix)
    return Check(name, True, "Its bots reach the whole team with message_agent.")


def _list_warnings(session: GatewaySession) -> list[str]:
    gateway, warnings = session.gateway, []
    if session.drains_outbox:
        warnings.append(
            "conduit now relays this gateway's messages. If Hermes Desktop or another node is also "
            "connected, each will claim the other's messages: connect with --receive-only."
        )
    if (check := _check_sending("", session)).fix:
        warnings.append(f"{check.detail} {check.fix}")
    names = [profile.name for profile in session.profiles]
    if unserved := [name for name in names if not gateway.get_connection(name)]:
        warnings.append(f"The gateway does not serve these profiles: {format_list(unserved)}.")
    if is_cleartext_remote(gateway.endpoint.label):
        warnings.append(
            "The credential grants a shell on that machine, and is sent unencrypted. "
            "Use https, or an ssh tunnel."
        )
    return warnings
