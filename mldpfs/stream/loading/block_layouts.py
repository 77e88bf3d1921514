"""Loading a block again without parsing it.

Reading a block through Arrow takes about as long as a trainer takes to consume it, and holds the GIL. So the first load
records where the block's columns lie in their objects. A later load maps those objects and slices them. A layout
references no mapping, so it pins nothing in the disk cache.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.hashing import Indices
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt
from mldpfs.runtime.bounded_cache import BoundedCache
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.runtime.memory import get_address
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.packs import ExtentArrays, is_link
from mldpfs.spec.redaction import PackRedacted
from mldpfs.stream.loading.blocks import BatchColumns, Block, add_columns, load_block, touch_pages
from mldpfs.stream.loading.strided_gather import ArrayWithAddress
from mldpfs.table.query.view import View

_MAX_LAYOUT_BYTES = 128 << 20  # in each process: the layouts of about 300 GB of images, or 500 GB of numbers
_LAYOUT_OVERHEAD_BYTES = 1024  # of the Python objects for each column
_MAX_COPIED_BYTES = 4096  # a column of up to this size is stored in the layout, which saves a mapping


class _MappedArray(NamedTuple):
    """A dense column that is a contiguous byte range of an object."""

    object_id: ObjectId
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def load(self, objects: ObjectReader) -> ArrayWithAddress:
        array: NDArray[Any] = np.ndarray(self.shape, self.dtype, objects.read(self.object_id), self.offset)
        touch_pages(array)
        return ArrayWithAddress(array)


class _MappedCells(NamedTuple):
    """The cells at `row_indices` of a packed column, which are the byte ranges `starts` to `stops` of one pack."""

    pack: ObjectId
    row_indices: Indices
    starts: Indices
    stops: Indices

    def load_into(self, cells: NDArray[Any], objects: ObjectReader) -> None:
        data, starts, stops = objects.read(self.pack), self.starts.tolist(), self.stops.tolist()
        touch_pages(data[min(starts) : max(stops)])
        cells[self.row_indices] = np.fromiter(map(data.data.__getitem__, map(slice, starts, stops)), object, len(stops))


class _LazyArrays(dict[str, pa.Array]):
    """Reads a dense column as Arrow on demand: it is gathered in that form if another block has nulls in it."""

    def __init__(self, read: Callable[[str], pa.Array]) -> None:
        self._read = read

    def __missing__(self, name: str) -> pa.Array:
        return self.setdefault(name, self._read(name))


class _Layout(NamedTuple):
    """What is needed to load one block again."""

    template: Block  # without the mapped arrays and cells
    arrays: dict[str, _MappedArray]
    cells: dict[str, list[_MappedCells]]
    other_columns: list[str]  # read through Arrow each time
    size_bytes: int


_layouts: ProcessLocal[BoundedCache[tuple[object, int], _Layout]] = ProcessLocal(
    lambda: BoundedCache(_MAX_LAYOUT_BYTES, lambda layout: layout.size_bytes)
)


class BlockLoader:
    """Loads the blocks of one view, and caches their layouts. Threads may share it."""

    def __init__(self, view: View, columns: BatchColumns) -> None:
        self._view, self._columns = view, columns
        self._cache_key = object()

    def load(self, block_index: int) -> Block:
        """Return the block, with all its objects mapped and verified."""
        layouts, key = _layouts.get(), (self._cache_key, block_index)
        if layout := layouts.peek(key):
            with suppress(Corrupt, PackRedacted):  # `load_block` reads a redacted pack, and names the corrupt rows
                return self._load_from_layout(block_index, layout)
        block = load_block(self._view, self._columns, block_index)
        if block.copied_rows is None:
            layouts.put(key, self._describe_block(block_index, block))
        return block

    def _load_from_layout(self, block_index: int, layout: _Layout) -> Block:
        table, template = self._view.table, layout.template
        dense = {name: array.load(table.objects) for name, array in layout.arrays.items()}
        cells: dict[str, Any] = {name: np.array(template.cells[name]) for name in layout.cells}
        for name, packs in layout.cells.items():
            for pack in packs:
                pack.load_into(cells[name], table.objects)
        block = replace(template, dense=template.dense | dense, cells=cells, stored_cells={}, long_columns=set())
        block.arrow = _LazyArrays(partial(self._read_arrow, block_index))
        if layout.other_columns:
            self._add_columns(block, block_index, layout.other_columns)
        return block

    def _add_columns(self, block: Block, block_index: int, names: list[str]) -> None:
        stored = self._view.table.read(*self._view.get_block_range(block_index), names)
        add_columns(block, stored, self._view, self._columns, block_index)

    def _read_arrow(self, block_index: int, name: str) -> pa.Array:
        self._add_columns(block := Block({}), block_index, [name])
        return block.arrow[name]

    def _describe_block(self, block_index: int, block: Block) -> _Layout:
        """Return the layout of a loaded block, whose objects are still mapped."""
        template = replace(block, dense={}, cells={}, stored_cells={}, arrow={}, long_columns=set())
        arrays, cells, other_columns = {}, {}, []
        size_bytes = block.selected_rows.array.nbytes if block.selected_rows else 0
        for name in self._view.columns:
            size_bytes += _LAYOUT_OVERHEAD_BYTES
            dense = block.dense.get(name)
            if dense and dense.array.nbytes <= _MAX_COPIED_BYTES:
                template.dense[name] = ArrayWithAddress(dense.array.copy())
                size_bytes += dense.array.nbytes
            elif dense and (array := self._locate_array(block, name)):
                arrays[name] = array
            elif packs := self._locate_cells(block_index, block, name):
                cells[name], template.cells[name] = packs, _copy_empty_cells(block, name, packs)
                size_bytes += 4 * 8 * block.row_count  # three indices and a pointer for each cell
            else:
                other_columns.append(name)
        return _Layout(template, arrays, cells, other_columns, size_bytes)

    def _locate_array(self, block: Block, name: str) -> _MappedArray | None:
        """Return where a dense column lies in its segment, or None if loading converted it."""
        table, dense = self._view.table, block.dense[name]
        object_id = table.reader_by_column[name].find_segment(block.first_row_index).object
        if (data := table.objects.get_referenced(object_id)) is None:
            return None
        offset = dense.address - get_address(data)
        is_inside = 0 <= offset <= len(data) - dense.array.nbytes
        return _MappedArray(object_id, offset, dense.array.dtype, dense.array.shape) if is_inside else None

    def _locate_cells(self, block_index: int, block: Block, name: str) -> list[_MappedCells]:
        """Return the cells of a column by pack, or nothing unless each is one range of a pack that was read whole."""
        table = self._view.table
        if name not in block.stored_cells:
            return []
        stored = combine_chunks(block.stored_cells[name])
        extents = ExtentArrays(stored)
        extent_counts = np.diff(extents.row_starts)
        row_indices = np.flatnonzero([cell is not None for cell in np.asarray(block.cells[name])] & (extent_counts > 0))
        if (extent_counts[row_indices] > 1).any():
            return []
        extent_indices, packs = extents.row_starts[row_indices], []
        pack_indices, starts = extents.pack_indices[extent_indices], extents.offsets[extent_indices]
        stops = starts + extents.lengths[extent_indices]
        for pack_index in set(pack_indices.tolist()):
            pack_name = extents.get_pack_name(pack_index)
            if is_link(pack_name) or table.objects.get_referenced(pack := ObjectId.parse(pack_name)) is None:
                return []
            in_pack = pack_indices == pack_index
            packs.append(_MappedCells(pack, row_indices[in_pack], starts[in_pack], stops[in_pack]))
        return packs


def _copy_empty_cells(block: Block, name: str, packs: list[_MappedCells]) -> NDArray[Any]:
    """Return the null and empty cells of a column, with None in place of those in `packs`."""
    cells = np.array(block.cells[name])
    for pack in packs:
        cells[pack.row_indices] = None
    return cells
