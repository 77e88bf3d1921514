"""Publishes labels as an annotation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.cast import cast_lossless
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.spill import concat_with_spill
from mldpfs.catalog.label_matching import Labels
from mldpfs.catalog.map_inputs import (
    Dependency,
    clear_stale_results,
    get_dependencies,
    open_input_parts,
    record_input_hashes,
    set_dependencies,
)
from mldpfs.catalog.members import MADE_ON_KEY, RULE_KEY, Member, copy_description, open_dataset_of_part
from mldpfs.catalog.part_storage import realign_part, set_rows_null, write_part
from mldpfs.errors import BadData, Conflict, InvalidArgument, format_values
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.refs import Ref
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.key_lookup import ABSENT, lookup_row_indices
from mldpfs.table.query.view import SPLIT_COLUMN
from mldpfs.table.storage.table import Table, get_stored_schema
from mldpfs.table.update.columns import copy_indexed_columns
from mldpfs.table.update.edit import NO_ROWS, edit_rows
from mldpfs.table.write.join_columns import join_columns
from mldpfs.table.write.layout import plan_layout, select_columns
from mldpfs.table.write.writer import to_stored_form, write_materialized_rows
from mldpfs.versions.commit.publisher import Publisher
from mldpfs.versions.log.store_histories import read_histories


def commit_annotation(
    publisher: Publisher,
    dataset: Member,
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    upsert: bool = False,
    clear: pa.Array | None = None,
    lists: bool | None = None,
    **entry_fields: Any,
) -> Ref:
    """Publish `tables`, which have the dataset's key column, as an annotation of `dataset`.

    With `upsert`, other rows keep their labels, except those whose keys are in `clear`.
    """
    key = dataset.table.manifest.key
    labels = None
    if not (upsert and schema.names in ([], [key])):
        labels = Labels.from_keyed_tables(
            dataset, schema, (publisher.erased_keys.drop_erased_rows(rows, key) for rows in tables)
        )
    cleared = NO_ROWS if clear is None else np.setdiff1d(lookup_row_indices(dataset.table, clear), [ABSENT])
    return commit_labels(publisher, dataset, labels, upsert, cleared, lists, **entry_fields)


def commit_labels(
    publisher: Publisher,
    dataset: Member,
    labels: Labels | None,
    upsert: bool = False,
    cleared: Indices = NO_ROWS,
    lists: bool | None = None,
    dependencies: Sequence[Dependency] = (),
    **entry_fields: Any,
) -> Ref:
    """Publish `labels`, and with `upsert` set the rows `cleared` to null.

    `lists` says whether the rows of one key become a list. By default they do if any key has, or had, several rows.
    `dependencies` are the inputs from which `map` computed the labels. `entry_fields` go into the log entry.
    """
    uploader = publisher.uploader
    if labels is not None:
        labels = _merge_repeated_keys(labels, dataset, publisher.base, upsert, lists)

    def write_labels(base: Table | None) -> Manifest:
        if not (upsert and base):
            if labels is None:
                raise BadData(f"{publisher.ref} does not exist yet, so it needs labels")
            return set_dependencies(_write_whole_annotation(uploader, dataset, labels, base), dependencies)
        if RULE_KEY in base.manifest.meta:
            raise InvalidArgument(f"{publisher.ref} is a split rule, so its rows cannot be changed: run split again")
        if base is not publisher.base and base.manifest.meta[MADE_ON_KEY] not in (
            dataset.name,
            _get_dataset_version(publisher.base),
        ):
            raise Conflict(f"{publisher.ref} moved to another version of its dataset during this call: run again")
        part = Table(base.objects, _align_inputs(uploader, base, dataset, dependencies))
        part = Table(base.objects, set_rows_null(uploader, part, cleared))
        if labels is None:
            return part.manifest
        part = Table(base.objects, _upsert_labels(uploader, part, labels))
        return _record_inputs(uploader, part, dataset, labels.row_indices, dependencies)

    def build_manifest(base: Table | None) -> Manifest:
        part = Table(publisher.objects, write_labels(base))
        return record_input_hashes(uploader, part, base if upsert else None, labels)

    if labels is not None and not (upsert and publisher.base):
        entry_fields.setdefault("role", "split" if labels.rows.column_names == [SPLIT_COLUMN] else "annotation")
    return publisher.commit(build_manifest, pins=[dataset.ref], **entry_fields)


def select_upsert_base(publisher: Publisher, dataset: Member) -> Member:
    """Return the newer of `dataset` and the version that the annotation is aligned with.

    An upsert on an older version would drop the labels of rows that were added since.
    """
    if publisher.base is None:
        return dataset
    made_on, name = Ref.parse(publisher.base.manifest.meta[MADE_ON_KEY]), publisher.ref.name
    history = read_histories(publisher.objects.store, [name])[name]
    if history.get_order_index(made_on) <= history.get_order_index(dataset.ref):
        return dataset
    return open_dataset_of_part(
        publisher.ref, publisher.settings, made_on if history.resolve(made_on).is_live else None
    )


def _get_dataset_version(part: Table | None) -> str | None:
    return part.manifest.meta[MADE_ON_KEY] if part else None


def _merge_repeated_keys(
    labels: Labels, dataset: Member, base: Table | None, upsert: bool, lists: bool | None
) -> Labels:
    """Return `labels` with one row for each key, grouped into lists if needed."""
    repeats = labels.repeated_row_indices
    if lists is None:
        lists = base is not None and labels.is_item_type_of(base.manifest.schema)
        updates_existing_columns = (
            upsert and base is not None and not base.reader_by_column.keys().isdisjoint(labels.rows.column_names)
        )
        lists = lists or (
            bool(len(repeats)) and not updates_existing_columns and SPLIT_COLUMN not in labels.rows.column_names
        )
    if lists:
        return labels.group_into_lists(dataset.table.manifest.block_bytes)
    if len(repeats):
        keys = dataset.table.take(np.unique(repeats)[:9], [dataset.table.manifest.key or ""])[0].to_pylist()
        raise BadData(f"this annotation has one row for each key, but these have several: {format_values(keys)}")
    return labels


def _plan_label_layout(dataset: Manifest, labels: Labels) -> Manifest:
    """Return a storage layout for `labels`, with the block size of `dataset`."""
    return plan_layout(labels.rows.schema, labels.iter_sorted(dataset.block_bytes), None, dataset.block_bytes)[0]


def _write_whole_annotation(uploader: Uploader, dataset: Member, labels: Labels, base: Table | None) -> Manifest:
    """Write `labels` as a whole annotation, which keeps the indexes and the description of `base`."""
    source = dataset.table.manifest
    layout = _plan_label_layout(source, labels)
    layout = copy_description(base, layout if base is None else copy_indexed_columns(layout, base.manifest))
    tables = labels.iter_aligned(source.row_count, source.block_bytes)
    return write_part(uploader, dataset, layout, to_stored_form(uploader, layout, tables))


def _record_inputs(
    uploader: Uploader, part: Table, dataset: Member, row_indices: Indices, dependencies: Sequence[Dependency]
) -> Manifest:
    """Add the dependencies of the results at `row_indices`, which may come from an older version than `dataset`."""
    computed = Table(part.objects, set_dependencies(part.manifest, dependencies))
    checked = clear_stale_results(uploader, computed, {dataset.ref.full_name: dataset}, row_indices)
    return set_dependencies(checked, [*get_dependencies(part.manifest), *get_dependencies(checked)])


def _align_inputs(uploader: Uploader, part: Table, dataset: Member, dependencies: Sequence[Dependency]) -> Manifest:
    """Return `part` aligned with `dataset`, with nulls for results whose inputs have changed."""
    current = {dataset.ref.full_name: dataset}
    for ref, table in open_input_parts(part.objects, dependencies):
        current[ref.full_name] = Member(ref, Table(part.objects, realign_part(uploader, table, dataset)))
    return clear_stale_results(uploader, Table(part.objects, realign_part(uploader, part, dataset)), current)


def _upsert_labels(uploader: Uploader, part: Table, labels: Labels) -> Manifest:
    # A column that has never had a value takes the type of the new labels.
    """Return `part` with the values of `labels`, adding the columns that it lacks."""
    untyped_columns = {field.name for field in part.manifest.schema if field.type == pa.null()}.intersection(
        labels.rows.column_names
    )
    if untyped_columns:
        part = Table(part.objects, select_columns(part.manifest, set(part.reader_by_column) - untyped_columns))
    manifest = part.manifest
    existing = select_columns(manifest, labels.rows.column_names)
    if existing.schema.names:
        tables = (
            cast_lossless(rows.select(existing.schema.names), existing.schema)
            for rows in labels.iter_sorted(existing.block_bytes)
        )
        values = concat_with_spill(get_stored_schema(existing), to_stored_form(uploader, existing, tables))
        manifest = edit_rows(uploader, part, updated=labels.row_indices, values=values)
    new_labels = replace(labels, rows=labels.rows.drop_columns(existing.schema.names))
    if not new_labels.rows.num_columns:
        return manifest
    added = write_materialized_rows(
        uploader,
        _plan_label_layout(manifest, new_labels),
        new_labels.iter_aligned(manifest.row_count, manifest.block_bytes),
    )
    return join_columns(uploader, [Table(part.objects, columns) for columns in (manifest, added)])
