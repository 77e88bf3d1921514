"""Deleting and updating rows by row index. Only the segments that hold them are rewritten."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks, from_indices, to_numpy
from mldpfs.arrow.external_sort import merge_sorted_runs
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.slices import copy_nested_slices
from mldpfs.arrow.spill import take_from_chunks
from mldpfs.arrow.types import is_ragged
from mldpfs.errors import InvalidArgument
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Group, IndexRun, Manifest, Pages
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.runs import IndexReader, IndexWriter, write_index_run
from mldpfs.table.query.view import View
from mldpfs.table.storage.categories import (
    Category,
    drop_categories,
    find_unused_categories,
    list_categories,
    list_shared_columns,
)
from mldpfs.table.storage.group_reader import GroupReader
from mldpfs.table.storage.pages import SEGMENTS_PER_PAGE, read_pages, write_pages
from mldpfs.table.storage.row_sizes import count_list_items, measure_row_sizes
from mldpfs.table.storage.table import Table
from mldpfs.table.write.writer import build_block_entries, create_group_writer, write_stored_rows

NO_ROWS: Indices = np.zeros(0, np.int64)
_MAX_BLOCK_GROWTH = 4  # a table is split into new blocks when one exceeds this multiple of its target size

SegmentTransform = Callable[[pa.Table], pa.Table]
IndexRunCache = dict[tuple[Group, bytes], tuple[IndexRun, ...]]  # by index run and the rows deleted from it


@dataclass(frozen=True)
class _Change:
    """The deletions and updates of one edit."""

    deleted: Indices  # sorted, like `updated`
    updated: Indices
    values: pa.Table
    sources: Indices  # the row of `values` for each updated row


def edit_rows(
    uploader: Uploader,
    table: Table,
    deleted: Indices = NO_ROWS,
    updated: Indices = NO_ROWS,
    values: pa.Table | None = None,
    sources: Indices | None = None,
    transforms: dict[Group, SegmentTransform] | None = None,
    run_cache: IndexRunCache | None = None,
) -> Manifest:
    """Return `table` without the rows `deleted`, and with some columns of the distinct rows `updated` replaced.

    `values` is in stored form, and its row `sources[i]` (by default, `i`) goes to `updated[i]`. A deletion overrides
    an update. Every segment of a group in `transforms` passes through its function, and loses its unused categories.
    Edits that share an uploader and a `run_cache` rewrite each index run only once.
    """
    manifest = table.manifest
    if "recipe" in manifest.meta or manifest.selection is not None:
        raise InvalidArgument("a package cannot be changed: change its dataset or annotations, and refresh it")
    deleted = np.unique(deleted)
    order = np.argsort(updated, kind="stable")
    order = order[~np.isin(updated[order], deleted)]
    values = pa.table({}) if values is None else values
    run_cache = {} if run_cache is None else run_cache
    change = _Change(deleted, updated[order], values, order if sources is None else sources[order])
    if not (len(deleted) or len(order) or transforms) or not manifest.row_count:
        return manifest
    blocks = _BlockSizes(table, deleted)
    groups = tuple(
        _edit_group(uploader, manifest, reader, change, blocks, (transforms or {}).get(reader.group))
        for reader in table.group_readers
    )
    row_count = manifest.row_count - len(deleted)
    edited = replace(
        manifest,
        row_count=row_count,
        size=int(blocks.bytes[blocks.rows > 0].sum()),
        blocks=write_pages(uploader, blocks.build_entries()),
        groups=groups,
        indexes={column: _edit_index(uploader, table, column, change, run_cache) for column in manifest.indexes},
        appends=map_append_starts(manifest, lambda starts: starts - deleted.searchsorted(starts), row_count),
        tables=_edit_side_tables(uploader, table, deleted),
    )
    return rewrite_blocks(uploader, Table(table.objects, edited)) if blocks.has_oversized_block() else edited


def rewrite_blocks(uploader: Uploader, table: Table, tables: Iterable[pa.Table] | None = None) -> Manifest:
    """Return the rows of `table`, or `tables` in stored form, in new blocks and segments."""
    old = table.manifest
    new = write_stored_rows(uploader, old, View.from_table(table).scan(stored=True) if tables is None else tables)
    return replace(new, appends=old.appends, tables=old.tables)


def map_append_starts(
    manifest: Manifest, map_row_indices: Callable[[Indices], Indices], row_count: int
) -> tuple[int, ...]:
    """Return the row index at which each append starts after `map_row_indices`, omitting empty appends."""
    return tuple(sorted(set(map_row_indices(np.array(manifest.appends, np.int64)).tolist()) - {0, row_count}))


class _BlockSizes:
    """The row counts and sizes of the blocks, adjusted as rows are removed and added."""

    def __init__(self, table: Table, deleted: Indices) -> None:
        self._starts = table.block_starts
        self._original_bytes = to_numpy(table.blocks["bytes"])
        self._max_bytes = _MAX_BLOCK_GROWTH * table.manifest.block_bytes * len(table.group_readers)
        self.rows = np.diff(self._starts - deleted.searchsorted(self._starts))
        self.bytes = self._original_bytes.copy()
        items = combine_chunks(table.blocks["items"])
        self._items = {field.name: to_numpy(items.field(field.name)).copy() for field in items.type}

    def add_rows(self, sign: int, row_indices: Indices, rows: pa.Table) -> None:
        """Add (`sign` 1) or subtract (`sign` -1) the sizes of `rows` in the blocks that hold `row_indices`."""
        if len(row_indices):
            blocks = self._starts.searchsorted(row_indices, "right") - 1
            np.add.at(self.bytes, blocks, sign * measure_row_sizes(rows, rows.column_names))
            for field in rows.schema:
                if is_ragged(field.type):
                    np.add.at(self._items[field.name], blocks, sign * count_list_items(rows, field.name))

    def has_oversized_block(self) -> bool:
        """Return whether a block of several rows has grown beyond the size limit."""
        return bool(((self.bytes > np.maximum(self._original_bytes, self._max_bytes)) & (self.rows > 1)).any())

    def build_entries(self) -> pa.Table:
        """Return the entries of the blocks that still have rows."""
        is_nonempty = self.rows > 0
        return build_block_entries(
            self.rows[is_nonempty],
            self.bytes[is_nonempty],
            {name: counts[is_nonempty] for name, counts in self._items.items()},
        )


def _edit_group(
    uploader: Uploader,
    manifest: Manifest,
    reader: GroupReader,
    change: _Change,
    blocks: _BlockSizes,
    transform: SegmentTransform | None,
) -> Group:
    """Rewrite the segments of one group that `change` affects, and adjust `blocks`."""
    columns = list(reader.group.columns)
    updated_columns = set(change.values.column_names)
    replaced = [column for column in columns if column in updated_columns]
    if not replaced:
        change = replace(change, updated=NO_ROWS)
    if not (len(change.deleted) or len(change.updated) or transform):
        return reader.group
    values = change.values.select(replaced)
    unused = _find_lost_categories(manifest, reader, change, include_unused=transform is not None)

    starts = reader.read_segment_starts()
    is_rewritten = np.diff(change.deleted.searchsorted(starts) + change.updated.searchsorted(starts)) > 0
    if transform or unused:
        is_rewritten[:] = True
    segments = [reader.find_segment(start) for start in starts[:-1][is_rewritten].tolist()]
    writer, written_counts = create_group_writer(uploader, manifest, reader.group), [0]
    for segment, rows in zip(
        segments, map_with_prefetch("objects", reader.load_segment, segments, max_pending=8), strict=True
    ):
        rows = rows.select(columns)
        deleted_slice = slice(*change.deleted.searchsorted([segment.start, segment.stop]))
        updated_slice = slice(*change.updated.searchsorted([segment.start, segment.stop]))
        deleted, updated = change.deleted[deleted_slice], change.updated[updated_slice]
        incoming = take_from_chunks(values, change.sources[updated_slice]) if len(updated) else None
        blocks.add_rows(-1, deleted, rows.take(from_indices(deleted - segment.start)))
        if incoming is not None:
            blocks.add_rows(-1, updated, rows.select(replaced).take(from_indices(updated - segment.start)))
            blocks.add_rows(1, updated, incoming)
        for edited_rows in _iter_edited_segments(
            rows, deleted - segment.start, updated - segment.start, incoming, manifest.block_bytes
        ):
            writer.add(drop_categories(transform(edited_rows) if transform else edited_rows, unused))
            writer.end_segment()
        written_counts.append(writer.segment_count)
    written, old_entries = writer.collect_entries(), read_pages(reader.objects, reader.group.pages)
    assert old_entries is not None
    # Merge the entries of the untouched segments with those of the new ones, in row order.
    insert_indices = np.array(written_counts)[np.cumsum(is_rewritten)[~is_rewritten]]
    order = np.insert(np.arange(len(written)) + len(old_entries), insert_indices, np.flatnonzero(~is_rewritten))
    entries = pa.concat_tables([old_entries.cast(written.schema), written]).take(from_indices(order))
    return Group(reader.group.columns, write_pages(uploader, entries, SEGMENTS_PER_PAGE))


def _find_lost_categories(
    manifest: Manifest, reader: GroupReader, change: _Change, include_unused: bool
) -> set[Category]:
    """Return the categories that lose their last row in `change`, or with `include_unused` all that then have none."""
    lost: set[Category] = set()
    for column in list_shared_columns(map(manifest.schema.field, reader.group.columns)):
        is_updated = column in change.values.column_names
        removed = np.union1d(change.deleted, change.updated) if is_updated else change.deleted
        candidates: set[Category] = set()
        if include_unused:
            for rows in reader.scan():
                candidates |= list_categories(rows.select([column]), used_only=False)
        elif len(removed):
            candidates = list_categories(reader.take(removed, [column]))
        if is_updated:
            candidates -= list_categories(take_from_chunks(change.values.select([column]), change.sources))
        lost |= find_unused_categories(candidates, _iter_other_rows(reader, column, removed))
    return lost


def _iter_other_rows(reader: GroupReader, column: str, excluded: Indices) -> Iterator[pa.Table]:
    """Yield the rows of `column`, a segment at a time, without the rows at the indices `excluded`."""
    for segment in reader.iter_segments():
        row_indices = np.setdiff1d(np.arange(segment.start, segment.stop), excluded, assume_unique=True)
        yield reader.take_from_segment(segment, row_indices, [column])


def _iter_edited_segments(
    rows: pa.Table, deleted: Indices, updated: Indices, incoming: pa.Table | None, block_bytes: int
) -> Iterator[pa.Table]:
    """Yield the rows of one segment after the change, as several segments if `incoming` is large."""
    boundaries = NO_ROWS
    if incoming is not None:
        cumulative_bytes = np.cumsum(measure_row_sizes(incoming, incoming.column_names, follow_extents=False))
        boundaries = updated[1:][np.diff(cumulative_bytes // (2 * block_bytes)) > 0]
    is_retained = np.ones(len(rows), np.bool_)
    is_retained[deleted] = False
    for start, stop in pairwise([0, *boundaries.tolist(), len(rows)]):
        new_rows = copy_nested_slices(rows.slice(start, stop - start))
        if incoming is not None:
            first, end = updated.searchsorted([start, stop]).tolist()
            order = np.arange(len(new_rows))
            order[updated[first:end] - start] = np.arange(end - first) + len(new_rows)
            combined = pa.concat_tables(
                [new_rows.select(incoming.column_names), incoming.slice(first, end - first)], promote_options="default"
            )
            columns = dict(zip(new_rows.column_names, new_rows.columns, strict=True))
            columns.update(
                zip(incoming.column_names, copy_nested_slices(combined).take(from_indices(order)).columns, strict=True)
            )
            new_rows = pa.Table.from_arrays(list(columns.values()), schema=new_rows.schema)
        if len(deleted):
            new_rows = new_rows.take(from_indices(np.flatnonzero(is_retained[start:stop])))
        if len(new_rows):
            yield new_rows


def _edit_index(
    uploader: Uploader, table: Table, column: str, change: _Change, run_cache: IndexRunCache
) -> tuple[IndexRun, ...]:
    """Return the index runs of `column` after `change`."""
    manifest, runs, deleted = table.manifest, table.manifest.indexes[column], change.deleted
    source_columns = IndexWriter.list_source_columns(manifest, column)
    replaced = [name for name in source_columns if name in change.values.column_names]
    if not (replaced and len(updated := change.updated)):
        # A run ends where an appended one begins. One that was merged has the offset 0.
        ends = deleted.searchsorted([*(run.row_offset or manifest.row_count for run in runs[1:]), manifest.row_count])
        new_runs = (_delete_from_run(uploader, table, run, deleted[:end], run_cache) for run, end in zip(runs, ends))
        return tuple(chain.from_iterable(new_runs))
    incoming = take_from_chunks(change.values.select(replaced), change.sources)
    for name in set(source_columns) - set(replaced):
        incoming = incoming.append_column(name, table.take(updated, [name])[0])
    added = IndexWriter(manifest, column)
    added.add(incoming, updated - deleted.searchsorted(updated))
    remaining = _drop_entries(IndexReader(table.objects, runs).scan(), np.union1d(deleted, updated), deleted)
    return write_index_run(uploader, manifest, merge_sorted_runs([remaining, added.iter_sorted_entries()], ["value"]))


def _delete_from_run(
    uploader: Uploader, table: Table, run: IndexRun, deleted: Indices, run_cache: IndexRunCache
) -> Iterator[IndexRun]:
    """Yield `run` without the rows `deleted`. Deleted rows that precede it only reduce its row offset."""
    preceding_count = int(deleted.searchsorted(run.row_offset))
    run_deleted = deleted[preceding_count:] - run.row_offset
    key = run.group, run_deleted.tobytes()
    if key not in run_cache:
        entries = _drop_entries(GroupReader(table.objects, run.group).scan(), run_deleted, run_deleted)
        run_cache[key] = write_index_run(uploader, table.manifest, entries) if len(run_deleted) else (run,)
    return (replace(new_run, row_offset=run.row_offset - preceding_count) for new_run in run_cache[key])


def _drop_entries(tables: Iterable[pa.Table], stale: Indices, deleted: Indices) -> Iterator[pa.Table]:
    """Yield the index entries except those of the sorted rows `stale`, renumbered as if `deleted` were removed."""
    is_stale = np.zeros(stale[-1] + 2, np.bool_)
    is_stale[stale] = True
    for entries in tables:
        entries = entries.take(from_indices(np.flatnonzero(~is_stale.take(to_numpy(entries["row"]), mode="clip"))))
        row_indices = to_numpy(entries["row"])
        yield entries.set_column(1, "row", from_indices(row_indices - deleted.searchsorted(row_indices)))


def _edit_side_tables(uploader: Uploader, table: Table, deleted: Indices) -> dict[str, Pages]:
    """Return the side tables without the entries of deleted files."""
    tables = dict(table.manifest.tables)
    if table.manifest.kind == "files" and len(deleted):
        paths = table.take(deleted, ["path"])[0]
        for name in tables:
            if (entries := table.read_side_table(name)) is not None and "path" in entries.column_names:
                is_deleted = pc.is_in(entries["path"], value_set=paths.cast(entries["path"].type))
                tables[name] = write_pages(uploader, entries.filter(pc.invert(is_deleted)))
    return tables
