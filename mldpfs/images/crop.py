"""The crop box of each image: pure functions of the sizes and the rows' seeds, over a whole batch."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from mldpfs.arrow.hashing import hash_uint64

Sizes = NDArray[np.int64]  # a row per image: width, height
Boxes = NDArray[np.int64]  # a row per image: left, top, width, height

_ATTEMPTS = 10  # as in torchvision
# Each choice has draws of its own, so that turning on flips does not move the crops.
_FLIP, _CORNER, _AREA, _RATIO = 0, 1, 3, 3 + _ATTEMPTS
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def make_full_boxes(sizes: Sizes) -> Boxes:
    """Return the boxes of the whole images."""
    return np.hstack([np.zeros_like(sizes), sizes])


def make_center_boxes(sizes: Sizes, ratio: tuple[float, float], fraction: float = 1.0) -> Boxes:
    """Return the largest central boxes with an aspect ratio within `ratio`, with each side scaled by `fraction`."""
    width, height = sizes.T
    sides = np.column_stack([np.minimum(width, height * ratio[1]), np.minimum(height, width / ratio[0])])
    extent = np.maximum(np.rint(sides * fraction), 1).astype(np.int64)
    return np.hstack([(sizes - extent) // 2, extent])


def sample_random_boxes(
    sizes: Sizes, seeds: NDArray[np.uint64], scale: tuple[float, float], ratio: tuple[float, float]
) -> Boxes:
    """Return boxes distributed as in torchvision's RandomResizedCrop: the first attempt that fits, or the centre."""
    area = sizes.prod(axis=1, keepdims=True) * _sample_uniform(seeds, _AREA, _ATTEMPTS, *scale)
    aspect = np.exp(_sample_uniform(seeds, _RATIO, _ATTEMPTS, math.log(ratio[0]), math.log(ratio[1])))
    attempts = np.rint(np.sqrt(np.dstack([area * aspect, area / aspect]))).astype(np.int64)
    is_inside = ((attempts > 0) & (attempts <= sizes[:, None])).all(axis=2)
    extent = attempts[np.arange(len(sizes)), is_inside.argmax(axis=1)]
    corner = (_sample_uniform(seeds, _CORNER, 2) * (sizes - extent + 1)).astype(np.int64)
    return np.where(is_inside.any(axis=1, keepdims=True), np.hstack([corner, extent]), make_center_boxes(sizes, ratio))


def sample_flips(seeds: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Return True for half of the seeds."""
    return _sample_uniform(seeds, _FLIP, 1)[:, 0] < 0.5


def _sample_uniform(
    seeds: NDArray[np.uint64], first: int, count: int, low: float = 0.0, high: float = 1.0
) -> NDArray[np.float64]:
    """Return values `first` to `first + count` of each seed's splitmix64 sequence, scaled to [low, high)."""
    steps = np.arange(first + 1, first + count + 1, dtype=np.uint64) * _GOLDEN_GAMMA
    bits = hash_uint64(hash_uint64(seeds)[:, None] + steps)
    return low + (bits >> np.uint64(11)).astype(np.float64) * ((high - low) / 2**53)
