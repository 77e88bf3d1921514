"""Content-defined chunking of rows, so that an insertion moves only the boundaries near it."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from mldpfs.arrow.hashing import Hashes, Indices

_MIN_BATCH_ROWS = 1024  # smaller batches are joined before they are measured


def split_by_content(
    tables: Iterable[pa.Table],
    target_bytes: int,
    measure: Callable[[pa.Table], Indices],
    score: Callable[[pa.Table], Hashes],
) -> Iterator[pa.Table]:
    """Yield chunks of 0.5 to 1.5 times `target_bytes`. Each ends before the row with the lowest `score` in that range.

    `measure` returns the size of each row. The boundaries do not depend on how `tables` divides the rows.
    """
    buffered: list[pa.Table] = []
    buffered_sizes: list[Indices] = []
    total_bytes = 0
    for table in _iter_even_batches(tables, target_bytes):
        buffered.append(table)
        buffered_sizes.append(measure(table))
        total_bytes += int(buffered_sizes[-1].sum())
        while total_bytes > 3 * target_bytes // 2:
            rows, row_sizes = pa.concat_tables(buffered), np.concatenate(buffered_sizes)
            offsets = np.cumsum(row_sizes) - row_sizes
            low, high = offsets.searchsorted([target_bytes // 2, 3 * target_bytes // 2], "right").tolist()
            boundary = low + int(score(rows.slice(low, high - low)).argmin()) if low < high else low
            yield rows.slice(0, boundary)
            buffered, buffered_sizes, total_bytes = (
                [rows.slice(boundary)],
                [row_sizes[boundary:]],
                int(row_sizes[boundary:].sum()),
            )
    if total_bytes:
        yield pa.concat_tables(buffered)


def _iter_even_batches(tables: Iterable[pa.Table], target_bytes: int) -> Iterator[pa.Table]:
    """Yield the rows in contiguous batches that are neither tiny nor far above `target_bytes`."""
    buffered: list[pa.RecordBatch] = []
    row_count = size_bytes = 0
    for table in tables:
        for batch in table.to_batches():
            batch_bytes = batch.nbytes
            step = max(1, len(batch) * target_bytes // max(batch_bytes, 1))
            for start in range(0, len(batch), step):
                buffered.append(batch.slice(start, step))
                row_count += len(buffered[-1])
                size_bytes += batch_bytes * len(buffered[-1]) // len(batch)
                if row_count >= _MIN_BATCH_ROWS or size_bytes >= target_bytes // 8:
                    yield pa.Table.from_batches(buffered).combine_chunks()
                    buffered, row_count, size_bytes = [], 0, 0
    if buffered:
        yield pa.Table.from_batches(buffered).combine_chunks()
