"""The interface that every store implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from mldpfs.arrow.arrays import Bytes, BytesLike
from mldpfs.errors import Corrupt, MldpfsError

_MAX_SMALL_FILE_BYTES = 1 << 30  # enough for a gc file that lists 16 million objects


class DirectoryEntry(NamedTuple):
    """A file or subdirectory in a listing. `size` is in bytes."""

    name: str
    size: int
    is_directory: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the entry as the server sends it."""
        return {"name": self.name, "size": self.size, "is_directory": self.is_directory}

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> "DirectoryEntry":
        """Parse an entry that the server sent."""
        return cls(document["name"], document["size"], document["is_directory"])


splits_large_reads = ContextVar("splits_large_reads", default=False)


@contextmanager
def split_large_reads() -> Iterator[None]:
    """Let a store send a large read as several parallel requests, which lowers latency and costs more requests.

    It applies to this thread, and to the tasks that it submits to `mldpfs.runtime.pools` inside the block.
    """
    token = splits_large_reads.set(True)
    try:
        yield
    finally:
        splits_large_reads.reset(token)


class Store(ABC):
    """A tree of files, with paths relative to `url`. A store may be pickled, forked and shared by threads."""

    url: str
    creates_atomically: bool  # whether `put_if_absent` is safe with concurrent writers
    endpoint = ""  # distinguishes stores that have the same URL
    legacy_endpoint: str | None = None  # `endpoint` as format 1 computed it, for finding old drafts and cached logs
    conditional_writes = True  # if False, a remote `put_if_absent` checks and writes in two requests

    @abstractmethod
    def read(self, path: str, start: int, stop: int) -> Bytes:
        """Return the bytes from `start` to `stop`, truncated at the end of the file. Raise FileNotFoundError."""

    @abstractmethod
    def get_size(self, path: str) -> int | None:
        """Return the size of a file in bytes, or None if it does not exist."""

    @abstractmethod
    def list_directory(self, path: str) -> list[DirectoryEntry]:
        """Return the direct children of a directory, or an empty list if it does not exist."""

    @abstractmethod
    def put(self, path: str, data: BytesLike) -> None:
        """Write a file durably, replacing any existing one."""

    @abstractmethod
    def put_if_absent(self, path: str, data: bytes) -> bool:
        """Write a file durably unless it exists. Return whether it now contains `data`.

        `data` must be unique to the caller, because a retry recognizes its own earlier write by comparing the bytes.
        """

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file if it exists."""

    def try_put(self, path: str, data: bytes) -> None:
        """Write a small file with no retry, for a caller that can tolerate its loss."""
        self.with_retry_timeout(0).put(path, data)

    def try_delete(self, path: str) -> None:
        """Try briefly to delete a file that may be left behind. Errors are ignored."""
        with suppress(MldpfsError):
            self.with_retry_timeout(2).delete(path)

    def fetch_cards(self) -> Sequence[dict[str, Any]] | None:
        """Return the catalogue cards if the store is a server, which computes them. Otherwise return None."""
        return None

    def with_retry_timeout(self, timeout_seconds: float) -> "Store":
        """Return this store with the retries of each request limited to `timeout_seconds`."""
        return self

    def get_local_path(self, path: str) -> str | None:
        """Return a local path at which the file can be memory-mapped, or None if it must be downloaded."""
        return None

    def read_directory(self, path: str) -> dict[str, bytes]:
        """Return the contents of the small files in a directory by name, skipping any that is deleted meanwhile."""
        contents = {}
        for file in self.list_directory(path):
            if file.size > _MAX_SMALL_FILE_BYTES:
                raise Corrupt(
                    f"{self.url}/{path}/{file.name} has {file.size:,} bytes, and mldpfs writes at most "
                    f"{_MAX_SMALL_FILE_BYTES:,} there: move the file out of the store"
                )
            try:
                contents[file.name] = self.read(f"{path}/{file.name}", 0, file.size).tobytes()
            except FileNotFoundError:
                continue
        return contents
