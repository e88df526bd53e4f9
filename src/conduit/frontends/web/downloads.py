"""Downloads of attachments and message bodies, through short-lived secret URLs.

A browser cannot add the token to a download or an image request, so the page first exchanges it for
a ticket. The browser then streams the file to disk, without holding it in memory.
"""

import secrets
import time
from pathlib import Path
from typing import Any, Literal

from msgspec import Raw, Struct
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from conduit.api.requests import LogCall, Number
from conduit.api.responses import AttachedFile
from conduit.client.node_client import NodeClient, get_decoder
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.web.views import get_displayed_params
from conduit.home import Home
from conduit.model.names import sanitize_name

DOWNLOAD_PATH = "/downloads/"
_TICKET_LIFETIME_SECONDS = 60
_BINARY_TYPE = "application/octet-stream"
# Raster formats only, since SVG is markup.
_IMAGE_TYPES = frozendict(
    {f".{name}": f"image/{name}" for name in ("png", "jpeg", "gif", "webp", "avif")}
    | {".jpg": "image/jpeg"}
)
_HEADERS = frozendict(
    {
        "Content-Security-Policy": "default-src 'none'; sandbox",
        "Cross-Origin-Resource-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
)


class DownloadSource(Struct):
    """A body of the message with this `number`, or its attachment at `index` in `part`."""

    number: Number
    part: Literal["params", "result", "request_attachments", "attachments"]
    index: Number = 0


class _StoredMessage(Struct):
    """The downloadable parts of a log entry, with its bodies undecoded."""

    request_id: str
    method: str
    params: Raw
    result: Raw
    request_attachments: list[AttachedFile]
    attachments: list[AttachedFile]


class DownloadRegistry:
    """Issues tickets, and serves their files."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._tickets: dict[str, tuple[DownloadSource, float]] = {}

    async def create_ticket(self, source: DownloadSource) -> dict[str, Any]:
        """Return the download's `url`, and whether it `is_image` and so can be previewed."""
        message = await self._fetch_message(source.number, max_bytes=0)
        path = _get_attachment_path(message, source)
        now, ticket = time.monotonic(), secrets.token_urlsafe(32)
        self._tickets = {key: entry for key, entry in self._tickets.items() if entry[1] > now}
        self._tickets[ticket] = source, now + _TICKET_LIFETIME_SECONDS
        is_image = path is not None and path.suffix.lower() in _IMAGE_TYPES
        return {"url": DOWNLOAD_PATH + ticket, "is_image": is_image}

    async def serve_file(self, request: Request) -> Response:
        source, expires_at = self._tickets.get(request.path_params["ticket"], (None, 0))
        if source is None or expires_at <= time.monotonic():
            raise ConduitError(
                ErrorCode.NOT_ALLOWED,
                "This download link is invalid or has expired.",
                hint="Download the file again from the page.",
            )
        is_body = source.part in ("params", "result")
        message = await self._fetch_message(source.number, max_bytes=None if is_body else 0)
        if path := _get_attachment_path(message, source):
            media_type = _IMAGE_TYPES.get(path.suffix.lower(), _BINARY_TYPE)
            return FileResponse(path, headers=_HEADERS, media_type=media_type, filename=path.name)
        content, extension = _get_body(message, source.part)
        name = f"{sanitize_name(message.request_id)}-{source.part}.{extension}"
        headers = _HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'}
        return Response(content, headers=headers, media_type=_BINARY_TYPE)

    async def _fetch_message(self, number: int, max_bytes: int | None) -> _StoredMessage:
        async with NodeClient(self._home) as client:
            request = LogCall(row_ids=[number], max_bytes=max_bytes)
            messages = await client.call_as(list[_StoredMessage], request)
        if not messages:
            raise ConduitError(ErrorCode.UNKNOWN_MESSAGE, "This node no longer has that message.")
        return messages[0]


def _get_attachment_path(message: _StoredMessage, source: DownloadSource) -> Path | None:
    """Return the file that `source` names, or None if it names a body."""
    if source.part in ("params", "result"):
        return None
    files: list[AttachedFile] = getattr(message, source.part)
    if source.index >= len(files) or not Path(files[source.index].path).is_file():
        raise ConduitError(ErrorCode.INVALID_ATTACHMENT, "This node no longer has that file.")
    return Path(files[source.index].path)


def _get_body(message: _StoredMessage, part: str) -> tuple[bytes, str]:
    """Return the content and file extension: text as UTF-8, and other values as the stored JSON."""
    stored_json = bytes(getattr(message, part))
    value = get_decoder(Any, exact_numbers=True)(Raw(stored_json))
    if part == "params":
        value = get_displayed_params(message.method, value)
    return (value.encode(), "txt") if isinstance(value, str) else (stored_json, "json")
