"""Reading extents that lie in external files."""

import re

from mldpfs.arrow.arrays import Bytes, as_bytes
from mldpfs.cache.disk import derive_cache_key
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt
from mldpfs.external.file_info import ExternalFile
from mldpfs.external.urls import is_local
from mldpfs.spec.objects import compute_digest
from mldpfs.spec.packs import LINK_EXTENT_BYTES, LINK_PREFIX, Extent
from mldpfs.spec.path_encoding import decode_path

_MIN_MAPPED_BYTES = 1 << 20  # less is copied: a process has about 65,000 mappings, and a shuffle holds more small files
_LINK_PATTERN = re.compile(LINK_PREFIX + r"([0-9]{1,18})\0([^\0]+)\0([^\0]+)")


def resolve_link(objects: ObjectReader, extent: Extent) -> ExternalFile:
    """Return the file that a linked `extent` lies in. Raise NotPermitted unless the user has allowed its URL."""
    match = _LINK_PATTERN.fullmatch(extent.pack)
    if not (match and 0 < extent.length <= LINK_EXTENT_BYTES and 0 <= extent.offset <= int(match[1]) - extent.length):
        raise Corrupt(f"{extent.pack[:200]!r} is not a valid link: this version is malformed")
    file = ExternalFile(decode_path(match[3]), int(match[1]), match[2])
    objects.external_reader.check_allowed(file.url)
    return file


def read_linked_range(objects: ObjectReader, extent: Extent, start: int, stop: int, whole: bool = False) -> Bytes:
    """Return a byte range of a linked extent. A local file is read in place, and any other through the cache."""
    file = resolve_link(objects, extent)

    def download(low: int, high: int) -> Bytes:
        data = as_bytes(objects.external_reader.read(file, extent.offset + low, extent.offset + high))
        objects.record_traffic(**{"local_bytes" if is_local(file.url) else "store_bytes": len(data)})
        return data

    if is_local(file.url):
        return download(start, stop)
    low, high = (0, extent.length) if whole or make_extent_cache_key(extent) in objects.cache else (start, stop)
    data = objects.read_cached(_make_range_cache_key(extent, low, high), lambda: download(low, high))[
        start - low : stop - low
    ]
    return as_bytes(data.tobytes()) if len(data) < _MIN_MAPPED_BYTES else data


def make_extent_cache_key(extent: Extent) -> str:
    """Return the cache key for the whole of a linked extent."""
    return _make_range_cache_key(extent, 0, extent.length)


def _make_range_cache_key(extent: Extent, start: int, stop: int) -> str:
    return derive_cache_key("link", compute_digest(extent.pack.encode()), extent.offset + start, extent.offset + stop)
