"""Writing cells into packs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from blake3 import blake3

from mldpfs.arrow.arrays import Bytes, BytesLike, as_bytes, combine_chunks, compute_offsets, get_value_offsets, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.packs import (
    CELL_TYPE,
    DIGEST_BYTES,
    Cell,
    Extent,
    assemble_cells,
    build_cell_array,
    compute_cell_digest,
    compute_chunk_checksums,
)
from mldpfs.store.uploader import NO_COMPRESSION_RATIO, Uploader


def pack_small_cells(
    uploader: Uploader, joined: BytesLike, sizes: Indices, digests: Sequence[bytes] | None = None
) -> pa.Array:
    """Upload `joined`, the concatenated contents of cells with these `sizes`, as one pack. Return the cells."""
    view, starts = memoryview(joined), compute_offsets(sizes)  # type: ignore[arg-type]
    contents = [view[start:stop] for start, stop in pairwise(starts.tolist())]
    nonempty = np.flatnonzero(sizes)
    packs = [str(uploader.put(view, NO_COMPRESSION_RATIO))] if len(nonempty) else []
    columns = [
        pa.DictionaryArray.from_arrays(np.zeros(len(nonempty), np.int32), pa.array(packs, pa.string())),
        starts[nonempty],
        sizes[nonempty],
        pa.array([compute_chunk_checksums(content) for content in contents if content], pa.binary()),
    ]
    return assemble_cells(list(map(compute_cell_digest, contents)) if digests is None else digests, sizes > 0, columns)


def pack_large_cell(uploader: Uploader, pieces: Iterable[BytesLike], max_pending: int = 8) -> Cell:
    """Upload one cell with a pack for each of `pieces`. Equal sizes let an edited file share its other packs."""
    hasher = blake3()

    def iter_hashed() -> Iterator[BytesLike]:
        for piece in pieces:
            hasher.update(memoryview(piece))  # type: ignore[arg-type]
            yield piece

    def upload(piece: BytesLike) -> Extent:
        return Extent(str(uploader.put(piece, NO_COMPRESSION_RATIO)), 0, len(piece), compute_chunk_checksums(piece))

    extents = list(map_with_prefetch("objects", upload, iter_hashed(), max_pending))
    return Cell(hasher.digest(DIGEST_BYTES), extents)


def pack_columns(uploader: Uploader, rows: pa.Table, columns: Sequence[str], pack_bytes: int) -> pa.Table:
    """Upload `columns` of about one block of materialized rows as packs, and return the rows in stored form."""
    for column in columns:
        field = rows.schema.field(column)
        cells = _pack_array(uploader, combine_chunks(rows[column]), pack_bytes)
        rows = rows.set_column(rows.column_names.index(column), field.with_type(CELL_TYPE), cells)
    return rows


def _pack_array(uploader: Uploader, array: pa.Array, pack_bytes: int) -> pa.Array:
    """Upload a binary array: small values in one pack, and each value above `pack_bytes` in packs of its own."""
    is_valid = to_numpy(array.is_valid())
    is_large = np.diff(get_value_offsets(array)) > pack_bytes
    small, large = np.flatnonzero(is_valid & ~is_large), np.flatnonzero(is_valid & is_large)
    small_values = array if len(small) == len(array) else array.take(small)
    cells = pack_small_cells(
        uploader, _get_value_bytes(small_values), np.diff(get_value_offsets(small_values)).astype(np.int64)
    )
    if small_values is array:
        return cells

    def split_cell(row_index: int) -> list[BytesLike]:
        content = _get_value_bytes(array.slice(row_index, 1))
        return [content[offset : offset + pack_bytes] for offset in range(0, len(content), pack_bytes)]

    large_cells = build_cell_array(
        [*(pack_large_cell(uploader, split_cell(row_index)) for row_index in large.tolist()), None]
    )
    order = np.full(len(array), len(small) + len(large))
    order[np.concatenate([small, large])] = np.arange(len(small) + len(large))
    return pa.concat_arrays([cells, large_cells]).take(order)


def _get_value_bytes(array: pa.Array) -> Bytes:
    """Return the concatenated values of a binary array, without a copy."""
    offsets = get_value_offsets(array)
    return as_bytes(array.buffers()[2] or b"")[offsets[0] : offsets[-1]]
