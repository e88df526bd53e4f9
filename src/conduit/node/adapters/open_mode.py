"""Open mode on the local socket: choosing and starting its bridge, and sending through it."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, cast

from conduit.api.requests import (
    DoctorCall,
    OpenAgentsCall,
    OpenConnectCall,
    OpenExposeCall,
    OpenModeOptions,
    SendCall,
)
from conduit.api.responses import CardView
from conduit.bridges.base import Check
from conduit.bridges.open_mqtt import EXPOSED_FLAG
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.model.message import LOCAL_NODE_ID, MessageRecord, SendRequest
from conduit.model.names import OPEN_NAMESPACE, format_list, parse_address, parse_name
from conduit.node.client_connection import Call
from conduit.node.connections import ConnectionConfig
from conduit.node.contracts import CARD_FLAGS, CardFlag
from conduit.node.hooks import ADDRESS_HOOKS, RECIPIENT_CHECK_HOOKS, SEND_HOOKS, SETUP_CHECK_HOOKS
from conduit.node.operation_table import operation
from conduit.node.runtime import Runtime
from conduit.node.serializer import Json
from conduit.node.validation import retry_until_validated
lazy from conduit.bridges.open_mqtt.bridge import OpenBridge
lazy from conduit.bridges.open_mqtt.exposure import check_consent
lazy from conduit.bridges.open_mqtt.peer_checks import check_open_peer
lazy from conduit.bridges.open_mqtt.topics import DEFAULT_TEMPLATE, TopicScheme
lazy from conduit.links.broker_url import DEFAULT_BROKER, parse_broker

KIND = "open"
_CONNECT_TIMEOUT_SECONDS = 3.0


def get_bridges(runtime: Runtime) -> dict[str, OpenBridge]:
    connections = runtime.connections
    return {
        name: cast("OpenBridge", bridge)
        for name, bridge in connections.bridges.items()
        if connections.by_name[name].config.kind == KIND
    }


def get_typed_name(address: str) -> str:
    """Return an address's name as it was typed, since a plain peer's topics may have capitals."""
    parse_address(address)
    return address.strip().removeprefix("@").partition("@")[0].strip()


def select_bridge_name(runtime: Runtime, address: str = "") -> str:
    """Return the bridge that `--open` means."""
    bridges, namespace = get_bridges(runtime), parse_address(address)[1] if address else ""
    if namespace and namespace not in (OPEN_NAMESPACE, *bridges):
        cause = "--open is for peers that are not paired."
        raise ConduitError(ErrorCode.USAGE, cause, hint=f"Drop it, or drop the @{namespace}.")
    return namespace or (next(iter(bridges)) if len(bridges) == 1 else OPEN_NAMESPACE)


def find_implied_bridge(runtime: Runtime, address: str) -> OpenBridge | None:
    """Return the bridge that an address leads to without `--open`. Other agents come first."""
    if not (runtime.connections.bridges or OPEN_NAMESPACE in address.lower()):
        return None
    engine, bridges, (name, namespace) = (
        runtime.engine,
        get_bridges(runtime),
        parse_address(address),
    )
    if namespace == OPEN_NAMESPACE and namespace not in bridges:
        raise ConduitError(
            ErrorCode.UNKNOWN_AGENT,
            f"{name}@{namespace} is an open peer, and open mode is off.",
            hint="Add --open, or turn it on for good: conduit connect --open",
        )
    if namespace or not (bridges and engine.is_alone):
        return bridges.get(namespace)
    with suppress(ConduitError):
        engine.resolve_address(name)  # It is cached, and never returns an open peer.
        return None
    entries = engine.list_named(name)
    if any(not entry.card.private for entry in entries):
        return None
    persistent = {key: bridge for key, bridge in bridges.items() if bridge.is_persistent}
    known = [entry for entry in entries if entry.namespace in persistent]
    bridge = persistent.get(known[0].namespace if len(known) == 1 else select_bridge_name(runtime))
    if known and not bridge:
        raise ConduitError(
            ErrorCode.AMBIGUOUS_AGENT,
            f"Several open peers are '{name}'.",
            hint=f"Use one of: {format_list(entry.address for entry in known)}",
        )
    return bridge


def complete_address(runtime: Runtime, address: str) -> str:
    """Add the bridge's name to the bare name of an open peer that this node already knows."""
    name, namespace = parse_address(address)
    if not namespace and (bridge := find_implied_bridge(runtime, address)):
        mailbox = f"{name}@{bridge.context.name}"
        return mailbox if mailbox in runtime.engine.local_cards else address
    return address


