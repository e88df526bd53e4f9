"""The `doctor` checks that links and bridges share. A broker is checked layer by layer."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from conduit.bridges.base import Check
from conduit.errors import ConduitError, ErrorCode
from conduit.links.connector import Connector
lazy from conduit.links.broker_url import parse_broker
lazy from conduit.links.mqtt_connection import MqttConnection
lazy from conduit.links.mqtt_errors import LoginRefusedError
lazy from conduit.links.mqtt_packets import MqttVersion
lazy from conduit.links.mqtt_session import MqttSession
lazy from conduit.links.proxy import select_proxy

type RoundTripVerifier = Callable[[MqttConnection], Awaitable[None]]

_RECONNECT_TIMEOUT_SECONDS = 1.5
_PROBE_TIMEOUT_SECONDS = 2.0
_POLL_INTERVAL_SECONDS = 0.02

# The layers in order, each with its error codes and the description of a pass.
_LAYERS = frozendict(
    DNS=({"dns_failed"}, "the name resolves"),
    TCP=({"tcp_failed"}, "it accepts connections"),
    TLS=({"tls_failed"}, "its certificate is trusted"),
    login=({"handshake_failed", "broker_busy", "broker_silent"}, "it accepts the login"),
    ACL=({"broker_refused", "probe_lost"}, "it lets this node publish and subscribe"),
)


def create_failed_check(name: str, error: ConduitError) -> Check:
    return Check(name, False, error.cause, error.remedy)


async def refresh_status(connector: Connector) -> ConduitError | None:
    """Return the connector's current error. If it is down, reconnect first."""
    stale_error = connector.last_error
    if not connector.up and stale_error:
        connector.handle_resume()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_RECONNECT_TIMEOUT_SECONDS * (1 if stale_error else 2)):
            while not connector.up and connector.last_error is stale_error:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    if connector.up or connector.last_error:
        return connector.last_error
    return ConduitError(
        ErrorCode.NO_ANSWER,
        f"{connector.label} has not finished connecting.",
        hint="Check the network, and run this again.",
    )


async def check_broker(
    name: str, connector: Connector, session: MqttSession, verify_round_trip: RoundTripVerifier
) -> list[Check]:
    """Check each layer of `session`, and report the limits that the broker granted."""
    error = await refresh_status(connector)
    connection, started_at = session.connection, time.monotonic()
    if connection and not error:
        error = await _probe_round_trip(connection, verify_round_trip)
    milliseconds = (time.monotonic() - started_at) * 1000
    uses_tls = connector.label.startswith(("mqtts:", "wss:"))
    checks = list_layer_checks(name, error or session.flapping_error, uses_tls=uses_tls)
    checks = _adjust_for_proxy(name, checks, connection.label if connection else connector.label)
    if error or not connection:
        return checks
    round_trip = f"a publish returned from {connection.label} in {milliseconds:.0f} ms"
    limit = f"{connection.max_packet:,} bytes" if connection.max_packet else "none announced"
    version = "5" if connection.version is MqttVersion.V5 else "3.1.1"
    return [
        *checks,
        Check(f"{name}: round trip", True, round_trip),
        Check(f"{name}: packet limit", True, f"{limit} (MQTT {version})"),
        Check(f"{name}: session", True, _describe_session(connection)),
    ]


def list_layer_checks(name: str, error: ConduitError | None, *, uses_tls: bool) -> list[Check]:
    """Return a check for each layer that is known to work, and one for the layer that fails."""
    failed_layer = _get_failed_layer(error) if error else None
    checks = []
    for layer, (_, description) in _LAYERS.items() if failed_layer != "connection" else ():
        if layer == failed_layer:
            break
        if uses_tls or layer != "TLS":
            checks.append(Check(f"{name}: {layer}", True, description))
    return [*checks, create_failed_check(f"{name}: {failed_layer}", error)] if error else checks


def _adjust_for_proxy(name: str, checks: list[Check], broker_label: str) -> list[Check]:
    """With a proxy, drop a passed DNS check, because only the proxy resolves the broker's name."""
    address = parse_broker(broker_label).addresses[0]
    with contextlib.suppress(ConduitError):  # An invalid proxy URL has failed the TCP check.
        proxy = select_proxy(address.host, address.port)
        if proxy is None:
            return checks
        for check in checks:
            if check.ok and check.name == f"{name}: TCP":
                check.detail += f" through {proxy.label}"
    return [check for check in checks if not (check.ok and check.name == f"{name}: DNS")]


def _describe_session(connection: MqttConnection) -> str:
    if connection.queues_offline_messages:
        hours = connection.session_expiry / 3600
        return f"the broker queues messages for an offline node for {hours:.3g} h"
    reason = "keeps no session" if connection.max_qos else "supports only QoS 0"
    return f"the broker {reason}, so messages wait at the sender until both nodes are online"


def _get_failed_layer(error: ConduitError) -> str:
    if isinstance(error, LoginRefusedError):
        return "login"
    layers = (layer for layer, (codes, _) in _LAYERS.items() if error.code in codes)
    return next(layers, "connection")


async def _probe_round_trip(
    connection: MqttConnection, verify_round_trip: RoundTripVerifier
) -> ConduitError | None:
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
            await verify_round_trip(connection)
    except ConduitError as error:
        return error
    except TimeoutError:
        return ConduitError(
            ErrorCode.NO_ANSWER,
            f"A publish to {connection.label} did not return within {_PROBE_TIMEOUT_SECONDS:g} s.",
            hint="Check the network, and that the broker's ACL lets this user read its own topics.",
        )
    return None
