"""`conduit doctor`: every check that the node can make of itself, run concurrently."""

import asyncio
import os
import shutil
import time
from collections.abc import Awaitable
from typing import NamedTuple

from conduit import __version__, limits
from conduit.bridges.base import Bridge, Check
from conduit.bridges.broker_checks import check_broker, create_failed_check, refresh_status
from conduit.errors import ConduitError, ErrorCode
from conduit.model.cards import AgentLoad, DirectoryEntry
from conduit.model.message import MessageRecord
from conduit.model.names import format_list
from conduit.node.blocked_reasons import BlockedReason, get_blocked_reason, get_peer_error
from conduit.node.connections import ManagedConnection
from conduit.node.runtime import Runtime
from conduit.protocol.storage import RecordKind
lazy from conduit.links.mqtt import MqttLink

TIME_LIMIT_SECONDS = 3.5
_PING_TIMEOUT_SECONDS = 1.5
_MAX_CLOCK_OFFSET_SECONDS = 60
_MIN_FREE_BYTES = 100 * limits.MIB


class Backlog(NamedTuple):
    """Unfinished messages for one recipient, with the oldest one and its reason."""

    oldest: MessageRecord
    reason: BlockedReason
    length: int


async def run_bounded(name: str, checks: Awaitable[list[Check]], deadline: float) -> list[Check]:
    """Return the result of `checks`, or a failure named `name` if they raise or take too long."""
    try:
        async with asyncio.timeout_at(deadline):
            return await checks
    except ConduitError as error:
        return [create_failed_check(name, error)]
    except TimeoutError:
        cause = f"This check did not finish in {TIME_LIMIT_SECONDS:g} s."
        return [Check(name, False, cause, "Check the network, and run this again.")]


async def check_node(runtime: Runtime) -> list[Check]:
    about = f"{runtime.engine.node_name} is up (conduit {__version__}, pid {os.getpid()})"
    return [Check("node", True, about), await _check_store(runtime)]


async def check_connections(runtime: Runtime, deadline: float) -> list[Check]:
    connections = runtime.connections.by_name.values()
    groups = await asyncio.gather(
        *(
            run_bounded(connection.name, _check_connection(connection), deadline)
            for connection in connections
        )
    )
    return [*group for group in groups]


def check_team(runtime: Runtime) -> list[Check]:
    """Return the checks of the other nodes' presence and of the routes to them."""
    engine = runtime.engine
    peers = list(filter(None, map(engine.get_peer_status, engine.list_peer_ids())))
    if not peers:
        return [Check("team", True, "no other node is paired; `conduit invite` adds one")]
    offline = [peer.name for peer in peers if not peer.path]
    summary = f"{len(peers) - len(offline)} of {len(peers)} other nodes online"
    checks = [
        Check("team", True, summary + (f"; offline: {format_list(offline)}" if offline else ""))
    ]
    if unlinked := [
        peer.name for peer in peers if not (peer.path or engine.has_route(peer.node_id))
    ]:
        fix = "Link the nodes again, with `conduit invite` and `conduit join`. No message is lost."
        checks.append(Check("team", False, f"There is no link to {format_list(unlinked)}.", fix))
    cloned = [peer.name for peer in peers if peer.is_cloned] + [engine.node_name] * engine.is_cloned
    for name in cloned:
        fix = "Stop one. Give the copy an empty CONDUIT_HOME, and join it under another name."
        checks.append(Check("clone", False, f"Two machines run the home of {name}.", fix))
    for peer in peers:
        if not peer.is_cloned and (error := get_peer_error(engine, peer.node_id)):
            checks.append(
                Check("version", False, error.message, "Its messages are kept until then.")
            )
    offsets = {peer.name: peer.unix_offset for peer in peers if peer.path}
    skewed = {name: gap for name, gap in offsets.items() if abs(gap) > _MAX_CLOCK_OFFSET_SECONDS}
    for name, offset in skewed.items():
        cause = (
            f"The clock of {name} is {abs(offset):,.0f} s {'ahead' if offset > 0 else 'behind'}."
        )
        fix = "Turn on network time on both machines. Delivery and ttls allow for it meanwhile."
        checks.append(Check("clock", False, cause, fix))
    if offsets and not skewed:
        largest = max(map(abs, offsets.values()))
        checks.append(Check("clock", True, f"every online peer is within {largest:.1f} s"))
    return checks


