"""Buffering of tables that may not fit in memory, by spilling them to unnamed temporary files."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import compute_offsets, from_indices
from mldpfs.arrow.detach import detach_rows
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.slices import copy_nested_slices
from mldpfs.arrow.types import widen_dictionary_indices

_QUEUE_MEMORY_BYTES = 32 << 20
_QUEUE_MAX_FILE_BYTES = 16 << 30
_TABLE_MEMORY_BYTES = 128 << 20
_BATCH_BYTES = 64 << 20


class SpillQueue:
    """A first-in, first-out queue of tables with any schemas. Beyond a memory limit, they are stored on disk."""

    def __init__(self) -> None:
        self._buffered_tables: list[pa.Table] = []
        self._file: IO[bytes] | None = None
        self._file_ranges: list[tuple[int, int]] = []
        self._total_bytes = 0
        self._max_bytes = _QUEUE_MEMORY_BYTES + min(
            shutil.disk_usage(tempfile.gettempdir()).free // 4, _QUEUE_MAX_FILE_BYTES
        )

    @property
    def is_full(self) -> bool:
        """Whether the queue is over its disk budget. A caller that can reread its input should stop adding."""
        return self._total_bytes > self._max_bytes

    def add(self, table: pa.Table) -> None:
        self._total_bytes += table.get_total_buffer_size()
        if self._total_bytes <= _QUEUE_MEMORY_BYTES:
            self._buffered_tables.append(table)
            return
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        start = self._file.seek(-self._file.tell() % mmap.ALLOCATIONGRANULARITY, os.SEEK_CUR)
        with pa.ipc.new_stream(self._file, table.schema) as writer:
            writer.write_table(table)
        self._file_ranges.append((start, self._file.tell() - start))

    def drain(self) -> Iterator[pa.Table]:
        """Yield the tables in order, and close the queue."""
        try:
            while self._buffered_tables:
                yield self._buffered_tables.pop(0)
            if self._file:
                self._file.flush()
                for start, size in self._file_ranges:
                    # One mapping per table, so that each is unmapped when its table is freed.
                    mapped = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
                    yield pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()
        finally:
            self.close()

    def close(self) -> None:
        self._buffered_tables = []
        if self._file:
            self._file.close()


def concat_with_spill(schema: pa.Schema, tables: Iterable[pa.Table]) -> pa.Table:
    """Concatenate `tables`: in memory if the result is small, and otherwise in a memory-mapped file."""
    tables, buffered, buffered_bytes = iter(tables), [pa.Table.from_batches([], schema)], 0
    for rows in tables:
        buffered.append(rows)
        buffered_bytes += rows.nbytes
        if buffered_bytes > _TABLE_MEMORY_BYTES:
            break
    else:
        return copy_nested_slices(pa.concat_tables(buffered).combine_chunks())
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for rows in chain((buffered.pop(0) for _ in range(len(buffered))), tables):
                writer.write_table(rows, max_chunksize=len(rows) * _BATCH_BYTES // max(rows.nbytes, 1) + 1)
        file.flush()
        return pa.ipc.open_stream(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))).read_all()


def take_from_chunks(rows: pa.Table, indices: Indices) -> pa.Table:
    """Like `Table.take`, but without first concatenating all chunks in memory."""
    batches = rows.to_batches()
    if len(batches) <= 1 or not len(indices):
        return (rows if len(indices) else rows.slice(0, 0)).take(from_indices(indices))
    order = np.argsort(indices, kind="stable")
    sorted_indices, starts = indices[order], compute_offsets(np.array([len(batch) for batch in batches]))
    bounds = sorted_indices.searchsorted(starts)
    sorted_rows = pa.Table.from_batches(
        batches[index].take(from_indices(sorted_indices[bounds[index] : bounds[index + 1]] - starts[index]))
        for index in np.flatnonzero(np.diff(bounds)).tolist()
    )
    return sorted_rows if (np.diff(indices) >= 0).all() else take_rows(sorted_rows, np.argsort(order))


def take_rows(rows: pa.Table, indices: Indices) -> pa.Table:
    """Like `Table.take`, but also for chunks whose dictionaries together overflow their index type."""
    try:
        return rows.take(from_indices(indices))
    except pa.ArrowInvalid:
        wide_schema = pa.schema(map(widen_dictionary_indices, rows.schema))
        if wide_schema == rows.schema:
            raise
    return _narrow_dictionary_indices(rows.cast(wide_schema).take(from_indices(indices)), rows.schema)


def _narrow_dictionary_indices(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `rows` to `schema`, bisecting them until the dictionary entries of each chunk fit its index types."""
    rows = detach_rows(rows)
    try:
        return rows.cast(schema)
    except pa.ArrowInvalid:
        if len(rows) == 1:
            raise
    middle = len(rows) // 2
    return pa.concat_tables(_narrow_dictionary_indices(half, schema) for half in (rows[:middle], rows[middle:]))
