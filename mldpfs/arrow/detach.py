"""Detaching rows from the segments that they were read from.

An Arrow array can reference bytes that are not among its values: the neighbours of a slice, the slots under a null,
and unused dictionary entries. These may belong to filtered or deleted rows, and serializers write them out.
`Table.materialize` removes them with `detach_rows`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mldpfs.arrow.arrays import from_indices, get_value_offsets, to_numpy
from mldpfs.arrow.slices import get_child_arrays
from mldpfs.arrow.types import is_bytes, is_ragged, is_text

Mask = NDArray[np.bool_]
# By column name, the values to retain in each of the column's dictionaries, in depth-first order.
RetainedValues = Mapping[str, Sequence[pa.Array]]


def detach_rows(rows: pa.Table, retained_values: RetainedValues | None = None) -> pa.Table:
    """Return equal rows that reference only their own values, and `retained_values` in their dictionaries."""
    return compact_dictionaries(trim_buffers(rows), retained_values)


def trim_buffers(rows: pa.Table) -> pa.Table:
    """Return equal rows without bytes outside a slice or under a null. Buffers that have neither are not copied."""
    columns = [
        pa.chunked_array([_trim_array(chunk) for chunk in column.chunks], column.type) for column in rows.columns
    ]
    return pa.Table.from_arrays(columns, schema=rows.schema) if columns else rows


def compact_dictionaries(rows: pa.Table, retained_values: RetainedValues | None = None) -> pa.Table:
    """Drop the dictionary entries that no row uses and `retained_values` lacks. `rows` must come from `trim_buffers`.

    Entries keep their order, and chunks that had equal dictionaries still have.
    """
    for index, field in enumerate(rows.schema):
        if list_dictionary_types(field.type):
            chunks = _compact_chunks(rows.column(index).chunks, (retained_values or {}).get(field.name))
            rows = rows.set_column(index, field, pa.chunked_array(chunks, field.type))
    return rows


def has_ordered_dictionary(data_type: pa.DataType) -> bool:
    """Return whether `data_type` has an ordered dictionary at any depth."""
    return any(dictionary_type.ordered for dictionary_type in list_dictionary_types(data_type))


def collect_dictionary_values(tables: Iterable[pa.Table]) -> RetainedValues:
    """Return the dictionary values that the rows of `tables` use."""
    values: dict[str, list[pa.Array]] = {}
    for rows in map(trim_buffers, tables):
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            for chunk in column.chunks:
                used = [
                    array.dictionary.filter(_to_boolean_array(_mark_used(array))) for array in find_dictionaries(chunk)
                ]
                values[name] = [
                    pa.concat_arrays([old, new]).unique() if _is_hashable(new.type) else new
                    for old, new in zip(values.get(name, used), used, strict=True)
                ]
    return values


def copy_rows(rows: pa.Table, previous: pa.Table | None = None) -> pa.Table:
    """Return a copy that keeps no buffer of `rows` alive. It shares equal dictionaries with the `previous` copy."""
    columns = []
    for index, column in enumerate(rows.columns):
        shared = [] if previous is None else previous.column(index).chunks[-1:]
        chunks: list[pa.Array] = []
        for chunk in column.chunks:
            chunks.append(_copy_array(chunk, (chunks or shared or [None])[-1]))
        columns.append(pa.chunked_array(chunks, column.type))
    return pa.Table.from_arrays(columns, schema=rows.schema)


def list_dictionary_types(data_type: pa.DataType) -> list[pa.DictionaryType]:
    """Return the dictionary types in `data_type`, in depth-first order."""
    data_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_dictionary(data_type):
        return [data_type]
    return [
        dictionary_type
        for index in range(data_type.num_fields)
        for dictionary_type in list_dictionary_types(data_type.field(index).type)
    ]


def _trim_array(array: pa.Array, parent_valid: Mask | None = None) -> pa.Array:
    """Trim `array`, and clear its slots where `parent_valid` is false. An array without nulls gains none."""
    data_type = array.type
    if pa.types.is_null(data_type):
        return array
    if isinstance(array, pa.ExtensionArray):
        return pa.ExtensionArray.from_storage(data_type, _trim_array(array.storage, parent_valid))
    if pa.types.is_dictionary(data_type):
        return _trim_dictionary_indices(array, parent_valid)
    if pa.types.is_string_view(data_type) or pa.types.is_binary_view(data_type):
        offset_type = pa.large_string() if pa.types.is_string_view(data_type) else pa.large_binary()
        return _trim_array(array.cast(offset_type), parent_valid).cast(data_type)

    valid = parent_valid
    if array.null_count:
        valid = to_numpy(array.is_valid()) if valid is None else valid & to_numpy(array.is_valid())
    validity = _pack_bits(valid) if valid is not None and array.null_count else None
    if pa.types.is_struct(data_type):
        buffers, child_arrays = [validity], [_trim_array(child, valid) for child in get_child_arrays(array)]
    elif pa.types.is_fixed_size_list(data_type):
        items = array.values.slice(array.offset * data_type.list_size, len(array) * data_type.list_size)
        items_valid = None if valid is None else np.repeat(valid, data_type.list_size)
        buffers, child_arrays = [validity], [_trim_array(items, items_valid)]
    elif is_ragged(data_type) or pa.types.is_map(data_type):
        offsets, items = _trim_list_items(array, valid)
        buffers, child_arrays = [validity, offsets], [_trim_array(items)]
    elif _is_trimmed(array, valid):
        return array
    elif valid is None:
        return pa.concat_arrays([array])
    else:
        indices = [_pack_bits(valid), pa.py_buffer(np.arange(len(array), dtype=np.int64))]
        cleared = array.take(pa.Array.from_buffers(pa.int64(), len(array), indices))
        buffers, child_arrays = [validity, *cleared.buffers()[1:]], None
    return pa.Array.from_buffers(data_type, len(array), buffers, children=child_arrays)


def _trim_dictionary_indices(array: pa.DictionaryArray, parent_valid: Mask | None) -> pa.DictionaryArray:
    """Trim the indices, so that slots under a null parent refer to no hidden entry."""
    indices = array.indices
    if parent_valid is not None and not indices.null_count and parent_valid.any():
        # The field may forbid nulls, and index 0 may be unused, so hidden slots repeat a visible one.
        indices = indices.take(from_indices(np.where(parent_valid, np.arange(len(array)), parent_valid.argmax())))
    elif parent_valid is not None and not parent_valid.any():
        indices = pa.nulls(len(array), indices.type)
    else:
        indices = _trim_array(indices, parent_valid)
    return pa.DictionaryArray.from_arrays(indices, array.dictionary, ordered=array.type.ordered, safe=False)


def _trim_list_items(array: pa.Array, valid: Mask | None) -> tuple[pa.Buffer, pa.Array]:
    """Return offsets that start at 0, and the items of the valid lists."""
    offsets = get_value_offsets(array)
    items, lengths = array.values.slice(offsets[0], offsets[-1] - offsets[0]), np.diff(offsets)
    if valid is not None and lengths[~valid].any():
        items = _filter_array(items, np.repeat(valid, lengths))
        lengths = np.where(valid, lengths, 0)
    new_offsets = np.zeros(len(offsets), np.int64 if pa.types.is_large_list(array.type) else np.int32)
    np.cumsum(lengths, out=new_offsets[1:])
    return pa.py_buffer(new_offsets), items


def _filter_array(array: pa.Array, mask: Mask) -> pa.Array:
    """Like `Array.filter`, but also correct for view types and sliced fixed-size lists."""
    if "_view" not in str(array.type):
        return pa.concat_arrays([array]).filter(_to_boolean_array(mask))  # copied first: see arrow/slices.py
    # Arrow cannot filter view types, which format 1 stores inside maps.
    ranges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return pa.concat_arrays([array[:0], *(array[start:stop] for start, stop in ranges.tolist())])


def _is_trimmed(array: pa.Array, valid: Mask | None) -> bool:
    """Return whether the buffers of an array without children hold only its valid values."""
    if array.offset or not len(array) or pa.types.is_boolean(array.type):
        return False
    buffers = array.buffers()
    if not (is_text(array.type) or is_bytes(array.type)):
        return valid is None and (buffers[1] is None or buffers[1].size == len(array) * array.type.byte_width)
    offsets = get_value_offsets(array)
    if buffers[1].size != offsets.nbytes or offsets[-1] - offsets[0] != len(buffers[2] or b""):
        return False
    return valid is None or not np.diff(offsets)[~valid].any()


def _compact_chunks(chunks: Sequence[pa.Array], retained_values: Sequence[pa.Array] | None) -> list[pa.Array]:
    """Compact every dictionary field in the chunks of one column."""
    by_field = zip(*map(find_dictionaries, chunks), strict=True)
    compacted = [
        _compact_dictionary_arrays(arrays, retained_values[index] if retained_values else None)
        for index, arrays in enumerate(by_field)
    ]
    return [replace_dictionaries(chunk, iter(arrays)) for chunk, *arrays in zip(chunks, *compacted, strict=True)]


def _compact_dictionary_arrays(arrays: Sequence[pa.DictionaryArray], retained: pa.Array | None) -> list[pa.Array]:
    """Compact the chunks of one dictionary field."""
    import pyarrow.compute as pc  # slow to import

    masks = [_mark_used(array) for array in arrays]
    if (len(arrays) > 1 or retained is not None) and _is_hashable(arrays[0].type.value_type):
        entries = pa.chunked_array([array.dictionary for array in arrays])
        if retained is None:
            retained = entries.filter(_to_boolean_array(np.concatenate(masks)))
        is_retained = to_numpy(pc.is_in(entries, value_set=retained)) | np.concatenate(masks)
        masks = np.split(is_retained, np.cumsum([len(mask) for mask in masks[:-1]], dtype=np.int64))
    compacted = []
    for array, mask in zip(arrays, masks, strict=True):
        indices, dictionary = array.indices, array.dictionary
        if not mask.all():
            indices = from_indices(np.cumsum(mask) - 1).take(indices).cast(indices.type)
            dictionary = dictionary.filter(_to_boolean_array(mask))
        dictionary = _trim_array(dictionary)
        if list_dictionary_types(dictionary.type):
            [dictionary] = _compact_chunks([dictionary], None)
        compacted.append(pa.DictionaryArray.from_arrays(indices, dictionary, ordered=array.type.ordered, safe=False))
    return compacted


def _copy_array(array: pa.Array, previous: pa.Array | None) -> pa.Array:
    """Return a deep copy of `array` that reuses the equal dictionaries of `previous`."""
    array = pa.concat_arrays([array])  # copies all but the dictionaries
    encoded_arrays = list(find_dictionaries(array))
    candidates = [None] * len(encoded_arrays) if previous is None else list(find_dictionaries(previous))
    copies = []
    for encoded, candidate in zip(encoded_arrays, candidates, strict=True):
        if candidate is not None and candidate.dictionary.equals(encoded.dictionary):
            dictionary = candidate.dictionary
        else:
            dictionary = pa.concat_arrays([encoded.dictionary])
        copies.append(
            pa.DictionaryArray.from_arrays(encoded.indices, dictionary, ordered=encoded.type.ordered, safe=False)
        )
    return replace_dictionaries(array, iter(copies))


def find_dictionaries(array: pa.Array) -> Iterator[pa.DictionaryArray]:
    """Yield the dictionary arrays in `array`, in depth-first order."""
    array = getattr(array, "storage", array)
    if pa.types.is_dictionary(array.type):
        yield array
    for child in get_child_arrays(array):
        yield from find_dictionaries(child)


def replace_dictionaries(array: pa.Array, replacements: Iterator[pa.Array]) -> pa.Array:
    """Replace the dictionary arrays in `array`, which must not be a slice, in depth-first order."""
    data_type = array.type
    if not list_dictionary_types(data_type):
        return array
    if isinstance(array, pa.ExtensionArray):
        return pa.ExtensionArray.from_storage(data_type, replace_dictionaries(array.storage, replacements))
    if pa.types.is_dictionary(data_type):
        return next(replacements)
    child_arrays = [replace_dictionaries(child, replacements) for child in get_child_arrays(array)]
    return pa.Array.from_buffers(data_type, len(array), array.buffers()[: data_type.num_buffers], children=child_arrays)


def _mark_used(array: pa.DictionaryArray) -> Mask:
    """Return, for each dictionary entry, whether an index refers to it."""
    used = np.zeros(len(array.dictionary), np.bool_)
    used[to_numpy(array.indices.drop_null())] = True
    return used


def _is_hashable(data_type: pa.DataType) -> bool:
    """Return whether Arrow's `unique` and `is_in` accept `data_type`."""
    is_decimal = pa.types.is_decimal128(data_type) or pa.types.is_decimal256(data_type)
    is_primitive = pa.types.is_primitive(data_type) and data_type not in (pa.float16(), pa.null())
    return is_primitive or is_decimal or is_text(data_type) or is_bytes(data_type)


def _pack_bits(mask: Mask) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def _to_boolean_array(mask: Mask) -> pa.Array:
    """Like `pyarrow.array`, which would import pandas."""
    return pa.Array.from_buffers(pa.bool_(), len(mask), [None, _pack_bits(mask)])
