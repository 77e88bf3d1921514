"""The order of an epoch: a pure function from positions to rows. docs/format.md is the specification.

The blocks are permuted and their rows divided into equal *lanes*. A *piece* is the part of one block in one lane, and a
*window* is a range of a lane's pieces whose rows are shuffled together. Position p is row `p div L` of lane `p mod L`.
"""

from typing import NamedTuple

import numpy as np

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Indices, derive_key, hash_indices
from mldpfs.stream.order.permutation import Permutations
from mldpfs.table.inspect.clustering import MAX_FULLY_SHUFFLED_BLOCKS

MAX_LANES = 1 << 16
# 64 rows from this many blocks lie in 57 different ones on average, so they mix even if each block is one class.
_CLUSTERED_WINDOW_BLOCKS = 256


class ShuffleParameters(NamedTuple):
    """With the epoch and the blocks' row counts, these determine the order."""

    seed: int
    lanes: int
    window: int  # in blocks
    clustered: bool = False  # the first windows of epoch 0 have the full size too


def choose_lane_count(block_count: int, global_batch_size: int) -> int:
    """Return the default number of lanes: the largest divisor of `global_batch_size` within the limits."""
    max_lane_count = max(1, min(max(16, global_batch_size // 16), block_count // MAX_FULLY_SHUFFLED_BLOCKS, 1024))
    return _find_divisor(global_batch_size, max_lane_count)


def choose_window_size(block_count: int, lane_count: int) -> int:
    """Return the default number of blocks in a window."""
    return max(4, -(-min(max(block_count // 20, MAX_FULLY_SHUFFLED_BLOCKS), 256) // lane_count))


def choose_clustered_shuffle(seed: int, block_count: int, global_batch_size: int) -> ShuffleParameters:
    """Return the default parameters for blocks whose rows resemble each other: wide windows in few lanes.

    One rank may hold a window of every lane, so lanes are few even where more ranks could use them.
    """
    by_batch_size = max(min(global_batch_size // 64, 4), global_batch_size // 1024)
    max_lane_count = max(1, min(by_batch_size, block_count // _CLUSTERED_WINDOW_BLOCKS, 1024))
    lane_count = _find_divisor(global_batch_size, max_lane_count)
    return ShuffleParameters(seed, lane_count, _CLUSTERED_WINDOW_BLOCKS, clustered=True)


def _find_divisor(number: int, maximum: int) -> int:
    """Return the largest divisor of `number` up to `maximum`."""
    return next(divisor for divisor in range(maximum, 0, -1) if number % divisor == 0)


def permute_blocks(row_counts: Indices, shuffle: ShuffleParameters | None, epoch: int) -> Indices:
    """Return the indices of the blocks that have rows, in the order of `epoch`."""
    blocks = np.flatnonzero(row_counts)
    if shuffle is None:
        return blocks
    return blocks[np.argsort(hash_indices(blocks, derive_key("blocks", shuffle.seed, epoch)))]  # the hash has no ties


class EpochOrder:
    """Maps an epoch's positions to rows of `blocks`, which are already permuted and have `row_counts` rows."""

    def __init__(self, blocks: Indices, row_counts: Indices, shuffle: ShuffleParameters | None, epoch: int) -> None:
        self.lane_count = lane_count = shuffle.lanes if shuffle else 1
        block_starts = compute_offsets(row_counts)
        row_count = int(block_starts[-1])
        self._lane_starts = compute_offsets(row_count // lane_count + (np.arange(lane_count) < row_count % lane_count))
        self._lane_pieces, starts, sizes = _split_into_pieces(block_starts, self._lane_starts)
        self._piece_starts = piece_starts = compute_offsets(sizes)
        self._pieces = _RangeLookup(piece_starts)
        permuted_indices = block_starts.searchsorted(starts, "right") - 1
        self.piece_blocks: Indices = blocks[permuted_indices]
        self._piece_shifts = starts - block_starts[permuted_indices] - piece_starts[:-1]
        del block_starts, starts, sizes, permuted_indices  # there may be millions of each

        lane, index_in_lane = _enumerate_lane_pieces(self._lane_pieces)
        starts_window = np.ones(len(lane), np.bool_)
        if shuffle and len(blocks) <= min(shuffle.window, MAX_FULLY_SHUFFLED_BLOCKS):
            starts_window = index_in_lane == 0
        elif shuffle:
            ramp = epoch == 0 and len(blocks) > MAX_FULLY_SHUFFLED_BLOCKS and not shuffle.clustered
            starts_window = _mark_window_starts(lane, index_in_lane, np.diff(self._lane_pieces)[lane], shuffle, ramp)
        self._window_pieces = np.append(np.flatnonzero(starts_window), len(lane))
        self._window_lanes = lane[starts_window]
        self._window_starts = piece_starts[self._window_pieces]
        self._piece_windows = np.cumsum(starts_window) - 1
        self._permutations = shuffle and Permutations(
            np.diff(self._window_starts),
            hash_indices(np.arange(len(self._window_lanes)), derive_key("rows", shuffle.seed, epoch)),
        )

    def locate(self, positions: Indices) -> tuple[Indices, Indices, Indices]:
        """Return each position's window, its piece, and its index among the rows of that piece's block."""
        lane_positions = positions // self.lane_count
        offsets = self._lane_starts.take(positions - lane_positions * self.lane_count) + lane_positions
        windows = pieces = self._pieces.find(offsets)
        if self._permutations:
            windows = self._piece_windows.take(pieces)
            starts = self._window_starts.take(windows)
            offsets = starts + self._permutations.apply(windows, offsets - starts)
            pieces = self._pieces.find(offsets)
        return windows, pieces, offsets + self._piece_shifts.take(pieces)

    def find_positions(self, blocks: Indices, indices: Indices) -> Indices:
        """Return the sorted positions at which `locate` gives index `indices[i]` of the block `blocks[i]`."""
        by_block = (self._find_block_positions(block, indices[blocks == block]) for block in np.unique(blocks).tolist())
        return np.sort(np.concatenate([np.zeros(0, np.int64), *by_block]))

    def _find_block_positions(self, block: int, indices: Indices) -> Indices:
        return self._invert_pieces(np.flatnonzero(self.piece_blocks == block), indices)

    def _invert_pieces(self, pieces: Indices, indices: Indices) -> Indices:
        """Return the positions of those `indices` of one block that lie in its `pieces`."""
        offsets = indices[:, None] - self._piece_shifts[pieces]
        is_in_piece = (self._piece_starts[pieces] <= offsets) & (offsets < self._piece_starts[pieces + 1])
        offsets = offsets[is_in_piece]
        if self._permutations:
            windows = self._piece_windows[self._pieces.find(offsets)]
            starts = self._window_starts[windows]
            offsets = starts + self._permutations.apply(windows, offsets - starts, inverse=True)
        lanes = self._lane_starts.searchsorted(offsets, "right") - 1
        positions: Indices = (offsets - self._lane_starts[lanes]) * self.lane_count + lanes
        return positions

    def get_lane(self, window: int) -> int:
        return int(self._window_lanes[window])

    def get_pieces(self, window: int) -> range:
        return range(self._window_pieces[window], self._window_pieces[window + 1])

    def get_later_pieces(self, window: int) -> range:
        """Return the pieces that follow `window` in its lane."""
        return range(self._window_pieces[window + 1], self._lane_pieces[self.get_lane(window) + 1])


class _RangeLookup:
    """Finds which of consecutive ranges holds a value, by a table: several times as fast as a binary search."""

    def __init__(self, starts: Indices) -> None:
        self._ends = starts[1:]
        self._shift = max(int(starts[-1] // (2 * len(starts))).bit_length() - 1, 0)
        self._table = np.repeat(np.arange(len(self._ends), dtype=np.int32), np.diff(-(-starts >> self._shift)))

    def find(self, values: Indices) -> Indices:
        """Return the index of the range that holds each of `values`."""
        indices = self._table.take(values >> self._shift).astype(np.int64)
        indices += values >= self._ends.take(indices)
        unresolved = np.flatnonzero(values >= self._ends.take(indices))
        indices[unresolved] = self._ends.searchsorted(values[unresolved], "right")
        return indices


def _split_into_pieces(block_starts: Indices, lane_starts: Indices) -> tuple[Indices, Indices, Indices]:
    """Return each lane's first piece; and each piece's first row and row count, in the order of the lanes."""
    boundaries = np.sort(np.concatenate([block_starts, lane_starts]), kind="stable")
    boundaries = boundaries[np.diff(boundaries, prepend=-1) > 0]
    lane_pieces = boundaries.searchsorted(lane_starts)
    lane, index_in_lane = _enumerate_lane_pieces(lane_pieces)
    # Odd lanes run backwards, so that two lanes need the block they share at the same time.
    indices = np.where(lane % 2, lane_pieces[lane + 1] - 1 - index_in_lane, lane_pieces[lane] + index_in_lane)
    return lane_pieces, boundaries[indices], np.diff(boundaries)[indices]


def _enumerate_lane_pieces(lane_pieces: Indices) -> tuple[np.ndarray, np.ndarray]:
    """Return each piece's lane, and its index within that lane."""
    lane = np.repeat(np.arange(len(lane_pieces) - 1, dtype=np.int32), np.diff(lane_pieces))
    return lane, (np.arange(len(lane)) - lane_pieces[lane]).astype(np.int32)


def _mark_window_starts(
    lane: Indices, index_in_lane: Indices, lane_length: Indices, shuffle: ShuffleParameters, ramp: bool
) -> np.ndarray:
    """Return whether each piece is the first of a window."""
    width = shuffle.window
    # Lanes change windows at different times, which spreads their downloads.
    stagger = (np.arange(shuffle.lanes) * width // (2 * shuffle.lanes)).astype(np.int32)[lane]
    # For a fast first batch, a training run begins with windows of 1, 2, 4, ... pieces.
    ramp_end = 2 ** (width - 1).bit_length() - 1 if ramp else 0
    regular = (index_in_lane == ramp_end) | ((index_in_lane - ramp_end + stagger) % width == 0)
    starts_window = np.where(
        index_in_lane < ramp_end,
        index_in_lane & (index_in_lane + 1) == 0,
        regular & (2 * (lane_length - index_in_lane) >= width),
    )
    result: np.ndarray = starts_window | (index_in_lane == 0)
    return result
