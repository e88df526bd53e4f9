"""Establishing an MQTT connection: transport selection and protocol version negotiation."""

import asyncio
import time
from dataclasses import replace
from functools import partial

from conduit.errors import ConduitError, ErrorCode
from conduit.links.broker_url import BrokerAddress, format_host_port
from conduit.links.dialing import open_connection
from conduit.links.mqtt_connection import MessageCallback, MqttConnection
from conduit.links.mqtt_errors import QOS_NOT_SUPPORTED, LoginRefusedError, VersionRefusedError
from conduit.links.mqtt_packets import MqttOptions, MqttVersion
from conduit.platform.threads import run_in_daemon_thread
lazy from conduit.links.tls import create_client_context
lazy from conduit.links.websocket_stream import WebSocketStream

_V5_TIMEOUT_SECONDS = 1.5


async def connect_to_broker(
    address: BrokerAddress, options: MqttOptions, on_message: MessageCallback
) -> MqttConnection:
    """Log in with MQTT 5, or with 3.1.1 if the broker refuses or ignores version 5."""
    try:
        return await _negotiate_version(address, options, on_message)
    except LoginRefusedError as error:
        if error.reason_code != QOS_NOT_SUPPORTED or not options.will:
            raise
    options = replace(options, will=replace(options.will, qos=0))
    return await _negotiate_version(address, options, on_message)


async def _negotiate_version(
    address: BrokerAddress, options: MqttOptions, on_message: MessageCallback
) -> MqttConnection:
    log_in = partial(_log_in, address, options, on_message)
    try:
        return await log_in(MqttVersion.V5, _V5_TIMEOUT_SECONDS)
    except VersionRefusedError:
        return await log_in(MqttVersion.V3_1_1, options.timeout)
    except ConduitError as error:
        if error.code != ErrorCode.BROKER_SILENT:
            raise
    # Some 3.1.1 brokers misparse a version 5 CONNECT and wait for more bytes. Others are slow.
    started_at = time.monotonic()
    fallback = await log_in(MqttVersion.V3_1_1, options.timeout)
    if time.monotonic() - started_at < _V5_TIMEOUT_SECONDS / 2:
        return fallback
    fallback.abort()
    try:
        return await log_in(MqttVersion.V5, options.timeout)
    except ConduitError:
        return await log_in(MqttVersion.V3_1_1, options.timeout)


async def _log_in(
    address: BrokerAddress,
    options: MqttOptions,
    on_message: MessageCallback,
    version: MqttVersion,
    timeout: float,
) -> MqttConnection:
    connection = MqttConnection(address, options, version, on_message)
    stream = _create_websocket(address, options, connection) if address.uses_websocket else None
    protocol: asyncio.Protocol = stream or connection
    tls_context = None
    if address.uses_tls:
        tls_context = await run_in_daemon_thread(lambda: create_client_context(address.tls_options))
    try:
        await open_connection(
            protocol,
            address.host,
            address.port,
            label=address.label,
            timeout=options.timeout,
            tls_context=tls_context,
        )
        await connection.wait_for_response(connection.logged_in, "response to the login", timeout)
    except BaseException:
        connection.abort()
        if stream:
            stream.abort()
        raise
    return connection


def _create_websocket(
    address: BrokerAddress, options: MqttOptions, connection: MqttConnection
) -> WebSocketStream:
    authority = format_host_port(address.host, address.port)
    url = f"{address.scheme}://{authority}{address.path or '/mqtt'}"
    # One WebSocket message may contain several MQTT packets.
    max_size = max(4 * options.max_incoming, 32 * 1024 * 1024)
    return WebSocketStream.create_client(url, connection, max_size, subprotocol="mqtt")
