"""Resolves and lists import sources, as tables of `LISTING_SCHEMA` plus `source`, the index of each file's source."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.errors import AccessDenied, BadData, InvalidArgument, NotFound
from mldpfs.external.file_info import ExternalFile
from mldpfs.external.reader import ExternalFileReader
from mldpfs.external.urls import is_local, normalize_url, strip_url_query
from mldpfs.ingest.listing.archives import (
    ArchiveAwareReader,
    is_archive_member,
    parse_chained_url,
    strip_cache_protocols,
)
from mldpfs.ingest.listing.exclusions import Exclusions
from mldpfs.ingest.listing.pattern import Pattern
from mldpfs.ingest.listing.walker import DIRECTORY_MODE, FILE_MODE, DirectoryWalker, ListingEntry
from mldpfs.spec.path_encoding import encode_path
from mldpfs.spec.refs import reject_url_password

# `path` and `url` are in the stored form of `spec.path_encoding`.
LISTING_SCHEMA = pa.schema(
    {"path": pa.string(), "size": pa.int64(), "version": pa.string(), "mode": pa.int32(), "url": pa.string()}
)
MAX_LOGGED_SOURCES = 100
_BATCH_ROW_COUNT = 8192
_WILDCARD = re.compile(r"[*?\[]")
_NOT_RELATIVE = r"(^|/)\.{0,2}(/|$)|\x00"


@dataclass(frozen=True)
class ImportSource:
    """A directory, a glob or one file. Listed paths are relative to `root`."""

    url: str
    root: str
    glob: str | None = None
    file: ExternalFile | None = None
    given_root: str = ""  # the part of `root` that the user wrote

    @property
    def is_directory(self) -> bool:
        return self.glob is None and self.file is None

    @property
    def display_url(self) -> str:
        return encode_path(strip_url_query(self.url))


class ImportSources:
    """The distinct sources of one import.

    `excluded_directories` are the store and the cache. `pin_versions` requests file versions that stay readable after
    an overwrite.
    """

    def __init__(
        self,
        locations: Sequence[str],
        reader: ExternalFileReader,
        excluded_directories: Sequence[str],
        follow_links: bool,
        pin_versions: bool,
        exclusions: Exclusions | None = None,
    ) -> None:
        if not locations or not all(locations):
            raise InvalidArgument("name at least one source: a directory, a file, a glob or a URL")
        self.reader = ArchiveAwareReader(reader)
        self.exclusions = exclusions or Exclusions()
        self._pin_versions = pin_versions
        self._excluded_directories = excluded_directories
        self._local_archives: list[str] = []
        self.all = list({source.url: source for source in map(self._resolve_source, locations)}.values())
        for source in self.all:
            if source.is_directory and any(
                _is_same_location(source.root, directory) for directory in excluded_directories
            ):
                raise InvalidArgument(f"{source.url} is the store or the cache itself: keep those in another directory")
        local = [source.url if source.file else source.root for source in self.all if is_local(source.url)]
        self._walker = DirectoryWalker(
            local, list(filter(is_local, excluded_directories)), follow_links, self.exclusions
        )
        for path in self._local_archives:
            self._walker.build_entry(path, os.stat(path))  # so that the timestamp wait covers it

    def iter_listing(self) -> Iterator[pa.Table]:
        """Yield the files and empty directories, unordered. After the last, any write changes a file's version."""
        file_count = 0
        for source_index, source in enumerate(self.all):
            entry_count, skipped_before = 0, self.exclusions.skipped_count
            for rows in () if self._should_skip_source(source) else self._list(source):
                if source.glob:
                    rows = rows.filter(_matches_glob(source.glob, rows["path"], self.exclusions.include_hidden))
                entry_count += len(rows)
                file_count += len(rows["mode"].filter(pc.not_equal(rows["mode"], DIRECTORY_MODE)))
                yield rows.append_column("source", pa.repeat(source_index, len(rows)))
            if not entry_count and (source.glob or self.exclusions.skipped_count == skipped_before):
                raise self._build_empty_error(source)
        if not file_count:
            raise self._build_empty_error(self.all[0])
        self.exclusions.log_skipped()
        self._walker.wait_for_timestamp_tick()

    def _build_empty_error(self, source: ImportSource) -> NotFound:
        problem = f"there is nothing at {source.display_url} to import"
        if source.is_directory and is_local(source.url):
            problem += ", as the directory is empty or holds no files to keep"
        return NotFound(f"{problem}: {'; '.join(self.exclusions.describe_skipped()) or 'check the name'}")

    def _should_skip_source(self, source: ImportSource) -> bool:
        """Return whether to skip a source for its own name. Several sources may come from a shell's `*`."""
        is_only_source = len(self.all) == 1
        if source.glob or (is_only_source and source.is_directory):
            return False
        return self.exclusions.should_skip(source.display_url.rpartition("/")[2], source.is_directory, is_only_source)

    def _resolve_source(self, location: str) -> ImportSource:
        """Return the source for a path, glob, URL or chained URL as the user wrote it."""
        location = strip_cache_protocols(location)
        if chained := parse_chained_url(location):
            if self._pin_versions:
                raise InvalidArgument("the members of an archive cannot be linked: extract it, or omit `link=True`")
            archive = self._resolve_source(chained.archive_url)
            file = archive.file and self.reader.stat_file(archive.url)
            if file is None:
                raise NotFound(f"there is no archive at {archive.display_url}: a chained URL must end with one file")
            if is_local(file.url):
                self._local_archives.append(file.url)
            root = self.reader.add_archive(chained.protocol, _check_size_is_known(file))
            source = self._locate(f"{root}/{chained.member_path}".rstrip("/"), len(root))
            return replace(source, given_root=source.root[len(root) :])
        source = self._locate(normalize_url(location))
        if not is_local(source.url):
            return replace(source, given_root=source.root)
        given_names = os.path.normpath(location.rpartition("://")[2]).split("/")
        names_below_root = source.url[len(source.root) :].strip("/")
        below_count = len(names_below_root.split("/")) if names_below_root else 0
        return replace(source, given_root="/".join(given_names[: max(len(given_names) - below_count, 0)]))

    def _locate(self, url: str, path_offset: int = 0) -> ImportSource:
        """Return what `url` names. No wildcard is expanded before `path_offset`."""
        if is_archive_member(url):
            if file := self.reader.stat_file(url):
                return ImportSource(url, url.rpartition("/")[0], file=file)
            if wildcard := _WILDCARD.search(url, path_offset):
                root = url[: wildcard.start()].rpartition("/")[0]
                return ImportSource(url, root, glob=url[len(root) + 1 :])
            return ImportSource(url, url)
        reject_url_password(url)
        directory = url.rpartition("/")[0] or "/"
        if is_local(url) and os.path.exists(url):
            return (
                ImportSource(url, url)
                if os.path.isdir(url)
                else ImportSource(url, directory, file=ExternalFile(url, 0, ""))
            )
        with suppress(AccessDenied):  # a policy for `prefix/*` does not cover the key `prefix`
            if not is_local(url) and (
                file := self.reader.get_remote_files(url).stat_with_short_timeout(url, self._pin_versions)
            ):
                return ImportSource(url, directory, file=file)
        if (wildcard := _WILDCARD.search(url)) and not url.startswith("http"):
            root = url[: wildcard.start()].rpartition("/")[0]
            if os.path.isdir(root or "/") or ("://" in root and not root.endswith("/")):
                return ImportSource(url, root or "/", glob=url[len(root) + 1 :])
        if is_local(url):
            raise NotFound(f"there is nothing at {url}: check the name")
        return ImportSource(url, url)

    def _list(self, source: ImportSource) -> Iterator[pa.Table]:
        """Yield the entries of `source` in batches, before its glob is applied."""
        if source.file:
            name = source.url.rpartition("/")[2]
            if is_local(source.url):
                entry = self._walker.build_entry(name, os.stat(source.url))
            else:
                entry = source.display_url.rpartition("/")[2], source.file.size, source.file.version, FILE_MODE
            yield _validate_listing(
                _build_listing([entry], source.root).set_column(4, "url", pa.array([encode_path(source.url)]))
            )
        elif is_local(source.url):
            walk = self._walker.walk(source.root, _make_path_filter(source.glob))
            while batch := list(islice(walk, _BATCH_ROW_COUNT)):
                yield _build_listing(batch, source.root)
        elif is_archive_member(source.root):
            members = self._iter_entries_under(source.root, self.reader.list_members(source.root))
            while batch := list(islice(members, _BATCH_ROW_COUNT)):
                yield _validate_listing(_build_listing(batch, source.root))
        else:
            path_prefix = _WILDCARD.split(source.glob or "")[0]
            for page in self.reader.get_remote_files(source.root).walk(source.root, self._pin_versions, path_prefix):
                yield _validate_listing(_build_listing(list(self._iter_entries_under(source.root, page)), source.root))

    def _iter_entries_under(self, root: str, files: Iterable[ExternalFile]) -> Iterator[ListingEntry]:
        """Yield the entries for a flat listing of `root`, without excluded paths."""
        excluded_directories = tuple(
            directory + "/" for directory in self._excluded_directories if directory.startswith(root + "/")
        )
        for url, size, version in files:
            if (path := url[len(root) + 1 :]) and not url.startswith(excluded_directories):
                is_directory = path[-1] == "/" and not size
                path = path[:-1] if is_directory else path
                if not self.exclusions.should_skip_listed(root, path, is_directory):
                    yield (path, 0, "", DIRECTORY_MODE) if is_directory else (path, size, version, FILE_MODE)


