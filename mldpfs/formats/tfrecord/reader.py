"""Reading TFRecord files of Examples and SequenceExamples.

Each feature is parsed as a list. It becomes a scalar or a fixed-size list if every record allows that.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import Bytes, as_bytes, combine_chunks, get_value_offsets, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.text import flatten_lists, get_value_bytes
from mldpfs.arrow.types import is_list_like
from mldpfs.errors import BadData
from mldpfs.formats.base_reader import FormatReader, check_column_names
from mldpfs.formats.input_file import InputFile
from mldpfs.formats.tfrecord.framing import RecordChunk, read_records
from mldpfs.formats.tfrecord.protobuf import (
    DELIMITED,
    FIXED32,
    VARINT,
    Fields,
    WireFormatError,
    copy_values,
    decode_varints,
    make_tag,
    parse_fields,
)
from mldpfs.formats.tfrecord.writer import (
    BYTES_LIST,
    FEATURE_LIST_KEY,
    FLOAT_LIST,
    INT64_LIST,
    NULL_AS_ABSENT,
    NULL_AS_EMPTY,
    NULL_ENCODING_KEY,
)
from mldpfs.runtime.pools import map_with_prefetch

_ITEM_TYPES = {BYTES_LIST: pa.binary(), FLOAT_LIST: pa.float32(), INT64_LIST: pa.int64()}
_UNPACKED_WIRE_TYPES = {BYTES_LIST: DELIMITED, FLOAT_LIST: FIXED32, INT64_LIST: VARINT}
_TAG_1, _TAG_2 = make_tag(1), make_tag(2)
_FEATURE_LIST_PREFIX = "\0"  # distinguishes a feature list from a context feature with the same name
_PLACEHOLDER_COLUMN = "\0\0"  # keeps the row count of records without features
_CONTROL_CHARACTER_PATTERN = r"[\x00-\x08\x0e-\x1a]"
_MAX_PENDING_CHUNKS = 2

_CHUNK_NAMES = None  # the key in `type_observations` of each chunk's set of feature names
# A feature's observations are its list type, a _SizeRange for each chunk, NULL_AS_ABSENT, and these:
_NO_LIST = None
_NOT_TEXT = "binary"


class _SizeRange(NamedTuple):
    min_size: int
    max_size: int


class _ParsedFeature(NamedTuple):
    lists: pa.Array
    observations: set[object]


class TfRecordReader(FormatReader):
    """Reads TFRecord files without TensorFlow."""

    has_partition_columns = False  # an added feature would change TFX's hash

    def parse_file(self, source: InputFile) -> Iterator[pa.Table]:
        chunks = read_records(source, lambda: len(self.type_observations))
        for row_count, features in map_with_prefetch(
            "blocks", partial(_parse_chunk, source), chunks, _MAX_PENDING_CHUNKS
        ):
            for name, feature in features.items():
                for observation in feature.observations:
                    self.record_observation(name, observation, str(source))
            self.record_observation(_CHUNK_NAMES, frozenset(features))
            columns = {name: feature.lists for name, feature in features.items()}
            yield pa.table(columns or {_PLACEHOLDER_COLUMN: pa.nulls(row_count)})

    def infer_fields(self) -> list[pa.Field]:
        names = self.type_observations.keys() - {_CHUNK_NAMES}
        return [self._infer_field(name) for name in sorted(names, key=lambda name: name.lstrip(_FEATURE_LIST_PREFIX))]

    def cast_table(self, table: pa.Table, schema: pa.Schema, source: InputFile, first_row_index: int) -> pa.Table:
        table = table.rename_columns(list(map(self._get_column_name, table.column_names)))
        return super().cast_table(table, schema, source, first_row_index)

    def convert_column(self, column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
        if pa.types.is_null(field.type):
            return pa.chunked_array([pa.nulls(len(column))])
        if not is_list_like(field.type):
            items, counts = flatten_lists(combine_chunks(column))
            if counts.max(initial=0) > 1:
                raise BadData(f"the feature {field.name!r} has several values in one record")
            if not counts.all():
                items = items.take(pa.array(counts.cumsum() - 1, mask=counts == 0))
            column = pa.chunked_array([items])
        return column.cast(field.type) if "binary" in str(column.type) else super().convert_column(column, field)

    def _get_column_name(self, name: str) -> str:
        """Return the column name of a feature. A feature list gets `_steps` if a context feature has its name."""
        bare_name = name.removeprefix(_FEATURE_LIST_PREFIX)
        return f"{bare_name}_steps" if bare_name != name and bare_name in self.type_observations else bare_name

    def _infer_item_type(self, name: str) -> pa.DataType:
        observations = self.type_observations[name]
        list_types = [list_type for list_type in _ITEM_TYPES if list_type in observations]
        if len(list_types) > 1:
            first, second = (f"{_ITEM_TYPES[key]} values in {observations[key]}" for key in list_types[:2])
            column_name = self._get_column_name(name)
            raise BadData(f"the feature {column_name!r} has {first} and {second}: a column must have one type")
        if not list_types:
            return pa.null()
        is_text = list_types == [BYTES_LIST] and _NOT_TEXT not in observations
        return pa.string() if is_text else _ITEM_TYPES[list_types[0]]

    def _infer_field(self, name: str) -> pa.Field:
        """Return the field of a feature, with the metadata that the writer needs to reproduce the records."""
        observations, data_type = self.type_observations[name], self._infer_item_type(name)
        if name.startswith(_FEATURE_LIST_PREFIX):
            metadata = {FEATURE_LIST_KEY: name.removeprefix(_FEATURE_LIST_PREFIX)}
            return pa.field(self._get_column_name(name), pa.list_(pa.list_(data_type)), metadata=metadata)
        sizes = {size for observation in observations if isinstance(observation, _SizeRange) for size in observation}
        null_encodings: set[bytes | None] = {NULL_AS_ABSENT, _NO_LIST} & observations.keys()
        if any(name not in names for names in self.type_observations[_CHUNK_NAMES]):
            null_encodings.add(NULL_AS_ABSENT)
        if max(sizes, default=0) > 1 or (0 in sizes and null_encodings):
            has_fixed_size = len(sizes) == 1 and not null_encodings and 0 not in sizes
            data_type = pa.list_(data_type, sizes.pop() if has_fixed_size else -1)
        elif 0 in sizes:
            null_encodings.add(NULL_AS_EMPTY)
        null_encoding = null_encodings.pop() if len(null_encodings) == 1 else None
        return pa.field(name, data_type, metadata={NULL_ENCODING_KEY: null_encoding} if null_encoding else None)


def _parse_chunk(source: InputFile, chunk: RecordChunk) -> tuple[int, dict[str, _ParsedFeature]]:
    """Return the record count and the features of `chunk`."""
    try:
        return len(chunk.starts), dict(_iter_features(source, chunk))
    except WireFormatError as error:
        record_number = chunk.first_record_index + chunk.starts.searchsorted(error.offset, "right")
        raise source.make_parse_error(f"record {record_number:,}", "not an Example or SequenceExample") from None


def _iter_features(source: InputFile, chunk: RecordChunk) -> Iterator[tuple[str, _ParsedFeature]]:
    """Yield each context feature and feature list, with a null for each record that lacks it."""
    data, row_count = as_bytes(chunk.data), len(chunk.starts)
    records = Fields(chunk.starts, chunk.starts, chunk.starts, chunk.stops)  # only the byte ranges are used
    maps = parse_fields(data, records).require_tags(_TAG_1, _TAG_2)
    for field_number, prefix in ((1, ""), (2, _FEATURE_LIST_PREFIX)):
        for name, row_indices, values in _iter_map_entries(source, data, maps.select_by_number(field_number)):
            if prefix:
                steps = parse_fields(data, values).require_tags(_TAG_1)
                step_lists, observations = _parse_feature(source, name, data, steps)
                lists = _build_lists(step_lists, np.bincount(steps.message_indices, minlength=len(row_indices)))
            else:
                lists, observations = _parse_feature(source, name, data, values)
            if len(row_indices) < row_count:
                list_indices = np.full(row_count, -1)
                list_indices[row_indices] = np.arange(len(row_indices))
                lists = lists.take(pa.array(list_indices, mask=list_indices < 0))
                observations.add(NULL_AS_ABSENT)
            yield prefix + name, _ParsedFeature(lists, observations)


def _iter_map_entries(source: InputFile, data: Bytes, maps: Fields) -> Iterator[tuple[str, Indices, Fields]]:
    """Yield each key of `maps`, the indices of the rows that have it, and its value in each of them."""
    entries = parse_fields(data, maps, maps.message_indices).require_tags(_TAG_1)
    entry_fields = parse_fields(data, entries).require_tags(_TAG_1, _TAG_2)
    keys, values = (_align_to_parents(entry_fields.select_by_number(number), entries) for number in (1, 2))
    encoded_keys = copy_values(data, keys).dictionary_encode()
    try:
        names = encoded_keys.dictionary.cast(pa.string()).to_pylist()
    except pa.ArrowInvalid:
        raise WireFormatError(int(keys.starts[0])) from None
    check_column_names(source, "features", names)
    codes = to_numpy(encoded_keys.indices).astype(np.int16)  # NumPy uses a radix sort for 16 bits
    for name, entry_indices in zip(names, np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum())):
        row_indices = entries.message_indices[entry_indices]
        is_last = np.append(row_indices[1:] != row_indices[:-1], True)  # the last entry with a key wins
        yield name, row_indices[is_last], values.select(entry_indices[is_last])


def _align_to_parents(fields: Fields, parents: Fields) -> Fields:
    """Return exactly one of `fields` for each parent. A parent without one gets an empty field with the tag 0."""
    parent_indices = np.arange(len(parents.starts))
    if np.array_equal(fields.message_indices, parent_indices):
        return fields
    if (is_repeated := fields.message_indices[1:] == fields.message_indices[:-1]).any():
        raise WireFormatError(int(fields.starts[1:][is_repeated][0]))
    aligned = Fields(parent_indices, np.zeros_like(parents.starts), parents.starts.copy(), parents.starts.copy())
    for column, values in zip(aligned[1:], fields[1:]):
        column[fields.message_indices] = values
    return aligned


def _parse_feature(source: InputFile, name: str, data: Bytes, features: Fields) -> _ParsedFeature:
    """Parse Feature messages into one list each. A Feature with no list gives a null."""
    lists = _align_to_parents(parse_fields(data, features).require_tags(*map(make_tag, _ITEM_TYPES)), features)
    is_null = lists.tags == 0
    list_types = [tag >> 3 for tag in np.unique(lists.tags[~is_null]).tolist()]
    if len(list_types) > 1:
        type_names = " and ".join(str(_ITEM_TYPES[list_type]) for list_type in list_types)
        raise source.make_parse_error(f"feature {name!r}", f"it has both {type_names} values")
    observations: set[object] = {_NO_LIST} if is_null.any() else set()
    if not list_types:
        return _ParsedFeature(pa.nulls(len(is_null), pa.list_(pa.null())), observations)
    [list_type] = list_types
    items, counts = _parse_items(data, list_type, parse_fields(data, lists), len(is_null))
    observations |= {list_type, _SizeRange(int(counts[~is_null].min()), int(counts.max()))}
    if list_type == BYTES_LIST and not _is_printable_text(items):
        observations.add(_NOT_TEXT)
    return _ParsedFeature(_build_lists(items, counts, is_null), observations)


def _parse_items(data: Bytes, list_type: int, fields: Fields, list_count: int) -> tuple[pa.Array, Indices]:
    """Return the items of all lists, and the count in each.

    Numbers are packed or one per field. In both cases the concatenated field values are the packed encoding.
    """
    fields.require_tags(_TAG_1, make_tag(1, _UNPACKED_WIRE_TYPES[list_type]))
    field_values = copy_values(data, fields)
    if list_type == BYTES_LIST:
        return field_values.cast(pa.binary()), np.bincount(fields.message_indices, minlength=list_count)
    packed, sizes = as_bytes(get_value_bytes(field_values)), fields.stops - fields.starts
    is_truncated = sizes % 4 > 0 if list_type == FLOAT_LIST else (sizes > 0) & (data[fields.stops - 1] > 127)
    if is_truncated.any():
        raise WireFormatError(int(fields.starts[is_truncated][0]))
    if list_type == FLOAT_LIST:
        numbers, counts = packed.view("<f4"), sizes // 4
    else:
        numbers, stops = decode_varints(packed)
        counts = np.diff(stops.searchsorted(get_value_offsets(field_values), "right"))
    return pa.array(numbers), np.bincount(fields.message_indices, counts, list_count).astype(np.int64)


def _build_lists(items: pa.Array, counts: Indices, is_null: np.ndarray | None = None) -> pa.Array:
    mask = pa.array(is_null) if is_null is not None and is_null.any() else None
    return pa.ListArray.from_arrays(np.cumsum(np.r_[0, counts], dtype=np.int32), items, mask=mask)


def _is_printable_text(values: pa.Array) -> bool:
    """Return whether all `values` are UTF-8 without control characters."""
    try:
        return not pc.any(pc.match_substring_regex(values.cast(pa.string()), _CONTROL_CHARACTER_PATTERN)).as_py()
    except pa.ArrowInvalid:
        return False
