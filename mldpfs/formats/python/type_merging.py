"""Merging the types of a column whose values were converted from Python in separate chunks."""

import pyarrow as pa

from mldpfs.arrow.json_type import JSON, is_json
from mldpfs.arrow.types import is_list_like, is_number, is_text


def merge_types(first: pa.DataType, second: pa.DataType, depth: int = 0, is_list_item: bool = False) -> pa.DataType:
    """Return the type that the values of both chunks would have had in one. `depth` counts the enclosing structs."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    categories = {_get_json_category(first), _get_json_category(second)}
    if (
        _needs_json(first, second, categories, depth, is_list_item)
        and _is_json_compatible(first)
        and _is_json_compatible(second)
    ):
        return JSON
    if categories == {"object"}:
        fields = {field.name: field.with_nullable(True) for field in first}
        for field in second:
            earlier_type = fields[field.name].type if field.name in fields else pa.null()
            fields[field.name] = field.with_type(merge_types(earlier_type, field.type, depth + 1)).with_nullable(True)
        return pa.struct(fields.values())
    if categories == {"list"}:
        item_type = merge_types(first.value_type, second.value_type, depth, is_list_item=True)
        if pa.types.is_large_list(first) or pa.types.is_large_list(second):
            return pa.large_list(item_type)
        sizes = {getattr(data_type, "list_size", -1) for data_type in (first, second)}
        return pa.list_(item_type, sizes.pop() if len(sizes) == 1 else -1)
    schemas = [pa.schema({"value": data_type}) for data_type in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _needs_json(first: pa.DataType, second: pa.DataType, categories: set[str], depth: int, is_list_item: bool) -> bool:
    """Return whether any other common type would add keys to the values, convert them, or not hold them."""
    if categories == {"object"}:
        return {field.name for field in first} != {field.name for field in second}
    if categories == {"integer", "float"}:
        return depth > 0 and not is_list_item
    return len(categories) > 1 and (depth > 0 or not categories.isdisjoint({"object", "json"}))


def _get_json_category(data_type: pa.DataType) -> str:
    if is_json(data_type):
        return "json"
    if pa.types.is_struct(data_type):
        return "object"
    if is_list_like(data_type) and not pa.types.is_map(data_type):
        return "list"
    if is_number(data_type):
        return "integer" if pa.types.is_integer(data_type) else "float"
    return "boolean" if pa.types.is_boolean(data_type) else "other"


def _is_json_compatible(data_type: pa.DataType) -> bool:
    """Return whether JSON can hold every value of `data_type`."""
    if (category := _get_json_category(data_type)) in ("object", "list"):
        return all(_is_json_compatible(data_type.field(index).type) for index in range(data_type.num_fields))
    return category != "other" or is_text(data_type) or pa.types.is_null(data_type)
