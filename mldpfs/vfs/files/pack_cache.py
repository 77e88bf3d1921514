"""Memory-mapped packs, so that a read is one slice, and their readahead within limits for the whole tree."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

import numpy as np

from mldpfs.arrow.arrays import Bytes
from mldpfs.arrow.hashing import Indices
from mldpfs.errors import Corrupt, MldpfsError
from mldpfs.runtime.pools import exiting, map_with_prefetch, submit_task
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.packs import Extent, is_link
from mldpfs.spec.redaction import PackRedacted
from mldpfs.table.query.view import View
from mldpfs.table.storage.pack_reader import read_extent
from mldpfs.vfs.files.extent_index import ExtentIndex, SegmentExtents
from mldpfs.vfs.files.outage_tracker import OutageTracker
from mldpfs.vfs.nonblocking import GuardedCache, require_blocking_allowed

log = logging.getLogger("mldpfs")

MAX_READAHEAD_REQUESTS = 32  # one download from S3 averages about 40 MB/s
_MAX_FOREGROUND_DOWNLOADS = 48  # each holds a pack in memory
_MAX_MAPPING_COUNT = 16_384  # Linux allows a process 65,530
_MAX_MAPPED_BYTES = 64 << 30
_MAX_HEAP_BYTES = 256 << 20  # for ranges, and for packs that do not fit the disk cache
_MIN_SELECTIVITY = 1 / 16  # below this fraction, fetching whole packs is wasteful
_TINY_BYTES = 32 << 10  # below this size, the request costs more than its bytes

CacheKey = str | tuple[str, int]  # a whole pack, or one extent of it


class PackCache:
    """The packs and extents of one view that are in memory."""

    def __init__(self, view: View, extents: ExtentIndex) -> None:
        self._extents = extents
        self._objects = objects = view.table.objects
        manifest, self._cache_bytes = view.table.manifest, objects.cache.max_bytes
        self._is_local = objects.store.get_local_path("objects") is not None
        size = manifest.size * len(view) / max(manifest.row_count, 1)
        is_dense = view.selectivity > 0.5 or (view.selectivity >= _MIN_SELECTIVITY and size < _TINY_BYTES * len(view))
        self._fetch_whole_packs = self._is_local or (is_dense and size / view.selectivity < self._cache_bytes)
        # Whether the whole view can stay on this machine, so that no readahead is wasted.
        self.view_fits = self._fetch_whole_packs or size < self._cache_bytes
        self._initial_policy = self._fetch_whole_packs, self.view_fits
        self._uncached_bytes = 0  # of packs that did not fit the disk cache
        self.outages = OutageTracker()
        # The disk cache cannot evict mapped entries, so a view that does not fit maps only half of it.
        limit = min(self._cache_bytes, _MAX_MAPPED_BYTES) // (1 if self.view_fits else 2)
        limit = _MAX_MAPPED_BYTES if self._is_local else limit
        self._mapped: GuardedCache[CacheKey, Bytes] = GuardedCache(
            limit, lambda data: max(len(data), limit // _MAX_MAPPING_COUNT, 1)
        )
        self._heap: GuardedCache[CacheKey, Bytes] = GuardedCache(
            _MAX_HEAP_BYTES, lambda data: max(len(data), _MAX_HEAP_BYTES // _MAX_MAPPING_COUNT)
        )
        self._downloads = threading.Semaphore(_MAX_FOREGROUND_DOWNLOADS)
        self._pending: dict[CacheKey, Future[None]] = {}
        self._miss_count = self._readahead_credit = 0
        self._remaining_fetches = self._iter_fetches()
        self._scan_lock = threading.Lock()
        self._scan_slots = threading.Semaphore(MAX_READAHEAD_REQUESTS)

    def peek(self, segment: SegmentExtents, extent_index: int, start: int, stop: int) -> Bytes | None:
        """Return a byte range of an extent, or None if it is not in memory."""
        name, offset = segment.names[segment.pack[extent_index]], segment.offset[extent_index]
        if (data := self._mapped.peek(name)) is None and (data := self._heap.peek(name)) is None:
            data = self._heap.peek((name, offset))
            return None if data is None else data[start:stop]
        if offset < 0 or offset + stop > len(data):
            raise Corrupt(f"a row points outside the pack {name}: this version is malformed")
        return data[offset + start : offset + stop]

    def read(self, segment: SegmentExtents, extent_index: int, start: int, stop: int) -> Bytes:
        """Return a byte range of an extent, fetching the whole extent or its pack."""
        require_blocking_allowed()
        if not isinstance(self._choose_key(segment, extent_index), str) or self.is_local_or_pending(
            segment, extent_index
        ):
            return self._load(segment, extent_index)[start:stop]
        download = self.outages.wrap_fetch(partial(self._load, segment, extent_index))
        with self._downloads:
            return download()[start:stop]

    def read_copy(self, extent: Extent, start: int, stop: int, whole: bool = False) -> Bytes:
        """Return a copy of a byte range of `extent`. Thousands of mapped ranges would pin all of a small cache."""
        return read_extent(self._objects, extent, start, stop, whole).copy()

    def is_local_or_pending(self, segment: SegmentExtents, extent_index: int) -> bool:
        """Return whether the extent's pack is on this machine or is being downloaded."""
        name = segment.names[segment.pack[extent_index]]
        if name in self._pending or (name, segment.offset[extent_index]) in self._pending:
            return True
        return not is_link(name) and (self._is_local or self._objects.is_cached(ObjectId.parse(name)))

    def start_readahead(self, segment: SegmentExtents, extent_index: int) -> bool:
        """Start fetching an extent. Return False if too many requests are pending."""
        if len(self._pending) >= MAX_READAHEAD_REQUESTS:
            return False
        if (
            self.peek(segment, extent_index, 0, 0) is None
            and (key := self._choose_key(segment, extent_index)) not in self._pending
        ):
            self._pending[key] = future = submit_task(
                "requests", _log_prefetch_errors, self._load, segment, extent_index
            )
            future.add_done_callback(lambda _: self._pending.pop(key, None))
        return True

    def evict_mapping(self, segment: SegmentExtents, extent_index: int) -> None:
        """Unmap the pack of an extent that a sequential reader has passed. The kernel has cached its bytes."""
        self._mapped.pop(segment.names[segment.pack[extent_index]])

    def record_random_miss(self) -> None:
        """Increase the readahead credit: each miss makes it more likely that the whole view will be read."""
        if self.view_fits:
            self._readahead_credit += min(3 * self._miss_count, 2 * MAX_READAHEAD_REQUESTS)
            self._miss_count += 1
            if self._readahead_credit and self._scan_lock.acquire(blocking=False):
                threading.Thread(
                    target=_log_prefetch_errors, args=(self._scan_view,), name="mldpfs-readahead", daemon=True
                ).start()

    def prefetch(self) -> None:
        """Download the view until it is complete or the disk cache is full."""
        free_bytes = self._cache_bytes // 2
        for fetched_bytes in map_with_prefetch(
            "requests", lambda location: len(self._load(*location)), self._iter_fetches(), MAX_READAHEAD_REQUESTS
        ):
            free_bytes -= fetched_bytes
            if self._uncached_bytes > _MAX_HEAP_BYTES or (free_bytes < 0 and not self.view_fits):
                return

    def release(self) -> None:
        """Drop all data in memory and reset the fetch policy."""
        self._mapped.clear()
        self._heap.clear()
        (self._fetch_whole_packs, self.view_fits), self._uncached_bytes = self._initial_policy, 0
        if self._scan_lock.acquire(blocking=False):
            self._remaining_fetches, self._miss_count, self._readahead_credit = self._iter_fetches(), 0, 0
            self._scan_lock.release()

    def _scan_view(self) -> None:
        """Fetch the view's packs in storage order until the readahead credit is spent."""
        try:
            while self.view_fits and self._readahead_credit > 0 and (location := next(self._remaining_fetches, None)):
                has_capacity = self._mapped.total_size < self._mapped.max_size * 0.9
                if self.peek(*location, 0, 0) is None and (has_capacity or not self.is_local_or_pending(*location)):
                    self._readahead_credit -= 1
                    self._scan_slots.acquire()
                    fetch = submit_task("requests", _log_prefetch_errors, self._load, *location)
                    fetch.add_done_callback(lambda _: self._scan_slots.release())
        except BaseException:
            self._remaining_fetches = self._iter_fetches()  # a generator cannot resume after an error
            raise
        finally:
            self._readahead_credit = 0
            self._scan_lock.release()

    def _iter_fetches(self) -> Iterator[tuple[SegmentExtents, int]]:
        """Yield one extent for each request that the view needs."""
        for segment, extent_indices in self._extents.iter_selected():
            if self._fetch_whole_packs and not any(map(is_link, segment.names.values())):
                extent_indices = _select_first_per_pack(extent_indices, segment.extents.pack_indices[extent_indices])
            yield from ((segment, extent_index) for extent_index in extent_indices.tolist())

    def _choose_key(self, segment: SegmentExtents, extent_index: int) -> CacheKey:
        """Return the unit to fetch for an extent: its whole pack, or the extent alone."""
        name = segment.names[segment.pack[extent_index]]
        if not is_link(name):
            pack = ObjectId.parse(name)
            if (
                self._fetch_whole_packs
                or 2 * segment.extents.lengths[extent_index] >= pack.size
                or self._objects.is_cached(pack)
            ):
                return name
        return name, segment.offset[extent_index]

    def _load(self, segment: SegmentExtents, extent_index: int) -> Bytes:
        """Fetch and cache an extent or its pack, and return the extent's bytes."""
        extent, key = segment.extents.get_extent(extent_index), self._choose_key(segment, extent_index)
        if not isinstance(key, str):
            return self._heap.get_or_load(key, lambda _: self.read_copy(extent, 0, extent.length, is_link(key[0])))
        pack = ObjectId.parse(key)
        try:
            data = self._objects.read(pack)
        except PackRedacted:
            return self._heap.get_or_load(
                (key, segment.offset[extent_index]), lambda _: self.read_copy(extent, 0, extent.length)
            )
        if self._is_local or pack.digest in self._objects.cache:
            self._mapped.put(key, data)
        elif self._heap.peek(key) is None:
            self._heap.put(key, data)
            self._uncached_bytes += len(data)
            if self._uncached_bytes > _MAX_HEAP_BYTES:  # other processes pin the cache, or the disk is full
                self._fetch_whole_packs = self.view_fits = False
        return read_extent(self._objects, extent, 0, extent.length, whole=True)


def _select_first_per_pack(extents: Indices, packs: Indices) -> Indices:
    return extents[np.sort(np.unique(packs, return_index=True)[1])]


def _log_prefetch_errors(fetch: Callable[..., object], *arguments: object) -> None:
    """Call `fetch` and log its errors. The foreground read retries and raises."""
    try:
        fetch(*arguments)
    except (MldpfsError, OSError) as error:
        log.info("readahead failed: %s", error)
    except Exception:
        if not exiting.is_set():  # the pools reject tasks during shutdown
            raise
