"""Indexes: a column's values, sorted, each with its row. An append adds a run, and small runs are merged."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import from_indices
from mldpfs.arrow.detach import copy_rows
from mldpfs.arrow.external_sort import ExternalSorter, merge_sorted_runs
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.intervals import Intervals
from mldpfs.arrow.types import get_decoded_type, is_sortable
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.runtime.pools import map_all
from mldpfs.spec.manifest import IndexRun, Manifest
from mldpfs.store.uploader import METADATA_RATIO, Uploader
from mldpfs.table.index.search import MAX_BISECTED_POINTS, IndexRunReader, IndexSegment, SortedValues
from mldpfs.table.storage.chunker import split_by_content
from mldpfs.table.storage.group_reader import Segment
from mldpfs.table.storage.group_writer import GroupWriter
from mldpfs.table.storage.row_sizes import compute_fingerprints, measure_row_sizes

T = TypeVar("T")

_SEGMENTS_PER_BLOCK = 8  # an index segment is smaller than a block, because a lookup needs only one entry
_MIN_RUN_SIZE_RATIO = 16  # an index run is at least this many times as long as all later ones
_MAX_CACHED_SEGMENTS = 256  # stay mapped for `find_row_index`, so that a lookup need not go to the disk cache


class SegmentMatches(NamedTuple):
    """The entries of one index segment that lie in the ranges `range_slice`: `starts[i]` to `stops[i]` for each."""

    segment: IndexSegment
    range_slice: slice
    starts: Indices
    stops: Indices

    def list_entry_indices(self) -> Indices:
        return Intervals(self.starts, self.stops).to_indices()


class IndexReader:
    """Searches all runs of one index. Threads may share it. `index/search.py` defines `lows` and `highs`."""

    def __init__(self, objects: ObjectReader, runs: Iterable[IndexRun]) -> None:
        self._objects = objects
        self._stored_runs = tuple(runs)
        self.runs = [IndexRunReader(objects, run) for run in self._stored_runs]
        self._load_cached_segment = lru_cache(_MAX_CACHED_SEGMENTS)(IndexRunReader.load_segment)

    def __reduce__(self) -> tuple[object, ...]:
        return IndexReader, (self._objects, self._stored_runs)

    def search(self, lows: Sequence[Any], highs: Sequence[Any], collect: Callable[[SegmentMatches], T]) -> list[T]:
        """Search the segments that can match in parallel, and return the result of `collect` for each."""

        def search_segment(candidate: tuple[IndexRunReader, Segment, slice]) -> T:
            run, segment, range_slice = candidate
            loaded = run.load_segment(segment)
            starts, stops = loaded.find_ranges(lows[range_slice], highs[range_slice])
            return collect(SegmentMatches(loaded, range_slice, starts, stops))

        return map_all("objects", search_segment, list(self._find_segments(lows, highs)))

    def measure_search(self, lows: Sequence[Any], highs: Sequence[Any]) -> int:
        """Return the stored bytes that a search for these ranges would read."""
        return sum(segment.object.size for _, segment, _ in self._find_segments(lows, highs))

    def find_row_indices(self, lows: Sequence[Any], highs: Sequence[Any]) -> Indices:
        """Return the indices of the rows whose value is in one of the ranges, in no order."""
        by_segment = self.search(
            lows, highs, lambda matches: matches.segment.get_row_indices(matches.list_entry_indices())
        )
        return np.concatenate([np.zeros(0, np.int64), *by_segment])

    def find_entries(self, values: Iterable[Any]) -> pa.Table | None:
        """Return the entries (`value`, `row`, ...) for the Python `values` in no order, or None if there are none."""

        def take_entries(matches: SegmentMatches) -> pa.Table:
            entry_indices = matches.list_entry_indices()
            entries = matches.segment.entries.take(from_indices(entry_indices))
            return entries.set_column(1, "row", from_indices(matches.segment.get_row_indices(entry_indices)))

        points = self._convert_points(sorted(set(values)))
        tables = [entries for entries in self.search(points, points, take_entries) if len(entries)]
        return pa.concat_tables(tables) if tables else None

    def find_row_index(self, value: Any) -> int | None:
        """Return the index of a row that has `value`, or None. Its segment stays loaded for the next lookup."""
        points = self._convert_points([value])
        for run, segment, _ in self._find_segments(points, points):
            loaded = self._load_cached_segment(run, segment)
            start, _ = loaded.find_range(points[0], None)
            if start < len(loaded.values) and loaded.values[start] == points[0]:
                return int(loaded.get_row_indices(start))
        return None

    def has_value_between(self, low: Any, high: Any) -> bool:
        """Return whether any value is at least `low` and less than `high`."""
        for run, segment, _ in self._find_segments([low], [high]):
            loaded = run.load_segment(segment)
            start, _ = loaded.find_range(low, None)
            if start < len(loaded.values) and loaded.values[start] < high:
                return True
        return False

    def scan(self) -> Iterator[pa.Table]:
        """Yield all entries, sorted by value."""
        return merge_sorted_runs([run.scan() for run in self.runs], ["value"])

    def _find_segments(
        self, lows: Sequence[Any], highs: Sequence[Any]
    ) -> Iterator[tuple[IndexRunReader, Segment, slice]]:
        return ((run, *candidate) for run in self.runs for candidate in run.find_segments(lows, highs))

    def _convert_points(self, values: list[Any]) -> Sequence[Any]:
        """Return sorted Python values as ranges. A few stay as they are, because `pyarrow.array` imports pandas."""
        data_type = self.runs[0].segment_bounds.data_type if self.runs else pa.null()
        if pa.types.is_null(data_type):
            return []
        if len(values) > MAX_BISECTED_POINTS or pa.types.is_temporal(data_type):
            return SortedValues(pa.array(values, data_type))
        return values


class IndexWriter:
    """Builds one index run from the rows of a table, in order. Nulls are omitted, but a key must have none."""

    def __init__(self, manifest: Manifest, column: str) -> None:
        self._manifest = manifest
        self._column = column
        self._is_key = column == manifest.key
        self._sorter = ExternalSorter(["value"])
        self._row_count = 0

    @staticmethod
    def list_source_columns(manifest: Manifest, column: str) -> list[str]:
        """Return the columns that the index of `column` stores.

        With sizes, a directory listing needs only the index.
        """
        return [column, "size"] if column == manifest.key and manifest.kind == "files" else [column]

    def add(self, rows: pa.Table, row_indices: Indices | None = None) -> None:
        """Add the next `rows` of the table, or the rows at `row_indices`."""
        row_indices = np.arange(self._row_count, self._row_count + len(rows)) if row_indices is None else row_indices
        values = rows[self._column].cast(get_decoded_type(rows[self._column].type))
        entries = pa.table({"value": values, "row": from_indices(row_indices)})
        for name in self.list_source_columns(self._manifest, self._column)[1:]:
            entries = entries.append_column(name, rows[name])
        if values.null_count and self._is_key:
            row = self._row_count + pc.index(values.is_null(), True).as_py()
            raise BadData(f"the key {self._column!r} is null in row {row}: every row needs a key")
        # Copied, because a column can keep its whole input batch alive.
        self._sorter.add(entries.filter(values.is_valid()) if values.null_count else copy_rows(entries))
        self._row_count += len(rows)

    def iter_sorted_entries(self) -> Iterator[pa.Table]:
        """Yield the entries added so far, sorted by value."""
        return self._sorter.iter_sorted()

    def finish(self, uploader: Uploader) -> tuple[IndexRun, ...]:
        """Write the index run. Return it, or nothing if there are no entries."""
        entries = self.iter_sorted_entries()
        return write_index_run(uploader, self._manifest, self._check_unique(entries) if self._is_key else entries)

    def _check_unique(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield the sorted `tables`, and raise BadData if a value occurs twice."""
        previous_value: list[pa.Array] = []
        for entries in tables:
            values = pa.chunked_array(previous_value + entries["value"].chunks)
            duplicates = values[1:].filter(pc.equal(values[1:], values[:-1]))
            if len(duplicates):
                raise make_duplicate_key_error(self._column, duplicates.unique())
            previous_value = values[-1:].chunks
            yield entries


