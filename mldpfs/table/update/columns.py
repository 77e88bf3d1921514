"""Adding, dropping and indexing columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mldpfs.arrow.types import get_decoded_type, is_sortable
from mldpfs.errors import BadData, InvalidArgument
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Group, Manifest
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.runs import IndexWriter, check_sortable_column
from mldpfs.table.query.view import View
from mldpfs.table.storage.pages import write_pages
from mldpfs.table.storage.row_sizes import measure_row_sizes
from mldpfs.table.storage.table import Table
from mldpfs.table.write.join_columns import join_columns
from mldpfs.table.write.layout import plan_layout, select_columns, to_storable_schema
from mldpfs.table.write.writer import create_group_writer, write_materialized_rows

FILE_COLUMNS = ("path", "size", "data")


def add_column(uploader: Uploader, table: Table, field: pa.Field, values: Iterable[pa.ChunkedArray]) -> Manifest:
    """Return `table` with a new column. It gets a group of its own, so no other column is rewritten."""
    manifest = table.manifest
    if field.name in table.reader_by_column:
        raise InvalidArgument(f"there is a column {field.name!r} already: drop it first, or upsert its values")
    schema = to_storable_schema(pa.schema([*manifest.schema, field]))
    schema = pa.schema([schema.field(field.name)])
    tables = (pa.table([column], [field.name]).cast(schema) for column in values)
    added = write_materialized_rows(uploader, *plan_layout(schema, tables, None, manifest.block_bytes))
    if added.row_count != manifest.row_count:
        raise BadData(
            f"the column {field.name!r} has {added.row_count:,} values, but there are {manifest.row_count:,} rows"
        )
    return join_columns(uploader, [table, Table(table.objects, added)])


def drop_columns(uploader: Uploader, table: Table, columns: Sequence[str]) -> Manifest:
    """Return `table` without `columns`. Groups that held them are rewritten, so that none of their bytes remain."""
    manifest = table.manifest
    view = View.from_table(table).select(columns)
    for column in columns:
        if column == manifest.key or (manifest.kind == "files" and column in FILE_COLUMNS):
            raise InvalidArgument(
                f"the column {column!r} cannot be dropped: it is the key, or a required column of a dataset of files"
            )
    if len(columns) == len(manifest.schema):
        raise InvalidArgument("a dataset must keep at least one column")
    remaining = select_columns(manifest, set(manifest.schema.names) - set(columns))

    def rewrite_group(group: Group) -> Group:
        writer = create_group_writer(uploader, remaining, group)
        for rows in table.reader_by_column[group.columns[0]].scan():
            writer.add(rows)
            writer.end_segment()
        return writer.finish()

    remaining = replace(
        remaining,
        groups=tuple(group if group in manifest.groups else rewrite_group(group) for group in remaining.groups),
    )
    if manifest.row_count:
        dropped_bytes = [int(measure_row_sizes(rows, columns).sum()) for rows in view.scan(stored=True)]
        sizes = np.maximum(table.blocks["bytes"].to_numpy() - dropped_bytes, 0)
        blocks = table.blocks.set_column(1, "bytes", pa.array(sizes))
        remaining = replace(remaining, blocks=write_pages(uploader, blocks))
    return join_columns(uploader, [Table(table.objects, remaining)])


def add_index(uploader: Uploader, table: Table, column: str) -> Manifest:
    """Return `table` with an index of `column`."""
    manifest = table.manifest
    check_sortable_column(manifest.schema, column, "index")
    if column in manifest.packed_columns:
        raise InvalidArgument(f"cannot index {column!r}: its cells are large enough to be stored in packs")
    if column in manifest.indexes:
        return manifest
    writer = IndexWriter(manifest, column)
    for rows in table.reader_by_column[column].scan():
        writer.add(rows)
    return replace(manifest, indexes=manifest.indexes | {column: writer.finish(uploader)})


def copy_indexed_columns(layout: Manifest, earlier: Manifest) -> Manifest:
    """Return the empty `layout` with the secondary indexes of `earlier`, for the columns that can still have one."""
    types = {
        field.name: get_decoded_type(field.type) for field in layout.schema if field.name not in layout.packed_columns
    }
    indexed_columns = [
        name for name in earlier.indexes if name != earlier.key and name in types and is_sortable(types[name])
    ]
    return replace(layout, indexes=layout.indexes | dict.fromkeys(indexed_columns, ()))


def drop_index(table: Table, column: str) -> Manifest:
    """Return `table` without the secondary index of `column`."""
    manifest = table.manifest
    if column == manifest.key or column not in manifest.indexes:
        raise InvalidArgument(f"{column!r} has no index that can be dropped")
    return replace(manifest, indexes={name: runs for name, runs in manifest.indexes.items() if name != column})


def scan_columns(table: Table, columns: Sequence[str], first: int = 0) -> Iterator[pa.Table]:
    """Yield the materialized rows from the row index `first` on, in the longest ranges that are cheap to read."""

    def read(row_range: tuple[int, int]) -> pa.Table:
        return table.materialize(table.read(*row_range, columns), row_range, whole_packs=True)

    row_ranges = (
        (max(start, first), stop) for start, stop in View.from_table(table).iter_row_ranges(columns) if stop > first
    )
    return map_with_prefetch("blocks", read, row_ranges, max_pending=8)