def _build_listing(entries: Sequence[ListingEntry], root: str) -> pa.Table:
    if not entries:
        return LISTING_SCHEMA.empty_table()
    paths, *rest = zip(*entries, strict=True)
    if not "".join(paths).isascii():
        paths = tuple(map(encode_path, paths))
    columns = [pa.array(values, field.type) for values, field in zip([paths, *rest], LISTING_SCHEMA)]
    urls = pc.binary_join_element_wise(encode_path(root.removesuffix("/") if root == "/" else root), columns[0], "/")
    return pa.Table.from_arrays([*columns, urls], schema=LISTING_SCHEMA)


def _validate_listing(rows: pa.Table) -> pa.Table:
    """Return `rows`. Raise BadData for an object key that is not a relative path, or for an unknown size."""
    if len(invalid_urls := rows["url"].filter(pc.match_substring_regex(rows["path"], _NOT_RELATIVE))):
        raise BadData(
            f"{invalid_urls[0].as_py()!r} cannot be a file's path, for its '//', '.' or '..': rename the object"
        )
    if len(unsized_urls := rows["url"].filter(pc.less(rows["size"], 0))):
        _check_size_is_known(ExternalFile(unsized_urls[0].as_py(), -1, ""))
    return rows


def _check_size_is_known(file: ExternalFile) -> ExternalFile:
    if file.size < 0 and is_archive_member(file.url):
        raise BadData(f"{file.url} is a symbolic link or a device: extract the archive, or skip it with `exclude=`")
    if file.size < 0:
        raise BadData(f"{strip_url_query(file.url)} has no known size: download it first")
    return file


def _is_same_location(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other) if is_local(one) and is_local(other) else one == other


def _matches_glob(glob: str, paths: pa.ChunkedArray, include_hidden: bool) -> pa.ChunkedArray:
    """Return which `paths` match `glob` or lie under a match. As in a shell, `*` does not match a hidden name."""
    if "**" in glob:  # it matches at any depth, so as a descendant any hidden name would match too
        return pc.or_(*(Pattern(text, False, include_hidden).matches(paths) for text in (glob, glob + "/**")))
    return Pattern(glob, False, include_hidden, descendants=True).matches(paths)


def _make_path_filter(glob: str | None) -> Callable[[str, bool], bool]:
    """Return a filter that prunes the directories under which `glob` cannot match."""
    if glob is None:
        return lambda path, is_directory: True
    parts = glob.partition("**")[0].replace("[^", "[!").split("/")[: -1 if "**" in glob else None]

    def can_match(path: str, is_directory: bool) -> bool:
        names = path.split("/")
        return (is_directory or len(names) >= len(parts)) and all(map(fnmatchcase, names, parts))

    return can_match
