"""The base class of the GCS and Azure stores: paginated listings, metadata requests and asynchronous clients."""

import os
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mldpfs.arrow.arrays import BytesLike
from mldpfs.errors import NotFound
from mldpfs.store.base import DirectoryEntry
from mldpfs.store.fsspec_store import FsspecStore, Listing
from mldpfs.store.retry import ErrorKind

R = TypeVar("R")
ObjectInfo = dict[str, Any]  # as from fsspec's `info`: `name` (the key), `size`, `type` and the version fields

CONNECT_TIMEOUT_SECONDS = 5
READ_TIMEOUT_SECONDS = 20  # between two packets of a response
_MIN_METADATA_TIMEOUT_SECONDS = 10  # the first request also obtains a token


class ListingPage(NamedTuple):
    """One page of a listing. `next_token` is None on the last page."""

    objects: list[ObjectInfo]
    next_token: str | None


class BucketStore(FsspecStore):
    """A store whose service has conditional writes. Each primitive makes one attempt; `_retry` repeats it."""

    _ENVIRONMENT_ATTRIBUTES = (*FsspecStore._ENVIRONMENT_ATTRIBUTES, "endpoint")
    _VARIABLE_PREFIXES: tuple[str, ...]  # of the environment variables that configure the client
    legacy_endpoint = ""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self.creates_atomically = True

    def _read_environment(self) -> object:
        self.endpoint = self._resolve_endpoint()
        return self.endpoint, sorted(item for item in os.environ.items() if item[0].startswith(self._VARIABLE_PREFIXES))

    @abstractmethod
    def _resolve_endpoint(self) -> str:
        """Return the service's endpoint for these options and this environment, without sending a request."""

    @abstractmethod
    async def _download(self, fs: Any, bucket: str, key: str, start: int, stop: int, version: ObjectInfo) -> bytes:
        """Return a byte range, truncated at the object's end. Fail a precondition unless `version` is current."""

    @abstractmethod
    async def _upload(self, fs: Any, bucket: str, key: str, data: bytes, create_only: bool) -> None:
        """Write an object. With `create_only`, fail a precondition if it exists."""

    @abstractmethod
    async def _delete_object(self, fs: Any, bucket: str, key: str) -> None:
        """Delete an object."""

    @abstractmethod
    async def _fetch_info(self, fs: Any, bucket: str, key: str) -> ObjectInfo:
        """Return an object's metadata."""

    @abstractmethod
    async def _fetch_page(self, fs: Any, bucket: str, prefix: str, recursive: bool, token: str | None) -> ListingPage:
        """Return one page of a listing. Raise ConnectionError for any other response, so it never looks empty."""

    def list_directory(self, path: str) -> Listing:
        prefix = self._split_path(f"{path}/".lstrip("/"))[1]
        return [
            DirectoryEntry(info["name"].removeprefix(prefix).rstrip("/"), info["size"], info["type"] == "directory")
            for page in self._list_pages(f"{path}/".lstrip("/"), recursive=False)
            for info in page.objects
            if info["name"] != prefix  # a directory marker
        ]

    def _list_pages(self, path_prefix: str, recursive: bool) -> Iterator[ListingPage]:
        """Yield the pages of the objects whose path starts with `path_prefix`, retrying each request."""
        token = None
        while True:
            request = partial(self._run_metadata_request, self._fetch_page, path_prefix, recursive, token)
            try:
                page = self._retry(request, path_prefix)
            except FileNotFoundError as error:
                raise self._make_missing_bucket_error() from error
            yield page
            if not (token := page.next_token):
                return

    def _read(self, path: str, start: int, stop: int) -> BytesLike:
        return self._run_request(self._download, path, start, stop, {})

    def _get_size(self, path: str) -> int:
        return int(self._run_metadata_request(self._fetch_info, path)["size"])

    def _put(self, path: str, data: bytes, create_only: bool = False) -> None:
        try:
            self._run_request(self._upload, path, data, create_only)
        except Exception as error:
            if self._classify_error(error) is ErrorKind.NOT_FOUND:
                raise self._make_missing_bucket_error() from error
            raise

    def _put_exclusive(self, path: str, data: bytes) -> None:
        self._put(path, data, create_only=True)

    def _delete(self, path: str) -> None:
        self._run_request(self._delete_object, path)

    def _run_request(
        self, request: Callable[..., Awaitable[R]], path: str, *arguments: object, timeout: float | None = None
    ) -> R:
        """Run `request(fs, bucket, key, *arguments)` on fsspec's event loop, and wait for its result."""
        from fsspec.asyn import sync

        fs = self._fs
        result: R = sync(fs.loop, request, fs, *self._split_path(path), *arguments, timeout=timeout)
        return result

    def _run_metadata_request(self, request: Callable[..., Awaitable[R]], path: str, *arguments: object) -> R:
        """Run a request whose response is small, so that the retry timeout can limit the whole request."""
        timeout = max(self._retry_timeout_seconds, _MIN_METADATA_TIMEOUT_SECONDS)
        return self._run_request(request, path, *arguments, timeout=timeout)

    def _split_path(self, path: str) -> tuple[str, str]:
        """Return the bucket and the key of `path`, which is relative to the store's URL."""
        bucket, _, key = f"{self._get_root()}/{path}".lstrip("/").partition("/")
        return bucket, key

    def _get_root(self) -> str:
        """Return the store's URL as `bucket/prefix`."""
        return self.url.partition("://")[2]

    def _make_missing_bucket_error(self) -> NotFound:
        return NotFound(f"the bucket or container of {self.url} does not exist: create it, or check the endpoint")


def merge_fsspec_config(protocols: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` over the defaults that fsspec's configuration files and variables give for `protocols`."""
    import fsspec.config

    defaults = {name: value for protocol in protocols for name, value in fsspec.config.conf.get(protocol, {}).items()}
    return defaults | options
