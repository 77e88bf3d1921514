"""Building an Arrow array of a given type from Python values, which `pyarrow.array` would truncate or overflow."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.slices import get_child_arrays


def build_array(values: Any, data_type: pa.DataType) -> pa.Array:
    """Return `values` as an array of `data_type`. Floats are rounded; any other change raises ValueError."""
    if not hasattr(values, "__len__"):
        values = list(values)
    array = pa.array(values, data_type)
    if not _has_only_floats(data_type) or has_infinity(array):
        for original, stored in zip(values, array.to_pylist(), strict=True):
            if not _is_preserved(original, stored):
                raise ValueError(f"{data_type} cannot hold {original!r:.80}, which would become {stored!r:.80}")
    return array


def has_infinity(array: "pa.Array | pa.ChunkedArray") -> bool:
    """Return whether a float16 or float32 at any depth is infinite, as a value that overflowed would be."""
    if isinstance(array, pa.ChunkedArray):
        return any(map(has_infinity, array.chunks))
    array = getattr(array, "storage", array)
    if array.type in (pa.float16(), pa.float32()):
        return bool(pc.any(pc.is_inf(array.cast(pa.float32()))).as_py())
    return any(map(has_infinity, get_child_arrays(array)))


def _has_only_floats(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a float or nested lists of floats."""
    data_type = getattr(data_type, "storage_type", data_type)
    child_types = [data_type.field(index).type for index in range(data_type.num_fields)]
    if pa.types.is_struct(data_type):
        return False  # Arrow drops the keys that the struct lacks
    return all(map(_has_only_floats, child_types)) if child_types else pa.types.is_floating(data_type)


def _is_preserved(original: Any, stored: Any) -> bool:
    """Return whether `stored` equals `original`, apart from the rounding of floats."""
    if isinstance(original, pa.Scalar):
        original = original.as_py()
    if stored is None:  # Arrow makes a null only from None, or from a missing value of pandas
        return True
    if isinstance(stored, float):
        return not math.isinf(stored) or math.isinf(original)
    if isinstance(stored, dict):
        fields = original if isinstance(original, Mapping) else dict(zip(stored, original))
        return all(name in stored and _is_preserved(value, stored[name]) for name, value in fields.items())
    if isinstance(stored, tuple) and isinstance(original, Mapping):  # a map entry as {"key": ..., "value": ...}
        original = list(original.values())
    if isinstance(stored, list | tuple):
        items = original.items() if isinstance(original, Mapping) else original
        return len(items) == len(stored) and all(map(_is_preserved, items, stored))
    return isinstance(original, bool | np.bool_) == isinstance(stored, bool) and bool(original == stored)
