"""A loaded block: mapped, verified and ready for gathering rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow.arrays import combine_chunks, from_indices, get_value_offsets
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.to_numpy import check_python_columns, convert_array, is_dense
from mldpfs.arrow.types import is_bytes, is_text
from mldpfs.errors import BadData
from mldpfs.runtime.memory import HUGE_PAGE_BYTES
from mldpfs.stream.loading.strided_gather import ArrayWithAddress, StridedGather
from mldpfs.table.query.view import View

_FAULT_BYTES = 64 << 10  # what Linux maps around a fault
_MIN_TOUCHED_BYTES = 512  # NumPy releases the GIL only for more than 500 elements
_SPARSE_SELECTION_RATIO = (
    4  # under a quarter of a block's rows are copied out, so that they do not keep all of it mapped
)
_LONG_CELL_BYTES = 512
_MAX_EAGER_SIZE_RATIO = 4  # a block of this many times the usual size holds a huge cell, which is read on demand


@dataclass(frozen=True)
class BatchColumns:
    """The columns that a stream yields, common to all its sources."""

    schema: pa.Schema
    packed_columns: frozenset[str] = frozenset()
    fill_values: Mapping[str, Any] = field(default_factory=dict)
    classes: Mapping[str, pa.Array] = field(default_factory=dict)
    python_columns: frozenset[str] = frozenset()

    def with_python_columns(self, as_python: Sequence[str]) -> "BatchColumns":
        """Return these columns with those in `as_python` as lists of Python values, which text and bytes always are."""
        fields = map(self.schema.field, check_python_columns(as_python, self.schema.names))
        names = {column.name for column in fields if not (is_text(column.type) or is_bytes(column.type))}
        return replace(self, python_columns=frozenset(names - self.packed_columns))


@dataclass(frozen=True)
class PackedCells:
    """The cells of one block's column that are stored in packs. They are read when indexed."""

    view: View
    block_index: int
    column: str
    stored: pa.ChunkedArray

    def __getitem__(self, row_indices: Indices) -> NDArray[Any]:
        references = (
            self.stored
            if len(row_indices) == len(self.stored) and _is_ascending(row_indices)
            else self.stored.take(from_indices(row_indices))
        )
        cells = self.view.table.read_cells(
            references, self.view.get_block_range(self.block_index), self.column, self.view.whole_packs
        )
        for cell in cells:
            if cell and len(cell) >= HUGE_PAGE_BYTES:
                touch_pages(np.frombuffer(cell, np.uint8))
        return np.fromiter(cells, object, len(cells))


@dataclass
class Block:
    """The columns of one block, each in the form that is fastest to gather from."""

    dense: dict[str, ArrayWithAddress]  # the columns that are ready as NumPy arrays
    arrow: dict[str, pa.Array] = field(default_factory=dict)
    cells: dict[str, NDArray[Any] | PackedCells] = field(default_factory=dict)
    stored_cells: dict[str, pa.ChunkedArray] = field(default_factory=dict)  # the extents of the loaded `cells`
    long_columns: set[str] = field(default_factory=set)  # the Arrow columns of long text or bytes
    selected_rows: ArrayWithAddress | None = None  # the indices of the rows that the view selects; None for all
    copied_rows: ArrayWithAddress | None = None  # the indices of its rows in the stored block; None for all
    first_row_index: int = 0
    row_count: int = 0
    is_single_use: bool = False  # built for one chunk, whose batches may therefore share its arrays
    view_identity: str = ""  # from which a decoder derives its cache keys


class RowLocations(NamedTuple):
    """Location i is row `row_indices[i]` of `blocks[block_indices[i]]`."""

    blocks: list[Block]
    block_indices: Indices
    row_indices: Indices

    def to_table_row_indices(self) -> Indices:
        """Return the index of each row in its table."""
        stored = self.map_row_indices([block.copied_rows for block in self.blocks])
        first_row_indices = np.array([block.first_row_index for block in self.blocks])
        row_indices: Indices = first_row_indices[self.block_indices] + stored.row_indices
        return row_indices

    def map_row_indices(self, lookups: list[ArrayWithAddress | None]) -> "RowLocations":
        """Return these locations with each row index looked up in its block's entry of `lookups`, unless None."""
        if not any(lookups):
            return self
        max_row_count = max(1 if lookup else block.row_count for lookup, block in zip(lookups, self.blocks))
        identity = ArrayWithAddress(np.arange(max_row_count))
        mapped = StridedGather([lookup or identity for lookup in lookups], self.block_indices, self.row_indices)
        return self._replace(row_indices=mapped[:])


