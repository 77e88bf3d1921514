"""Upper bounds on the sizes of part files, computed from the manifest so that `stat` reads no data."""

import math
from collections.abc import Iterator

import pyarrow as pa

from mldpfs.arrow.arrays import to_numpy
from mldpfs.arrow.types import is_ragged
from mldpfs.table.query.view import View

_FILE_OVERHEAD = 1024
_ARRAY_OVERHEAD = 128  # its entries in the batch's header, and the alignment of its buffers
_DICTIONARY_OVERHEAD = 512
_VALIDITY_BYTES = 1 / 8


def _get_storage_type(data_type: pa.DataType) -> pa.DataType:
    return _get_storage_type(data_type.storage_type) if isinstance(data_type, pa.BaseExtensionType) else data_type


def _get_child_types(data_type: pa.DataType) -> list[pa.DataType]:
    return [_get_storage_type(data_type.field(index).type) for index in range(data_type.num_fields)]


def _iter_nested_types(data_type: pa.DataType) -> Iterator[pa.DataType]:
    yield data_type
    for child in _get_child_types(data_type):
        yield from _iter_nested_types(child)


def _compute_min_cell_bytes(data_type: pa.DataType) -> int:
    """Return the minimum that one cell of `data_type` adds to a block's `bytes`."""
    if pa.types.is_struct(data_type):
        return sum(map(_compute_min_cell_bytes, _get_child_types(data_type)))
    if pa.types.is_fixed_size_list(data_type):
        return int(data_type.list_size) * _compute_min_cell_bytes(_get_child_types(data_type)[0])
    try:
        return int(data_type.bit_width) // 8 or 1
    except ValueError:
        return 1 if pa.types.is_null(data_type) else 4  # an offset


def _estimate_overhead(data_type: pa.DataType) -> tuple[float, float]:
    """Return the Arrow bytes that a block's `bytes` omits: per cell, and per byte of list items."""
    is_large = pa.types.is_large_list(data_type) or data_type in (pa.large_string(), pa.large_binary())
    cell_bytes, ratio = _VALIDITY_BYTES + (4 if is_large else 0), 0.0
    for child in _get_child_types(data_type):
        child_cell_bytes, child_ratio = _estimate_overhead(child)
        if is_ragged(data_type) or pa.types.is_map(data_type):
            child_cell_bytes, child_ratio = (
                0,
                max(child_ratio, child_cell_bytes / (_compute_min_cell_bytes(child) or _VALIDITY_BYTES)),
            )
        cell_bytes += child_cell_bytes * (data_type.list_size if pa.types.is_fixed_size_list(data_type) else 1)
        ratio = max(ratio, child_ratio)
    return cell_bytes, ratio


class PartFileSizeBounds:
    """Computes an upper bound on the part file size of each block of a view."""

    def __init__(self, view: View) -> None:
        self._view = view
        table, packed_columns = view.table, view.table.manifest.packed_columns
        data_types = {field.name: _get_storage_type(field.type) for field in view.schema}
        arrays = [(name, array) for name, data_type in data_types.items() for array in _iter_nested_types(data_type)]
        dictionaries = [name for name, array in arrays if pa.types.is_dictionary(array)]
        overheads = [_estimate_overhead(data_type) for data_type in data_types.values()]
        self._block_bytes = to_numpy(table.blocks["bytes"])
        self._min_row_bytes = sum(
            _compute_min_cell_bytes(data_type) for name, data_type in data_types.items() if name not in packed_columns
        )
        self._row_overhead = sum(cell_bytes for cell_bytes, _ in overheads) + 4 * len(packed_columns)
        self._growth_factor = 1 + max(ratio for _, ratio in overheads)
        self._dictionary_groups = {table.reader_by_column[name] for name in dictionaries}
        self._overhead = _FILE_OVERHEAD + 2 * len(view.schema.serialize())
        self._overhead += _ARRAY_OVERHEAD * len(arrays) + _DICTIONARY_OVERHEAD * len(dictionaries)

    def compute_bound(self, block: int) -> int:
        """Return a size in bytes that the part file of `block` cannot exceed."""
        start, stop = self._view.get_block_range(block)
        row_count = int(self._view.block_row_counts[block])
        data_bytes = int(self._block_bytes[block]) - (stop - start - row_count) * self._min_row_bytes
        # Nothing records a dictionary's size, but it is no larger than the segments that hold it.
        segments = (segment for group in self._dictionary_groups for segment in group.iter_segments(start, stop))
        dictionary_bytes = sum(segment.object.uncompressed_size for segment in segments)
        size = self._overhead + data_bytes * self._growth_factor + row_count * self._row_overhead + dictionary_bytes
        return 8 * math.ceil(size / 8) + 2  # as Arrow's own files end, so that the footer stays aligned
