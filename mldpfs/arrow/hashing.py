"""Integer hashing. The stream order depends on it, so it is part of the format and must never change."""

import numpy as np
import xxhash
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]


def hash_uint64(values: Hashes) -> Hashes:
    """Apply the splitmix64 finaliser, a bijection that maps adjacent integers to unrelated ones."""
    mixed = values ^ (values >> np.uint64(30))
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def derive_key(*parts: int | str) -> int:
    """Return a 64-bit hash of `parts`, for use as a seed."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def hash_indices(indices: Indices, key: int) -> Hashes:
    """Return, for each index, that output of a splitmix64 generator that is seeded with `key`."""
    return hash_uint64(indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key))
