"""Upserting and deleting rows by key."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.cast import add_missing_columns, cast_lossless
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.spill import concat_with_spill, take_from_chunks
from mldpfs.errors import BadData, Corrupt, format_values
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.path_encoding import check_relative_path
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.key_lookup import ABSENT, get_key_column, lookup_row_indices, sort_by_row_index
from mldpfs.table.index.runs import IndexReader
from mldpfs.table.storage.table import Table, get_stored_schema
from mldpfs.table.update.edit import NO_ROWS, edit_rows
from mldpfs.table.write.append import append_rows
from mldpfs.table.write.category_order import adopt_categories
from mldpfs.table.write.layout import select_columns
from mldpfs.table.write.writer import to_stored_form, write_stored_rows

_MIN_BATCH_ROWS = 4096


def store_changes(uploader: Uploader, table: Table, tables: Iterable[pa.Table]) -> pa.Table:
    """Cast the rows of an upsert to the types of `table`, upload their packs, and return them in stored form."""
    manifest, key = table.manifest, get_key_column(table)
    tables = map(derive_file_sizes, tables) if manifest.kind == "files" else iter(tables)
    first_table = next(tables, None)
    names = [key] if first_table is None else first_table.column_names
    if key not in names:
        raise BadData(f"the rows need the key {key!r}, and have only {format_values(names)}")
    if unknown := [name for name in names if name not in table.reader_by_column]:
        raise BadData(f"the dataset has no column {format_values(unknown)}: add it first, or leave it out")
    layout = select_columns(manifest, names)
    typed_tables = (
        cast_lossless(rows, layout.schema) for rows in chain([] if first_table is None else [first_table], tables)
    )
    return concat_with_spill(get_stored_schema(layout), to_stored_form(uploader, layout, typed_tables))


def apply_changes(uploader: Uploader, table: Table, rows: pa.Table, deleted: Indices = NO_ROWS) -> Manifest:
    """Update the rows whose key exists in the columns that `rows` has, append the others, and remove `deleted`."""
    key = get_key_column(table)
    row_indices = lookup_row_indices(table, rows[key])
    existing, new = sort_by_row_index(rows[key], row_indices, key), np.flatnonzero(row_indices == ABSENT)
    table = adopt_categories(uploader, table, rows)
    manifest = edit_rows(uploader, table, deleted, row_indices[existing], rows.drop_columns(key), existing)
    if not len(new):
        return manifest
    addition = write_stored_rows(uploader, manifest, _iter_new_rows(manifest, rows, new))
    edited = Table(table.objects, manifest)
    if manifest.kind == "files":
        check_new_paths(edited, take_from_chunks(rows.select([key]), new)[0].to_pylist())
    return append_rows(uploader, edited, replace(addition, tables={}))


def find_existing_rows(table: Table, keys: pa.Array) -> Indices:
    """Return the row indices of those `keys` that exist."""
    row_indices = lookup_row_indices(table, keys)
    return row_indices.compress(row_indices != ABSENT)


def _iter_new_rows(manifest: Manifest, rows: pa.Table, indices: Indices) -> Iterator[pa.Table]:
    """Yield the `rows` at `indices` with every column of `manifest`, using nulls for the missing ones."""
    schema = get_stored_schema(manifest)
    missing = [field for field in schema if field.name not in rows.column_names]
    for field in missing:
        if not field.nullable or (manifest.kind == "files" and field.name == "data"):
            keys = take_from_chunks(rows.select([manifest.key]), indices[:9])[0].to_pylist()
            raise BadData(f"the keys {format_values(keys)} are new, so their rows need the column {field.name!r}")
    step = max(_MIN_BATCH_ROWS, len(rows) * manifest.block_bytes // max(rows.nbytes, 1))
    for start in range(0, len(indices), step):
        batch = add_missing_columns(take_from_chunks(rows, indices[start : start + step]), schema)
        yield pa.Table.from_arrays(batch.select(schema.names).columns, schema=schema)


def derive_file_sizes(rows: pa.Table) -> pa.Table:
    """Return `rows` with `size` computed from `data`. A `size` in the input is ignored."""
    rows = rows.drop_columns([name for name in rows.column_names if name == "size"])
    if "data" not in rows.column_names:
        return rows
    if rows["data"].null_count:
        raise BadData("a file's data cannot be null: delete the file instead")
    return rows.append_column("size", pc.binary_length(rows["data"]).cast(pa.int64()))


def check_new_paths(table: Table, paths: list[str]) -> None:
    """Raise BadData unless `paths` are relative, and none makes a path both a file and a directory."""
    for path in paths:
        try:
            check_relative_path(path)
        except Corrupt:
            raise BadData(f"{path!r} is not a relative file path: write it like cats/1.jpg") from None
    directories = {path[:end] for path in paths for end, character in enumerate(path) if character == "/"}
    index = IndexReader(table.objects, table.manifest.indexes["path"])
    files = index.find_entries(directories)
    conflicts = directories.intersection(paths) | set([] if files is None else files["value"].to_pylist())
    conflicts.update(path for path in paths if index.has_value_between(path + "/", path + "0"))
    if conflicts:
        raise BadData(f"{format_values(sorted(conflicts))} would be both a file and a directory: choose other paths")
