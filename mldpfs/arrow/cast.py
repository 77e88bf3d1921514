"""Lossless casting of new rows to the schema of an existing dataset."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.json_type import is_json
from mldpfs.arrow.types import get_decoded_type, is_number
from mldpfs.errors import BadData, format_values


def cast_lossless(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `rows` with exactly the columns and types of `schema`. Raise BadData if a value would change."""
    if rows.schema == schema:
        return rows
    names = set(rows.column_names)
    if names != set(schema.names):
        raise BadData(
            f"the new rows must have the dataset's columns "
            f"(missing: {format_values(name for name in schema.names if name not in names)}; "
            f"extra: {format_values(sorted(names - set(schema.names)))}): fix the columns, or publish without appending"
        )
    return pa.Table.from_arrays([_cast_column(rows[field.name], field) for field in schema], schema=schema)


def add_missing_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Append a nullable column of nulls, with the field's type, for each field of `schema` that `table` lacks."""
    present = set(table.column_names)
    for field in schema:
        if field.name not in present:
            table = table.append_column(field.name, pa.nulls(len(table), field.type))
    return table


def _cast_column(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    """Cast `column` to the type of `field`. Raise BadData if a value would change or a null is not allowed."""
    if column.null_count and not field.nullable:
        raise BadData(f"the column {field.name!r} allows no nulls, but the new rows have some")
    if column.type == field.type:
        return column
    cast_error = BadData(
        f"the column {field.name!r} has the type {field.type}, which cannot hold the new {column.type} values "
        "unchanged: cast them first, or publish without appending"
    )
    if not _is_same_family(column.type, field.type):
        raise cast_error
    try:
        converted = column.cast(field.type)
    except pa.ArrowException as error:
        raise cast_error from error
    if not all(map(_is_float_cast_exact, _slice_like(column, converted), converted.chunks)):
        raise cast_error
    return converted


def _is_same_family(source: pa.DataType, target: pa.DataType) -> bool:
    """Return whether the cast preserves meaning. Arrow would also cast "007" to 7, or drop a struct's fields."""
    if is_json(target) != is_json(source) and not pa.types.is_null(source):
        return False
    source, target = (get_decoded_type(getattr(data_type, "storage_type", data_type)) for data_type in (source, target))
    if pa.types.is_null(source):
        return True
    if pa.types.is_struct(source) and pa.types.is_struct(target):
        target_types = {field.name: field.type for field in target}
        return all(
            field.name in target_types and _is_same_family(field.type, target_types[field.name]) for field in source
        )
    if source.num_fields == target.num_fields == 1:
        return _is_same_family(source.field(0).type, target.field(0).type)
    return _get_type_family(source) == _get_type_family(target)


def _get_type_family(data_type: pa.DataType) -> object:
    """Return a value that is equal for types that differ only in width, unit or encoding."""
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        return "number"
    if pa.types.is_timestamp(data_type):
        return "timestamp", data_type.tz is None
    name = str(data_type).partition("[")[0].partition("(")[0].partition("<")[0].rstrip("0123456789")
    return name.removeprefix("large_").removeprefix("fixed_size_").removesuffix("_view")


def _is_float_cast_exact(source: pa.Array, converted: pa.Array) -> bool:
    """Return whether no value was rounded to a float, which is the one change that Arrow's safe cast allows."""
    source, converted = (getattr(array, "storage", array) for array in (source, converted))
    source, converted = (
        array.dictionary_decode() if pa.types.is_dictionary(array.type) else array for array in (source, converted)
    )
    if pa.types.is_struct(source.type):
        converted_fields = dict(zip(converted.type.names, converted.flatten(), strict=True))
        fields = zip(source.type.names, source.flatten(), strict=True)
        return all(_is_float_cast_exact(child, converted_fields[name]) for name, child in fields)
    if source.type.num_fields == 1:
        return _is_float_cast_exact(_flatten_lists(source), _flatten_lists(converted))
    if not (is_number(source.type) and pa.types.is_floating(converted.type)):
        return True
    before, after = (array.to_numpy(zero_copy_only=False) for array in (source, converted))
    return bool(np.array_equal(before, after, equal_nan=True))


def _flatten_lists(array: pa.Array) -> pa.Array:
    """Return the items of the valid lists, or the entries of the valid maps."""
    if pa.types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    return array.flatten()


def _slice_like(column: pa.ChunkedArray, template: pa.ChunkedArray) -> Iterator[pa.Array]:
    """Yield the rows of `column` that correspond to each chunk of `template`."""
    start = 0
    for chunk in template.chunks:
        yield combine_chunks(column.slice(start, len(chunk)))
        start += len(chunk)
