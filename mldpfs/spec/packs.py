"""Packs: objects of concatenated large cells. A row stores its cell's digest and extents in place of the bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from blake3 import blake3
from numpy.typing import NDArray

from mldpfs.arrow.arrays import BytesLike, get_value_offsets, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.errors import Corrupt
from mldpfs.spec.objects import MAX_OBJECT_BYTES, ObjectId, compute_checksum

CHUNK_BYTES = 128 << 10  # the smallest independently verifiable range; also the kernel's readahead size
DIGEST_BYTES = 16
LINK_PREFIX = "link:"  # marks a pack name as an external file, whose size, version and URL follow
LINK_EXTENT_BYTES = 8 << 20

EXTENT_TYPE = pa.struct(
    [
        ("pack", pa.dictionary(pa.int32(), pa.string())),
        ("offset", pa.int64()),
        ("length", pa.int64()),
        ("checksums", pa.binary()),
    ]
)
CELL_TYPE = pa.struct([("digest", pa.binary(DIGEST_BYTES)), ("extents", pa.list_(EXTENT_TYPE))])


class Extent(NamedTuple):
    """A byte range of a pack."""

    pack: str  # an object id, or a link
    offset: int
    length: int
    checksums: bytes  # 8 little-endian bytes for each chunk, counted from the extent's start


class Cell(NamedTuple):
    """One value of a packed column: the concatenation of its extents."""

    digest: bytes
    extents: Sequence[Extent]  # none for an empty cell


def is_link(pack: str) -> bool:
    """Return whether the pack name refers to an external file."""
    return pack.startswith(LINK_PREFIX)


def compute_cell_digest(data: BytesLike) -> bytes:
    """Return the truncated BLAKE3 that identifies a cell's contents."""
    return blake3(memoryview(data)).digest(DIGEST_BYTES)  # type: ignore[arg-type]


def compute_chunk_checksums(data: BytesLike) -> bytes:
    """Return the concatenated checksums of each `CHUNK_BYTES` of `data`."""
    view = memoryview(data)  # type: ignore[arg-type]
    if 0 < len(view) <= CHUNK_BYTES:
        return compute_checksum(view).to_bytes(8, "little")
    return b"".join(
        [
            compute_checksum(view[offset : offset + CHUNK_BYTES]).to_bytes(8, "little")
            for offset in range(0, len(view), CHUNK_BYTES)
        ]
    )


def build_cell_array(cells: Sequence[Cell | None]) -> pa.Array:
    return pa.array(cells, CELL_TYPE)


def assemble_cells(digests: Sequence[bytes], extent_counts: NDArray[Any], extent_columns: Sequence[Any]) -> pa.Array:
    """Build a cell array from each cell's digest and extent count, and one column for each extent field."""
    offsets = np.concatenate([[0], np.cumsum(extent_counts)]).astype(np.int32)
    lists = pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(extent_columns, fields=list(EXTENT_TYPE)))
    return pa.StructArray.from_arrays([pa.array(digests, pa.binary(DIGEST_BYTES)), lists], fields=list(CELL_TYPE))


def drop_unused_packs(cells: pa.Array) -> pa.Array:
    """Return equal cells whose dictionary lists only the packs that they use, in order of first use."""
    lists = cells.field("extents")
    packs, *other_fields = lists.flatten().flatten()
    used = packs.indices.dictionary_encode()
    packs = pa.DictionaryArray.from_arrays(used.indices, packs.dictionary.take(used.dictionary))
    extents = pa.StructArray.from_arrays([packs, *other_fields], fields=list(EXTENT_TYPE))
    offsets = get_value_offsets(lists)
    lists = pa.ListArray.from_arrays(offsets - offsets[0], extents)
    return pa.StructArray.from_arrays([cells.field("digest"), lists], fields=list(CELL_TYPE), mask=cells.is_null())


class ExtentArrays:
    """The extents of a cell array, as flat arrays. Row r has the extents `row_starts[r]` to `row_starts[r + 1]`."""

    def __init__(self, cells: pa.Array) -> None:
        lists = cells.field("extents")
        offsets = get_value_offsets(lists)
        flat = lists.values.slice(offsets[0], offsets[-1] - offsets[0])
        self.row_starts: Indices = (offsets - offsets[0]).astype(np.int64)
        self.pack_indices: Indices = to_numpy(flat.field("pack").indices)
        self.offsets: Indices = to_numpy(flat.field("offset"))
        self.lengths: Indices = to_numpy(flat.field("length"))
        if self.lengths.view(np.uint64).max(initial=0) > MAX_OBJECT_BYTES:
            raise Corrupt(f"an extent's length is not between 0 and {MAX_OBJECT_BYTES:,}: this version is malformed")
        self.checksums: pa.Array = flat.field("checksums")
        self._pack_names = flat.field("pack").dictionary

    def get_pack_name(self, pack_index: int) -> str:
        return str(self._pack_names[pack_index].as_py())

    def get_extent(self, index: int) -> Extent:
        name = self.get_pack_name(int(self.pack_indices[index]))
        return Extent(name, int(self.offsets[index]), int(self.lengths[index]), self.checksums[index].as_py())

    def list_row_extents(self, row_index: int) -> list[Extent]:
        return [self.get_extent(index) for index in range(self.row_starts[row_index], self.row_starts[row_index + 1])]

    def list_pack_ids(self) -> list[ObjectId]:
        """Return the ids of the referenced packs. Links are omitted, so gc and erase never touch an external file."""
        names = map(self.get_pack_name, np.unique(self.pack_indices).tolist())
        return [ObjectId.parse(name) for name in names if not is_link(name)]

    def find_linked_extents(self) -> Indices:
        """Return the indices of the extents that are in external files."""
        link_indices = [index for index in np.unique(self.pack_indices).tolist() if is_link(self.get_pack_name(index))]
        return np.flatnonzero(np.isin(self.pack_indices, link_indices))

    def compute_cell_sizes(self) -> Indices:
        """Return the size of each cell in bytes."""
        return np.diff(np.concatenate([[0], np.cumsum(self.lengths)])[self.row_starts])
