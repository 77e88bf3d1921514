"""Gathering rows from many blocks into columns, from which batches are sliced."""

from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow.arrays import combine_chunks, compute_offsets, from_indices, get_value_offsets, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.to_numpy import Ragged, convert_array, convert_to_python
from mldpfs.arrow.types import is_text, strip_dictionaries
from mldpfs.runtime.memory import HUGE_PAGE_BYTES, join_buffers
from mldpfs.stream.loading.blocks import BatchColumns, Block, RowLocations
from mldpfs.stream.loading.strided_gather import StridedGather

# Wide rows are copied when their batch is requested, so that they are still in the CPU's cache for the caller.
# Copying narrow rows mostly waits for memory, so background threads do it.
_MIN_LAZY_ROW_BYTES = 1024


class LazyCopies:
    """Memory views that are copied to `bytes` or `str` when they are sliced."""

    def __init__(self, cells: list[Any], fill: Any, as_text: bool = False) -> None:
        self._cells, self._fill, self._as_text = cells, fill, as_text

    def __getitem__(self, rows: slice) -> list[Any]:
        if self._as_text:
            return [self._fill if cell is None else str(cell, "utf-8") for cell in self._cells[rows]]
        return [self._fill if cell is None else bytes(cell) for cell in self._cells[rows]]


def _copy_huge_cells(cells: list[Any]) -> list[Any]:
    """Return `cells` with each of at least a huge page as `bytes`, so that the caller's thread need not copy it."""
    if max(map(len, filter(None, cells)), default=0) < HUGE_PAGE_BYTES:
        return cells
    return [_to_bytes(cell) if cell and len(cell) >= HUGE_PAGE_BYTES else cell for cell in cells]


def _to_bytes(cell: memoryview) -> bytes:
    """Return `cell` as bytes. A view of a whole `bytes`, such as a cell that was joined, is not copied again."""
    owner = memoryview(cell).obj
    return owner if type(owner) is bytes and len(owner) == len(cell) else join_buffers([cell])


def gather_columns(locations: RowLocations, columns: BatchColumns, view_columns: Collection[str]) -> dict[str, Any]:
    """Return the values at `locations`, by column. A slice of a column is a copy, except in `view_columns`."""
    if _is_whole_single_use_block(locations):
        return {name: locations.blocks[0].dense[name].array for name in columns.schema.names}
    grouped = None
    gathered: dict[str, Any] = {}
    for name in columns.schema.names:
        if name not in columns.python_columns and all(name in block.dense for block in locations.blocks):
            rows = StridedGather(
                [block.dense[name] for block in locations.blocks], locations.block_indices, locations.row_indices
            )
            gathered[name] = rows if rows.row_bytes >= _MIN_LAZY_ROW_BYTES else rows[:]
            continue
        grouped = grouped or _LocationsByBlock(locations)
        fill = columns.fill_values.get(name)
        if name in columns.python_columns:
            gathered[name] = convert_to_python(grouped.gather_arrow(name), fill)
        elif name in columns.packed_columns:
            cells = grouped.gather_cells(name, _get_packed_cells)
            gathered[name] = (
                [fill if cell is None else cell for cell in cells]
                if name in view_columns
                else LazyCopies(_copy_huge_cells(cells), fill)
            )
        elif any(name in block.long_columns for block in locations.blocks):
            gathered[name] = LazyCopies(
                grouped.gather_cells(name, _get_inline_cells), fill, is_text(columns.schema.field(name).type)
            )
        else:
            gathered[name] = _make_writable(convert_array(grouped.gather_arrow(name), name, fill))
    return gathered


def _is_whole_single_use_block(locations: RowLocations) -> bool:
    """Return whether `locations` are the rows of one single-use block, in their order."""
    blocks, _, row_indices = locations
    return len(blocks) == 1 and blocks[0].is_single_use and np.array_equal(row_indices, np.arange(len(row_indices)))


class _LocationsByBlock:
    """Row locations grouped by block, so that each block is read in one call."""

    def __init__(self, locations: RowLocations) -> None:
        self._blocks = locations.blocks
        order = np.argsort(
            locations.block_indices.astype(np.min_scalar_type(len(locations.blocks))), kind="stable"
        )  # a radix sort
        rows = locations.row_indices[order]
        starts = compute_offsets(np.bincount(locations.block_indices, minlength=len(locations.blocks)))
        self._row_indices = [rows[start:stop] for start, stop in pairwise(starts.tolist())]
        self._inverse_order = np.empty_like(order)
        self._inverse_order[order] = np.arange(len(order))

    def gather_cells(self, name: str, read: Callable[[Block, str, Indices], NDArray[Any]]) -> list[Any]:
        """Return the cells that `read` gives for the column `name`, in the original order."""
        cells = np.concatenate([read(block, name, rows) for block, rows in zip(self._blocks, self._row_indices)])
        ordered_cells: list[Any] = cells[self._inverse_order].tolist()
        return ordered_cells

    def gather_arrow(self, name: str) -> pa.Array:
        """Return the values of the Arrow column `name`, in the original order."""
        arrays = [block.arrow[name].take(from_indices(rows)) for block, rows in zip(self._blocks, self._row_indices)]
        data_type = strip_dictionaries(arrays[0].type)  # together, they could outgrow their index type
        arrays = arrays if data_type == arrays[0].type else [array.cast(data_type) for array in arrays]
        return combine_chunks(pa.chunked_array(arrays)).take(from_indices(self._inverse_order))


def _get_packed_cells(block: Block, name: str, rows: Indices) -> NDArray[Any]:
    return block.cells[name][rows]


def _get_inline_cells(block: Block, name: str, row_indices: Indices) -> NDArray[Any]:
    """Return views of the cells of a text or binary column, with None for null."""
    array = block.arrow[name]
    offsets, data = get_value_offsets(array), memoryview(array.buffers()[2] or b"")
    byte_ranges = map(slice, offsets[row_indices].tolist(), offsets[row_indices + 1].tolist())
    cells = np.fromiter(map(data.__getitem__, byte_ranges), object, len(row_indices))
    if array.null_count:
        cells[~to_numpy(array.is_valid())[row_indices]] = None
    return cells


def _make_writable(values: Any) -> Any:
    """Return `values` with every array contiguous and writable."""
    if isinstance(values, np.ndarray):
        return np.require(values, requirements=["C", "W"])
    if isinstance(values, Ragged):
        return Ragged(_make_writable(values.values), values.offsets, values.null_mask)
    return {name: _make_writable(child) for name, child in values.items()} if isinstance(values, dict) else values
