"""One rank's pass over an epoch. Its batches are located and loaded in chunks, on background threads."""

from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.to_numpy import slice_values
from mldpfs.runtime.allocator import configure_malloc_thresholds
from mldpfs.runtime.pools import submit_task
from mldpfs.spec.byte_sizes import parse_size
from mldpfs.stream.config.records import StreamPlan
from mldpfs.stream.cursor import StreamPosition
from mldpfs.stream.inputs import StreamInputs
from mldpfs.stream.loading.blocks import RowLocations
from mldpfs.stream.loading.gather import gather_columns
from mldpfs.stream.loading.prefetcher import DEFAULT_PREFETCH_BYTES, PrefetchBudget, iter_in_background
from mldpfs.stream.loading.row_source import StreamSource
from mldpfs.stream.loading.strided_gather import StridedGather
from mldpfs.stream.order.schedule import Schedule
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters
from mldpfs.stream.packing.buckets import BucketPlan, LengthBuckets, plan_buckets
from mldpfs.stream.packing.source import TOKEN_COUNT
from mldpfs.stream.plan.locator import RowLocator
from mldpfs.stream.plan.position_map import PositionMap, SourcePositions

# A chunk is large enough to amortize NumPy's cost per call, and small enough to stay in the CPU's cache.
_MAX_CHUNK_ROWS = 1 << 15
_MAX_CHUNK_BYTES = 32 << 20
_MAX_MAPPED_CHUNK_BYTES = 128 << 20  # of large cells, which are not copied yet
_MAX_CHUNK_BLOCKS = 256  # a sparse selection has few rows in each, and a chunk's first batch waits for them all
_PREFETCH_CHUNKS = 4


class Chunk(NamedTuple):
    """Consecutive batches of one rank, gathered together."""

    columns: dict[str, Any]
    batch_offsets: list[int]
    positions: Indices
    locations: RowLocations
    source_indices: Indices
    token_counts: Indices | None  # of each sequence, without padding


class RawBatch(NamedTuple):
    """A batch before its transforms."""

    columns: dict[str, Any]
    chunk: Chunk
    chunk_slice: slice

    def get_row_indices(self) -> Indices:
        """Return the index of each row in its table."""
        blocks, block_indices, row_indices = self.chunk.locations
        locations = RowLocations(blocks, block_indices[self.chunk_slice], row_indices[self.chunk_slice])
        return locations.to_table_row_indices()


