"""Converting Python values, NumPy arrays and tensors to Arrow arrays without changing them."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.float_cast import cast_without_overflow
from mldpfs.arrow.json_type import is_json
from mldpfs.arrow.python_values import build_array
from mldpfs.arrow.types import get_innermost_type, is_list_like
from mldpfs.formats.json.arrays import JsonPath, build_json_array, is_tool_arguments
from mldpfs.table.write.layout import MAX_NESTING_DEPTH

_MAX_OFFSET = 2**31 - 1
_LIST_CLASSES = (list, tuple, np.ndarray)


def convert_column(values: Any, data_type: pa.DataType | None, name: str) -> "pa.Array | pa.ChunkedArray":
    """Return the column `name` as an Arrow array. `data_type` guides the conversion; the caller casts to it."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping):
        raise TypeError("a dict must hold whole columns; put a single row in a list")
    if hasattr(values, "iloc") and values.ndim == 1:  # a pandas Series
        return pa.array(values) if values.dtype != object else convert_series(values, data_type, name)
    if _is_tensor_class(type(values)):
        values = _convert_tensor(values)
        if values.dtype != object or values.ndim > 1:
            array = _convert_numpy(values, (name,))
            needs_rounding = data_type is not None and array.type == pa.float64() and pa.types.is_floating(data_type)
            return _convert_scalars(values, data_type) if needs_rounding else array
    return _convert_values(values if isinstance(values, list) else list(values), data_type, (name,))


def convert_series(series: Any, data_type: pa.DataType | None, name: str) -> "pa.Array | pa.ChunkedArray":
    """Convert a pandas Series of objects, in which NaN stands for a null."""
    values = [None if is_null else value for value, is_null in zip(series.tolist(), series.isna().tolist())]
    return _convert_values(values, data_type, (name,))


def _convert_values(values: list[Any], data_type: pa.DataType | None, path: JsonPath) -> Any:
    """Return the Python `values` at `path` as an Arrow array. `data_type` is their declared type, if any."""
    if len(path) > MAX_NESTING_DEPTH + 1:
        raise ValueError(f"they are nested more than {MAX_NESTING_DEPTH} deep")
    if is_json(data_type):
        return build_json_array(values)
    if data_type is not None and pa.types.is_map(data_type):
        return build_array(values, data_type)
    classes = set(map(type, values)) - {type(None)}
    if tensor_classes := tuple(filter(_is_tensor_class, classes)):
        values = [_convert_tensor(value)[()] if isinstance(value, tensor_classes) else value for value in values]
        classes = set(map(type, values)) - {type(None)}
    categories = set(map(_get_json_category, classes))
    if data_type is None and _needs_json(values, categories, path):
        with suppress(TypeError):  # bytes, times and arrays have no JSON form
            return build_json_array(values)
    if categories == {"object"}:
        return _convert_objects(values, data_type, path)
    if categories == {"list"}:
        if classes <= {np.ndarray, np.ma.MaskedArray} and (array := _convert_arrays(values, data_type, path)):
            return array
        return _convert_lists(values, data_type, path)
    if "boolean" in categories and len(categories) > 1:
        raise TypeError("they mix booleans and other values")
    extended_classes: tuple[Any, ...] = tuple(filter(_is_extended_float_class, classes))
    if extended_classes:
        values = [np.float32(value) if isinstance(value, extended_classes) else value for value in values]
    return _convert_scalars(values, data_type)


def _get_json_category(value_class: type) -> str:
    categories: dict[str, Any] = {
        "object": Mapping,
        "list": _LIST_CLASSES,
        "boolean": (bool, np.bool_),
        "integer": (int, np.integer),
        "float": (float, np.floating),
    }
    return next((category for category, bases in categories.items() if issubclass(value_class, bases)), "other")


def _needs_json(values: list[Any], categories: set[str], path: JsonPath) -> bool:
    """Return whether any other type would add keys to the values, convert them, or not hold them."""
    if categories == {"object"}:
        objects = [value for value in values if value is not None]
        keys = objects[0].keys()
        return not keys or is_tool_arguments(path) or any(value.keys() != keys for value in objects)
    if categories == {"integer", "float"}:
        return len(path) > 1 and path[-1] is not None
    return len(categories) > 1 and ("object" in categories or any(key is not None for key in path[1:]))


def _convert_objects(values: list[Any], data_type: pa.DataType | None, path: JsonPath) -> pa.Array:
    """Return dicts as a struct array, in which a missing key is null."""
    declared_types = (
        {field.name: field.type for field in data_type} if data_type and pa.types.is_struct(data_type) else {}
    )
    keys = list(
        dict.fromkeys(chain(declared_types, chain.from_iterable(value for value in values if value is not None)))
    )
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"dict keys must be strings, got {keys!r:.60}: pass `schema=` with a map type")
    if not keys:
        return pa.array(values, pa.struct([]))
    children = [
        _convert_child(
            [None if value is None else value.get(key) for value in values], declared_types.get(key), (*path, key)
        )
        for key in keys
    ]
    return pa.StructArray.from_arrays(children, keys, mask=_build_null_mask(values))


def _convert_lists(values: list[Any], data_type: pa.DataType | None, path: JsonPath) -> pa.Array:
    storage_type = getattr(data_type, "storage_type", data_type)
    item_type = storage_type.value_type if storage_type is not None and is_list_like(storage_type) else None
    lists = [value for value in values if value is not None]
    items = _convert_child(list(chain.from_iterable(lists)), item_type, (*path, None))
    return _build_lists(items, [0 if value is None else len(value) for value in values], _build_null_mask(values))


