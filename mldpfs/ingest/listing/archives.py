"""Chained fsspec URLs, which name the members of a zip or tar: `zip://train::s3://raw/photos.zip`.

A listing appends paths to its root, so a member's URL has the path last: `zip::s3://raw/photos.zip!/train/1.jpg`.
The archive itself is read as any other source is, with the same credentials, retries and checks for a change.
"""

import lzma
import os
import re
import shutil
import stat
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, Any, NamedTuple

import pyarrow as pa

from mldpfs.errors import BadData, InvalidArgument, MldpfsError
from mldpfs.external.file_info import ExternalFile, format_local_version, make_source_changed_error
from mldpfs.external.file_object import RemoteFile
from mldpfs.external.reader import ExternalFileReader
from mldpfs.external.urls import is_local, strip_url_query
from mldpfs.formats.registry import split_codec

_ARCHIVE_LINK = re.compile(r"(zip|tar)(?:://(.*?))?::(.+)", re.DOTALL)
_CACHE_LINKS = re.compile(r"^(?:(?:simplecache|filecache|blockcache|cached)(?:://)?::)+")
_UNSUPPORTED_LINK = re.compile(r"(libarchive|dir|reference|dask)(?:://.*?)?::|([a-z0-9]+)::\w+://")
_MAX_EXTRACTED_MEMBER_COUNT = 16


class ChainedUrl(NamedTuple):
    protocol: str
    member_path: str
    archive_url: str


def strip_cache_protocols(url: str) -> str:
    """Remove `simplecache::` and its like, which change no bytes."""
    return _CACHE_LINKS.sub("", url)


def parse_chained_url(url: str) -> ChainedUrl | None:
    """Return the first link of `url`, or None if it is not chained."""
    if os.path.exists(url):
        return None
    if match := _ARCHIVE_LINK.fullmatch(url):
        return ChainedUrl(match[1], (match[2] or "").strip("/"), strip_cache_protocols(match[3]))
    if match := _UNSUPPORTED_LINK.match(url):
        raise InvalidArgument(
            f"a chained URL can read a zip or a tar, got the protocol {match[1] or match[2]!r}: extract the files first"
        )
    return None


