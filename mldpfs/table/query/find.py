"""Finding the rows in which a column has one of several values."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.cast import cast_lossless
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.python_values import build_array
from mldpfs.arrow.types import get_decoded_type, is_text
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.table.index.runs import IndexReader, check_sortable_column
from mldpfs.table.index.search import to_comparable_values
from mldpfs.table.query.pruning import RangePredicate
from mldpfs.table.query.view import View


def find_rows(view: View, column: str, values: Iterable[Any]) -> Indices:
    """Return the sorted indices of the rows of `view` whose `column` has one of `values`."""
    check_sortable_column(view.schema, column, "search")
    data_type = get_decoded_type(view.schema.field(column).type)
    python_values = list(values)
    native_type = str if is_text(data_type) else int if pa.types.is_integer(data_type) else None
    use_index = column in view.table.manifest.indexes and view.selection is None
    if not (use_index and all(type(value) is native_type for value in python_values)):  # converting would import pandas
        typed_values = _convert_values(column, data_type, python_values)
        python_values = to_comparable_values(typed_values).to_pylist()
    if not (points := sorted(set(python_values))):
        return np.zeros(0, np.int64)
    predicate = RangePredicate(column, points, points)
    if use_index:
        index = IndexReader(view.table.objects, view.table.manifest.indexes[column])
        return np.sort(index.find_row_indices(points, points))
    if pa.types.is_floating(data_type) and 0.0 in points:  # `is_in` distinguishes 0.0 from -0.0
        typed_values = pa.concat_arrays([typed_values, pa.array([0.0, -0.0], data_type)])
    masks = view.iter_masks([column], lambda rows: pc.is_in(rows[0].cast(data_type), typed_values), predicate)
    return np.concatenate([np.zeros(0, np.int64), *(np.flatnonzero(mask) + start for start, mask in masks)])


def _convert_values(column: str, data_type: pa.DataType, values: list[Any]) -> pa.Array:
    """Return `values` as an array of `data_type`, or raise InvalidArgument if one would change."""
    if any(value is None or value != value for value in values):
        raise InvalidArgument(f"nulls and NaN equal nothing: use where='{column} IS NULL' or isnan({column})")
    try:
        needs_explicit_type = (
            pa.types.is_floating(data_type) or data_type == pa.uint64() or getattr(data_type, "unit", "") == "ns"
        )
        if not needs_explicit_type:
            array = pa.array(values)
        elif pa.types.is_timestamp(data_type) and all(type(value) is int for value in values):  # from NumPy's `tolist`
            array = pa.array(values, data_type)
        else:
            array = build_array(values, data_type)
        return combine_chunks(cast_lossless(pa.table({column: array}), pa.schema({column: data_type}))[0])
    except (pa.ArrowException, OverflowError, ValueError, BadData) as error:
        raise InvalidArgument(
            f"the column {column!r} has the type {data_type}, unlike {format_values(values, 3)}"
        ) from error
