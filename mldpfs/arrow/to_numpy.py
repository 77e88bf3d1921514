"""Conversion of Arrow columns to batch values: NumPy arrays, lists, and dicts of those for structs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow.arrays import from_indices, get_value_offsets, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.json_type import is_json
from mldpfs.arrow.types import (
    is_bytes,
    is_number,
    is_ragged,
    is_text,
)
from mldpfs.errors import BadData, InvalidArgument, format_values

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Ragged:
    """Lists of varying length: list i is `values[offsets[i]:offsets[i + 1]]`."""

    values: Any
    offsets: Indices
    null_mask: Mask | None = None

    def __getitem__(self, rows: slice) -> "Ragged":
        offsets = self.offsets[rows.start : rows.stop + 1]
        null_mask = None if self.null_mask is None else self.null_mask[rows]
        return Ragged(slice_values(self.values, slice(offsets[0], offsets[-1])), offsets - offsets[0], null_mask)


def slice_values(values: Any, rows: slice | int) -> Any:
    """Return `values[rows]`, applied to each field if `values` is a dict."""
    if type(values) is not dict:
        return values[rows]
    return {name: slice_values(child, rows) if type(child) is dict else child[rows] for name, child in values.items()}


def split_values(values: Any, parts: Sequence[slice | int]) -> list[Any]:
    """Return `slice_values(values, part)` for each of `parts`, computed one column at a time."""
    if type(values) is not dict:
        return list(map(values.__getitem__, parts))
    columns = [split_values(child, parts) for child in values.values()]
    return [dict(zip(values, cells)) for cells in zip(*columns)] if columns else [{} for _ in parts]


def unnest_ragged(values: Any) -> Any:
    """Replace each `Ragged` in `values` with a list of its rows."""
    if type(values) is dict:
        return {name: unnest_ragged(child) for name, child in values.items()}
    if type(values) is not Ragged:
        return values
    offsets = values.offsets.tolist()
    rows = split_values(unnest_ragged(values.values), list(map(slice, offsets, offsets[1:])))
    return (
        rows
        if values.null_mask is None
        else [None if is_null else row for row, is_null in zip(rows, values.null_mask.tolist())]
    )


def is_dense(data_type: pa.DataType) -> bool:
    """Return whether a column of `data_type` converts to a single NumPy array."""
    if isinstance(data_type, pa.BaseExtensionType):
        return is_dense(data_type.storage_type)
    if pa.types.is_dictionary(data_type) or pa.types.is_fixed_size_list(data_type):
        return is_dense(data_type.value_type)
    return is_number(data_type) or pa.types.is_boolean(data_type) or _get_time_dtype(data_type) is not None


def make_null_error(column: str, can_fill: bool = True) -> BadData:
    """Return the error for a null in `column`. `can_fill` says whether `fill_null` is a remedy."""
    remedy = "exclude those rows with where="
    remedy = f"pass fill_null={{{column!r}: VALUE}}, or {remedy}" if can_fill else f"{remedy} (Pack has no fill_null)"
    return BadData(f"the column {column!r} has a null, which a batch cannot hold: {remedy}")


def check_python_columns(as_python: Sequence[str] | None, columns: Sequence[str]) -> tuple[str, ...]:
    """Return the option `as_python` as a tuple, or raise InvalidArgument unless it lists only names in `columns`."""
    if as_python is None:
        return ()
    if not isinstance(as_python, list | tuple) or not all(name in columns for name in as_python):
        raise InvalidArgument(
            f"`as_python` must be a list of names from {format_values(columns, 20)}, got {as_python!r}"
        )
    return tuple(as_python)


def convert_to_python(array: "pa.Array | pa.ChunkedArray", fill: Any = None) -> list[Any]:
    """Return one Python value for each row, as `Dataset.get` does, with `fill` for a null row."""
    return [fill if value is None else value for value in array.to_pylist()]


def convert_array(array: pa.Array, column: str, fill: Any = None, null_mask: Mask | None = None) -> Any:
    """Convert `array`, replacing nulls with `fill`. Dense results may share the array's memory.

    `column` is the name for error messages. `null_mask` marks the rows whose parent is null.
    """
    data_type = array.type
    if is_json(data_type):
        return convert_to_python(array, fill)
    if isinstance(data_type, pa.FixedShapeTensorType):
        tensors = convert_array(array.storage, column, fill, null_mask).reshape(len(array), *data_type.shape)
        return tensors.transpose(0, *(axis + 1 for axis in data_type.permutation)) if data_type.permutation else tensors
    if isinstance(data_type, pa.BaseExtensionType):
        values = convert_array(array.storage, column, fill, null_mask)
        return values.astype(np.bool_) if data_type.extension_name == "arrow.bool8" else values
    if pa.types.is_dictionary(data_type):
        return convert_array(array.dictionary_decode(), column, fill, null_mask)
    if array.null_count and not pa.types.is_null(data_type):
        null_mask = ~to_numpy(array.is_valid()) | (False if null_mask is None else null_mask)
    if pa.types.is_struct(data_type):
        return {
            field.name: convert_array(child, column, fill.get(field.name) if type(fill) is dict else fill, null_mask)
            for field, child in zip(data_type, array.flatten())
        }
    if pa.types.is_fixed_size_list(data_type) or is_ragged(data_type):
        return _convert_lists(array, column, fill, null_mask)
    if is_dense(data_type):
        return _fill_nulls(_convert_primitives(array), column, fill, null_mask)
    cells = array.to_pylist()
    if null_mask is not None or pa.types.is_null(data_type):
        if (is_text(data_type) or is_bytes(data_type)) and not isinstance(
            fill, (str if is_text(data_type) else bytes) | None
        ):
            raise _make_fill_error(column, fill, data_type)
        for row in range(len(cells)) if null_mask is None else np.flatnonzero(null_mask).tolist():
            cells[row] = fill
    return cells


def _convert_lists(array: pa.Array, column: str, fill: Any, null_mask: Mask | None) -> Any:
    """Convert a list array. A sequence `fill` replaces null lists, and a scalar `fill` replaces null items."""
    is_list_fill = isinstance(fill, list | tuple | np.ndarray)
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        items = array.values.slice(array.offset * size, len(array) * size)
        item_null_mask = None if null_mask is None else np.repeat(null_mask, size)
        if is_list_fill and null_mask is not None:
            return convert_array(_replace_nulls(array, null_mask, np.asarray(fill).tolist()), column)
        if not is_dense(array.type):
            values = convert_array(items, column, None if is_list_fill else fill, item_null_mask)
            return Ragged(values, np.arange(len(array) + 1) * size, null_mask if fill is None else None)
        values = convert_array(items, column, None if is_list_fill else fill, item_null_mask)
        return values.reshape(len(array), size, *values.shape[1:])
    if null_mask is not None and fill is not None:
        array, null_mask = _replace_nulls(array, null_mask, list(fill) if is_list_fill else []), None
    offsets = get_value_offsets(array).astype(np.int64)
    items = array.values.slice(offsets[0], offsets[-1] - offsets[0])
    return Ragged(convert_array(items, column, None if is_list_fill else fill), offsets - offsets[0], null_mask)


def _replace_nulls(array: pa.Array, null_mask: Mask, value: list[Any]) -> pa.Array:
    """Return the list array with `value` in each row that `null_mask` marks."""
    filler = pa.repeat(pa.scalar(value, array.type), 1)
    return pa.concat_arrays([array, filler]).take(from_indices(np.where(null_mask, len(array), np.arange(len(array)))))


def _get_time_dtype(data_type: pa.DataType) -> str | None:
    """Return the NumPy dtype for a temporal type, or None for any other type."""
    if pa.types.is_date(data_type):
        return "M8[D]" if data_type.bit_width == 32 else "M8[ms]"
    if pa.types.is_timestamp(data_type):
        return f"M8[{data_type.unit}]"
    return f"m8[{data_type.unit}]" if pa.types.is_duration(data_type) or pa.types.is_time(data_type) else None


def _convert_primitives(array: pa.Array) -> NDArray[Any]:
    """Convert a numeric, boolean or temporal array. Null slots are undefined."""
    if dtype := _get_time_dtype(array.type):
        counts = to_numpy(array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()))
        return counts.astype(np.int64, copy=False).view(dtype)
    return to_numpy(array)


def _fill_nulls(values: NDArray[Any], column: str, fill: Any, null_mask: Mask | None) -> NDArray[Any]:
    """Write `fill` into the null slots. Raise if there are nulls and `fill` is None or does not fit the dtype."""
    if null_mask is None or not null_mask.any():
        return values
    if fill is None:
        raise make_null_error(column)
    try:
        fill_value = np.array(fill, values.dtype)
        if fill_value.ndim or (values.dtype.kind in "iub" and fill_value.item() != fill):
            raise ValueError
    except (ValueError, TypeError, OverflowError):
        raise _make_fill_error(column, fill, values.dtype) from None
    return np.where(null_mask, fill_value, values)


def _make_fill_error(column: str, fill: Any, data_type: object) -> InvalidArgument:
    return InvalidArgument(f"fill_null gives {fill!r} for the column {column!r}, which holds {data_type}")
