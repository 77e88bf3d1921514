"""Listing the objects that a table needs. gc deletes every object that this module does not list."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.errors import MldpfsError
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.manifest import Group, Pages
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.packs import Extent, ExtentArrays
from mldpfs.table.query.view import View
from mldpfs.table.storage.group_reader import GroupReader, Segment, describe_rows
from mldpfs.table.storage.table import Table


class ObjectReference(NamedTuple):
    """An object, and what a table needs it for."""

    object: ObjectId
    role: str  # for messages, such as "rows 0 to 99 of data"


def iter_metadata_objects(table: Table) -> Iterator[ObjectReference]:
    """Yield the pages of `table`, and the segments of its indexes and selection."""
    yield from _iter_page_objects(table)
    for role, group in _list_side_groups(table):
        yield from (
            ObjectReference(segment.object, role) for segment in GroupReader(table.objects, group).iter_segments()
        )


def iter_row_objects(table: Table, start: int, stop: int, columns: Iterable[str]) -> Iterator[ObjectReference]:
    """Yield the segments and packs of `columns` in the rows `start` to `stop`. An object may occur more than once."""
    for reader in dict.fromkeys(table.reader_by_column[column] for column in columns):
        group_columns = reader.group.columns
        for segment in reader.iter_segments(start, stop):
            yield ObjectReference(segment.object, describe_rows(segment.start, segment.stop, group_columns))
        if group_columns[0] in table.manifest.packed_columns:
            for pack in ExtentArrays(combine_chunks(reader.read(start, stop, group_columns)[0])).list_pack_ids():
                yield ObjectReference(pack, describe_rows(start, stop, group_columns))


def iter_all_objects(
    table: Table, visited: set[str] | None = None, skip_unreadable: bool = False
) -> Iterator[ObjectReference]:
    """Yield each object of `table` once, except its manifest.

    Calls that share `visited` neither yield nor read what an earlier call listed: versions share most objects.
    """
    visited = set() if visited is None else visited
    side_readers = [(role, GroupReader(table.objects, group)) for role, group in _list_side_groups(table)]
    readers = [*side_readers, *(("", reader) for reader in table.group_readers)]
    groups = (_iter_group_objects(table, role, reader, visited, skip_unreadable) for role, reader in readers)
    for source in (_iter_page_objects(table), *groups):
        yield from (reference for reference in source if _mark_visited(reference.object.name, visited))


def _iter_group_objects(
    table: Table, role: str, reader: GroupReader, visited: set[str], skip_unreadable: bool
) -> Iterator[ObjectReference]:
    """Yield the unvisited segments of one group and their packs. `role` is empty for a column group."""
    ignored_errors = (MldpfsError,) if skip_unreadable else ()
    columns = reader.group.columns
    is_packed = not role and columns[0] in table.manifest.packed_columns

    def list_packs(segment: Segment) -> list[ObjectReference]:
        with suppress(*ignored_errors):
            references = ExtentArrays(combine_chunks(reader.load_segment(segment)[columns[0]])).list_pack_ids()
            return [ObjectReference(pack, describe_rows(segment.start, segment.stop, columns)) for pack in references]
        return []

    for page_index, page in enumerate(reader.group.pages):
        segments = []
        # Recorded under a prefixed name, because a pack may have the same bytes as a page or a segment.
        if _mark_visited(f"page {is_packed} {page.object_id}", visited):
            with suppress(*ignored_errors):
                segments = reader.list_page_segments(
                    page_index, lambda text: _mark_visited(f"segment {is_packed} {text}", visited)
                )
        yield from (
            ObjectReference(segment.object, role or describe_rows(segment.start, segment.stop, columns))
            for segment in segments
        )
        if is_packed:
            for references in map_with_prefetch("objects", list_packs, segments):
                yield from references


def _mark_visited(name: str, visited: set[str]) -> bool:
    """Add `name` to `visited`, and return whether it was new."""
    is_new = name not in visited
    visited.add(name)
    return is_new


def _list_side_groups(table: Table) -> list[tuple[str, Group]]:
    """Return the role and group of each index run, and of the selection."""
    manifest = table.manifest
    indexes = [(f"the index of {column}", run.group) for column, runs in manifest.indexes.items() for run in runs]
    return indexes + ([("the selection", manifest.selection)] if manifest.selection else [])


def _iter_page_objects(table: Table) -> Iterator[ObjectReference]:
    """Yield the pages of `table` that are stored outside its manifest."""
    manifest = table.manifest
    page_lists: list[tuple[str, Pages]] = [
        ("the list of blocks", manifest.blocks),
        *((f"the table {name!r}", pages) for name, pages in manifest.tables.items()),
        *((f"the classes of {column}", pages) for column, pages in manifest.classes.items()),
        *(("a list of segments", group.pages) for group in manifest.groups),
        *((role, group.pages) for role, group in _list_side_groups(table)),
    ]
    return (
        ObjectReference(ObjectId.parse(page.object_id), role)
        for role, pages in page_lists
        for page in pages
        if page.inline is None
    )


def iter_linked_extents(view: View) -> Iterator[Extent]:
    """Yield the extents of `view` that lie in external files."""
    for column in set(view.columns).intersection(view.table.manifest.packed_columns):
        for rows in view.select([column]).scan(stored=True):
            extents = ExtentArrays(combine_chunks(rows[column]))
            yield from map(extents.get_extent, extents.find_linked_extents().tolist())
