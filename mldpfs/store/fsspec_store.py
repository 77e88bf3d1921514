"""A store on any fsspec filesystem, and the base class of the other remote stores."""

import hashlib
import os
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from mldpfs.arrow.arrays import Bytes, BytesLike, as_bytes
from mldpfs.errors import InvalidArgument, MissingDependency
from mldpfs.runtime.environment import read_variable
from mldpfs.runtime.executor import DaemonExecutor
from mldpfs.runtime.fork import ProcessLocal
from mldpfs.runtime.pools import submit_task
from mldpfs.store.base import DirectoryEntry, Store
from mldpfs.store.retry import ErrorKind, call_with_retries, classify_error

R = TypeVar("R")
Listing = list[DirectoryEntry]

DEFAULT_RETRY_TIMEOUT_SECONDS = 120.0
_OPTIONAL_REQUEST_TIMEOUT_SECONDS = 3


def get_default_retry_timeout() -> float:
    """Return MLDPFS_RETRY_SECONDS: for how long a failed request is retried."""
    text = read_variable("MLDPFS_RETRY_SECONDS") or DEFAULT_RETRY_TIMEOUT_SECONDS
    with suppress(ValueError):
        if float(text) >= 0:  # false for NaN, with which no deadline would ever pass
            return float(text)
    raise InvalidArgument(f"MLDPFS_RETRY_SECONDS must be a number of seconds, 0 or more, not {text!r}")


