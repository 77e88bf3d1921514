"""Finding the rows in which two tables differ, without reading the segments that they share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import from_indices, to_numpy
from mldpfs.arrow.hashing import Hashes, Indices, derive_key, hash_indices
from mldpfs.arrow.intervals import Intervals
from mldpfs.arrow.types import get_decoded_type
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.table.index.key_lookup import ABSENT, encode_keys_as_text, find_first_indices
from mldpfs.table.query.view import View
from mldpfs.table.storage.group_reader import Segment
from mldpfs.table.storage.row_hashes import hash_rows
from mldpfs.table.storage.table import Table

RowRange = tuple[int, int]
_NO_ROWS: Indices = np.zeros(0, np.int64)


class RowChanges(NamedTuple):
    """The keys of differing rows.

    Without a key, `added` holds view indices in the new table, and `removed` holds view indices in the old one.
    """

    added: pa.Array
    removed: pa.Array
    changed: pa.Array


class _Matches(NamedTuple):
    """Sorted ranges of new rows, each with the shift that gives the same rows' indices in the old table."""

    ranges: Intervals
    shifts: Indices

    def clamp(self, start: int, stop: int) -> "_Matches":
        """Return the matches for the new rows `start` to `stop`."""
        ranges, first = self.ranges.clamp(start, stop), self.ranges.stops.searchsorted(start, "right")
        return _Matches(ranges, self.shifts[first : first + len(ranges.starts)])


def diff_rows(old: Table, new: Table, key: str | None) -> RowChanges:
    """Compare the columns that both tables have. Without `key`, values identify a row, so none counts as changed."""
    old_view, new_view = View.from_table(old), View.from_table(new)
    common_columns = [name for name in new.reader_by_column if name in old.reader_by_column]
    identity_columns = [key] if key else common_columns
    shared, old_ranges, new_ranges = _match_shared_ranges(old_view, new_view, identity_columns)
    old_rows, old_ids = _read_identities(old_view, new, old_ranges, key, identity_columns)
    new_rows, new_ids = _read_identities(new_view, old, new_ranges, key, identity_columns)
    key_type = new_ids.type
    old_indices = (
        find_first_indices(*_align_key_types(new_ids, old_ids)) if len(old_ids) else np.full(len(new_ids), ABSENT)
    )
    is_matched, is_retained = old_indices != ABSENT, np.zeros(len(old_rows), np.bool_)
    is_retained[old_indices[is_matched]] = True
    if key is None:
        return RowChanges(
            _to_view_indices(new_view, new_rows[~is_matched]),
            _to_view_indices(old_view, old_rows[~is_retained]),
            from_indices(_NO_ROWS),
        )
    matches = _build_matches(shared, new_rows[is_matched], old_rows[old_indices[is_matched]])
    columns_by_groups = defaultdict(list)
    for column in common_columns:
        if column != key:
            columns_by_groups[old.reader_by_column[column], new.reader_by_column[column]].append(column)
    changed = [
        rows for columns in columns_by_groups.values() for rows in _iter_changed_rows(old, new_view, columns, matches)
    ]
    return RowChanges(
        new_ids.take(from_indices(np.flatnonzero(~is_matched))).combine_chunks(),
        old_ids.take(from_indices(np.flatnonzero(~is_retained))).combine_chunks(),
        new.take(np.unique(np.concatenate([_NO_ROWS, *changed])), [key])[0].cast(key_type).combine_chunks(),
    )


def _iter_signed_ranges(view: View, columns: Sequence[str]) -> Iterator[tuple[object, RowRange]]:
    """Yield ranges that lie within one segment of each group, each after a signature that equal ranges share."""
    if not columns:
        if view.table.manifest.row_count:
            yield object(), (0, view.table.manifest.row_count)
        return
    readers = list(dict.fromkeys(view.table.reader_by_column[column] for column in columns))
    boundaries = np.unique(np.concatenate([reader.read_segment_starts() for reader in readers]))
    for start, stop in pairwise(boundaries.tolist()):
        segments = (reader.find_segment(start) for reader in readers)
        selected = view.selection and np.packbits(view.selection.mask(start, stop)).tobytes()
        locations = [(segment.object.digest, start - segment.start) for segment in segments]
        yield (stop - start, selected, *locations), (start, stop)


def _match_shared_ranges(
    old_view: View, new_view: View, columns: Sequence[str]
) -> tuple[list[tuple[int, int, int]], list[RowRange], list[RowRange]]:
    """Return the (start, stop, shift) of the ranges in both views, then the other old ranges and the other new ones."""
    unmatched: dict[object, list[RowRange]] = defaultdict(list)
    for signature, row_range in _iter_signed_ranges(old_view, columns):
        unmatched[signature].append(row_range)
    shared, new_ranges = [], []
    for signature, row_range in _iter_signed_ranges(new_view, columns):
        if unmatched.get(signature):
            shared.append((*row_range, unmatched[signature].pop(0)[0] - row_range[0]))
        else:
            new_ranges.append(row_range)
    return shared, sorted(row_range for row_ranges in unmatched.values() for row_range in row_ranges), new_ranges


