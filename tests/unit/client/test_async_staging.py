"""Cancelling a coroutine that stages attachments."""

import asyncio
from threading import Event

import pytest

from conduit import staging
from conduit.client.async_staging import stage_files_in_thread
from conduit.home import Home
from conduit.limits import MIB


@pytest.mark.parametrize(
    "blocked_function", ["sync_file", "sync_directory"], ids=["during the copy", "after the copy"]
)
def test_cancellation_deletes_the_staged_files(tmp_path, monkeypatch, blocked_function):
    home, source = Home(str(tmp_path / "home")), tmp_path / "source"
    source.write_bytes(bytes(8 * MIB))
    is_blocked, may_continue, calls = Event(), Event(), []

    def block(argument):
        calls.append(argument)
        is_blocked.set()
        may_continue.wait(30)

    # With these limits, the copy waits for the first block's fsync.
    monkeypatch.setattr(staging, "_SYNC_INTERVAL_BYTES", MIB)
    monkeypatch.setattr(staging, "_MAX_CONCURRENT_SYNCS", 1)
    monkeypatch.setattr(staging, blocked_function, block)

    async def cancel_staging():
        task = asyncio.create_task(stage_files_in_thread(home, [source]))
        await asyncio.to_thread(is_blocked.wait, 30)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        may_continue.set()

    asyncio.run(cancel_staging())  # It waits for the copying thread.
    assert 0 < len(calls) <= 2  # A complete copy calls sync_file 9 times.
    assert not list((tmp_path / "home" / "files").iterdir())
