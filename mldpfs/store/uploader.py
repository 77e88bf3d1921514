"""Encodes content-addressed objects and writes them to a store."""

from collections.abc import Collection

from mldpfs.arrow.arrays import BytesLike, as_bytes
from mldpfs.spec.objects import ObjectId, encode_object
from mldpfs.store.base import Store

# Values of `max_compression_ratio`: an object is stored compressed only if it shrinks to this fraction of its size.
BULK_RATIO = 0.5  # readers decompress about as fast as they download
METADATA_RATIO = 0.95  # metadata is small, and is rewritten often
NO_COMPRESSION_RATIO = 0.0  # packs must stay readable by byte range


class Uploader:
    """Stores each object once, and never under a name that gc has marked for deletion. It is thread-safe."""

    def __init__(self, store: Store, condemned: Collection[str] = ()) -> None:
        self.store = store
        self._condemned = condemned

    def put(self, data: BytesLike, max_compression_ratio: float, is_new: bool = False) -> ObjectId:
        """Store `data` unless an identical object exists, and return its id.

        Pass `is_new` if the object is unlikely to exist, to skip the request that checks.
        """
        if max_compression_ratio == BULK_RATIO and self.store.get_local_path("") is not None:
            max_compression_ratio = (
                NO_COMPRESSION_RATIO  # readers then map it from the store, with no copy in the cache
            )
        object_id, stored = encode_object(as_bytes(data), max_compression_ratio)
        while object_id.name in self._condemned:
            object_id = object_id._replace(generation=object_id.generation + 1)
        if is_new or self.store.get_size(object_id.path) != object_id.size:
            self.store.put(object_id.path, stored)
        return object_id