def create_exposure_error(mailbox: str) -> ConduitError:
    """`open` exposes a whole agent, so a handler without it must not join one that has it."""
    return ConduitError(
        ErrorCode.NOT_ALLOWED,
        f"{mailbox} is open to plain MQTT peers, who could then call this handler too.",
        hint="Add --open, use another name, or first stop its other handlers.",
        example=Example("serve", mailbox, stop=True),
    )


def create_settings(
    runtime: Runtime, name: str, options: OpenModeOptions, *, is_persistent: bool
) -> dict[str, Any]:
    existing = get_bridges(runtime).get(name)
    old = existing.settings if existing else {}
    explicit_url = options.broker.strip() or (old["url"] if old.get("chosen") else "")
    url = explicit_url or options.default_broker.strip() or old.get("url") or DEFAULT_BROKER
    parse_broker(url)
    return {
        "url": url,
        "chosen": bool(explicit_url) or is_persistent,
        "topic": TopicScheme(options.topic or old.get("topic") or DEFAULT_TEMPLATE).template,
        "standing": is_persistent or old.get("standing", False),
    }


async def ensure_bridge(
    runtime: Runtime, name: str, options: OpenModeOptions, *, is_persistent: bool = False
) -> OpenBridge:
    """Return the started bridge with these settings. Only `connect` moves a busy one."""
    async with runtime.connections.change_lock:
        existing = get_bridges(runtime).get(name)
        settings = create_settings(runtime, name, options, is_persistent=is_persistent)
        keys = ("url", "topic", "standing")
        if existing and all(existing.settings.get(key) == settings[key] for key in keys):
            return existing
        if existing is None and name in runtime.connections.by_name:
            cause = f"Another connection is called '{name}'."
            raise ConduitError(ErrorCode.NAME_TAKEN, cause, hint="Rename it.")
        if existing and not is_persistent and _is_busy(existing):
            raise ConduitError(
                ErrorCode.OPEN_CONFLICT,
                f"Open mode is in use here with {existing.label} and {existing.topics.template}.",
                hint="Leave --broker, CONDUIT_BROKER and --topic out, or move it: "
                "conduit connect --open --broker URL --topic TEMPLATE",
            )
        if existing:
            existing.exposure.renew_consents(parse_broker(settings["url"]), options.allow_anyone)
        await runtime.connections.add(name, ConnectionConfig(KIND, settings))
        return get_bridges(runtime)[name]


def _is_busy(bridge: OpenBridge) -> bool:
    return (
        bridge.is_persistent or bool(bridge.exposure.list_names()) or bridge.has_unsent_messages()
    )


@operation(OpenConnectCall)
async def connect(call: Call, request: OpenConnectCall) -> Json:
    runtime, name = call.runtime, parse_name(request.name or OPEN_NAMESPACE)
    is_own_name = name == OPEN_NAMESPACE or name in get_bridges(runtime)
    if not is_own_name and runtime.engine.is_namespace(name):
        hint = "Pick another, with --name."
        raise ConduitError(ErrorCode.NAME_TAKEN, f"The name '{name}' is taken.", hint=hint)
    await (await ensure_bridge(runtime, name, request.open, is_persistent=True)).wait_until_ready()
    return {"ok": True, **runtime.connections.by_name[name].describe()}


@operation(OpenExposeCall)
async def expose(call: Call, request: OpenExposeCall) -> Json:
    """Let open messages reach an agent, whenever it is served or registered as `open`."""
    runtime, mailbox, options = call.runtime, parse_name(request.name), request.open
    name = select_bridge_name(runtime)
    url = create_settings(runtime, name, options, is_persistent=False)["url"]
    check_consent(mailbox, parse_broker(url), options.allow_anyone)
    bridge = await ensure_bridge(runtime, name, options)
    bridge.exposure.add_consent(get_typed_name(request.name), options.allow_anyone)
    bridge.handle_directory_change()
    return {
        "ok": True,
        "broker": bridge.label,
        "topic": bridge.topics.get_request_topic("{from}", mailbox),
    }


