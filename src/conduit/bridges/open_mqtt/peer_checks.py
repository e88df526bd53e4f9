"""`conduit doctor --to` for an open peer: its card, its topics, and a probe."""

import asyncio
import time

from conduit.bridges.base import Check
from conduit.bridges.broker_checks import create_failed_check
from conduit.bridges.open_mqtt.bridge import OpenBridge
from conduit.bridges.open_mqtt.payloads import OpenCard
from conduit.bridges.open_mqtt.peers import RETAINED_TIMEOUT_SECONDS, OpenPeer
from conduit.bridges.open_mqtt.topics import expand_template
from conduit.errors import ConduitError
from conduit.model.names import format_list, quote_text

_PROBE_TIMEOUT_SECONDS = 2.0
_PRESENCE_TIMEOUT_SECONDS = 0.5


async def check_open_peer(bridge: OpenBridge, display_name: str, sender: str) -> list[Check]:
    await bridge.wait_for_first_attempt(1)
    if not bridge.client.is_connected:
        cause = f"{display_name} is reached through {bridge.label}, which is down."
        return [Check("route", False, cause, "Fix the bridge, as its own check says.")]
    route = Check("route", True, f"open mode, unverified, through {bridge.label}")
    try:
        peer = await bridge.peers.look_up_peer(display_name)
    except ConduitError as error:
        return [route, create_failed_check("card", error)]
    assert peer.card
    await peer.wait_until(lambda: peer.is_card_retained, RETAINED_TIMEOUT_SECONDS)
    card_topic = bridge.topics.get_card_topic(peer.display_name)
    if not peer.is_card_retained:
        cause = f"The card at {card_topic} is gone from the broker."
        fix = f"Have {peer.name} publish it again, as `serve --open` does. Requests stay queued."
        return [route, Check("card", False, cause, fix)]
    methods = format_list(peer.card.methods) or "anything"
    return [
        route,
        Check("card", True, f"{card_topic} says that it accepts {methods}"),
        _check_topics(bridge, peer, peer.card, sender),
        await _check_probe(bridge, peer, peer.card, sender),
    ]


def _check_topics(bridge: OpenBridge, peer: OpenPeer, card: OpenCard, sender: str) -> Check:
    expected = bridge.topics.get_response_topic(sender, peer.display_name)
    actual = expand_template(card.topics.response, sender, peer.display_name)
    if actual not in ("", expected):
        cause = f"{peer.name} responds on {quote_text(actual)}, but {sender} listens on {expected}."
        return Check("topics", False, cause, f"Have {peer.name} respond on {expected}.")
    request_topic = bridge.peers.get_request_topic(peer, sender)
    default_topic = bridge.topics.get_request_topic(sender, peer.display_name)
    detail = f"requests go to {request_topic}"
    if not card.topics.request:
        detail += ", by this node's template, since the card names no topic"
    elif request_topic != default_topic:
        detail += f", as its card says, and not to {default_topic}, this node's default"
    return Check("topics", True, detail)


async def _check_probe(bridge: OpenBridge, peer: OpenPeer, card: OpenCard, sender: str) -> Check:
    await peer.wait_until(lambda: peer.is_reachable, _PRESENCE_TIMEOUT_SECONDS)
    if not peer.is_reachable:
        return Check("probe", False, f"{peer.name} is offline.", "Start it. Requests stay queued.")
    if not card.answers_probes:
        return Check("probe", True, "not sent: its card does not say that a probe runs no handler")
    started_at = time.monotonic()
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
            await bridge.sender.probe_peer(peer, sender)
    except ConduitError as error:
        return create_failed_check("probe", error)
    except TimeoutError:
        request_topic = bridge.peers.get_request_topic(peer, sender)
        response_topic = bridge.topics.get_response_topic(sender, peer.display_name)
        cause = f"{peer.name} did not answer a probe on {request_topic}."
        fix = f"Check that it subscribes there, and responds on {response_topic}."
        return Check("probe", False, cause, fix)
    return Check("probe", True, f"answered in {(time.monotonic() - started_at) * 1000:.0f} ms")
