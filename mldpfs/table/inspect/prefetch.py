"""Downloads the objects of a view into the cache."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from mldpfs.errors import InvalidArgument
from mldpfs.external.urls import is_local
from mldpfs.runtime.pools import POOL_SIZES, map_with_prefetch
from mldpfs.runtime.progress import track_progress
from mldpfs.spec.byte_sizes import format_size
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.packs import Extent
from mldpfs.spec.redaction import PackRedacted
from mldpfs.spec.refs import Ref
from mldpfs.table.inspect.reachability import (
    ObjectReference,
    iter_linked_extents,
    iter_metadata_objects,
    iter_row_objects,
)
from mldpfs.table.query.view import View
from mldpfs.table.storage.link_reader import make_extent_cache_key, resolve_link
from mldpfs.table.storage.pack_reader import read_extent


def prefetch_view(ref: Ref, view: View, check_access: Callable[[], object], progress: bool) -> dict[str, Any]:
    """Cache every object and linked extent that `view` reads, and return the report of `mldpfs.prefetch`."""
    objects, cache = view.table.objects, view.table.objects.cache
    items_by_cache_key: dict[str, ObjectId | Extent] = {
        item.digest: item for item in _iter_object_ids(view) if not objects.can_map_in_place(item)
    }
    for extent in iter_linked_extents(view):
        if not is_local(resolve_link(objects, extent).url):
            items_by_cache_key[make_extent_cache_key(extent)] = extent
    total_bytes = sum(
        item.uncompressed_size if isinstance(item, ObjectId) else item.length for item in items_by_cache_key.values()
    )
    cache_too_small = InvalidArgument(
        f"{ref} needs {format_size(total_bytes)}, for which the cache in {cache.directory} has no room (its limit is "
        f"{format_size(cache.max_bytes)}): raise `cache_size=`, or select less with `split=`, `where=` or `columns=`"
    )
    if total_bytes > cache.max_bytes:
        raise cache_too_small

    def fetch_item(item: ObjectId | Extent) -> int:
        check_access()
        if isinstance(item, Extent):
            return len(read_extent(objects, item, 0, item.length, True))
        with suppress(PackRedacted):  # the redacted copy is cached instead
            objects.read(item)
        return item.uncompressed_size

    with track_progress(progress, "Fetching", "B", total_bytes) as advance:
        for size_bytes in map_with_prefetch("objects", fetch_item, items_by_cache_key.values(), POOL_SIZES["objects"]):
            advance(size_bytes)
    if not all(
        key in cache or (isinstance(item, ObjectId) and objects.has_redacted_copy(item))
        for key, item in items_by_cache_key.items()
    ):
        raise cache_too_small
    fetched_bytes = objects.traffic["store_bytes"] + objects.traffic["shared_bytes"]
    return {"ref": str(ref), "objects": len(items_by_cache_key), "bytes": total_bytes, "fetched_bytes": fetched_bytes}


def _iter_object_ids(view: View) -> Iterator[ObjectId]:
    """Yield the metadata objects of the view's table, and the objects that hold the view's rows."""

    def list_block_objects(block: int) -> list[ObjectReference]:
        return list(iter_row_objects(view.table, *view.get_block_range(block), view.columns))

    for reference in chain(
        iter_metadata_objects(view.table),
        chain.from_iterable(map_with_prefetch("blocks", list_block_objects, view.list_blocks())),
    ):
        yield reference.object