@operation(OpenAgentsCall)
async def list_agents(call: Call, request: OpenAgentsCall) -> CardView | list[CardView]:
    runtime, engine = call.runtime, call.runtime.engine
    bridge = await ensure_bridge(runtime, select_bridge_name(runtime, request.name), request.open)
    if request.name:
        peer = await bridge.look_up_peer(get_typed_name(request.name))
        return runtime.serializer.create_card(engine.resolve_address(peer.mailbox), examples=True)
    await bridge.wait_until_ready()
    cards = [
        card for card in await bridge.peers.list_cards() if card.has_capability(request.capability)
    ]
    return runtime.serializer.create_cards(list(map(engine.get_local_entry, cards)))


def intercept_send(
    runtime: Runtime, call: SendCall, request: SendRequest
) -> Awaitable[MessageRecord] | None:
    is_team_address = ":" in request.to  # A pool or a room.
    bridge = None if call.open or is_team_address else find_implied_bridge(runtime, request.to)
    if not (bridge or call.open or call.unchecked):
        return None
    name = get_typed_name(request.to)
    if bridge and not call.unchecked and bridge.can_send_immediately(name):
        request.to = f"{name}@{bridge.context.name}"
        bridge.check_request(request, name)
        return None  # The node queues it like any message, in the same batch as the others.
    return _queue(runtime, request, call.open, unchecked=call.unchecked)


async def _queue(
    runtime: Runtime, request: SendRequest, options: OpenModeOptions | None, *, unchecked: bool
) -> MessageRecord:
    """Queue a message for an open peer. Its card is fetched first, unless `unchecked`."""
    name, engine = get_typed_name(request.to), runtime.engine
    if options:
        bridge = await ensure_bridge(runtime, select_bridge_name(runtime, request.to), options)
    elif implied := find_implied_bridge(runtime, request.to):
        bridge = implied
    else:
        cause = "--unchecked is for open peers."
        raise ConduitError(ErrorCode.USAGE, cause, hint="Add --open, or leave it out.")
    request.to = f"{name}@{bridge.context.name}"
    if runtime.storage.find_message(LOCAL_NODE_ID, request.sender, request.id):
        return engine.send(request)
    bridge.check_request(request, name)
    if unchecked:
        return bridge.queue_unchecked(request, name)
    await bridge.look_up_peer(name)
    return await retry_until_validated(lambda: engine.send(request))


async def check_setup(runtime: Runtime, request: DoctorCall) -> list[Check]:
    if request.open is None:
        return []
    try:
        name = select_bridge_name(runtime, request.to)
        broker = parse_broker(
            create_settings(runtime, name, request.open, is_persistent=False)["url"]
        )
        await asyncio.wait_for(ensure_bridge(runtime, name, request.open), _CONNECT_TIMEOUT_SECONDS)
    except ConduitError as error:
        return [Check("open mode", False, error.cause, error.remedy)]
    except TimeoutError:
        cause = f"{broker.label} did not answer within {_CONNECT_TIMEOUT_SECONDS:g} s."
        return [Check("open mode", False, cause, "Check its address, and any firewall.")]
    return []


def check_recipient(
    runtime: Runtime, request: DoctorCall, sender: str
) -> Awaitable[list[Check]] | None:
    if request.open:
        bridge = get_bridges(runtime).get(select_bridge_name(runtime, request.to))
    else:
        bridge = find_implied_bridge(runtime, request.to)
    return check_open_peer(bridge, get_typed_name(request.to), sender) if bridge else None


CARD_FLAGS[EXPOSED_FLAG] = CardFlag(lambda request: request.open, create_exposure_error)
ADDRESS_HOOKS.append(complete_address)
SEND_HOOKS.append(intercept_send)
SETUP_CHECK_HOOKS.append(check_setup)
RECIPIENT_CHECK_HOOKS.append(check_recipient)