def check_paths(runtime: Runtime) -> list[Check]:
    """Report each online peer's path, and the progress of a move to another broker."""
    engine, migration, checks = runtime.engine, runtime.broker_migration, []
    for peer in filter(None, map(engine.get_peer_status, engine.list_peer_ids())):
        if peer.path:
            detail = f"{peer.path_kind}, {peer.rtt * 1000:.1f} ms round trip"
            reason = runtime.direct_paths.explain_indirect_path(peer)
            detail += f"; not direct: {reason}" if reason else ""
            checks.append(Check(f"path to {peer.name}", True, detail))
    if migration.error:
        checks.append(create_failed_check("broker move", migration.error))
    for name, node_ids in migration.list_retained_links().items():
        nodes = format_list(map(engine.get_node_name, node_ids))
        detail = f"the link '{name}' stays for {nodes}; `conduit disconnect {name}` ends it now"
        checks.append(Check("broker move", True, detail))
    return checks


async def list_backlogs(runtime: Runtime) -> list[Backlog]:
    """Return one backlog for each recipient whose messages are stuck, or else are delayed."""
    backlogs: dict[tuple[str, str, bool], Backlog] = {}
    for row_id, length in await runtime.read_history(lambda history: history.list_backlogs()):
        message = runtime.storage.get_message(row_id)
        if message and (reason := get_blocked_reason(runtime.engine, message)):
            key = (message.destination_node_id, message.envelope.recipient, reason.is_stuck)
            first = backlogs.get(key) or Backlog(message, reason, 0)
            if first.oldest.state != message.state and message.history[-1][0] == "delivered":
                first = first._replace(reason=reason)  # It says more than that of a running one.
            backlogs[key] = first._replace(length=first.length + length)
    return list(backlogs.values())


async def check_messages(runtime: Runtime, *, has_recipient_checks: bool) -> list[Check]:
    checks, delays = [], []
    for oldest, reason, length in await list_backlogs(runtime):
        address = runtime.engine.get_address(oldest.destination_node_id, oldest.envelope.recipient)
        card = runtime.engine.find_card(oldest.destination_node_id, oldest.envelope.recipient)
        count = "1 message has" if length == 1 else f"{length:,} messages have"
        age = max(oldest.history[-1][1] - oldest.history[0][1], 0)
        age += runtime.engine.get_unchanged_seconds(oldest)
        cause = f"{count} waited for {address}, for up to {age:,.0f} s: {reason.text}"
        if reason.is_stuck:
            fix = "" if has_recipient_checks else f"Run `conduit doctor --to {address}`. "
            checks.append(
                Check("mail", False, cause, f"{fix}`conduit log` has ids for `conduit cancel`.")
            )
        elif card and card.has_handler:  # A mailbox may be read whenever its agent likes.
            delays.append(Check("mail", True, cause))
    return checks + delays or [Check("mail", True, "nothing is stuck")]


async def check_unread_answers(runtime: Runtime) -> list[Check]:
    """Name the mailboxes with the most unread answers, since those are never pruned."""
    counts = await runtime.read_history(lambda history: history.count_unread_answers())
    largest = [(name, count) for name, count in counts.items() if "@" not in name][:3]
    if not largest:
        return []
    detail = (
        f"kept until collected: {', '.join(f'{count:,} for {name}' for name, count in largest)}; "
        f"`conduit inbox --as {largest[0][0]}` collects them, with its requests"
    )
    return [Check("unread answers", True, detail)]


async def check_recipient(runtime: Runtime, address: str) -> list[Check]:
    await runtime.wait_for_startup_sync()
    entry = runtime.engine.resolve_address(address)
    card_checks = [_check_card(entry), *_check_wake_route(runtime, entry)]
    if not entry.node:
        return [Check("route", True, f"{entry.address} is on this node"), *card_checks]
    error = get_peer_error(runtime.engine, entry.node)
    if error and error.code == ErrorCode.UPGRADE_REQUIRED:
        fix = "Its messages are kept until then."
        return [Check("route", False, error.message, fix), *card_checks]
    probe = await _ping(runtime, entry.node)
    return [_check_route(runtime, entry.node), *card_checks, probe]


