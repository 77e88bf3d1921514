"""Reading and validating the documents of a view's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow.arrays import combine_chunks, from_indices, get_value_offsets, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.to_numpy import make_null_error
from mldpfs.errors import BadData, Corrupt
from mldpfs.stream.config.pack import Pack
from mldpfs.stream.loading.blocks import touch_pages
from mldpfs.stream.packing.ranges import get_address
from mldpfs.table.query.view import View

_SPARSE_SELECTION_RATIO = 4  # under a quarter of a block's rows are copied, so that they do not keep all of it mapped


@dataclass(frozen=True)
class Documents:
    """The selected rows of one or more blocks. Each array has one element for each document."""

    row_indices: Indices
    token_counts: Indices  # as stored
    lengths: Indices  # as packed: with eos, and after truncation
    addresses: dict[str, Indices]  # by column: of each document's first value
    buffers: list[NDArray[Any]]  # these own the memory at `addresses`

    def touch_pages(self) -> None:
        for buffer in self.buffers:
            touch_pages(buffer)


def concatenate_documents(blocks: Sequence[Documents]) -> Documents:
    """Return the documents of all `blocks`, without copying their tokens."""
    return Documents(
        np.concatenate([block.row_indices for block in blocks]),
        np.concatenate([block.token_counts for block in blocks]),
        np.concatenate([block.lengths for block in blocks]),
        {name: np.concatenate([block.addresses[name] for block in blocks]) for name in blocks[0].addresses},
        [buffer for block in blocks for buffer in block.buffers],
    )


def read_documents(view: View, pack: Pack, block_index: int) -> Documents:
    """Read one block. Raise BadData for a null, for columns that are not aligned, and for `overlong="raise"`."""
    stored = view.table.read(*view.get_block_range(block_index), view.columns)
    selected_rows, row_indices = view.get_block_selection(block_index), view.list_block_row_indices(block_index)
    if selected_rows is not None and _SPARSE_SELECTION_RATIO * len(selected_rows) < len(stored):
        stored, selected_rows = stored.take(from_indices(selected_rows)), None
    counts, addresses, buffers = {}, {}, []
    for field, column in zip(view.schema, stored.columns, strict=True):
        values, starts, counts[field.name] = _unpack_lists(combine_chunks(column), field, selected_rows)
        addresses[field.name] = get_address(values) + starts * values.itemsize
        buffers.append(values)
    token_column, token_counts = next(iter(counts.items()))
    for name, value_counts in counts.items():
        if len(mismatches := np.flatnonzero(value_counts != token_counts)):
            index = mismatches[0]
            raise BadData(
                f"Pack needs aligned columns, but {_describe_row(view, row_indices[index])} has {token_counts[index]} "
                f"values in {token_column!r} and {value_counts[index]} in {name!r}: fix it, or exclude it with where="
            )
    lengths = token_counts + int(pack.eos is not None)
    if pack.overlong == "truncate":
        lengths = np.minimum(lengths, int(pack.length))
    elif pack.overlong == "raise" and len(overlong := np.flatnonzero(lengths > pack.length)):
        index = overlong[0]
        raise BadData(
            f"{_describe_row(view, row_indices[index])} has {lengths[index]} tokens"
            f"{'' if pack.eos is None else ' with eos'}, more than Pack's length={pack.length}: "
            "pass overlong='split' or overlong='truncate', or exclude it with where="
        )
    return Documents(row_indices, token_counts, lengths, addresses, buffers)


def get_list_offsets(lists: pa.Array) -> Indices:
    """Return the `len(lists) + 1` offsets into `lists.values`, for a list array of fixed or variable length."""
    if pa.types.is_fixed_size_list(lists.type):
        offsets: Indices = (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
        return offsets
    return get_value_offsets(lists).astype(np.int64)


def _unpack_lists(
    lists: pa.Array, field: pa.Field, selected_rows: Indices | None
) -> tuple[NDArray[Any], Indices, Indices]:
    """Return the values of a list array, and the offset and length of each selected list, which lie within them."""
    offsets = get_list_offsets(lists)
    starts, lengths = offsets[:-1], np.diff(offsets)
    if lengths.min() < 0 or offsets[0] < 0 or offsets[-1] > len(lists.values):
        raise Corrupt(f"a list of the column {field.name!r} lies outside its values: run `mldpfs verify`")
    if lists.values.type != field.type.value_type:
        raise Corrupt(f"a block of the column {field.name!r} is {lists.type}, not {field.type}: run `mldpfs verify`")
    if lists.null_count or lists.values.null_count:
        selected = lists if selected_rows is None else lists.take(from_indices(selected_rows))
        if selected.null_count or selected.flatten().null_count:
            raise make_null_error(field.name, can_fill=False)
    if selected_rows is not None:
        starts, lengths = starts[selected_rows], lengths[selected_rows]
    return to_numpy(lists.values), starts, lengths


def _describe_row(view: View, row_index: int) -> str:
    """Return the row's index, and its key if the table has one, for an error message."""
    key_column = view.table.manifest.key
    if key_column is None or key_column not in view.table.reader_by_column:
        return f"row {row_index}"
    key = view.table.take(np.array([row_index]), [key_column])[0][0].as_py()
    return f"row {row_index} ({key_column}={key!r})"
