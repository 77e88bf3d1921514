"""External files on S3. Each read is conditional on the listed ETag or version id."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from mldpfs.arrow.arrays import BytesLike
from mldpfs.errors import AccessDenied
from mldpfs.external.file_info import ExternalFile, make_source_changed_error
from mldpfs.external.fsspec_files import RemoteFiles
from mldpfs.runtime.pools import submit_task
from mldpfs.store.retry import ErrorKind
from mldpfs.store.s3.errors import get_status_and_code
from mldpfs.store.s3.listing import ListingPage
from mldpfs.store.s3.store import S3Store

_SMALL_OBJECT_BYTES = 1 << 20
_VERSION_MISMATCH_CODES = ("PreconditionFailed", "InvalidRange", "NoSuchVersion", "InvalidArgument")


class S3Files(S3Store, RemoteFiles):
    """Lists and reads the objects of one bucket. A file's version is `etag:ETAG` or `id:VERSION_ID`."""

    def stat_file(self, url: str, pin_versions: bool = False) -> ExternalFile | None:
        if not (key := self._get_key(url)):
            return None

        def send_head() -> Any:
            return self._fs.call_s3("head_object", Bucket=self._bucket, Key=key, **self._fs.req_kw)

        with suppress(FileNotFoundError):
            response = self._retry(lambda: self._request_object(key, send_head), key)
            version_id = response.get("VersionId") if pin_versions else None
            return ExternalFile(url, response["ContentLength"], _format_version(response["ETag"], version_id))
        return None

    def walk(self, url: str, pin_versions: bool, name_prefix: str) -> Iterator[list[ExternalFile]]:
        prefix = self._get_key(f"{url}/{name_prefix}")
        if self._bucket.endswith("--x-s3"):  # a directory bucket lists only prefixes that end with a slash
            prefix = prefix[: prefix.rfind("/") + 1]

        def fetch_page(parameters: dict[str, str], list_versions: bool) -> ListingPage:
            return self._retry(
                partial(self._fetch_listing_page, {"Prefix": prefix, **parameters}, list_versions), prefix
            )

        pin_versions = pin_versions and self._is_versioning_enabled()
        try:
            page = fetch_page({}, pin_versions)
        except AccessDenied:
            if not pin_versions:
                raise
            pin_versions, page = False, fetch_page({}, False)
            logging.getLogger("mldpfs").warning(
                f"{self.url} denies s3:ListBucketVersions, so links use ETags and fail once a file is overwritten"
            )
        while True:
            next_page = page.next_parameters and submit_task("requests", fetch_page, page.next_parameters, pin_versions)
            yield [
                ExternalFile(
                    f"{self.url}/{entry.key}",
                    entry.size_bytes,
                    _format_version(entry.etag, entry.version_id if pin_versions else None),
                )
                for entry in page.objects
            ]
            if not next_page:
                return
            page = next_page.result()

    def read_version(self, file: ExternalFile, start: int, stop: int) -> BytesLike:
        version_type, _, version_value = file.version.partition(":")
        key, read_conditionally = self._get_key(file.url), partial(self._read_conditionally, file, start, stop)
        is_whole_small_object = stop - start == file.size <= _SMALL_OBJECT_BYTES
        try:
            if not (is_whole_small_object and version_type == "etag" and self._is_md5_etag(version_value)):
                return self._retry(read_conditionally, key)
            # The fast client takes less CPU time but sends no condition, so compare the MD5 with the ETag instead.
            data = self.read(key, 0, file.size)
            if hashlib.md5(data.data, usedforsecurity=False).hexdigest() == version_value:
                return data
            verified_data = self._retry(read_conditionally, key)
            self._client_cache.clients["opaque etags"] = True  # the ETags are not MD5s, as under SSE-KMS
            return verified_data
        except FileNotFoundError:
            raise make_source_changed_error(file.url, "has gone") from None

    def _is_md5_etag(self, etag: str) -> bool:
        """Return whether `etag` may be the MD5 of the content. A bucket's first mismatch disables this check."""
        return len(etag) == 32 and "opaque etags" not in self._client_cache.clients

    def _read_conditionally(self, file: ExternalFile, start: int, stop: int) -> bytes:
        """Read a byte range with `VersionId` or `If-Match`. Raise SourceChanged if the object differs."""
        from fsspec.asyn import sync

        fs = self._fs
        version_type, _, version_value = file.version.partition(":")
        request = {
            "Bucket": self._root,
            "Key": self._get_key(file.url),
            "Range": f"bytes={start}-{stop - 1}",
            **fs.req_kw,
        }
        request.update({"VersionId": version_value} if version_type == "id" else {"IfMatch": f'"{version_value}"'})

        async def fetch_range() -> bytes:
            response = await fs._call_s3("get_object", **request)
            async with response["Body"]:
                version_id = response.get("VersionId") if version_type == "id" else None
                if _format_version(response["ETag"], version_id) != file.version:  # some servers ignore the condition
                    raise make_source_changed_error(file.url)
                return bytes(await response["Body"].read())

        try:
            data: bytes = sync(fs.loop, fetch_range)
        except OSError as error:
            if get_status_and_code(error)[1] in _VERSION_MISMATCH_CODES:
                raise make_source_changed_error(file.url) from None
            raise
        if len(data) != stop - start:
            raise make_source_changed_error(file.url)
        return data

    def _is_versioning_enabled(self) -> bool:
        """Return whether the bucket retains old versions, or False if the caller may not query that."""

        def fetch_status() -> bool:
            try:
                return bool(self._fs.call_s3("get_bucket_versioning", Bucket=self._root).get("Status") == "Enabled")
            except OSError as error:
                if self._classify_error(error) not in (ErrorKind.ACCESS_DENIED, ErrorKind.PERMANENT):
                    raise
                return False  # few users have s3:GetBucketVersioning; ETags serve the others

        return self._retry(fetch_status)


def _format_version(etag: str, version_id: str | None) -> str:
    """Return the version string of an object: its version id if it has one, and otherwise its ETag."""
    return f"id:{version_id}" if version_id and version_id != "null" else "etag:" + etag.strip('"')