def _read_identities(
    view: View, other: Table, row_ranges: list[RowRange], key: str | None, columns: Sequence[str]
) -> tuple[Indices, pa.ChunkedArray]:
    """Return the indices of the rows of `view` in `row_ranges`, and a distinct identity for each."""

    def read(row_range: RowRange) -> tuple[Indices, pa.ChunkedArray]:
        row_indices = np.arange(*row_range)
        if view.selection is not None:
            row_indices = row_indices[view.selection.mask(*row_range)]
        if key is None:
            hashes = _hash_row_values(view.table, other, row_indices, columns)
            return row_indices, pa.chunked_array([from_indices(hashes.view(np.int64))])
        return row_indices, view.table.take(row_indices, [key])[0].cast(data_type)

    data_type = get_decoded_type(view.schema.field(key).type) if key else pa.int64()
    results = list(map_with_prefetch("blocks", read, row_ranges, max_pending=8))
    row_indices = np.concatenate([_NO_ROWS, *(row_indices for row_indices, _ in results)])
    values = pa.chunked_array([chunk for _, values in results for chunk in values.chunks], data_type)
    return row_indices, values if key else _make_hashes_distinct(to_numpy(values))


def _make_hashes_distinct(hashes: Indices) -> pa.ChunkedArray:
    """Mix each hash with the count of equal hashes before it, so that equal rows match one by one."""
    order = np.argsort(hashes, kind="stable")
    occurrences = np.empty(len(hashes), np.int64)
    occurrences[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    return pa.chunked_array([from_indices(hashes ^ hash_indices(occurrences, 1).view(np.int64))])


def _align_key_types(*keys: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """Return `keys` with one type. Different types are compared as text: 7 matches "7", but not "007"."""
    if len({column.type for column in keys}) == 1:
        return list(keys)
    return [encode_keys_as_text(column) for column in keys]


def _build_matches(shared: list[tuple[int, int, int]], new_rows: Indices, old_rows: Indices) -> _Matches:
    """Combine the `shared` ranges and the pairs of matched row indices into sorted ranges."""
    shifts = old_rows - new_rows
    first_indices = np.flatnonzero((np.diff(new_rows, prepend=-2) != 1) | (np.diff(shifts, prepend=0) != 0))
    lengths = np.diff(first_indices, append=len(new_rows))
    ranges = np.stack([new_rows[first_indices], new_rows[first_indices] + lengths, shifts[first_indices]], axis=1)
    ranges = np.concatenate([ranges, np.array(shared, np.int64).reshape(-1, 3)])
    starts, stops, shifts = np.ascontiguousarray(ranges[np.argsort(ranges[:, 0])].T)
    return _Matches(Intervals(starts, stops), shifts)


def _iter_changed_rows(old: Table, new_view: View, columns: list[str], matches: _Matches) -> Iterator[Indices]:
    """Yield the indices of matched new rows that differ in `columns`, which lie in one group of each table."""

    def compare(segment: Segment) -> Indices:
        ranges, shifts = matches.clamp(segment.start, segment.stop)
        if not len(shifts):
            return _NO_ROWS
        old_segment = old.reader_by_column[columns[0]].find_segment(int(ranges.starts[0] + shifts[0]))
        if old_segment.object.digest == segment.object.digest and (shifts == old_segment.start - segment.start).all():
            return _NO_ROWS
        new_rows = ranges.to_indices()
        old_rows = new_rows + np.repeat(shifts, ranges.stops - ranges.starts)
        if new_view.selection is not None:
            selected = new_view.selection.mask(segment.start, segment.stop)[new_rows - segment.start]
            new_rows, old_rows = new_rows[selected], old_rows[selected]
        new_values = _take_comparable(new_view.table, old, new_rows, columns)
        old_values = _take_comparable(old, new_view.table, old_rows, columns)
        unequal = [column for column in columns if not new_values[column].equals(old_values[column])]
        return new_rows.compress(hash_rows(new_values, unequal) != hash_rows(old_values, unequal))

    return map_with_prefetch(
        "blocks", compare, new_view.table.reader_by_column[columns[0]].iter_segments(), max_pending=8
    )


def _take_comparable(table: Table, other: Table, row_indices: Indices, columns: Sequence[str]) -> pa.Table:
    """Return rows for comparison with `other`. A column that both tables pack is represented by its digests."""
    stored = table.take(row_indices, columns)
    for column in set(columns).intersection(table.manifest.packed_columns).difference(other.manifest.packed_columns):
        materialized = table.materialize(stored.select([column]), (0, table.manifest.row_count))
        stored = stored.set_column(columns.index(column), column, materialized[0])
    return stored


def _hash_row_values(table: Table, other: Table, row_indices: Indices, columns: Sequence[str]) -> Hashes:
    """Return a hash of `columns` for each row. With no columns, it depends on the table's column names."""
    if not columns:
        return np.full(len(row_indices), derive_key(*table.reader_by_column), np.uint64)
    return hash_rows(_take_comparable(table, other, row_indices, columns), columns)


def _to_view_indices(view: View, indices: Indices) -> pa.Array:
    """Convert sorted row indices to view indices."""
    if view.selection is not None and len(indices):
        indices = np.flatnonzero(view.selection.mask(0, view.table.manifest.row_count)).searchsorted(indices)
    return from_indices(indices)
