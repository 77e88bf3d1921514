"""The options that a loader needs to read every row of a version. They come from metadata, not from a sample."""

import json
from typing import Any

import pyarrow as pa

from mldpfs.arrow.types import get_decoded_type, is_bytes, is_text
from mldpfs.server.services.label_column import choose_label_column
from mldpfs.table.storage.table import Table


def build_loader_options(table: Table) -> dict[str, Any]:
    """Return the fields of `schemas.LoaderOptions`."""
    schema, label = table.manifest.schema, choose_label_column(table.manifest)
    encode = [label] if label is not None and is_text(get_decoded_type(schema.field(label).type)) else []
    fill_values = [
        (field.name, "-1" if field.name in encode else _format_fill_value(field.type))
        for field in schema
        if _may_contain_nulls(table, field.name)
    ]
    return {
        "encode": encode,
        "fill_null": [(name, value) for name, value in fill_values if value is not None],
        "map_columns": [field.name for field in schema if _contains_map(field.type)],
    }


def _may_contain_nulls(table: Table, column: str) -> bool:
    """Nested and packed columns have no null counts, so they are assumed to contain nulls."""
    if table.manifest.kind == "files" and column == "data":
        return False
    statistics = table.reader_by_column[column].read_statistics(column)
    return statistics is None or bool(statistics["nulls"].to_numpy().any())


def _format_fill_value(data_type: pa.DataType) -> str | None:
    """Return a Python expression that fills nulls at every depth of `data_type`, or None if there is none."""
    data_type = get_decoded_type(data_type)
    if isinstance(data_type, pa.BaseExtensionType):
        return _format_fill_value(data_type.storage_type)
    if pa.types.is_map(data_type):
        return None
    if pa.types.is_struct(data_type):
        values = {field.name: _format_fill_value(field.type) for field in data_type}
        items = (f"{json.dumps(name, ensure_ascii=False)}: {value}" for name, value in values.items() if value)
        return "{" + ", ".join(items) + "}"
    if data_type.num_fields:  # a list: the value fills null items, and a null list becomes empty
        return _format_fill_value(data_type.value_type)
    if pa.types.is_signed_integer(data_type):
        return "-1"
    if pa.types.is_unsigned_integer(data_type):
        return "0"
    if pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        return 'float("nan")'
    if pa.types.is_boolean(data_type):
        return "False"
    if pa.types.is_temporal(data_type):
        return '"NaT"'
    return 'b""' if is_bytes(data_type) or pa.types.is_fixed_size_binary(data_type) else '""'


def _contains_map(data_type: pa.DataType) -> bool:
    data_type = getattr(data_type, "storage_type", data_type)
    children = (data_type.field(index).type for index in range(data_type.num_fields))
    return pa.types.is_map(data_type) or any(map(_contains_map, children))
