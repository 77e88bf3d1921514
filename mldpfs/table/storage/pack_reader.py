"""Reading cells from packs: a whole pack if most of it is needed, and otherwise verified byte ranges."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import Bytes, as_bytes, compute_offsets
from mldpfs.arrow.hashing import Indices
from mldpfs.cache.disk import derive_cache_key
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt
from mldpfs.runtime.memory import join_buffers, join_mappings
from mldpfs.runtime.pools import map_all, map_with_prefetch
from mldpfs.spec.objects import ObjectId, make_corrupt_object_error
from mldpfs.spec.packs import CHUNK_BYTES, Extent, ExtentArrays, compute_chunk_checksums, is_link
from mldpfs.spec.redaction import PackRedacted
from mldpfs.table.storage.link_reader import read_linked_range

Cells = list[memoryview | None]

_MIN_WHOLE_PACK_FRACTION = 0.5
_MAX_GAP_FRACTION = 0.2  # coalescing byte ranges may add this fraction to the bytes fetched


def read_cells(objects: ObjectReader, cells: pa.Array, whole_packs: bool = False) -> Cells:
    """Return read-only views of the bytes of `cells`. A cell is copied only if its extents cannot be mapped."""
    extents = ExtentArrays(cells)
    by_pack = np.argsort(extents.pack_indices, kind="stable")
    pack_groups = np.split(by_pack, np.flatnonzero(np.diff(extents.pack_indices[by_pack])) + 1) if len(by_pack) else []
    views = np.empty(len(by_pack), object)
    for extent_indices, pack_views in zip(
        pack_groups,
        map_all(
            "objects",
            lambda extent_indices: _read_from_pack(objects, extents, extent_indices, whole_packs),
            pack_groups,
        ),
        strict=True,
    ):
        views[extent_indices] = np.fromiter(pack_views, object, len(pack_views))
    extent_views: list[memoryview] = views.tolist()
    cell_views: Cells = [
        extent_views[first] if end == first + 1 else _join_extents(extent_views[first:end])
        for first, end in pairwise(extents.row_starts.tolist())
    ]
    if cells.null_count:
        return [
            cell if is_valid else None for cell, is_valid in zip(cell_views, cells.is_valid().to_pylist(), strict=True)
        ]
    return cell_views


def _join_extents(views: list[memoryview]) -> memoryview:
    """Return the concatenation of `views`, without a copy if they are whole pages of mapped packs."""
    if not views:
        return memoryview(b"")
    mapped = join_mappings(views)
    return memoryview(join_buffers(views)) if mapped is None else mapped.data


def stream_cell(objects: ObjectReader, extents: Sequence[Extent]) -> Iterator[Bytes]:
    """Yield the bytes of a cell of any size, one extent at a time."""
    return map_with_prefetch(
        "objects", lambda extent: read_extent(objects, extent, 0, extent.length, whole=True), extents
    )


def read_extent(objects: ObjectReader, extent: Extent, start: int, stop: int, whole: bool = False) -> Bytes:
    """Return the verified bytes `start` to `stop` of `extent`.

    Without `whole`, only the chunks around them are fetched.
    """
    stop = min(stop, extent.length)
    if start >= stop:
        return as_bytes(b"")
    low, high = start // CHUNK_BYTES * CHUNK_BYTES, min(-(-stop // CHUNK_BYTES) * CHUNK_BYTES, extent.length)
    if is_link(extent.pack):
        return read_linked_range(objects, extent, low, high, whole)[start - low : stop - low]
    pack = ObjectId.parse(extent.pack)
    _check_bounds(pack, extent.offset, extent.offset + extent.length)
    if whole or objects.is_cached(pack):
        with suppress(PackRedacted):
            return objects.read(pack)[extent.offset + start : extent.offset + stop]

    def verify(data: Bytes) -> Bytes:
        if compute_chunk_checksums(data) != extent.checksums[low // CHUNK_BYTES * 8 : -(-high // CHUNK_BYTES) * 8]:
            raise make_corrupt_object_error(pack)
        return data

    def download() -> Bytes:
        return objects.read_range(pack, extent.offset + low, extent.offset + high, verify)

    key = derive_cache_key("range", pack.digest, objects.store.url, extent.offset + low, extent.offset + high)
    return (download() if _is_pack_local(objects, pack) else objects.read_cached(key, download))[
        start - low : stop - low
    ]


def read_extents(
    objects: ObjectReader, pack: ObjectId, offsets: Indices, lengths: Indices, checksums: Sequence[bytes]
) -> Bytes:
    """Fetch byte ranges of `pack`, verify each against its chunk `checksums`, and return them concatenated."""
    output_offsets = compute_offsets(lengths)
    output = np.empty(output_offsets[-1], np.uint8)

    def read(extent_indices: Indices) -> None:
        start = int(offsets[extent_indices[0]])

        def verify_and_copy(data: Bytes) -> None:
            for index in extent_indices.tolist():
                extent_bytes = data[offsets[index] - start :][: lengths[index]]
                if compute_chunk_checksums(extent_bytes) != checksums[index]:
                    raise make_corrupt_object_error(pack)
                output[output_offsets[index] : output_offsets[index + 1]] = extent_bytes

        objects.read_range(pack, start, int((offsets[extent_indices] + lengths[extent_indices]).max()), verify_and_copy)

    map_all("requests", read, _coalesce_ranges(offsets, lengths))
    return as_bytes(output)


def _coalesce_ranges(offsets: Indices, lengths: Indices) -> list[Indices]:
    """Group the indices of byte ranges into requests, bridging the smallest gaps first."""
    order = np.argsort(offsets, kind="stable")
    gaps = np.maximum(offsets[order][1:] - (offsets + lengths)[order][:-1], 0)
    smallest_first = np.argsort(gaps, kind="stable")
    too_wide = smallest_first[np.cumsum(gaps[smallest_first]) > _MAX_GAP_FRACTION * lengths.sum()]
    return np.split(order, np.sort(too_wide) + 1)


def _read_from_pack(
    objects: ObjectReader, extents: ExtentArrays, extent_indices: Indices, whole: bool
) -> list[memoryview]:
    """Return the bytes of the extents at `extent_indices`, which all lie in one pack or external file."""
    name = extents.get_pack_name(int(extents.pack_indices[extent_indices[0]]))
    if is_link(name):
        return map_all(
            "requests",
            lambda extent: read_linked_range(objects, extent, 0, extent.length).data,
            map(extents.get_extent, extent_indices),
        )
    pack = ObjectId.parse(name)
    offsets, lengths = extents.offsets[extent_indices], extents.lengths[extent_indices]
    _check_bounds(pack, int(min(offsets.min(), lengths.min())), int((offsets + lengths).max()))
    data = None
    if whole or lengths.sum() >= _MIN_WHOLE_PACK_FRACTION * pack.size or objects.is_cached(pack):
        with suppress(PackRedacted):
            data = objects.read(pack)
    if data is None:

        def download(offsets: Indices = offsets) -> Bytes:
            return read_extents(
                objects, pack, offsets, lengths, [extents.checksums[index].as_py() for index in extent_indices]
            )

        key = derive_cache_key("ranges", pack.digest, objects.store.url, offsets.tobytes(), lengths.tobytes())
        data = download() if _is_pack_local(objects, pack) else objects.read_cached(key, download)
        offsets = compute_offsets(lengths)[:-1]
    view = data.data
    return [view[start:stop] for start, stop in zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True)]


def _is_pack_local(objects: ObjectReader, pack: ObjectId) -> bool:
    """Return whether ranges of `pack` are read from local disk, so that caching them would gain nothing."""
    return objects.can_map_in_place(pack) or objects.has_redacted_copy(pack)


def _check_bounds(pack: ObjectId, start: int, stop: int) -> None:
    if not 0 <= start <= stop <= pack.size:
        raise Corrupt(f"a row points outside {pack.path}: this version is malformed")
