"""Files that the page has uploaded for a send or a reply."""

import asyncio
import contextlib
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from conduit.errors import ConduitError, ErrorCode
from conduit.home import Home
from conduit.model.names import quote_text
from conduit.staging import check_file_size


class UploadStore:
    """Keeps each upload in a private directory of its own, until one call has used it."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._paths: dict[str, Path] = {}

    async def receive_file(self, request: Request) -> Response:
        """Store the request's body under the query's `name`, and respond with its `upload_id`."""
        name = request.query_params.get("name", "")
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise ConduitError(
                ErrorCode.INVALID_ATTACHMENT, f"{quote_text(name)} is not a file name."
            )
        check_file_size(quote_text(name), int(request.headers.get("content-length", 0)))
        upload_id = secrets.token_hex(16)
        try:
            with contextlib.ExitStack() as on_failure:
                directory = tempfile.mkdtemp(prefix="upload-", dir=self._home.run)
                on_failure.callback(shutil.rmtree, directory, ignore_errors=True)
                await _write_body(request, path := Path(directory, name))
                on_failure.pop_all()
        except ClientDisconnect:
            return Response(status_code=400)
        except OSError as error:
            raise ConduitError(
                ErrorCode.INVALID_ATTACHMENT,
                f"Cannot store {quote_text(name)} in {self._home.run}: {error.strerror}.",
            ) from None
        self._paths[upload_id] = path
        return JSONResponse({"ok": True, "data": {"upload_id": upload_id}})

    @contextlib.contextmanager
    def consume_files(self, upload_ids: Sequence[str]) -> Iterator[list[Path]]:
        """Yield the paths of `upload_ids`, and delete the files afterwards."""
        paths = [path for upload_id in upload_ids if (path := self._paths.pop(upload_id, None))]
        try:
            if len(paths) < len(upload_ids):
                raise ConduitError(
                    ErrorCode.INVALID_ATTACHMENT,
                    "An uploaded file is no longer available.",
                    hint="Send again.",
                )
            yield paths
        finally:
            for path in paths:
                shutil.rmtree(path.parent, ignore_errors=True)

    def close(self) -> None:
        """Delete the uploads that no call has used."""
        with self.consume_files(list(self._paths)):
            pass


async def _write_body(request: Request, path: Path) -> None:
    with path.open("xb") as file:
        async for chunk in request.stream():
            check_file_size(quote_text(path.name), file.tell() + len(chunk))
            await asyncio.to_thread(file.write, chunk)
