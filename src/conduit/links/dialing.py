"""Outbound connections: DNS, an optional proxy, TCP and optional TLS."""

import asyncio
import ipaddress
import socket
from functools import partial
lazy import ssl

from conduit.links.proxy import HttpTunnel, ProxyServer, connect_socks, select_proxy
from conduit.links.retry import classify_connect_error, classify_tls_error
from conduit.platform.threads import run_in_daemon_thread
lazy from conduit.links.tls import create_client_context


async def open_connection(
    protocol: asyncio.Protocol,
    host: str,
    port: int,
    *,
    label: str,
    timeout: float,
    tls_context: ssl.SSLContext | None = None,
    use_proxy: bool = True,
) -> None:
    """Connect `protocol` to `host`, allowing `timeout` seconds for each step.

    Raises a `ConduitError` that names `label` and the layer that failed.
    """
    proxy = select_proxy(host, port) if use_proxy else None
    try:
        if proxy:
            transport = await _connect_through_proxy(proxy, host, port, timeout)
        else:
            transport = await _connect_tcp(host, port, timeout)
    except (OSError, UnicodeError) as error:
        raise classify_connect_error(error, proxy.label if proxy else label) from None
    if tls_context:
        transport = await _start_tls(transport, protocol, tls_context, host, label, timeout)
    elif transport.is_closing():
        raise classify_connect_error(ConnectionResetError(), label)
    else:
        transport.set_protocol(protocol)
    protocol.connection_made(transport)


async def _connect_tcp(host: str, port: int, timeout: float) -> asyncio.Transport:
    if _is_ip_address(host):
        async with asyncio.timeout(timeout):
            loop = asyncio.get_running_loop()
            return (await loop.create_connection(asyncio.Protocol, host, port))[0]
    # A daemon thread, because a blocked DNS query in an executor would prevent process exit.
    connect = partial(socket.create_connection, (host, port), timeout)
    return await _wrap_socket(await run_in_daemon_thread(connect))


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


async def _wrap_socket(connected: socket.socket) -> asyncio.Transport:
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(asyncio.Protocol, sock=connected)
    return transport


async def _connect_through_proxy(
    proxy: ProxyServer, host: str, port: int, timeout: float
) -> asyncio.Transport:
    if proxy.is_socks:
        connect = partial(connect_socks, proxy, host, port, timeout)
        return await _wrap_socket(await run_in_daemon_thread(connect))
    transport = await _connect_tcp(proxy.host, proxy.port, timeout)
    try:
        tunnel = HttpTunnel(proxy, host, port)
        if proxy.scheme == "https":
            context = create_client_context()
            transport = await _start_tls(
                transport, tunnel, context, proxy.host, proxy.label, timeout
            )
        else:
            transport.set_protocol(tunnel)
        tunnel.connection_made(transport)
        async with asyncio.timeout(timeout):
            await tunnel.wait_until_open()
    except BaseException:
        transport.abort()
        raise
    return transport


async def _start_tls(
    transport: asyncio.Transport,
    protocol: asyncio.Protocol,
    context: ssl.SSLContext,
    host: str,
    label: str,
    timeout: float,
) -> asyncio.Transport:
    if transport.is_closing():
        raise classify_tls_error(ConnectionResetError(), label)
    try:
        secured = await asyncio.get_running_loop().start_tls(
            transport,
            protocol,
            context,
            server_hostname=host,
            ssl_handshake_timeout=timeout,
        )
    except (OSError, UnicodeError) as cause:
        raise classify_tls_error(cause, label) from None
    assert secured
    return secured