def locate_view_rows(blocks: list[Block], block_indices: Indices, indices: Indices) -> RowLocations:
    """Return the locations for `indices` that count only the selected rows of each block."""
    return RowLocations(blocks, block_indices, indices).map_row_indices([block.selected_rows for block in blocks])


def load_block(view: View, columns: BatchColumns, block_index: int, lazy: bool = False) -> Block:
    """Read one block of `view`. With `lazy`, cells in packs are read only when they are gathered."""
    start, stop = view.get_block_range(block_index)
    stored, selected_rows = view.table.read(start, stop, view.columns), view.get_block_selection(block_index)
    copied_rows = None
    if selected_rows is not None and _SPARSE_SELECTION_RATIO * len(selected_rows) < stop - start:
        stored = stored.take(from_indices(selected_rows))
        copied_rows = ArrayWithAddress(selected_rows)
        selected_rows = None
    block = Block(
        {},
        selected_rows=None if selected_rows is None else ArrayWithAddress(selected_rows),
        copied_rows=copied_rows,
        first_row_index=start,
        row_count=len(stored),
        view_identity=view.identity,
    )
    add_columns(block, stored, view, columns, block_index, lazy)
    return block


def add_columns(
    block: Block, stored: pa.Table, view: View, columns: BatchColumns, block_index: int, lazy: bool = False
) -> None:
    """Convert each column of `stored`, which has the rows of `block` in stored form, and add it to `block`."""
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        data_type = columns.schema.field(name).type
        if name in view.table.manifest.packed_columns:
            cells = PackedCells(view, block_index, name, column)
            if lazy or _is_oversized(view, block_index):
                block.cells[name] = cells
            else:
                block.cells[name], block.stored_cells[name] = _read_cells(cells, block), column
        elif name in columns.packed_columns:  # packed in another source of the mixture
            block.cells[name] = np.fromiter(column.to_pylist(), object, block.row_count)
        elif name in columns.classes:
            _add_array(block, name, _encode_classes(column, columns.classes[name]), data_type, columns)
        else:
            _add_array(block, name, combine_chunks(column), data_type, columns)


def _is_oversized(view: View, block_index: int) -> bool:
    manifest = view.table.manifest
    size_bytes: int = view.table.blocks["bytes"][block_index].as_py()
    return size_bytes >= _MAX_EAGER_SIZE_RATIO * manifest.block_bytes * len(manifest.groups)


def _read_cells(cells: PackedCells, block: Block) -> NDArray[Any]:
    """Return an array with the cell of each selected row, and None for the others."""
    row_indices = block.selected_rows.array if block.selected_rows else np.arange(block.row_count)
    block_cells = np.empty(len(cells.stored), object)
    block_cells[row_indices] = loaded_cells = cells[row_indices]
    if not (block.selected_rows or block.copied_rows):
        for pack in {id(cell.obj): cell.obj for cell in loaded_cells if cell}.values():
            touch_pages(np.frombuffer(pack, np.uint8))
    return block_cells


def _add_array(block: Block, name: str, array: pa.Array, data_type: pa.DataType, columns: BatchColumns) -> None:
    """Store the column `name` in `block` as `data_type`, and as a NumPy array too if it is dense."""
    block.arrow[name] = array = array if array.type == data_type else array.cast(data_type)
    if is_dense(data_type):
        with suppress(BadData):  # a null is an error only in a row that is gathered
            block.dense[name] = ArrayWithAddress(convert_array(array, name, columns.fill_values.get(name)))
            touch_pages(block.dense[name].array)
    elif is_text(data_type) or is_bytes(data_type):
        offsets = get_value_offsets(array)
        if offsets[-1] - offsets[0] >= _LONG_CELL_BYTES * block.row_count:
            block.long_columns.add(name)


def touch_pages(array: NDArray[Any]) -> None:
    """Cause the page faults and disk reads of `array` now, rather than while the trainer waits."""
    if array.nbytes > _FAULT_BYTES:
        stride = min(_FAULT_BYTES, array.nbytes // _MIN_TOUCHED_BYTES)
        np.bitwise_or.reduce(array.reshape(-1).view(np.uint8)[::stride])


def _encode_classes(column: pa.ChunkedArray, classes: pa.Array) -> pa.Array:
    """Return the index in `classes` of each value of `column`."""
    import pyarrow.compute as pc

    return combine_chunks(pc.index_in(column.cast(classes.type), classes, skip_nulls=True))  # a null is no class


def _is_ascending(values: Indices) -> bool:
    return bool((values[1:] > values[:-1]).all())
