"""A single-pass reader of ustar, GNU and PAX archives.

Python's tarfile treats a missing or corrupt header as the end of the archive, and parsing a header takes it longer than
the rest of the import of a small member.
"""

import io
import zlib
from collections.abc import Iterator
from typing import IO

from mldpfs.formats.input_file import MAX_RECORD_BYTES, InputFile
from mldpfs.spec.path_encoding import encode_path

_BLOCK_BYTES = 512
_END_BLOCK = bytes(_BLOCK_BYTES)
_ADLER_MODULUS = 65521
_CODECS_BY_MAGIC = {b"\x1f\x8b\x08": "gzip", b"BZh91AY": "bz2", b"\xfd7zXZ": "xz"}

# Values of a header's type flag, one byte each.
_REGULAR_FILE_FLAGS = b"0\x007"
_BODYLESS_FLAGS = b"123456"
_DIRECTORY_FLAG = b"5"
_SPARSE_FLAG = b"S"
_LONG_NAME_FLAG = b"L"
_PAX_FLAGS = b"xX"
_METADATA_FLAGS = _LONG_NAME_FLAG + _PAX_FLAGS + b"gK"


def iter_members(source: InputFile) -> Iterator[tuple[str, bytes | None]]:
    """Yield the name and the content of each member except directories. A link or device has the content None."""
    name = ""
    with source.open() as stored_file:
        prefix = stored_file.read(8)
    codec = next((codec for magic, codec in _CODECS_BY_MAGIC.items() if prefix.startswith(magic)), None)
    with (
        source.wrap_parse_errors(lambda: f"at or after the member {name!r}" if name else "start"),
        source.open_decompressed(codec) as decompressed_file,
    ):
        file = io.BufferedReader(decompressed_file, 1 << 20)  # type: ignore[type-var]
        overrides: dict[bytes, bytes] = {}  # attributes of the next member, from the extended headers before it
        while (header := file.read(_BLOCK_BYTES)) != _END_BLOCK:
            type_flag, size_bytes = _parse_header(header)
            if is_member := type_flag not in _METADATA_FLAGS:
                name = _decode_name(overrides.get(b"path") or _parse_name(header))
                if type_flag in _BODYLESS_FLAGS:
                    size_bytes = 0
                elif b"size" in overrides:
                    size_bytes = _parse_number(overrides[b"size"], 10)
                if type_flag == _SPARSE_FLAG or any(key.startswith(b"GNU.sparse") for key in overrides):
                    cause = "sparse members are not supported: create the archive without `tar --sparse`"
                    raise source.make_parse_error(f"member {name!r}", cause)
                overrides = {}
            if size_bytes > MAX_RECORD_BYTES:
                cause = f"it exceeds the limit of {MAX_RECORD_BYTES >> 30} GiB: import such files from a directory"
                raise source.make_parse_error(f"member {name!r}", cause)
            body = _read_body(file, size_bytes)
            if type_flag == _LONG_NAME_FLAG:
                overrides[b"path"] = body.partition(b"\0")[0]
            elif type_flag in _PAX_FLAGS:
                overrides.update(_parse_pax_records(body))
            elif is_member and type_flag != _DIRECTORY_FLAG and not name.endswith("/"):
                yield name, body if type_flag in _REGULAR_FILE_FLAGS else None
        while padding := file.read(1 << 16):  # reading to the end also verifies a compressed file's checksum
            if padding.strip(b"\0"):
                raise EOFError("data follows the end of the archive; import concatenated archives separately")


def _parse_header(header: bytes) -> tuple[bytes, int]:
    """Verify the checksum of `header`, and return its type flag and the size of its body."""
    if len(header) < _BLOCK_BYTES:
        raise EOFError("the archive has no end marker")
    # The checksum is the sum of the bytes, with spaces in the checksum field. Adler-32's low half computes it in C.
    checksum = zlib.adler32(header[:148] + b" " * 8 + header[156:], 0) & 0xFFFF
    if _parse_number(header[148:156]) % _ADLER_MODULUS != checksum:
        raise EOFError("a header fails its checksum")
    is_binary_size = header[124] > 127  # GNU's encoding for 8 GiB or more
    return header[156:157], int.from_bytes(header[125:136], "big") if is_binary_size else _parse_number(header[124:136])


def _parse_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_prefix else name


def _decode_name(name: bytes) -> str:
    return name.decode() if name.isascii() else encode_path(name.decode(errors="surrogateescape"))


def _parse_number(field: bytes, base: int = 8) -> int:
    digits = field.partition(b"\0")[0].strip() or b"0"
    if len(digits) > 20 or digits.strip(b"0123456789"[:base]):
        raise EOFError(f"a header has the invalid number {field[:20]!r}")
    return int(digits, base)


def _read_body(file: IO[bytes], size_bytes: int) -> bytes:
    """Read a member's content and skip its padding."""
    body, padding_bytes = file.read(size_bytes), -size_bytes % _BLOCK_BYTES
    if len(body) < size_bytes or len(file.read(padding_bytes)) < padding_bytes:
        raise EOFError("the member is truncated")
    return body


def _parse_pax_records(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the key and value of each `LENGTH KEY=VALUE` line. LENGTH counts the whole line and its line feed."""
    offset = 0
    while offset < len(body) and body[offset]:
        space_offset = body.find(b" ", offset)
        end_offset = offset + _parse_number(body[offset:space_offset], 10)
        if not offset < space_offset < end_offset or body[end_offset - 1 : end_offset] != b"\n":
            raise EOFError("an extended header is corrupt")
        key, _, value = body[space_offset + 1 : end_offset - 1].partition(b"=")
        yield key, value
        offset = end_offset
