"""Converting the data that `mldpfs.write` accepts to a schema and a sequence of Arrow tables."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.cast import add_missing_columns, cast_lossless
from mldpfs.arrow.detach import copy_rows
from mldpfs.arrow.json_type import contains_json
from mldpfs.arrow.spill import SpillQueue
from mldpfs.errors import BadData, InvalidArgument
from mldpfs.formats import huggingface
from mldpfs.formats.python.type_merging import merge_types
from mldpfs.formats.python.values import convert_column, convert_series, encode_json_fields

_CHUNK_BYTES = 4 << 20
_FIRST_CHUNK_ROWS = 16
_MAX_CHUNK_ROWS = 1 << 16
_END = object()
_SCALAR_TYPES = frozenset({bool, int, float, str, bytes, type(None)})


def convert_to_tables(data: Any, schema: pa.Schema | None = None) -> tuple[pa.Schema, Iterable[pa.Table]]:
    """Return the schema and the tables of `data`. Without `schema`, Python values get types inferred from all rows."""
    pandas, datasets = sys.modules.get("pandas"), sys.modules.get("datasets")
    if hasattr(datasets, "IterableDatasetDict") and huggingface.is_typed_dataset(datasets, data):
        return huggingface.read_dataset(data)
    if pandas and isinstance(data, pandas.DataFrame):
        data = _convert_dataframe(data, schema)
    elif isinstance(data, Mapping):
        data = _convert_columns(data, schema)
    if isinstance(data, pa.Table):
        return data.schema, [data]
    if hasattr(data, "__arrow_c_stream__"):
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        return reader.schema, map(pa.table, reader)
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise InvalidArgument(
            f"cannot write a {type(data).__name__}: pass an Arrow table or stream, a DataFrame or an iterable of dicts"
        )
    items = iter(data)
    first = next(items, _END)
    if first is _END:
        if schema is None:
            raise BadData("there are no rows to take a schema from: pass `schema=`, or an empty Arrow table")
        return schema, []
    items = chain([first], items)
    if not isinstance(data, list | tuple):  # a generator may overwrite one buffer for each item that it yields
        items = map(_copy_mutable_values, items)
    if isinstance(first, pa.Table | pa.RecordBatch):
        return first.schema, (cast_lossless(pa.table(item), first.schema) for item in items)
    tables = _convert_rows(items, schema)
    return unify_tables(tables) if schema is None else (schema, (cast_lossless(table, schema) for table in tables))


def _copy_mutable_values(value: Any) -> Any:
    """Return `value` with a copy of each container, array and tensor in it."""
    if isinstance(value, dict):
        return {key: item if type(item) in _SCALAR_TYPES else _copy_mutable_values(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        is_flat = _SCALAR_TYPES.issuperset(map(type, value))
        return type(value)(value if is_flat else map(_copy_mutable_values, value))
    if isinstance(value, pa.Table | pa.RecordBatch):
        return copy_rows(pa.table(value))
    if isinstance(value, np.ndarray | bytearray):
        return value.copy()
    if isinstance(value, memoryview):
        return bytes(value)
    torch = sys.modules.get("torch")
    return value.detach().clone() if torch and isinstance(value, torch.Tensor) else value


def _convert_dataframe(frame: Any, schema: pa.Schema | None) -> pa.Table:
    """Convert a DataFrame. Its index becomes columns, unless it is unnamed and has integers."""
    is_unnamed = all(name is None for name in frame.index.names)
    is_row_index = is_unnamed and (frame.index.dtype.kind in "iu" or frame.empty)
    try:
        frame = frame.reset_index() if is_unnamed and not is_row_index else frame
        nested_columns = {
            index: series for index, (_, series) in enumerate(frame.items()) if _has_nested_values(series)
        }
        frame = frame.copy(deep=False)
        for index in nested_columns:
            frame.isetitem(index, [None] * len(frame))
        table = pa.Table.from_pandas(frame, preserve_index=not is_unnamed)
        for index, series in nested_columns.items():
            name = table.field(index).name
            table = table.set_column(index, name, convert_series(series, _get_declared_type(schema, name), name))
        return table
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise BadData(f"the DataFrame does not fit Arrow's types: {error}") from error


def _has_nested_values(series: Any) -> bool:
    """Return whether a pandas column holds dicts, lists, arrays or tensors, or bytes that Arrow would truncate."""
    if series.dtype != object:
        return bool(series.dtype.kind == "S")
    classes = set(map(type, series.array))
    return any(
        issubclass(value_class, dict | list | tuple) or hasattr(value_class, "__array__") for value_class in classes
    )


def _get_declared_type(schema: pa.Schema | None, name: str) -> pa.DataType | None:
    return schema.field(name).type if schema and name in schema.names else None


def _convert_rows(rows: Iterator[Any], schema: pa.Schema | None) -> Iterator[pa.Table]:
    """Convert dicts to tables. The chunk size grows until a table has about _CHUNK_BYTES."""
    chunk_size = _FIRST_CHUNK_ROWS
    while chunk := list(islice(rows, chunk_size)):
        if invalid_rows := [row for row in chunk if not isinstance(row, Mapping)]:
            raise BadData(f"each row must be a dict, not a {type(invalid_rows[0]).__name__}")
        names = dict.fromkeys(chain(schema.names if schema else (), chain.from_iterable(chunk)))
        table = _convert_columns({name: [row.get(name) for row in chunk] for name in names}, schema)
        chunk_size = min(max(len(chunk) * _CHUNK_BYTES // max(table.nbytes, 1), 1), 4 * chunk_size, _MAX_CHUNK_ROWS)
        yield table


def _convert_columns(columns: Mapping[Any, Any], schema: pa.Schema | None) -> pa.Table:
    arrays = {}
    for name, values in columns.items():
        if not isinstance(name, str):
            raise BadData(f"a column's name must be text, not {name!r}")
        try:
            arrays[name] = convert_column(values, _get_declared_type(schema, name), name)
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise BadData(f"the values of {name!r} do not fit one Arrow type: {error}") from error
    try:
        return pa.table(arrays)
    except pa.ArrowInvalid as error:
        raise BadData(f"the columns differ in length: {error}") from error


def unify_tables(tables: Iterable[pa.Table]) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """Return the schema that fits all `tables`, and the tables cast to it. They are spilled until the last is read."""
    spill_queue, schema = SpillQueue(), pa.schema([])
    for table in tables:
        schema = _merge_schemas(schema, table.schema)
        spill_queue.add(table)
    return schema, (conform_with_missing_columns(table, schema) for table in spill_queue.drain())


def _merge_schemas(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    fields = {field.name: field for field in first}
    for field in second:
        earlier_field = fields.get(field.name, field)
        try:
            merged_field = earlier_field.with_type(merge_types(earlier_field.type, field.type))
        except pa.ArrowException as error:
            raise BadData(f"the rows do not fit one schema in the column {field.name!r}: {error}") from error
        fields[field.name] = merged_field.with_nullable(earlier_field.nullable or field.nullable)
    return pa.schema(fields.values())


def conform_with_missing_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `table` to `schema`, with nulls for the columns that it lacks."""
    table = add_missing_columns(table, schema)
    for field in schema:
        if contains_json(field.type):
            column = encode_json_fields(table[field.name], field)
            table = table.set_column(table.schema.get_field_index(field.name), field.name, column)
    return cast_lossless(table, schema)
