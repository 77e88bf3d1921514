"""Rewriting the layout of a table after many appends and edits."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, from_indices
from mldpfs.arrow.hashing import Indices
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.packs import ExtentArrays, is_link
from mldpfs.store.uploader import Uploader
from mldpfs.table.query.view import View
from mldpfs.table.storage.pack_writer import pack_columns
from mldpfs.table.storage.table import Table
from mldpfs.table.write.row_order import apply_row_order
from mldpfs.table.write.writer import split_into_blocks, write_blocks

MAX_PACKS_PER_BLOCK = 4  # on average; above this, reading is slower than it need be


def compact_table(
    uploader: Uploader, table: Table, sort_by: str | Sequence[str] | None = None, hash_order: bool = False
) -> Manifest:
    """Return `table` in full blocks, each with its own pack, and with one run for each index.

    Equal objects are reused.
    """
    old = table.manifest

    def repack_block(rows: pa.Table) -> pa.Table:
        for column in old.packed_columns:
            rows = _repack_column(uploader, table, rows, column, _find_packs_to_replace(combine_chunks(rows[column])))
        return rows

    tables = apply_row_order(View.from_table(table).scan(stored=True), sort_by, hash_order, old.key)
    new = write_blocks(
        uploader, old, map_with_prefetch("blocks", repack_block, split_into_blocks(old, tables, False), max_pending=8)
    )
    return replace(new, appends=() if sort_by or hash_order else old.appends, tables=old.tables)


def is_fragmented(table: Table) -> bool:
    """Return whether the cells of a block lie in too many packs, estimated from a sample of blocks."""
    block_count = len(table.block_starts) - 1
    sample = np.unique(np.linspace(0, block_count - 1, 8).astype(int)).tolist() if block_count else []
    for column in table.manifest.packed_columns:
        view, pack_counts = View.from_table(table).select([column]), []
        for block in sample:
            extents = ExtentArrays(combine_chunks(view.read_stored_block(block)[0]))
            pack_counts.append(min(len(extents.list_pack_ids()), len(extents.row_starts) - 1))
        if sum(pack_counts) > MAX_PACKS_PER_BLOCK * len(pack_counts):
            return True
    return False


def _find_packs_to_replace(cells: pa.Array) -> set[str]:
    """Return the packs of several cells that `cells` use, or none if there is just one and `cells` fill it."""
    ranges = _group_ranges_by_pack(ExtentArrays(cells))
    multi_cell_packs = {
        pack for pack, pack_ranges in ranges.items() if pack_ranges[:, 1].min() < ObjectId.parse(pack).size
    }
    if len(multi_cell_packs) == 1 and all(_is_pack_covered(ranges[pack], pack) for pack in multi_cell_packs):
        return set()
    return multi_cell_packs


def _find_rows_in_packs(cells: pa.Array, packs: Collection[str]) -> Indices:
    """Return the indices of the `cells` that have an extent in one of `packs`."""
    extents = ExtentArrays(cells)
    pack_indices = [
        index for index in np.unique(extents.pack_indices).tolist() if extents.get_pack_name(index) in packs
    ]
    return np.unique(
        extents.row_starts.searchsorted(np.flatnonzero(np.isin(extents.pack_indices, pack_indices)), "right") - 1
    )


def _repack_column(uploader: Uploader, table: Table, rows: pa.Table, column: str, packs: Collection[str]) -> pa.Table:
    """Return one block of stored rows, with the cells of `column` that lie in `packs` moved to a new pack."""
    cells = combine_chunks(rows[column])
    moved_rows = _find_rows_in_packs(cells, packs)
    if not len(moved_rows):
        return rows
    # Reordered rows need a few cells from each of many packs, so a pack is fetched whole only if it stays cached.
    whole_packs = table.manifest.size < table.objects.cache.max_bytes
    stored = rows.select([column]).take(from_indices(moved_rows))
    materialized = table.read_packed_cells(stored, (0, table.manifest.row_count), whole_packs)
    moved = pack_columns(uploader, materialized, [column], table.manifest.block_bytes)[0]
    order = np.arange(len(rows))
    order[moved_rows] = np.arange(len(moved_rows)) + len(rows)
    column_index = rows.column_names.index(column)
    return rows.set_column(
        column_index, rows.field(column_index), pa.chunked_array([cells, *moved.chunks]).take(from_indices(order))
    )


def _group_ranges_by_pack(extents: ExtentArrays) -> dict[str, Indices]:
    """Return the (offset, length) pairs in each pack. Links are omitted."""
    order = np.argsort(extents.pack_indices, kind="stable")
    pairs = np.stack([extents.offsets, extents.lengths], axis=1)
    pack_groups = np.split(order, np.flatnonzero(np.diff(extents.pack_indices[order])) + 1) if len(order) else []
    ranges_by_pack = {
        extents.get_pack_name(int(extents.pack_indices[indices[0]])): pairs[indices] for indices in pack_groups
    }
    return {pack: ranges for pack, ranges in ranges_by_pack.items() if not is_link(pack)}


def _is_pack_covered(ranges: Indices, pack: str) -> bool:
    """Return whether the (offset, length) pairs cover every byte of `pack`."""
    offsets, lengths = ranges[np.argsort(ranges[:, 0])].T
    max_stops = np.maximum.accumulate(offsets + lengths)
    return bool(
        offsets[0] == 0 and max_stops[-1] == ObjectId.parse(pack).size and (offsets[1:] <= max_stops[:-1]).all()
    )
