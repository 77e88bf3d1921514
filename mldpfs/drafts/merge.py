"""Converting a draft's rows to one schema, and merging them with the rows of its base version."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.cast import cast_lossless
from mldpfs.arrow.external_sort import ExternalSorter
from mldpfs.arrow.json_type import contains_json
from mldpfs.arrow.python_values import has_infinity
from mldpfs.arrow.spill import concat_with_spill
from mldpfs.arrow.types import is_bytes, is_ragged, is_text
from mldpfs.drafts.change_table import Change
from mldpfs.errors import BadData, format_values
from mldpfs.formats.python.data import conform_with_missing_columns
from mldpfs.formats.python.type_merging import merge_types
from mldpfs.table.index.key_lookup import ABSENT, find_first_indices
from mldpfs.table.storage.chunked_take import take_chunked


class DraftSnapshot(NamedTuple):
    """A draft's changes at one time, in one schema."""

    rows: pa.Table  # sorted by key
    deleted_keys: pa.Array


def try_convert_dicts(rows: Sequence[Any], schema: pa.Schema, may_widen: bool) -> pa.Table | None:
    """Convert dicts with a single Arrow call. Return None unless their types prove that no value changes.

    If the schema `may_widen`, floats are not rounded to a narrower type either.
    """
    struct_type = pa.struct(schema)
    with suppress(pa.ArrowException, OverflowError, TypeError):
        are_dicts = all(isinstance(row, dict) for row in rows)
        if are_dicts and _is_lossless_conversion(pa.infer_type(rows), struct_type, may_widen):
            array = pa.array(rows, struct_type)
            if not has_infinity(array):  # an infinity may be a float that overflowed
                return pa.Table.from_batches([pa.RecordBatch.from_struct_array(array)])
    return None


@lru_cache(64)
def _is_lossless_conversion(source: pa.DataType, target: pa.DataType, may_widen: bool) -> bool:
    """Return whether `pa.array` either preserves values of type `source` as `target`, or raises an error."""
    if pa.types.is_null(source) or (source == target and not target.num_fields):
        return True
    if pa.types.is_struct(source) and pa.types.is_struct(target):
        source_types = {field.name: field.type for field in source}
        return source_types.keys() == {field.name for field in target} and all(
            field.nullable and _is_lossless_conversion(source_types[field.name], field.type, may_widen)
            for field in target
        )
    if is_ragged(source) and (is_ragged(target) or pa.types.is_fixed_size_list(target)):
        is_nullable = bool(target.value_field.nullable)
        return is_nullable and _is_lossless_conversion(source.value_type, target.value_type, may_widen)
    if pa.types.is_floating(source) and pa.types.is_floating(target):
        return not may_widen
    return any(is_family(source) and is_family(target) for is_family in (pa.types.is_integer, is_text, is_bytes))


def unify_draft_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return the schema that `write` would infer for the rows of all `schemas`, in the widest one's column order."""
    try:
        return pa.unify_schemas(sorted(_widen_to_json(schemas), key=len, reverse=True), promote_options="permissive")
    except pa.ArrowException as error:
        raise BadData(f"these rows do not fit those that the draft has: {error}") from error


def _widen_to_json(schemas: Sequence[pa.Schema]) -> list[pa.Schema]:
    """Give a column its merged type in all schemas if that contains JSON. Arrow would add null keys to its objects."""
    merged_types: dict[str, pa.DataType] = {}
    for schema in schemas:
        for field in schema:
            merged_types[field.name] = merge_types(merged_types.get(field.name, pa.null()), field.type)
    json_types = {name: data_type for name, data_type in merged_types.items() if contains_json(data_type)}
    return [
        pa.schema(field.with_type(json_types.get(field.name, field.type)) for field in schema) for schema in schemas
    ]


def cast_draft_rows(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `rows` cast to `schema`, with nulls in the columns that it lacks."""
    if dropped_columns := [name for name in rows.column_names if name not in schema.names]:
        raise BadData(
            f"the draft has values in {format_values(dropped_columns)}, which the newest version lacks: "
            "add that column again (`add_column` with its type) until they are published, or put those rows again"
        )
    return conform_with_missing_columns(rows, schema)


def build_snapshot(changes: Iterable[Change], key: str, schema: pa.Schema) -> DraftSnapshot:
    """Collect `changes` in `schema`, which must have no dictionary types. Large snapshots spill to disk."""
    sorter = ExternalSorter([key])
    key_type = schema.field(key).type
    deleted_keys = [pa.array([], key_type)]
    for change in changes:
        if change.deleted:
            deleted_keys.append(combine_chunks(cast_lossless(change.rows, pa.schema({key: key_type}))[key]))
        else:
            sorter.add(cast_draft_rows(change.rows, schema))
    return DraftSnapshot(concat_with_spill(schema, sorter.iter_sorted()), pa.concat_arrays(deleted_keys))


def merge_pending_rows(base_tables: Iterable[pa.Table], snapshot: DraftSnapshot, key: str) -> Iterator[pa.Table]:
    """Yield the rows as a publish would order them: changed rows keep their positions, and new rows come last."""
    is_new = np.ones(len(snapshot.rows), np.bool_)
    for table in base_tables:
        table = table.cast(snapshot.rows.schema)
        table = table.filter(pc.invert(pc.is_in(table[key], value_set=snapshot.deleted_keys)))
        snapshot_indices = find_first_indices(table[key], snapshot.rows[key])
        changed_indices = np.flatnonzero(snapshot_indices != ABSENT)
        if len(changed_indices):
            is_new[snapshot_indices[changed_indices]] = False
            replacements = take_chunked(snapshot.rows, snapshot_indices[changed_indices])
            order = np.arange(len(table))
            order[changed_indices] = len(table) + np.arange(len(changed_indices))
            table = pa.concat_tables([table, replacements]).take(order)
        yield table
    yield snapshot.rows.filter(is_new)


def filter_labelled_rows(rows: pa.Table, key: str) -> pa.Table:
    """Drop the rows that are null except for `key`. An annotation stores one for each key without a label."""
    validity_masks = [rows[name].is_valid() for name in rows.column_names if name != key]
    return rows.filter(reduce(pc.or_, validity_masks)) if validity_masks else rows
