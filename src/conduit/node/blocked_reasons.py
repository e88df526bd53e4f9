"""Why an unfinished message is not progressing, for `status` and `doctor`."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from conduit.errors import ErrorCode
from conduit.model import states
from conduit.model.cards import AgentLoad, Card
from conduit.model.message import ErrorInfo, MessageRecord, PendingItem
from conduit.model.versions import describe_version_mismatch
from conduit.protocol.engine import PROTOCOL_VERSION, Engine

STUCK_SECONDS = 60

type LoadGetter = Callable[[str], Mapping[str, AgentLoad]]


class BlockedReason(NamedTuple):
    """`is_stuck` says that someone should act. Otherwise the delay may be quite normal."""

    text: str
    is_stuck: bool = True


def get_peer_error(engine: Engine, node_id: str) -> ErrorInfo | None:
    """Return why no request can be sent to a peer, even while it runs."""
    peer = engine.get_peer_status(node_id)
    if peer and peer.is_cloned:
        return ErrorInfo(
            ErrorCode.CLONED,
            f"Two machines run copies of {peer.name}'s home, so its messages wait. On one of them, "
            "run `conduit down` and delete the copy.",
        )
    if peer and (version := peer.protocol_version) and version != PROTOCOL_VERSION:
        text = describe_version_mismatch(peer.name, version, engine.node_name, PROTOCOL_VERSION)
        return ErrorInfo(ErrorCode.UPGRADE_REQUIRED, text)
    return None


def get_blocking_error(engine: Engine, message: MessageRecord) -> ErrorInfo | None:
    if message.question_row_ids and (question := engine.get_open_question(message)):
        address = engine.get_address(message.destination_node_id, message.envelope.recipient)
        text = f"{address} waits for the reply to its question {question.envelope.id}."
        return ErrorInfo(ErrorCode.INPUT_REQUIRED, text)
    if message.error or message.pending_item != PendingItem.REQUEST:
        return message.error
    return get_peer_error(engine, message.destination_node_id)


def get_blocked_reason(
    engine: Engine, message: MessageRecord, get_loads: LoadGetter | None = None
) -> BlockedReason | None:
    """Return why `message` is not progressing, or None if no reason is known.

    `get_loads` is a cache of `engine.get_loads`, whose cost grows with the number of agents.
    """
    if message.state in states.TERMINAL_STATES or message.is_finished:
        return None
    node_id = message.destination_node_id
    if message.pending_item == PendingItem.HELD:
        return _describe_held(engine, message)
    if error := get_blocking_error(engine, message) or get_peer_error(engine, node_id):
        return BlockedReason(error.message, is_stuck=error.code != ErrorCode.RETRY_LATER)
    if not engine.is_node_online(node_id):
        name = engine.get_node_name(node_id)
        has_link = node_id not in engine.list_peer_ids() or engine.has_route(node_id)
        text = f"{name} is offline." if has_link else f"There is no link to {name}."
        card = engine.find_card(node_id, message.envelope.recipient)
        if message.envelope.room and not message.envelope.is_post:
            text += f" It numbers the posts of {message.envelope.recipient}."
        if message.envelope.pool and not (card and card.retry_safe):
            text += " It may have run there, and that worker is not retry-safe, so it cannot move."
        return BlockedReason(text)
    card = engine.find_card(node_id, message.envelope.recipient)
    address = engine.get_address(node_id, message.envelope.recipient)
    if card and not card.online and (card.has_handler or "@" in card.name):
        cause = "The handler of {} is not running." if card.has_handler else "{} is offline."
        return BlockedReason(cause.format(address))
    if message.state in (states.QUEUED, states.ACCEPTED):
        is_overdue = engine.get_unchanged_seconds(message) > STUCK_SECONDS
        return BlockedReason("No receipt has come.") if is_overdue else None
    load = (get_loads or engine.get_loads)(node_id).get(message.envelope.recipient, AgentLoad())
    return _describe_recipient(engine, message, card, address, load) if card else None


def _describe_held(engine: Engine, message: MessageRecord) -> BlockedReason:
    pool = message.envelope.pool
    if (delay := engine.get_remaining_delay(message)) or not pool:
        return BlockedReason(f"It is delayed for another {math.ceil(delay):,} s.", is_stuck=False)
    if not (workers := engine.list_pool_candidates(message)):
        qualifier = " that takes its method and sender" if engine.list_pool_workers(pool) else ""
        return BlockedReason(f"No worker of {pool}{qualifier} is online.")
    text = f"It waits for a free worker of {pool}, which has {len(workers):,} online."
    return BlockedReason(text, is_stuck=False)


def _describe_recipient(
    engine: Engine, message: MessageRecord, card: Card, address: str, load: AgentLoad
) -> BlockedReason | None:
    """Return what an agent that is reachable is doing, with `message` delivered or read."""
    seconds, is_read = engine.get_activity_seconds(load), message.state == states.READ
    if card.has_handler:
        if load.activity == "idle" and not is_read:
            return BlockedReason(
                f"It waits for a handler of {address} to start it.", is_stuck=False
            )
        if is_read:
            running_seconds = engine.get_unchanged_seconds(message)
            text = f"The handler of {address} has been running it for {running_seconds:,.0f} s."
            return BlockedReason(text, is_stuck=False)
        text = (
            f"The handler of {address} has been busy with one request for {seconds:,.0f} s, "
            f"and has {load.queue_depth:,} waiting."
        )
        return BlockedReason(text, is_stuck=seconds > STUCK_SECONDS)
    if load.activity == "blocked":
        text = f"{address} has been blocked on a permission prompt for {seconds:,.0f} s."
        return BlockedReason(text, is_stuck=seconds > STUCK_SECONDS)
    if load.activity == "working":
        return BlockedReason(f"{address} has been working for {seconds:,.0f} s.", is_stuck=False)
    if is_read:
        is_host_session = card.wakeable or card.connection_bound  # Others report no activity.
        text = f"{address} read it, and is idle without having replied."
        return BlockedReason(text, is_stuck=False) if is_host_session else None
    if card.wakeable and card.online:
        envelope = message.envelope
        if envelope.no_reply and not (envelope.room and envelope.room.is_mention):
            text = f"It needs no reply, so {address} reads it with its next turn."
            return BlockedReason(text, is_stuck=False)
        return BlockedReason(f"{address} is idle, and is being woken.", is_stuck=False)
    text = f"{address} cannot be woken, so it reads this when it next collects its messages."
    return BlockedReason(text, is_stuck=False)