async def _check_store(runtime: Runtime) -> Check:
    started_at = time.monotonic()
    if not runtime.error:
        runtime.storage.put_record(RecordKind.COUNTER, "doctor", str(time.time()).encode())
        await runtime.wait_for_commit()
    if runtime.error:
        return create_failed_check("store", runtime.error)
    elapsed, free_bytes = time.monotonic() - started_at, shutil.disk_usage(runtime.home.path).free
    space = f"{free_bytes // limits.MIB:,} MiB free"
    if free_bytes < _MIN_FREE_BYTES:
        return Check("store", False, f"The disk of {runtime.home.path} has {space}.", "Free some.")
    return Check("store", True, f"a write reached the disk in {elapsed * 1000:.0f} ms; {space}")


async def _check_connection(connection: ManagedConnection) -> list[Check]:
    connector, name = connection.connector, f"link {connection.name}"
    if isinstance(connector, Bridge):
        return await connector.run_checks()
    if connection.config.kind == "mqtt" and isinstance(connector, MqttLink):
        return await check_broker(name, connector, connector.session, connector.verify_round_trip)
    error = await refresh_status(connector)
    return [
        create_failed_check(name, error) if error else Check(name, True, f"{connector.label} is up")
    ]


def _check_route(runtime: Runtime, node_id: str) -> Check:
    name = runtime.engine.get_node_name(node_id)
    paths = format_list(set(map(runtime.describe_path, runtime.engine.list_paths(node_id))))
    if runtime.engine.is_node_online(node_id):
        return Check("route", True, f"paired with {name}: {paths}")
    cause = f"{name} is silent on {paths}." if paths else f"No link that leads to {name} is up."
    fix = (
        _get_broker_fix(runtime, node_id)
        or f"Run `conduit doctor` on {name}. Its messages are kept."
    )
    return Check("route", False, cause, fix)


def _get_broker_fix(runtime: Runtime, node_id: str) -> str:
    """Return advice if this node's broker link is down, so that the peer may well be running."""
    has_broker = any(c.config.kind == "mqtt" for c in runtime.connections.by_name.values())
    if has_broker and not runtime.engine.list_paths(node_id):
        return "Restore this node's link to the broker first. Messages are kept until then."
    return ""


def _check_card(entry: DirectoryEntry) -> Check:
    card = entry.card
    if card.online:
        return Check(
            "card", True, f"{entry.address} takes {format_list(card.methods) or 'anything'}"
        )
    if card.has_handler:
        fix = (
            f"Run `conduit serve {entry.name} -- CMD` on {entry.namespace}. Its messages are kept."
        )
        return Check("card", False, f"The handler of {entry.address} is not running.", fix)
    return Check("card", False, f"{entry.address} is offline.", "Start it. Its messages are kept.")


def _check_wake_route(runtime: Runtime, entry: DirectoryEntry) -> list[Check]:
    """Check that a message would start a turn in an agent that collects its own messages."""
    card, address = entry.card, entry.address
    is_online = card.online and runtime.engine.is_node_online(entry.node)
    if card.has_handler or "@" in card.name or not is_online:
        return []
    activity = runtime.engine.get_loads(entry.node).get(card.name, AgentLoad()).activity
    if activity == "blocked":
        cause = f"{address} is blocked on a permission prompt."
        return [Check("wake", False, cause, "Answer the prompt in its session.")]
    if card.wakeable:
        return [
            Check("wake", True, f"{address} is {activity}, and a message wakes it when it is idle")
        ]
    if not card.connection_bound:
        return [Check("wake", True, f"{address} cannot be woken, and collects its own messages")]
    fix = (
        "On its machine, run `conduit install`, restart the session, and give it a prompt. "
        "docs/hosts.md lists the hosts that can be woken."
    )
    return [Check("wake", False, f"{address} cannot be woken.", fix)]


async def _ping(runtime: Runtime, node_id: str) -> Check:
    """Send an encrypted ping, which the other node answers itself."""
    engine, name, started_at = (
        runtime.engine,
        runtime.engine.get_node_name(node_id),
        time.monotonic(),
    )

    def has_answered() -> bool:
        peer = engine.get_peer_status(node_id)
        return peer is not None and peer.silent_seconds <= time.monotonic() - started_at

    engine.ping(node_id)
    if await runtime.scheduler.wait_until(has_answered, _PING_TIMEOUT_SECONDS):
        return Check(
            "probe", True, f"{name} answered in {(time.monotonic() - started_at) * 1000:.0f} ms"
        )
    cause = f"{name} did not answer within {_PING_TIMEOUT_SECONDS:g} s."
    fix = _get_broker_fix(runtime, node_id) or f"Wake {name}, and run `conduit up` there."
    return Check("probe", False, cause, fix)
