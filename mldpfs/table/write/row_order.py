"""The order in which rows are stored."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from mldpfs.arrow.external_sort import ExternalSorter
from mldpfs.errors import InvalidArgument
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.table.index.runs import check_sortable_column
from mldpfs.table.storage.row_hashes import hash_rows
from mldpfs.table.write.hash_sort import sort_by_hash

_HASH_COLUMN = "\0hash"


def apply_row_order(
    tables: Iterable[pa.Table],
    sort_by: str | Sequence[str] | None = None,
    hash_order: bool = False,
    key: str | None = None,
) -> Iterable[pa.Table]:
    """Return the rows sorted by `sort_by`, or by a hash of `key` (without one, of the whole row), or unchanged."""
    if sort_by and hash_order:
        raise InvalidArgument("`sort_by=` and `hash_order=True` cannot be combined: choose one")
    if hash_order:
        hashed = map_with_prefetch("blocks", partial(_append_hashes, key), tables, max_pending=4)
        return (rows.drop_columns(_HASH_COLUMN) for rows in sort_by_hash(hashed))
    return _sort_rows(tables, [sort_by] if isinstance(sort_by, str) else sort_by) if sort_by else tables


def _append_hashes(key: str | None, rows: pa.Table) -> pa.Table:
    return rows.append_column(_HASH_COLUMN, pa.array(hash_rows(rows, [key] if key else rows.column_names, "order")))


def _sort_rows(tables: Iterable[pa.Table], columns: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the rows sorted by `columns`, spilling to disk if they are large."""
    sorter = ExternalSorter(columns)
    for rows in tables:
        for column in columns:
            check_sortable_column(rows.schema, column, "sort by")
        sorter.add(rows)
    yield from sorter.iter_sorted()
