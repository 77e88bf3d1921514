"""The order of a sampled epoch: a pure function from positions to rows. docs/sampling.md is the specification.

An epoch has one *draw* for each row. The blocks share the draws by their total weights, and each draw picks a row from
its own stratum of its block's cumulative weights. The draws are then shuffled like rows. A block with many draws is
divided into *shards*, which are shuffled like blocks, so that its rows spread over the epoch.
"""

from itertools import pairwise

import numpy as np

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Hashes, Indices, derive_key, hash_indices
from mldpfs.runtime.pools import map_all
from mldpfs.stream.order.shuffle import EpochOrder, ShuffleParameters, permute_blocks
from mldpfs.stream.sampling.weights import RowWeights, Weights


class SampledOrder(EpochOrder):
    """Maps an epoch's positions to rows that are drawn by `weights`. One thread uses it."""

    def __init__(self, weights: RowWeights, row_counts: Indices, shuffle: ShuffleParameters, epoch: int) -> None:
        self._weights = weights
        self._draw_key = derive_key("draws", shuffle.seed, epoch)
        self._draw_counts = _share_draws(weights.block_totals, int(row_counts.sum()), shuffle, epoch)
        self._draw_starts = compute_offsets(self._draw_counts)
        self._shard_counts = -(-self._draw_counts // row_counts.max())
        shard_blocks = np.repeat(np.arange(len(row_counts)), self._shard_counts)
        remainders = np.arange(len(shard_blocks)) - compute_offsets(self._shard_counts)[shard_blocks]
        shard_sizes = -(-(self._draw_counts[shard_blocks] - remainders) // self._shard_counts[shard_blocks])
        shards = permute_blocks(shard_sizes, shuffle, epoch)
        super().__init__(shards, shard_sizes[shards], shuffle, epoch)
        # A piece holds the draws of its block that leave this remainder when divided by the block's shard count.
        self._piece_remainders = remainders[self.piece_blocks]
        self.piece_blocks = shard_blocks[self.piece_blocks]
        self._cumulative_weights: dict[int, Weights] = {}
        self._current_windows: dict[int, int] = {}  # by lane

    def locate(self, positions: Indices) -> tuple[Indices, Indices, Indices]:
        windows, pieces, indices = super().locate(positions)
        blocks = self.piece_blocks[pieces]
        draws = indices * self._shard_counts[blocks] + self._piece_remainders[pieces]
        fractions = self._compute_fractions(blocks, draws)
        by_block = np.argsort(blocks, kind="stable")
        bounds = np.flatnonzero(np.diff(blocks[by_block], prepend=-1, append=-1))
        distinct_blocks = blocks[by_block[bounds[:-1]]].tolist()
        self._load_weights(distinct_blocks)
        for block, (start, stop) in zip(distinct_blocks, pairwise(bounds.tolist())):
            in_block = by_block[start:stop]
            indices[in_block] = _pick_rows(self._cumulative_weights[block], fractions[in_block])
        self._evict_weights(windows)
        return windows, pieces, indices

    def _find_block_positions(self, block: int, indices: Indices) -> Indices:
        draw_count, shard_count = int(self._draw_counts[block]), int(self._shard_counts[block])
        if not draw_count:
            return np.zeros(0, np.int64)
        cumulative = self._weights.read_cumulative(block)
        strata = (np.append(0, cumulative) / cumulative[-1] * draw_count).astype(np.int64)
        candidates = [np.arange(max(strata[index] - 1, 0), min(strata[index + 1] + 2, draw_count)) for index in indices]
        draws = np.unique(np.concatenate(candidates))
        draws = draws[np.isin(_pick_rows(cumulative, self._compute_fractions(np.array(block), draws)), indices)]
        draws = draws[np.argsort(draws % shard_count, kind="stable")]
        shard_starts = (draws % shard_count).searchsorted(np.arange(shard_count + 1))
        pieces = np.flatnonzero(self.piece_blocks == block)
        positions = [
            self._invert_pieces(piece, draws[shard_starts[remainder] : shard_starts[remainder + 1]] // shard_count)
            for piece, remainder in zip(pieces[:, None], self._piece_remainders[pieces])
        ]
        return np.concatenate(positions)

    def _compute_fractions(self, blocks: Indices, draws: Indices) -> Weights:
        """Return the fraction of its block's total weight at which each of `draws` picks a row."""
        jitter = _to_unit_interval(hash_indices(self._draw_starts[blocks] + draws, self._draw_key))
        fractions: Weights = (draws + jitter) / self._draw_counts[blocks]
        return fractions

    def _load_weights(self, blocks: list[int]) -> None:
        missing = [block for block in blocks if block not in self._cumulative_weights]
        self._cumulative_weights.update(zip(missing, map_all("blocks", self._weights.read_cumulative, missing)))

    def _evict_weights(self, windows: Indices) -> None:
        """Evict the weights of the blocks that are not in the latest window of any lane."""
        latest_windows = {self.get_lane(window): window for window in np.unique(windows).tolist()}
        if latest_windows.items() <= self._current_windows.items():
            return
        self._current_windows |= latest_windows
        pieces = [piece for window in self._current_windows.values() for piece in self.get_pieces(window)]
        for block in self._cumulative_weights.keys() - set(self.piece_blocks[pieces].tolist()):
            del self._cumulative_weights[block]


def _share_draws(block_totals: Weights, draw_count: int, shuffle: ShuffleParameters, epoch: int) -> Indices:
    """Return each block's number of draws: its expected number, rounded up or down at random."""
    blocks = permute_blocks((block_totals > 0).astype(np.int64), shuffle, epoch)
    cumulative = np.cumsum(block_totals[blocks])
    phase = _to_unit_interval(np.array([derive_key("phase", shuffle.seed, epoch)], np.uint64))
    stops = np.minimum((cumulative / cumulative[-1] * draw_count + phase).astype(np.int64), draw_count)
    draw_counts = np.zeros(len(block_totals), np.int64)
    draw_counts[blocks] = np.diff(stops, prepend=0)
    return draw_counts


def _pick_rows(cumulative: Weights, fractions: Weights) -> Indices:
    """Return the index of the row at each of `fractions` of the total weight. Its weight is never 0."""
    total = cumulative[-1]
    indices: Indices = cumulative.searchsorted(np.minimum(fractions * total, np.nextafter(total, 0)), "right")
    return indices


def _to_unit_interval(hashes: Hashes) -> Weights:
    """Return a fraction from 0 to below 1 for each hash. It has 20 bits, so its sum with an integer is exact."""
    return (hashes >> np.uint64(44)) / (1 << 20)
