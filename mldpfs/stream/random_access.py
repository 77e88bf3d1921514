"""Reading rows by index, in the form of a stream's batches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.to_numpy import slice_values, unnest_ragged
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.runtime.pools import map_all
from mldpfs.spec.refs import RefLike
from mldpfs.stream import distributed
from mldpfs.stream.agreement import make_version_key, sync_versions, warn_versions_may_differ
from mldpfs.stream.config.options import RowOptions
from mldpfs.stream.inputs import plan_view_columns
from mldpfs.stream.loading.blocks import Block, load_block, locate_view_rows
from mldpfs.stream.loading.gather import gather_columns
from mldpfs.stream.loading.prefetcher import find_distinct
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.settings import Settings

_MAX_CACHED_BLOCKS = 4096


class RandomAccessReader:
    """Reads any rows of one view, and caches their blocks in each process."""

    def __init__(self, ref: RefLike, options: RowOptions, settings: Settings) -> None:
        self._selection = options.columns, options.where, options.split
        self._fill_null, self._encode = options.fill_null or {}, options.encode
        self._as_python = options.as_python
        self._open_version(ResolvedVersion(ref, settings))
        self._version_key = make_version_key(
            [self.version.requested_ref], "random access", options.where, options.split
        )
        self._has_warned = False

    def sync_version(self, warn: bool) -> None:
        """Move to the version that all ranks read, once a job exists. With `warn`, warn once if they cannot agree."""
        if self._version_key and distributed.has_key_value_store():
            [agreed] = sync_versions(self._version_key, [self.version])
            self._version_key = None
            if agreed is not self.version:
                self._open_version(agreed)
        elif self._version_key and warn and not self._has_warned:
            self._has_warned = True
            if distributed.has_several_ranks():
                warn_versions_may_differ([self.version.requested_ref])

    def _open_version(self, pinned: ResolvedVersion) -> None:
        self.version = pinned
        self._view = View.from_table(pinned.table).select(*self._selection)
        self._columns = plan_view_columns([self._view], self._fill_null, self._encode)
        if self._as_python:
            self._columns = self._columns.with_python_columns(self._as_python)
        self._block_offsets = compute_offsets(self._view.block_row_counts)
        self._cached_blocks: ProcessLocal[dict[int, Block]] = ProcessLocal(dict)

    def __len__(self) -> int:
        return int(self._block_offsets[-1])

    def read_batch(self, indices: Sequence[int]) -> tuple[dict[str, Any], Indices]:
        """Return the rows at these view indices, and their row indices in the version."""
        view_indices, row_count = np.asarray(indices), len(self)
        if view_indices.ndim != 1 or not len(view_indices) or view_indices.dtype.kind not in "iu":
            raise TypeError(f"index must be an integer or a non-empty 1-D sequence of integers, got {indices!r}")
        if not -row_count <= int(view_indices.min()) <= int(view_indices.max()) < row_count:
            raise IndexError(f"index {max(view_indices.tolist(), key=abs)} is out of range for {row_count:,} rows")
        self.version.check_access()
        view_indices = view_indices.astype(np.int64) % row_count
        block_indices = self._block_offsets.searchsorted(view_indices, "right") - 1
        distinct_blocks, get_inverse = find_distinct(block_indices)
        locations = locate_view_rows(
            self._load_blocks(distinct_blocks.tolist()),
            get_inverse(),
            view_indices - self._block_offsets[block_indices],
        )
        batch: dict[str, Any] = unnest_ragged(
            slice_values(gather_columns(locations, self._columns, ()), slice(0, len(view_indices)))
        )
        return batch, locations.to_table_row_indices()

    def _load_blocks(self, block_indices: list[int]) -> list[Block]:
        """Return these blocks, from this process's cache where possible."""
        view, cache = self._view, self._cached_blocks.get()
        cached = {index: cache.get(index) for index in block_indices}
        missing = [index for index, block in cached.items() if block is None]
        # Where the version does not fit the cache, only the cells that are asked for are fetched.
        loaded = map_all("blocks", partial(load_block, view, self._columns, lazy=not view.whole_packs), missing)
        cache.update(zip(missing, loaded))
        blocks = [cached[index] or cache[index] for index in block_indices]
        # A mapped block cannot be evicted from the disk cache.
        max_block_count = min(
            _MAX_CACHED_BLOCKS, view.table.objects.cache.max_bytes // (2 * view.table.manifest.block_bytes)
        )
        while len(cache) > max_block_count:
            del cache[next(iter(cache))]
        return blocks
