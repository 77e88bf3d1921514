"""Reads of file contents, and their readahead.

There are no file handles, so a sequential read stream is identified by the chunk at which its last read ended. One file
may have several streams. If the view does not fit the cache, the readahead window is proportional to the length of the
stream.
"""

import threading
import time
from bisect import bisect_right
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.errors import Corrupt
from mldpfs.runtime.pools import submit_task
from mldpfs.spec.manifest import BLOCK_BYTES
from mldpfs.spec.packs import CHUNK_BYTES
from mldpfs.table.query.view import View
from mldpfs.vfs.files.extent_index import ExtentIndex, SegmentExtents
from mldpfs.vfs.files.pack_cache import MAX_READAHEAD_REQUESTS, PackCache
from mldpfs.vfs.nonblocking import GuardedCache, require_blocking_allowed

_MAX_SMALL_FILE_BYTES = 2 * CHUNK_BYTES  # files up to this size are fetched whole
_MAX_WINDOW_BYTES = MAX_READAHEAD_REQUESTS * BLOCK_BYTES
_MAX_CHUNKS_PER_REQUEST = 8
_MAX_CACHED_CHUNKS = 1024
_MAX_READ_STREAMS = 256
_REORDERED_CHUNKS = 3  # the kernel may reorder the reads of one stream
_KERNEL_WINDOWS = 3  # the kernel's own readahead can turn one random read into this many
_TRAILING_EXTENT_COUNT = 2
_ACTIVE_SECONDS = 2
_EMPTY = as_bytes(b"")


@dataclass(slots=True)
class _ReadStream:
    """A series of sequential reads in one file."""

    start: int
    length: int = 0
    readahead_offset: int = 0  # end of the requested data
    last_read_time: float = 0


