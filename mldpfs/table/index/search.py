"""The search of an index run: first for the segments that can match, then for the matching entries in each.

Every lookup is a search for inclusive ranges, given as sorted `lows` and `highs`. A point is a range with equal bounds,
and a single range may have None for a bound that it lacks. Dates and times are compared as their stored integers.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks, from_indices, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import is_number
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt
from mldpfs.spec.manifest import IndexRun
from mldpfs.table.storage.group_reader import GroupReader, Segment, is_index_segment

MAX_BISECTED_POINTS = 16  # more points are found faster by one vectorized search of the segment


def to_comparable_values(values: pa.Array) -> pa.Array:
    """Return dates and times as their stored integers, and any other `values` unchanged."""
    if not pa.types.is_temporal(values.type):
        return values
    return values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())


def find_overlapping_ranges(lows: Sequence[Any], highs: Sequence[Any], minimum: Any, maximum: Any) -> range:
    """Return the indices of the ranges that overlap `minimum` to `maximum`, where None is an unknown bound."""
    start = 0 if minimum is None or highs[0] is None else bisect_left(highs, minimum)
    stop = len(lows) if maximum is None or lows[0] is None else bisect_right(lows, maximum)
    return range(start, stop)


class SortedValues(Sequence[Any]):
    """A sorted Arrow array as a sequence that `bisect` can search without converting every value."""

    def __init__(self, array: pa.Array) -> None:
        self.array = to_comparable_values(array)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return SortedValues(self.array[index])
        value = self.array[index].as_py()
        return value if value == value else math.inf  # NaN is the greatest number, in an index and in SQL


class IndexSegment:
    """The loaded entries of one segment of an index run."""

    def __init__(self, entries: pa.Table, row_offset: int) -> None:
        self.entries = entries
        self._row_offset = row_offset
        self._row_indices = to_numpy(entries["row"])
        self._array = to_comparable_values(combine_chunks(entries["value"]))
        is_integer = pa.types.is_integer(self._array.type)
        self.values: Sequence[Any] = to_numpy(self._array).data if is_integer else SortedValues(self._array)

    def find_range(self, low: Any, high: Any) -> tuple[int, int]:
        """Return the start and stop of the entries whose value is from `low` to `high`."""
        start = 0 if low is None else bisect_left(self.values, low)
        return start, len(self.values) if high is None else bisect_right(self.values, high, start)

    def find_ranges(self, lows: Sequence[Any], highs: Sequence[Any]) -> tuple[Indices, Indices]:
        """Return the start and stop of the entries in each range."""
        if isinstance(lows, SortedValues) and len(lows) > MAX_BISECTED_POINTS:
            return self._find_points(lows.array)
        starts, stops = np.array(list(map(self.find_range, lows, highs)), np.int64).reshape(-1, 2).T
        return starts, stops

    def get_row_indices(self, entry_indices: Any) -> Any:
        """Return the row in the whole table of one entry, or of an array of entries."""
        return self._row_indices[entry_indices] + self._row_offset

    def _find_points(self, points: pa.Array) -> tuple[Indices, Indices]:
        if is_number(points.type):
            values = to_numpy(self._array)
            return values.searchsorted(to_numpy(points)), values.searchsorted(to_numpy(points), "right")
        matches = pc.index_in(points, value_set=self._array)
        is_match = to_numpy(matches.is_valid())
        starts = np.where(is_match, to_numpy(matches), 0).astype(np.int64)
        is_last_of_value = np.append(to_numpy(pc.not_equal(self._array[:-1], self._array[1:])), True)
        value_stops = np.flatnonzero(is_last_of_value) + 1
        return starts, np.where(is_match, value_stops[value_stops.searchsorted(starts, "right")], 0)


class _SegmentBounds(NamedTuple):
    """The segments of an index run, with the first and last value of each."""

    data_type: pa.DataType
    segments: list[Segment]
    minimums: list[Any]
    maximums: list[Any]


class IndexRunReader:
    """Reads one index run. Threads may share it."""

    def __init__(self, objects: ObjectReader, run: IndexRun) -> None:
        self.group_reader = GroupReader(objects, run.group, is_index_segment)
        self.offset = run.row_offset

    @cached_property
    def segment_bounds(self) -> _SegmentBounds:
        statistics = self.group_reader.read_statistics("value")
        if statistics is None:
            return _SegmentBounds(pa.null(), [], [], [])
        data_type = statistics["min"].type
        minimums, maximums = (
            to_comparable_values(combine_chunks(statistics[name])).to_pylist() for name in ("min", "max")
        )
        for index, (minimum, maximum) in enumerate(zip(minimums, maximums, strict=True)):
            if minimum is None or maximum is None:  # only a segment with NaN, which sorts last, lacks bounds
                if not pa.types.is_floating(data_type):
                    raise Corrupt("this version is malformed: a segment of an index has no minimum or maximum")
                minimums[index], maximums[index] = maximums[index - 1] if index else -math.inf, math.inf
        return _SegmentBounds(data_type, list(self.group_reader.iter_segments()), minimums, maximums)

    def find_segments(self, lows: Sequence[Any], highs: Sequence[Any]) -> Iterator[tuple[Segment, slice]]:
        """Yield each segment that can hold a value in the ranges, with the slice of the ranges that overlap it."""
        _, segments, minimums, maximums = self.segment_bounds
        if segments and len(lows):
            for index in find_overlapping_ranges(minimums, maximums, lows[0], highs[-1]):
                if overlapping := find_overlapping_ranges(lows, highs, minimums[index], maximums[index]):
                    yield segments[index], slice(overlapping.start, overlapping.stop)

    def load_segment(self, segment: Segment) -> IndexSegment:
        return IndexSegment(self.group_reader.load_segment(segment), self.offset)

    def scan(self) -> Iterator[pa.Table]:
        """Yield all entries in order, with their rows counted from the start of the whole table."""
        for entries in self.group_reader.scan():
            yield entries.set_column(1, "row", from_indices(to_numpy(entries["row"]) + self.offset))
