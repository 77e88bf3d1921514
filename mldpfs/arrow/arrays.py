"""Conversions between Arrow arrays, bytes and NumPy arrays.

`pyarrow.array` and `Array.to_numpy` import pandas if it is installed, which would delay the first batch. Readers use
these functions instead.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow import json_type  # noqa: F401  # registers the extension type before any schema is read
from mldpfs.arrow.hashing import Indices

# Bytes are passed as read-only arrays: a slice, a memoryview or an Arrow buffer of one keeps its mapping alive.
Bytes = NDArray[np.uint8]
BytesLike = bytes | bytearray | memoryview | Bytes


def has_columns(table: pa.Table, expected_types: Mapping[str, "pa.DataType | None"]) -> bool:
    """Return whether each column occurs once, has no nulls and, unless its type is None, has that type's id."""
    for name, data_type in expected_types.items():
        index = table.schema.get_field_index(name)
        if index < 0 or table[index].null_count:
            return False
        if data_type is not None and table[index].type.id != data_type.id:
            return False
    return True


def combine_chunks(column: "pa.ChunkedArray | pa.Array") -> pa.Array:
    """Return `column` as one array. A single chunk is not copied."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def to_numpy(column: "pa.ChunkedArray | pa.Array") -> NDArray[Any]:
    """Return a numeric or boolean column as a NumPy array, without a copy if possible. Null slots are undefined."""
    array = combine_chunks(column)
    data = array.buffers()[1] or b""
    if pa.types.is_boolean(array.type):
        return unpack_bits(as_bytes(data), array.offset, array.offset + len(array))
    # In pyarrow 25, `to_pandas_dtype` imports pandas.
    type_code = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    dtype = np.dtype(f"{type_code}{array.type.byte_width}")
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize if len(array) else 0)


def unpack_bits(bits: Bytes, start: int, stop: int) -> NDArray[np.bool_]:
    """Return bits `start` to `stop` of a little-endian bitmap as booleans."""
    unpacked = np.unpackbits(bits[start // 8 : -(-stop // 8)], bitorder="little")
    return unpacked[start % 8 : start % 8 + stop - start].view(np.bool_)


def from_indices(indices: Indices) -> pa.Array:
    """Return `indices` as an int64 Arrow array."""
    return pa.Array.from_buffers(pa.int64(), len(indices), [None, pa.py_buffer(np.ascontiguousarray(indices, "i8"))])


def get_value_offsets(array: pa.Array) -> Indices:
    """Return the `len(array) + 1` offsets of a list, string or binary array into its values."""
    if not len(array):
        return np.zeros(1, np.int64)
    is_large = pa.types.is_large_list(array.type) or array.type in (pa.large_string(), pa.large_binary())
    offsets: NDArray[Any] = np.frombuffer(array.buffers()[1], np.int64 if is_large else np.int32)
    return offsets[array.offset :][: len(array) + 1]


def compute_offsets(counts: Indices) -> Indices:
    """Return the cumulative sums of `counts`, preceded by 0: the boundaries of consecutive ranges."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def as_bytes(data: "BytesLike | pa.Buffer") -> Bytes:
    """Return a read-only uint8 array that shares the memory of `data`."""
    array = np.frombuffer(data, np.uint8)
    array.flags.writeable = False
    return array
