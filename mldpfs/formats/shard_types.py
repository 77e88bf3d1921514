"""Merging the different types that shards give one column."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.types import get_decoded_type

_UTC_NAMES = frozenset({"utc", "uct", "gmt", "gmt0", "gmt+0", "gmt-0", "zulu", "universal", "z", "+00:00", "+0000"})


def merge_fields(first: pa.Field, second: pa.Field) -> pa.Field:
    """Return a field that holds the values of both. Raises pa.ArrowException if there is none."""
    first_type, second_type = _align_types(first.type, second.type)
    schemas = [
        pa.schema([first.with_type(first_type)]),
        pa.schema([second.with_name(first.name).with_type(second_type)]),
    ]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0)


def _align_types(first: pa.DataType, second: pa.DataType) -> tuple[pa.DataType, pa.DataType]:
    """Remove the differences that Arrow does not unify: dictionary encoding and the spelling of UTC."""
    if first == second or pa.null() in (first, second):
        return first, second
    if pa.types.is_dictionary(first) or pa.types.is_dictionary(second):
        merged = merge_fields(pa.field("", get_decoded_type(first)), pa.field("", get_decoded_type(second))).type
        if pa.types.is_dictionary(first) and pa.types.is_dictionary(second):
            merged = pa.dictionary(pa.int32(), merged, first.ordered and second.ordered)
        return merged, merged
    if _is_utc(first) and _is_utc(second):
        return first, pa.timestamp(second.unit, first.tz)
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field for field in first}
        common_fields = {
            field.name: merge_fields(fields[field.name], field) for field in second if field.name in fields
        }
        return tuple(
            pa.struct([common_fields.get(field.name, field) for field in struct]) for struct in (first, second)
        )
    if _is_list(first) and _is_list(second):
        item = merge_fields(first.value_field, second.value_field)
        return _with_item_field(first, item), _with_item_field(second, item)
    return first, second


def needs_missing_floats(data_types: Sequence[pa.DataType]) -> bool:
    """Return whether a float shard fits `data_types` only if it is all NaN, as pandas stores a missing column."""
    return any(
        not (pa.types.is_null(value_type) or is_float(value_type) or pa.types.is_integer(value_type))
        and not pa.types.is_decimal(value_type)
        for value_type in map(get_decoded_type, data_types)
    )


def is_float(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(get_decoded_type(data_type)))


def is_all_missing(column: pa.ChunkedArray) -> bool:
    """Return whether `column` holds only nulls and NaN."""
    if column.null_count == len(column):
        return True
    return is_float(column.type) and bool(pc.all(pc.is_null(column.cast(pa.float64()), nan_is_null=True)).as_py())


def _is_utc(data_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(data_type) and (data_type.tz or "").lower().removeprefix("etc/") in _UTC_NAMES


def _is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(
        data_type
    )


def _with_item_field(list_type: pa.DataType, item: pa.Field) -> pa.DataType:
    if pa.types.is_large_list(list_type):
        return pa.large_list(item)
    return pa.list_(item, getattr(list_type, "list_size", -1))
