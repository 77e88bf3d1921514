"""Bin packing in a few vectorized rounds. It is part of the format: docs/packing.md specifies it."""

import numpy as np

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Indices
from mldpfs.stream.packing.ranges import expand_ranges

# Bins that are open together compete for the items that fit best. Opening them in 8 waves fills them as well as
# sequential best-fit decreasing does, and 1 wave leaves up to 4% more padding.
_WAVE_COUNT = 8


def assign_bins(sizes: Indices, capacity: int) -> Indices:
    """Return a bin index for each of `sizes`, which are from 1 to `capacity`. The bins count from 0; none is empty.

    In each round, every open bin takes the largest remaining items that fit in it. When no bin can take any, the next
    wave of bins is opened.
    """
    bins = np.empty(len(sizes), np.int64)
    remaining = np.argsort(-sizes, kind="stable")
    bin_count, wave_size = 0, -(-int(sizes.sum()) // (capacity * _WAVE_COUNT))
    while len(remaining):
        remaining_sizes = sizes[remaining]
        large_count = np.count_nonzero(2 * remaining_sizes > capacity)  # no two of these share a bin
        new_bin_count = max(min(-(-int(remaining_sizes.sum()) // capacity), wave_size), int(large_count))
        remaining = _fill_bins(sizes, remaining, capacity, range(bin_count, bin_count + new_bin_count), bins)
        bin_count += new_bin_count  # at most the minimum that the items need, so none is empty
    return bins


def _fill_bins(sizes: Indices, remaining: Indices, capacity: int, new_bins: range, bins: Indices) -> Indices:
    """Assign `remaining` items, which descend by size, to `new_bins` until none fits. Return the others."""
    open_bins, free_space = np.arange(new_bins.start, new_bins.stop), np.full(len(new_bins), capacity)
    while len(remaining):
        remaining_sizes = sizes[remaining]
        order = np.lexsort((open_bins, -free_space))
        order = order[free_space[order] >= remaining_sizes[-1]]
        if not len(order):
            break
        open_bins, free_space = open_bins[order], free_space[order]
        first_fitting = (-remaining_sizes).searchsorted(-free_space)
        counts = free_space // remaining_sizes[first_fitting]
        # Each bin takes consecutive items, from its first that fits or from where the bin before it stopped.
        offsets = compute_offsets(counts)[:-1]
        starts = np.minimum(offsets + np.maximum.accumulate(first_fitting - offsets), len(remaining))
        stops = np.minimum(starts + counts, len(remaining))
        bin_indices, taken = expand_ranges(starts, stops - starts)
        bins[remaining[taken]] = open_bins[bin_indices]
        size_offsets = compute_offsets(remaining_sizes)
        free_space -= size_offsets[stops] - size_offsets[starts]
        remaining = np.delete(remaining, taken)
    return remaining
