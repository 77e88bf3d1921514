"""Access to one binary cell or file: its size, media type and byte ranges."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import Bytes, as_bytes, combine_chunks
from mldpfs.errors import InvalidArgument, NotFound
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.server.http.responses import BINARY_MEDIA_TYPE
from mldpfs.spec.objects import compute_digest
from mldpfs.spec.packs import ExtentArrays
from mldpfs.table.query.view import View
from mldpfs.table.storage.pack_reader import read_extent

# Only formats that cannot contain a script. SVG, HTML, PDF and all others are sent as downloads.
IMAGE_SIGNATURES = {
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/avif": rb"....ftypavif",
    "image/bmp": rb"BM....\0\0\0\0",
}
_SIGNATURE_BYTES = 12
_PREFETCH_EXTENT_COUNT = 4


def get_binary_values(values: pa.Array) -> pa.Array | None:
    """Return `values` if it is binary, or its struct field `bytes` (Hugging Face's images). Otherwise return None."""
    if pa.types.is_struct(values.type) and (field_index := values.type.get_field_index("bytes")) >= 0:
        values = values.flatten()[field_index]
    return values if pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type) else None


class BinaryCell:
    """A non-null binary value in a view, stored either inline or as extents of packs."""

    def __init__(self, view: View, row_index: int, column: str) -> None:
        view.check_columns([column])
        table = view.table
        if not (0 <= row_index < table.manifest.row_count and view.contains_row(row_index)):
            raise NotFound(f"there is no row at position {row_index}: use one of the `positions` in a page of rows")
        is_packed = column in table.manifest.packed_columns
        stored_values = combine_chunks(table.take(np.array([row_index]), [column])[0])
        values = stored_values if is_packed else get_binary_values(stored_values)
        if values is None:
            raise InvalidArgument(f"the column {column!r} is not binary: request it from /rows")
        if values.null_count:
            raise NotFound(f"the column {column!r} is null at position {row_index}")
        self._objects = table.objects
        self._extents = ExtentArrays(stored_values).list_row_extents(0) if is_packed else []
        self._inline_bytes = as_bytes(b"" if is_packed else values[0].as_py())
        self.size_bytes = len(self._inline_bytes) + sum(extent.length for extent in self._extents)
        self.etag = compute_digest(repr(self._extents).encode() + self._inline_bytes.tobytes())[:32]

    def infer_media_type(self) -> str:
        """Return the image type that the first bytes indicate, or the generic binary type."""
        prefix = b"".join(chunk.tobytes() for chunk in self.read_range(0, _SIGNATURE_BYTES))
        for media_type, signature in IMAGE_SIGNATURES.items():
            if re.match(signature, prefix, re.DOTALL):
                return media_type
        return BINARY_MEDIA_TYPE

    def read_range(self, start: int, stop: int) -> Iterator[Bytes]:
        """Return the bytes from `start` to `stop`, as one chunk per extent."""
        if not self._extents:
            return iter([self._inline_bytes[start:stop]])
        reads = []
        offset = 0
        for extent in self._extents:
            if start < offset + extent.length and offset < stop:
                reads.append((extent, max(start - offset, 0), stop - offset))
            offset += extent.length
        return map_with_prefetch(
            "objects", lambda read: read_extent(self._objects, *read), reads, _PREFETCH_EXTENT_COUNT
        )
