"""Detecting that the stored order of a table follows a column, as when it is sorted by class or time.

The result depends only on the view, never on the machine or on the columns read: it selects a stream's default order.
"""

import re
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, from_indices, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import get_decoded_type, is_sortable
from mldpfs.table.query.view import View
from mldpfs.table.storage.group_reader import GroupReader

MAX_FULLY_SHUFFLED_BLOCKS = 32  # up to here one window holds them all, and the shuffle is a full permutation
_MAX_COLUMNS = 256
_MAX_PAGES = 4  # of a group's statistics
_MAX_RANGES = 48
_MIN_RANGE_ROWS = 8  # two ranges of this many random values are disjoint once in 6,000 times
_MIN_SEGMENTS = 8  # the statistics of fewer are too coarse, so one segment is read as well
_MIN_DISJOINT_FRACTION = 0.1  # of the pairs of ranges
_TIME_NAME = re.compile(r"time(stamp)?(\b|_)|(\b|_)(date|ts)(\b|_)|_at$", re.IGNORECASE)


class _Bounds(NamedTuple):
    """The minimum and maximum of a column in a range of rows."""

    minimum: Any
    maximum: Any
    row_count: int


def find_clustered_column(view: View) -> str | None:
    """Return the first column whose values differ much more between the blocks of `view` than within them.

    An identifier does not count, and neither does any column of a view that one shuffle window covers.
    """
    if np.count_nonzero(view.block_row_counts) <= MAX_FULLY_SHUFFLED_BLOCKS:
        return None
    manifest = view.table.manifest
    fields = [
        field.with_type(get_decoded_type(field.type))
        for field in manifest.schema
        if field.name not in manifest.packed_columns and is_sortable(get_decoded_type(field.type))
    ][:_MAX_COLUMNS]
    for field in fields:
        if field.name == manifest.key and not _is_time(field):
            continue
        reader = view.table.reader_by_column[field.name]
        if _is_clustered(field, _read_segment_bounds(view, reader, field)):
            return str(field.name)
        has_few_segments = sum(page.entry_count for page in reader.group.pages) < _MIN_SEGMENTS
        if has_few_segments and _is_clustered(field, _compute_block_bounds(view, reader, field)):
            return str(field.name)
    return None


def describe_clustering(column: str) -> str:
    """Return the advice for a version that is clustered by `column`."""
    return (
        f"the rows are clustered by {column!r}, so a shuffled stream uses wide windows and each machine fetches more "
        "than its share: `mldpfs compact --hash-order` would save that traffic"
    )


def _is_clustered(field: pa.Field, bounds: list[_Bounds]) -> bool:
    """Return whether many of the `bounds` are disjoint, in a column that is not an identifier."""
    pairs = list(combinations(bounds, 2))
    disjoint_count = sum(first.maximum < second.minimum or second.maximum < first.minimum for first, second in pairs)
    if disjoint_count <= _MIN_DISJOINT_FRACTION * len(pairs):
        return False
    return _is_time(field) or pa.types.is_floating(field.type) or _has_repeated_values(field, bounds)


def _is_time(field: pa.Field) -> bool:
    return pa.types.is_temporal(field.type) or _TIME_NAME.search(field.name) is not None


def _has_repeated_values(field: pa.Field, bounds: list[_Bounds]) -> bool:
    """Return whether the `bounds` show that rows share values, which those of an identifier do not."""
    if pa.types.is_integer(field.type) and any(each.maximum - each.minimum + 1 < each.row_count for each in bounds):
        return True
    return len({value for each in bounds for value in (each.minimum, each.maximum)}) < 2 * len(bounds)


def _read_segment_bounds(view: View, reader: GroupReader, field: pa.Field) -> list[_Bounds]:
    """Return the recorded bounds of a sample of the segments."""
    page_count = len(reader.group.pages)
    bounds: list[_Bounds] = []
    for page_index in np.unique(np.linspace(0, page_count - 1, _MAX_PAGES).astype(np.int64)).tolist():
        entries, starts = reader.load_page(page_index)
        if entries.schema.field("min").type.get_field_index(field.name) < 0:
            continue
        sample = _sample_ranges(view, starts, _MAX_RANGES // min(page_count, _MAX_PAGES))
        minima, maxima = (
            _to_comparable(combine_chunks(entries[name]).field(field.name).take(from_indices(sample))).to_pylist()
            for name in ("min", "max")
        )
        nulls = to_numpy(combine_chunks(entries["nulls"]).field(field.name))
        bounds += map(_Bounds, minima, maxima, (np.diff(starts) - nulls)[sample].tolist())
    return list(filter(_is_informative, bounds))


def _compute_block_bounds(view: View, reader: GroupReader, field: pa.Field) -> list[_Bounds]:
    """Return the bounds of a sample of the blocks in the middle segment of a group."""
    import pyarrow.compute as pc

    table = view.table
    segment = reader.find_segment(table.manifest.row_count // 2)
    blocks_per_range = -(-2 * _MIN_RANGE_ROWS * len(view.block_row_counts) // table.manifest.row_count)
    starts = np.unique(table.block_starts[::blocks_per_range].clip(segment.start, segment.stop))
    bounds = []
    for index in _sample_ranges(view, starts, _MAX_RANGES).tolist():
        values = reader.load_segment(segment)[field.name][
            starts[index] - segment.start : starts[index + 1] - segment.start
        ]
        minimum, maximum = pc.min_max(_to_comparable(values.cast(field.type))).as_py().values()
        bounds.append(_Bounds(minimum, maximum, len(values) - values.null_count))
    return list(filter(_is_informative, bounds))


def _sample_ranges(view: View, starts: Indices, max_count: int) -> Indices:
    """Return the indices of up to `max_count` of the ranges between `starts` whose first block has rows of `view`.

    They come in adjacent pairs, where equal bounds reveal a repeated value.
    """
    blocks = view.table.block_starts.searchsorted(starts[:-1], "right") - 1
    candidates = np.flatnonzero(view.block_row_counts[blocks])
    if len(candidates) <= max_count:
        return candidates
    firsts = np.arange(max_count // 2) * (len(candidates) - 2) // (max_count // 2 - 1)
    return candidates[np.union1d(firsts, firsts + 1)]


def _is_informative(bounds: _Bounds) -> bool:
    return bounds.minimum is not None and bounds.maximum is not None and bounds.row_count >= _MIN_RANGE_ROWS


def _to_comparable(values: "pa.Array | pa.ChunkedArray") -> "pa.Array | pa.ChunkedArray":
    """Return dates and times as their stored integers, which Python can hold whatever their range and unit."""
    if pa.types.is_temporal(values.type):
        return values.cast(pa.int64() if values.type.bit_width == 64 else pa.int32())
    return values
