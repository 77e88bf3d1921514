"""Reads external files, local or remote, and checks that each is still the version that was listed."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from mldpfs.errors import NotPermitted
from mldpfs.external.file_info import ExternalFile, format_local_version, make_source_changed_error
from mldpfs.external.urls import get_root_url, is_local, normalize_url, select_storage_options
from mldpfs.runtime.buffers import allocate_pooled_buffer
from mldpfs.runtime.environment import read_variable

if TYPE_CHECKING:
    from mldpfs.external.fsspec_files import RemoteFiles


def _read_local(file: ExternalFile, start: int, buffer: memoryview) -> None:
    """Fill `buffer` from offset `start` of a local file. Raise SourceChanged unless its version matches."""
    url, size, version = file
    try:
        descriptor = os.open(url, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
    except (FileNotFoundError, NotADirectoryError):
        raise make_source_changed_error(url, "has gone") from None
    try:
        while buffer and (read_bytes := os.preadv(descriptor, [buffer], start)):
            buffer, start = buffer[read_bytes:], start + read_bytes
        file_stat = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if buffer or file_stat.st_size != size or format_local_version(file_stat) != version:
        raise make_source_changed_error(url)


class ExternalFileReader:
    """Reads import sources and link targets. It is thread-safe, and survives forks and pickling."""

    def __init__(
        self,
        storage_options: dict[str, Any] | None = None,
        allow_links: str | Sequence[str] | None = None,
        store_url: str = "",
    ) -> None:
        """Configure the reader. `allow_links` lists the prefixes that links may point into.

        If `store_url` is given, `storage_options` belong to that store, and are sent only to its endpoint.
        """
        self._store_url = store_url
        self._storage_options = storage_options or {}
        self._remote_files: dict[str, RemoteFiles] = {}
        allow_links = read_variable("MLDPFS_ALLOW_LINKS") if allow_links is None else allow_links
        prefixes = allow_links.split(",") if isinstance(allow_links, str) else map(os.fspath, allow_links)
        self._allowed_prefixes = tuple(
            _resolve_symlinks(normalize_url(prefix.strip())).rstrip("/") + "/" for prefix in prefixes if prefix.strip()
        )

    def check_allowed(self, url: str) -> None:
        """Raise NotPermitted unless `url` is under an allowed prefix.

        A manifest is untrusted input, so it must not determine which files or hosts this process accesses.
        """
        if not _is_safe_url(url):
            raise NotPermitted(f"this version links to {url!r}, which is relative or contains '..' or NUL")
        if not (self._allowed_prefixes and (_resolve_symlinks(url) + "/").startswith(self._allowed_prefixes)):
            directory = _resolve_symlinks(url).rpartition("/")[0]
            raise NotPermitted(
                f"this version links to files in {directory}: if you trust it, allow that directory or a parent "
                "with `allow_links=` or MLDPFS_ALLOW_LINKS"
            )

    def read(self, file: ExternalFile, start: int, stop: int) -> memoryview:
        """Return the bytes of `file` from `start` to `stop`. Raise SourceChanged if its version has changed."""
        data = allocate_pooled_buffer(stop - start)
        self.read_into(file, start, data)
        return data

    def read_into(self, file: ExternalFile, start: int, buffer: memoryview) -> None:
        """Fill `buffer` from offset `start` of `file`. Raise SourceChanged if its version has changed."""
        if is_local(file.url):
            _read_local(file, start, buffer)
        elif buffer:
            buffer[:] = self.get_remote_files(file.url).read_version(file, start, start + len(buffer))  # type: ignore[assignment]

    def stat_file(self, url: str) -> ExternalFile | None:
        """Return the current size and version of the file at `url`, or None if it does not exist."""
        if not is_local(url):
            return self.get_remote_files(url).stat_file(url)
        with suppress(FileNotFoundError):
            file_stat = os.stat(url)
            return ExternalFile(url, file_stat.st_size, format_local_version(file_stat))
        return None

    def get_remote_files(self, url: str) -> "RemoteFiles":
        """Return the client for the bucket or host of `url`, creating it on first use."""
        root = get_root_url(url)
        if root not in self._remote_files:
            from mldpfs.external.factory import open_remote_files  # slow to import

            self._remote_files[root] = open_remote_files(
                root, select_storage_options(root, self._store_url, self._storage_options)
            )
        return self._remote_files[root]


def _resolve_symlinks(url: str) -> str:
    """Return the real path of a local URL, and a remote URL unchanged."""
    return os.path.realpath(url) if is_local(url) else url


def _is_safe_url(url: str) -> bool:
    """Return whether a prefix check is reliable for `url`. It is not for a remote URL that contains `..`."""
    if "\0" in url:
        return False
    if is_local(url):
        return True
    return "://" in url and ".." not in unquote(url).replace("\\", "/").split("/")
