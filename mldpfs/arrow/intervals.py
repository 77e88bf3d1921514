"""Sets of row indices, represented as ranges."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Indices


class Intervals(NamedTuple):
    """Sorted half-open ranges that neither overlap nor touch."""

    starts: Indices
    stops: Indices

    @classmethod
    def from_ranges(
        cls, starts: Sequence[int] | Indices, stops: Sequence[int] | Indices, min_overlap: int = 1
    ) -> "Intervals":
        """Return the rows that are in at least `min_overlap` of the ranges, which may overlap and be unsorted."""
        sorted_starts, sorted_stops = np.sort(np.asarray(starts, np.int64)), np.sort(np.asarray(stops, np.int64))
        points = np.union1d(sorted_starts, sorted_stops)
        inside = sorted_starts.searchsorted(points, "right") - sorted_stops.searchsorted(points, "right") >= min_overlap
        edges = points[np.diff(inside, prepend=False)]
        return cls(edges[::2], edges[1::2])

    @classmethod
    def merge(cls, sets: Sequence["Intervals"], min_overlap: int = 1) -> "Intervals":
        """Return the rows that are in at least `min_overlap` of `sets`: by default, their union."""
        return cls.from_ranges(
            np.concatenate([ranges.starts for ranges in sets]),
            np.concatenate([ranges.stops for ranges in sets]),
            min_overlap,
        )

    @classmethod
    def intersect(cls, sets: Sequence["Intervals"]) -> "Intervals":
        """Return the rows that are in all of `sets`."""
        return cls.merge(sets, len(sets))

    def clamp(self, start: int, stop: int) -> "Intervals":
        """Return the rows from `start` to `stop`."""
        first, end = self.stops.searchsorted(start, "right"), self.starts.searchsorted(stop)
        return Intervals(np.maximum(self.starts[first:end], start), np.minimum(self.stops[first:end], stop))

    @property
    def row_count(self) -> int:
        return int((self.stops - self.starts).sum())

    def to_indices(self) -> Indices:
        """Return every row index, in ascending order."""
        offsets = compute_offsets(self.stops - self.starts)
        return np.repeat(self.starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1])
