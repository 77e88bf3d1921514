"""Writing a manifest that holds only the rows of a view."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import from_indices
from mldpfs.spec.manifest import Manifest, Pages
from mldpfs.store.uploader import METADATA_RATIO, Uploader
from mldpfs.table.index.key_lookup import ABSENT, lookup_row_indices
from mldpfs.table.query.view import SELECTIVITY_KEY, View
from mldpfs.table.storage.categories import Category, drop_categories, list_categories, list_shared_columns
from mldpfs.table.storage.group_writer import GroupWriter
from mldpfs.table.storage.pages import write_pages
from mldpfs.table.storage.table import Table
from mldpfs.table.update.edit import map_append_starts, rewrite_blocks

_SELECTION_SCHEMA = pa.schema({"selected": pa.bool_()})
_MAX_COPIED_FRACTION = 0.5  # a view is copied only if it needs less than this fraction of the bytes fetched
_MAX_OVERFETCH_RATIO = 0.2  # unused bytes that a reader may fetch, for each byte that it needs
_ROWS_PER_SEGMENT = 8 << 20


def write_subset(uploader: Uploader, view: View) -> Manifest:
    """Return a manifest with a selection over the table's segments, or with a copy if most of their bytes are unused.

    Packed cells are fetched by range, so a copy still refers to the table's packs.
    """
    table, selection = view.table, view.selection
    if selection is None or len(view) == table.manifest.row_count:
        return table.manifest
    if len(view) and _should_copy(view):
        unused = _find_unselected_categories(view)
        copy = rewrite_blocks(uploader, table, (drop_categories(rows, unused) for rows in view.scan(stored=True)))
        meta = copy.meta | ({SELECTIVITY_KEY: view.selectivity} if copy.packed_columns else {})
        appends = map_append_starts(copy, view.list_row_indices().searchsorted, copy.row_count)
        return replace(
            copy, appends=appends, meta=meta, tables=_filter_tree_table(uploader, Table(table.objects, copy))
        )
    writer = GroupWriter(uploader, _SELECTION_SCHEMA, METADATA_RATIO)
    for start in range(0, table.manifest.row_count, _ROWS_PER_SEGMENT):
        writer.add(
            pa.table(
                [selection.mask(start, min(start + _ROWS_PER_SEGMENT, table.manifest.row_count))],
                schema=_SELECTION_SCHEMA,
            )
        )
        writer.end_segment()
    blocks = table.blocks.append_column("selected", from_indices(view.block_row_counts))
    return replace(table.manifest, selection=writer.finish(), blocks=write_pages(uploader, blocks))


def _find_unselected_categories(view: View) -> set[Category]:
    """Return the categories that the segments of `view` store and none of its rows uses."""
    stored: set[Category] = set()
    used: set[Category] = set()
    if columns := list_shared_columns(view.schema):
        for rows in view.select(columns).scan(stored=True):
            stored |= list_categories(rows, used_only=False)
            used |= list_categories(rows)
    return stored - used


def _filter_tree_table(uploader: Uploader, copy: Table) -> dict[str, Pages]:
    """Return the side table of file modes for the files in `copy`. A filter selects no empty directory."""
    if (tree := copy.read_side_table("tree")) is None:
        return {}
    return {"tree": write_pages(uploader, tree.filter(lookup_row_indices(copy, tree["path"]) != ABSENT))}


def _should_copy(view: View) -> bool:
    """Return whether reading `view` from the table's own segments would fetch too many unused bytes."""
    table, starts = view.table, view.table.block_starts
    selected_block_counts = np.concatenate([[0], np.cumsum(view.block_row_counts > 0)])
    fetched_bytes = total_bytes = 0
    for segment in (segment for reader in table.group_readers for segment in reader.iter_segments()):
        total_bytes += segment.object.uncompressed_size
        if (
            selected_block_counts[starts.searchsorted(segment.stop)]
            > selected_block_counts[starts.searchsorted(segment.start, "right") - 1]
        ):
            fetched_bytes += segment.object.uncompressed_size
    needed_bytes = view.selectivity * total_bytes
    return (
        needed_bytes < _MAX_COPIED_FRACTION * fetched_bytes
        and fetched_bytes - needed_bytes > _MAX_OVERFETCH_RATIO * view.selectivity * table.manifest.size
    )
