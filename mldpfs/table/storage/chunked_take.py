"""A `take` for tables of any size. Arrow's builds one array for each column, whose 32-bit offsets end at 2 GiB."""

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.slices import copy_nested_slices
from mldpfs.arrow.spill import take_from_chunks, take_rows
from mldpfs.table.storage.row_sizes import measure_row_sizes

MAX_CHUNK_BYTES = 256 << 20


def take_chunked(rows: pa.Table, indices: Indices) -> pa.Table:
    """Return the rows at `indices`, in chunks that exceed `MAX_CHUNK_BYTES` by at most one row."""
    if not len(indices) or rows.nbytes * int(np.bincount(indices).max()) <= MAX_CHUNK_BYTES:
        return take_rows(copy_nested_slices(rows), indices) if len(indices) else rows.slice(0, 0)
    batches = [copy_nested_slices(pa.Table.from_batches([batch])) for batch in rows.to_batches()]
    row_sizes = np.concatenate(
        [measure_row_sizes(batch, batch.column_names, follow_extents=False) for batch in batches]
    )
    chunk_ids = compute_offsets(row_sizes[indices])[:-1] // MAX_CHUNK_BYTES
    rows = pa.concat_tables(batches)
    chunk_starts = np.flatnonzero(np.diff(chunk_ids)) + 1
    return pa.concat_tables(take_from_chunks(rows, chunk_indices) for chunk_indices in np.split(indices, chunk_starts))
