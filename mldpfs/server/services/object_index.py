"""An index of the objects that each version references, and of the byte ranges that it lists in each pack."""

from bisect import bisect_left, bisect_right
from functools import lru_cache
from typing import Any

import numpy as np

from mldpfs.arrow.arrays import Bytes
from mldpfs.cache.disk import derive_cache_key
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.redaction import ByteRange, merge_ranges
from mldpfs.table.inspect.pack_extents import iterate_pack_extents
from mldpfs.table.inspect.reachability import iter_all_objects
from mldpfs.table.storage.table import Table

_OBJECT_ID_DTYPE = np.dtype("S120")  # holds the longest object id
_PACK_RANGE_DTYPE = np.dtype([("pack", "S80"), ("start", "<i8"), ("stop", "<i8")])
_MAX_CACHED_VERSIONS = 256


class ObjectIndex:
    """Lists each version's object ids and pack ranges once, and stores them sorted in the disk cache."""

    def __init__(self, objects: ObjectReader) -> None:
        self._objects = objects
        self._get_object_ids = lru_cache(_MAX_CACHED_VERSIONS)(self._load_object_ids)
        self._get_pack_ranges = lru_cache(_MAX_CACHED_VERSIONS)(self._load_pack_ranges)

    def find_object(self, manifest: ObjectId, name: str) -> ObjectId | None:
        """Return the id of the object `name` if the version references it, or None."""
        if name == manifest.name:
            return manifest
        object_ids, prefix = self._get_object_ids(manifest), f"{name}:".encode()
        index = object_ids.searchsorted(prefix)
        if index < len(object_ids) and object_ids[index].startswith(prefix):
            return ObjectId.parse(object_ids[index].decode())
        return None

    def get_listed_ranges(self, manifest: ObjectId, object_id: ObjectId) -> list[ByteRange]:
        """Return the byte ranges of `object_id` that a version lists: all of it, unless it is a pack."""
        if self.find_object(manifest, object_id.name) is None:
            return []
        pack_ranges = self._get_pack_ranges(manifest)
        first_index = bisect_left(pack_ranges["pack"], object_id.name.encode())
        stop_index = bisect_right(pack_ranges["pack"], object_id.name.encode())
        return merge_ranges(pack_ranges[first_index:stop_index][["start", "stop"]].tolist()) or [(0, object_id.size)]

    def _load_table(self, manifest: ObjectId) -> Table:
        return Table(self._objects, Manifest.from_bytes(self._objects.read(manifest).tobytes()))

    def _load_pack_ranges(self, manifest: ObjectId) -> Any:
        """Return the version's contiguous byte ranges in all its packs, sorted by pack name."""

        def collect_ranges() -> Bytes:
            arrays = [np.zeros(0, _PACK_RANGE_DTYPE)]
            for pack, extents, indices in iterate_pack_extents(self._load_table(manifest)):
                starts = extents.offsets[indices]
                stops = np.maximum.accumulate(starts + extents.lengths[indices])
                has_gap = starts[1:] > stops[:-1]
                ranges = np.zeros(has_gap.sum() + 1, _PACK_RANGE_DTYPE)
                ranges["pack"] = pack.name
                ranges["start"], ranges["stop"] = starts[np.r_[True, has_gap]], stops[np.r_[has_gap, True]]
                arrays.append(ranges)
            return np.sort(np.concatenate(arrays), order="pack").view(np.uint8)

        return self._objects.cache.get_or_create(derive_cache_key(manifest.digest, "pack ranges"), collect_ranges).view(
            _PACK_RANGE_DTYPE
        )

    def _load_object_ids(self, manifest: ObjectId) -> Any:
        """Return the sorted ids of all objects that the version references."""

        def collect_ids() -> Bytes:
            object_ids = (str(reference.object) for reference in iter_all_objects(self._load_table(manifest)))
            return np.sort(np.fromiter(object_ids, _OBJECT_ID_DTYPE)).view(np.uint8)

        return self._objects.cache.get_or_create(derive_cache_key(manifest.digest, "reach"), collect_ids).view(
            _OBJECT_ID_DTYPE
        )
