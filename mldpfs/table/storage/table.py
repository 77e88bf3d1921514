"""The rows of one manifest.

Rows have two forms. In *stored* form a packed column holds extents (`spec.packs.CELL_TYPE`), so rows can be filtered,
sorted and rewritten without reading a pack. `Table.materialize` returns the *materialized* form, which users see.
All rows leave a table through it, and its result holds no byte of any other row.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, compute_offsets, from_indices, has_columns, to_numpy
from mldpfs.arrow.detach import RetainedValues, detach_rows
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.slices import copy_nested_slices
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt
from mldpfs.runtime.pools import map_all
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.packs import CELL_TYPE
from mldpfs.table.storage.chunked_take import take_chunked
from mldpfs.table.storage.group_reader import GroupReader, add_row_context
from mldpfs.table.storage.pack_reader import Cells, read_cells
from mldpfs.table.storage.pages import read_pages

_MAX_BLOCK_BYTES = 1 << 50


def get_stored_schema(manifest: Manifest) -> pa.Schema:
    """Return the schema of the rows of `manifest` in stored form."""
    return pa.schema(
        field.with_type(CELL_TYPE) if field.name in manifest.packed_columns else field for field in manifest.schema
    )


def _build_binary_array(cells: Cells, data_type: pa.DataType) -> pa.Array:
    """Return `cells` as a binary array without `pyarrow.array`, which would import pandas."""
    offsets = compute_offsets(np.fromiter((len(cell or b"") for cell in cells), np.int64, len(cells)))
    if offsets[-1] >= 2**31:
        return pa.array(cells, data_type)
    validity = np.packbits(np.fromiter((cell is not None for cell in cells), np.bool_, len(cells)), bitorder="little")
    buffers = (
        validity,
        offsets if data_type == pa.large_binary() else offsets.astype(np.int32),
        b"".join(filter(None, cells)),
    )
    return pa.Array.from_buffers(data_type, len(cells), list(map(pa.py_buffer, buffers)))


def _is_packed_segment(segment: pa.Table) -> bool:
    return bool(segment.schema.types == [CELL_TYPE])


class Table:
    """Reads the rows of one manifest by row index. Threads may share it."""

    def __init__(self, objects: ObjectReader, manifest: Manifest) -> None:
        self.objects = objects
        self.manifest = manifest
        self.group_readers = [
            GroupReader(objects, group, _is_packed_segment if group.columns[0] in manifest.packed_columns else None)
            for group in manifest.groups
        ]
        self.reader_by_column = {column: reader for reader in self.group_readers for column in reader.group.columns}
        self._stored_fields = {field.name: field for field in get_stored_schema(manifest)}

    def __reduce__(self) -> tuple[object, ...]:
        return Table, (self.objects, self.manifest)

    @cached_property
    def blocks(self) -> pa.Table:
        """The validated `rows` and `bytes` of each block, and its `selected` rows if there is a selection."""
        blocks = read_pages(self.objects, self.manifest.blocks)
        empty = from_indices(np.zeros(0, np.int64))
        if blocks is None:
            return pa.table({"rows": empty, "bytes": empty, "selected": empty})
        for name in ("rows", "bytes", "selected") if self.manifest.selection else ("rows", "bytes"):
            max_count = to_numpy(blocks["rows"]) if name == "selected" else _MAX_BLOCK_BYTES
            if (
                not has_columns(blocks, {name: pa.int64()})
                or ((counts := to_numpy(blocks[name])) < 0).any()
                or (counts > max_count).any()
            ):
                raise Corrupt("the list of this version's blocks is malformed")
        return blocks

    @cached_property
    def block_starts(self) -> Indices:
        """The first row index of each block, followed by the row count."""
        row_counts = to_numpy(self.blocks["rows"])
        if row_counts.sum() != self.manifest.row_count or (row_counts <= 0).any():
            raise Corrupt("the list of this version's blocks does not match its manifest")
        return compute_offsets(row_counts)

    def read_side_table(self, name: str) -> pa.Table | None:
        """Return the side table `name`, or None if the manifest has none."""
        return read_pages(self.objects, self.manifest.tables.get(name, ()))

    def read(self, start: int, stop: int, columns: Sequence[str]) -> pa.Table:
        """Return the rows `start` to `stop` in stored form, without a copy."""
        return self._assemble(stop - start, columns, lambda group, names: group.read(start, stop, names))

    def take(self, row_indices: Indices, columns: Sequence[str]) -> pa.Table:
        """Return the rows at `row_indices` in stored form, in that order."""
        if not (np.diff(row_indices) > 0).all():
            distinct_rows, indices = np.unique(row_indices, return_inverse=True)
            return take_chunked(self.take(distinct_rows, columns), indices)
        if len(row_indices) == 1:
            self._prefetch_segments(int(row_indices[0]), columns)
        return self._assemble(len(row_indices), columns, lambda group, names: group.take(row_indices, names))

    def read_cells(self, column: pa.ChunkedArray, row_range: tuple[int, int], name: str, whole_packs: bool) -> Cells:
        """Return the bytes of a packed `column` in stored form. `row_range` and `name` serve error messages."""
        try:
            return read_cells(self.objects, combine_chunks(column), whole_packs)
        except Corrupt as error:
            raise add_row_context(error, *row_range, [name]) from error

    def materialize(
        self,
        stored: pa.Table,
        row_range: tuple[int, int],
        whole_packs: bool = False,
        retained_values: RetainedValues | None = None,
    ) -> pa.Table:
        """Return `stored` materialized and detached from its segments. See `detach_rows` for `retained_values`."""
        return detach_rows(self.read_packed_cells(stored, row_range, whole_packs), retained_values)

    def read_packed_cells(self, stored: pa.Table, row_range: tuple[int, int], whole_packs: bool = False) -> pa.Table:
        """Return `stored` with its packed cells read, for internal use: its buffers may hold bytes of other rows."""
        for column in self.manifest.packed_columns:
            if column in stored.column_names:
                field = self.manifest.schema.field(column)
                cells = self.read_cells(stored[column], row_range, column, whole_packs)
                stored = stored.set_column(
                    stored.column_names.index(column), field, _build_binary_array(cells, field.type)
                )
        return stored

    def _prefetch_segments(self, row_index: int, columns: Sequence[str]) -> None:
        """Load a row's segments in parallel, so that a lookup waits for only one round trip."""
        segments = {
            group: group.find_segment(row_index) for group in {self.reader_by_column[column] for column in columns}
        }
        missing = [pair for pair in segments.items() if not pair[0].is_segment_cached(pair[1])]
        map_all("objects", lambda pair: pair[0].load_segment(pair[1]), missing)

    def _assemble(
        self, row_count: int, columns: Sequence[str], read: Callable[[GroupReader, list[str]], pa.Table]
    ) -> pa.Table:
        """Call `read` for each group that holds some of `columns`, and join the results."""
        schema = pa.schema([self._stored_fields[column] for column in columns])
        if not row_count:
            return pa.Table.from_batches([], schema)
        columns_by_group: dict[GroupReader, list[str]] = {}
        for column in columns:
            columns_by_group.setdefault(self.reader_by_column[column], []).append(column)
        arrays: dict[str, pa.ChunkedArray] = {}
        try:
            for group, names in columns_by_group.items():
                arrays.update(zip(names, read(group, names).columns, strict=True))
            return copy_nested_slices(pa.Table.from_arrays([arrays[column] for column in columns], schema=schema))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise Corrupt(f"this version's segments do not match its schema: {error}") from error
