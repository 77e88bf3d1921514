"""Looking up the row indices of many keys at once."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks, from_indices, to_numpy
from mldpfs.arrow.cast import cast_lossless
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.types import get_decoded_type, is_bytes
from mldpfs.errors import BadData, InvalidArgument
from mldpfs.table.index.runs import IndexReader, SegmentMatches, make_duplicate_key_error
from mldpfs.table.index.search import SortedValues
from mldpfs.table.storage.table import Table

ABSENT = -1
_MAX_ROWS_PER_SCANNED_KEY = 8  # from one key for this many rows, a scan of the key column beats the index


def get_key_column(table: Table) -> str:
    """Return the name of the key column, or raise InvalidArgument if there is none."""
    if table.manifest.key is None:
        raise InvalidArgument("this operation needs a dataset with a key: publish it with `key=`")
    return table.manifest.key


def cast_keys(table: Table, values: "pa.ChunkedArray | pa.Array") -> pa.ChunkedArray:
    """Return `values` with the type of the key column. Raise BadData for a null or a value that would change."""
    key = get_key_column(table)
    if values.null_count:
        raise BadData(f"the key {key!r} is null in row {pc.index(values.is_null(), True)}: every row needs a key")
    data_type = get_decoded_type(table.manifest.schema.field(key).type)
    return cast_lossless(pa.table({key: values}), pa.schema({key: data_type}))[key]


def encode_keys_as_text(keys: "pa.ChunkedArray | pa.Array") -> "pa.ChunkedArray | pa.Array":
    """Return the bytes of each key's text, so that 7 and "7" match whatever type a later import gives the column."""
    data_type = get_decoded_type(keys.type)
    keys = keys if keys.type == data_type else keys.cast(data_type)
    if not (is_bytes(data_type) or pa.types.is_fixed_size_binary(data_type)):
        keys = keys.cast(pa.large_string())
    return keys.cast(pa.large_binary())


def lookup_row_indices(table: Table, keys: "pa.ChunkedArray | pa.Array") -> Indices:
    """Return the row index of each of `keys`, or `ABSENT`."""
    typed_keys = cast_keys(table, keys)
    if not len(typed_keys) or not table.manifest.row_count:
        return np.full(len(typed_keys), ABSENT)
    if len(typed_keys) * _MAX_ROWS_PER_SCANNED_KEY > table.manifest.row_count:
        stored_keys = table.read(0, table.manifest.row_count, [get_key_column(table)])[0].cast(typed_keys.type)
        if stored_keys[: len(typed_keys)].equals(typed_keys[: len(stored_keys)]):  # as after an append
            return np.concatenate(
                [
                    np.arange(min(len(stored_keys), len(typed_keys))),
                    lookup_row_indices(table, typed_keys[len(stored_keys) :]),
                ]
            )
        if len(stored_keys) < 2**31:
            return find_first_indices(typed_keys, stored_keys)
    order, row_indices = to_numpy(pc.sort_indices(typed_keys)).astype(np.int64), np.empty(len(typed_keys), np.int64)
    row_indices[order] = lookup_sorted_keys(table, combine_chunks(typed_keys.take(from_indices(order))))
    return row_indices


def lookup_sorted_keys(table: Table, sorted_keys: pa.Array) -> Indices:
    """Return the row index of each of `sorted_keys`, or `ABSENT`, from the index alone. They have the key's type."""
    row_indices = np.full(len(sorted_keys), ABSENT)

    def record_matches(matches: SegmentMatches) -> None:
        key_indices = np.flatnonzero(matches.stops > matches.starts)
        row_indices[matches.range_slice][key_indices] = matches.segment.get_row_indices(matches.starts[key_indices])

    points = SortedValues(sorted_keys)
    IndexReader(table.objects, table.manifest.indexes[get_key_column(table)]).search(points, points, record_matches)
    return row_indices


def sort_by_row_index(keys: pa.ChunkedArray, row_indices: Indices, key: str) -> Indices:
    """Return the indices of the `keys` that exist, sorted by `row_indices`. Raise BadData if one occurs twice."""
    order = np.argsort(row_indices, kind="stable")[np.count_nonzero(row_indices == ABSENT) :]
    if len(duplicates := order[1:][np.diff(row_indices[order]) == 0]):
        raise make_duplicate_key_error(key, keys.take(from_indices(duplicates[:1000])).unique())
    return order


def find_first_indices(values: "pa.ChunkedArray | pa.Array", value_set: "pa.ChunkedArray | pa.Array") -> Indices:
    """Return the index at which each of `values` first occurs in `value_set`, or `ABSENT`."""
    indices = combine_chunks(pc.index_in(values, value_set=value_set))
    return np.where(to_numpy(indices.is_valid()), to_numpy(indices), ABSENT).astype(np.int64)