@dataclass(frozen=True)
class Epoch:
    """The plan of one iteration: which micro-batches of which order a rank reads."""

    inputs: StreamInputs
    shuffle: ShuffleParameters | None
    seed: int
    schedule: Schedule
    rank: int
    number: int
    micro_batches: range  # those that remain
    plan: StreamPlan
    source_counts: Indices | None = None  # to which each batch adds its rows and tokens by source

    def get_position_after(self, batch_count: int) -> StreamPosition:
        """Return the stream's position after this iteration has yielded `batch_count` batches."""
        position = self.schedule.get_start_position(self.micro_batches.start + batch_count)
        return StreamPosition(self.number, position, self.schedule.origin)

    def iter_source_positions(self, positions: Indices) -> Iterator[SourcePositions]:
        """Yield the source, order and position within that order for all `positions`. Only `bucket_by` reads rows."""
        with self._open_locator() as (_, buckets):
            positions = buckets.to_unbucketed_positions(positions) if buckets else positions
        return self._make_position_map(include_repacked=True).iter_source_positions(positions)

    def find_positions(
        self, source_index: int, find_in_order: Callable[[StreamSource, EpochOrder], Indices], stop: int
    ) -> Indices:
        """Return the positions below `stop` of what `find_in_order` finds in each order of one source."""
        position_map = self._make_position_map(include_repacked=True)
        with self._open_locator() as (_, buckets):
            if not buckets:
                return position_map.find_positions(source_index, find_in_order, stop)
            # A pool may move a row from after `stop` to before it.
            search_stop = min(stop + 2 * self._plan_buckets().pool_size, self.schedule.row_count)
            positions = buckets.to_bucketed_positions(
                position_map.find_positions(source_index, find_in_order, search_stop)
            )
        return np.sort(positions[positions < stop])

    def iter_raw_batches(self, micro_batches: range, view_columns: Collection[str]) -> Generator[RawBatch, None, None]:
        """Yield this rank's batch of each of `micro_batches`. Cells of `view_columns` are not copied."""
        configure_malloc_thresholds()
        max_batch_count = self._choose_max_chunk_batches()
        chunk_bytes = self._row_bytes * self.schedule.batch_size * max_batch_count
        prefetch_count = max(1, min(_PREFETCH_CHUNKS, int(self._prefetch_bytes / 2 / chunk_bytes)))
        counts = self.source_counts
        for future in iter_in_background(
            self._iter_chunks(micro_batches, view_columns, max_batch_count), prefetch_count
        ):
            chunk = future.result()
            for start, stop in pairwise(chunk.batch_offsets):
                chunk_slice = slice(start, stop)
                if counts is not None:
                    counts[0] += np.bincount(chunk.source_indices[chunk_slice], minlength=counts.shape[1])
                    if chunk.token_counts is not None:
                        np.add.at(counts[1], chunk.source_indices[chunk_slice], chunk.token_counts[chunk_slice])
                yield RawBatch(slice_values(chunk.columns, chunk_slice), chunk, chunk_slice)

    def _iter_chunks(
        self, micro_batches: range, view_columns: Collection[str], max_batch_count: int
    ) -> Generator[Future[Chunk], None, None]:
        """Locate the rows of each chunk, and yield the future that gathers them."""
        inputs = self.inputs
        source_names = np.array([source.name for source in inputs.named_sources], object)

        def gather_chunk(
            locations: RowLocations, source_indices: Indices, positions: Indices, batch_offsets: Indices
        ) -> Chunk:
            columns = gather_columns(locations, inputs.loaded_columns, view_columns)
            if inputs.options.source_column:
                columns[inputs.options.source_column] = source_names[source_indices].tolist()
            token_counts = None
            if inputs.options.pack:
                arrays = [block.dense[TOKEN_COUNT] for block in locations.blocks]
                token_counts = StridedGather(arrays, locations.block_indices, locations.row_indices)[:]
            return Chunk(columns, batch_offsets.tolist(), positions, locations, source_indices, token_counts)

        batch_count = 1  # for a fast first batch
        with self._open_locator() as (locator, buckets):
            while micro_batches:
                chunk_range = micro_batches[:batch_count]
                micro_batches = micro_batches[batch_count:]
                batch_count = min(4 * batch_count, max_batch_count)
                indices = np.arange(chunk_range.start, chunk_range.stop, chunk_range.step)
                positions, batch_offsets = self.schedule.get_rank_positions(indices, self.rank, self._lane_count)
                located = locator.locate_rows(buckets.to_unbucketed_positions(positions) if buckets else positions)
                future = submit_task("chunks", gather_chunk, *located, positions, batch_offsets)
                yield future
                if len(chunk_range) == 1 < max_batch_count:
                    wait([future])  # the next chunk starts many downloads, which would delay the first batch

    @contextmanager
    def _open_locator(self) -> Iterator[tuple[RowLocator, LengthBuckets | None]]:
        """Yield a loader of rows, and with `bucket_by` the permutation that positions go through before it."""
        locator = RowLocator(self._make_position_map(), self.inputs.weights, PrefetchBudget(self._prefetch_bytes))
        buckets = None
        if self.inputs.options.bucket_by:
            buckets = LengthBuckets(self._plan_buckets(), lambda positions: locator.locate_rows(positions)[0])
        try:
            yield locator, buckets
        finally:
            locator.close()

    def _plan_buckets(self) -> BucketPlan:
        inputs, schedule, position_map = self.inputs, self.schedule, self._make_position_map()
        boundaries = [0, *position_map.list_phase_starts(schedule.row_count), schedule.row_count]
        max_pool_rows = position_map.compute_shortest_pass(schedule.row_count)
        column = inputs.options.bucket_by or ""
        return plan_buckets(
            column, inputs.views, self.shuffle, self.number, schedule.global_batch_size, boundaries, max_pool_rows
        )

    def _choose_max_chunk_batches(self) -> int:
        """Return the number of batches in a chunk that is within the limits on rows, bytes and blocks."""
        inputs = self.inputs
        rows_per_block = [source.row_count / max(source.block_count, 1) for source in inputs.sources]
        max_bytes = _MAX_MAPPED_CHUNK_BYTES if inputs.columns.packed_columns else _MAX_CHUNK_BYTES
        max_rows_by_blocks = _MAX_CHUNK_BLOCKS * inputs.compute_weighted_mean(rows_per_block)
        max_rows = int(min(_MAX_CHUNK_ROWS, max_bytes / self._row_bytes, max_rows_by_blocks))
        return max(1, max_rows // self.schedule.batch_size)

    @property
    def _lane_count(self) -> int:
        return self.shuffle.lanes if self.shuffle else 1

    @cached_property
    def _row_bytes(self) -> float:
        return self.inputs.compute_weighted_mean([source.row_bytes for source in self.inputs.sources])

    @property
    def _prefetch_bytes(self) -> int:
        size = self.inputs.options.prefetch_size
        return DEFAULT_PREFETCH_BYTES if size is None else parse_size(size)

    def _make_position_map(self, include_repacked: bool = False) -> PositionMap:
        return PositionMap(self.inputs, self.plan, self.shuffle, self.seed, self.number, include_repacked)
