"""The option `bucket_by`: a permutation of an epoch's positions that gives each step rows of similar length.

The epoch is divided into *pools* of consecutive steps. In each lane of a pool, the rows are sorted by length and dealt
to the steps in a seeded order. All lanes use the same order, so a step gets the same quantile from each of them, and a
rank reads only its own lanes. docs/packing.md specifies this order.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import get_value_offsets
from mldpfs.arrow.hashing import Indices, derive_key, hash_indices
from mldpfs.arrow.types import is_ragged
from mldpfs.errors import InvalidArgument, format_values
from mldpfs.stream.loading.blocks import RowLocations
from mldpfs.stream.order.shuffle import ShuffleParameters
from mldpfs.stream.packing.ranges import group_indices
from mldpfs.table.query.view import View

# The step with a pool's longest rows wastes the most, so a pool needs many steps to make that negligible.
_POOL_STEPS = 2048
_MIN_LANE_POOL_ROWS = 1 << 15
_MAX_LANE_POOL_BYTES = 256 << 20  # a lane's first batch waits for this much
_MIN_LANE_STEP_ROWS = 64  # in narrower lanes, a batch would join rows that were sorted separately


def check_bucket_column(column: str, schema: pa.Schema) -> None:
    """Raise InvalidArgument unless `column` is a list column of `schema`."""
    if column not in schema.names:
        raise InvalidArgument(f"bucket_by names {column!r}, but the columns are {format_values(schema.names, 20)}")
    if not is_ragged(data_type := schema.field(column).type):
        raise InvalidArgument(f"bucket_by needs variable-length lists, and the column {column!r} is {data_type}")


def limit_lane_count(lane_count: int, global_batch_size: int) -> int:
    """Return the default number of lanes with `bucket_by`, given the default without it."""
    max_lane_count = max(1, min(lane_count, global_batch_size // _MIN_LANE_STEP_ROWS))
    return next(count for count in range(max_lane_count, 0, -1) if global_batch_size % count == 0)


class BucketPlan(NamedTuple):
    """With the rows' lengths, this determines the permutation."""

    column: str
    step_size: int
    pool_size: int  # in positions: a multiple of `step_size`
    lane_count: int
    key: int | None  # seeds the order of the steps; None for descending lengths
    boundaries: Sequence[int]  # no pool crosses one. The first is 0, and the last is the epoch's row count