class ClientCache:
    """The clients of one store in one process, by name."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.clients: dict[str, Any] = {}
        self.has_succeeded = False

    def get_or_create(self, name: str, create_client: Callable[[], R]) -> R:
        """Return the client called `name`, calling `create_client` on first use."""
        with self.lock:
            if name not in self.clients:
                self.clients[name] = create_client()
            client: R = self.clients[name]
            return client

    def reset(self) -> None:
        """Discard the clients, so that the next request loads credentials again."""
        self.clients = {}


_client_caches: ProcessLocal[dict[str, ClientCache]] = ProcessLocal(dict)


class FsspecStore(Store):
    """Wraps single-attempt operations in the retry loop.

    A back end overrides the single attempts (`_read`, `_get_size`, `_list`, `_put`, `_put_exclusive` and `_delete`),
    `_connect` and `_classify_error`. Clients are created on first use, separately in each process.
    """

    # Derived from the environment, which holds secrets. A pickle omits them; loading it derives them again.
    _ENVIRONMENT_ATTRIBUTES: tuple[str, ...] = ("_client_cache_key",)

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.url = url
        self.creates_atomically = url.startswith("memory://")  # one process, so the lock in `_put_exclusive` is enough
        self._options = options
        self._retry_timeout_seconds = get_default_retry_timeout()
        self._bind_environment()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._ENVIRONMENT_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind_environment()

    def _bind_environment(self) -> None:
        """Compute the key under which stores with equal settings use the same clients."""
        settings = (self.url, self._options, self._read_environment())
        self._client_cache_key = hashlib.sha256(repr(settings).encode()).hexdigest()

    def _read_environment(self) -> object:
        """Return the settings from the environment that this backend's clients depend on."""
        return sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))

    def with_retry_timeout(self, timeout_seconds: float) -> "FsspecStore":
        store = object.__new__(type(self))  # copy.copy would read the environment again
        vars(store).update(vars(self))
        store._retry_timeout_seconds = min(timeout_seconds, self._retry_timeout_seconds)
        return store

    def read(self, path: str, start: int, stop: int) -> Bytes:
        return as_bytes(self._retry(lambda: self._read(path, start, stop), path) if stop > start else b"")

    def get_size(self, path: str) -> int | None:
        with suppress(FileNotFoundError):
            return self._retry(lambda: self._get_size(path), path)
        return None

    def list_directory(self, path: str) -> list[DirectoryEntry]:
        with suppress(FileNotFoundError):
            return self._retry(lambda: self._list(path), path)
        return []

    def put(self, path: str, data: BytesLike) -> None:
        self._retry(lambda: self._put(path, bytes(data)), path)

    def put_if_absent(self, path: str, data: bytes) -> bool:
        def send_put() -> bool:
            try:
                if self.conditional_writes:
                    self._put_exclusive(path, data)
                else:
                    self._check_and_put(path, data)
            except Exception as error:
                if self._classify_error(error) is not ErrorKind.PRECONDITION_FAILED:
                    raise
                # The file may come from an earlier attempt whose response was lost.
                try:
                    return bytes(self._read(path, 0, len(data) + 1)) == data
                except Exception as read_error:
                    if self._classify_error(read_error) is not ErrorKind.NOT_FOUND:
                        raise
                    raise ConnectionError("the file was deleted during a create-only write") from None
            return True

        return self._retry(send_put, path)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._retry(lambda: self._delete(path), path)

    def try_put(self, path: str, data: bytes) -> None:
        _run_optional_request(self._put_once, path, data)

    def try_delete(self, path: str) -> None:
        _run_optional_request(super().try_delete, path)

    def _put_once(self, path: str, data: bytes) -> None:
        """Write a file with no retry."""
        super().try_put(path, data)

    def _read(self, path: str, start: int, stop: int) -> BytesLike:
        data: bytes = self._fs.cat_file(self._get_full_path(path), start=start, end=stop)
        return data

    def _delete(self, path: str) -> None:
        self._fs.rm_file(self._get_full_path(path))

    def _get_size(self, path: str) -> int:
        return int(self._fs.size(self._get_full_path(path)))

    def _list(self, path: str) -> Listing:
        return [
            DirectoryEntry(info["name"].rstrip("/").rpartition("/")[2], info["size"] or 0, info["type"] == "directory")
            for info in self._fs.ls(self._get_full_path(path), detail=True)
        ]

    def _put(self, path: str, data: bytes) -> None:
        self._fs.makedirs(self._get_full_path(path).rpartition("/")[0], exist_ok=True)
        self._fs.pipe_file(self._get_full_path(path), data)

    def _put_exclusive(self, path: str, data: bytes) -> None:
        """Write `data`, or raise an error of kind PRECONDITION_FAILED if `path` exists."""
        with self._client_cache.lock:
            self._check_and_put(path, data)

    def _check_and_put(self, path: str, data: bytes) -> None:
        """Check and write in two requests, which is not atomic."""
        try:
            self._get_size(path)
        except Exception as error:
            if self._classify_error(error) is not ErrorKind.NOT_FOUND:
                raise
        else:
            raise FileExistsError(path)
        self._put(path, data)

    @property
    def _client_cache(self) -> ClientCache:
        """The clients that this process uses for stores with these settings."""
        caches, key = _client_caches.get(), self._client_cache_key
        return caches.get(key) or caches.setdefault(key, ClientCache())

    @property
    def _fs(self) -> Any:
        return self._client_cache.get_or_create("fsspec", self._connect)[0]

    def _get_full_path(self, path: str) -> str:
        """Return `path` as the fsspec filesystem names it."""
        return f"{self._client_cache.get_or_create('fsspec', self._connect)[1].rstrip('/')}/{path}"

    def _connect(self) -> tuple[Any, str]:
        """Create the fsspec filesystem. Return it and the store's root path in it."""
        return open_filesystem(self.url, self._options)

    def _classify_error(self, error: Exception) -> ErrorKind:
        """Override this to classify a backend's own exception types."""
        return classify_error(error)

    def _retry(self, request: Callable[[], R], path: str = "") -> R:
        """Return `request()`, retrying transient errors. `path` names the target in error messages."""
        url = f"{self.url}/{path}" if path else self.url
        return call_with_retries(request, url, self._retry_timeout_seconds, self._classify_error, self._client_cache)


def _run_optional_request(request: Callable[..., None], *arguments: object) -> None:
    """Wait briefly for `request`, then leave it to a daemon thread, so that a stalled store cannot delay the exit."""
    with suppress(futures.TimeoutError, futures.CancelledError):
        submit_task("requests", request, *arguments).result(_OPTIONAL_REQUEST_TIMEOUT_SECONDS)


_loop_executor = ProcessLocal(lambda: DaemonExecutor(32, "mldpfs-asyncio"))


def open_filesystem(url: str, storage_options: dict[str, Any]) -> tuple[Any, str]:
    """Return a new fsspec filesystem that caches no listing, and the path of `url` in it."""
    import fsspec

    try:
        fs, root = fsspec.url_to_fs(
            url, **{"skip_instance_cache": True, "use_listings_cache": False, **storage_options}
        )
    except ImportError as error:
        raise MissingDependency(f"{url}: {error}") from error
    except (ValueError, TypeError) as error:
        raise InvalidArgument(f"{url} cannot be opened: {error}: check the URL and its fsspec options") from error
    # The loop's standard executor, which resolves host names, would stop when the main thread returns.
    if loop := getattr(fs, "loop", None):
        loop.set_default_executor(_loop_executor.get())
    return fs, root
