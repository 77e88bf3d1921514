"""Reading the rows of a view into memory: all of them, or by index, key or value."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.detach import compact_dictionaries, trim_buffers
from mldpfs.arrow.hashing import Indices
from mldpfs.errors import InvalidArgument
from mldpfs.runtime.pools import POOL_SIZES, map_with_prefetch
from mldpfs.spec.refs import Ref
from mldpfs.store.base import split_large_reads
from mldpfs.table.index.key_conversion import KeyOutOfRange, convert_key
from mldpfs.table.index.runs import IndexReader
from mldpfs.table.query.view import View


def iter_batches(view: View, check_access: Callable[[], object]) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `view` in stored order, and call `check_access` before each block."""
    for block in view.scan(max_pending=POOL_SIZES["blocks"]):
        check_access()
        yield from block.to_batches()


def read_all_rows(view: View, check_access: Callable[[], object]) -> pa.Table:
    """Return the rows of `view` in stored order, and call `check_access` before each block."""

    def read_block(block: int) -> pa.Table:
        check_access()
        stored = view.read_stored_block(block)
        return trim_buffers(view.table.read_packed_cells(stored, view.get_block_range(block), view.whole_packs))

    # The dictionaries of all blocks are compacted together, so that categories keep their order.
    blocks = map_with_prefetch("blocks", read_block, view.list_blocks(), POOL_SIZES["blocks"])
    batches = (batch for block in blocks for batch in block.to_batches())
    return compact_dictionaries(pa.Table.from_batches(batches, view.schema))


def read_rows_at(view: View, indices: Sequence[int], ref: Ref) -> pa.Table:
    """Validate `indices`, and return those rows of `view`. `ref` serves error messages."""
    index_array = np.asarray(indices)
    if index_array.ndim != 1 or (len(index_array) and index_array.dtype.kind not in "iu"):
        raise InvalidArgument(
            f"`indices` must be a 1-D sequence of integers, got dtype {index_array.dtype} and shape {index_array.shape}"
        )
    if len(index_array) and not -len(view) <= int(index_array.min()) <= int(index_array.max()) < len(view):
        raise IndexError(f"{ref} has {len(view):,} rows, so there is no row {max(index_array.tolist(), key=abs)}")
    return view.take_rows(view.to_row_indices(index_array.astype(np.int64) % max(len(view), 1)))


def read_row_with_key(view: View, key_index: IndexReader, key: Any) -> dict[str, Any] | None:
    """Return the row of `view` that has `key` as Python values, or None if there is none."""
    manifest = view.table.manifest
    try:
        entries = key_index.find_entries([convert_key(key, manifest.schema.field(manifest.key))])
    except KeyOutOfRange:
        return None
    if entries is None or not view.contains_row(row_index := entries["row"][0].as_py()):
        return None
    row: dict[str, Any] = _read_lookup_result(view, np.array([row_index]), manifest.key).to_pylist()[0]
    return row


def read_rows_with_values(view: View, column: str, values: Any, columns: Sequence[str] | None) -> pa.Table:
    """Return `columns` of the rows of `view` in which `column` has one of `values`: a scalar, a list or an array."""
    from mldpfs.table.query.find import find_rows

    selected = view.select(columns, None, None)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        values = values.to_pylist()
    elif hasattr(values, "tolist"):  # NumPy, pandas and PyTorch
        values = values.tolist()
    row_indices = find_rows(view, column, values if isinstance(values, list | tuple | set | range) else [values])
    return _read_lookup_result(selected, row_indices, column)


def _read_lookup_result(view: View, row_indices: Indices, lookup_column: str | None) -> pa.Table:
    """Read the rows that a lookup on `lookup_column` has found.

    A single row in a single segment is read as four parallel ranges, which makes five requests with the index read.
    """
    table = view.table
    groups, index_runs = (
        {table.reader_by_column[column] for column in view.columns},
        table.manifest.indexes.get(lookup_column or "", ()),
    )
    is_single_segment = (
        len(row_indices) == len(groups) == len(index_runs) == 1
        and view.selection is None
        and not table.manifest.packed_columns
    )
    with split_large_reads() if is_single_segment else nullcontext():
        return view.take_rows(row_indices)
