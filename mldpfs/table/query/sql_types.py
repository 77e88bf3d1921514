"""Converting Arrow types that DuckDB lacks to types that it has. A value converts exactly, or raises an error."""

from collections.abc import Iterator

import duckdb
import numpy as np
import pyarrow as pa

from mldpfs.arrow.detach import trim_buffers
from mldpfs.arrow.json_type import contains_json, is_json
from mldpfs.arrow.slices import get_child_arrays
from mldpfs.arrow.types import replace_types
from mldpfs.errors import InvalidArgument

_MAX_PRECISION = 38  # of DuckDB's DECIMAL
_MIN_REDUCED_SCALE = 18  # leaves 20 integer digits for BigQuery's BIGNUMERIC, which is decimal256(76, 38)
_HAS_NANOSECOND_TIMESTAMPTZ = int(duckdb.__version__.partition(".")[0]) >= 2


def to_sql_schema(schema: pa.Schema) -> pa.Schema:
    """Return `schema` with the nearest types that DuckDB has. It rejects a whole table for one column of another."""
    return pa.schema(map(_to_sql_field, schema))


def to_sql_table(rows: pa.Table) -> pa.Table:
    """Cast `rows` to `to_sql_schema`. Raise InvalidArgument if DuckDB would see another value than a row has."""
    for index, field in enumerate(rows.schema):
        sql_field = _to_sql_field(field)
        try:
            if sql_field != field:
                column = trim_buffers(rows.select([index])).column(0)  # a cast also checks hidden values
                if contains_json(field.type):  # Arrow has no cast from one extension type to another
                    column = column.cast(replace_types(field.type, lambda leaf: pa.string() if is_json(leaf) else leaf))
                rows = rows.set_column(index, sql_field, column.cast(sql_field.type))
            for chunk in rows.column(index).chunks:
                for array in _walk_arrays(chunk):
                    _check_array(array)
        except (pa.ArrowException, ValueError) as error:
            raise InvalidArgument(
                f"SQL cannot represent the column {field.name!r} of type {field.type} exactly ({error}). DuckDB holds "
                f"{_MAX_PRECISION} decimal digits and intervals in microseconds: omit the column, or read it in Python"
            ) from error
    return rows


def _to_sql_field(field: pa.Field) -> pa.Field:
    return field.with_type(_to_sql_type(field.type))


def _to_sql_type(data_type: pa.DataType) -> pa.DataType:
    return replace_types(data_type, _to_sql_leaf_type)


def _to_sql_leaf_type(data_type: pa.DataType) -> pa.DataType:
    """Return the nearest DuckDB type for a type that is not a struct, map or list."""
    if is_json(data_type):
        return pa.json_()
    if isinstance(data_type, pa.BaseExtensionType):
        storage_type = _to_sql_type(data_type.storage_type)
        is_supported = storage_type == data_type.storage_type and not isinstance(data_type, pa.FixedShapeTensorType)
        return data_type if is_supported else storage_type
    if pa.types.is_dictionary(data_type):
        value_type = _to_sql_type(data_type.value_type)
        if pa.types.is_decimal(value_type):  # DuckDB 1.5 fails to push a filter down to a dictionary of decimals
            return value_type
        return data_type if value_type == data_type.value_type else pa.dictionary(data_type.index_type, value_type)
    if pa.types.is_decimal(data_type):
        return _to_sql_decimal(data_type)
    if data_type == pa.duration("ns"):
        return pa.duration("us")
    if pa.types.is_timestamp(data_type) and data_type.unit == "ns" and data_type.tz and not _HAS_NANOSECOND_TIMESTAMPTZ:
        return pa.timestamp("us", data_type.tz)
    return pa.float32() if data_type == pa.float16() else data_type


def _to_sql_decimal(data_type: pa.DataType) -> pa.DataType:
    integer_digits, scale = max(data_type.precision - data_type.scale, 0), max(data_type.scale, 0)
    scale = min(scale, max(_MAX_PRECISION - integer_digits, _MIN_REDUCED_SCALE))
    return pa.decimal128(min(integer_digits + scale, _MAX_PRECISION), scale)


def _walk_arrays(array: pa.Array) -> Iterator[pa.Array]:
    array = getattr(array, "storage", array)
    yield array
    if pa.types.is_dictionary(array.type):
        yield from _walk_arrays(array.dictionary)
    elif not pa.types.is_union(array.type):
        for child in get_child_arrays(array):
            yield from _walk_arrays(child)


def _check_array(array: pa.Array) -> None:
    """Raise ValueError for what DuckDB would misread although it accepts the type."""
    if pa.types.is_struct(array.type) and len({field.name.lower() for field in array.type}) < array.type.num_fields:
        raise ValueError("the names of its fields differ only in case")
    if array.type == pa.month_day_nano_interval() and len(valid := array.drop_null()):
        nanoseconds = np.frombuffer(valid.buffers()[1], np.int64, 2 * len(valid), 16 * valid.offset)[1::2]
        if (nanoseconds % 1000).any():
            raise ValueError("an interval has a fraction of a microsecond")
