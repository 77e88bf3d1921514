"""The local disk cache: one size-limited directory, shared by all of a user's processes on a machine.

An entry is a file with the data and a checksum trailer. If the directory is unusable, reads bypass the cache.
"""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from mldpfs.arrow.arrays import Bytes
from mldpfs.cache.mmap_files import map_file, mark_verified
from mldpfs.cache.overflow import OverflowEntries
from mldpfs.cache.quota import get_shared_quota
from mldpfs.runtime.environment import read_variable
from mldpfs.runtime.file_locks import iter_attempts, open_lock_file, try_lock
from mldpfs.spec.byte_sizes import parse_size
from mldpfs.spec.objects import compute_checksum, compute_digest

log = logging.getLogger("mldpfs")

MAX_DEFAULT_SIZE = 1 << 40
_CHECKSUM_BYTES = 8
_KEY = re.compile(r"[0-9a-f]{64}")
_SOURCE_PREFIX_LENGTH = 24  # key digits that derived entries share with their source, to be evicted with it
_ENTRY_LOCK_TIMEOUT_SECONDS = 30  # after this, the downloading process is presumed stalled


def get_default_cache_directory() -> Path:
    """Return MLDPFS_CACHE_DIR, or a per-user directory under /var/tmp."""
    # Not the home directory, which on a cluster is often shared and slow.
    return Path(read_variable("MLDPFS_CACHE_DIR") or f"/var/tmp/mldpfs-{os.getuid()}")


def derive_cache_key(*parts: object) -> str:
    """Return the key of an entry computed from `parts`. It shares a prefix with the first digest or key among them."""
    key = compute_digest(repr(parts).encode())
    source = next((part for part in parts if isinstance(part, str) and _KEY.fullmatch(part)), key)
    return source[:_SOURCE_PREFIX_LENGTH] + key[_SOURCE_PREFIX_LENGTH:]


def _compute_entry_checksum(key: str, data: Bytes) -> bytes:
    """Return the checksum trailer. It depends on `key`, so that a file under the wrong name is invalid."""
    return (compute_checksum(data) ^ int(key[-16:], 16)).to_bytes(_CHECKSUM_BYTES, "little")


def _is_entry_intact(key: str, entry: Bytes) -> bool:
    return entry[-_CHECKSUM_BYTES:].tobytes() == _compute_entry_checksum(key, entry[:-_CHECKSUM_BYTES])


