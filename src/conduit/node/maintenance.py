"""What a node does unasked: noticing a suspension, checkpointing, and pruning."""

import asyncio
import logging
import os
import time
from contextlib import suppress

from conduit.model.message import AttachmentSet
from conduit.node.runtime import Runtime
from conduit.node.search_indexer import purge_search_index, resume_indexing
from conduit.platform.clocks import get_uptime
from conduit.platform.locks import is_lock_released
from conduit.store import retention
from conduit.store.retention import Garbage

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 2.0
_SUSPENSION_SECONDS = 2.0
_STALL_SECONDS = 15.0
_FIRST_PRUNE_DELAY_SECONDS = 5.0
_MIN_PRUNE_INTERVAL_SECONDS = 0.5
_MAX_PRUNE_INTERVAL_SECONDS = 3600.0
_PAGE_DELAY_SECONDS = 0.01


class _PayloadSweep:
    """Whether the payload log is known to hold nothing that no row refers to."""

    is_done = False


async def watch_for_suspension(runtime: Runtime) -> None:
    """After a suspension, sockets look open but are dead, and only the clocks show it."""
    while True:
        uptime, running_time = get_uptime(), time.monotonic()
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        elapsed = get_uptime() - uptime
        was_suspended = elapsed - (time.monotonic() - running_time) > _SUSPENSION_SECONDS
        # A virtual machine that is paused may show only as a step of its system clock.
        if runtime.engine.check_system_clock() or was_suspended or elapsed > _STALL_SECONDS:
            log.info("the machine slept, or its clock was set")
            runtime.engine.handle_resume()
            runtime.connections.handle_resume()
            runtime.direct_paths.handle_resume()


async def checkpoint_when_idle(runtime: Runtime) -> None:
    storage, checkpointed_count = runtime.storage, 0
    while True:
        commit_count = storage.commit_count
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if storage.commit_count == commit_count > checkpointed_count:
            storage.checkpoint()
            checkpointed_count = storage.commit_count


async def prune_periodically(runtime: Runtime) -> None:
    delay = _FIRST_PRUNE_DELAY_SECONDS
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(runtime.retention_changed.wait(), delay)
        runtime.retention_changed.clear()
        await _prune_messages(runtime)
        await _delete_orphans(runtime)
        with suppress(OSError):  # The next pass tries again.
            await _delete_unused_segments(runtime)
            await erase_abandoned_payloads(runtime)
        retention_seconds = runtime.engine.settings.retention_days * 86_400
        delay = min(
            max(retention_seconds / 4, _MIN_PRUNE_INTERVAL_SECONDS), _MAX_PRUNE_INTERVAL_SECONDS
        )


async def remove_garbage(runtime: Runtime, garbage: Garbage) -> None:
    """Commit the deletions that produced `garbage`, and then remove it from the disk."""
    runtime.engine.handle_messages_deleted()
    await runtime.wait_for_commit()
    async with runtime.garbage_lock:
        await _remove_files_and_payloads(runtime, garbage)
    await purge_search_index(runtime)


async def free_cancelled_files(runtime: Runtime) -> None:
    """Delete a message's attachments as soon as its cancellation is certain."""
    while True:
        message = await runtime.cancelled_with_files.get()
        if message.is_finished and (attachments := message.envelope.attachments):
            retention.release_directories(runtime.storage, message)
            await remove_garbage(runtime, Garbage(directory_names=[attachments.directory_name]))


async def _remove_files_and_payloads(runtime: Runtime, garbage: Garbage) -> None:
    storage, payloads = runtime.storage, runtime.storage.payloads
    assert payloads
    for name in garbage.directory_names:
        if not retention.is_directory_referenced(storage, name):
            await asyncio.to_thread(runtime.files.delete, name)
    if garbage.payload_references:
        try:
            await asyncio.to_thread(payloads.erase, garbage.payload_references)
        except OSError:
            runtime.get_adapter_state(_PayloadSweep, _PayloadSweep).is_done = False


async def _delete_unused_segments(runtime: Runtime) -> None:
    payloads = runtime.storage.payloads
    assert payloads
    if (active_segment := payloads.active_segment) > 1:
        async with runtime.garbage_lock:
            referenced = await runtime.read_history(lambda h: h.list_referenced_segments())
            await asyncio.to_thread(payloads.delete_segments, referenced, active_segment)


async def erase_abandoned_payloads(runtime: Runtime) -> None:
    """Zero the payloads that a crash or an I/O error left without a row. Raises OSError.

    This reads every row, so it runs only once after a start, or after such an error.
    """
    sweep = runtime.get_adapter_state(_PayloadSweep, _PayloadSweep)
    payloads = runtime.storage.payloads
    assert payloads
    async with runtime.garbage_lock:
        if not sweep.is_done and (end := payloads.end) > (1, 0):
            references = await runtime.read_history(lambda h: h.list_payload_references())
            await asyncio.to_thread(payloads.erase_unreferenced, references, end)
        sweep.is_done = True


async def discard_if_unused(runtime: Runtime, attachments: AttachmentSet) -> None:
    """A send or a reply that turned out to be a repeat brought a second copy of its files."""
    if not retention.is_directory_referenced(runtime.storage, attachments.directory_name):
        await asyncio.to_thread(runtime.files.delete, attachments.directory_name)


async def _prune_messages(runtime: Runtime) -> None:
    garbage, after, cutoff = Garbage(), 0, runtime.engine.retention_cutoff
    while (last := retention.prune_page(runtime.storage, cutoff, after, garbage)) is not None:
        after = last
        runtime.engine.handle_messages_deleted()
        await asyncio.sleep(_PAGE_DELAY_SECONDS)
    await remove_garbage(runtime, garbage)


async def _delete_orphans(runtime: Runtime) -> None:
    referenced = retention.list_referenced_directories(runtime.storage)

    def is_in_use(name: str) -> bool:
        if not name.startswith("work-"):
            return name in referenced
        # A running command's scratch directory is `work-TOKEN-*`.
        lock_path = runtime.home.worker_lock(name.split("-")[1])
        return os.path.exists(lock_path) and not is_lock_released(lock_path, wait=False)

    await asyncio.to_thread(runtime.files.delete_orphans, is_in_use, time.time())


MAINTENANCE_TASKS = (
    watch_for_suspension,
    checkpoint_when_idle,
    prune_periodically,
    free_cancelled_files,
    resume_indexing,
)
