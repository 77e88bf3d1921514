"""A vectorized codec for the Protocol Buffers wire format. Each parsing step reads one field of every message."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import Bytes, get_value_offsets
from mldpfs.arrow.hashing import Indices

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5  # wire types
BINARY_TYPE = pa.large_binary()
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
_MAX_VARINT_BYTES = 10
_MIN_TAG = 8  # field numbers start at 1
_MIN_VECTORIZED_MESSAGES = 24  # for fewer, a step costs more in NumPy than in Python


def make_tag(field_number: int, wire_type: int = DELIMITED) -> int:
    return field_number << 3 | wire_type


class WireFormatError(ValueError):
    """The message that contains the byte at `offset` is invalid."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class Fields(NamedTuple):
    """Fields of many messages, in byte order. `starts` and `stops` delimit each field's value."""

    message_indices: Indices
    tags: Indices
    starts: Indices
    stops: Indices

    def select(self, selection: np.ndarray) -> "Fields":
        """Return the fields that a boolean mask or an array of indices selects."""
        if selection.dtype == bool and selection.all():
            return self
        return Fields(*(column[selection] for column in self))

    def select_by_number(self, field_number: int) -> "Fields":
        """Return the length-delimited fields with `field_number`."""
        return self.select(self.tags == make_tag(field_number))

    def require_tags(self, *tags: int) -> "Fields":
        """Return `self`. Raise WireFormatError if a field has another tag."""
        is_unexpected = np.logical_and.reduce([self.tags != tag for tag in tags])
        if is_unexpected.any():
            raise WireFormatError(int(self.stops[is_unexpected][0]) - 1)
        return self


def parse_fields(data: Bytes, parents: Fields, message_indices: Indices | None = None) -> Fields:
    """Return the fields inside `parents`. Each gets its parent's entry of `message_indices`, or its parent's index."""
    if message_indices is None:
        message_indices = np.arange(len(parents.starts))
    offsets, ends = parents.starts, parents.stops
    steps: list[Fields] = []
    while (is_active := offsets < ends).any() or not steps:
        if not is_active.all():
            message_indices, offsets, ends = message_indices[is_active], offsets[is_active], ends[is_active]
        if len(offsets) < _MIN_VECTORIZED_MESSAGES:
            steps.append(_parse_fields_sequentially(data, message_indices, offsets, ends))
            break
        tags, tag_stops = _read_varints(data, offsets)
        sizes, starts = _read_varints(data, tag_stops)
        stops = starts + sizes
        if ((wire_types := tags & 7) != DELIMITED).any():
            stops = np.select(
                [wire_types == VARINT, wire_types == FIXED64, wire_types == DELIMITED, wire_types == FIXED32],
                [starts, tag_stops + 8, stops, tag_stops + 4],
                -1,
            )
            starts = np.where(wire_types == DELIMITED, starts, tag_stops)
        if (is_invalid := (stops < starts) | (stops > ends) | (tags < _MIN_TAG)).any():
            raise WireFormatError(int(offsets[is_invalid][0]))
        steps.append(Fields(message_indices, tags, starts, stops))
        offsets = stops
    if len(steps) == 1:
        return steps[0]
    if len({len(step.tags) for step in steps}) == 1:
        return Fields(*(np.stack(columns, 1).ravel() for columns in zip(*steps)))
    fields = Fields(*map(np.concatenate, zip(*steps)))
    return fields.select(np.argsort(fields.stops, kind="stable"))


def _read_varints(data: Bytes, offsets: Indices) -> tuple[Indices, Indices]:
    """Return the value and the end offset of the varint at each of `offsets`."""
    values, stops = data.take(offsets, mode="clip").astype(np.int64), offsets + 1
    active_indices = np.flatnonzero(values > 127)
    values[active_indices] &= 127
    for shift in range(7, 7 * _MAX_VARINT_BYTES, 7):
        if not len(active_indices):
            break
        next_bytes = data.take(stops[active_indices], mode="clip").astype(np.int64)
        values[active_indices] |= (next_bytes & 127) << shift
        stops[active_indices] += 1
        active_indices = active_indices[next_bytes > 127]
    return values, stops


