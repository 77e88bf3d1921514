"""The extents of a packed column, by row index."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, compute_offsets
from mldpfs.arrow.hashing import Indices
from mldpfs.spec.packs import ExtentArrays
from mldpfs.table.query.view import View
from mldpfs.table.storage.group_reader import Segment
from mldpfs.vfs.files.limits import MAX_INDEX_BYTES
from mldpfs.vfs.nonblocking import GuardedCache, require_blocking_allowed


class SegmentExtents:
    """The extents of one segment, as memoryviews, which index several times faster than NumPy arrays."""

    def __init__(self, segment: Segment, cells: pa.Array) -> None:
        self.segment = segment
        self.extents = extents = ExtentArrays(cells)
        self.first, self.pack, self.offset = extents.row_starts.data, extents.pack_indices.data, extents.offsets.data
        self.starts = compute_offsets(extents.lengths).data  # cumulative lengths
        self.names = {pack: extents.get_pack_name(pack) for pack in np.unique(extents.pack_indices).tolist()}
        self.size_bytes = segment.object.uncompressed_size + self.first.nbytes + self.starts.nbytes


class ExtentIndex:
    """Loads and caches the extents of a packed column, one segment at a time."""

    def __init__(self, view: View, column: str) -> None:
        self._view, self._column = view, column
        self._group = view.table.reader_by_column[column]
        self._starts: list[int] = []
        self._segments: GuardedCache[int, SegmentExtents] = GuardedCache(
            MAX_INDEX_BYTES, lambda segment_extents: segment_extents.size_bytes
        )

    def get_extents(self, row_index: int) -> SegmentExtents:
        """Return the extents of the segment that contains `row_index`."""
        starts = self._starts or self._read_starts()
        start = starts[bisect_right(starts, row_index) - 1]
        return self._segments.peek(start) or self._segments.get_or_load(start, self._load)

    def iter_selected(self) -> Iterator[tuple[SegmentExtents, Indices]]:
        """Yield each segment with the indices of the extents of its selected rows."""
        for segment_extents in map(self.get_extents, self._starts or self._read_starts()):
            counts = np.diff(segment_extents.extents.row_starts)
            selection, segment = self._view.selection, segment_extents.segment
            is_selected = (
                np.ones(len(counts), np.bool_) if selection is None else selection.mask(segment.start, segment.stop)
            )
            yield segment_extents, np.flatnonzero(np.repeat(is_selected, counts))

    def release(self) -> None:
        self._segments.clear()

    def _read_starts(self) -> list[int]:
        require_blocking_allowed()
        self._starts = [segment.start for segment in self._group.iter_segments()]
        return self._starts

    def _load(self, start: int) -> SegmentExtents:
        segment = self._group.find_segment(start)
        return SegmentExtents(segment, combine_chunks(self._group.load_segment(segment)[self._column]))
