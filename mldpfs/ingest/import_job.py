"""Runs an import, from listing the sources to committing the version."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from mldpfs.catalog.dataset_writer import require_dataset_target, write_rows
from mldpfs.errors import BadData, Conflict, InvalidArgument, NotFound
from mldpfs.external.reader import ExternalFileReader
from mldpfs.formats.options import ReadOptions
from mldpfs.formats.registry import get_format_by_suffix
from mldpfs.ingest.files.importer import CopyFunction, FileImporter
from mldpfs.ingest.listing.archives import select_chain_options
from mldpfs.ingest.listing.exclusions import Exclusions
from mldpfs.ingest.listing.file_versions import is_strong_version
from mldpfs.ingest.listing.filter import ListingFilter
from mldpfs.ingest.listing.sources import MAX_LOGGED_SOURCES, ImportSources
from mldpfs.ingest.options import ImportOptions
from mldpfs.ingest.options_digest import compute_options_digest
from mldpfs.runtime.progress import track_progress
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.table.index.runs import IndexReader
from mldpfs.table.storage.pages import write_pages
from mldpfs.table.storage.table import Table
from mldpfs.table.write.append import append_rows as append_to
from mldpfs.versions.commit.publisher import Publisher, open_publisher
from mldpfs.versions.commit.source_names import LoggedSources, hash_url
from mldpfs.versions.settings import Settings

if TYPE_CHECKING:
    from mldpfs.ingest.table_files import TableFile

log = logging.getLogger("mldpfs")
SourcePath = str | os.PathLike[str]


@contextmanager
def open_import_job(
    sources: SourcePath | Sequence[SourcePath],
    ref: RefLike,
    *,
    message: str = "",
    single_writer: bool = False,
    source_options: dict[str, Any] | None = None,
    **arguments: Any,
) -> Iterator["ImportJob"]:
    """Open a publisher for `ref`, and yield the job. `arguments` are the other keywords of `mldpfs.import_data`."""
    options, settings = ImportOptions.pop_from(arguments), Settings(**arguments)
    paths = [os.fspath(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if source_options:
        source_options = select_chain_options(paths, source_options)
    with open_publisher(ref, settings, single_writer, message) as publisher:
        default_reader = ExternalFileReader(settings.storage_options, store_url=publisher.objects.store.url)
        yield ImportJob(
            publisher, paths, options, default_reader if source_options is None else ExternalFileReader(source_options)
        )


class ImportJob:
    """One import, in separate steps so that a cluster can do the writing."""

    def __init__(
        self, publisher: Publisher, paths: Sequence[str], options: ImportOptions, outside: ExternalFileReader
    ) -> None:
        require_dataset_target(publisher)
        self.publisher = publisher
        self.options = options
        excluded_urls = [publisher.objects.store.url, str(publisher.objects.cache.directory)]
        exclusions = Exclusions(options.exclude, options.include_hidden)
        self.sources = ImportSources(paths, outside, excluded_urls, options.follow_links, options.link, exclusions)
        self.listing_filter = ListingFilter(self.sources.iter_listing(), options)

    def list_table_files(self) -> "list[TableFile] | None":
        """Return the table files that remain to be read, or None if the sources form a dataset of files."""
        format = self.options.format or ("files" if self.options.link else None)
        if format == "files" or (format is None and any(source.is_directory for source in self.sources.all)):
            return None
        from mldpfs.formats.read import detect_format  # a dataset of files needs none of the formats
        from mldpfs.ingest import table_files as tables

        listing = list(self.listing_filter.listing)
        self.listing_filter.listing = iter(listing)
        if format is None and not any(
            get_format_by_suffix(path) for rows in listing for path in rows["path"].to_pylist()
        ):
            first = tables.select_table_files(self.sources, [rows[:1] for rows in listing])
            if not first or detect_format(first[0].source, self.options.read_options) is None:
                return None
        files = tables.select_table_files(self.sources, listing)
        if not files:
            raise NotFound(f"there is no {format or 'table'} file at {self.sources.all[0].display_url}: check the name")
        unnamed = [] if format else [file.source for file in files if not get_format_by_suffix(file.source.path)]
        if non_table := next(
            (source for source in unnamed if not detect_format(source, self.options.read_options)), None
        ):
            raise InvalidArgument(
                f"some sources are tables, but not {non_table}: set `format=`, such as `format='files'`"
            )
        if not self.options.append:
            return [] if self._has_imported_spans(files) else files
        new_files = tables.select_new_files(self.publisher.base, files)
        if self.options.progress and len(new_files) < len(files):
            log.warning("skipped %d of %d files, which were imported before", len(files) - len(new_files), len(files))
        return new_files

    def publish_tables(self, files: "list[TableFile]") -> Ref:
        """Read `files` in this process, and publish their rows."""
        from mldpfs.formats.read import read_tables

        publisher, options = self.publisher, self.options
        if not files:
            return publisher.commit(self._get_base_manifest, sources=self._get_logged_sources(0).names)
        existing = publisher.base.manifest.schema if options.append and publisher.base else None
        schema, tables = read_tables([file.source for file in files], options.format, options.read_options, existing)
        with track_progress(options.progress, "Importing", " rows") as advance:

            def iter_with_progress() -> Iterator[pa.Table]:
                for rows in tables:
                    advance(len(rows))
                    yield rows

            layout = options.block_bytes, options.sort_by, options.hash_order
            manifest = write_rows(publisher, schema, iter_with_progress(), options.key, options.append, *layout)
        return self.commit_tables(files, manifest)

    def commit_tables(self, files: "list[TableFile]", manifest: Manifest) -> Ref:
        """Publish `manifest`, which holds the rows of `files`."""
        from mldpfs.ingest.table_files import build_imported_entries, select_new_files

        entries = build_imported_entries(self.sources.reader, files, hash_urls=bool(self.publisher.erased_keys))
        entries = entries.append_column("options", pa.repeat(compute_options_digest(self.options), len(entries)))
        manifest = replace(manifest, tables={"imported": write_pages(self.publisher.uploader, entries)})

        def build(base: Table | None) -> Manifest:
            if self.options.append and base is not self.publisher.base:  # a concurrent import committed first
                remaining = select_new_files(base, files)
                if not remaining:
                    return self._get_base_manifest(base)
                if len(remaining) < len(files):
                    raise Conflict(f"another import appended some of these files to {self.publisher.ref}: run again")
            return self._combine_with_base(base, manifest)

        logged = self._get_logged_sources(len(files))
        if manifest.key is not None:
            for index_entries in IndexReader(self.publisher.objects, manifest.indexes[manifest.key]).scan():
                logged.observe_keys(index_entries["value"])
        return self.publisher.commit(build, sources=logged.names)

    def _get_logged_sources(self, file_count: int) -> LoggedSources:
        names = [source.display_url for source in self.sources.all[:MAX_LOGGED_SOURCES]]
        return LoggedSources(names, file_count, self.publisher.erased_keys)

    def publish_files(self, copy: CopyFunction | None = None) -> Ref:
        """Publish the sources as a dataset of files. `copy` replaces the function that copies their contents."""
        if self.options.read_options != ReadOptions():
            raise InvalidArgument("these sources are imported as files, not read as a table: set `format=`")
        files = FileImporter(self.publisher, self.sources, self.listing_filter.capture_schema, self.options)
        manifest = files.write(self.listing_filter.listing, copy)
        # A file's name is its key, and a log is never rewritten, so the log names only its directory.
        names = dict.fromkeys(
            source.display_url.rpartition("/")[0] or "/" if source.file else source.display_url
            for source in self.sources.all
        )
        logged_names = list(names)[:MAX_LOGGED_SOURCES]
        ref = self.publisher.commit(
            lambda base: files.finalize_manifest(self._combine_with_base(base, manifest)), sources=logged_names
        )
        files.save_hints()
        return ref

    def _combine_with_base(self, base: Table | None, manifest: Manifest) -> Manifest:
        """Return `manifest` appended to `base` or replacing it, with the imported spans in its metadata."""
        meta = dict(base.manifest.meta) if base else {}
        base_spans, spans = meta.pop("spans", []), self.listing_filter.spans
        if base and self.options.append:
            spans = list(chain(base_spans, (span for span in spans if span not in base_spans)))
            if len({span["span"] for span in spans}) < len(spans):
                raise BadData(
                    f"{self.publisher.ref} holds another version of one of these spans, whose rows would be doubled: "
                    "import without `append=True`, with `last=N` for the earlier spans"
                )
            manifest = append_to(self.publisher.uploader, base, manifest)
        return replace(manifest, meta={**meta, "spans": spans} if spans else meta)

    def _get_base_manifest(self, base: Table | None) -> Manifest:
        """Return the manifest of `base`, so that no version is published."""
        if base is None:
            raise Conflict(f"the newest version of {self.publisher.ref} was withdrawn during this import: run again")
        return base.manifest

    def _has_imported_spans(self, files: "list[TableFile]") -> bool:
        """Return whether the newest version was imported from the same spans and files, with the same options."""
        from mldpfs.ingest.table_files import read_imported_entries

        base = self.publisher.base
        if (
            self.options.checksum
            or not all(is_strong_version(file.file.version) for file in files)
            or not (base and self.listing_filter.spans)
            or base.manifest.meta.get("spans") != self.listing_filter.spans
        ):
            return False
        options_digest = compute_options_digest(self.options)
        recorded = [
            (hash_url(entry["url"]), entry["size"], entry["version"], entry["options"])
            for entry in read_imported_entries(base)
        ]
        expected = [
            (hash_url(table_file.recorded_url), table_file.file.size, table_file.file.version or None, options_digest)
            for table_file in files
        ]
        return recorded == expected
