"""The distinct values of columns, in the default class order: sorted, then those that each append added, sorted."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import from_indices, to_numpy
from mldpfs.arrow.hashing import Hashes
from mldpfs.arrow.types import get_decoded_type, is_bytes, is_sortable, is_text
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Manifest
from mldpfs.table.query.view import View
from mldpfs.table.storage.group_reader import GroupReader, Segment

_SLICE_ROWS = 1 << 17  # a scan stops within this many rows of exceeding its limit


class SegmentRange(NamedTuple):
    """The rows `start` to `stop` of a table, which lie in one segment and one append."""

    append_index: int
    segment: Segment
    start: int
    stop: int

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for ranges that hold the same values in the same append, wherever they lie in their tables."""
        return self.append_index, self.segment.object, self.start - self.segment.start, self.stop - self.segment.start


def get_class_type(manifest: Manifest, column: str) -> pa.DataType | None:
    """Return the type of the classes of `column`, or None if it cannot have classes."""
    data_type = get_decoded_type(manifest.schema.field(column).type)
    if not is_sortable(data_type) or pa.types.is_floating(data_type) or column in manifest.packed_columns:
        return None
    return data_type


def list_ranges(manifest: Manifest, reader: GroupReader) -> Iterator[SegmentRange]:
    """Yield ranges that cover the rows of a column group, in order."""
    for append_index, (start, stop) in enumerate(pairwise([0, *manifest.appends, manifest.row_count])):
        for segment in reader.iter_segments(start, stop):
            yield SegmentRange(append_index, segment, max(start, segment.start), min(stop, segment.stop))


class _DistinctValues:
    """Accumulates distinct values, each with the first append that holds it."""

    def __init__(self, data_type: pa.DataType) -> None:
        self.data_type = data_type
        self._values = [pa.nulls(0, data_type)]
        self._append_indices = [np.zeros(0, np.int64)]
        self._pending_count = 0

    def add(self, values: pa.ChunkedArray, append_index: int, max_count: int) -> bool:
        """Add `values`. Return False once more than `max_count` are known to be distinct."""
        distinct = values.cast(self.data_type).unique().drop_null()
        if len(distinct) > max_count:
            return False
        self._values.append(distinct)
        self._append_indices.append(np.full(len(distinct), append_index))
        self._pending_count += len(distinct)
        if self._pending_count > max(len(self._values[0]), 1024):
            self._merge()
        return len(self._values[0]) <= max_count

    def sort(self) -> pa.Array:
        """Return the values by append, then by value."""
        import pyarrow.compute as pc

        self._merge()
        by_value = to_numpy(pc.sort_indices(self._values[0])).astype(np.int64)
        order = by_value[np.argsort(self._append_indices[0][by_value], kind="stable")]
        return self._values[0].take(from_indices(order))

    def _merge(self) -> None:
        import pyarrow.compute as pc

        values, append_indices = pa.concat_arrays(self._values), np.concatenate(self._append_indices)
        if len(values) > max(map(len, self._values)):
            distinct = values.unique()
            values, append_indices = distinct, append_indices[to_numpy(pc.index_in(distinct, values))]
        self._values, self._append_indices, self._pending_count = [values], [append_indices], 0


def collect_values(
    view: View, columns: Sequence[str], max_count: int, ranges: Iterable[SegmentRange] | None = None
) -> dict[str, pa.Array]:
    """Return the distinct non-null values in `view` of some columns of one group, in the default class order.

    A column with more than `max_count` values is omitted. `ranges` restricts the rows that are read.
    """
    if not columns:
        return {}
    table = view.table
    accumulators = {column: _DistinctValues(get_class_type(table.manifest, column)) for column in columns}

    def read(row_range: SegmentRange) -> tuple[int, pa.Table]:
        rows = table.read(row_range.start, row_range.stop, columns)
        if view.selection is not None:
            rows = rows.take(from_indices(np.flatnonzero(view.selection.mask(row_range.start, row_range.stop))))
        return row_range.append_index, rows

    ranges = list_ranges(table.manifest, table.reader_by_column[columns[0]]) if ranges is None else ranges
    for append_index, rows in map_with_prefetch("blocks", read, ranges, max_pending=2):
        for start in range(0, len(rows), _SLICE_ROWS):
            accumulators = {
                column: values
                for column, values in accumulators.items()
                if values.add(rows[column].slice(start, _SLICE_ROWS), append_index, max_count)
            }
        if not accumulators:
            break
    ordered = {column: values.sort() for column, values in accumulators.items()}
    return {column: values for column, values in ordered.items() if len(values) <= max_count}


def hash_classes(values: pa.Array) -> Hashes:
    """Return a one-way hash of each non-null value. It is odd, so it is never 0."""
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
    if not (is_text(values.type) or is_bytes(values.type) or pa.types.is_fixed_size_binary(values.type)):
        values = values.cast(pa.large_string())
    texts = values.cast(pa.large_binary()).to_pylist()
    digests = b"".join(blake2b(text, digest_size=8).digest() for text in texts)
    hashes: Hashes = np.frombuffer(digests, "<u8") | np.uint64(1)
    return hashes
