"""A workaround for Arrow 27, whose `take` and `filter` return wrong rows from sliced nested fixed-size lists."""

import pyarrow as pa


def copy_nested_slices(rows: pa.Table) -> pa.Table:
    """Return equal rows that are safe for `take` and `filter`. Only the affected chunks are copied."""
    for index, field in enumerate(rows.schema):
        if _count_fixed_list_levels(field.type) > 1:
            chunks = [pa.concat_arrays([chunk]) if _is_sliced(chunk) else chunk for chunk in rows.column(index).chunks]
            rows = rows.set_column(index, field, pa.chunked_array(chunks, field.type))
    return rows


def _count_fixed_list_levels(data_type: pa.DataType) -> int:
    """Return the largest number of fixed-size lists on any path through `data_type`."""
    data_type = getattr(data_type, "storage_type", data_type)
    if not data_type.num_fields:
        return 0
    return int(pa.types.is_fixed_size_list(data_type)) + max(
        _count_fixed_list_levels(data_type.field(index).type) for index in range(data_type.num_fields)
    )


def _is_sliced(array: pa.Array) -> bool:
    array = getattr(array, "storage", array)
    return bool(array.offset) or any(map(_is_sliced, get_child_arrays(array)))


def get_child_arrays(array: pa.Array) -> list[pa.Array]:
    """Return the child arrays as they are stored, without applying the parent's nulls."""
    if pa.types.is_struct(array.type):
        return [array.field(index) for index in range(array.type.num_fields)]
    return [array.values] if array.type.num_fields else []
