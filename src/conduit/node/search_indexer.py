"""Keeps the search index current, in slices that block the event loop for about 10 ms each."""

import asyncio

from conduit.node.runtime import Runtime
from conduit.store import search_index

_IDLE_SECONDS = 2.0
_SLICE_DELAY_SECONDS = 0.01


class _IdleIndexer:
    """The one task of a runtime that indexes whenever nothing else commits."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        runtime.scheduler.spawn(self._run())

    async def _run(self) -> None:
        storage, indexed_commit_count = self._runtime.storage, -1
        while True:
            commit_count = storage.commit_count
            await asyncio.sleep(_IDLE_SECONDS)
            while indexed_commit_count != storage.commit_count == commit_count:
                has_more = await _index_next_batch(self._runtime)
                commit_count = storage.commit_count
                if not has_more:
                    indexed_commit_count = commit_count
                await asyncio.sleep(_SLICE_DELAY_SECONDS)


async def prepare_for_search(runtime: Runtime) -> None:
    """Index one batch now, and the rest when idle. A node that is never searched has no index."""
    runtime.get_adapter_state(_IdleIndexer, lambda: _IdleIndexer(runtime))
    await _index_next_batch(runtime)


async def resume_indexing(runtime: Runtime) -> None:
    if search_index.get_watermark(runtime.storage):
        runtime.get_adapter_state(_IdleIndexer, lambda: _IdleIndexer(runtime))


async def purge_search_index(runtime: Runtime) -> None:
    """Erase from the database what the index held of deleted messages."""
    if search_index.count_deletions(runtime.storage):
        for _ in search_index.purge_deleted(runtime.storage):
            await runtime.wait_for_commit()
            await asyncio.sleep(_SLICE_DELAY_SECONDS)
        await runtime.wait_for_commit()


async def _index_next_batch(runtime: Runtime) -> bool:
    """Return whether there was anything to index."""
    documents = await runtime.read_history(lambda history: history.list_unindexed())
    if documents:
        search_index.add_documents(runtime.storage, documents)
        await runtime.wait_for_commit()
    return bool(documents)