def _convert_child(values: list[Any], data_type: pa.DataType | None, path: JsonPath) -> pa.Array:
    """Return one array: Arrow splits more than 2 GiB of strings or bytes into chunks, which no parent can hold."""
    array = _convert_values(values, data_type, path)
    if isinstance(array, pa.ChunkedArray):
        return array.cast(pa.large_string() if array.type == pa.string() else pa.large_binary()).combine_chunks()
    return array


def _convert_arrays(values: list[Any], data_type: pa.DataType | None, path: JsonPath) -> pa.Array | None:
    """Convert one NumPy array per row, or return None if their ranks or `dtype.kind` differ.

    With several dimensions, each axis that has one size in all arrays becomes a fixed-size list.
    """
    arrays = [value for value in values if value is not None]
    if len({(array.ndim, array.dtype.kind) for array in arrays}) > 1 or arrays[0].dtype == object:
        return None
    concatenate: Any = np.ma.concatenate if any(map(np.ma.isMaskedArray, arrays)) else np.concatenate
    flat_values = concatenate([array.ravel() for array in arrays])
    result = _convert_numpy(flat_values, path)
    if data_type is not None and flat_values.dtype.kind == "f" and pa.types.is_floating(get_innermost_type(data_type)):
        result = cast_without_overflow(result, get_innermost_type(data_type))
    shapes = np.array([array.shape for array in arrays])
    for axis in reversed(range(shapes.shape[1])):
        sizes = shapes[:, axis]
        if shapes.shape[1] > 1 and sizes[0] and (sizes == sizes[0]).all():
            result = pa.FixedSizeListArray.from_arrays(result, int(sizes[0]))
        else:
            result = _build_lists(result, np.repeat(sizes, shapes[:, :axis].prod(axis=1)))
    if len(arrays) == len(values):
        return result
    is_valid = np.array([value is not None for value in values])
    return result.take(pa.array(np.cumsum(is_valid) - 1, mask=~is_valid))


def _convert_numpy(values: np.ndarray, path: JsonPath) -> Any:
    """Convert an array whose first axis is the rows."""
    flat_values = values.ravel()
    if flat_values.dtype.names:
        children = [_convert_numpy(flat_values[name], (*path, name)) for name in flat_values.dtype.names]
        array = pa.StructArray.from_arrays(children, flat_values.dtype.names)
    elif _is_extended_float(flat_values.dtype):
        array = pa.array(flat_values.astype(np.float32))
    elif flat_values.dtype.kind in "SUVT":  # Arrow would truncate each value at its first zero
        array = pa.array(flat_values.tolist(), pa.binary() if flat_values.dtype.kind in "SV" else pa.string())
    elif flat_values.dtype == object:
        array = _convert_child(flat_values.tolist(), None, path)
    else:
        array = pa.array(flat_values.astype(flat_values.dtype.newbyteorder("="), copy=False))
    for axis in reversed(range(1, values.ndim)):
        if size := values.shape[axis]:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            array = _build_lists(array, np.zeros(np.prod(values.shape[:axis]), np.int64))
    return array


def _convert_scalars(values: Any, data_type: pa.DataType | None) -> Any:
    """Return scalars as an Arrow array. Arrow infers the type: given an integer type, it would truncate 1.5 to 1."""
    if data_type == pa.uint64():  # Arrow cannot infer it
        return build_array(values, data_type)
    array = pa.array(values)
    if data_type is not None and pa.types.is_floating(data_type) and pa.types.is_floating(array.type):
        return cast_without_overflow(array, data_type)
    if pa.types.is_temporal(array.type):
        # Arrow would truncate a time to a date, read a number as one, or drop its time zone.
        categories = {
            _get_time_category(value) for value, is_valid in zip(values, array.is_valid().to_pylist()) if is_valid
        }
        if len(categories) > 1:
            raise TypeError(f"they mix {' and '.join(sorted(categories))}")
    return array


def _get_time_category(value: Any) -> str:
    if isinstance(value, datetime):
        return "times with a zone" if value.tzinfo else "times without a zone"
    if isinstance(value, date):
        return "dates"
    return "numbers" if isinstance(value, int | float) else "times"


def _is_tensor_class(value_class: type) -> bool:
    return hasattr(value_class, "__array__") and not issubclass(value_class, np.generic | pa.Array | pa.Scalar)


def _convert_tensor(tensor: Any) -> np.ndarray:
    """Return a PyTorch, TensorFlow or JAX tensor, on any device, as a NumPy array."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            tensor = tensor.float()
        tensor = tensor.to_dense().numpy(force=True)
    return tensor if np.ma.isMaskedArray(tensor) else np.asarray(tensor)


def _is_extended_float(dtype: np.dtype) -> bool:
    """Return whether `dtype` is bfloat16 or another float of ml_dtypes, all of which float32 holds exactly."""
    return dtype.type.__module__ == "ml_dtypes" and "float" in dtype.name


def _is_extended_float_class(value_class: type) -> bool:
    return issubclass(value_class, np.generic) and _is_extended_float(np.dtype(value_class))


def _build_null_mask(values: list[Any]) -> pa.Array | None:
    is_null = [value is None for value in values]
    return pa.array(is_null) if any(is_null) else None


def _build_lists(items: pa.Array, sizes: "Sequence[int] | np.ndarray", null_mask: pa.Array | None = None) -> pa.Array:
    array_class = pa.LargeListArray if len(items) > _MAX_OFFSET else pa.ListArray
    return array_class.from_arrays(np.r_[0, np.cumsum(sizes, dtype=np.int64)], items, mask=null_mask)


def encode_json_fields(column: pa.ChunkedArray, field: pa.Field) -> "pa.Array | pa.ChunkedArray":
    """Return `column` with its values encoded wherever the type of `field` is JSON."""
    if column.type == field.type:
        return column
    return convert_column(column.to_pylist(), field.type, field.name)
