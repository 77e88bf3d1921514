"""Stores rows and commits them as the next version of a dataset."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.cast import cast_lossless
from mldpfs.arrow.hashing import Indices
from mldpfs.catalog.annotations import commit_annotation, commit_labels
from mldpfs.catalog.members import MADE_ON_KEY, RECIPE_KEY, RULE_KEY, Member, apply_default_store, open_dataset_of_part
from mldpfs.errors import Conflict, InvalidArgument, NotFound
from mldpfs.formats.class_labels import ClassLabelNames
from mldpfs.formats.python.data import convert_to_tables
from mldpfs.spec.manifest import BLOCK_BYTES, Manifest
from mldpfs.spec.refs import Ref
from mldpfs.table.index.key_conversion import convert_keys
from mldpfs.table.index.key_lookup import get_key_column
from mldpfs.table.query.view import View
from mldpfs.table.storage.table import Table
from mldpfs.table.update import columns as column_changes
from mldpfs.table.update.columns import copy_indexed_columns
from mldpfs.table.update.compact import is_fragmented
from mldpfs.table.update.edit import NO_ROWS, edit_rows
from mldpfs.table.update.upsert import apply_changes, find_existing_rows, store_changes
from mldpfs.table.write.append import append_rows as append_to
from mldpfs.table.write.layout import plan_layout, to_storable_schema
from mldpfs.table.write.row_order import apply_row_order
from mldpfs.table.write.writer import write_materialized_rows
from mldpfs.versions.commit.publisher import Publisher
from mldpfs.versions.settings import Settings

_INHERITED_META_KEYS = ("description", "tags")


def write_rows(
    publisher: Publisher,
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    key: str | None,
    append: bool,
    block_bytes: int = BLOCK_BYTES,
    sort_by: str | Sequence[str] | None = None,
    hash_order: bool = False,
) -> Manifest:
    """Store rows without committing them. Rows to append take the layout of the newest version."""
    require_dataset_target(publisher)
    schema = to_storable_schema(schema)
    tables = (table if table.schema == schema else table.cast(schema) for table in tables)
    if not (append and publisher.base):
        layout, tables = plan_layout(schema, tables, key, block_bytes)
        layout = copy_indexed_columns(layout, publisher.base.manifest) if publisher.base else layout
        tables = (publisher.erased_keys.drop_erased_rows(table, key) for table in tables)
        return write_materialized_rows(publisher.uploader, layout, apply_row_order(tables, sort_by, hash_order, key))
    layout = publisher.base.manifest
    if layout.kind != "table":
        raise InvalidArgument(f"{publisher.ref} is a dataset of files: append to it with `mldpfs import --append DIR`")
    if key not in (None, layout.key):
        raise InvalidArgument(f"{publisher.ref} has the key {layout.key!r}, and an append cannot change it to {key!r}")
    class_labels = ClassLabelNames()
    class_labels.check_schema(layout.schema, "the dataset")
    class_labels.check_schema(schema, "the new rows")
    tables = (
        publisher.erased_keys.drop_erased_rows(cast_lossless(table, layout.schema), layout.key) for table in tables
    )
    return write_materialized_rows(publisher.uploader, layout, apply_row_order(tables, sort_by, hash_order, layout.key))


def require_dataset_target(publisher: Publisher) -> None:
    """Raise InvalidArgument if the publisher's name is a part or a package, which rows cannot be written to."""
    if publisher.ref.part:
        raise InvalidArgument(f"{publisher.ref} is part of a dataset: publish it with annotate or split")
    if publisher.base and RECIPE_KEY in publisher.base.manifest.meta:
        raise InvalidArgument(f"{publisher.ref} is a package: change its dataset or annotations, and refresh it")


def commit_rows(publisher: Publisher, manifest: Manifest, append: bool, **entry_fields: Any) -> Ref:
    """Commit stored rows, appending them to the newest version or replacing it."""

    def build_manifest(base: Table | None) -> Manifest:
        if base is None:
            return manifest
        if append:
            return append_to(publisher.uploader, base, manifest)
        # All other metadata, such as `spans`, describes the rows that are replaced.
        return replace(
            manifest, meta={name: value for name, value in base.manifest.meta.items() if name in _INHERITED_META_KEYS}
        )

    return publisher.commit(build_manifest, **entry_fields)


log = logging.getLogger("mldpfs")


