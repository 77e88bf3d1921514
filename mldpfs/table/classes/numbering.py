"""Carrying class numbers from one table to the next.

A manifest stores the numbering of a column only where the default order would give other numbers. It stores
hashes, so the numbering holds no value that was deleted or filtered out.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Literal

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, from_indices
from mldpfs.arrow.hashing import Hashes, Indices
from mldpfs.arrow.ipc import serialize_table
from mldpfs.spec.manifest import Manifest, Page, Pages
from mldpfs.store.uploader import METADATA_RATIO, Uploader
from mldpfs.table.classes.lookup import read_class_hashes
from mldpfs.table.classes.values import SegmentRange, collect_values, get_class_type, hash_classes, list_ranges
from mldpfs.table.query.view import View
from mldpfs.table.storage.group_reader import GroupReader
from mldpfs.table.storage.pages import write_pages
from mldpfs.table.storage.table import Table

# Columns past these limits hold identifiers or text. Numbering them would slow every publish.
MAX_STABLE_CLASSES = 100_000
MAX_RARE_CLASSES = 4096  # up to this many classes, each may occur only once
_MAX_MEAN_CELL_BYTES = 1024
_MAX_INLINE_CLASSES = 64  # longer lists are objects, which versions share
_UNKNOWN_CLASS_HASH = np.uint64(0)  # the hash at a number whose class is unknown

# What happens to a class that the new table lacks: its hash stays, its hash goes, or the column is numbered afresh.
AbsentClassPolicy = Literal["keep", "forget", "restart"]
ErasedHashGetter = Callable[[str, pa.DataType], Hashes]


def get_class_limit(table: Table, column: str) -> int:
    """Return the maximum class count at which `column` passes its numbers on, or 0 if it never does."""
    manifest = table.manifest
    if column == manifest.key or (not manifest.row_count and column not in manifest.classes):
        return 0
    if column in manifest.classes:
        return MAX_STABLE_CLASSES
    reader = table.reader_by_column[column]
    if len(reader.group.columns) == 1:
        segment = reader.find_segment(0)
        if segment.object.uncompressed_size > _MAX_MEAN_CELL_BYTES * (
            segment.stop + 64
        ):  # 64 allows for Arrow's framing
            return 0
    return min(max(MAX_RARE_CLASSES, manifest.row_count // 2), MAX_STABLE_CLASSES)


def inherit_classes(
    uploader: Uploader,
    table: Table,
    sources: Sequence[Table],
    absent: AbsentClassPolicy = "keep",
    get_erased: ErasedHashGetter | None = None,
) -> Manifest:
    """Return the manifest of `table`, with each column numbered as in the last of `sources` that has it.

    New classes take the next numbers. `get_erased` returns the hashes to forget for a column and its type.
    """
    source_by_column = {column: source for source in sources for column in source.reader_by_column}
    batches: dict[tuple[Table, GroupReader, GroupReader, int], list[str]] = {}
    for column, reader in table.reader_by_column.items():
        source, data_type = source_by_column.get(column), get_class_type(table.manifest, column)
        if source is None or data_type is None or data_type != get_class_type(source.manifest, column):
            continue
        if column != table.manifest.key and (limit := get_class_limit(source, column)):
            batches.setdefault((source, source.reader_by_column[column], reader, limit), []).append(column)
    numberings: dict[str, Pages] = {}
    view, get_view = View.from_table(table), cache(View.from_table)
    for (source, _, _, limit), columns in batches.items():
        for column, hashes in _assign_numbers(get_view(source), view, columns, limit, absent):
            if get_erased is not None:
                erased = get_erased(column, get_class_type(table.manifest, column))
                hashes = np.where(np.isin(hashes, erased), _UNKNOWN_CLASS_HASH, hashes)
            numberings[column] = _write_hashes(uploader, hashes)
    return replace(table.manifest, classes=numberings)


def find_erased_classes(losses: Collection[tuple[Table, Indices]], column: str, data_type: pa.DataType) -> Hashes:
    """Return the hashes of the classes that only erased rows have. `losses` pairs each table with those rows."""
    import pyarrow.compute as pc

    from mldpfs.table.erase.scrub import find_rows_with_values

    def read_values(table: Table, row_indices: Indices) -> pa.Array:
        return combine_chunks(table.take(row_indices, [column])[0].cast(data_type)).unique().drop_null()

    losses = [
        loss
        for loss in losses
        if column in loss[0].reader_by_column and get_class_type(loss[0].manifest, column) == data_type
    ]
    values = pa.concat_arrays([read_values(*loss) for loss in losses]).unique()
    for table, row_indices in losses:
        if len(values) and table.manifest.row_count:
            retained = read_values(table, np.setdiff1d(find_rows_with_values(table, column, values), row_indices))
            values = values.filter(pc.invert(pc.is_in(values, retained)))
    return hash_classes(values)


def _assign_numbers(
    old: View, new: View, columns: list[str], limit: int, absent: AbsentClassPolicy
) -> Iterator[tuple[str, Hashes]]:
    """Yield the numbering in `new` of each column that must store one. The columns share a group in both views."""
    removed, added = _find_changed_ranges(old, new, columns[0])
    stored = {name: hashes for name in columns if (hashes := read_class_hashes(old.table, name)) is not None}
    if absent == "keep" or not removed:
        for column, values in collect_values(new, list(stored), MAX_STABLE_CLASSES, added).items():
            if len(hashes := _append_new_hashes(stored[column], hash_classes(values))) <= MAX_STABLE_CLASSES:
                yield column, hashes
        columns = [column for column in columns if column not in stored]
    append_count = len(old.table.manifest.appends)
    added = [item for item in added if item.append_index <= append_count]  # later appends cannot move earlier classes
    if not removed and not added:
        return

    # Most edits leave the same classes in the segments that they rewrite, so the other segments need not be read.
    old_values = collect_values(old, [column for column in columns if column not in stored], limit, removed)
    columns = [column for column in columns if column in stored or column in old_values]
    new_values = collect_values(new, columns, MAX_STABLE_CLASSES, added)
    in_one_append = len({item.append_index for item in (*removed, *added)}) == 1
    columns = [
        item
        for item in new_values
        if not (in_one_append and item in old_values and old_values[item].equals(new_values[item]))
    ]

    if not _is_whole_table(old, removed):
        old_values = collect_values(old, [column for column in columns if column not in stored], limit)
    columns = [column for column in columns if column in stored or column in old_values]
    if not _is_whole_table(new, added):
        new_values = collect_values(new, columns, MAX_STABLE_CLASSES)
    for column in (column for column in columns if column in new_values):
        if column in old_values and old_values[column].equals(new_values[column][: len(old_values[column])]):
            continue
        known = stored[column] if column in stored else hash_classes(old_values[column])
        present = hash_classes(new_values[column])
        hashes = _append_new_hashes(known, present)
        is_present = np.isin(hashes, present)
        if absent == "restart" and not (is_present.all() or _contains_old_classes(old, column, new_values[column])):
            continue
        if len(hashes) <= MAX_STABLE_CLASSES and not np.array_equal(hashes, present):
            yield column, np.where(is_present, hashes, _UNKNOWN_CLASS_HASH) if absent == "forget" else hashes


def _contains_old_classes(old: View, column: str, values: pa.Array) -> bool:
    """Return whether every class that `old` has in `column` is among `values`."""
    previous = collect_values(old, [column], MAX_STABLE_CLASSES).get(column)
    return previous is not None and bool(np.isin(hash_classes(previous), hash_classes(values)).all())


def _find_changed_ranges(old: View, new: View, column: str) -> tuple[list[SegmentRange], list[SegmentRange]]:
    """Return the ranges of `column` that only `old` has, and those that only `new` has."""
    tables = old.table, new.table
    layouts = [
        (item.reader_by_column[column].group.pages, item.manifest.appends, item.manifest.selection) for item in tables
    ]
    if layouts[0] == layouts[1]:
        return [], []
    old_ranges, new_ranges = (list(list_ranges(item.manifest, item.reader_by_column[column])) for item in tables)
    if old.selection is not None or new.selection is not None:
        return old_ranges, new_ranges
    shared = {item.identity for item in old_ranges} & {item.identity for item in new_ranges}
    return [item for item in old_ranges if item.identity not in shared], [
        item for item in new_ranges if item.identity not in shared
    ]


def _is_whole_table(view: View, ranges: list[SegmentRange]) -> bool:
    """Return whether `ranges` cover every row of the table of `view`."""
    return sum(row_range.stop - row_range.start for row_range in ranges) == view.table.manifest.row_count


def _append_new_hashes(known: Hashes, hashes: Hashes) -> Hashes:
    """Return `known`, followed by the `hashes` that it lacks."""
    return np.concatenate([known, hashes[~np.isin(hashes, known)]])


def _write_hashes(uploader: Uploader, hashes: Hashes) -> Pages:
    """Store a numbering: inline if it is short, and otherwise as an object that versions can share."""
    entries = pa.table({"hash": from_indices(hashes.view(np.int64))})
    if len(entries) <= _MAX_INLINE_CLASSES:
        return write_pages(uploader, entries)
    return (Page(len(entries), len(entries), str(uploader.put(serialize_table(entries), METADATA_RATIO))),)
