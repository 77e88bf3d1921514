"""Matches a table of labels to the rows of a dataset."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks, from_indices, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.spill import concat_with_spill, take_from_chunks
from mldpfs.arrow.types import get_decoded_type, is_ragged, is_text
from mldpfs.catalog.members import Member
from mldpfs.catalog.part_storage import compute_batch_row_count, pad_with_nulls
from mldpfs.errors import BadData, format_values
from mldpfs.table.index.key_lookup import ABSENT, find_first_indices, get_key_column, lookup_row_indices
from mldpfs.table.storage.table import Table
from mldpfs.table.write.layout import to_storable_schema


@dataclass(frozen=True)
class Labels:
    """Label rows and the dataset rows that they belong to.

    Attributes:
        rows: The labels, without the key column.
        order: The indices that sort `rows` by dataset row.
        row_indices: The dataset row index of each label, in that order.
    """

    rows: pa.Table
    order: Indices
    row_indices: Indices

    @classmethod
    def from_row_indices(cls, rows: pa.Table, row_indices: Indices) -> "Labels":
        """Return the labels `rows`, of which each belongs to the dataset row at the same index of `row_indices`."""
        if not rows.num_columns:
            raise BadData("an annotation needs at least one column other than the key")
        schema = to_storable_schema(pa.schema(field.with_nullable(True) for field in rows.schema))
        order = np.argsort(row_indices, kind="stable")
        return cls(rows if rows.schema == schema else rows.cast(schema), order, row_indices[order])

    @classmethod
    def from_keyed_tables(cls, dataset: Member, schema: pa.Schema, tables: Iterable[pa.Table]) -> "Labels":
        """Match `tables` to `dataset` by its key column. Raise BadData if the dataset lacks a key."""
        key = get_key_column(dataset.table)
        if key not in schema.names:
            raise BadData(
                f"the labels need the dataset's key {key!r}, and have only {format_values(schema.names, 20)}: "
                "name the column that holds it with `on=COLUMN`"
            )
        schema = to_storable_schema(schema)
        rows = concat_with_spill(schema, (table if table.schema == schema else table.cast(schema) for table in tables))
        row_indices = lookup_row_indices(dataset.table, rows[key])
        row_indices = _match_equivalent_keys(dataset.table, rows[key], row_indices)
        if len(unknown := np.flatnonzero(row_indices == ABSENT)):
            example_keys = dataset.table.read(0, min(dataset.table.manifest.row_count, 2), [key])[0].to_pylist()
            unknown_keys = take_from_chunks(rows.select([key]), unknown[:99])[0].to_pylist()
            raise BadData(
                f"{len(unknown):,} of {len(rows):,} labels have a key that {dataset.ref} lacks: "
                f"{format_values(dict.fromkeys(unknown_keys), 5)}. "
                f"Its keys look like {format_values(example_keys)}: "
                "fix those labels, or set `key_prefix=`"
            )
        return cls.from_row_indices(rows.drop_columns(key), row_indices)

    @property
    def repeated_row_indices(self) -> Indices:
        """The dataset row indices that have more than one label row."""
        return self.row_indices[1:].compress(np.diff(self.row_indices) == 0)

    def is_item_type_of(self, existing: pa.Schema) -> bool:
        """Return whether an annotation with the schema `existing` holds lists of such rows."""
        # Nulls and empty lists are ambiguous: `[]` may be a list of no boxes, or one box with no coordinates.
        typed_fields = [
            field
            for field in self.rows.schema
            if field.name in existing.names and _list_nested_types(field.type)[-1] != pa.null()
        ]
        return bool(typed_fields) and all(
            len(_list_nested_types(existing.field(field.name).type)) == len(_list_nested_types(field.type)) + 1
            for field in typed_fields
        )

    def group_into_lists(self, block_bytes: int) -> "Labels":
        """Return one row for each labelled dataset row, in which every column is a list."""
        group_starts = np.append(np.flatnonzero(np.diff(self.row_indices, prepend=ABSENT)), len(self.row_indices))
        schema = pa.schema(field.with_type(pa.list_(field.type)) for field in self.rows.schema)
        batch_row_count = compute_batch_row_count(block_bytes, len(group_starts), self.rows.nbytes)

        def build_lists(offsets: Indices) -> pa.Table:
            items = take_from_chunks(self.rows, self.order[offsets[0] : offsets[-1]])
            list_offsets = from_indices(offsets - offsets[0]).cast(pa.int32())
            return pa.table(
                [pa.ListArray.from_arrays(list_offsets, combine_chunks(column)) for column in items.columns],
                schema=schema,
            )

        rows = concat_with_spill(
            schema,
            (
                build_lists(group_starts[start : start + batch_row_count + 1])
                for start in range(0, len(group_starts) - 1, batch_row_count)
            ),
        )
        return Labels(rows, np.arange(len(rows)), self.row_indices[group_starts[:-1]])

    def iter_aligned(self, row_count: int, block_bytes: int) -> Iterator[pa.Table]:
        """Yield batches with one row for each of the dataset's `row_count` rows, and nulls for unlabelled rows."""
        batch_row_count = compute_batch_row_count(block_bytes, len(self.rows), self.rows.nbytes)
        for start, stop in pairwise([*range(0, row_count, batch_row_count), row_count]):
            label_range = slice(*self.row_indices.searchsorted([start, stop]))
            yield pad_with_nulls(
                take_from_chunks(self.rows, self.order[label_range]),
                self.row_indices[label_range] - start,
                stop - start,
            )

    def iter_sorted(self, block_bytes: int) -> Iterator[pa.Table]:
        """Yield the label rows in batches, sorted by dataset row."""
        batch_row_count = compute_batch_row_count(block_bytes, len(self.rows), self.rows.nbytes)
        return (
            take_from_chunks(self.rows, self.order[start : start + batch_row_count])
            for start in range(0, len(self.order), batch_row_count)
        )


