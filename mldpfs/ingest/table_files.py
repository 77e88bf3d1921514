"""Selects the table files in a listing, and records them in the side table `imported`."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
from blake3 import blake3

from mldpfs.errors import BadData, NotFound
from mldpfs.external.file_info import ExternalFile, make_source_changed_error
from mldpfs.external.file_object import RemoteFile
from mldpfs.external.reader import ExternalFileReader
from mldpfs.external.urls import is_local, strip_url_query
from mldpfs.formats.input_file import InputFile
from mldpfs.formats.registry import get_format_by_suffix
from mldpfs.ingest.listing.archives import is_archive_member
from mldpfs.ingest.listing.file_versions import is_strong_version
from mldpfs.ingest.listing.filter import CAPTURE_PREFIX
from mldpfs.ingest.listing.saved_datasets import find_stale_arrow_files
from mldpfs.ingest.listing.sources import ImportSources
from mldpfs.ingest.listing.walker import DIRECTORY_MODE
from mldpfs.runtime.pools import map_all
from mldpfs.spec.path_encoding import decode_path, encode_path
from mldpfs.table.storage.table import Table
from mldpfs.versions.commit.source_names import hash_url

IMPORTED_SCHEMA = pa.schema({"url": pa.string(), "size": pa.int64(), "version": pa.string(), "digest": pa.string()})
_HASH_CHUNK_BYTES = 4 << 20
_SIDECAR_NAMES = {"README.md", "dataset_dict.json", "dataset_info.json", "features.json", "state.json"}
_TEMPORARY_DIRECTORIES = {"_temporary"}
_TABLE_LOG_DIRECTORIES = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class TableFile(NamedTuple):
    """A listed file and the input from which its rows are read."""

    file: ExternalFile
    source: InputFile

    @property
    def recorded_url(self) -> str:
        return encode_path(strip_url_query(self.file.url))


def select_table_files(sources: ImportSources, listing: Iterable[pa.Table]) -> list[TableFile]:
    """Return the distinct table files in `listing`, ordered by span, source and path."""
    files_by_url: dict[str, TableFile] = {}
    include_hidden = sources.exclusions.include_hidden
    rows = [row for part in listing for row in part.to_pylist() if row["mode"] != DIRECTORY_MODE]
    for row in sorted(rows, key=lambda row: (row.get("span"), row["source"], row["path"])):
        origin = sources.all[row["source"]]
        if origin.file or _is_data_file(row["path"], include_hidden):
            url = decode_path(row["url"])
            captures = {
                name.removeprefix(CAPTURE_PREFIX): value
                for name, value in row.items()
                if name.startswith(CAPTURE_PREFIX)
            }
            file = ExternalFile(url, row["size"], row["version"])
            remote = None if is_local(url) else RemoteFile(sources.reader, file)
            given_path = f"{origin.given_root}/{decode_path(row['path'])}"
            source = InputFile(url, captures, remote, given_path=given_path, include_hidden=include_hidden)
            files_by_url.setdefault(url, TableFile(file, source))
    is_single_file = len(sources.all) == 1 and sources.all[0].file
    stale = set() if is_single_file else find_stale_arrow_files(sources.reader, files_by_url)
    return [file for url, file in files_by_url.items() if url not in stale]


def _is_data_file(path: str, include_hidden: bool) -> bool:
    """Return False for the auxiliary files of table writers, such as `_SUCCESS` and `_temporary/*`."""
    *directories, name = parts = path.split("/")
    if log := next((directory for directory in directories if directory in _TABLE_LOG_DIRECTORIES), None):
        raise BadData(
            f"{path} is the log of a {_TABLE_LOG_DIRECTORIES[log]} table, "
            "whose files also hold replaced and deleted rows: "
            "read it with its own library, and give the rows to mldpfs.write"
        )
    if name in _SIDECAR_NAMES or _TEMPORARY_DIRECTORIES.intersection(directories):
        return False
    if not include_hidden and any(part.startswith(".") for part in parts):
        return False
    return get_format_by_suffix(name) is not None or not any(part.startswith(("_", ".")) for part in parts)


def find_table_sources(locations: Iterable[str | os.PathLike[str]], reader: ExternalFileReader) -> list[InputFile]:
    """Return the table files that the paths, directories, globs or URLs in `locations` name."""
    return list_table_sources(
        ImportSources(
            [os.fspath(location) for location in locations],
            reader,
            excluded_directories=(),
            follow_links=True,
            pin_versions=False,
        )
    )


def list_table_sources(sources: ImportSources) -> list[InputFile]:
    """Return the table files in `sources`. Raise NotFound if there are none."""
    if not (files := select_table_files(sources, sources.iter_listing())):
        raise NotFound(f"there is no table file at {sources.all[0].display_url}: check the name")
    return [file.source for file in files]


def select_new_files(base: Table | None, files: list[TableFile]) -> list[TableFile]:
    """Return the `files` whose bytes were not already imported into `base` from the same URL."""
    entries_by_url: dict[str, list[dict[str, Any]]] = {}
    for entry in read_imported_entries(base):
        entries_by_url.setdefault(hash_url(entry["url"]), []).append(entry)

    def needs_import(table_file: TableFile) -> bool:
        """Return whether no earlier import read this content. Raise BadData if the file has grown since one did."""
        file, entries = table_file.file, entries_by_url.get(hash_url(table_file.recorded_url), [])
        matching = [entry for entry in entries if (entry["size"], entry["version"]) == (file.size, file.version)]
        # An entry from format 1 may have a weak version and no digest: then the version is all there is to compare.
        if file.version and any(is_strong_version(file.version) or not entry["digest"] for entry in matching):
            return False
        hashed_entries = [entry for entry in entries if entry["digest"] and 0 < entry["size"] <= file.size]
        digests = (
            _compute_prefix_digests(table_file.source, [entry["size"] for entry in hashed_entries])
            if hashed_entries
            else {}
        )
        matching_sizes = [entry["size"] for entry in hashed_entries if digests[entry["size"]] == entry["digest"]]
        if matching_sizes and file.size not in matching_sizes:
            raise BadData(
                f"{table_file.source} has grown since it was imported, so appending it would double its first rows: "
                "import without `append=True`, or put the new rows in a file of their own"
            )
        return not matching_sizes

    return [file for file, new in zip(files, map_all("blocks", needs_import, files), strict=True) if new]


def read_imported_entries(base: Table | None) -> list[dict[str, Any]]:
    """Return the rows of the side table `imported` of `base`."""
    entries = base.read_side_table("imported") if base else None
    return [] if entries is None else list(entries.to_pylist())


def build_imported_entries(reader: ExternalFileReader, files: list[TableFile], hash_urls: bool = False) -> pa.Table:
    """Return the rows of `imported` for `files`. Raise SourceChanged if one changed since it was listed."""

    def build_entry(table_file: TableFile) -> dict[str, Any]:
        file = table_file.file
        # An ETag stays the same when the same bytes are uploaded again, and a local file's times do not.
        has_stable_version = is_strong_version(file.version) and not (is_local(file.url) or is_archive_member(file.url))
        digest = None if has_stable_version else _compute_prefix_digests(table_file.source, [file.size])[file.size]
        if reader.stat_file(file.url) != file:
            raise make_source_changed_error(file.url)
        return {
            "url": hash_url(table_file.recorded_url) if hash_urls else table_file.recorded_url,
            "size": file.size,
            "version": file.version,
            "digest": digest,
        }

    return pa.Table.from_pylist(map_all("blocks", build_entry, files), IMPORTED_SCHEMA)


def _compute_prefix_digests(source: InputFile, lengths: list[int]) -> dict[int, str]:
    """Return the digest of the first `length` bytes of `source`, for each of `lengths`."""
    hasher, digests, offset = blake3(), {}, 0
    with source.open() as file:
        for length in sorted(lengths):
            while offset < length and (chunk := file.read(min(_HASH_CHUNK_BYTES, length - offset))):
                hasher.update(chunk)
                offset += len(chunk)
            digests[length] = hasher.hexdigest(16)
    return digests
