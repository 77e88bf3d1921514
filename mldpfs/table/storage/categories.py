"""Which dictionary entries a segment stores, so that a removed value does not stay in the next version.

A segment normally stores only the entries that its own rows use. That would lose the order of an ordered dictionary,
and Arrow cannot join different dictionaries of nested or float16 values. Such a dictionary is *shared*: every segment
stores all of its entries, called *categories* here, and all segments are rewritten when a category loses its last row.
"""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import from_indices, to_numpy
from mldpfs.arrow.detach import find_dictionaries, list_dictionary_types, replace_dictionaries, trim_buffers
from mldpfs.arrow.hashing import Indices

# The column, the depth-first index of the dictionary in the column's type, and the identity of the value.
Category = tuple[str, int, str]
# Returns the entries that a dictionary is to have, given its column, its depth-first index and the encoded array.
EntrySelector = Callable[[str, int, pa.DictionaryArray], pa.DictionaryArray]


def list_shared_columns(schema: Iterable[pa.Field]) -> list[str]:
    """Return the names of the columns that can have a shared dictionary."""
    return [field.name for field in schema if any(map(_can_be_shared, list_dictionary_types(field.type)))]


def drop_unshared_entries(rows: pa.Table) -> pa.Table:
    """Return equal rows whose dictionaries, unless they are shared, hold only the entries that the rows use."""

    def drop_entries(column: str, dictionary_index: int, array: pa.DictionaryArray) -> pa.DictionaryArray:
        if _is_shared(array):
            return array
        entry_indices = _find_used_entries(array)
        # Arrow cannot join different dictionaries that hold a null, so the rows that use one become null themselves.
        return _take_entries(array, entry_indices[to_numpy(array.dictionary.is_valid())[entry_indices]])

    return _map_dictionaries(rows, drop_entries)


def list_categories(rows: pa.Table, used_only: bool = True) -> set[Category]:
    """Return the categories that `rows` use, or with `used_only=False` all that they store."""
    categories: set[Category] = set()
    for column in list_shared_columns(rows.schema):
        for chunk in trim_buffers(rows.select([column]))[0].chunks:
            for dictionary_index, array in enumerate(find_dictionaries(chunk)):
                if _is_shared(array):
                    entries = _take_entries(array, _find_used_entries(array)) if used_only else array
                    categories.update((column, dictionary_index, value) for value in _list_identities(entries))
    return categories


def find_unused_categories(candidates: set[Category], tables: Iterable[pa.Table]) -> set[Category]:
    """Return the `candidates` that no row of `tables` uses. Reading stops once all are known to be used."""
    unused, tables = set(candidates), iter(tables)
    while unused and (rows := next(tables, None)) is not None:
        unused -= list_categories(rows)
    return unused


def drop_categories(rows: pa.Table, unused: set[Category]) -> pa.Table:
    """Return equal rows without the `unused` categories. The other categories keep their order."""

    def drop_entries(column: str, dictionary_index: int, array: pa.DictionaryArray) -> pa.DictionaryArray:
        if not _is_shared(array):
            return array
        is_retained = [(column, dictionary_index, value) not in unused for value in _list_identities(array)]
        return _take_entries(array, np.flatnonzero(is_retained))

    return _map_dictionaries(rows, drop_entries) if unused else rows


def insert_categories(rows: pa.Table, template: pa.Table) -> pa.Table:
    """Return equal rows that use each shared dictionary of `template` that extends theirs in the same order."""

    def extend_entries(column: str, dictionary_index: int, array: pa.DictionaryArray) -> pa.DictionaryArray:
        if not _is_shared(array) or column not in template.column_names:
            return array
        extended = list(find_dictionaries(template[column].chunk(0)))[dictionary_index]
        index_by_value = {value: index for index, value in enumerate(_list_identities(extended))}
        new_indices = np.array([index_by_value.get(value, -1) for value in _list_identities(array)], np.int64)
        if (np.diff(new_indices, prepend=-1) <= 0).any():
            return array
        indices = from_indices(new_indices).take(array.indices).cast(array.type.index_type)
        return pa.DictionaryArray.from_arrays(indices, extended.dictionary, ordered=array.type.ordered, safe=False)

    return _map_dictionaries(rows, extend_entries)


def _can_be_shared(data_type: pa.DictionaryType) -> bool:
    return _is_always_shared(data_type) or data_type.index_type.bit_width == 8


def _is_always_shared(data_type: pa.DictionaryType) -> bool:
    value_type = data_type.value_type
    is_nested = value_type.num_fields > 0 or isinstance(value_type, pa.BaseExtensionType)
    return bool(data_type.ordered or is_nested or value_type == pa.float16())


def _is_shared(array: pa.DictionaryArray) -> bool:
    # Arrow also fails to join dictionaries into one that uses every value of an 8-bit index.
    fills_index_type = array.type.index_type.bit_width == 8 and len(array.dictionary) in (128, 256)
    return _is_always_shared(array.type) or fills_index_type


def _list_identities(array: pa.DictionaryArray) -> list[str]:
    """Return a hashable identity for each entry. A nested value has no hash, and NaN does not equal itself."""
    return list(map(repr, getattr(array.dictionary, "storage", array.dictionary).to_pylist()))


def _find_used_entries(array: pa.DictionaryArray) -> Indices:
    return np.sort(to_numpy(array.indices.drop_null().unique()).astype(np.int64))


def _take_entries(array: pa.DictionaryArray, entry_indices: Indices) -> pa.DictionaryArray:
    """Return `array` with only the entries at the sorted `entry_indices`, and nulls in place of the others."""
    if len(entry_indices) == len(array.dictionary):
        return array
    new_indices = np.full(len(array.dictionary), -1)
    new_indices[entry_indices] = np.arange(len(entry_indices))
    indices = pa.array(new_indices, mask=new_indices < 0).take(array.indices).cast(array.type.index_type)
    entries = array.dictionary.take(from_indices(entry_indices))
    return pa.DictionaryArray.from_arrays(indices, entries, ordered=array.type.ordered, safe=False)


def _map_dictionaries(rows: pa.Table, select_entries: EntrySelector) -> pa.Table:
    """Return `rows` with each dictionary array, at any depth, replaced by the result of `select_entries`."""
    for column_index, field in enumerate(rows.schema):
        if list_dictionary_types(field.type):
            chunks = []
            for chunk in trim_buffers(rows.select([column_index]))[0].chunks:
                arrays = (select_entries(field.name, *indexed) for indexed in enumerate(find_dictionaries(chunk)))
                chunks.append(replace_dictionaries(chunk, arrays))
            rows = rows.set_column(column_index, field, pa.chunked_array(chunks, field.type))
    return rows
