"""Deterministic serialization of tables as Arrow IPC files, and safe deserialization of untrusted ones."""

import struct

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import Bytes, combine_chunks
from mldpfs.arrow.types import is_number, is_text
from mldpfs.errors import Corrupt

_MAGIC_BYTES = 8
_HEADER_FIELD, _DICTIONARY_DATA_FIELD, _COMPRESSION_FIELD = 2, 1, 3  # field indices in Arrow's Message.fbs


def serialize_table(table: pa.Table) -> Bytes:
    """Return an Arrow IPC file of one batch, whose bytes do not depend on how `table` was chunked or sliced."""
    # Copied first, because IPC pads a slice with the bytes of the adjacent rows.
    arrays = [pa.concat_arrays(column.chunks or [combine_chunks(column)]) for column in table.columns]
    batch = pa.RecordBatch.from_arrays(arrays, schema=table.schema.remove_metadata())
    file = np.empty(_write_ipc(pa.MockOutputStream(), batch), np.uint8)
    _write_ipc(pa.FixedSizeBufferWriter(pa.py_buffer(file)), batch)
    return file


def _write_ipc(sink: pa.NativeFile, batch: pa.RecordBatch) -> int:
    """Write `batch` to `sink` as an IPC file, and return the size in bytes."""
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return int(sink.tell())


def deserialize_table(data: Bytes, trusted: bool = False) -> pa.Table:
    """Return the table in an IPC file, without a copy. Unless it is `trusted`, validate it for memory safety."""
    # Read the embedded stream: the footer could list one batch many times and multiply the memory use.
    stream = pa.py_buffer(data[_MAGIC_BYTES:])
    try:
        if not trusted and any(map(_is_compressed, pa.ipc.MessageReader.open_stream(stream))):
            raise ValueError("it has compressed buffers")
        table = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        table.validate()
        for column in () if trusted else table.columns:
            for chunk in column.chunks:
                _check_offsets(chunk)
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise Corrupt(f"an object of this version is not valid Arrow data: {error}") from error
    return table


def _check_offsets(array: pa.Array) -> None:
    """Validate offsets and dictionary indices, which Arrow follows unchecked. Skip the slow UTF-8 validation."""
    if is_text(array.type):
        array.view(pa.binary() if array.type == pa.string() else pa.large_binary()).validate(full=True)
    elif not is_number(array.type):
        array.validate(full=True)


def _is_compressed(message: pa.ipc.Message) -> bool:
    """Return whether `message` has compressed buffers, by reading its flatbuffer metadata.

    Arrow has no API for this, and would allocate whatever uncompressed size such a buffer declares.
    """
    if message.metadata_version != pa.MetadataVersion.V5:  # earlier versions mark compression elsewhere
        return True
    flatbuffer = memoryview(message.metadata)

    def resolve_offset(offset: int) -> int:
        return offset + int(struct.unpack_from("<I", flatbuffer, offset)[0])

    def find_field(table: int, field_index: int) -> int:
        """Return the offset of the table that a field points to, or 0 if the field is absent."""
        vtable = table - struct.unpack_from("<i", flatbuffer, table)[0]
        size, slot = struct.unpack_from("<H", flatbuffer, vtable)[0], 4 + 2 * field_index
        offset = struct.unpack_from("<H", flatbuffer, vtable + slot)[0] if slot < size else 0
        return resolve_offset(table + offset) if offset else 0

    if message.type == "schema":
        return False
    header = find_field(resolve_offset(0), _HEADER_FIELD)
    batch = header if message.type == "record batch" else find_field(header, _DICTIONARY_DATA_FIELD)
    return bool(find_field(batch, _COMPRESSION_FIELD))
