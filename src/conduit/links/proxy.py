"""TCP tunnels through the proxy that HTTPS_PROXY, ALL_PROXY and NO_PROXY select."""

import asyncio
import base64
import contextlib
import ipaddress
import os
import socket
from dataclasses import dataclass, field
from typing import cast
from urllib.parse import unquote, urlsplit
lazy from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

lazy from python_socks import ProxyError, ProxyType
lazy from python_socks.sync import Proxy as SocksClient

from conduit.errors import ConduitError, ErrorCode
from conduit.links.broker_url import format_host_port, is_loopback

_DEFAULT_PORTS = frozendict(
    http=80, https=443, socks=1080, socks4=1080, socks4a=1080, socks5=1080, socks5h=1080
)
_MAX_RESPONSE_BYTES = 16 * 1024


@dataclass(frozen=True)
class ProxyServer:
    """A proxy, and the name of the environment variable that selected it."""

    variable: str
    scheme: str
    host: str
    port: int
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)

    @property
    def label(self) -> str:
        address = format_host_port(self.host, self.port)
        return f"the proxy {self.scheme}://{address} (from {self.variable})"

    @property
    def is_socks(self) -> bool:
        return self.scheme.startswith("socks")

    def create_error(self, host: str, port: int, reason: str) -> ConduitError:
        return ConduitError(
            ErrorCode.TCP_FAILED,
            f"Cannot reach {format_host_port(host, port)} through {self.label}: {reason}.",
            hint=f"Check the proxy's login and allowed ports, or add {host} to NO_PROXY. The node "
            "reads these variables when it starts, so run `conduit down` after a change.",
        )


def select_proxy(host: str, port: int) -> ProxyServer | None:
    """Return the proxy for a connection to `host`. Loopback addresses never use one."""
    variable, url = _get_variable("https_proxy", "all_proxy")
    if not url or is_loopback(host) or _is_excluded(host, port):
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in _DEFAULT_PORTS and parts.hostname:
            return ProxyServer(
                variable,
                parts.scheme,
                parts.hostname,
                parts.port or _DEFAULT_PORTS[parts.scheme],
                parts.username and unquote(parts.username),
                parts.password and unquote(parts.password),
            )
    raise ConduitError(
        ErrorCode.TCP_FAILED,
        f"{variable} is not an http://, https:// or socks5:// URL.",
        hint="Correct or unset it, and run `conduit down` so that the node reads it again.",
    )


def _get_variable(*names: str) -> tuple[str, str]:
    """Return the name and value of the first variable that is set, in lower or upper case."""
    for name in [*(lower, lower.upper()) for lower in names]:
        if value := os.environ.get(name, "").strip():
            return name, value
    return "", ""


def _is_excluded(host: str, port: int) -> bool:
    """Whether NO_PROXY matches `host` by name, domain suffix, address or CIDR block."""
    entries = _get_variable("no_proxy")[1].replace(",", " ").split()
    for entry in entries:
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
    suffixes = ",".join(entry.removeprefix("*") for entry in entries)
    address = format_host_port(host, port)
    return "*" in entries or bool(proxy_bypass_environment(address, {"no": suffixes}))


def connect_socks(proxy: ProxyServer, host: str, port: int, timeout: float) -> socket.socket:
    """Return a socket to `host` through the SOCKS server `proxy`. This blocks."""
    version = ProxyType.SOCKS4 if proxy.scheme.startswith("socks4") else ProxyType.SOCKS5
    client = SocksClient(version, proxy.host, proxy.port, proxy.username, proxy.password)
    try:
        return client.connect(host, port, timeout)
    except ProxyError as error:
        raise proxy.create_error(host, port, str(error)) from None


class HttpTunnel(asyncio.Protocol):
    """Sends CONNECT to an HTTP proxy. `wait_until_open` returns when the tunnel is usable."""

    def __init__(self, proxy: ProxyServer, host: str, port: int) -> None:
        self._proxy = proxy
        self._host = host
        self._port = port
        self._response = bytearray()
        self._finished = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        address = format_host_port(self._host.encode("idna").decode(), self._port)
        lines = [f"CONNECT {address} HTTP/1.1", f"Host: {address}"]
        if self._proxy.username:
            login = f"{self._proxy.username}:{self._proxy.password or ''}"
            lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}")
        cast(asyncio.Transport, transport).write("\r\n".join([*lines, "", ""]).encode())

    def data_received(self, data: bytes) -> None:
        self._response += data
        if b"\r\n\r\n" in self._response or len(self._response) > _MAX_RESPONSE_BYTES:
            self._finished.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._finished.set()

    async def wait_until_open(self) -> None:
        await self._finished.wait()
        status = self._response.partition(b" ")[2][:3]
        if not (self._response.startswith(b"HTTP/") and status.isdigit()):
            raise self._proxy.create_error(self._host, self._port, "it sent no HTTP response")
        if not status.startswith(b"2"):
            reason = f"it responded with HTTP status {status.decode()}"
            raise self._proxy.create_error(self._host, self._port, reason)
