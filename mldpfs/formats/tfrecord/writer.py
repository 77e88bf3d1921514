"""Serializing rows as Examples, with the same bytes as the deterministic serialization of Protocol Buffers."""

from collections.abc import Iterable
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import get_value_offsets, to_numpy
from mldpfs.arrow.text import flatten_lists, format_cells, to_decoded_array
from mldpfs.arrow.types import is_any_binary, is_list_like
from mldpfs.errors import BadData
from mldpfs.formats.tfrecord.framing import write_records
from mldpfs.formats.tfrecord.protobuf import (
    BINARY_TYPE,
    build_binary_array,
    concat_bytes,
    concat_groups,
    encode_delimited,
    encode_varints,
)

BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3  # field numbers in a Feature
# Field metadata from the TFRecord reader: how the records encoded a null. Without it, a null is a Feature with no list.
NULL_ENCODING_KEY, NULL_AS_ABSENT, NULL_AS_EMPTY = b"tfrecord.null", b"absent", b"empty"
# Field metadata from the TFRecord reader: the name of the feature list that the column came from.
FEATURE_LIST_KEY = b"tfrecord.feature_list"
# Schema metadata from the CSV reader, because CsvExampleGen has its own encoding of a null.
SOURCE_FORMAT_KEY, CSV_FORMAT = b"mldpfs.source_format", b"csv"


def serialize_features(column: "pa.Array | pa.ChunkedArray", field: pa.Field) -> pa.Array:
    """Return a serialized Feature for each cell of `column`."""
    array = to_decoded_array(column)
    if is_list_like(array.type):
        items, counts = flatten_lists(array)
        while pa.types.is_fixed_size_list((items := to_decoded_array(items)).type) and not items.null_count:
            items, counts = items.flatten(), counts * items.type.list_size
        if items.null_count:
            raise BadData(f"a list in {field.name!r} holds a null, which a TFRecord cannot: fill or drop those first")
    else:
        items, counts = array.drop_null(), to_numpy(array.is_valid()).astype(np.int64)
    features = _serialize_lists(items, counts, field.name)
    if not array.null_count or (field.metadata or {}).get(NULL_ENCODING_KEY) == NULL_AS_EMPTY:
        return features
    return pc.if_else(array.is_valid(), features, pa.scalar(b"", BINARY_TYPE))


def _serialize_lists(items: pa.Array, counts: np.ndarray, name: str) -> pa.Array:
    """Return one Feature for each of `counts`, which gives its number of consecutive `items`."""
    if pa.types.is_floating(items.type):
        floats = to_numpy(items.cast(pa.float32(), safe=False))
        if (is_infinite := np.isinf(floats)).any() and not np.isinf(to_numpy(items)[is_infinite]).all():
            raise BadData(f"{name!r} holds numbers beyond float32, which a TFRecord cannot: cast them to text")
        packed_floats = build_binary_array(4 * np.cumsum(np.r_[0, counts]), floats.view(np.uint8))
        return encode_delimited(FLOAT_LIST, _encode_packed_field(packed_floats))
    if pa.types.is_integer(items.type) or items.type == pa.bool_():
        if items.type == pa.uint64() and (pc.max(items).as_py() or 0) >= 2**63:
            raise BadData(f"{name!r} holds integers beyond 2^63, which a TFRecord cannot: cast them to text")
        packed_integers = concat_groups(encode_varints(to_numpy(items.cast(pa.int64()))), counts)
        return encode_delimited(INT64_LIST, _encode_packed_field(packed_integers))
    values = (items if is_any_binary(items.type) else format_cells(items)).cast(BINARY_TYPE)
    return encode_delimited(BYTES_LIST, concat_groups(encode_delimited(1, values), counts))


def serialize_examples(table: pa.Table, schema: pa.Schema | None = None) -> pa.Array:
    """Return an Example for each row, or a SequenceExample if a column has lists of lists.

    `schema` supplies the field metadata, if `table` lacks it.
    """
    context, feature_lists = {}, {}
    for name, column in zip(table.column_names, table.columns):
        field, array = (schema or table.schema).field(name), to_decoded_array(column)
        metadata = field.metadata or {}
        if _is_feature_list(array.type):
            steps, step_counts = flatten_lists(array)
            name = metadata.get(FEATURE_LIST_KEY, name.encode()).decode()
            values = concat_groups(encode_delimited(1, serialize_features(steps, field)), step_counts)
            feature_lists[name] = _encode_map_entries(name, values, array.is_valid())
        else:
            is_present = array.is_valid() if metadata.get(NULL_ENCODING_KEY) == NULL_AS_ABSENT else None
            context[name] = _encode_map_entries(name, serialize_features(array, field), is_present)
    maps = {1: context, 2: feature_lists}
    return concat_bytes(
        *(encode_delimited(number, _encode_map(entries)) for number, entries in maps.items() if entries)
    )


def write_tfrecord(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write each row as a record."""
    for table in tables:
        write_records(file, serialize_examples(table, schema).to_pylist())


def _is_feature_list(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a variable-length list of lists. A fixed-size one is a flattened tensor."""
    if pa.types.is_fixed_size_list(data_type) or pa.types.is_map(data_type):
        return False
    return is_list_like(data_type) and is_list_like(data_type.value_type)


def _encode_packed_field(packed_numbers: pa.Array) -> pa.Array:
    """Encode each value as field 1. An empty packed field is omitted."""
    is_non_empty = np.diff(get_value_offsets(packed_numbers)) > 0
    fields = encode_delimited(1, packed_numbers)
    return fields if is_non_empty.all() else pc.if_else(is_non_empty, fields, packed_numbers)


def _encode_map_entries(name: str, values: pa.Array, is_present: pa.Array | None) -> pa.Array:
    """Return the map entry with the key `name` for each row, or no bytes where `is_present` is false."""
    key = encode_delimited(1, pa.array([name.encode()], BINARY_TYPE))[0].as_py()
    entries = encode_delimited(1, concat_bytes(key, encode_delimited(2, values)))
    return entries if is_present is None else pc.if_else(is_present, entries, pa.scalar(b"", BINARY_TYPE))


def _encode_map(entries: dict[str, pa.Array]) -> pa.Array:
    # Python's protobuf, which TFX hashes with, puts a key after the longer keys that begin with it.
    return concat_bytes(*(entries[name] for name in sorted(entries, key=lambda name: name.encode() + b"\xff")))
