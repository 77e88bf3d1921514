"""External files on any fsspec filesystem. They reuse the stores' connections and retry loop."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

from mldpfs.arrow.arrays import BytesLike
from mldpfs.errors import BadData
from mldpfs.external.file_info import ExternalFile, make_source_changed_error
from mldpfs.external.urls import strip_url_query
from mldpfs.runtime.pools import map_all
from mldpfs.store.fsspec_store import FsspecStore

# The keys of fsspec's `info` that change with a file's bytes, on the various filesystems.
_VERSION_FIELDS = ("ETag", "etag", "generation", "md5Hash", "sha256", "blob_id", "Last-Modified", "mtime")
_SHORT_TIMEOUT_SECONDS = 10


class RemoteFiles(FsspecStore):
    """Lists and reads the files of one bucket or host."""

    def stat_file(self, url: str, pin_versions: bool = False) -> ExternalFile | None:
        """Return the file at `url`, or None for a directory or a missing file. See `walk` for `pin_versions`."""
        with suppress(FileNotFoundError):
            info = self._retry(lambda: self._fs.info(self._get_filesystem_path(url)), self._get_key(url))
            if info["type"] != "directory":
                return self._convert_info(url, info)
        return None

    def stat_with_short_timeout(self, url: str, pin_versions: bool) -> ExternalFile | None:
        """Like `stat_file`, but stop retrying early, so that a wrong address does not look like a hang."""
        return cast(RemoteFiles, self.with_retry_timeout(_SHORT_TIMEOUT_SECONDS)).stat_file(url, pin_versions)

    def walk(self, url: str, pin_versions: bool, name_prefix: str) -> Iterator[list[ExternalFile]]:
        """Yield pages of the entries under the directory `url`, including all that start with `name_prefix`.

        `pin_versions` requests versions that stay readable after the file is overwritten, if the service has them.
        """
        root = self._get_filesystem_path(url).rstrip("/") + "/"
        infos = self._retry(lambda: self._fs.find(root, withdirs=True, detail=True), self._get_key(url))
        entries = [
            self._convert_info(f"{url}/{name.removeprefix(root)}", info)
            for name, info in infos.items()
            if name.startswith(root) and name != root
        ]
        files = [file for file in entries if not file.url.endswith("/")]
        if files and self.stat_file(files[0].url) != files[0]:  # `info` has more fields than `find`
            files = list(filter(None, map_all("requests", self.stat_file, [file.url for file in files])))
        yield [file for file in entries if file.url.endswith("/")] + files

    def read_version(self, file: ExternalFile, start: int, stop: int) -> BytesLike:
        """Return a byte range of `file`. Raise SourceChanged if its version is no longer available."""
        try:
            data: bytes = self._retry(
                lambda: self._fs.cat_file(self._get_filesystem_path(file.url), start=start, end=stop),
                self._get_key(file.url),
            )
        except FileNotFoundError:
            raise make_source_changed_error(file.url, "has gone") from None
        if len(data) == file.size != stop - start:
            raise BadData(f"{strip_url_query(file.url)} is large, and its server sends no ranges: download it first")
        if len(data) != stop - start or self.stat_file(file.url) != file:
            raise make_source_changed_error(file.url)
        return data

    def _get_key(self, url: str) -> str:
        """Return `url` relative to the host or bucket, without an HTTP query."""
        return strip_url_query(url)[len(self.url) + 1 :]

    def _get_filesystem_path(self, url: str) -> str:
        """Return `url` as the fsspec filesystem names it."""
        return str(self._fs._strip_protocol(url))

    def _convert_info(self, url: str, info: dict[str, Any]) -> ExternalFile:
        """Convert fsspec's `info` for `url`. The size is -1 if the server reports none."""
        if info["type"] == "directory":
            return ExternalFile(url.rstrip("/") + "/", 0, "")
        # On the memory filesystem, each write creates a new file.
        names = ("created",) if self.url.startswith("memory://") else _VERSION_FIELDS
        fields = [f"{name}={info[name]}" for name in names if info.get(name)]
        return ExternalFile(
            url, -1 if info["size"] is None else info["size"], "info:" + ",".join(fields) if fields else ""
        )
