"""The disk cache's quota: space is reserved before each write, and freed by evicting the least recently used entries.

A usage file stores the total size. If it is corrupt, it is rebuilt by scanning the directory. A locked file is being
written or is mapped, so it is not evicted and still counts towards the total.
"""

import os
import re
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from mldpfs.runtime.file_locks import iter_attempts, open_lock_file, try_lock
from mldpfs.runtime.fork import ProcessLocal

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_USAGE_RECORD = struct.Struct("<qq")  # the total size and its bitwise complement
_DISK_BLOCK_BYTES = 4096
_LOCK_TIMEOUT_SECONDS = 10
_RESCAN_DELAY_FACTOR = 10  # a scan that frees too little delays the next by this multiple of its CPU time

# Only one thread per process polls the usage file's lock: many polling threads would starve the one that holds it.
_thread_lock = ProcessLocal(threading.Lock)


def _round_to_blocks(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


class DiskQuota:
    """Tracks and limits the size of one cache directory, across processes."""

    def __init__(self, root: Path) -> None:
        self.entries_directory = root / "entries"
        self.partial_directory = root / "partial"
        self._usage_file = root / "tally"
        self._used_bytes = 0
        self._eviction_candidates: list[tuple[int, Path]] = []
        self._has_removed_partials = False
        self._lock_timed_out = False
        self._next_scan_time = 0.0

    def iter_files(self) -> Iterator[tuple[Path, os.stat_result]]:
        """Yield the path and status of every partial file and entry."""
        # Partial files first: one that is renamed meanwhile is then counted twice rather than missed.
        yield from _iter_entry_files(self.partial_directory)
        yield from _iter_entry_files(self.entries_directory)

    def reserve(self, descriptor: int, size: int, max_bytes: int) -> bool:
        """Grow the partial file to `size`, evicting entries to stay within `max_bytes`. Return whether it fits."""
        if _round_to_blocks(size) > max_bytes:
            return False
        with self._lock_usage():
            if not self._has_removed_partials:
                self._has_removed_partials = True
                for path, _ in _iter_entry_files(self.partial_directory):
                    self._evict(path)
            start_time, has_scanned = time.thread_time(), False
            while self._used_bytes + _round_to_blocks(size) > max_bytes:
                if self._eviction_candidates:
                    last_used, path = self._eviction_candidates.pop()
                    self._evict(path, unless_used_after=None if has_scanned else last_used)
                elif has_scanned:
                    self._next_scan_time = time.monotonic() + _RESCAN_DELAY_FACTOR * (time.thread_time() - start_time)
                    return False
                elif time.monotonic() < self._next_scan_time:
                    return False
                else:
                    self._scan_files()
                    has_scanned = True
            self._used_bytes += _round_to_blocks(size) - _round_to_blocks(os.fstat(descriptor).st_size)
            os.ftruncate(descriptor, size)
            return True

    def discard(self, path: Path) -> None:
        """Remove a file whether or not it is in use."""
        if not path.exists():
            return
        # An exception that left `_lock_usage` would invalidate the usage file, and force a scan of the directory.
        with self._lock_usage(), suppress(FileNotFoundError):
            size = path.stat().st_size
            path.unlink()
            self._used_bytes -= _round_to_blocks(size)

    def clear(self) -> None:
        """Evict every file that is not in use."""
        with self._lock_usage():
            self._scan_files()
            while self._eviction_candidates:
                self._evict(self._eviction_candidates.pop()[1])

    def read_used_bytes(self) -> int:
        with self._lock_usage():
            return self._used_bytes

    @contextmanager
    def _lock_usage(self) -> Iterator[None]:
        """Lock the usage file and load it into `_used_bytes`. Write that back if the block succeeds."""
        with _thread_lock.get(), open_lock_file(self._usage_file) as descriptor:
            # After one timeout, fail immediately: a suspended lock holder must not delay every read.
            timeout_seconds = 0 if self._lock_timed_out else _LOCK_TIMEOUT_SECONDS
            is_locked = try_lock(descriptor) or any(try_lock(descriptor) for _ in iter_attempts(timeout_seconds))
            self._lock_timed_out = not is_locked
            if not is_locked:
                raise TimeoutError(f"a stopped process holds the lock on {self._usage_file}")
            record = os.pread(descriptor, _USAGE_RECORD.size, 0).ljust(_USAGE_RECORD.size, b"\0")
            self._used_bytes, complement = _USAGE_RECORD.unpack(record)
            if self._used_bytes != ~complement or self._used_bytes < 0:
                self._scan_files()
            os.pwrite(descriptor, bytes(_USAGE_RECORD.size), 0)  # invalid until rewritten, so a crash forces a scan
            yield
            os.pwrite(descriptor, _USAGE_RECORD.pack(self._used_bytes, ~self._used_bytes), 0)

    def _scan_files(self) -> None:
        """Recompute the total size, and list the eviction candidates with the least recently used last."""
        files = list(self.iter_files())
        self._used_bytes = sum(_round_to_blocks(status.st_size) for _, status in files)
        self._eviction_candidates = sorted(((status.st_atime_ns, path) for path, status in files), reverse=True)

    def _evict(self, path: Path, unless_used_after: int | None = None) -> None:
        """Remove the file, unless it is locked or was accessed after `unless_used_after` (in nanoseconds)."""
        with suppress(FileNotFoundError), open_lock_file(path, create=False) as descriptor:
            status = os.fstat(descriptor)
            if unless_used_after is not None and status.st_atime_ns > unless_used_after:
                return
            if try_lock(descriptor) and os.path.samestat(status, path.stat()):
                path.unlink()
                self._used_bytes -= _round_to_blocks(status.st_size)


_quota_by_root: WeakValueDictionary[Path, DiskQuota] = WeakValueDictionary()


def get_shared_quota(root: Path) -> DiskQuota:
    """Return this process's quota of `root`, so that the sources of a mixture share its scans and eviction list."""
    return _quota_by_root.setdefault(root, DiskQuota(root))


def _iter_entry_files(directory: Path) -> Iterator[tuple[Path, os.stat_result]]:
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            if _ENTRY_NAME.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    yield Path(entry.path), entry.stat()
