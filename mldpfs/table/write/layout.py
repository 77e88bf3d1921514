"""Deciding how a new table is laid out: its stored types, packed columns and column groups."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from mldpfs.arrow.types import get_decoded_type, is_bytes, is_sortable
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.spec.manifest import BLOCK_BYTES, Group, Manifest
from mldpfs.table.storage.chunker import split_by_content
from mldpfs.table.storage.row_sizes import measure_row_sizes

MAX_COLUMNS = 20_000
MAX_NESTING_DEPTH = 32
_MIN_PACKED_CELL_BYTES = 4096  # on average
_MIN_WIDE_CELL_BYTES = 128
_MAX_WIDE_GROUPS = 15  # a writer holds a segment of each
_SAMPLE_BYTES = 1 << 20


def to_storable_schema(schema: pa.Schema) -> pa.Schema:
    """Validate `schema`, and replace its view types, whose slices would carry the bytes of neighbouring rows."""
    if not 0 < len(schema) <= MAX_COLUMNS:
        raise BadData(f"a dataset has 1 to {MAX_COLUMNS:,} columns, not {len(schema):,}")
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise BadData(f"more than one column is named {format_values(repeated)}: rename them")
    return pa.schema([_to_storable_field(field, field.name, 0) for field in schema], schema.metadata)


def _to_storable_field(field: pa.Field, column: str, depth: int) -> pa.Field:
    """Return `field` with a type that can be stored, or raise BadData. It lies at `depth` in `column`."""
    data_type = field.type
    if depth > MAX_NESTING_DEPTH:
        raise BadData(f"the column {column!r} is nested more than {MAX_NESTING_DEPTH} deep: flatten it")
    if (
        pa.types.is_union(data_type)
        or pa.types.is_run_end_encoded(data_type)
        or "list_view" in str(data_type).partition("<")[0]
    ):
        raise BadData(
            f"the column {column!r} has the type {data_type}, which cannot be stored: cast it to a plain type"
        )
    children = [_to_storable_field(data_type.field(index), column, depth + 1) for index in range(data_type.num_fields)]
    if pa.types.is_struct(data_type):
        data_type = pa.struct(children)
    elif pa.types.is_list(data_type):
        data_type = pa.list_(children[0])
    elif pa.types.is_large_list(data_type):
        data_type = pa.large_list(children[0])
    elif pa.types.is_fixed_size_list(data_type):
        data_type = pa.list_(children[0], data_type.list_size)
    elif pa.types.is_map(data_type) and children[0] != data_type.field(0):
        data_type = pa.map_(*children[0].type, data_type.keys_sorted)
    elif pa.types.is_dictionary(data_type):
        value_type = _to_storable_field(field.with_type(data_type.value_type), column, depth).type
        if isinstance(value_type, pa.BaseExtensionType):  # Arrow IPC cannot read such a dictionary back
            raise BadData(
                f"the column {column!r} has categories of the type {value_type}, which cannot be stored: "
                "convert them to text, for example with `labels` in pandas.cut"
            )
        # Arrow corrupts the values of float16 dictionaries that it joins, so they are stored decoded.
        data_type = (
            value_type
            if value_type == pa.float16()
            else pa.dictionary(data_type.index_type, value_type, data_type.ordered)
        )
    elif isinstance(data_type, pa.BaseExtensionType):
        storage_type = _to_storable_field(field.with_type(data_type.storage_type), column, depth).type
        data_type = data_type if storage_type == data_type.storage_type else storage_type
    return field.with_type(_replace_view_type(data_type))


def _replace_view_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(data_type) else data_type


def check_key_column(schema: pa.Schema, key: str) -> None:
    """Raise InvalidArgument unless `key` is a column with a type that a key can have."""
    if key not in schema.names:
        raise InvalidArgument(f"the key {key!r} is not a column: choose from {format_values(schema.names, 20)}")
    data_type = get_decoded_type(schema.field(key).type)
    if not is_sortable(data_type) or pa.types.is_floating(data_type):
        raise InvalidArgument(f"the key {key!r} has the type {data_type}: a key holds integers, text, bytes or dates")


def plan_layout(
    schema: pa.Schema, tables: Iterable[pa.Table], key: str | None = None, block_bytes: int = BLOCK_BYTES
) -> tuple[Manifest, Iterator[pa.Table]]:
    """Return an empty manifest with a layout that suits the first rows, and an iterator over all of `tables`."""
    if key is not None:
        check_key_column(schema, key)
    tables, sampled = iter(tables), []

    def iter_sampled() -> Iterator[pa.Table]:
        for table in tables:
            sampled.append(table)
            yield table

    def measure(rows: pa.Table) -> np.ndarray:
        return measure_row_sizes(rows, schema.names) + 1

    sample = next(
        split_by_content(iter_sampled(), _SAMPLE_BYTES, measure, lambda rows: np.zeros(len(rows), np.uint64)), None
    )
    widths = {
        name: 0 if sample is None or name == key else float(measure_row_sizes(sample, [name]).mean())
        for name in schema.names
    }
    packed = tuple(
        field.name for field in schema if is_bytes(field.type) and widths[field.name] >= _MIN_PACKED_CELL_BYTES
    )
    wide = [name for name in schema.names if widths[name] >= _MIN_WIDE_CELL_BYTES and name not in packed]
    separate = {*packed, *sorted(wide, key=lambda name: -widths[name])[:_MAX_WIDE_GROUPS]}
    groups = [
        tuple(name for name in schema.names if name not in separate),
        *((name,) for name in schema.names if name in separate),
    ]
    manifest = Manifest(
        schema,
        key=key,
        block_bytes=block_bytes,
        packed_columns=packed,
        groups=tuple(Group(columns) for columns in groups if columns),
        indexes={} if key is None else {key: ()},
    )
    return manifest, chain((sampled.pop(0) for _ in range(len(sampled))), tables)


def select_columns(manifest: Manifest, columns: Collection[str]) -> Manifest:
    """Return `manifest` with only `columns`. It refers to the same segments."""
    groups = [
        replace(group, columns=tuple(name for name in group.columns if name in columns)) for group in manifest.groups
    ]
    return replace(
        manifest,
        schema=pa.schema([field for field in manifest.schema if field.name in columns], manifest.schema.metadata),
        key=manifest.key if manifest.key in columns else None,
        packed_columns=tuple(name for name in manifest.packed_columns if name in columns),
        groups=tuple(group for group in groups if group.columns),
        indexes={name: runs for name, runs in manifest.indexes.items() if name in columns},
    )


def clear_rows(manifest: Manifest) -> Manifest:
    """Return `manifest` with its schema, layout, indexed columns and description, but no rows."""
    return replace(
        manifest,
        row_count=0,
        size=0,
        blocks=(),
        groups=tuple(Group(group.columns) for group in manifest.groups),
        selection=None,
        indexes=dict.fromkeys(manifest.indexes, ()),
        appends=(),
        tables={},
    )
