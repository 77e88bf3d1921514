"""A 64-bit hash of whole values. Splits depend on it, so it is part of the format and must never change.

It ignores types: 5.0 hashes like 5, a time hashes alike in any unit, and a dictionary hashes like its values.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import as_bytes, combine_chunks, compute_offsets, get_value_offsets, to_numpy
from mldpfs.arrow.hashing import Hashes, Indices, derive_key, hash_indices, hash_uint64
from mldpfs.arrow.types import is_bytes, is_text
from mldpfs.spec.packs import CELL_TYPE
from mldpfs.table.storage.row_sizes import get_list_offsets, read_words

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_WORD_BYTES = 8
_NULL_HASH = np.uint64(0x6E756C6C6E756C6C)
_SLICE_BYTES = 1 << 18  # keeps the intermediate arrays in the processor's cache


def hash_rows(rows: pa.Table, columns: Sequence[str], purpose: str = "") -> Hashes:
    """Return a hash of `columns` for each row, independent for each `purpose`. A stored cell hashes as its digest."""
    hashes = np.full(len(rows), derive_key(purpose), np.uint64)
    for column in columns:
        hashes = hash_uint64(hashes + hash_values(rows[column]))
    return hashes


def hash_values(column: "pa.ChunkedArray | pa.Array") -> Hashes:
    """Return the hash of each value of `column`."""
    hashes = [np.zeros(0, np.uint64)]
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        step = max(1, len(chunk) * _SLICE_BYTES // max(chunk.nbytes, 1))
        if pa.types.is_dictionary(chunk.type):
            chunk = chunk.dictionary_decode()
        hashes += (_hash_array(chunk.slice(start, step)) for start in range(0, len(chunk), step))
    return np.concatenate(hashes)


def _hash_array(array: pa.Array) -> Hashes:
    if isinstance(array, pa.ExtensionArray):
        return _hash_array(array.storage)
    if pa.types.is_dictionary(array.type):
        return _hash_array(array.dictionary_decode())
    if array.null_count == len(array):
        return np.full(len(array), _NULL_HASH)
    hashes = _hash_valid(array)
    return np.where(to_numpy(array.is_valid()), hashes, _NULL_HASH) if array.null_count else hashes


def _hash_valid(array: pa.Array) -> Hashes:
    """Return the hash of each value of `array`. The hash of a null is undefined."""
    data_type = array.type
    if data_type == CELL_TYPE:
        return _hash_array(array.field("digest"))
    if pa.types.is_struct(data_type):
        hashes = np.zeros(len(array), np.uint64)
        for index in range(data_type.num_fields):
            hashes = hash_uint64(hashes + _hash_array(array.field(index)))
        return hashes
    if data_type.num_fields:
        offsets = get_value_offsets(array).astype(np.int64) if pa.types.is_map(data_type) else get_list_offsets(array)
        items = _hash_array(array.values.slice(offsets[0], offsets[-1] - offsets[0]))
        return _combine_item_hashes(items, np.diff(offsets), np.diff(offsets))
    if is_text(data_type) or is_bytes(data_type):
        return _hash_bytes(array.buffers()[2], get_value_offsets(array).astype(np.int64))
    if pa.types.is_floating(data_type):
        numbers = to_numpy(array).astype(np.float64)
        is_integral = (np.trunc(numbers) == numbers) & (np.abs(numbers) < 2.0**63)
        bits = np.where(np.isnan(numbers), np.nan, numbers).view(np.int64)
        return hash_uint64(
            np.where(is_integral, np.where(is_integral, numbers, 0).astype(np.int64), bits).view(np.uint64)
        )
    if pa.types.is_timestamp(data_type):
        seconds, ticks = np.divmod(to_numpy(array.view(pa.int64())), TICKS_PER_SECOND[data_type.unit])
        return hash_uint64(
            seconds.view(np.uint64) + hash_uint64((ticks * (10**9 // TICKS_PER_SECOND[data_type.unit])).view(np.uint64))
        )
    if pa.types.is_temporal(data_type) and not pa.types.is_interval(data_type):
        array = array.view(pa.int64() if data_type.bit_width == 64 else pa.int32())
    if pa.types.is_integer(array.type) or pa.types.is_boolean(data_type):
        return hash_uint64(to_numpy(combine_chunks(array)).astype(np.int64).view(np.uint64))
    return _hash_bytes(array.buffers()[1], (array.offset + np.arange(len(array) + 1)) * data_type.byte_width)


def _hash_bytes(buffer: pa.Buffer | None, offsets: Indices) -> Hashes:
    """Return the hash of each byte range between consecutive `offsets`."""
    lengths = np.diff(offsets)
    word_counts = -(-lengths // _WORD_BYTES)
    first_words = compute_offsets(word_counts)
    starts = np.repeat(offsets[:-1] - _WORD_BYTES * first_words[:-1], word_counts)
    starts += np.arange(0, _WORD_BYTES * first_words[-1], _WORD_BYTES)
    # Only the last word of a value can be incomplete, and only those need the slower `read_words`.
    last_words = first_words[1:][word_counts > 0] - 1
    last_lengths = offsets[1:][word_counts > 0] - starts[last_words]
    last_values = read_words(buffer, starts[last_words], last_lengths)
    words = np.empty(len(starts), np.uint64)
    if len(last_words) < len(starts):
        data, starts[last_words] = as_bytes(buffer), 0
        words = np.ndarray((len(data) - _WORD_BYTES + 1,), "<u8", data.data, strides=(1,))[starts]
    words[last_words] = last_values >> (8 * (_WORD_BYTES - last_lengths)).astype(np.uint64)
    return _combine_item_hashes(words, word_counts, lengths)


def _combine_item_hashes(items: Hashes, counts: Indices, lengths: Indices) -> Hashes:
    """Return a hash for each list of `counts` items, from each item with its index, and from the length."""
    first_items, is_nonempty = compute_offsets(counts), counts > 0
    index_hashes = hash_indices(np.arange(1, counts.max(initial=0) + 1), 0)
    if len(index_hashes) * len(counts) == len(items):
        salted = (items.reshape(len(counts), len(index_hashes)) ^ index_hashes).ravel()
    else:
        salted = items ^ index_hashes.take(np.arange(len(items)) - np.repeat(first_items[:-1], counts))
    sums = lengths.astype(np.uint64)
    sums[is_nonempty] += np.add.reduceat(hash_uint64(salted), first_items[:-1][is_nonempty])
    return hash_uint64(sums)