def select_chain_options(urls: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of the last link, which fsspec nests under its protocol for a chained URL."""
    protocols = (url.rpartition("::")[2].partition("://")[0] for url in urls if "::" in url)
    return next((options[protocol] for protocol in protocols if isinstance(options.get(protocol), dict)), options)


def is_archive_member(url: str) -> bool:
    return url.startswith(("zip::", "tar::"))


class ArchiveAwareReader(ExternalFileReader):
    """Reads the members of the added archives, and delegates any other URL to `reader`."""

    def __init__(self, reader: ExternalFileReader) -> None:
        super().__init__()
        self._fallback_reader = reader
        self._archives: dict[str, _Archive] = {}

    def add_archive(self, protocol: str, file: ExternalFile) -> str:
        """Return the URL of the archive's root directory."""
        root = f"{protocol}::{strip_url_query(file.url)}!"
        self._archives.setdefault(root, _Archive(self, protocol, file))
        return root

    def list_members(self, url: str) -> list[ExternalFile]:
        """Return the members under the directory `url`. The URL of an empty directory ends with a slash."""
        root, archive, path = self._find_archive(url)
        prefix = path + "/" if path else ""
        return [
            ExternalFile(f"{root}/{name}", size, archive.file.version)
            for name, size in archive.get_sizes().items()
            if name.startswith(prefix)
        ]

    def stat_file(self, url: str) -> ExternalFile | None:
        if not is_archive_member(url):
            return self._fallback_reader.stat_file(url)
        _, archive, path = self._find_archive(url)
        size = archive.get_sizes().get(path)
        return None if size is None else ExternalFile(url, size, archive.file.version)

    def read_into(self, file: ExternalFile, start: int, into: memoryview) -> None:
        if not is_archive_member(file.url):
            self._fallback_reader.read_into(file, start, into)
        elif into:
            _, archive, path = self._find_archive(file.url)
            into[:] = archive.read_member(path, start, len(into))

    def get_remote_files(self, url: str) -> Any:
        return self._fallback_reader.get_remote_files(url)

    def _find_archive(self, url: str) -> tuple[str, "_Archive", str]:
        root = max((root for root in self._archives if (url + "/").startswith(root + "/")), key=len)
        return root, self._archives[root], url[len(root) + 1 :]


class _Archive:
    """Opened on first use in each process. Threads may share it."""

    def __init__(self, reader: ExternalFileReader, protocol: str, file: ExternalFile) -> None:
        self.file = file
        self._fallback_reader = reader
        self._protocol = protocol
        self._lock = threading.Lock()
        self._members: dict[str, Any] = {}
        self._sizes: dict[str, int] | None = None
        self._extract_cached = lru_cache(_MAX_EXTRACTED_MEMBER_COUNT)(self._extract_member)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Archive, (self._fallback_reader, self._protocol, self.file)

    def get_sizes(self) -> dict[str, int]:
        """Return the size of each file and empty directory, by path."""
        with self._lock, self._translate_errors():
            if self._sizes is None:
                self._sizes = self._read_index()
            return self._sizes

    def read_member(self, path: str, start: int, size_bytes: int) -> bytes:
        is_whole = size_bytes == self.get_sizes()[path]
        with self._lock, self._translate_errors():
            if is_whole or self._protocol == "tar":
                with self._open_member(path) as member:
                    member.seek(start)
                    data = member.read(size_bytes)
            else:  # seeking in a compressed member would decompress it from its start each time
                data = self._extract_cached(path).read_at(size_bytes, start)
            self._check_unchanged()
            if len(data) != size_bytes:
                raise EOFError(f"the member {path!r} is truncated")
            return data

    def _read_index(self) -> dict[str, int]:
        stream = self._open_seekable()
        self._reader: zipfile.ZipFile | tarfile.TarFile
        entries: list[tuple[str, int, Any]]
        if self._protocol == "zip":
            self._reader = zipfile.ZipFile(stream)
            entries = [(info.filename, info.file_size, info) for info in self._reader.infolist()]
        else:
            self._reader = tarfile.open(fileobj=stream, mode="r:")  # noqa: SIM115
            entries = [(info.name + "/" if info.isdir() else info.name, info.size, info) for info in self._reader]
        sizes = {}
        for name, size, info in entries:  # as on extraction, the last member of a name wins
            if path := name.removeprefix("./").lstrip("/"):
                self._members[path] = info
                sizes[path] = size
                if isinstance(info, tarfile.TarInfo) and info.islnk():
                    sizes[path] = sizes.get(info.linkname.removeprefix("./"), 0)
                elif _is_special_member(info):
                    sizes[path] = -1
        parents = {path[: match.end()] for path in sizes for match in re.finditer("/(?=.)", path)}
        return {path: size for path, size in sizes.items() if path not in parents}

    def _open_seekable(self) -> IO[bytes]:
        """Return the archive as a local file without outer compression, copied to TMPDIR where it is not one."""
        codec = split_codec(self.file.url)[1]
        if is_local(self.file.url) and codec is None:
            return pa.OSFile(self.file.url)  # type: ignore[no-any-return]
        with RemoteFile(self._fallback_reader, self.file).open_sequential() as stream:
            if codec == "xz":
                return _copy_to_temporary_file(lzma.LZMAFile(stream))  # type: ignore[no-any-return]
            return _copy_to_temporary_file(pa.CompressedInputStream(stream, codec) if codec else stream)  # type: ignore[no-any-return]

    def _open_member(self, path: str) -> IO[bytes]:
        if isinstance(self._reader, zipfile.ZipFile):
            return self._reader.open(self._members[path])
        member = self._reader.extractfile(self._members[path])
        assert member is not None  # a listing rejects special members
        return member

    def _extract_member(self, path: str) -> pa.NativeFile:
        with self._open_member(path) as member:
            return _copy_to_temporary_file(member)

    def _check_unchanged(self) -> None:
        if is_local(self.file.url) and format_local_version(os.stat(self.file.url)) != self.file.version:
            raise make_source_changed_error(self.file.url)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (MldpfsError, PermissionError):
            raise
        except (
            zipfile.BadZipFile,
            tarfile.TarError,
            OSError,
            EOFError,
            RuntimeError,
            zlib.error,
            lzma.LZMAError,
        ) as error:
            self._check_unchanged()
            raise BadData(f"{strip_url_query(self.file.url)} cannot be read as a {self._protocol}: {error}") from error


def _is_special_member(info: zipfile.ZipInfo | tarfile.TarInfo) -> bool:
    if isinstance(info, zipfile.ZipInfo):
        return stat.S_ISLNK(info.external_attr >> 16)
    return not (info.isfile() or info.isdir())


def _copy_to_temporary_file(stream: Any) -> pa.NativeFile:
    """Return a copy that is deleted once it is closed or unreferenced."""
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy, 1 << 20)
        copy.flush()
        return pa.OSFile(copy.name)
