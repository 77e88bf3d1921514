"""External distribution sort by a uniformly distributed hash, which needs no merge and compares each row only once."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, compute_offsets, from_indices, get_value_offsets, to_numpy
from mldpfs.arrow.detach import detach_rows, find_dictionaries, has_ordered_dictionary
from mldpfs.arrow.hashing import Hashes, Indices
from mldpfs.arrow.slices import copy_nested_slices
from mldpfs.arrow.types import is_number
from mldpfs.table.storage.row_sizes import get_list_offsets

_MAX_BUFFER_BYTES = 32 << 20  # rows are gathered at random from this much, so it is not far above the CPU's cache
_BUCKET_BITS = 6
_BUCKET_COUNT = 1 << _BUCKET_BITS


def sort_by_hash(
    tables: Iterable[pa.Table], max_buffer_bytes: int = _MAX_BUFFER_BYTES, equal_bits: int = 0
) -> Iterator[pa.Table]:
    """Yield the rows sorted stably by their last column, a uint64 whose top `equal_bits` bits are all the same.

    Rows that exceed `max_buffer_bytes` are divided by their next bits into buckets, in a temporary file.
    """
    if equal_bits >= 64:
        yield from tables
        return
    buffers = _iter_buffers(tables, max_buffer_bytes)
    first, second = next(buffers, None), next(buffers, None)
    if first is None or second is None:
        yield from () if first is None else [_take_rows(first, _argsort_stable(_get_hashes(first)))]
        return
    buffers = chain(iter([first, second]), buffers)
    del first, second
    with tempfile.TemporaryFile() as file:
        spill_file = pa.PythonFile(file, "w")
        run_offsets, bucket_sizes = [0], np.zeros(_BUCKET_COUNT)
        minimum, maximum = 2**64, 0
        for rows in buffers:
            minimum, maximum = min(minimum, int(_get_hashes(rows).min())), max(maximum, int(_get_hashes(rows).max()))
            bucket_sizes += _write_run(spill_file, rows, equal_bits) * (rows.nbytes / len(rows))
            run_offsets.append(spill_file.tell())
        equal_bits = max(equal_bits + _BUCKET_BITS, 64 - (minimum ^ maximum).bit_length())
        source = pa.PythonFile(file, "r")
        runs = [pa.ipc.open_stream(source.get_stream(start, stop - start)) for start, stop in pairwise(run_offsets)]
        for size_bytes in bucket_sizes:
            bucket = (pa.Table.from_batches([run.read_next_batch()]) for run in runs)
            # A bucket somewhat above the limit is still sorted in memory, which saves a pass over it.
            limit = 4 * max_buffer_bytes if size_bytes < 4 * max_buffer_bytes else max_buffer_bytes
            yield from sort_by_hash(bucket, limit, equal_bits)


def _iter_buffers(tables: Iterable[pa.Table], max_buffer_bytes: int) -> Iterator[pa.Table]:
    """Yield the rows of `tables` in non-empty tables of about `max_buffer_bytes`."""
    buffered, buffered_bytes = [], 0
    for rows in tables:
        step = len(rows) * max_buffer_bytes // max(rows.nbytes, 1) + 1
        for start in range(0, len(rows), step):
            buffered.append(rows.slice(start, step))
            buffered_bytes += buffered[-1].nbytes
            if buffered_bytes >= max_buffer_bytes:
                yield pa.concat_tables(buffered)
                buffered, buffered_bytes = [], 0
    if buffered:
        yield pa.concat_tables(buffered)


def _write_run(sink: pa.NativeFile, rows: pa.Table, equal_bits: int) -> Indices:
    """Write `rows` as an IPC stream with one batch for each bucket, and return the buckets' row counts."""
    buckets = (_get_hashes(rows) << np.uint64(equal_bits) >> np.uint64(64 - _BUCKET_BITS)).astype(np.uint8)
    row_counts = np.bincount(buckets, minlength=_BUCKET_COUNT)
    [batch] = _take_rows(rows, np.argsort(buckets, kind="stable")).to_batches()  # a radix sort
    compacted_indices = _find_large_dictionary_columns(batch)
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        for start, stop in pairwise(compute_offsets(row_counts).tolist()):
            bucket = batch.slice(start, stop - start)
            for index in compacted_indices:
                column = detach_rows(pa.Table.from_batches([bucket.select([index])])).column(0)
                bucket = bucket.set_column(index, bucket.field(index), combine_chunks(column))
            writer.write_batch(bucket)
    return row_counts


def _find_large_dictionary_columns(batch: pa.RecordBatch) -> list[int]:
    """Return the indices of the columns whose unordered dictionaries are larger than an average bucket.

    Each bucket must keep only its own entries of those. Otherwise no bucket would be smaller than all dictionaries.
    """
    return [
        index
        for index, column in enumerate(batch.columns)
        if not has_ordered_dictionary(column.type)
        and _BUCKET_COUNT * sum(array.dictionary.nbytes for array in find_dictionaries(column)) > batch.nbytes
    ]


def _get_hashes(rows: pa.Table) -> Hashes:
    return to_numpy(rows.column(rows.num_columns - 1))


def _argsort_stable(hashes: Hashes) -> Indices:
    """Return the indices of a stable sort. Without ties, NumPy's much faster unstable sort gives them."""
    order = np.argsort(hashes)
    return order if np.diff(hashes[order]).all() else np.argsort(hashes, kind="stable")


def _take_rows(rows: pa.Table, indices: Indices) -> pa.Table:
    rows = copy_nested_slices(rows.combine_chunks())
    columns = [_take_values(combine_chunks(column), from_indices(indices)) for column in rows.columns]
    return pa.Table.from_arrays(columns, schema=rows.schema)


def _take_values(array: pa.Array, indices: pa.Array) -> pa.Array:
    """Return `array.take(indices)`. Lists of numbers are taken as bytes, because Arrow copies them item by item."""
    data_type = array.type
    is_list = pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    if not (is_list and is_number(data_type.value_type)) or array.null_count or array.values.null_count:
        return array.take(indices)
    values, item_bytes = array.values, data_type.value_type.byte_width
    offsets = get_list_offsets(array).astype(np.int64)
    byte_offsets = pa.py_buffer((offsets + values.offset) * item_bytes)
    data = values.buffers()[1] or pa.py_buffer(b"")
    taken = pa.Array.from_buffers(pa.large_binary(), len(array), [None, byte_offsets, data]).take(indices)
    offsets = get_value_offsets(taken) // item_bytes
    items = pa.Array.from_buffers(data_type.value_type, offsets[-1], [None, taken.buffers()[2]])
    offset_buffers = [pa.py_buffer(offsets if pa.types.is_large_list(data_type) else offsets.astype(np.int32))]
    buffers = [None] if pa.types.is_fixed_size_list(data_type) else [None, *offset_buffers]
    return pa.Array.from_buffers(data_type, len(indices), buffers, children=[items])