def _parse_fields_sequentially(data: Bytes, message_indices: Indices, offsets: Indices, ends: Indices) -> Fields:
    """Parse all remaining fields of a few messages in Python."""
    buffer, fields = data.data, []

    def read_varint(start: int, end: int) -> tuple[int, int]:
        value = 0
        for offset in range(start, min(end, start + _MAX_VARINT_BYTES)):
            value |= (buffer[offset] & 127) << 7 * (offset - start)
            if buffer[offset] < 128:
                return value, offset + 1
        raise WireFormatError(min(start, end - 1))

    for message_index, offset, end in zip(message_indices.tolist(), offsets.tolist(), ends.tolist()):
        while offset < end:
            tag, start = read_varint(offset, end)
            wire_type = tag & 7
            if wire_type == DELIMITED:
                size, start = read_varint(start, end)
                stop = start + size
            elif wire_type == VARINT:
                stop = read_varint(start, end)[1]
            elif wire_type in _FIXED_SIZES:
                stop = start + _FIXED_SIZES[wire_type]
            else:
                raise WireFormatError(offset)
            if stop > end or not _MIN_TAG <= tag < 1 << 32:
                raise WireFormatError(offset)
            fields.append((message_index, tag, start, stop))
            offset = stop
    return Fields(*np.array(fields, np.int64).reshape(-1, 4).T)


def copy_values(data: Bytes, fields: Fields) -> pa.Array:
    """Return the bytes of each field's value as a binary array."""
    offsets = np.append(np.stack([fields.starts, fields.stops], 1), len(data))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    values_and_gaps = pa.Array.from_buffers(BINARY_TYPE, len(offsets) - 1, buffers)
    return values_and_gaps.take(np.arange(0, len(values_and_gaps), 2))


def decode_varints(data: Bytes) -> tuple[Indices, Indices]:
    """Return the values and the end offsets of concatenated varints."""
    stops = np.flatnonzero(data < 128) + 1
    return _read_varints(data, np.r_[0, stops][:-1])[0], stops


def build_binary_array(offsets: Indices, data: "Bytes | pa.Buffer | None") -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(b"" if data is None else data)]
    return pa.Array.from_buffers(BINARY_TYPE, len(offsets) - 1, buffers)


def encode_varints(numbers: Indices) -> pa.Array:
    """Return the varint of each number as a binary array."""
    values = numbers.astype(np.int64, copy=False).view(np.uint64)
    max_size = max((int(values.max(initial=0)).bit_length() + 6) // 7, 1)
    encoded, is_used = np.empty((len(values), max_size), np.uint8), np.ones((len(values), max_size), bool)
    sizes = np.ones(len(values), np.int64)
    for byte_index in range(max_size):
        encoded[:, byte_index] = values  # the assignment keeps the low byte
        values = values >> np.uint64(7)
        has_more = values > 0
        encoded[:, byte_index] = encoded[:, byte_index] & 127 | has_more.view(np.uint8) << 7
        if byte_index + 1 < max_size:
            is_used[:, byte_index + 1] = has_more
            sizes += has_more
    return build_binary_array(np.cumsum(np.r_[0, sizes]), encoded[is_used])


def concat_bytes(*parts: "pa.Array | bytes") -> pa.Array:
    """Concatenate binary arrays and constants element by element."""
    return pc.binary_join_element_wise(
        *(pa.scalar(part, BINARY_TYPE) if isinstance(part, bytes) else part for part in (*parts, b""))
    )


def encode_delimited(field_number: int, values: pa.Array) -> pa.Array:
    """Encode each of `values` as a length-delimited field. Nulls stay null."""
    return concat_bytes(bytes([make_tag(field_number)]), encode_varints(np.diff(get_value_offsets(values))), values)


def concat_groups(values: pa.Array, group_sizes: Indices) -> pa.Array:
    """Concatenate each group of consecutive `values` into one."""
    return build_binary_array(get_value_offsets(values)[np.cumsum(np.r_[0, group_sizes])], values.buffers()[2])
