"""The positions of an epoch in each batch of each rank. Pure arithmetic, at a cost independent of the row count.

A *step* is the range of positions of one optimizer step, and depends only on the global batch size. It is divided into
*micro-batches*, one for each gradient accumulation, and each rank gets one batch of each micro-batch.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Indices
from mldpfs.errors import InvalidArgument


@dataclass(frozen=True)
class Schedule:
    """Divides the positions from `origin` to `row_count` into steps, micro-batches and batches."""

    row_count: int
    batch_size: int
    world_size: int
    global_batch_size: int
    drop_last: bool
    origin: int = 0

    def __post_init__(self) -> None:
        if self.global_batch_size % self._micro_batch_size:
            raise InvalidArgument(
                f"global_batch_size={self.global_batch_size} must be a multiple of batch_size * world_size, "
                f"which is {self.batch_size} * {self.world_size}"
            )
        _ = self._tail_positions

    @property
    def micro_batch_count(self) -> int:
        return self._full_micro_batch_count + len(self._tail_positions) - 1

    def get_start_positions(self, indices: Indices) -> Indices:
        """Return the first position of each micro-batch. The index `micro_batch_count` gives the end."""
        in_tail = self._tail_positions[np.maximum(indices - self._full_micro_batch_count, 0)]
        return np.where(indices < self._full_micro_batch_count, self.origin + indices * self._micro_batch_size, in_tail)

    def find_micro_batch(self, position: int) -> int | None:
        """Return the index of the micro-batch that starts at `position`, or None."""
        index = bisect_left(range(self.micro_batch_count), position, key=self.get_start_position)
        return index if self.get_start_position(index) == position else None

    def get_start_position(self, index: int) -> int:
        """Return the first position of one micro-batch."""
        full_count = self._full_micro_batch_count
        return (
            self.origin + index * self._micro_batch_size
            if index < full_count
            else int(self._tail_positions[index - full_count])
        )

    @cached_property
    def step_count(self) -> int:
        return self._full_step_count + len(self._tail_step_positions) - 1

    def get_step_positions(self, step: int) -> range:
        """Return the positions of a step, which is counted from `origin`."""
        if step < self._full_step_count:
            return range(self.origin + step * self.global_batch_size, self.origin + (step + 1) * self.global_batch_size)
        return range(*self._tail_step_positions[step - self._full_step_count :][:2])

    def find_steps(self, positions: Indices) -> Indices:
        """Return the sorted distinct steps that hold any of `positions`."""
        tail = np.array(self._tail_step_positions)
        positions = positions[(self.origin <= positions) & (positions < tail[-1])]
        tail_steps = self._full_step_count + tail.searchsorted(positions, "right") - 1
        return np.unique(np.where(positions < tail[0], (positions - self.origin) // self.global_batch_size, tail_steps))

    def get_rank_positions(self, indices: Indices, rank: int, lane_count: int) -> tuple[Indices, Indices]:
        """Return the positions of `rank`'s batches of these micro-batches, concatenated, and each batch's offset."""
        starts = self.get_start_positions(indices)
        sizes = self.get_start_positions(indices + 1) - starts
        shapes = starts % lane_count + sizes * lane_count
        if (shapes == shapes[0]).all():
            offsets = _compute_rank_offsets(
                int(starts[0] % lane_count), int(sizes[0]), lane_count, rank, self.world_size
            )
            return np.add.outer(starts, offsets).ravel(), np.arange(len(indices) + 1) * len(offsets)
        batches = [
            _compute_rank_offsets(shape % lane_count, shape // lane_count, lane_count, rank, self.world_size)
            for shape in shapes.tolist()
        ]
        lengths = np.array([len(offsets) for offsets in batches])
        return np.concatenate(batches) + np.repeat(starts, lengths), compute_offsets(lengths)

    @property
    def _micro_batch_size(self) -> int:
        return self.batch_size * self.world_size

    @cached_property
    def _full_step_count(self) -> int:
        step_count, remaining_rows = divmod(self.row_count - self.origin, self.global_batch_size)
        splits_last_step = step_count > 0 and 0 < 2 * remaining_rows < self.global_batch_size and not self.drop_last
        return step_count - 1 if splits_last_step else step_count

    @cached_property
    def _full_micro_batch_count(self) -> int:
        return self._full_step_count * (self.global_batch_size // self._micro_batch_size)

    @cached_property
    def _tail_step_positions(self) -> list[int]:
        """The first position of each step that is not full, followed by the end."""
        start = self.origin + self._full_step_count * self.global_batch_size
        remaining_rows = 0 if self.drop_last else self.row_count - start
        if remaining_rows > self.global_batch_size:
            return [start, start + (remaining_rows + 1) // 2, self.row_count]
        return [start, self.row_count] if remaining_rows else [start]

    @cached_property
    def _tail_positions(self) -> Indices:
        """The first position of each micro-batch that is not full, followed by the end."""
        start = self._tail_step_positions[0]
        remaining_rows = self._tail_step_positions[-1] - start
        if 0 < remaining_rows < self.world_size and not self._full_micro_batch_count:
            rows = "remaining rows" if self.origin else "rows"
            raise self._make_uneven_error(f"{remaining_rows} {rows} cannot feed {self.world_size} ranks")
        if self.batch_size == 1 and (remaining_rows % self.world_size or remaining_rows > self.global_batch_size):
            raise self._make_uneven_error(
                f"{self.row_count - self.origin:,} rows in batches of one do not divide into steps of "
                f"{self.global_batch_size} on {self.world_size} ranks"
            )
        bounds = [start]
        for first, end in pairwise(self._tail_step_positions):
            count = min(self.global_batch_size // self._micro_batch_size, (end - first) // self.world_size)
            bounds += [first + (end - first) * (index + 1) // count for index in range(count)]
        return np.array(bounds)

    @staticmethod
    def _make_uneven_error(cause: str) -> InvalidArgument:
        return InvalidArgument(
            f"{cause}, so some rank would have a batch fewer than the others: "
            "pass drop_last=True to leave the last rows out, or use fewer ranks or larger batches"
        )


@lru_cache(256)
def _compute_rank_offsets(first_lane: int, size: int, lane_count: int, rank: int, world_size: int) -> Indices:
    """Return `rank`'s slice of a micro-batch's positions sorted by lane, as offsets from the micro-batch's start."""
    offsets = (np.arange(lane_count) - first_lane) % lane_count
    lane_starts = compute_offsets(size // lane_count + (offsets < size % lane_count))
    slots = np.arange(size * rank // world_size, size * (rank + 1) // world_size)
    lane = lane_starts.searchsorted(slots, "right") - 1
    rank_offsets: Indices = offsets[lane] + (slots - lane_starts[lane]) * lane_count
    return rank_offsets
