"""Ranges of tokens: splitting them at boundaries, and copying many of them with one call."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow.arrays import compute_offsets, from_indices, to_numpy
from mldpfs.arrow.hashing import Indices


def expand_ranges(starts: Indices, counts: Indices) -> tuple[Indices, Indices]:
    """Return, for each integer in each of the ranges, the index of its range and the integer."""
    range_indices = np.repeat(np.arange(len(counts)), counts)
    return range_indices, np.arange(len(range_indices)) + (starts - compute_offsets(counts)[:-1])[range_indices]


def split_ranges(bounds: Indices, starts: Indices, stops: Indices) -> tuple[Indices, Indices, Indices, Indices]:
    """Split ranges at `bounds`. Return each fragment's range, the interval that holds it, its start and its stop."""
    first_intervals = bounds.searchsorted(starts, "right") - 1
    counts = np.minimum(bounds.searchsorted(stops), len(bounds) - 1) - first_intervals
    range_indices, intervals = expand_ranges(first_intervals, counts)
    return (
        range_indices,
        intervals,
        np.maximum(starts[range_indices], bounds[intervals]),
        np.minimum(stops[range_indices], bounds[intervals + 1]),
    )


def group_indices(values: Indices) -> tuple[list[int], list[Indices]]:
    """Return the sorted distinct `values`, which are not negative, and for each the indices at which it occurs."""
    order = np.argsort(values, kind="stable")
    group_starts = np.flatnonzero(np.diff(values[order], prepend=-1))
    return values[order[group_starts]].tolist(), np.split(order, group_starts[1:])


def get_address(array: NDArray[Any]) -> int:
    """Return the address of the first element of `array`."""
    address: int = array.__array_interface__["data"][0]
    return address


def copy_ranges(addresses: Indices, counts: Indices, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the concatenation of `counts[i]` values at each `addresses[i]`, in a new array.

    The caller keeps that memory alive, and guarantees that each range lies within one array. The ranges become an Arrow
    list view of the addresses that they cover, and flattening it is one `memcpy` for each range, without the GIL.
    """
    is_used = counts > 0
    addresses, sizes = addresses[is_used], counts[is_used] * dtype.itemsize
    if not len(sizes):
        return np.empty(0, dtype)
    base_address = int(addresses.min())
    extent = int((addresses + sizes).max()) - base_address
    memory = pa.Array.from_buffers(pa.uint8(), extent, [None, pa.foreign_buffer(base_address, extent)])
    ranges = pa.LargeListViewArray.from_arrays(from_indices(addresses - base_address), from_indices(sizes), memory)
    values = to_numpy(ranges.flatten()).view(dtype)
    # Arrow does not copy ranges that are all adjacent, and returns the read-only memory itself.
    return values if values.flags.writeable else values.copy()