def _match_equivalent_keys(table: Table, keys: pa.ChunkedArray, row_indices: Indices) -> Indices:
    """Return `row_indices` with each absent key matched to the one row whose key differs only in Unicode normalization.

    macOS spells an accent in a file name as a separate character (NFD), and a keyboard does not (NFC).
    """
    absent = np.flatnonzero(row_indices == ABSENT)
    if not len(absent) or not is_text(get_decoded_type(keys.type)) or not table.manifest.row_count:
        return row_indices
    normalized_keys = pc.utf8_normalize(keys.cast(pa.large_string()).take(absent), "NFD")
    if pc.all(pc.string_is_ascii(normalized_keys)).as_py():
        return row_indices
    key = get_key_column(table)
    stored = pc.utf8_normalize(table.read(0, table.manifest.row_count, [key])[0].cast(pa.large_string()), "NFD")
    counts = pc.value_counts(stored.filter(pc.is_in(stored, value_set=combine_chunks(normalized_keys))))
    if len(ambiguous := counts.field("values").filter(to_numpy(counts.field("counts")) > 1)):
        raise BadData(
            f"the labels for {format_values(ambiguous[:5].to_pylist())} match several values of {key!r} "
            "that differ only in Unicode normalization (NFC, NFD): spell each key exactly as the dataset does"
        )
    matched = row_indices.copy()
    matched[absent] = find_first_indices(normalized_keys, stored)
    return matched


def _list_nested_types(data_type: pa.DataType) -> list[pa.DataType]:
    """Return `data_type`, the type of its list items, and so on down to a type that is not a list."""
    data_type = getattr(data_type, "storage_type", data_type)
    return [
        data_type,
        *(
            _list_nested_types(data_type.value_type)
            if is_ragged(data_type) or pa.types.is_fixed_size_list(data_type)
            else ()
        ),
    ]