def commit_upsert(
    publisher: Publisher,
    settings: Settings,
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    delete: pa.Array | None = None,
    key: str | None = None,
    **entry_fields: Any,
) -> Ref:
    """Upsert rows and delete keys in one version of a dataset or an annotation."""
    if publisher.ref.part:
        dataset = open_dataset_of_part(publisher.ref, settings)
        return commit_annotation(publisher, dataset, schema, tables, True, delete, **entry_fields)
    if (initial_base := publisher.base) is None:
        if key is None:
            raise InvalidArgument(f"there is no {publisher.ref} yet, so its first rows need `key=COLUMN`")
        manifest = write_rows(publisher, schema, tables, key, append=False)
        return commit_rows(publisher, manifest, append=True, **entry_fields)
    _check_changeable(publisher.ref, initial_base)
    if key not in (None, initial_base.manifest.key):
        raise InvalidArgument(f"{publisher.ref} has the key {initial_base.manifest.key!r}, not {key!r}")
    rows = store_changes(
        publisher.uploader,
        initial_base,
        (publisher.erased_keys.drop_erased_rows(table, initial_base.manifest.key) for table in tables),
    )

    def apply_upsert(base: Table) -> Manifest:
        if _get_structure(base) != _get_structure(initial_base):
            raise Conflict(
                f"the columns of {publisher.ref} changed during this call, and nothing was published: run again"
            )
        manifest = apply_changes(
            publisher.uploader, base, rows, NO_ROWS if delete is None else find_existing_rows(base, delete)
        )
        if is_fragmented(Table(base.objects, manifest)):
            log.warning("edits have spread %s over many packs: `mldpfs compact` makes it faster to read", publisher.ref)
        return manifest

    return commit_change(publisher, apply_upsert, **entry_fields)


def require_base_version(publisher: Publisher) -> Table:
    """Return the newest version of the publisher's name, or raise NotFound."""
    if publisher.base is None:
        raise NotFound(f"{publisher.ref} has no published version to change: `mldpfs ls` lists what is there")
    return publisher.base


def _check_changeable(ref: Ref, base: Table) -> None:
    """Raise InvalidArgument if `base` is a package or a split rule, whose rows cannot be changed."""
    if RECIPE_KEY in base.manifest.meta:
        raise InvalidArgument(f"{ref} is a package: change its dataset or annotations, and refresh it")
    if RULE_KEY in base.manifest.meta:
        raise InvalidArgument(f"{ref} is a split rule, so its rows cannot be changed: run split again")


def commit_change(publisher: Publisher, change: Callable[[Table], Manifest], **entry_fields: Any) -> Ref:
    """Publish `change(newest version)`. If a concurrent writer commits first, apply `change` to its version."""
    made_on = require_base_version(publisher).manifest.meta.get(MADE_ON_KEY)

    def build_manifest(base: Table | None) -> Manifest:
        if base is None or base.manifest.meta.get(MADE_ON_KEY) != made_on:
            raise Conflict(f"{publisher.ref} was replaced during this call, and nothing was published: run again")
        _check_changeable(publisher.ref, base)
        return change(base)

    return publisher.commit(build_manifest, pins=[made_on] if made_on else [], **entry_fields)


def _get_structure(table: Table) -> object:
    """Return the properties of `table` that already stored changes depend on."""
    return table.manifest.schema, table.manifest.key, table.manifest.packed_columns


def commit_delete(publisher: Publisher, where: str | None, keys: Iterable[Any] | None) -> Ref:
    """Delete the rows with `keys`, or else those that pass `where`. In an annotation, set their labels to null."""
    keys = list(keys) if isinstance(keys, Iterator) else keys  # read again if a concurrent writer commits first

    def find_rows(base: Table) -> Indices:
        if keys is None:
            return View.from_table(base).select(where=where).list_row_indices()
        return find_existing_rows(base, convert_keys(keys, base.manifest.schema.field(get_key_column(base))))

    if not publisher.ref.part:
        return commit_change(publisher, lambda base: edit_rows(publisher.uploader, base, find_rows(base)))
    annotation = require_base_version(publisher)
    # The annotation has the same rows as its dataset version, which may have been purged.
    dataset = Member(apply_default_store(annotation.manifest.meta[MADE_ON_KEY], publisher.ref), annotation)
    return commit_labels(publisher, dataset, None, upsert=True, cleared=find_rows(annotation))


def commit_new_column(publisher: Publisher, name: str, values: Any) -> Ref:
    """Add the column `name`. `values` is a SQL expression, an Arrow type or one value for each row."""

    def add_column(base: Table) -> Manifest:
        chunks: Iterable[pa.ChunkedArray]
        if isinstance(values, str):
            from mldpfs.table.query.sql_expression import Expression  # DuckDB is slow to import

            expression = Expression(values, base.manifest.schema)
            data_type = expression.type
            chunks = map(expression.evaluate, column_changes.scan_columns(base, expression.columns))
        elif isinstance(values, pa.DataType):
            data_type = values
            chunks = (pa.nulls(row_count, values) for row_count in np.diff(base.block_starts).tolist())
        elif base is publisher.base:
            column = pa.concat_tables(convert_to_tables({"values": values})[1])[0]
            data_type, chunks = column.type, [column]
        else:
            raise Conflict(
                f"the rows of {publisher.ref} changed during this call, and nothing was published: run again"
            )
        return column_changes.add_column(publisher.uploader, base, pa.field(name, data_type), chunks)

    return commit_change(publisher, add_column, query=values if isinstance(values, str) else None)
