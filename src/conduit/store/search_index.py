"""The full-text index, which narrows a search to the messages that may match.

The FTS5 table `search_index` maps trigrams to messages. It covers the rows up to a watermark, and a
search scans the rest, so its results never depend on how far indexing has got. `search_pending`
lists the covered rows whose entry may be incomplete: the outcome is still open, or the text is too
large. Sending writes to neither table.

A message whose outcome is still open is indexed under its negated row id, and again under its row
id once that is final. Replacing the first document would leave trigrams that no deletion reaches.
"""

import sqlite3
from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from conduit.limits import KIB
from conduit.protocol.storage import RecordKind
from conduit.store.database import Database
from conduit.store.scrubbing import scrub_rows

MAX_BATCH_LENGTH = 24 * KIB  # Indexing this many characters takes about 10 ms.
_MAX_QUERY_TRIGRAMS = 48
_MERGE_PAGE_COUNT = 64
_HAS_SECURE_DELETE = sqlite3.sqlite_version_info >= (3, 44)
_WATERMARK_KEY = "search_watermark"
_DELETION_COUNT_KEY = "search_deletions"

HAS_FINAL_OUTCOME = (
    "state IN ('answered', 'failed', 'expired', 'cancelled') "
    "AND json_extract(progress, '$[1].code') IS NOT 'unconfirmed'"
)
WATERMARK = (
    "ifnull((SELECT CAST(value AS INTEGER) FROM records "
    f"WHERE kind = '{RecordKind.COUNTER}' AND key = '{_WATERMARK_KEY}'), 0)"
)


class SearchDocument(Struct):
    """The distinct words of one message. `words` is None if they exceed `MAX_BATCH_LENGTH`."""

    row_id: int
    words: str | None
    is_final: bool

    @property
    def document_id(self) -> int:
        return self.row_id if self.is_final else -self.row_id


def create_document(row_id: int, text: str, is_final: bool) -> SearchDocument:
    words = " ".join(set(text.split(" ")))
    return SearchDocument(row_id, words if len(words) <= MAX_BATCH_LENGTH else None, is_final)


def build_match_expression(terms: Sequence[str], node_names: Collection[str]) -> str:
    """Return an FTS5 query that every match satisfies, or "" if `terms` have no usable trigram.

    Node names can change, so they are not indexed, and a word that may be part of one is omitted.
    """
    words = [word for term in terms for word in term.replace("@", " ").split()]
    trigrams = dict.fromkeys(
        word[index : index + 3]
        for word in words
        if not any(word in name for name in node_names)
        for index in range(len(word) - 2)
    )
    quoted = ['"' + trigram.replace('"', '""') + '"' for trigram in trigrams]
    return " AND ".join(quoted[:_MAX_QUERY_TRIGRAMS])


def select_candidates(expression_parameter: str) -> str:
    """Return SQL for the rows that may match the result of `build_match_expression`."""
    return (
        f"SELECT abs(rowid) FROM search_index WHERE search_index MATCH {expression_parameter} "
        "UNION ALL SELECT row_id FROM search_pending CROSS JOIN messages USING (row_id) "
        "WHERE is_oversize OR result IS NOT NULL OR json_extract(progress, '$[1]') IS NOT NULL "
        f"UNION ALL SELECT row_id FROM messages WHERE row_id > {WATERMARK}"
    )


def get_watermark(storage: Database) -> int:
    """Return the highest row id that has been indexed, or 0 if indexing has never run."""
    return int(storage.get_record(RecordKind.COUNTER, _WATERMARK_KEY) or 0)


def add_documents(storage: Database, documents: Sequence[SearchDocument]) -> None:
    """Index `documents`, which `HistoryReader.list_unindexed` returned."""
    watermark = max(get_watermark(storage), *(document.row_id for document in documents))
    storage.put_record(RecordKind.COUNTER, _WATERMARK_KEY, b"%d" % watermark)
    # FTS5 starts a new segment whenever a rowid is lower than the one before.
    for document in sorted(documents, key=lambda document: document.document_id):
        row_id, is_oversize = document.row_id, document.words is None
        storage.write("DELETE FROM search_pending WHERE row_id = ?", (row_id,))
        query = "SELECT 1 FROM messages WHERE row_id = ? AND params IS NOT NULL"
        if not storage.read(query, (row_id,)):
            continue  # It was deleted after the document was read.
        statement = "REPLACE INTO search_index (rowid, words) VALUES (?, ?)"
        storage.write(statement, (document.document_id, document.words))
        if is_oversize or not document.is_final:
            storage.write("INSERT INTO search_pending VALUES (?, ?)", (row_id, is_oversize))


def delete_document(storage: Database, row_id: int) -> None:
    """Remove a message from the index. Its trigrams stay on disk until `purge_deleted` has run."""
    if row_id > get_watermark(storage):
        return
    _delete_entries(storage, row_id)
    storage.put_record(
        RecordKind.COUNTER, _DELETION_COUNT_KEY, b"%d" % (count_deletions(storage) + 1)
    )


def erase_documents(storage: Database, row_ids: Sequence[int]) -> Iterator[None]:
    """Remove messages from the index, trigrams included. Yield whenever a commit is safe.

    That takes over 10 ms for each. Before SQLite 3.44, `purge_deleted` must run afterwards.
    """
    watermark = get_watermark(storage)
    row_ids = [row_id for row_id in row_ids if row_id <= watermark]
    configure = "INSERT INTO search_index (search_index, rank) VALUES ('secure-delete', ?)"
    for row_id in row_ids:
        if _HAS_SECURE_DELETE:
            storage.write(configure, (1,))
            _delete_entries(storage, row_id)
            storage.write(configure, (0,))
        else:
            delete_document(storage, row_id)
        yield
    yield from scrub_rows(storage, "search_index_content", [*(id, -id) for id in row_ids])


def _delete_entries(storage: Database, row_id: int) -> None:
    storage.write("DELETE FROM search_index WHERE rowid IN (-?1, ?1)", (row_id,))
    storage.write("DELETE FROM search_pending WHERE row_id = ?", (row_id,))


def count_deletions(storage: Database) -> int:
    """Return the number of deleted documents that have not been purged."""
    return int(storage.get_record(RecordKind.COUNTER, _DELETION_COUNT_KEY) or 0)


def purge_deleted(storage: Database) -> Iterator[None]:
    """Merge the index into one segment, which erases deleted trigrams. Yield after each slice.

    For the many messages that pruning deletes, this is cheaper than `erase_documents`.
    """
    while deletion_count := count_deletions(storage):
        # A negative count starts a merge of all segments, and a positive one continues it.
        has_progressed = _merge_pages(storage, -_MERGE_PAGE_COUNT)
        while has_progressed:
            yield
            has_progressed = _merge_pages(storage, _MERGE_PAGE_COUNT)
        if count_deletions(storage) == deletion_count:
            storage.put_record(RecordKind.COUNTER, _DELETION_COUNT_KEY, None)


def _merge_pages(storage: Database, page_count: int) -> bool:
    """Return whether anything was merged. A merge with nothing to do counts as one change."""
    ((changes_before,),) = storage.read("SELECT total_changes()")
    storage.write(
        "INSERT INTO search_index (search_index, rank) VALUES ('merge', ?)", (page_count,)
    )
    return bool(storage.read("SELECT total_changes() - ? >= 2", (changes_before,))[0][0])
