"""Pruning finished messages, while keeping what detects a duplicate of one."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from conduit.model.message import ErrorInfo, MessageRecord
from conduit.model.rooms import get_text
from conduit.store import search_index
from conduit.store.payload_log import REFERENCE_PREFIX
from conduit.store.scrubbing import scrub_rows
from conduit.store.storage import SqliteStorage

_PAGE_SIZE = 200
_ERASED_ERROR_TEXT = "Its details were deleted from this node."


class Garbage(Struct):
    """What deleted messages left behind. Remove it once the deletion is committed."""

    payload_references: list[bytes] = []
    directory_names: list[str] = []
    erased_row_ids: list[int] = []  # Their index entries and stale copies remain.
    edited_row_ids: list[int] = []  # They quoted an erased message, as their stale copies still do.


def prune_page(storage: SqliteStorage, cutoff: float, after: int, garbage: Garbage) -> int | None:
    """Prune what is due among the next rows past `after`, and return the row id to continue from.

    `cutoff` is in retention time. The result is None once no row is left.
    """
    storage.apply_commit_log()
    # Each page scans a bounded range of rows, whether or not any is due.
    rows = storage.read(
        "SELECT row_id, updated_at <= ? AND params IS NOT NULL AND unread_kind = 0 "
        "FROM messages WHERE row_id > ? ORDER BY row_id LIMIT ?",
        (cutoff, after, 10 * _PAGE_SIZE),
    )
    due_row_ids = [row_id for row_id, is_due in rows if is_due][:_PAGE_SIZE]
    for row_id in due_row_ids:
        if (message := storage.get_message(row_id)) and is_prunable(message):
            delete_message(storage, message, garbage, retain_id=message.envelope.retain_id)
            search_index.delete_document(storage, row_id)
    if len(due_row_ids) == _PAGE_SIZE:
        return int(due_row_ids[-1])
    return int(rows[-1][0]) if rows else None


def is_prunable(message: MessageRecord) -> bool:
    """Return whether no agent and no other node can still need `message`."""
    return message.is_finished and not (message.pending_item or message.unread_kind)


def delete_message(
    storage: SqliteStorage, message: MessageRecord, garbage: Garbage, *, retain_id: bool
) -> None:
    """Delete a prunable message. With `retain_id`, its row stays, with no content."""
    storage.apply_commit_log()
    for column in ("params", "result"):
        stored = storage.load_stored_payload(message, column)
        if stored.startswith(REFERENCE_PREFIX):
            garbage.payload_references.append(stored)
    attachment_sets = (message.envelope.attachments, message.reply_attachments)
    garbage.directory_names += [files.directory_name for files in attachment_sets if files]
    retained = None
    if retain_id:
        envelope = replace(message.envelope, attachments=None, extra=None)
        retained = replace(message, envelope=envelope, reply_attachments=None)
    storage.delete_content(message, retained)


def erase_message(storage: SqliteStorage, message: MessageRecord, garbage: Garbage) -> None:
    """Delete all that a prunable message says, including its error's text. Its id stays."""
    if message.envelope.is_post and not message.is_pruned:
        _erase_excerpts(storage, message, garbage)
    question = message.envelope.question
    erased = replace(
        message,
        envelope=replace(message.envelope, question=question and replace(question, choices=[])),
        error=message.error and ErrorInfo(message.error.code, _ERASED_ERROR_TEXT),
        bridge_state="",
    )
    delete_message(storage, erased, garbage, retain_id=True)
    garbage.erased_row_ids.append(message.row_id)


def scrub_database(storage: SqliteStorage, garbage: Garbage) -> Iterator[None]:
    """Overwrite what remains of erased messages in the database. Yield when a commit is safe."""
    storage.apply_commit_log()
    yield from search_index.erase_documents(storage, garbage.erased_row_ids)
    yield from scrub_rows(storage, "messages", garbage.erased_row_ids + garbage.edited_row_ids)


def _erase_excerpts(storage: SqliteStorage, post: MessageRecord, garbage: Garbage) -> None:
    """Remove `post` from the summaries of missed posts that later mentions carry."""
    header, text = post.envelope.room, get_text(storage.get_params(post))
    assert header
    for copy in list(storage.iter_thread(post.envelope.recipient)):
        extra = copy.envelope.extra or {}
        missed = extra.get("missed", []) if copy.envelope.is_post else []
        kept = [p for p in missed if p["from"] != header.author or not text.startswith(p["text"])]
        if kept != missed:
            copy.envelope = replace(copy.envelope, extra=extra | {"missed": kept})
            storage.save_route(copy)
            garbage.edited_row_ids.append(copy.row_id)


def release_directories(storage: SqliteStorage, message: MessageRecord) -> None:
    """Let the files of `message` be deleted, although its record stays."""
    storage.write("DELETE FROM attachment_directories WHERE row_id = ?", (message.row_id,))


def list_directory_users(storage: SqliteStorage, directory_names: list[str]) -> list[str]:
    """Return the ids of the messages that refer to any of `directory_names`."""
    storage.apply_commit_log()
    query = "SELECT id FROM attachment_directories JOIN messages USING (row_id) WHERE name = ?"
    return sorted({id for name in directory_names for (id,) in storage.read(query, (name,))})


def is_directory_referenced(storage: SqliteStorage, directory_name: str) -> bool:
    query = "SELECT 1 FROM attachment_directories WHERE name = ? LIMIT 1"
    return bool(storage.read(query, (directory_name,)))


def list_referenced_directories(storage: SqliteStorage) -> set[str]:
    return {name for (name,) in storage.read("SELECT name FROM attachment_directories")}
