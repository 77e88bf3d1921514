"""Keeping the order of an ordered dictionary when new rows bring a category that the table lacks."""

from dataclasses import replace

import pyarrow as pa

from mldpfs.store.uploader import Uploader
from mldpfs.table.storage.categories import insert_categories, list_categories, list_shared_columns
from mldpfs.table.storage.table import Table
from mldpfs.table.write.writer import create_group_writer


def adopt_categories(uploader: Uploader, table: Table, new_rows: pa.Table) -> Table:
    """Return `table` with the shared dictionaries of `new_rows`, where those extend its own in the same order.

    A reader orders categories as it meets them, so it would otherwise put a new category last.
    """
    columns = list_shared_columns(new_rows.schema)
    if not (columns and len(new_rows) and table.manifest.row_count):
        return table
    template = new_rows.select(columns).slice(0, 1).combine_chunks()
    first_row = table.read(0, 1, columns)
    old_categories = list_categories(first_row, used_only=False)
    added_categories = list_categories(insert_categories(first_row, template), used_only=False) - old_categories
    changed_columns = {column for column, _, _ in added_categories}
    groups = []
    for reader in table.group_readers:
        if changed_columns.isdisjoint(reader.group.columns):
            groups.append(reader.group)
            continue
        writer = create_group_writer(uploader, table.manifest, reader.group)
        for rows in reader.scan():
            writer.add(insert_categories(rows, template))
            writer.end_segment()
        groups.append(writer.finish())
    return Table(table.objects, replace(table.manifest, groups=tuple(groups)))