def plan_buckets(
    column: str,
    views: Sequence[View],
    shuffle: ShuffleParameters | None,
    epoch: int,
    global_batch_size: int,
    boundaries: Sequence[int],
    max_pool_rows: int,
) -> BucketPlan:
    """Return the plan for `epoch`. `boundaries` are 0, the positions at which a mixture changes, and the row count.

    `max_pool_rows` keeps a mixture's passes over a source apart: sorting would put a row's repeats in one batch.
    """
    lane_count = shuffle.lanes if shuffle else 1
    manifests = [view.table.manifest for view in views]
    row_bytes = max(manifest.size // max(manifest.row_count, 1) + 1 for manifest in manifests)
    pool_rows = min(max(_POOL_STEPS * global_batch_size, _MIN_LANE_POOL_ROWS * lane_count), max_pool_rows)
    pool_steps = max(1, min(pool_rows, _MAX_LANE_POOL_BYTES // row_bytes * lane_count) // global_batch_size)
    key = derive_key("buckets", shuffle.seed, epoch) if shuffle else None
    return BucketPlan(column, global_batch_size, pool_steps * global_batch_size, lane_count, key, boundaries)


class LengthBuckets:
    """Converts between a stream's positions and those of its order without buckets. One thread uses it."""

    def __init__(self, plan: BucketPlan, locate_rows: Callable[[Indices], RowLocations]) -> None:
        """`locate_rows` loads the rows at positions of the order without buckets."""
        self._plan, self._locate_rows = plan, locate_rows
        self._cached_pool: range | None = None
        self._cached_lanes: dict[int, Indices] = {}

    def to_unbucketed_positions(self, positions: Indices) -> Indices:
        """Return the position, in the order without buckets, of the row that the stream yields at each position."""
        result = np.empty_like(positions)
        for indices, first_position, permutation in self._iter_lane_pools(positions):
            result[indices] = permutation[(positions[indices] - first_position) // self._plan.lane_count]
        return result

    def to_bucketed_positions(self, positions: Indices) -> Indices:
        """Return the inverse of `to_unbucketed_positions`."""
        result, lane_count = np.empty_like(positions), self._plan.lane_count
        for indices, first_position, permutation in self._iter_lane_pools(positions):
            inverse = np.argsort(permutation)
            result[indices] = first_position + inverse[(positions[indices] - first_position) // lane_count] * lane_count
        return result

    def _iter_lane_pools(self, positions: Indices) -> Iterator[tuple[Indices, int, Indices]]:
        """For each lane of each pool in `positions`, yield their indices, its first position and its permutation."""
        remaining = np.argsort(positions)
        while len(remaining):
            pool = self._find_pool(int(positions[remaining[0]]))
            indices, remaining = np.split(remaining, [positions[remaining].searchsorted(pool.stop)])
            offsets, lane_indices = group_indices((positions[indices] - pool.start) % self._plan.lane_count)
            self._sort_lanes(pool, offsets)
            for offset, subset in zip(offsets, lane_indices):
                yield indices[subset], pool.start + offset, self._cached_lanes[offset]

    def _find_pool(self, position: int) -> range:
        """Return the positions of the pool that holds `position`. The pools between two boundaries are equally long."""
        plan = self._plan
        start, stop = next((start, stop) for start, stop in pairwise(plan.boundaries) if position < stop)
        step_count = max((stop - start) // plan.step_size, 1)
        pool_count = -(-step_count * plan.step_size // plan.pool_size)
        step = min((position - start) // plan.step_size, step_count - 1)
        pool = ((step + 1) * pool_count - 1) // step_count
        pool_start, pool_stop = (
            start + index * step_count // pool_count * plan.step_size for index in (pool, pool + 1)
        )
        return range(pool_start, stop if pool == pool_count - 1 else pool_stop)

    def _sort_lanes(self, pool: range, offsets: list[int]) -> None:
        """Cache the permutations of the lanes of `pool` that begin at `offsets` from its start."""
        plan = self._plan
        if pool != self._cached_pool:
            self._cached_pool, self._cached_lanes = pool, {}
        missing_offsets = [offset for offset in offsets if offset not in self._cached_lanes]
        if not missing_offsets:
            return
        lanes = [np.arange(pool.start + offset, pool.stop, plan.lane_count) for offset in missing_offsets]
        all_lengths = _get_row_lengths(self._locate_rows(np.concatenate(lanes)), plan.column)
        lane_lengths = np.split(all_lengths, np.cumsum([len(lane) for lane in lanes])[:-1])
        # A partial step shares the bucket of the step before it, because the schedule may divide the two evenly.
        last_step = max(len(pool) // plan.step_size - 1, 0)
        for offset, positions, lengths in zip(missing_offsets, lanes, lane_lengths):
            steps = np.minimum((positions - pool.start) // plan.step_size, last_step) + pool.start // plan.step_size
            step_order = np.argsort(steps if plan.key is None else hash_indices(steps, plan.key), kind="stable")
            permutation = self._cached_lanes[offset] = np.empty_like(positions)
            permutation[step_order] = positions[np.argsort(-lengths, kind="stable")]


def _get_row_lengths(locations: RowLocations, column: str) -> Indices:
    """Return the length of the list in `column` at each of `locations`."""
    lengths = np.empty_like(locations.row_indices)
    for block_index, indices in zip(*group_indices(locations.block_indices)):
        offsets = get_value_offsets(locations.blocks[block_index].arrow[column])
        row_indices = locations.row_indices[indices]
        lengths[indices] = offsets[row_indices + 1] - offsets[row_indices]
    return lengths
