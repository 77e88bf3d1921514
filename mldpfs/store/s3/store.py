"""A store on S3. The fast clients send the requests; s3fs serves the configurations that they do not implement."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from mldpfs.arrow.arrays import BytesLike
from mldpfs.errors import AccessDenied, InvalidArgument, NotFound, RequestFailed
from mldpfs.store.base import DirectoryEntry, splits_large_reads
from mldpfs.store.fsspec_store import FsspecStore, Listing, open_filesystem
from mldpfs.store.retry import ErrorKind, HttpStatusError
from mldpfs.store.s3.client import FastClient
from mldpfs.store.s3.config import resolve_s3_config
from mldpfs.store.s3.errors import classify_s3_error, get_remedy, get_status_and_code
from mldpfs.store.s3.listing import ListingPage, convert_botocore_listing, parse_listing
from mldpfs.store.s3.signed_requests import compute_content_md5

R = TypeVar("R")

_MAX_FAST_CLIENT_FAILURES = 20  # consecutive requests that only s3fs could serve; then s3fs serves all


class S3Store(FsspecStore):
    """Sends each request with the fast client if the configuration allows it, and otherwise with s3fs."""

    _ENVIRONMENT_ATTRIBUTES = (*FsspecStore._ENVIRONMENT_ATTRIBUTES, "config", "endpoint", "legacy_endpoint")

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self.creates_atomically = True
        self._root = url.partition("://")[2]
        self._bucket = _split_bucket(self._root)
        self._key_prefix = f"{self._root}/".removeprefix(f"{self._bucket}/")

    def _read_environment(self) -> object:
        self.config = resolve_s3_config(self._options)
        self.endpoint = self.config.endpoint_id
        self.legacy_endpoint = self._options.get("endpoint_url") or os.environ.get("AWS_ENDPOINT_URL", "")
        variables = [
            item for item in os.environ.items() if item[0].startswith("AWS_") or item[0].lower().endswith("_proxy")
        ]
        return self.config, self.config.options, sorted(variables)

    def list_directory(self, path: str) -> Listing:
        """Return the entries of a directory. It is empty only if S3 returned a complete listing without keys."""
        try:
            return self._retry(lambda: self._list(path), path)
        except AccessDenied as error:
            if classify_s3_error(error) is not ErrorKind.ACCESS_DENIED:
                raise
            raise AccessDenied(f"{error}. Readers and writers need the s3:ListBucket permission") from error

    def _put_once(self, path: str, data: bytes) -> None:
        try:  # most readers are denied, which must not reset the clients as it would in the retry loop
            self._put(path, data)
        except Exception as error:
            raise RequestFailed(f"cannot write {self.url}/{path}: {error}") from error

    def _read(self, path: str, start: int, stop: int) -> BytesLike:
        read_with_fsspec = super()._read

        def read_available_bytes() -> BytesLike:
            try:
                return read_with_fsspec(path, start, stop)
            except OSError as error:
                if get_status_and_code(error)[0] == 416:
                    return b""
                raise

        def read_with_fast_client(client: FastClient) -> BytesLike:
            return client.read(self._key_prefix + path, start, stop, splits_large_reads.get())

        return self._request_object(path, lambda: self._call_with_fallback(read_with_fast_client, read_available_bytes))

    def _list(self, path: str) -> Listing:
        prefix = f"{self._key_prefix}{path}".rstrip("/")
        prefix = prefix and f"{prefix}/"
        listing: Listing = []
        parameters: dict[str, str] | None = {}
        while parameters is not None:
            page = self._fetch_listing_page({"Prefix": prefix, "Delimiter": "/", **parameters})
            listing += [DirectoryEntry(name.removeprefix(prefix).rstrip("/"), 0, True) for name in page.prefixes]
            listing += [
                DirectoryEntry(entry.key.removeprefix(prefix), entry.size_bytes, False) for entry in page.objects
            ]
            parameters = page.next_parameters
        return [entry for entry in listing if entry.name]  # a directory marker has the prefix itself as its key

    def _fetch_listing_page(self, parameters: dict[str, Any], list_versions: bool = False) -> ListingPage:
        """Fetch one page of objects or of object versions. `parameters` has botocore's names."""

        def fetch_signed(client: FastClient) -> ListingPage:
            return parse_listing(client.signed.fetch_listing(parameters, list_versions))

        def fetch_with_s3fs() -> ListingPage:
            operation = "list_object_versions" if list_versions else "list_objects_v2"
            return convert_botocore_listing(
                self._fs.call_s3(operation, Bucket=self._bucket, **self._fs.req_kw, **parameters)
            )

        return self._call_with_fallback(fetch_signed, fetch_with_s3fs)

    def _get_size(self, path: str) -> int:
        key = self._key_prefix + path

        def get_size_with_s3fs() -> int:  # s3fs's `size` would list the bucket after a miss
            fs = self._fs
            return int(fs.call_s3("head_object", Bucket=self._bucket, Key=key, **fs.req_kw)["ContentLength"])

        return self._request_object(
            path, lambda: self._call_with_fallback(lambda client: client.signed.get_size(key), get_size_with_s3fs)
        )

    def _request_object(self, path: str, request: Callable[[], R]) -> R:
        """Return `request()`, a GET or HEAD of `path`. If it is denied, check whether the key exists.

        S3 responds to a missing key with 403 unless the caller may list the whole bucket.
        """
        try:
            return request()
        except OSError as error:
            if classify_s3_error(error) is not ErrorKind.ACCESS_DENIED:
                raise
            key = self._key_prefix + path
            try:
                page = self._fetch_listing_page({"Prefix": key, "MaxKeys": 1})
            except OSError as listing_error:
                if classify_s3_error(listing_error) in (ErrorKind.ACCESS_DENIED, ErrorKind.PERMANENT):
                    raise error from error.__cause__
                raise
            is_inconclusive = not page.objects and page.next_parameters is not None
            if is_inconclusive or any(entry.key == key for entry in page.objects):
                raise
            raise FileNotFoundError(path) from None

    def _put(self, path: str, data: bytes, exclusive: bool = False) -> None:
        def put_with_s3fs() -> None:
            mode = "create" if exclusive else "overwrite"
            self._fs.pipe_file(self._get_full_path(path), data, mode=mode, ContentMD5=compute_content_md5(data))

        self._call_with_fallback(
            lambda client: client.signed.put(self._key_prefix + path, data, exclusive), put_with_s3fs
        )

    def _put_exclusive(self, path: str, data: bytes) -> None:
        try:
            self._put(path, data, exclusive=True)
        except OSError as error:
            if get_status_and_code(error)[0] != 501:
                raise
            raise InvalidArgument(
                f"{self.url} does not implement create-only writes (HTTP 501 for If-None-Match), so two publishers "
                "could lose a version: pass `single_writer=True` if only one ever runs at a time"
            ) from error

    def _delete(self, path: str) -> None:
        delete_with_s3fs = super()._delete
        self._call_with_fallback(
            lambda client: client.signed.delete(self._key_prefix + path), lambda: delete_with_s3fs(path)
        )

    def _get_full_path(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _connect(self) -> tuple[Any, str]:
        fs, root = open_filesystem(self.url, self.config.build_s3fs_options())
        fs.retries = 1
        fs.connect()
        return fs, root

    def _classify_error(self, error: Exception) -> ErrorKind:
        return classify_s3_error(error)

    def _retry(self, request: Callable[[], R], path: str = "") -> R:
        """Extend the base class's errors with S3-specific causes and remedies."""
        try:
            return super()._retry(request, path)
        except RequestFailed as error:
            if get_status_and_code(error)[1] == "NoSuchBucket":
                raise NotFound(
                    f"there is nothing at {self.url}: the bucket does not exist, so create it first"
                ) from error
            if remedy := get_remedy(error):
                raise RequestFailed(f"{error}: {remedy}") from error.__cause__
            raise

    def _get_fast_client(self) -> FastClient | None:
        """Return this process's fast client, or None if only s3fs supports the configuration."""

        def create_client() -> FastClient | None:
            ca_bundle = self.config.ca_bundle
            if ca_bundle and not self.config.endpoint_url.startswith("http:") and not os.path.isfile(ca_bundle):
                raise InvalidArgument(
                    f"the CA bundle {ca_bundle!r} is not a file: check AWS_CA_BUNDLE and REQUESTS_CA_BUNDLE"
                )
            address = self.config.resolve_bucket_address(self._bucket)
            return address and FastClient(self.config, self._bucket, address)

        return self._client_cache.get_or_create("fast", create_client)

    def _call_with_fallback(self, fast_request: Callable[[FastClient], R], s3fs_request: Callable[[], R]) -> R:
        """Return `fast_request(client)`. Use `s3fs_request()` without a fast client, or after a redirect or 400."""
        client = self._get_fast_client()
        if client is None or client.failure_count >= _MAX_FAST_CLIENT_FAILURES:
            return s3fs_request()
        try:
            result = fast_request(client)
        except HttpStatusError as error:
            if error.status > 400 or classify_s3_error(error) is not ErrorKind.PERMANENT:
                raise
            result = s3fs_request()  # botocore handles more redirects and server dialects
            client.failure_count += 1
        else:
            client.failure_count = 0
        return result


def _split_bucket(root: str) -> str:
    """Return the bucket of `bucket/prefix`. The bucket may be an access point's ARN, which contains slashes."""
    if not root.startswith("arn:"):
        return root.partition("/")[0]
    from s3fs import S3FileSystem  # slow to import

    return str(S3FileSystem(skip_instance_cache=True).split_path(root)[0])
