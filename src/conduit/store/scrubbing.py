"""Overwriting the stale copies of erased rows, without rewriting the whole database.

`secure_delete` zeroes a row's own bytes and every freed page. But when SQLite rebalances a b-tree
it can leave a copy of a row in the unused middle of a page, as happens to a few rows in a thousand.
Such a page holds the row's neighbours, so rewriting those frees the page or fills it.
"""

from collections.abc import Iterable, Iterator

from conduit.store.database import Database
from conduit.store.row_codec import Row

_PAGE_COUNT = 4  # On each side. A rebalance involves three pages.
_FILLER = bytes(64)


def scrub_rows(database: Database, table: str, row_ids: Iterable[int]) -> Iterator[None]:
    """Rewrite the rows around `row_ids`, and yield after each range, when a commit is safe.

    The first column of `table` must be its rowid.
    """
    covered_id = None
    for row_id in sorted(row_ids):
        if covered_id is None or row_id > covered_id:
            covered_id = _rewrite_neighbours(database, table, row_id)
            yield


def _rewrite_neighbours(database: Database, table: str, row_id: int) -> int:
    """Return the highest row id that was far enough from the end of the rewritten range."""
    later_rows = _read_neighbours(database, f"{table} WHERE rowid > ? ORDER BY rowid", row_id)
    rows = _read_neighbours(database, f"{table} WHERE rowid <= ? ORDER BY rowid DESC", row_id)
    rows = rows[::-1] + later_rows
    if rows:
        column_count = len(rows[0])
        insert = f"INSERT INTO {table} VALUES ({', '.join('?' * column_count)})"
        fillers = [(row[0], *[0] * (column_count - 2), _FILLER) for row in rows]
        # A page that is not freed is filled to its end only by small rows.
        for replacement in (fillers, rows):
            bounds = (rows[0][0], rows[-1][0])
            database.write(f"DELETE FROM {table} WHERE rowid BETWEEN ? AND ?", bounds)
            for row in replacement:
                database.write(insert, row)
    return int(later_rows[len(later_rows) // 4][0]) if later_rows else row_id


def _read_neighbours(database: Database, source: str, row_id: int) -> list[Row]:
    """Return enough rows to span `_PAGE_COUNT` pages, and for their fillers to exceed one."""
    ((page_size,),) = database.read("PRAGMA page_size")
    limit = page_size // len(_FILLER)
    while True:
        rows = database.read(f"SELECT * FROM {source} LIMIT ?", (row_id, limit))
        byte_count = sum(len(v) for row in rows for v in row if isinstance(v, str | bytes))
        if len(rows) < limit or byte_count >= _PAGE_COUNT * page_size:
            return rows
        limit *= 2
