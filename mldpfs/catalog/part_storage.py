"""Storage of annotations and splits: a part has one row for each row of a version of its dataset, in the same order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import get_decoded_type
from mldpfs.catalog.members import MADE_ON_KEY, Member
from mldpfs.errors import InvalidArgument
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Group, Manifest
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.key_lookup import ABSENT, lookup_row_indices
from mldpfs.table.query.view import View
from mldpfs.table.storage.table import Table, get_stored_schema
from mldpfs.table.update.edit import edit_rows
from mldpfs.table.write.append import append_rows
from mldpfs.table.write.layout import clear_rows, select_columns
from mldpfs.table.write.writer import write_stored_rows

_MIN_BATCH_ROWS = 256
_MAX_BATCH_ROWS = 1 << 20


def drop_key_column(part: Manifest) -> Manifest:
    """Return `part` without its key column."""
    return select_columns(part, set(part.schema.names) - {part.key})


def write_part(
    uploader: Uploader, dataset: Member, layout: Manifest, tables: Iterable[pa.Table], prefix: Table | None = None
) -> Manifest:
    """Write a part that is aligned with `dataset`, adding the dataset's key column and key index.

    `tables` holds the columns of `layout` in stored form, with one row for each dataset row after those of `prefix`.
    """
    source, key = dataset.table, dataset.table.manifest.key
    layout = replace(
        clear_rows(layout), block_bytes=source.manifest.block_bytes, meta=layout.meta | {MADE_ON_KEY: dataset.name}
    )
    if key is None:
        return write_stored_rows(uploader, layout, tables)
    field = source.manifest.schema.field(key)
    field = field.with_type(get_decoded_type(field.type))

    def iter_with_keys() -> Iterator[pa.Table]:
        start = prefix.manifest.row_count if prefix else 0
        for rows in tables:
            yield rows.add_column(0, field, source.read(start, start + len(rows), [key])[0].cast(field.type))
            start += len(rows)

    layout = replace(layout, schema=layout.schema.insert(0, field), key=key, groups=(Group((key,)), *layout.groups))
    part = write_stored_rows(uploader, layout, iter_with_keys())
    if prefix is not None:
        remove_key = partial(replace, key=None, meta=part.meta)  # the dataset has checked its keys, and indexed them
        prefix_manifest = remove_key(prefix.manifest, indexes=drop_key_column(prefix.manifest).indexes)
        part = replace(append_rows(uploader, Table(prefix.objects, prefix_manifest), remove_key(part)), key=key)
    return replace(part, indexes=part.indexes | {key: source.manifest.indexes[key]})


def realign_part(uploader: Uploader, part: Table, dataset: Member) -> Manifest:
    """Return `part` aligned with another version of its dataset, matching rows by key. New rows get nulls."""
    manifest, key = part.manifest, dataset.table.manifest.key
    # Two tables with the same key index have the same keys in the same rows.
    has_same_keys = (
        key is not None and manifest.key == key and manifest.indexes[key] == dataset.table.manifest.indexes[key]
    )
    if has_same_keys or manifest.meta.get(MADE_ON_KEY) == dataset.name:
        return replace(manifest, meta=manifest.meta | {MADE_ON_KEY: dataset.name})
    if key is None or key != manifest.key:
        raise InvalidArgument(
            f"a part that was made on {manifest.meta.get(MADE_ON_KEY)} with the key {manifest.key!r} "
            f"cannot be matched to {dataset.name} with the key {key!r}: "
            "use the version that it was made on, or make it again"
        )
    layout, row_count = drop_key_column(manifest), dataset.table.manifest.row_count
    prefix = part if has_only_grown(part, dataset.table) else None
    source_indices = (
        np.full(row_count - manifest.row_count, ABSENT) if prefix else _match_rows_by_key(part, dataset.table, key)
    )

    def read_batch(start: int) -> pa.Table:
        batch_indices = source_indices[start : start + batch_row_count]
        present = np.flatnonzero(batch_indices != ABSENT)
        return pad_with_nulls(part.take(batch_indices[present], layout.schema.names), present, len(batch_indices))

    batch_row_count = compute_batch_row_count(manifest.block_bytes, manifest.row_count, manifest.size)
    batches = map_with_prefetch("blocks", read_batch, range(0, len(source_indices), batch_row_count), max_pending=2)
    return replace(write_part(uploader, dataset, layout, batches, prefix), tables=manifest.tables)


def set_rows_null(
    uploader: Uploader, part: Table, row_indices: Indices, columns: Sequence[str] | None = None
) -> Manifest:
    """Return `part` with nulls at `row_indices` in `columns` (by default, all but the key)."""
    if not len(row_indices):
        return part.manifest
    schema = get_stored_schema(
        drop_key_column(part.manifest) if columns is None else select_columns(part.manifest, columns)
    )
    nulls = pa.table([pa.nulls(1, field.type) for field in schema], schema=schema)
    return edit_rows(uploader, part, updated=row_indices, values=nulls, sources=np.zeros(len(row_indices), np.int64))


def _match_rows_by_key(part: Table, dataset: Table, key: str) -> Indices:
    """Return the part's row index for each row of `dataset`, or `ABSENT`."""
    part_type, dataset_type = (get_decoded_type(table.manifest.schema.field(key).type) for table in (part, dataset))
    if not (
        pa.types.is_integer(part_type)
        and pa.types.is_integer(dataset_type)
        and dataset_type.bit_width > part_type.bit_width
    ):
        return lookup_row_indices(part, dataset.read(0, dataset.manifest.row_count, [key])[0])
    dataset_indices = lookup_row_indices(
        dataset, part.read(0, part.manifest.row_count, [key])[0]
    )  # the dataset's keys may not fit the part's
    part_indices = np.full(dataset.manifest.row_count, ABSENT)
    part_indices[dataset_indices[dataset_indices != ABSENT]] = np.flatnonzero(dataset_indices != ABSENT)
    return part_indices


def has_only_grown(part: Table, dataset: Table) -> bool:
    """Return whether the part's keys are a prefix of the dataset's keys."""
    key, row_count = part.manifest.key, part.manifest.row_count
    if key is None or key != dataset.manifest.key or row_count > dataset.manifest.row_count:
        return False
    part_key, dataset_key = part.manifest.schema.field(key), dataset.manifest.schema.field(key)
    if (
        part_key != dataset_key.with_type(get_decoded_type(dataset_key.type))
        or part.manifest.block_bytes != dataset.manifest.block_bytes
    ):
        return False
    index_runs = part.manifest.indexes[key]
    return index_runs == dataset.manifest.indexes[key][: len(index_runs)] or all(
        part.read(*row_range, [key])[0].equals(dataset.read(*row_range, [key])[0].cast(part_key.type))
        for row_range in View.from_table(part).iter_row_ranges([key])
    )


def pad_with_nulls(rows: pa.Table, target_indices: Indices, row_count: int) -> pa.Table:
    """Return `row_count` rows: `rows` at the increasing `target_indices`, and nulls elsewhere."""
    if len(rows) == row_count:
        return rows
    indices = np.full(row_count, ABSENT)
    indices[target_indices] = np.arange(len(target_indices))
    return rows.take(pa.array(indices, mask=indices == ABSENT))


def compute_batch_row_count(block_bytes: int, row_count: int, size_bytes: int) -> int:
    """Return how many rows fill about one block, given that `row_count` rows take `size_bytes`."""
    return min(max(block_bytes * row_count // max(size_bytes, 1), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
