"""Random permutations that are computed, never stored. They are part of the format and must never change."""

import numpy as np

from mldpfs.arrow.hashing import Hashes, Indices

_ROUNDS = 6
_ROUND_KEYS = np.arange(1, _ROUNDS + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)
_HALF = np.uint32(16)


class Permutations:
    """One permutation of `range(size)` for each size up to 2^48, chosen by its key.

    Each is a Feistel network over the pairs (index div 2^bits, index mod 2^bits), repeated for the few results that
    fall past the end. It works in 32 bits, where NumPy is twice as fast.
    """

    def __init__(self, sizes: Indices, keys: Hashes) -> None:
        self._sizes = sizes
        self._keys = keys.astype(np.uint32)
        bit_lengths = np.frexp(sizes)[1].astype(np.int64)
        self._bits = np.maximum(np.maximum(bit_lengths // 2, bit_lengths - 16), 1)
        self._unused_bits = (32 - self._bits).astype(np.uint32)
        self._high_ranges = (((sizes - 1) >> self._bits) + 1).astype(np.uint32)

    def apply(self, permutation_indices: Indices, indices: Indices, inverse: bool = False) -> Indices:
        """Return the image of each `indices[i]` under the permutation `permutation_indices[i]`, or its inverse."""
        result = self._apply_rounds(permutation_indices, indices, inverse)
        out_of_range = np.flatnonzero(result >= self._sizes.take(permutation_indices))
        while len(out_of_range):
            result[out_of_range] = self._apply_rounds(permutation_indices[out_of_range], result[out_of_range], inverse)
            out_of_range = out_of_range[result[out_of_range] >= self._sizes[permutation_indices[out_of_range]]]
        return result

    def _apply_rounds(self, permutation_indices: Indices, values: Indices, inverse: bool) -> Indices:
        """Run the Feistel network once, backwards if `inverse`. A result may exceed its permutation's size."""
        keys = self._keys.take(permutation_indices)
        bits = self._bits.take(permutation_indices)
        high_ranges = self._high_ranges.take(permutation_indices)
        unused_bits = self._unused_bits.take(permutation_indices)
        high = (values >> bits).astype(np.uint32)
        low = values.astype(np.uint32) << unused_bits >> unused_bits
        noise, scratch = np.empty_like(low), np.empty_like(low)
        for round_index in reversed(range(_ROUNDS)) if inverse else range(_ROUNDS):
            np.add(high if round_index % 2 else low, keys, out=noise)
            noise += _ROUND_KEYS[round_index]
            noise *= _FIRST_MULTIPLIER
            noise ^= np.right_shift(noise, _HALF, out=scratch)
            noise *= _SECOND_MULTIPLIER
            if round_index % 2:
                noise >>= unused_bits
                low ^= noise
            else:
                noise >>= _HALF
                noise *= high_ranges
                noise >>= _HALF
                high += high_ranges - noise if inverse else noise
                np.minimum(high, np.subtract(high, high_ranges, out=scratch), out=high)  # mod, as the difference wraps
        result: Indices = np.left_shift(high, bits, out=bits)
        result += low
        return result
