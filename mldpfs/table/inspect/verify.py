"""Checks that a store still holds every object of a version, uncorrupted."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeVar

from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Corrupt
from mldpfs.external.file_info import SourceChanged
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.runtime.progress import track_progress
from mldpfs.spec.objects import ObjectId, compute_checksum, make_corrupt_object_error
from mldpfs.spec.packs import Extent, compute_chunk_checksums
from mldpfs.spec.redaction import PackRedacted
from mldpfs.table.inspect.pack_extents import iterate_pack_extents
from mldpfs.table.inspect.reachability import (
    ObjectReference,
    iter_linked_extents,
    iter_metadata_objects,
    iter_row_objects,
)
from mldpfs.table.query.view import View
from mldpfs.table.storage.link_reader import resolve_link
from mldpfs.table.storage.table import Table

T = TypeVar("T")
_MAX_PENDING_LINK_CHECKS = 32


def verify_table(table: Table, manifest_id: ObjectId, progress: bool) -> dict[str, Any]:
    """Download and check every object of `table`, and return the report of `mldpfs.verify`."""
    objects = table.objects
    problems: list[str] = []
    listing_errors: list[str] = []  # these usually repeat one of `problems`

    def iter_until_corrupt(find: Callable[[], Iterable[T]]) -> Iterator[T]:
        try:
            yield from find()
        except Corrupt as error:
            listing_errors.append(str(error))

    references = {manifest_id.name: ObjectReference(manifest_id, "the manifest")}
    finders: list[Callable[[], Iterable[ObjectReference]]] = [partial(iter_metadata_objects, table)]
    for find in chain(finders, iter_until_corrupt(lambda: _iter_row_object_finders(table))):
        for reference in iter_until_corrupt(find):
            references.setdefault(reference.object.name, reference)
    links = {extent.pack: extent for extent in iter_until_corrupt(lambda: iter_linked_extents(View.from_table(table)))}
    total_bytes = sum(reference.object.size for reference in references.values())
    redacted_packs: set[ObjectId] = set()
    with track_progress(progress, "Verifying", "B", total_bytes) as advance:
        results = map_with_prefetch("objects", partial(_check_object, objects, redacted_packs), references.values())
        for reference, problem in zip(references.values(), results, strict=True):
            advance(reference.object.size)
            if problem:
                problems.append(problem)
    if redacted_packs:
        problems += iter_until_corrupt(lambda: _check_redacted_packs(table, redacted_packs))
    link_results = map_with_prefetch("objects", partial(_check_link, objects), links.values(), _MAX_PENDING_LINK_CHECKS)
    problems += filter(None, link_results)
    return {
        "objects": len(references),
        "links": len(links),
        "bytes": total_bytes,
        "problems": list(dict.fromkeys(problems or listing_errors)),
    }


def _iter_row_object_finders(table: Table) -> Iterator[Callable[[], Iterable[ObjectReference]]]:
    """Yield a function for each group of each block, so that a corrupt segment does not hide the others."""
    for start, stop in pairwise(table.block_starts.tolist()):
        for group in table.manifest.groups:
            yield partial(iter_row_objects, table, start, stop, group.columns)


def _check_object(objects: ObjectReader, redacted_packs: set[ObjectId], reference: ObjectReference) -> str | None:
    """Return a message if the object is missing or corrupt. Add a redacted pack to `redacted_packs` instead."""
    try:
        if compute_checksum(objects.download(reference.object)) != reference.object.checksum:
            raise make_corrupt_object_error(reference.object)
    except PackRedacted:
        redacted_packs.add(reference.object)
    except Corrupt as error:
        return f"{error} (needed for {reference.role})"
    return None


def _check_redacted_packs(table: Table, packs: set[ObjectId]) -> Iterator[str]:
    """Yield a message for each of `packs` in which an extent of `table` does not match its chunk checksums."""
    for pack, extents, indices in iterate_pack_extents(table):
        if pack in packs:
            data = table.objects.download_redacted(pack)
            pack_extents = map(extents.get_extent, indices.tolist())
            if any(
                compute_chunk_checksums(data[extent.offset :][: extent.length]) != extent.checksums
                for extent in pack_extents
            ):
                yield str(make_corrupt_object_error(pack))


def _check_link(objects: ObjectReader, extent: Extent) -> str | None:
    """Return a message if the linked file of `extent` has changed or is missing."""
    try:
        objects.external_reader.read(resolve_link(objects, extent), 0, 1)
    except (SourceChanged, Corrupt) as error:
        return str(error)
    return None