def make_duplicate_key_error(column: str, values: pa.Array) -> BadData:
    """Return the error for key `values` that occur more than once."""
    return BadData(f"the key {column!r} must be unique, but these occur twice: {format_values(values[:9].to_pylist())}")


def merge_small_runs(
    objects: ObjectReader, uploader: Uploader, manifest: Manifest, runs: tuple[IndexRun, ...]
) -> tuple[IndexRun, ...]:
    """Return `runs` with the last ones merged, so that each is `_MIN_RUN_SIZE_RATIO` times as long as the rest."""
    merge_start = len(runs) - 1
    while merge_start > 0 and runs[merge_start - 1].group.row_count < _MIN_RUN_SIZE_RATIO * sum(
        run.group.row_count for run in runs[merge_start:]
    ):
        merge_start -= 1
    if merge_start >= len(runs) - 1:
        return runs
    return runs[:merge_start] + write_index_run(uploader, manifest, IndexReader(objects, runs[merge_start:]).scan())


def write_index_run(uploader: Uploader, manifest: Manifest, tables: Iterable[pa.Table]) -> tuple[IndexRun, ...]:
    """Write sorted entries as one index run. Return it, or nothing if there are no entries."""
    writer = None
    for entries in split_by_content(
        tables,
        max(manifest.block_bytes // _SEGMENTS_PER_BLOCK, 4096),
        lambda rows: measure_row_sizes(rows, rows.column_names),
        lambda rows: compute_fingerprints(rows, ["value"]),
    ):
        writer = writer or GroupWriter(uploader, entries.schema, METADATA_RATIO, exact_bounds=True)
        writer.add(entries)
        writer.end_segment()
    return (IndexRun(writer.finish()),) if writer else ()


def check_sortable_column(schema: pa.Schema, column: str, action: str) -> None:
    """Raise InvalidArgument unless `column` exists and can be sorted. `action` is the verb for the message."""
    if column not in schema.names:
        raise InvalidArgument(
            f"there is no column {column!r} to {action}: choose from {format_values(schema.names, 20)}"
        )
    if not is_sortable(get_decoded_type(data_type := schema.field(column).type)):
        raise InvalidArgument(f"cannot {action} {column!r} of the type {data_type}: choose numbers, text or dates")
