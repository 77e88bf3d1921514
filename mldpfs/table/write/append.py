"""Concatenating two manifests without rewriting their rows."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks, from_indices
from mldpfs.arrow.cast import cast_lossless
from mldpfs.errors import InvalidArgument
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Group, Manifest
from mldpfs.store.uploader import Uploader
from mldpfs.table.index.key_lookup import ABSENT, lookup_sorted_keys
from mldpfs.table.index.runs import IndexReader, make_duplicate_key_error, merge_small_runs
from mldpfs.table.query.view import View
from mldpfs.table.storage.categories import list_shared_columns
from mldpfs.table.storage.pages import SEGMENTS_PER_PAGE, join_pages
from mldpfs.table.storage.table import Table
from mldpfs.table.write.category_order import adopt_categories
from mldpfs.table.write.layout import clear_rows
from mldpfs.table.write.writer import write_materialized_rows


def append_rows(uploader: Uploader, base: Table, addition: Manifest) -> Manifest:
    """Return the rows and side tables of `base`, followed by those of `addition`."""
    objects, manifest = base.objects, base.manifest
    if manifest.selection is not None:
        raise InvalidArgument("rows cannot be appended to a package: append to its dataset, and refresh it")
    if addition.key not in (None, manifest.key) or addition.kind != manifest.kind:
        raise InvalidArgument(
            f"cannot append {addition.kind} with the key {addition.key!r} "
            f"to {manifest.kind} with the key {manifest.key!r}: publish without appending, or under another name"
        )
    if _get_layout(addition) != _get_layout(manifest):  # a concurrent writer committed first, with another layout
        rows = (cast_lossless(rows, manifest.schema) for rows in View.from_table(Table(objects, addition)).scan())
        addition = replace(write_materialized_rows(uploader, manifest, rows), tables=addition.tables)
    if manifest.key is not None:
        _reject_existing_keys(base, manifest.key, addition)
    if addition.row_count and (shared_columns := list_shared_columns(manifest.schema)):
        manifest = adopt_categories(uploader, base, Table(objects, addition).read(0, 1, shared_columns)).manifest
    return replace(
        manifest,
        row_count=manifest.row_count + addition.row_count,
        size=manifest.size + addition.size,
        blocks=join_pages(objects, uploader, manifest.blocks, addition.blocks),
        groups=tuple(
            Group(old.columns, join_pages(objects, uploader, old.pages, new.pages, SEGMENTS_PER_PAGE))
            for old, new in zip(manifest.groups, addition.groups, strict=True)
        ),
        indexes={
            column: merge_small_runs(
                objects,
                uploader,
                manifest,
                runs
                + tuple(
                    replace(run, row_offset=run.row_offset + manifest.row_count) for run in addition.indexes[column]
                ),
            )
            for column, runs in manifest.indexes.items()
        },
        appends=(*manifest.appends, manifest.row_count)
        if manifest.row_count and addition.row_count
        else manifest.appends,
        tables={
            name: join_pages(objects, uploader, manifest.tables.get(name, ()), addition.tables.get(name, ()))
            for name in {*manifest.tables, *addition.tables}
        },
    )


def _reject_existing_keys(base: Table, key: str, addition: Manifest) -> None:
    """Raise BadData if `addition` has a key that `base` has."""

    def find_existing(entries: pa.Table) -> pa.Array:
        keys = combine_chunks(entries["value"])
        return keys.take(from_indices(np.flatnonzero(lookup_sorted_keys(base, keys) != ABSENT)))

    for duplicates in map_with_prefetch(
        "blocks", find_existing, IndexReader(base.objects, addition.indexes[key]).scan(), max_pending=4
    ):
        if len(duplicates):
            raise make_duplicate_key_error(key, duplicates)


def _get_layout(manifest: Manifest) -> Manifest:
    """Return the parts of `manifest` that must be equal for its segments to be appended."""
    return replace(clear_rows(manifest), meta={})
