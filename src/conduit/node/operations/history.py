"""The operations that list stored messages: `log`, `sent` and `stuck`."""

from collections.abc import Iterator
from typing import Any

import msgspec

from conduit import limits
from conduit.api.requests import LogCall, SentCall, StuckCall
from conduit.api.responses import LogEntry, SentPage
from conduit.model.message import LOCAL_NODE_ID, UnreadKind
from conduit.node.client_connection import Call
from conduit.node.hooks import resolve_address
from conduit.node.operation_table import DEFERRED, operation
from conduit.node.runtime import Runtime
from conduit.node.search_indexer import prepare_for_search
from conduit.protocol.engine import MAX_BATCH_BYTES
from conduit.store.history import SentMessageQuery, create_cursor
from conduit.store.message_query import MessageQuery
lazy from conduit.node.diagnostics import list_backlogs

_MAX_LOG_LIMIT = 100_000
_MAX_SENT_LIMIT = 1000
_PAGE_ENTRIES = 200
_PAGE_BYTES = limits.MIB


@operation(LogCall)
async def list_log(call: Call, request: LogCall) -> Any:
    row_ids = request.row_ids
    if row_ids is None:
        request.limit = min(max(request.limit, 1), _MAX_LOG_LIMIT)
        query = msgspec.convert(request, MessageQuery, from_attributes=True)
        if query.search and query.among is None:
            await prepare_for_search(call.runtime)
        engine = call.runtime.engine
        node_ids = (LOCAL_NODE_ID, *engine.list_peer_ids(), *engine.list_removed_ids())
        node_names = {node_id: engine.get_node_name(node_id) for node_id in node_ids}
        row_ids = call.runtime.storage.try_search(query, node_names)
        if row_ids is None:
            row_ids = await call.runtime.read_history(
                lambda reader: reader.search(query, node_names)
            )
    call.respond_with_list(_iter_pages(call.runtime, row_ids, request.max_bytes))
    return DEFERRED


def _iter_pages(
    runtime: Runtime, row_ids: list[int], max_bytes: int | None
) -> Iterator[list[LogEntry]]:
    """Load each page only when it is due, since a message may be deleted between two pages."""
    serializer, index = runtime.serializer, 0
    while index < len(row_ids):
        messages, size = [], 0
        for message in runtime.storage.load_messages(row_ids[index : index + _PAGE_ENTRIES]):
            index += 1
            if message:
                messages.append(message)
                size += message.envelope.size + serializer.get_size(message, "result")
                if size >= _PAGE_BYTES:
                    break
        yield serializer.create_log_entries(messages, max_bytes)


@operation(SentCall)
async def list_sent(call: Call, request: SentCall) -> SentPage:
    """Return the agent's own messages to one recipient, whole, a page at a time."""
    runtime, sender = call.runtime, call.get_agent(request)
    limit = min(max(request.limit, 1), _MAX_SENT_LIMIT)
    if request.request_id:
        own = runtime.storage.find_message(LOCAL_NODE_ID, sender, request.request_id)
        messages = [own] if own and own.envelope.id.startswith(request.prefix) else []
        total = len(messages)
    else:
        entry, request.limit = resolve_address(runtime, request.to), limit + 1
        query = msgspec.convert(request, SentMessageQuery, from_attributes=True)
        row_ids, total = await runtime.read_history(
            lambda history: history.list_sent(sender, entry.node, entry.card.name, query)
        )
        messages = list(filter(None, map(runtime.storage.get_message, row_ids)))
    page, size = SentPage([], total, ""), 0
    for message in messages[:limit]:
        log_entry = runtime.serializer.create_log_entries([message], None)[0]
        log_entry.extra = message.envelope.extra
        log_entry.unread = message.unread_kind == UnreadKind.REPLY
        page.messages.append(log_entry)
        page.cursor = "" if message is messages[-1] else create_cursor(message)
        size += sum(runtime.serializer.get_size(message, column) for column in ("params", "result"))
        if size >= MAX_BATCH_BYTES:
            break
    return page


@operation(StuckCall)
async def list_stuck(call: Call, request: StuckCall) -> list[LogEntry]:
    """Return the oldest message of each recipient whose messages are stuck, with their number."""
    entries = []
    for oldest, reason, length in await list_backlogs(call.runtime):
        if reason.is_stuck:
            entries += call.runtime.serializer.create_log_entries([oldest], 4 * limits.KIB)
            entries[-1].waiting = length
    return entries