class ContentReader:
    """Reads byte ranges of the cells of a packed column."""

    def __init__(self, view: View, column: str) -> None:
        self._extents = ExtentIndex(view, column)
        self._packs = PackCache(view, self._extents)
        self._lock = threading.Lock()
        self._streams: dict[tuple[int, int], _ReadStream] = {}  # by row and last chunk
        # By row and chunk offset in the file: the request for the chunk, and its start offset in the extent.
        self._chunks: GuardedCache[tuple[int, int], tuple[Future[Bytes], int]] = GuardedCache(
            _MAX_CACHED_CHUNKS, lambda _: 1
        )
        self.prefetch = self._packs.prefetch

    def read(self, row_index: int, file_size: int, offset: int, size: int) -> Bytes:
        """Return `size` bytes at `offset` of the file in `row_index`, or fewer at its end."""
        stop = min(offset + size, file_size)
        if offset >= stop:
            return _EMPTY
        segment = self._extents.get_extents(row_index)
        starts, first = segment.starts, segment.first[row_index - segment.segment.start]
        end, base = segment.first[row_index - segment.segment.start + 1], starts[first]
        if starts[end] - base != file_size:
            raise Corrupt(f"row {row_index} does not have the size that its index gives: this version is malformed")
        if file_size <= _MAX_SMALL_FILE_BYTES and end == first + 1:
            data = self._packs.peek(segment, first, offset, stop)
            return self._fetch(segment, first, offset, stop) if data is None else data
        file = _FileExtents(row_index, segment, first, end, base)
        use_whole_extents = self._read_ahead(file, offset, stop)
        pieces = []
        for extent_index, low, high in file.split_by_extent(offset, stop):
            if (data := self._packs.peek(segment, extent_index, low, high)) is None:
                data = self._fetch_range(file, extent_index, low, high, use_whole_extents)
            pieces.append(data)
            if use_whole_extents and not low and extent_index - _TRAILING_EXTENT_COUNT >= first:
                self._packs.evict_mapping(segment, extent_index - _TRAILING_EXTENT_COUNT)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def release(self) -> None:
        for cache in (self._packs, self._extents):
            cache.release()
        self._chunks.clear()

    def _fetch(self, segment: SegmentExtents, extent_index: int, start: int, stop: int) -> Bytes:
        require_blocking_allowed()
        self._packs.record_random_miss()
        return self._packs.read(segment, extent_index, start, stop)

    def _fetch_range(
        self, file: "_FileExtents", extent_index: int, start: int, stop: int, use_whole_extents: bool
    ) -> Bytes:
        """Return a byte range of an extent that is not in the pack cache."""
        if self._packs.view_fits:
            if use_whole_extents:
                return self._packs.read(file.segment_extents, extent_index, start, stop)
            return self._fetch(file.segment_extents, extent_index, start, stop)
        keys = file.get_chunk_keys(extent_index, start, stop)
        requests = [self._chunks.peek(key) for key in keys]
        if not all(entry and entry[0].done() for entry in requests):
            require_blocking_allowed()
        if not all(requests):
            if use_whole_extents or self._packs.is_local_or_pending(file.segment_extents, extent_index):
                return self._packs.read(file.segment_extents, extent_index, start, stop)
            requests = list(self._start_ranges(file, extent_index, start, stop))
        pieces = []
        try:
            for low, pending_range in zip(range(start - start % CHUNK_BYTES, stop, CHUNK_BYTES), requests):
                assert pending_range is not None
                future, origin = pending_range
                pieces.append(future.result()[max(low, start) - origin : min(low + CHUNK_BYTES, stop) - origin])
        except Exception:
            self._chunks.clear()  # do not cache the failure
            raise
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _start_ranges(
        self, file: "_FileExtents", extent_index: int, start: int, stop: int
    ) -> list[tuple[Future[Bytes], int]]:
        """Start the missing requests for a byte range of an extent. Return each chunk's request and its offset."""
        keys, extent = (
            file.get_chunk_keys(extent_index, start, stop),
            file.segment_extents.extents.get_extent(extent_index),
        )
        ranges: list[tuple[Future[Bytes], int]] = []
        with self._lock:
            while len(ranges) < len(keys):
                if cached_range := self._chunks.peek(keys[len(ranges)]):
                    ranges.append(cached_range)
                    continue
                missing_keys = keys[len(ranges) :][:_MAX_CHUNKS_PER_REQUEST]
                count = next(
                    (index for index, key in enumerate(missing_keys) if self._chunks.peek(key)), len(missing_keys)
                )
                low = (start // CHUNK_BYTES + len(ranges)) * CHUNK_BYTES
                fetch = partial(self._packs.read_copy, extent, low, low + count * CHUNK_BYTES)
                pending_range = submit_task("requests", self._packs.outages.wrap_fetch(fetch)), low
                for key in missing_keys[:count]:
                    self._chunks.put(key, pending_range)
                    ranges.append(pending_range)
        return ranges

    def _read_ahead(self, file: "_FileExtents", offset: int, stop: int) -> bool:
        """Start readahead for this read's stream. Return whether it is long enough to fetch whole extents."""
        stream = self._update_stream(file.row_index, offset, stop)
        if stream.length <= 2 * CHUNK_BYTES:
            return False
        if self._packs.view_fits:
            window_bytes = stream.length * 32
        elif stream.start == 0:  # most likely a reader of the whole file
            window_bytes = stream.length * 2
        else:
            window_bytes = max(stream.length - _KERNEL_WINDOWS * (stop - offset), 0) // 4
        use_whole_extents = self._packs.view_fits or window_bytes >= BLOCK_BYTES // 2
        if (
            stream.readahead_offset - stop < min(window_bytes * 3 // 4, _MAX_WINDOW_BYTES - BLOCK_BYTES)
            and stream.readahead_offset < file.size
        ):
            target = min(stop + min(window_bytes, self._compute_max_window()), file.size)
            for extent_index, low, high in file.split_by_extent(max(stream.readahead_offset, stop), target):
                if use_whole_extents and not self._packs.start_readahead(file.segment_extents, extent_index):
                    break
                if not use_whole_extents and self._packs.peek(file.segment_extents, extent_index, 0, 0) is None:
                    self._start_ranges(file, extent_index, low, high)
                stream.readahead_offset = (
                    file.get_offset(extent_index + 1) if use_whole_extents else file.get_offset(extent_index) + high
                )
        return use_whole_extents

    def _update_stream(self, row_index: int, offset: int, stop: int) -> _ReadStream:
        """Return the stream that this read continues, or a new one, and record the read in it."""
        first, last = offset // CHUNK_BYTES, (stop - 1) // CHUNK_BYTES
        with self._lock:
            # A hit is a repeated read, or one in the same chunk.
            if not (stream := self._streams.pop((row_index, last), None)):
                predecessors = (
                    self._streams.pop((row_index, first - distance), None) for distance in range(_REORDERED_CHUNKS + 1)
                )
                stream = next(filter(None, predecessors), None) or _ReadStream(offset)
                stream.length += max(stop - offset, CHUNK_BYTES)
                stream.last_read_time = time.monotonic()
            self._streams[row_index, last] = stream
            if len(self._streams) > _MAX_READ_STREAMS:
                del self._streams[next(iter(self._streams))]
        return stream

    def _compute_max_window(self) -> int:
        """Return the window limit for one stream, so that the streams do not evict each other's data."""
        if self._packs.view_fits:
            return _MAX_WINDOW_BYTES
        active_since = time.monotonic() - _ACTIVE_SECONDS
        with self._lock:
            active_count = sum(
                stream.last_read_time > active_since and stream.length > BLOCK_BYTES
                for stream in self._streams.values()
            )
        return max(_MAX_WINDOW_BYTES // 2 // max(active_count, 1), BLOCK_BYTES)


@dataclass(slots=True)
class _FileExtents:
    """The extents of one file within its segment."""

    row_index: int
    segment_extents: SegmentExtents
    first: int  # range of extent indices
    end: int
    base: int

    @property
    def size(self) -> int:
        return self.get_offset(self.end)

    def get_offset(self, extent: int) -> int:
        return self.segment_extents.starts[extent] - self.base

    def split_by_extent(self, offset: int, stop: int) -> list[tuple[int, int, int]]:
        """Split a byte range of the file into (extent index, start, stop), relative to each extent."""
        extent_index = bisect_right(self.segment_extents.starts, self.base + offset, self.first, self.end) - 1
        ranges = []
        while offset < stop:
            start, end = self.get_offset(extent_index), min(self.get_offset(extent_index + 1), stop)
            ranges.append((extent_index, offset - start, end - start))
            extent_index, offset = extent_index + 1, end
        return ranges

    def get_chunk_keys(self, extent: int, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the cache keys of the chunks that cover a byte range of `extent`."""
        origin = self.get_offset(extent)
        return [(self.row_index, origin + low) for low in range(start - start % CHUNK_BYTES, stop, CHUNK_BYTES)]
