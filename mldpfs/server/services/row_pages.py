"""Selecting and reading a page of rows within the size limits, and converting it to Python values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.hashing import Indices
from mldpfs.errors import InvalidArgument
from mldpfs.server.limits import MAX_PAGE_BYTES, MAX_PAGE_VALUES, RequestTooLarge
from mldpfs.spec.packs import ExtentArrays
from mldpfs.table.index.key_conversion import KeyText, convert_keys
from mldpfs.table.index.key_lookup import get_key_column, lookup_row_indices
from mldpfs.table.query.view import View

_BLOCKS_PER_READ = 8


def find_rows_by_key(view: View, keys: Sequence[str]) -> Indices:
    """Return the row indices of `keys` in order, omitting keys that are not in the view."""
    row_indices = lookup_row_indices(view.table, _parse_keys(view, keys))
    return np.array([index for index in row_indices.tolist() if index >= 0 and view.contains_row(index)], np.int64)


def build_key_range_filter(view: View, start: str | None, stop: str | None) -> str | None:
    """Return SQL for `start <= key < stop`, or None if neither bound is given."""
    bounds = {operator: bound for operator, bound in ((">=", start), ("<", stop)) if bound is not None}
    if not bounds:
        return None
    _parse_keys(view, list(bounds.values()))  # raises InvalidArgument for a bound of the wrong type
    column = _quote_sql(get_key_column(view.table), '"')
    return " AND ".join(f"{column} {operator} " + _quote_sql(bound, "'") for operator, bound in bounds.items())


def _quote_sql(text: str, quote: str) -> str:
    return quote + text.replace(quote, 2 * quote) + quote


def _parse_keys(view: View, keys: Sequence[str]) -> pa.Array:
    return convert_keys([KeyText(key) for key in keys], view.table.manifest.schema.field(get_key_column(view.table)))


def read_page(view: View, row_indices: Indices) -> pa.Table:
    """Return the materialized rows. Raise RequestTooLarge soon after the size limit, before any pack is read."""
    packed_columns = [name for name in view.columns if name in view.table.manifest.packed_columns]
    tables = []
    size_bytes = 0
    for batch_indices in split_into_reads(view, row_indices):
        table = view.table.take(batch_indices, view.columns)
        tables.append(table)
        size_bytes += table.nbytes + sum(int(get_packed_sizes(table[name]).sum()) for name in packed_columns)
        if size_bytes > MAX_PAGE_BYTES:
            raise RequestTooLarge(
                f"these rows exceed the page limit of {MAX_PAGE_BYTES >> 20} MiB: "
                "lower `limit`, choose `columns`, or request large values from /cells"
            )
    row_range = (int(row_indices.min()), int(row_indices.max()) + 1) if len(row_indices) else (0, 0)
    return view.table.materialize(pa.concat_tables(tables), row_range)


def split_into_reads(view: View, row_indices: Indices) -> list[Indices]:
    """Split `row_indices` into slices of at most a few blocks' worth of bytes, even if rows are repeated."""
    block_indices = view.table.block_starts.searchsorted(row_indices, "right")
    boundaries = np.flatnonzero((np.diff(block_indices) != 0) | (np.diff(row_indices) <= 0)) + 1
    return np.split(row_indices, boundaries[_BLOCKS_PER_READ - 1 :: _BLOCKS_PER_READ])


def get_packed_sizes(cells: pa.Array | pa.ChunkedArray) -> Indices:
    """Return the size in bytes of each cell of a packed column."""
    return ExtentArrays(combine_chunks(cells)).compute_cell_sizes() if len(cells) else np.zeros(0, np.int64)


def convert_to_records(page: pa.Table) -> list[dict[str, Any]]:
    """Return one dict per row. Raise RequestTooLarge if the page has too many values for JSON."""
    check_value_count(sum(_count_values(chunk) for column in page.columns for chunk in column.chunks))
    columns = [convert_to_python(column) for column in page.columns]
    return [dict(zip(page.column_names, row)) for row in zip(*columns)]


def check_value_count(value_count: int) -> None:
    if value_count > MAX_PAGE_VALUES:
        raise RequestTooLarge(
            f"these rows have {value_count:,} values, but a JSON page has at most {MAX_PAGE_VALUES:,}: "
            "lower `limit`, choose `columns`, or use format=arrow"
        )


def convert_to_python(values: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Return Python values. Arrow formats times as text, because Python's lack nanoseconds and years past 9999."""
    is_time = pa.types.is_timestamp(values.type) or pa.types.is_date(values.type) or pa.types.is_time(values.type)
    try:
        python_values: list[Any] = (values.cast(pa.string()) if is_time else values).to_pylist()
    except (OverflowError, ValueError) as error:
        raise InvalidArgument(f"a {values.type} value cannot be encoded as JSON ({error}): use format=arrow") from error
    return python_values


def _count_values(values: pa.Array) -> int:
    """Return the number of values, including those nested in lists, maps and structs."""
    if isinstance(values, pa.ExtensionArray):
        return _count_values(values.storage)
    if isinstance(values, pa.StructArray):
        return sum(map(_count_values, values.flatten()))
    if isinstance(values, pa.MapArray):
        return len(values) + _count_values(values.values)
    if hasattr(values, "value_lengths"):  # any list type
        return len(values) + _count_values(values.flatten())
    return len(values)
