"""Broker URLs. A URL may contain a password, so no error message in this module quotes one."""

import base64
import ipaddress
import os
import re
from dataclasses import dataclass, field, replace
from urllib.parse import unquote, urlsplit

from conduit.errors import ConduitError, ErrorCode

DEFAULT_BROKER = "mqtts://broker.emqx.io:8883"

FALLBACK_URLS = {DEFAULT_BROKER: "wss://broker.emqx.io:8084/mqtt"}
"""For an address's label, another endpoint of the same broker to try if its port is blocked."""

_DEFAULT_PORTS = frozendict(mqtt=1883, mqtts=8883, ws=80, wss=443)
_QUERY_KEYS = frozenset({"ca", "ca_data", "cert", "key", "alpn"})
_RESERVED_CHARACTER = "has a reserved character; percent-encode any , / ? or # in a password"


@dataclass(frozen=True)
class TlsOptions:
    """The TLS parameters of a broker URL. `ca_data` is DER, and replaces `ca_file`."""

    ca_file: str | None = None
    ca_data: bytes | None = field(default=None, repr=False)
    certificate_file: str | None = None
    key_file: str | None = None
    alpn: str | None = None


@dataclass(frozen=True)
class BrokerAddress:
    """One server of a broker. `tls_options` is None if the URL has no query."""

    scheme: str
    host: str
    port: int
    path: str = ""
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    tls_options: TlsOptions | None = None

    @property
    def uses_tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def uses_websocket(self) -> bool:
        return self.scheme in ("ws", "wss")

    @property
    def label(self) -> str:
        return f"{self.scheme}://{format_host_port(self.host, self.port)}{self.path}"


@dataclass(frozen=True)
class Broker:
    """One broker: a single server, or the servers of a cluster."""

    addresses: tuple[BrokerAddress, ...]

    @property
    def label(self) -> str:
        return ",".join(address.label for address in self.addresses)

    @property
    def is_loopback(self) -> bool:
        return all(is_loopback(address.host) for address in self.addresses)

    @property
    def anonymous(self) -> bool:
        """Whether some address has neither a password nor a client certificate."""
        return not all(
            address.password or (address.tls_options and address.tls_options.certificate_file)
            for address in self.addresses
        )

    def list_endpoints(self) -> list[BrokerAddress]:
        """Return the addresses to try, in order: the configured ones, then their fallbacks."""
        fallbacks = [
            _inherit_settings(_parse_address(FALLBACK_URLS[address.label]), address)
            for address in self.addresses
            if address.label in FALLBACK_URLS
        ]
        return [*self.addresses, *fallbacks]


def format_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_broker(url: str) -> Broker:
    """Parse `URL[,URL...]`. A later `HOST[:PORT]` inherits the previous address's settings."""
    addresses: list[BrokerAddress] = []
    for part in filter(None, (part.strip() for part in url.split(","))):
        if "://" in part or not addresses:
            addresses.append(_parse_address(part))
        elif "@" in part:
            raise _create_url_error(_RESERVED_CHARACTER)
        else:
            previous = addresses[-1]
            address = _parse_address(f"{previous.scheme}://{part}")
            addresses.append(_inherit_settings(address, previous))
    if not addresses:
        raise _create_url_error("is empty")
    return Broker(tuple(addresses))


def _inherit_settings(address: BrokerAddress, source: BrokerAddress) -> BrokerAddress:
    return replace(
        address,
        path=address.path or source.path,
        username=source.username,
        password=source.password,
        tls_options=address.tls_options or source.tls_options,
    )


def _parse_address(url: str) -> BrokerAddress:
    """Parse one broker URL. An error never quotes `url`, which may hold a password."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise _create_url_error(f"has an invalid host or port, or {_RESERVED_CHARACTER}") from None
    if parts.scheme not in _DEFAULT_PORTS:
        raise _create_url_error("must start with mqtt://, mqtts://, ws:// or wss://")
    if parts.fragment or "@" in parts.path or re.search(r"\s", parts.path):
        raise _create_url_error(_RESERVED_CHARACTER)
    if not re.fullmatch(r"[\w.:%-]+", parts.hostname or "") or port == 0:
        raise _create_url_error("has an invalid host or port")
    address = BrokerAddress(
        scheme=parts.scheme,
        host=parts.hostname or "",
        port=port or _DEFAULT_PORTS[parts.scheme],
        username=None if parts.username is None else unquote(parts.username),
        password=None if parts.password is None else unquote(parts.password),
        tls_options=_parse_query(parts.query) if parts.query else None,
    )
    if address.tls_options and not address.uses_tls:
        raise _create_url_error("has TLS parameters but no TLS; use mqtts:// or wss://")
    if address.uses_websocket:
        return replace(address, path=parts.path)
    if parts.path.strip("/"):
        raise _create_url_error("has a path, which only ws:// and wss:// accept")
    return address


def _parse_query(query: str) -> TlsOptions:
    values = {key: value for key, _, value in (pair.partition("=") for pair in query.split("&"))}
    if not (values.keys() <= _QUERY_KEYS and all(values.values())):
        raise _create_url_error("accepts only the parameters ca=, cert=, key= and alpn=")
    if "key" in values and "cert" not in values:
        raise _create_url_error("has key= without cert=")
    alpn = unquote(values.get("alpn", ""))
    if not alpn.isascii() or len(alpn) > 255:
        raise _create_url_error("has an alpn= that is not ASCII of at most 255 characters")
    try:
        ca_data = base64.urlsafe_b64decode(values.get("ca_data", ""), padded=False)
    except ValueError:
        raise _create_url_error("has a ca_data= that is not base64url") from None
    return TlsOptions(
        ca_file=decode_path(values.get("ca", "")) or None,
        ca_data=ca_data or None,
        certificate_file=decode_path(values.get("cert", "")) or None,
        key_file=decode_path(values.get("key", "")) or None,
        alpn=alpn or None,
    )


def decode_path(value: str) -> str:
    """Return the file path that the query parameter `value` encodes."""
    if "\0" in (path := unquote(value)):
        raise _create_url_error("has a path with a NUL character")
    return os.path.expanduser(path)


def _create_url_error(reason: str) -> ConduitError:
    return ConduitError(
        ErrorCode.INVALID_BROKER,
        f"The broker URL {reason}.",
        hint="The form is mqtts://[USER:PASSWORD@]HOST[:PORT].",
    )
