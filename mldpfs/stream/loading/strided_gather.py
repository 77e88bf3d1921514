"""Gathering rows from many arrays in one NumPy call, with one copy.

NumPy gathers from one array only. So the arrays are viewed as one that covers all their addresses, of which only their
own rows are ever read. NumPy cannot check bounds in that view, so `StridedGather` does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from mldpfs.arrow.hashing import Indices
from mldpfs.errors import Corrupt
from mldpfs.runtime.memory import get_address

_MAX_STRIDED_ROW_BYTES = 1 << 14  # wider rows are copied one by one, at a negligible cost per byte
_MAX_ARRAY_BYTES = 1 << 63


class ArrayWithAddress:
    """A contiguous array, and its address."""

    __slots__ = ("address", "array")

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = np.ascontiguousarray(array)
        self.address = get_address(self.array)


class StridedGather:
    """Row i is row `row_indices[i]` of `arrays[array_indices[i]]`. Slicing copies rows into a new array."""

    def __init__(self, arrays: Sequence[ArrayWithAddress], array_indices: Indices, row_indices: Indices) -> None:
        self._arrays = arrays  # keeps the memory mapped
        self._array_indices, self._row_indices = array_indices, row_indices
        first = arrays[0].array
        _check_bounds(arrays, array_indices, row_indices)
        self._dtype, self._shape = first.dtype, (-1, *first.shape[1:])
        self.row_bytes = width = first.nbytes // len(first)
        lowest = min(arrays, key=lambda source: source.address)
        offsets = np.array([source.address - lowest.address for source in arrays])
        extent_bytes = max(source.address + source.array.nbytes for source in arrays) - lowest.address
        self._address_space = None
        if 0 < width <= _MAX_STRIDED_ROW_BYTES and extent_bytes * width < _MAX_ARRAY_BYTES:
            is_word = width in (1, 2, 4, 8) and not (offsets % width).any()  # NumPy copies these fastest
            unit = width if is_word else 1
            cells = lowest.array.reshape(-1).view(f"u{width}" if is_word else f"V{width}")
            self._address_space = as_strided(cells, ((extent_bytes - width) // unit + 1,), (unit,), writeable=False)
            self._element_indices = (offsets // unit)[array_indices]
            self._element_indices += row_indices if is_word else row_indices * width

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if self._address_space is None:
            locations = zip(self._array_indices[rows].tolist(), self._row_indices[rows].tolist())
            return np.stack([self._arrays[index].array[row] for index, row in locations])
        gathered: NDArray[Any] = self._address_space[self._element_indices[rows]].view(self._dtype).reshape(self._shape)
        return gathered


def _check_bounds(arrays: Sequence[ArrayWithAddress], array_indices: Indices, row_indices: Indices) -> None:
    """Raise Corrupt unless all `arrays` have one row type, and each row index lies within its array."""
    row_types = {(source.array.dtype, source.array.shape[1:]) for source in arrays}
    if len(row_types) > 1:
        raise Corrupt(f"the blocks of a column have different row types, {row_types}: run `mldpfs verify`")
    row_counts = np.array([len(source.array) for source in arrays], np.uint64)
    unsigned_indices = row_indices.astype(np.int64, copy=False).view(np.uint64)  # a negative index becomes too large
    is_out_of_bounds = unsigned_indices >= row_counts.take(array_indices)
    if is_out_of_bounds.any():
        index = is_out_of_bounds.argmax()
        raise Corrupt(
            f"row index {row_indices[index]} is out of bounds for a block of {row_counts[array_indices[index]]} rows: "
            "run `mldpfs verify`"
        )
