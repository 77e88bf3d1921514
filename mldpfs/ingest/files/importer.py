"""Storing listed files as a dataset of files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.external_sort import ExternalSorter
from mldpfs.errors import BadData, InvalidArgument, format_values
from mldpfs.external.urls import is_local
from mldpfs.ingest.files.change_detection import ChangeHints, PreviousVersion, get_digest_words, hash_texts
from mldpfs.ingest.files.links import add_link_cells, choose_linked_block_bytes
from mldpfs.ingest.files.modes import TREE_SCHEMA, with_modes
from mldpfs.ingest.files.packer import PREVIOUS_CELL_COLUMN, FilePacker, add_previous_cells
from mldpfs.ingest.files.pointers import PointerCounter
from mldpfs.ingest.listing.filter import CAPTURE_PREFIX
from mldpfs.ingest.listing.sources import ImportSources
from mldpfs.ingest.listing.walker import DIRECTORY_MODE, FILE_MODE
from mldpfs.ingest.options import ImportOptions
from mldpfs.runtime.progress import track_progress
from mldpfs.spec.manifest import Group, Manifest
from mldpfs.table.query.view import SPLIT_COLUMN
from mldpfs.table.storage.table import Table
from mldpfs.table.write.layout import clear_rows
from mldpfs.table.write.writer import write_stored_rows
from mldpfs.versions.commit.publisher import Publisher

CopyFunction = Callable[[Iterable[pa.Table]], Iterable[pa.Table]]

_HASH_COLUMN = "\0hash"
_BATCH_ROW_COUNT = 8192
_MAX_LISTING_BYTES = 32 << 20  # a larger listing spills to disk


class FileImporter:
    """Writes the rows and the side table of one import of files."""

    def __init__(
        self, publisher: Publisher, sources: ImportSources, captures: pa.Schema, options: ImportOptions
    ) -> None:
        self._publisher = publisher
        self._sources = sources
        self._options = options
        self._capture_names = captures.names
        self._layout = _plan_layout(publisher, captures, options)
        self._hints = ChangeHints(publisher.objects.store, publisher.ref.full_name)
        self._modes: list[pa.Table] = []
        self._pointers = PointerCounter()

    def write(self, listing: Iterable[pa.Table], copy: CopyFunction | None = None) -> Manifest:
        """Store the files of `listing` and return their manifest. `copy` replaces `FilePacker.pack`."""
        publisher, options = self._publisher, self._options
        files, file_count, size_bytes = self._sort_listing(listing)
        if options.link and not (options.append and publisher.base):
            self._layout = replace(
                self._layout, block_bytes=min(options.block_bytes, choose_linked_block_bytes(file_count, size_bytes))
            )
        with track_progress(options.progress and not options.link, "Importing", "B", size_bytes) as advance:
            packer = FilePacker(self._sources.reader, publisher.uploader, self._layout.block_bytes, advance)
            if options.append or not options.link:
                previous, hints = PreviousVersion(publisher.base), None if options.checksum else self._hints
                reordered = bool(options.sort_by) and not options.append
                files = (add_previous_cells(rows, previous, hints, reordered) for rows in files)
            rows = map(
                self._to_stored_rows, map(add_link_cells, files) if options.link else (copy or packer.pack)(files)
            )
            manifest = write_stored_rows(publisher.uploader, self._layout, rows)
        self._pointers.log_warning()
        return manifest

    def finalize_manifest(self, manifest: Manifest) -> Manifest:
        """Return `manifest` with the modes of the written files in its side table `tree`."""
        first, *others = self._sources.all
        is_single_directory = is_local(first.url) and not others and not self._options.append
        table = Table(self._publisher.objects, manifest)
        return with_modes(self._publisher.uploader, table, self._modes, is_single_directory)

    def save_hints(self) -> None:
        if not self._options.link:
            self._hints.save(keep_old=self._options.append)

    def _sort_listing(self, listing: Iterable[pa.Table]) -> tuple[Iterator[pa.Table], int, int]:
        """Return the files in sorted batches, their count and their total size.

        The default order, by path hash, mixes the classes in each block and is stable when files are added or removed.
        """
        sort_columns = [
            CAPTURE_PREFIX + name if name in self._capture_names else name for name in self._options.sort_by
        ]
        if not sort_columns and SPLIT_COLUMN in self._capture_names:
            sort_columns.append(CAPTURE_PREFIX + SPLIT_COLUMN)
        sort_columns.append("path" if self._options.sort_by else _HASH_COLUMN)
        sorter, file_count, size_bytes = ExternalSorter(list(dict.fromkeys(sort_columns)), _MAX_LISTING_BYTES), 0, 0
        for rows in listing:
            is_directory = pc.equal(rows["mode"], DIRECTORY_MODE)
            self._modes.append(rows.select(TREE_SCHEMA.names).filter(is_directory))
            rows = rows.filter(pc.invert(is_directory))
            if self._publisher.erased_keys:
                rows = self._publisher.erased_keys.drop_erased_rows(rows, "path")
            if len(rows):
                file_count, size_bytes = file_count + len(rows), size_bytes + pc.sum(rows["size"]).as_py()
                sorter.add(rows.append_column(_HASH_COLUMN, pa.array(hash_texts(rows["path"]))))
        return (
            (
                rows.slice(start, _BATCH_ROW_COUNT)
                for rows in sorter.iter_sorted()
                for start in range(0, len(rows), _BATCH_ROW_COUNT)
            ),
            file_count,
            size_bytes,
        )

    def _to_stored_rows(self, rows: pa.Table) -> pa.Table:
        """Convert listed files with cells to stored rows, and record their hints and modes."""
        cells = combine_chunks(rows["data"])
        if not self._options.link:
            self._hints.add(rows, cells)
            self._pointers.add(rows)
        if self._options.append:
            previous_cells = combine_chunks(rows[PREVIOUS_CELL_COLUMN])
            differing = pc.and_(
                previous_cells.is_valid(), (get_digest_words(previous_cells) != get_digest_words(cells)).any(axis=1)
            )
            if len(paths := rows["path"].filter(differing)):
                raise BadData(
                    f"{self._publisher.ref} has other contents for the key 'path' at "
                    f"{format_values(paths[:9].to_pylist())}: "
                    "import without `append=True` to replace files, or to switch between linked and copied ones"
                )
            rows = rows.filter(previous_cells.is_null())
        self._modes.append(rows.select(TREE_SCHEMA.names).filter(pc.not_equal(rows["mode"], FILE_MODE)))
        names = self._layout.schema.names
        return pa.table([rows[CAPTURE_PREFIX + name if name in self._capture_names else name] for name in names], names)


def _plan_layout(publisher: Publisher, captures: pa.Schema, options: ImportOptions) -> Manifest:
    """Validate the options and return an empty manifest with the layout of the new rows."""
    builtin_columns = {"path": pa.string(), "size": pa.int64(), "data": pa.large_binary()}
    if conflicts := builtin_columns.keys() & captures.names:
        raise InvalidArgument(
            f"a dataset of files has its own column {format_values(conflicts)}: give the capture another name"
        )
    schema, metadata_columns = pa.schema([*builtin_columns.items(), *captures]), ("path", "size", *captures.names)
    if options.key not in (None, "path"):
        raise InvalidArgument(f"the key of a dataset of files is 'path', and cannot be {options.key!r}")
    if unknown := [name for name in options.sort_by if name not in metadata_columns]:
        raise InvalidArgument(
            f"cannot sort files by {format_values(unknown)}: choose from {format_values(metadata_columns, 20)}"
        )
    if options.append and publisher.base:
        base = publisher.base.manifest
        if base.kind != "files":
            raise InvalidArgument(f"{publisher.ref} is a table, so files cannot be appended to it: set `format=`")
        if set(base.schema) != set(schema):
            raise BadData(
                f"{publisher.ref} has the columns {format_values(base.schema.names, 20)}, and these files would have "
                f"{format_values(schema.names, 20)}: use the same `pattern=` as before, or omit `append=True`"
            )
        return clear_rows(base)
    groups = Group(metadata_columns), Group(("data",))
    return Manifest(schema, "files", "path", 0, 0, options.block_bytes, ("data",), groups=groups, indexes={"path": ()})