class DiskCache:
    """A cache of byte strings by 64-digit hex key, with least-recently-used eviction. It is safe across processes."""

    def __init__(self, directory: str | os.PathLike[str] | None = None, size: int | str | None = None) -> None:
        self.directory = Path(directory or get_default_cache_directory()).expanduser().absolute()
        self.root = self.directory / "cache-1"
        size = (read_variable("MLDPFS_CACHE_SIZE") or None) if size is None else size
        self._size = None if size is None else parse_size(size)
        self._quota = get_shared_quota(self.root)
        self._overflow = OverflowEntries(self.root / "overflow")
        self._has_warned = False

    def __reduce__(self) -> tuple[object, ...]:
        return DiskCache, (self.directory, self._size)

    @cached_property
    def max_bytes(self) -> int:
        """The size limit. The default is half of the sum of the free disk space and the cache's current size."""
        if self._size is not None:
            return self._size
        with self._suppress_cache_errors():
            self.prepare()
            return min((shutil.disk_usage(self.root).free + self._quota.read_used_bytes()) // 2, MAX_DEFAULT_SIZE)
        return 0

    def prepare(self) -> None:
        """Create the cache's directories, private to this user. Raise OSError if they are unusable."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        self.root.mkdir(0o700, exist_ok=True)
        if not self._is_owned_by_user():
            raise PermissionError(f"{self.directory} belongs to another user")
        self._quota.entries_directory.mkdir(exist_ok=True)
        self._quota.partial_directory.mkdir(exist_ok=True)

    def __contains__(self, key: str) -> bool:
        return os.path.exists(self._quota.entries_directory / key)

    def get(self, key: str) -> Bytes | None:
        """Return a verified mapping of the entry, or None. It is not evicted while the array or a view of it exists."""
        path = self._quota.entries_directory / key
        with self._suppress_cache_errors(), suppress(FileNotFoundError):
            if self._is_owned_by_user():
                entry = map_file(str(path), partial(_is_entry_intact, key), pin=True)
                if entry is not None:
                    return entry[:-_CHECKSUM_BYTES]
                self._quota.discard(path)
        return None

    def get_or_create(self, key: str, produce: Callable[[], Bytes], overflow: bool = False) -> Bytes:
        """Return the entry. If it is missing, one process calls `produce` while the others wait.

        With `overflow`, an entry that does not fit is shared in memory for as long as its creator references it.
        """
        if (cached := self.get(key)) is not None:
            return cached
        with self._lock_entry(key) as descriptor:
            if (cached := self.get(key)) is not None:
                return cached
            uses_overflow = overflow and descriptor is not None
            if uses_overflow and (entry := self._overflow.get(key, partial(_is_entry_intact, key))) is not None:
                return entry[:-_CHECKSUM_BYTES]
            data = produce()
            if descriptor is not None and not self._write(key, descriptor, data) and uses_overflow:
                with suppress(OSError):
                    entry = self._overflow.create(key, [data, _compute_entry_checksum(key, data)])
                    return data if entry is None else entry[:-_CHECKSUM_BYTES]
        cached = self.get(key)
        return data if cached is None else cached

    def replace(self, key: str, data: Bytes) -> None:
        """Store `data` under `key`, overwriting a different entry."""
        cached = self.get(key)
        if cached is None or cached.tobytes() != data.tobytes():
            self.discard(key)
            self.get_or_create(key, lambda: data)

    def discard(self, key: str) -> None:
        """Remove the entry, even if it is in use."""
        with self._suppress_cache_errors():
            self._quota.discard(self._quota.entries_directory / key)

    def discard_with_derived(self, keys: Iterable[str]) -> None:
        """Remove these entries, and every entry whose key `derive_cache_key` derived from one of them."""
        prefixes = {key[:_SOURCE_PREFIX_LENGTH] for key in keys}
        with self._suppress_cache_errors():
            for path, _ in list(self._quota.iter_files()):
                if path.name[:_SOURCE_PREFIX_LENGTH] in prefixes and path.parent == self._quota.entries_directory:
                    self._quota.discard(path)

    def clear(self) -> None:
        """Remove every entry that is not in use."""
        self.prepare()
        self._quota.clear()

    def measure_usage(self) -> tuple[int, int]:
        """Return the number of entries and their total size in bytes."""
        sizes = [status.st_size for _, status in self._quota.iter_files()]
        return len(sizes), sum(sizes)

    def _is_owned_by_user(self) -> bool:
        # The default is in a shared directory, where another user could have created it first.
        return self.root.lstat().st_uid == os.geteuid() and self.directory.stat().st_uid in (0, os.geteuid())

    @contextmanager
    def _lock_entry(self, key: str) -> Iterator[int | None]:
        """Lock the entry's partial file and yield its descriptor.

        Yield None if another process creates the entry meanwhile, the lock times out, or the cache is not writable.
        """
        path = self._quota.partial_directory / key
        with ExitStack() as stack:
            locked_descriptor = None
            with self._suppress_cache_errors():
                self.prepare()
                for _ in iter_attempts(_ENTRY_LOCK_TIMEOUT_SECONDS):
                    if key in self:
                        break
                    descriptor = stack.enter_context(open_lock_file(path))
                    if try_lock(descriptor) and _is_same_file(descriptor, path):
                        locked_descriptor = descriptor
                        stack.callback(self._discard_partial, descriptor, path)
                        break
                    stack.close()
            yield locked_descriptor

    def _write(self, key: str, descriptor: int, data: Bytes) -> bool:
        """Write the locked partial file and rename it to the entry. Return False if there is no space for it."""
        with self._suppress_cache_errors():
            if self._quota.reserve(descriptor, len(data) + _CHECKSUM_BYTES, self.max_bytes):
                with open(descriptor, "wb", closefd=False) as file:
                    file.write(data.data)
                    file.write(_compute_entry_checksum(key, data))
                os.rename(self._quota.partial_directory / key, self._quota.entries_directory / key)
                mark_verified(str(self._quota.entries_directory / key), os.fstat(descriptor))
                return True
        return False

    def _discard_partial(self, descriptor: int, path: Path) -> None:
        """Remove the partial file, unless it has been renamed to the entry."""
        with self._suppress_cache_errors():
            if _is_same_file(descriptor, path):
                self._quota.discard(path)

    @contextmanager
    def _suppress_cache_errors(self) -> Iterator[None]:
        """Suppress OSError, logging a warning for the first one."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "bypassing the cache in %s (%s): set MLDPFS_CACHE_DIR to a writable local directory",
                    self.directory,
                    error,
                )


def _is_same_file(descriptor: int, path: Path) -> bool:
    """Return whether `path` still refers to the file that is open as `descriptor`."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
