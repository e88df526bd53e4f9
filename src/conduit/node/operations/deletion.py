"""Erasing finished messages from this node's disk."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from conduit.api.requests import DeleteCall
from conduit.api.responses import DeletedMessage, DeleteResult
from conduit.errors import ConduitError, ErrorCode, Example
from conduit.handler_log import erase_request_logs
from conduit.home import Home
from conduit.model.message import MessageRecord, UnreadKind
from conduit.model.names import format_list, quote_text
from conduit.node.client_connection import Call
from conduit.node.maintenance import erase_abandoned_payloads, remove_garbage
from conduit.node.operation_table import operation
from conduit.node.runtime import Runtime
from conduit.protocol.storage import RecordKind
from conduit.store import retention

_SETTLE_SECONDS = 2.0  # For the acknowledgement of a message that has just finished.
_READER_POLL_SECONDS = 0.05
_SLICE_SECONDS = 0.01


@operation(DeleteCall)
async def delete_messages(call: Call, request: DeleteCall) -> DeleteResult:
    """Delete all of the messages, or if one is refused, none."""
    runtime, storage = call.runtime, call.runtime.storage
    mailbox = request.agent_name and call.get_agent(request)
    request_ids = list(dict.fromkeys(request_id.strip() for request_id in request.request_ids))
    post_rows = {}
    if storage.get_records(RecordKind.ROOM_REPLICA):  # No index has the ids of posts.
        post_rows = await runtime.read_history(lambda history: history.list_post_rows(request_ids))

    def find_records() -> dict[str, list[MessageRecord]]:
        return {
            id: _find_records(runtime, id, mailbox, post_rows.get(id, [])) for id in request_ids
        }

    records = [*group for group in find_records().values()]
    await runtime.scheduler.wait_until(
        lambda: not any(m.is_finished and _is_in_use(runtime, m) for m in records), _SETTLE_SECONDS
    )
    groups = find_records()
    for request_id, group in groups.items():
        for message in group:
            _check_deletable(runtime, request_id, message)
    garbage, directory_names = retention.Garbage(), {}
    for request_id, group in groups.items():
        first_index = len(garbage.directory_names)
        for message in group:
            runtime.engine.acknowledge_reply(message)
            retention.erase_message(storage, message, garbage)
        directory_names[request_id] = garbage.directory_names[first_index:]
    entries = [
        DeletedMessage(
            request_id,
            _list_other_holders(runtime, group),
            retention.list_directory_users(storage, directory_names[request_id]),
        )
        for request_id, group in groups.items()
    ]
    # The erasure must finish even if the client disconnects.
    await asyncio.shield(runtime.scheduler.spawn(_erase_remains(runtime, garbage, request_ids)))
    try:
        await erase_abandoned_payloads(runtime)
    except OSError as error:
        cause = f"The messages are deleted, but parts may remain in the payload files: {error}."
        hint = "Correct that, and delete them again."
        raise ConduitError(ErrorCode.OS_ERROR, cause, hint=hint) from None
    return DeleteResult(deleted=entries)


def _find_records(
    runtime: Runtime, request_id: str, mailbox: str, post_row_ids: list[int]
) -> list[MessageRecord]:
    """Return every record of one message: a pool's attempts, or a room's post and its copies."""
    by_author: dict[str, list[MessageRecord]] = {}
    posts = filter(None, map(runtime.storage.get_message, post_row_ids))
    for message in dict.fromkeys([*runtime.storage.list_messages_with_id(request_id), *posts]):
        envelope = message.envelope
        author = runtime.engine.get_address(message.source_node_id, envelope.sender)
        if envelope.room and envelope.is_post:
            author = envelope.room.author
        by_author.setdefault(author, []).append(message)
    groups = list(by_author.values())
    if mailbox and len(groups) > 1:
        sent = [g for g in groups if any(m.outbound and m.envelope.sender == mailbox for m in g)]
        groups = sent or [
            g for g in groups if any(m.inbound and m.envelope.recipient == mailbox for m in g)
        ]
    if len(groups) == 1:
        return groups[0]
    if not by_author:
        raise ConduitError(
            ErrorCode.UNKNOWN_MESSAGE,
            f"This node has no message with the id {quote_text(request_id)}. Nothing was deleted.",
            example=Example("log"),
        )
    raise ConduitError(
        ErrorCode.AMBIGUOUS_MESSAGE,
        f"The id {quote_text(request_id)} was used by {format_list(by_author)}. "
        "Nothing was deleted.",
        hint="Name the local sender or recipient of one, with --as.",
    )


def _is_in_use(runtime: Runtime, message: MessageRecord) -> bool:
    """Return whether another node has yet to acknowledge `message`, or a collector holds it."""
    return bool(message.pending_item) or runtime.engine.is_leased(message)


def _check_deletable(runtime: Runtime, request_id: str, message: MessageRecord) -> None:
    if not message.is_finished or message.unread_kind == UnreadKind.REQUEST:
        recipient = message.envelope.recipient
        address = runtime.engine.get_address(message.destination_node_id, recipient)
        reason, hint = f"{address} has not finished with it", "Wait for it, or cancel it first."
    elif message.pending_item:
        name = runtime.engine.get_node_name(message.source_node_id or message.destination_node_id)
        reason, hint = f"{name} has yet to learn how it ended", f"Try again once {name} is online."
    elif _is_in_use(runtime, message):
        reason, hint = "its sender is collecting the answer", "Try again."
    else:
        return
    cause = f"Nothing was deleted, because {quote_text(request_id)} is still needed: {reason}."
    raise ConduitError(ErrorCode.NOT_FINISHED, cause, hint=hint)


def _list_other_holders(runtime: Runtime, records: list[MessageRecord]) -> list[str]:
    """Return the names of the other nodes and the bridged systems that may have a copy."""
    names = set()
    for message in records:
        envelope = message.envelope
        if node_id := message.source_node_id or (
            message.transmitted and message.destination_node_id
        ):
            names.add(runtime.engine.get_node_name(node_id))
        if not envelope.room:
            names |= {name.partition("@")[2] for name in (envelope.sender, envelope.recipient)}
    return sorted(names - {""})


async def _erase_remains(
    runtime: Runtime, garbage: retention.Garbage, request_ids: list[str]
) -> None:
    await _scrub_database(runtime, garbage)
    await remove_garbage(runtime, garbage)
    await asyncio.to_thread(_erase_derived_files, runtime.home, request_ids)
    while not runtime.storage.truncate_wal():
        await asyncio.sleep(_READER_POLL_SECONDS)


def _erase_derived_files(home: Home, request_ids: list[str]) -> None:
    """Erase the handlers' stderr, and the copies of long messages that were saved for a model."""
    erase_request_logs(home, request_ids)
    for path in Path(home.results).glob("*"):
        with suppress(FileNotFoundError):
            content = path.read_bytes()
            if any(request_id.encode() in content for request_id in request_ids):
                path.unlink()


async def _scrub_database(runtime: Runtime, garbage: retention.Garbage) -> None:
    """Work in slices, between which the node serves its other clients."""
    deadline = time.monotonic() + _SLICE_SECONDS
    for _ in retention.scrub_database(runtime.storage, garbage):
        if time.monotonic() >= deadline:
            await runtime.wait_for_commit()
            deadline = time.monotonic() + _SLICE_SECONDS
