"""Writing rows as the objects of a new manifest, in bounded memory. Nothing here is visible until it is committed."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, from_indices
from mldpfs.arrow.hashing import Hashes, Indices
from mldpfs.arrow.types import is_ragged
from mldpfs.runtime.pools import map_all, map_with_prefetch
from mldpfs.spec.manifest import Group, Manifest
from mldpfs.spec.packs import CELL_TYPE, ExtentArrays
from mldpfs.store.uploader import BULK_RATIO, METADATA_RATIO, Uploader
from mldpfs.table.index.runs import IndexWriter
from mldpfs.table.storage.chunker import split_by_content
from mldpfs.table.storage.group_writer import GroupWriter
from mldpfs.table.storage.pack_writer import pack_columns
from mldpfs.table.storage.pages import write_pages
from mldpfs.table.storage.row_sizes import compute_fingerprints, measure_row_sizes
from mldpfs.table.storage.table import get_stored_schema
from mldpfs.table.write.layout import clear_rows

_MIN_ROW_BYTES = 8  # limits the row count of a block
_MAX_FINGERPRINT_COLUMNS = 8


def write_materialized_rows(uploader: Uploader, layout: Manifest, tables: Iterable[pa.Table]) -> Manifest:
    """Write materialized rows with the schema and layout of `layout`, and return their manifest."""
    return write_stored_rows(uploader, layout, to_stored_form(uploader, layout, tables))


def to_stored_form(uploader: Uploader, layout: Manifest, tables: Iterable[pa.Table]) -> Iterable[pa.Table]:
    """Upload the packs of materialized rows, and yield the rows in stored form."""
    if not layout.packed_columns:
        return tables
    return map_with_prefetch(
        "blocks",
        lambda rows: pack_columns(uploader, rows, layout.packed_columns, layout.block_bytes),
        split_into_blocks(layout, tables),
        12,
    )


def write_stored_rows(uploader: Uploader, layout: Manifest, tables: Iterable[pa.Table]) -> Manifest:
    """Write rows in stored form, whose packs exist, and return their manifest."""
    return write_blocks(uploader, layout, split_into_blocks(layout, tables))


def write_blocks(uploader: Uploader, layout: Manifest, tables: Iterable[pa.Table]) -> Manifest:
    """Write each of `tables`, in stored form, as one block, and return their manifest."""
    schema = get_stored_schema(layout)
    uploads: deque[Future[Any]] = deque()
    writers = {group: create_group_writer(uploader, layout, group, uploads) for group in layout.groups}
    indexes = {column: IndexWriter(layout, column) for column in layout.indexes}
    list_columns = [field.name for field in schema if is_ragged(field.type)]
    blocks: list[dict[str, Any]] = []
    for rows in tables:
        boundary_hash = int(compute_fingerprints(rows.slice(0, 1), _get_fingerprint_columns(layout))[0]) / 2**64
        for group, writer in writers.items():
            size_bytes = int(measure_row_sizes(rows, group.columns, follow_extents=False).sum())
            writer.add(rows, size_bytes)
            if _should_end_segment(
                writer.buffered_bytes / layout.block_bytes, size_bytes / layout.block_bytes, boundary_hash
            ):
                writer.end_segment()
        for index in indexes.values():
            index.add(rows)
        items = {name: sum(len(chunk.flatten()) for chunk in rows[name].chunks) for name in list_columns}
        blocks.append({"rows": len(rows), "bytes": int(measure_row_sizes(rows, schema.names).sum()), "items": items})
    for writer in writers.values():
        writer.end_segment()
    return replace(
        clear_rows(layout),
        row_count=sum(block["rows"] for block in blocks),
        size=sum(block["bytes"] for block in blocks),
        indexes=dict(zip(indexes, map_all("blocks", lambda index: index.finish(uploader), indexes.values()))),
        groups=tuple(writer.finish() for writer in writers.values()),
        blocks=write_pages(uploader, pa.Table.from_pylist(blocks, _build_block_schema(list_columns))),
    )


def create_group_writer(
    uploader: Uploader, layout: Manifest, group: Group, uploads: deque[Future[Any]] | None = None
) -> GroupWriter:
    """Return a writer for one column group of `layout`."""
    max_compression_ratio = (
        METADATA_RATIO if layout.kind == "files" or group.columns[0] in layout.packed_columns else BULK_RATIO
    )
    return GroupWriter(
        uploader, pa.schema(map(get_stored_schema(layout).field, group.columns)), max_compression_ratio, uploads
    )


def build_block_entries(row_counts: Indices, sizes: Indices, items: dict[str, Indices]) -> pa.Table:
    """Return the entries of a list of blocks. `items` has the item counts of each list column."""
    schema = _build_block_schema(list(items))
    counts = pa.Array.from_buffers(
        schema.field("items").type,
        len(row_counts),
        [None],
        children=[from_indices(item_counts) for item_counts in items.values()],
    )
    return pa.Table.from_arrays([from_indices(row_counts), from_indices(sizes), counts], schema=schema)


def _build_block_schema(list_columns: list[str]) -> pa.Schema:
    return pa.schema(
        {"rows": pa.int64(), "bytes": pa.int64(), "items": pa.struct(dict.fromkeys(list_columns, pa.int64()))}
    )


def _should_end_segment(buffered_blocks: float, added_blocks: float, boundary_hash: float) -> bool:
    """Return whether a segment ends here. Sizes are in blocks, and `boundary_hash` is from 0 to 1.

    The largest group ends a segment with every block. A smaller group ends one at a content-defined boundary.
    """
    return buffered_blocks >= 1.5 or (buffered_blocks >= 0.45 and boundary_hash < added_blocks / 0.45)


def _get_fingerprint_columns(layout: Manifest) -> list[str]:
    return [layout.key] if layout.key else layout.schema.names[:_MAX_FINGERPRINT_COLUMNS]


def split_into_blocks(layout: Manifest, tables: Iterable[pa.Table], follow_packs: bool = True) -> Iterator[pa.Table]:
    """Yield the rows in blocks of about `block_bytes` for the largest group. `follow_packs` aligns them with packs."""

    def measure(rows: pa.Table) -> Indices:
        sizes = np.full(len(rows), _MIN_ROW_BYTES)
        for group in layout.groups:
            np.maximum(sizes, measure_row_sizes(rows, group.columns), out=sizes)
        return sizes

    def compute_scores(rows: pa.Table) -> Hashes:
        scores = compute_fingerprints(rows, _get_fingerprint_columns(layout)) | np.uint64(1)
        if follow_packs and layout.packed_columns and rows[layout.packed_columns[0]].type == CELL_TYPE:
            # Prefer a boundary where a pack starts: a block then needs one pack, and a pack one block.
            extents = ExtentArrays(combine_chunks(rows[layout.packed_columns[0]]))
            nonempty = np.flatnonzero(np.diff(extents.row_starts))
            scores[nonempty[extents.offsets[extents.row_starts[nonempty]] == 0]] = 0
        return scores

    return split_by_content(tables, layout.block_bytes, measure, compute_scores)
