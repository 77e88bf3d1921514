"""Casts that round floats but do not overflow them."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.python_values import has_infinity
from mldpfs.arrow.slices import get_child_arrays
from mldpfs.arrow.types import replace_types


def cast_without_overflow(column: Any, data_type: pa.DataType) -> Any:
    """Cast an array or chunked array. Raise ArrowInvalid if a finite number would become infinite."""
    result = column.cast(data_type)
    if has_infinity(result):
        wide = column.cast(replace_types(data_type, lambda leaf: pa.float64() if pa.types.is_floating(leaf) else leaf))
        if _count_infinities(result) > _count_infinities(wide):
            raise pa.ArrowInvalid(f"a number is out of the range of {data_type}")
    return result


def _count_infinities(array: Any) -> int:
    if isinstance(array, pa.ChunkedArray):
        return sum(map(_count_infinities, array.chunks))
    array = getattr(array, "storage", array)
    if pa.types.is_floating(array.type):
        return int(pc.sum(pc.is_inf(array.cast(pa.float64())), min_count=0).as_py())
    return sum(map(_count_infinities, get_child_arrays(array)))
