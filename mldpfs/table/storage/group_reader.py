"""Reading a column group by row index."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import compute_offsets, from_indices, has_columns, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt
from mldpfs.runtime.pools import map_all, map_with_prefetch
from mldpfs.spec.manifest import Group
from mldpfs.spec.objects import ObjectId
from mldpfs.table.storage.pages import read_page

_MAX_CACHED_SEGMENTS = 4
_MAX_COPIED_ROWS = 1024  # a copy does not keep its segment mapped, as a slice would
_SEGMENT_ENTRY_TYPES = {
    "rows": pa.int64(),
    "object": pa.string(),
    **dict.fromkeys(["min", "max", "nulls"], pa.struct([])),
}


class Segment(NamedTuple):
    """One Arrow file of a group: its rows `start` to `stop`."""

    start: int
    stop: int
    object: ObjectId


def is_index_segment(segment: pa.Table) -> bool:
    """Return whether `segment` has the columns of an index run."""
    return has_columns(segment, {"value": None, **dict.fromkeys(["row", *segment.column_names[2:]], pa.int64())})


class GroupReader:
    """Reads the segments of one group, and loads its pages on demand. Threads may share it."""

    def __init__(self, objects: ObjectReader, group: Group, is_valid: Callable[[pa.Table], bool] | None = None) -> None:
        """`is_valid` checks each loaded segment, because the store is not trusted."""
        self.objects = objects
        self._is_valid = is_valid
        self.group = group
        self._page_starts = [0, *accumulate(page.row_count for page in group.pages)]
        self._pages: dict[int, tuple[pa.Table, Indices]] = {}
        self._cached_segments: tuple[tuple[Segment, pa.Table], ...] = ()

    def __reduce__(self) -> tuple[object, ...]:
        return GroupReader, (self.objects, self.group, self._is_valid)

    def find_segment(self, row_index: int) -> Segment:
        """Return the segment that holds the row at `row_index`."""
        if not 0 <= row_index < self._page_starts[-1]:
            raise Corrupt(f"an index names the row {row_index}, which this version does not have: it is malformed")
        entries, starts = self.load_page(bisect_right(self._page_starts, row_index) - 1)
        index = int(starts.searchsorted(row_index, "right")) - 1
        return Segment(int(starts[index]), int(starts[index + 1]), ObjectId.parse(entries["object"][index].as_py()))

    def iter_segments(self, start: int = 0, stop: int | None = None) -> Iterator[Segment]:
        """Yield the segments that hold any of the rows `start` to `stop`."""
        while start < (self._page_starts[-1] if stop is None else stop):
            segment = self.find_segment(start)
            yield segment
            start = segment.stop

    def list_page_segments(self, page_index: int, is_included: Callable[[str], bool]) -> list[Segment]:
        """Return the segments of a page whose object id, as text, passes `is_included`. The others are not parsed."""
        entries, starts = self.load_page(page_index)
        included = ((index, text) for index, text in enumerate(entries["object"].to_pylist()) if is_included(text))
        return [Segment(int(starts[index]), int(starts[index + 1]), ObjectId.parse(text)) for index, text in included]

    def read_segment_starts(self) -> Indices:
        """Return the first row index of each segment, followed by the row count."""
        pages = map_all("objects", self.load_page, range(len(self.group.pages)))
        return np.concatenate([[0], *(starts[1:] for _, starts in pages)]).astype(np.int64)

    def read_statistics(self, column: str) -> pa.Table | None:
        """Return `min`, `max` and `nulls` by segment, or None if `column` has none. A null bound is unknown."""
        pages = map_all("objects", self.load_page, range(len(self.group.pages)))
        if not pages or column not in [field.name for field in pages[0][0].schema.field("min").type]:
            return None
        entries = pa.concat_tables(entries for entries, _ in pages)
        names = ["min", "max", "nulls"]
        return pa.table(
            {name: pa.chunked_array([chunk.field(column) for chunk in entries[name].chunks]) for name in names}
        )

    def load_segment(self, segment: Segment) -> pa.Table:
        """Return the validated rows of `segment`."""
        cached_segments = self._cached_segments
        for cached, table in cached_segments:
            if cached == segment:
                return table
        try:
            table = self.objects.read_table(segment.object)
            if len(table) != segment.stop - segment.start or not set(self.group.columns) <= set(table.column_names):
                raise Corrupt(f"{segment.object.path} does not match its manifest")
            if self._is_valid and not self._is_valid(table):
                raise Corrupt(f"{segment.object.path} has columns of the wrong types")
        except Corrupt as error:
            raise add_row_context(error, segment.start, segment.stop, self.group.columns) from error
        self._cached_segments = ((segment, table), *self._cached_segments[: _MAX_CACHED_SEGMENTS - 1])
        return table

    def scan(self) -> Iterator[pa.Table]:
        """Yield the rows of each segment in order, with prefetching."""
        return map_with_prefetch("objects", self.load_segment, self.iter_segments(), max_pending=4)

    def read(self, start: int, stop: int, columns: Sequence[str]) -> pa.Table:
        """Return the rows `start` to `stop` without a copy. The range must not be empty."""

        def read_slice(segment: Segment) -> pa.Table:
            first = max(start, segment.start)
            return (
                self.load_segment(segment).select(columns).slice(first - segment.start, min(stop, segment.stop) - first)
            )

        return pa.concat_tables(map_all("objects", read_slice, self.iter_segments(start, stop)))

    def take(self, row_indices: Indices, columns: Sequence[str]) -> pa.Table:
        """Return the rows at `row_indices`, which must be sorted and not empty."""
        return pa.concat_tables(
            map_all(
                "objects", lambda group: self.take_from_segment(*group, columns), self.group_by_segment(row_indices)
            )
        )

    def group_by_segment(self, row_indices: Indices) -> Iterator[tuple[Segment, Indices]]:
        """Yield each segment with those of the sorted `row_indices` that lie in it."""
        start = 0
        while start < len(row_indices):
            segment = self.find_segment(int(row_indices[start]))
            stop = int(row_indices.searchsorted(segment.stop))
            yield segment, row_indices[start:stop]
            start = stop

    def take_from_segment(self, segment: Segment, row_indices: Indices, columns: Sequence[str]) -> pa.Table:
        """Return the rows at the sorted `row_indices`, which must lie in `segment`."""
        table = self.load_segment(segment).select(columns)
        if (
            len(row_indices) > _MAX_COPIED_ROWS
            and row_indices[-1] - row_indices[0] == len(row_indices) - 1
            and np.diff(row_indices).all()
        ):
            return table.slice(row_indices[0] - segment.start, len(row_indices))
        return table.take(from_indices(row_indices - segment.start))

    def is_segment_cached(self, segment: Segment) -> bool:
        return any(cached == segment for cached, _ in self._cached_segments)

    def release_cached_segments(self) -> None:
        """Empty the segment cache. A segment stays mapped only while a caller references its rows."""
        self._cached_segments = ()

    def load_page(self, page_index: int) -> tuple[pa.Table, Indices]:
        """Return the entries of a page, and the row indices at which its segments start and the last one stops."""
        if page_index not in self._pages:
            entries = read_page(self.objects, self.group.pages[page_index])
            if not has_columns(entries, _SEGMENT_ENTRY_TYPES):
                raise Corrupt("a list of this version's segments has the wrong columns")
            row_counts = to_numpy(entries["rows"])
            if row_counts.min() <= 0 or row_counts.sum() != self.group.pages[page_index].row_count:
                raise Corrupt("a list of this version's segments does not match its manifest")
            self._pages[page_index] = entries, compute_offsets(row_counts) + self._page_starts[page_index]
        return self._pages[page_index]


def add_row_context(error: Corrupt, start: int, stop: int, columns: Sequence[str]) -> Corrupt:
    """Return `error` with the rows and columns that were being read."""
    return Corrupt(f"{error} (needed for {describe_rows(start, stop, columns)})")


def describe_rows(start: int, stop: int, columns: Sequence[str]) -> str:
    """Return a phrase for messages, such as "rows 0 to 99 of data". It names at most four columns."""
    names = [*columns[:4], "..."] if len(columns) > 4 else columns
    return f"rows {start} to {stop - 1} of {', '.join(names)}"
