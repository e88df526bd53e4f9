"""Staging attachments from a coroutine, whose cancellation also stops the copy."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any

from conduit import staging
from conduit.home import Home


async def stage_files_in_thread(
    home: Home, paths: Iterable[staging.FilePath], **options: Any
) -> dict[str, Any] | None:
    """Run `staging.stage_files` with `options`. If cancelled, delete what it has copied."""
    # Either `cancel` or `set_result` fails, and the side that it fails on deletes the bundle.
    result: Future[dict[str, Any] | None] = Future()

    def raise_if_cancelled(_block_size: int) -> None:
        if result.cancelled():
            raise CancelledError

    def stage_files() -> None:
        bundle = staging.stage_files(home, paths, raise_if_cancelled, **options)
        try:
            result.set_result(bundle)
        except InvalidStateError:
            staging.discard_files(home, bundle)

    try:
        await asyncio.to_thread(stage_files)
    except asyncio.CancelledError:
        if not result.cancel():
            staging.discard_files(home, result.result())
        raise
    return result.result()
