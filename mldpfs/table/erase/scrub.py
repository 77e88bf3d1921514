"""Removing rows from a table so that none of their bytes remain in a segment, a dictionary or a pack."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import from_indices
from mldpfs.arrow.hashing import Indices
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Group, Manifest
from mldpfs.store.uploader import METADATA_RATIO, Uploader
from mldpfs.table.erase.dictionaries import has_dictionary
from mldpfs.table.erase.pack_rewriter import PackRewriter
from mldpfs.table.index.runs import IndexReader
from mldpfs.table.query.view import View
from mldpfs.table.storage.group_reader import GroupReader
from mldpfs.table.storage.group_writer import GroupWriter
from mldpfs.table.storage.pages import write_pages
from mldpfs.table.storage.table import Table
from mldpfs.table.update.edit import NO_ROWS, IndexRunCache, SegmentTransform, edit_rows


def erase_rows(uploader: Uploader, table: Table, row_indices: Indices = NO_ROWS, any_pack: bool = True) -> Manifest:
    """Scrub one table. With `any_pack`, also remove the bytes that earlier deletions and updates left in packs."""
    return scrub_table(uploader, table, row_indices, PackRewriter([(table, row_indices)], any_pack))


def scrub_table(
    uploader: Uploader, table: Table, rows: Indices, pack_rewriter: PackRewriter, run_cache: IndexRunCache | None = None
) -> Manifest:
    """Return `table` without the sorted row indices `rows`, and with the dirty packs of `pack_rewriter` replaced."""
    manifest = table.manifest
    transforms: dict[Group, SegmentTransform] = {}
    for reader in table.group_readers:
        # A segment's own schema, because a package's may hold columns that the package leaves out.
        schemas = [reader.load_segment(reader.find_segment(0)).schema] if manifest.row_count else []
        if reader.group.columns[0] not in manifest.packed_columns and any(
            has_dictionary(field.type) for schema in schemas for field in schema
        ):
            transforms[reader.group] = lambda rows: rows  # rewriting a segment drops its unused entries
        elif reader.group.columns[0] in manifest.packed_columns and pack_rewriter.has_dirty_pack(table):
            transforms[reader.group] = lambda cells: pack_rewriter.rewrite_extents(uploader, cells)
    unfiltered = Table(table.objects, replace(manifest, selection=None, meta={}))
    edited = replace(
        edit_rows(uploader, unfiltered, deleted=rows, transforms=transforms, run_cache=run_cache), meta=manifest.meta
    )
    if manifest.selection is None or not len(rows):
        return replace(edited, selection=manifest.selection, blocks=edited.blocks if len(rows) else manifest.blocks)
    return _rewrite_selection(
        uploader, Table(table.objects, edited), GroupReader(table.objects, manifest.selection), rows
    )


def find_rows_with_values(table: Table, column: str, values: pa.Array) -> Indices:
    """Return the sorted indices of the rows, selected or not, whose `column` has one of `values`."""
    if column in table.manifest.indexes:
        entries = IndexReader(table.objects, table.manifest.indexes[column]).find_entries(values.to_pylist())
        return np.sort(np.array([] if entries is None else entries["row"].to_numpy(), np.int64))

    def search(row_range: tuple[int, int]) -> Indices:
        column_values = table.materialize(table.read(*row_range, [column]), row_range)[0].cast(values.type)
        return np.flatnonzero(pc.is_in(column_values, value_set=values).to_numpy()) + row_range[0]

    row_ranges = View.from_table(Table(table.objects, replace(table.manifest, selection=None))).iter_row_ranges(
        [column]
    )
    return np.concatenate([np.zeros(0, np.int64), *map_with_prefetch("blocks", search, row_ranges)])


def _rewrite_selection(uploader: Uploader, table: Table, old_selection: GroupReader, removed: Indices) -> Manifest:
    """Return the manifest of `table` with `old_selection`, less the sorted row indices `removed`."""
    writer = GroupWriter(uploader, pa.schema({"selected": pa.bool_()}), METADATA_RATIO)
    starts = table.block_starts
    counts_before = np.zeros(len(starts), np.int64)  # selected rows before each block
    for segment in old_selection.iter_segments():
        first, end = removed.searchsorted([segment.start, segment.stop])
        mask = np.delete(old_selection.load_segment(segment)["selected"].to_numpy(), removed[first:end] - segment.start)
        counts_before += np.concatenate([[0], np.cumsum(mask)])[np.clip(starts - (segment.start - first), 0, len(mask))]
        if len(mask):
            writer.add(pa.table({"selected": mask}))
            writer.end_segment()
    blocks = table.blocks.select([name for name in table.blocks.column_names if name != "selected"])
    blocks = blocks.append_column("selected", from_indices(np.diff(counts_before)))
    return replace(table.manifest, selection=writer.finish(), blocks=write_pages(uploader, blocks))
