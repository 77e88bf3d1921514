"""Eviction from the disk cache of versions that may no longer be read."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import MldpfsError
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.objects import compute_digest
from mldpfs.spec.packs import is_link
from mldpfs.table.inspect.reachability import iter_all_objects
from mldpfs.table.storage.table import Table
from mldpfs.versions.log.history import History, VersionRecord


def load_table(objects: ObjectReader, record: VersionRecord) -> Table:
    """Read the version's manifest, and return its table."""
    return Table(objects, Manifest.from_bytes(objects.read(record.manifest_id).tobytes()))


def evict_purged_versions(objects: ObjectReader, histories: Iterable[History]) -> None:
    """Evict the purged versions of `histories`. If none is cached, this costs one `stat` for each."""
    histories = list(histories)
    live = {record.entry["manifest"] for history in histories for record in history.list_versions()}
    purged = (record for history in histories for record in history.list_versions((), "purged"))
    newest = filter(None, (history.get_newest() for history in histories))
    evict_versions(objects, [record for record in purged if record.entry["manifest"] not in live], newest)


def evict_versions(objects: ObjectReader, records: Iterable[VersionRecord], keep: Iterable[VersionRecord] = ()) -> None:
    """Evict the objects of `records` and the entries derived from them, except those shared with `keep`."""
    if not (cached := [record for record in records if record.manifest_id.digest in objects.cache]):
        return
    no_retry_reader = copy.copy(objects)
    no_retry_reader.store = objects.store.with_retry_timeout(0)
    objects.cache.discard_with_derived(
        _collect_digests(no_retry_reader, cached) - _collect_digests(no_retry_reader, keep)
    )


def _collect_digests(objects: ObjectReader, records: Iterable[VersionRecord]) -> set[str]:
    """Return the digests under which the cache may hold data of these versions."""
    digests: set[str] = set()
    visited: set[str] = set()
    for record in records:
        digests.add(record.manifest_id.digest)
        with suppress(MldpfsError):
            table = load_table(objects, record)
            digests.add(compute_digest(table.manifest.to_bytes()))  # the identity of its views
            # gc may already have deleted objects. Skip those that are in neither the store nor the cache.
            digests.update(
                reference.object.digest for reference in iter_all_objects(table, visited, skip_unreadable=True)
            )
            digests.update(compute_digest(link.encode()) for link in _iter_links(table, visited))
    return digests


def _iter_links(table: Table, visited: set[str]) -> Iterator[str]:
    """Yield the link names in the segments that are not in `visited`, and add those segments to it."""
    for column in table.manifest.packed_columns:
        reader = table.reader_by_column[column]
        for segment in (segment for segment in reader.iter_segments() if f"links {segment.object.name}" not in visited):
            visited.add(f"links {segment.object.name}")
            names = (
                combine_chunks(reader.load_segment(segment)[column]).field("extents").values.field("pack").dictionary
            )
            yield from filter(is_link, names.to_pylist())
