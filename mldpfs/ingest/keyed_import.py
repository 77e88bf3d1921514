"""Reads the source of `annotate` or `upsert`, and commits its rows by key."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.types import get_decoded_type, is_text
from mldpfs.catalog.annotations import commit_annotation
from mldpfs.catalog.dataset_writer import commit_upsert
from mldpfs.catalog.members import Member, open_dataset_of_part
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.formats.options import ReadOptions
from mldpfs.formats.python.data import convert_to_tables
from mldpfs.ingest.table_sources import read_source
from mldpfs.spec.refs import Ref
from mldpfs.table.index.key_lookup import get_key_column
from mldpfs.versions.commit.publisher import Publisher


def import_labels(
    publisher: Publisher,
    dataset: Member,
    source: Any,
    format: str | None,
    read_options: ReadOptions,
    *,
    on: str | None,
    key_prefix: str,
    upsert: bool,
    lists: bool | None,
    inputs: Sequence[Ref],
) -> Ref:
    """Publish `source` as an annotation of `dataset`. The other parameters are those of `mldpfs.annotate`."""
    key = get_key_column(dataset.table)
    source_key = on or key
    key_type = get_decoded_type(dataset.table.manifest.schema.field(key).type)
    if key_prefix and not is_text(key_type):
        raise InvalidArgument(f"`key_prefix=` needs a text key, but {key!r} has the type {key_type}")
    known_types = {source_key: key_type}
    if upsert and publisher.base:
        known_types |= {field.name: field.type for field in _select_scalar_fields(publisher.base.manifest.schema)}
        source = _apply_known_types(source, None if key_prefix else pa.schema(known_types))
    settings, store_url = publisher.settings, publisher.objects.store.url
    schema, tables, sources = read_source(
        source, format, read_options, pa.schema(known_types), settings, store_url, source_key, publisher.erased_keys
    )
    schema, tables = _rename_key_column(schema, tables, key, source_key, key_prefix)
    return commit_annotation(publisher, dataset, schema, tables, upsert, lists=lists, sources=sources, inputs=inputs)


def import_upsert(
    publisher: Publisher,
    source: Any,
    format: str | None,
    read_options: ReadOptions,
    key: str | None,
    inputs: Sequence[Ref],
) -> Ref:
    """Upsert the rows of `source` into a dataset or an annotation."""
    settings, store_url = publisher.settings, publisher.objects.store.url
    known_schema = publisher.base.manifest.schema if publisher.base else None
    if known_schema and publisher.ref.part:
        known_schema = _select_scalar_fields(known_schema)
    source = _apply_known_types(source, known_schema)
    if publisher.ref.part:
        key_column = open_dataset_of_part(publisher.ref, settings).table.manifest.key
    else:
        key_column = key or (publisher.base.manifest.key if publisher.base else None)
    schema, tables, sources = read_source(
        source, format, read_options, known_schema, settings, store_url, key_column, publisher.erased_keys
    )
    return commit_upsert(publisher, settings, schema, tables, key=key, sources=sources, inputs=inputs)


def _rename_key_column(
    schema: pa.Schema, tables: Iterable[pa.Table], key: str, on: str, prefix: str
) -> tuple[pa.Schema, Iterable[pa.Table]]:
    """Rename the column `on` to `key`, and prepend `prefix` to its values."""
    if on not in schema.names:
        if on == key:
            return schema, tables
        raise InvalidArgument(f"the labels have no column {on!r}: choose from {format_values(schema.names, 20)}")
    if on != key and key in schema.names:
        raise BadData(f"cannot use {on!r} as the key: the labels also have a column {key!r}; rename or drop it")

    def rename_key(rows: pa.Table) -> pa.Table:
        keys = rows[on]
        if prefix:
            keys = pc.binary_join_element_wise(prefix, keys.cast(pa.string()), "")
        return rows.set_column(schema.names.index(on), key, keys)

    key_type = pa.string() if prefix else schema.field(on).type
    return schema.set(schema.names.index(on), pa.field(key, key_type)), map(rename_key, tables)


def _select_scalar_fields(schema: pa.Schema) -> pa.Schema:
    """Return the fields that fix the type of new labels. Lists do not: a row may be a whole list or one item."""
    return pa.schema(field for field in schema if not field.type.num_fields and field.type != pa.null())


def _apply_known_types(data: Any, schema: pa.Schema | None) -> Any:
    """Convert Python rows to the types in `schema`, without adding the columns that they omit."""
    if isinstance(data, Iterator) and not hasattr(data, "schema") and (first := next(data, None)) is not None:
        data = [first, *data] if isinstance(first, dict) else chain([first], data)
    rows = [data] if isinstance(data, dict) else data
    if not (isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)):
        return data
    if any(row.keys() != rows[0].keys() for row in rows):  # a null would overwrite the value that was left out
        raise InvalidArgument("the rows of one upsert must have the same columns: use one call for each set of columns")
    if schema is None or not rows[0].keys() <= set(schema.names):
        return data
    return convert_to_tables(data, pa.schema(map(schema.field, rows[0])))[1]
