"""Comparing the rows of two tables, whatever their layouts."""

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.ipc import serialize_table
from mldpfs.table.query.view import View
from mldpfs.table.storage.table import Table


def has_equal_rows(old: Table, new: Table) -> bool:
    """Return whether two tables with equal schemas have equal rows. Only segments that differ are read."""
    if (old.manifest.row_count, old.manifest.selection) != (new.manifest.row_count, new.manifest.selection):
        return False
    for reader in new.group_readers:
        if reader.group in old.manifest.groups:
            continue
        columns = reader.group.columns
        by_digest = (columns[0] in old.manifest.packed_columns) == (columns[0] in new.manifest.packed_columns)
        row_ranges = (
            View.from_table(new).iter_row_ranges(columns)
            if columns[0] in new.manifest.packed_columns
            else (segment[:2] for segment in reader.iter_segments())
        )
        for start, stop in row_ranges:
            if old.reader_by_column[columns[0]].find_segment(start) == reader.find_segment(start):
                continue
            before, after = (_read_comparable(table, start, stop, columns, by_digest) for table in (old, new))
            if not all(map(_has_equal_values, before.columns, after.columns)):
                return False
    return True


def _read_comparable(table: Table, start: int, stop: int, columns: tuple[str, ...], by_digest: bool) -> pa.Table:
    """Return the rows `start` to `stop` materialized, or with `by_digest` the digests of packed cells."""
    rows = table.read(start, stop, columns)
    if by_digest and columns[0] in table.manifest.packed_columns:
        return pa.table([combine_chunks(rows[0]).flatten()[0]], columns)
    return table.materialize(rows, (start, stop))


def _has_equal_values(before: pa.ChunkedArray, after: pa.ChunkedArray) -> bool:
    """Return whether two columns are equal, comparing floats by their bits."""
    if not any(word in str(before.type) for word in ("float", "double")):
        return bool(before.equals(after))
    # To Arrow, NaN differs from itself and -0.0 equals 0.0.
    return bool(np.array_equal(serialize_table(pa.table({"": before})), serialize_table(pa.table({"": after}))))
