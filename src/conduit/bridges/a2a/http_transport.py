"""The HTTP transport to an outside agent: redirects, `Retry-After` and the response size limit."""

import time
from collections.abc import AsyncIterator
from email.utils import parsedate_to_datetime

import httpx

from conduit.bridges.a2a.call_errors import AgentRejectedError, NotAcceptedError
from conduit.bridges.a2a.parts import MAX_BODY_BYTES
from conduit.errors import ConduitError, ErrorCode
from conduit.links.tls import create_client_context
from conduit.model.names import quote_text

MAX_RETRY_AFTER_SECONDS = 3600.0
_MAX_REDIRECTS = 5
_REDIRECT_STATUSES = (301, 302, 307, 308)


class AgentTransport(httpx.AsyncHTTPTransport):
    """Follows same-origin redirects only, so that messages and credentials reach no other host."""

    def __init__(self) -> None:
        # A call that fails on a reused connection may or may not have arrived, so none is reused.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        super().__init__(verify=create_client_context(), limits=limits)
        self._retry_deadline = 0.0

    def get_retry_after(self) -> float:
        """Return the seconds that remain of the agent's latest `Retry-After`."""
        return max(0.0, self._retry_deadline - time.monotonic())

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        for _ in range(_MAX_REDIRECTS + 1):
            response = await super().handle_async_request(request)
            status = response.status_code
            if status in _REDIRECT_STATUSES or (status == 303 and request.method == "GET"):
                await response.aclose()
                request.url = _resolve_redirect(request.url, response.headers.get("location", ""))
                continue
            if status in (429, 503):
                delay = _parse_retry_after(response.headers.get("retry-after", ""))
                self._retry_deadline = max(self._retry_deadline, time.monotonic() + delay)
            assert isinstance(response.stream, httpx.AsyncByteStream)
            response.stream = _BoundedStream(response.stream)
            response.headers.pop("content-encoding", None)  # Decompression would evade the limit.
            return response
        raise NotAcceptedError(
            ErrorCode.AGENT_UNREACHABLE,
            f"{request.url.host} redirected the call more than {_MAX_REDIRECTS} times.",
            hint="Check its redirect rules for a loop.",
        )


def _resolve_redirect(url: httpx.URL, location: str) -> httpx.URL:
    try:
        target = url.join(location)
    except httpx.InvalidURL, ValueError:
        target = httpx.URL()
    # httpx gives a scheme's default port as None, so this also admits http:80 to https:443.
    if (target.host, target.port) == (url.host, url.port) and target.scheme in (
        url.scheme,
        "https",
    ):
        return target
    raise build_other_origin_error("The agent redirects", location.partition("?")[0])


def build_other_origin_error(subject: str, url: str) -> ConduitError:
    return NotAcceptedError(
        ErrorCode.NOT_ALLOWED,
        f"{subject} to another host or port, {quote_text(url)}.",
        hint="If you trust that address, connect to it instead.",
    )


def _parse_retry_after(header: str) -> float:
    """Return the delay of a `Retry-After` header, which is in seconds or an HTTP date, or 0."""
    try:
        is_seconds = header.isdecimal()
        delay = (
            float(header) if is_seconds else parsedate_to_datetime(header).timestamp() - time.time()
        )
    except ValueError, OverflowError:
        return 0.0
    return min(delay, MAX_RETRY_AFTER_SECONDS)


class _BoundedStream(httpx.AsyncByteStream):
    """A response body that raises `too_large` after `MAX_BODY_BYTES`."""

    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        byte_count = 0
        async for block in self._stream:
            if (byte_count := byte_count + len(block)) > MAX_BODY_BYTES:
                raise AgentRejectedError(
                    ErrorCode.TOO_LARGE,
                    "The agent's response exceeds 64 MiB.",
                    hint="Have it return large files by URL.",
                )
            yield block

    async def aclose(self) -> None:
        await self._stream.aclose()
