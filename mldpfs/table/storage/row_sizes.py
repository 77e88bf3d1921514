"""The size of each row, and a cheap fingerprint of it. Writers use both to choose block boundaries."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import as_bytes, combine_chunks, compute_offsets, get_value_offsets, to_numpy
from mldpfs.arrow.hashing import Hashes, Indices, hash_uint64
from mldpfs.arrow.types import is_bytes, is_ragged, is_text
from mldpfs.spec.packs import CELL_TYPE, ExtentArrays

_WORD_BYTES = 8


def _to_physical_array(array: pa.Array) -> pa.Array:
    """Return the array that holds the per-row bytes of an extension, dictionary or map array."""
    if isinstance(array, pa.ExtensionArray):
        return _to_physical_array(array.storage)
    if pa.types.is_dictionary(array.type):
        return array.indices
    if pa.types.is_map(array.type):
        return pa.ListArray.from_arrays(get_value_offsets(array), array.values)
    return array


def _get_primitive_width(data_type: pa.DataType) -> int | None:
    """Return the byte width of a fixed-width type, at least 1, or None for another type."""
    try:
        return int(data_type.bit_width) // 8 or 1
    except ValueError:
        return None


def get_fixed_width(data_type: pa.DataType) -> int | None:
    """Return the size in bytes of every cell of `data_type`, or None if sizes vary."""
    data_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_fixed_size_list(data_type):
        item_width = get_fixed_width(data_type.value_type)
        return None if item_width is None else item_width * int(data_type.list_size)
    return _get_primitive_width(data_type)


def measure_cell_sizes(array: pa.Array) -> Indices | int:
    """Return the size in bytes of each cell in Arrow, or one integer if all are equal."""
    array = _to_physical_array(array)
    data_type = array.type
    if is_text(data_type) or is_bytes(data_type):
        return np.diff(get_value_offsets(array)).astype(np.int64) + 4
    if pa.types.is_struct(data_type):
        return sum((measure_cell_sizes(child) for child in array.flatten()), 0)
    if is_ragged(data_type) or pa.types.is_fixed_size_list(data_type):
        offsets = get_list_offsets(array)
        item_sizes = measure_cell_sizes(array.values.slice(offsets[0], offsets[-1] - offsets[0]))
        sizes = (
            np.diff(offsets) * item_sizes
            if isinstance(item_sizes, int)
            else np.diff(compute_offsets(item_sizes)[offsets - offsets[0]])
        )
        offset_bytes = 4 if is_ragged(data_type) else 0
        return np.asarray(sizes + offset_bytes)
    return _get_primitive_width(data_type) or 1


def get_list_offsets(array: pa.Array) -> Indices:
    """Return the offset of each list in the values of `array`, followed by the end of the last."""
    if is_ragged(array.type):
        return get_value_offsets(array).astype(np.int64)
    offsets: Indices = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    return offsets


def measure_row_sizes(rows: pa.Table, columns: Sequence[str], follow_extents: bool = True) -> Indices:
    """Return each row's size in bytes. A packed cell counts its contents, or without `follow_extents` its extents."""
    fixed_bytes, variable_bytes = 0, np.zeros(len(rows), np.int64)
    for column in columns:
        array = combine_chunks(rows[column])
        sizes = (
            ExtentArrays(array).compute_cell_sizes()
            if follow_extents and array.type == CELL_TYPE
            else measure_cell_sizes(array)
        )
        if isinstance(sizes, int):
            fixed_bytes += sizes
        else:
            variable_bytes += sizes
    return variable_bytes + fixed_bytes


def compute_fingerprints(rows: pa.Table, columns: Sequence[str]) -> Hashes:
    """Return a hash of each row that samples only a few words of each cell."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in columns:
        hashes = hash_uint64(hashes + _sample_cells(combine_chunks(rows[column]), np.arange(len(rows))))
    return hashes


def _sample_cells(array: pa.Array, indices: Indices) -> Hashes:
    """Return a fingerprint of the cells at `indices`, or 0 for a null."""
    array = _to_physical_array(array)
    data_type, hashes = array.type, np.zeros(len(indices), np.uint64)
    if pa.types.is_struct(data_type):
        hashes = _sample_cells(array.field(0), indices) if data_type.num_fields else hashes
    elif is_ragged(data_type) or pa.types.is_fixed_size_list(data_type):
        offsets = get_list_offsets(array)
        start, length = offsets[indices], offsets[indices + 1] - offsets[indices]
        is_nonempty = length > 0
        for quarter in range(4):
            hashes[is_nonempty] = hash_uint64(
                hashes[is_nonempty] + _sample_cells(array.values, (start + length * quarter // 4)[is_nonempty])
            )
    elif is_text(data_type) or is_bytes(data_type):
        offsets = get_value_offsets(array).astype(np.int64)
        start, length = offsets[indices], offsets[indices + 1] - offsets[indices]
        for skip in (0, length // 2, np.maximum(length - 2 * _WORD_BYTES, 0), np.maximum(length - _WORD_BYTES, 0)):
            hashes = hash_uint64(hashes + read_words(array.buffers()[2], start + skip, length - skip))
    elif (
        (width := _get_primitive_width(data_type))
        and not pa.types.is_boolean(data_type)
        and not pa.types.is_null(data_type)
    ):
        hashes = read_words(array.buffers()[1], (array.offset + indices) * width, np.full(len(indices), width))
    return np.where(to_numpy(array.is_valid())[indices], hashes, np.uint64(0)) if array.null_count else hashes


def read_words(buffer: pa.Buffer | None, start: Indices, length: Indices) -> Hashes:
    """Return up to 8 bytes, limited by `length`, from each offset in `start`, as the high bytes of an integer."""
    data = as_bytes(buffer or b"")
    if len(data) < _WORD_BYTES:
        data = np.pad(data, (0, _WORD_BYTES))
    unaligned: Hashes = np.ndarray((len(data) - _WORD_BYTES + 1,), "<u8", data.data, strides=(1,))
    read_offsets = np.minimum(start, len(unaligned) - 1)
    words: Hashes = unaligned[read_offsets] >> (8 * (start - read_offsets)).astype(np.uint64)
    words <<= (8 * (_WORD_BYTES - np.minimum(length, _WORD_BYTES))).astype(np.uint64)
    return words


def count_list_items(rows: pa.Table, column: str) -> Indices:
    """Return the length of each list in `column`, or 0 for a null."""
    array = combine_chunks(rows[column])
    lengths: Indices = np.where(to_numpy(array.is_valid()), np.diff(get_list_offsets(array)), 0)
    return lengths
