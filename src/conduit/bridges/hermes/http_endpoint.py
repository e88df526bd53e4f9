"""A gateway that is reached by URL, with a token or a password.

The credential grants a shell on the gateway's machine, and is sent in the WebSocket's URL. That URL
is built for each connection, and only the origin appears in errors and logs.
"""

import asyncio
import http.client
import ipaddress
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from conduit.bridges.hermes.rpc import RpcConnection
from conduit.errors import ConduitError, ErrorCode
from conduit.links.retry import classify_connect_error
from conduit.links.tls import create_client_context

_TIMEOUT_SECONDS = 15
_MAX_BODY_BYTES = 8 * 1024 * 1024
_SCHEMES = frozendict(http="http", ws="http", https="https", wss="https")
_PAGE_TOKEN = re.compile(rb'__HERMES_SESSION_TOKEN__="([\w-]+)"')
_VISIBLE_ASCII = re.compile(r"[!-~]+")


def parse_origin(url: str) -> str:
    """Return `http(s)://host:port[/prefix]` for the URL of a gateway's page or WebSocket."""
    url = url.strip()
    # These errors never repeat `url`, which may contain a secret.
    malformed_error = ConduitError(
        ErrorCode.INVALID_URL,
        "The gateway's URL is malformed.",
        hint="Use the form http://127.0.0.1:9119.",
    )
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
    except ValueError:
        raise malformed_error from None
    if not is_valid or not _VISIBLE_ASCII.fullmatch(url):
        raise malformed_error
    if parts.query or parts.username is not None:
        raise ConduitError(
            ErrorCode.INVALID_URL,
            "The URL contains a credential or query, which other users can see.",
            hint="Use --token-file FILE, or --user NAME with --password-file FILE.",
        )
    prefix = parts.path.rstrip("/").removesuffix("/api/ws")
    return f"{_SCHEMES[parts.scheme]}://{parts.netloc.lower()}{prefix}"


def is_loopback(origin: str) -> bool:
    hostname = urlsplit(origin).hostname or ""
    try:
        return hostname == "localhost" or ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return False


def is_cleartext_remote(origin: str) -> bool:
    """Whether traffic to `origin` leaves this machine unencrypted."""
    return origin.startswith("http:") and not is_loopback(origin)


def get_websocket_url(origin: str) -> str:
    return f"ws{origin.removeprefix('http')}/api/ws"


class _HttpResponse(NamedTuple):
    """The parts of a gateway's HTTP response that sign-in needs."""

    status: int
    body: bytes
    cookies: str


@dataclass
class HttpEndpoint:
    """Signs in to the gateway whose origin is `label`. One connection serves all its profiles."""

    label: str
    token: str = field(default="", repr=False)
    user: str = ""
    password: str = field(default="", repr=False)
    version: str = field(default="", init=False)
    _headers: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.token and not _VISIBLE_ASCII.fullmatch(self.token):
            raise ConduitError(
                ErrorCode.INVALID_TOKEN,
                "The token contains whitespace or non-ASCII characters.",
                hint="The token file must contain only the token.",
            )

    async def connect(self) -> RpcConnection:
        status = self._parse_json(await self._send_request("GET", "/api/status"))
        self.version = str(status.get("version", ""))
        if status.get("auth_required") and self.user:
            query = {"ticket": await self._fetch_ticket()}
        elif status.get("auth_required") and not self.token:
            raise self._create_auth_error("requires a sign-in")
        else:
            token = self.token or await self._fetch_page_token()
            self._headers = {"Authorization": f"Bearer {token}"}
            query = {"token": token}
        url = f"{get_websocket_url(self.label)}?{urlencode(query)}"
        auth_error = self._create_auth_error("refused the credential")
        return await RpcConnection.open(url, self.label, auth_error)

    async def fetch_json(self, path: str) -> dict[str, Any]:
        response = await self._send_request("GET", path)
        if response.status == 401 and self.user:
            await self._sign_in()
            response = await self._send_request("GET", path)
        return self._parse_json(response)

    def _create_auth_error(self, predicate: str) -> ConduitError:
        return ConduitError(
            ErrorCode.GATEWAY_REFUSED,
            f"The Hermes gateway at {self.label} {predicate}.",
            hint="For a gateway on loopback or behind a tunnel, use --token-file with its "
            "HERMES_DASHBOARD_SESSION_TOKEN. For any other, use --user and --password-file.",
        )

    async def _fetch_page_token(self) -> str:
        """A loopback gateway may embed its token in its page. The token changes at each start."""
        match = _PAGE_TOKEN.search((await self._send_request("GET", "/")).body)
        if not match:
            raise self._create_auth_error("requires a token")
        return match[1].decode()

    async def _fetch_ticket(self) -> str:
        path = "/api/auth/ws-ticket"
        response = await self._send_request("POST", path) if self._headers else None
        if response is None or response.status != 200:
            await self._sign_in()
            response = await self._send_request("POST", path)
        return str(self._parse_json(response).get("ticket"))

    async def _sign_in(self) -> None:
        self._headers = {}
        account = {"provider": "basic", "username": self.user, "password": self.password}
        response = await self._send_request("POST", "/auth/password-login", account)
        if response.status != 200:
            predicate = f"refused the password of {self.user} (HTTP {response.status})"
            raise self._create_auth_error(predicate)
        self._headers = {"Cookie": response.cookies}

    def _parse_json(self, response: _HttpResponse) -> dict[str, Any]:
        if response.status in (401, 403):
            raise self._create_auth_error("refused the credential")
        try:
            value = json.loads(response.body)
        except ValueError:
            value = None
        if response.status != 200 or not isinstance(value, dict):
            raise ConduitError(
                ErrorCode.GATEWAY_UNREACHABLE,
                f"{self.label} does not respond like a Hermes gateway (HTTP {response.status}).",
                hint="Use the address that `hermes serve` prints.",
            )
        return value

    async def _send_request(self, method: str, path: str, body: object = None) -> _HttpResponse:
        try:
            return await asyncio.to_thread(self._send_blocking_request, method, path, body)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise classify_connect_error(error, f"the Hermes gateway at {self.label}") from None

    def _send_blocking_request(self, method: str, path: str, body: object) -> _HttpResponse:
        # http.client follows no redirect and uses no proxy, so credentials reach only the gateway.
        parts = urlsplit(self.label)
        connection = (
            http.client.HTTPSConnection(
                parts.netloc, timeout=_TIMEOUT_SECONDS, context=create_client_context()
            )
            if parts.scheme == "https"
            else http.client.HTTPConnection(parts.netloc, timeout=_TIMEOUT_SECONDS)
        )
        try:
            connection.request(
                method,
                parts.path + path,
                None if body is None else json.dumps(body),
                {"Content-Type": "application/json", **self._headers},
            )
            response = connection.getresponse()
            cookies = (line.split(";")[0] for line in response.headers.get_all("Set-Cookie", []))
            content = response.read(_MAX_BODY_BYTES)
            return _HttpResponse(response.status, content, "; ".join(cookies))
        finally:
            connection.close()
