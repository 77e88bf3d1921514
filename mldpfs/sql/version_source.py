"""A version as an Arrow dataset, so that DuckDB pushes its column selection and filters down to the reads."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from mldpfs.arrow.arrays import from_indices, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.intervals import Intervals
from mldpfs.errors import MldpfsError
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.table.query.pruning import Predicate, find_candidate_rows
from mldpfs.table.query.sql_types import to_sql_schema, to_sql_table
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion

_INDEX_COLUMN = "mldpfs row number"
_MAX_PENDING_READS = 8


class VersionSource(pyarrow.dataset.Dataset):  # type: ignore[misc]
    """Reads the rows of `version` that can satisfy `predicate`, and appends each failure to `read_errors`."""

    def __init__(self, version: ResolvedVersion, predicate: Predicate, read_errors: list[MldpfsError]) -> None:
        self._version = version
        self._view = View.from_table(version.table)
        self._schema = to_sql_schema(self._view.schema)
        self._candidate_rows = find_candidate_rows(version.table, predicate)
        self._read_errors = read_errors

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def scanner(self, columns: Sequence[str] | None = None, filter: Any = None, **_: Any) -> "_Scanner":
        """Return a scan of `columns` in the rows that pass `filter`. DuckDB does not apply `filter` again."""
        column_names = list(columns or self.schema.names)
        schema = pa.schema(map(self.schema.field, column_names))
        return _Scanner(schema, self._iter_batches(column_names, filter))

    def _iter_batches(self, columns: list[str], condition: pc.Expression | None) -> Iterator[pa.RecordBatch]:
        view, table = self._view, self._view.table
        filter_columns = [] if condition is None else _find_filter_columns(condition, self.schema) or columns[:1]

        def read_rows(intervals: Intervals) -> pa.Table:
            start, stop = row_range = int(intervals.starts[0]), int(intervals.stops[-1])
            if intervals.row_count == stop - start and view.selection is None and condition is None:
                return table.read_packed_cells(table.read(start, stop, columns), row_range)
            row_indices = intervals.to_indices()
            if view.selection is not None:
                row_indices = row_indices[view.selection.mask(start, stop)[row_indices - start]]
            if condition is not None and len(row_indices):
                filter_inputs = table.read_packed_cells(table.take(row_indices, filter_columns), row_range)
                row_indices = row_indices[_find_matching_indices(to_sql_table(filter_inputs), condition)]
            return table.read_packed_cells(table.take(row_indices, columns), row_range)

        reads = (self._candidate_rows.clamp(*row_range) for row_range in view.iter_row_ranges(columns))
        nonempty_reads = (intervals for intervals in reads if len(intervals.starts))
        try:
            for rows in map_with_prefetch("blocks", read_rows, nonempty_reads, max_pending=_MAX_PENDING_READS):
                self._version.check_access()
                yield from to_sql_table(rows).to_batches()
        except MldpfsError as error:
            self._read_errors.append(error)
            raise


class _Scanner:
    """The part of `pyarrow.dataset.Scanner` that DuckDB calls."""

    def __init__(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        self._reader = pa.RecordBatchReader.from_batches(schema, batches)

    def to_reader(self) -> pa.RecordBatchReader:
        return self._reader


def _find_filter_columns(condition: pc.Expression, schema: pa.Schema) -> list[str]:
    """Return the columns that `condition` reads. Arrow does not list them, so bisect on whether it binds."""
    fields = list(schema)

    def find_required(start: int, stop: int) -> list[str]:
        remaining = pa.schema(fields[:start] + fields[stop:])
        try:
            pyarrow.dataset.InMemoryDataset([], remaining).scanner(columns=[], filter=condition)
        except pa.ArrowInvalid:
            if stop - start == 1:
                return [fields[start].name]
            middle = (start + stop) // 2
            return find_required(start, middle) + find_required(middle, stop)
        return []

    return find_required(0, len(fields))


def _find_matching_indices(rows: pa.Table, condition: pc.Expression) -> Indices:
    indexed = pyarrow.dataset.dataset(rows.append_column(_INDEX_COLUMN, from_indices(np.arange(len(rows)))))
    return to_numpy(indexed.to_table(columns=[_INDEX_COLUMN], filter=condition, use_threads=False)[0])
