"""Carrying `json` columns through a query. DuckDB reads `arrow.json` as its JSON type, but returns that as text."""

from collections.abc import Sequence

import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from mldpfs.arrow.json_type import JSON


def restore_json_types(schema: pa.Schema, sql_types: Sequence[DuckDBPyType]) -> pa.Schema:
    """Return the `schema` of a result with `json` wherever `sql_types` has JSON, at any depth."""
    return pa.schema(map(_restore_field, schema, sql_types))


def _restore_field(field: pa.Field, sql_type: DuckDBPyType) -> pa.Field:
    if str(sql_type) == "JSON":
        return field.with_type(JSON)
    if sql_type.id not in ("struct", "list", "array", "map") or "JSON" not in str(sql_type):
        return field
    child_types = [child for _name, child in sql_type.children if isinstance(child, DuckDBPyType)]
    if sql_type.id == "struct":
        return field.with_type(pa.struct(map(_restore_field, field.type, child_types)))
    if sql_type.id in ("list", "array"):
        item_field = _restore_field(field.type.value_field, child_types[0])
        return field.with_type(pa.list_(item_field, getattr(field.type, "list_size", -1)))
    item_field = _restore_field(field.type.item_field, child_types[1])
    return field.with_type(pa.map_(field.type.key_field, item_field))
