"""TFRecord framing: each record is its length, the length's checksum, its data, and the data's checksum."""

import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import IO, NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from mldpfs.arrow.hashing import Indices
from mldpfs.formats.base_reader import CHUNK_BYTES, compute_chunk_scale
from mldpfs.formats.input_file import MAX_RECORD_BYTES, InputFile

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_GZIP_AND_ZLIB_PREFIXES = (b"\x1f\x8b", b"\x78\x9c", b"\x78\x01", b"\x78\xda", b"\x78\x5e")


class RecordChunk(NamedTuple):
    """Consecutive records, each as a byte range of `data`."""

    data: bytes
    starts: Indices
    stops: Indices
    first_record_index: int  # in the file


def _compute_masked_crc(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(1 << 14)
def _encode_header(length: int) -> bytes:
    return _HEADER.pack(length, _compute_masked_crc(length.to_bytes(8, "little")))


def is_tfrecord_prefix(prefix: bytes) -> bool:
    """Return whether `prefix` starts with a valid record header."""
    return prefix[: _HEADER.size] == _encode_header(int.from_bytes(prefix[:8], "little"))


def read_records(source: InputFile, get_column_count: Callable[[], int] = lambda: 0) -> Iterator[RecordChunk]:
    """Yield the records with verified checksums. The chunk size grows with `get_column_count()`."""
    with source.open() as file:
        prefix = file.read(_HEADER.size)
    # TensorFlow's writers compress without changing the file name.
    codec = "gzip" if prefix.startswith(_GZIP_AND_ZLIB_PREFIXES) and not is_tfrecord_prefix(prefix) else None
    record_count = file_offset = missing_bytes = 0
    data = b""
    with source.wrap_parse_errors(lambda: f"after record {record_count:,}"), source.open_decompressed(codec) as file:
        while block := file.read(max(CHUNK_BYTES * compute_chunk_scale(get_column_count()), missing_bytes)):
            data += block
            byte_ranges: list[tuple[int, int]] = []
            offset, cause = 0, ""
            while (start := offset + _HEADER.size) <= len(data):
                length = _HEADER.unpack_from(data, offset)[0]
                stop = start + length
                missing_bytes = stop + _CHECKSUM.size - len(data)
                if data[offset:start] != _encode_header(length):
                    cause = "its length fails its checksum: the file is corrupt, or not a TFRecord file"
                elif length > MAX_RECORD_BYTES:
                    cause = f"the record exceeds the limit of {MAX_RECORD_BYTES >> 30} GiB"
                elif missing_bytes > 0:
                    break
                elif _CHECKSUM.unpack_from(data, stop)[0] != _compute_masked_crc(data[start:stop]):
                    cause = "it fails its checksum: the file is corrupt"
                if cause:
                    location = f"record {record_count + len(byte_ranges) + 1:,} at byte {file_offset + offset:,}"
                    raise source.make_parse_error(location, cause)
                byte_ranges.append((start, stop))
                offset = stop + _CHECKSUM.size
            if byte_ranges:
                starts, stops = np.array(byte_ranges).T
                yield RecordChunk(data, starts, stops, record_count)
            record_count += len(byte_ranges)
            file_offset += offset
            data = data[offset:]
    if data:
        raise source.make_parse_error(f"record {record_count + 1:,} at byte {file_offset:,}", "the file is truncated")


def write_records(file: IO[bytes], records: list[bytes]) -> None:
    """Write each record with its header and checksum."""
    file.write(
        b"".join(
            _encode_header(len(record)) + record + _CHECKSUM.pack(_compute_masked_crc(record)) for record in records
        )
    )
