"""Finding dictionary values that an erasure must remove, because a segment can store a value that no row uses."""

import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.detach import detach_rows, find_dictionaries, list_dictionary_types
from mldpfs.arrow.hashing import Indices
from mldpfs.table.storage.table import Table


def list_used_dictionary_values(table: Table, row_indices: Indices) -> set[object]:
    """Return the dictionary values that the rows at `row_indices` use."""
    columns = _list_dictionary_columns(table)
    taken = (
        drop_unused_dictionary_values(table.take(row_indices, columns)).columns if columns and len(row_indices) else []
    )
    return {
        value
        for column in taken
        for array in find_dictionaries(combine_chunks(column))
        for value in _list_identities(array.dictionary)
    }


def list_unused_dictionary_values(table: Table) -> set[object]:
    """Return the values that a segment's dictionary stores and no row of its column uses."""
    unused: set[object] = set()
    for column in _list_dictionary_columns(table):
        stored, used = set(), set()
        for rows in table.reader_by_column[column].scan():
            for array in find_dictionaries(combine_chunks(rows[column])):
                stored.update(_list_identities(array.dictionary))
                used.update(_list_identities(array.dictionary.take(array.indices.unique())))
        unused |= stored - used
    return unused


def _list_identities(values: pa.Array) -> list[object]:
    """Return `values` as hashable Python objects. A nested value is represented by its text."""
    return [repr(value) if isinstance(value, dict | list) else value for value in values.to_pylist()]


def has_dictionary(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a dictionary or contains one."""
    return bool(list_dictionary_types(data_type))


def _list_dictionary_columns(table: Table) -> list[str]:
    return [field.name for field in table.manifest.schema if has_dictionary(field.type)]


def drop_unused_dictionary_values(rows: pa.Table) -> pa.Table:
    """Return equal rows whose dictionaries hold only the values that they use."""
    for index, field in enumerate(rows.schema):
        if has_dictionary(field.type) and len(rows):
            rows = rows.set_column(index, field, detach_rows(rows.select([index])).column(0))
    return rows
