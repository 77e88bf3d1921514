"""Predicates and rewrites for Arrow data types."""

from collections.abc import Callable

import pyarrow as pa


def is_sortable(data_type: pa.DataType) -> bool:
    """Return whether a column of `data_type` has statistics and can be indexed."""
    checks = (pa.types.is_integer, pa.types.is_timestamp, pa.types.is_date, pa.types.is_decimal128, is_text, is_bytes)
    return (
        any(check(data_type) for check in checks)
        or pa.types.is_fixed_size_binary(data_type)
        or data_type in (pa.bool_(), pa.float32(), pa.float64())
    )


def get_decoded_type(data_type: pa.DataType) -> pa.DataType:
    """Return the value type of a dictionary type, and any other type unchanged."""
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def replace_types(data_type: pa.DataType, replace: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return `data_type` with `replace` applied to it and to each type nested in it, innermost first."""
    fields = [data_type.field(index) for index in range(data_type.num_fields)]
    fields = [field.with_type(replace_types(field.type, replace)) for field in fields]
    if pa.types.is_struct(data_type):
        data_type = pa.struct(fields)
    elif pa.types.is_map(data_type):
        data_type = pa.map_(*fields[0].type, data_type.keys_sorted)
    elif pa.types.is_list(data_type):
        data_type = pa.list_(fields[0])
    elif pa.types.is_large_list(data_type):
        data_type = pa.large_list(fields[0])
    elif pa.types.is_fixed_size_list(data_type):
        data_type = pa.list_(fields[0], data_type.list_size)
    return replace(data_type)


def widen_dictionary_indices(field: pa.Field) -> pa.Field:
    """Return `field` with indices of at least 32 bits: pandas picks 8 for each shard, too few for their union."""
    return field.with_type(replace_types(field.type, _widen_index_type))


def _widen_index_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(data_type) and data_type.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), data_type.value_type, data_type.ordered)
    return data_type


def is_bytes(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is binary of variable length."""
    return bool(data_type in (pa.binary(), pa.large_binary()))


def is_text(data_type: pa.DataType) -> bool:
    return bool(data_type in (pa.string(), pa.large_string()))


def is_ragged(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of variable length."""
    return bool(pa.types.is_list(data_type) or pa.types.is_large_list(data_type))


def is_number(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type))


def is_dictionary_overflow(error: pa.ArrowInvalid) -> bool:
    """Return whether `error` says that unified dictionaries have more entries than their index type can address."""
    return "requires a larger index type" in str(error)  # Arrow has no exception class or code for this


def strip_dictionaries(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` with each dictionary type, at any depth, replaced by the type of its values."""
    return replace_types(data_type, get_decoded_type)


def is_any_binary(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is binary of variable or fixed length."""
    return is_bytes(data_type) or bool(pa.types.is_fixed_size_binary(data_type))


def is_list_like(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a map or any kind of list."""
    return bool(data_type.num_fields == 1 and not pa.types.is_struct(data_type))


def get_innermost_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the values inside any nesting of lists and dictionaries."""
    return get_innermost_type(data_type.value_type) if hasattr(data_type, "value_type") else data_type
