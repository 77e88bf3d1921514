"""Memory-mapped files, verified once per process."""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress

from mldpfs.arrow.arrays import Bytes
from mldpfs.runtime.memory import map_descriptor

MAX_VERIFIED_COUNT = 500_000
_verified: set[int] = set()


def map_file(path: str, is_intact: Callable[[Bytes], bool], pin: bool = False) -> Bytes | None:
    """Map the file read-only, or return None if `is_intact` rejects it. No descriptor stays open.

    `pin` takes a shared lock, which prevents eviction until the last mapping is freed or the process ends.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        if pin:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            with suppress(OSError):  # a read-only cache still serves what it holds
                os.utime(descriptor, ns=(time.time_ns(), status.st_mtime_ns))  # for eviction, even under noatime
        data = map_descriptor(descriptor, status.st_size)
    finally:
        os.close(descriptor)
    identity = _hash_file_identity(path, status)
    if identity not in _verified:
        if not is_intact(data):
            return None
        mark_verified(path, status)
    return data


def mark_verified(path: str, status: os.stat_result) -> None:
    """Record that this state of the file is intact, so that `map_file` skips its verification."""
    if len(_verified) >= MAX_VERIFIED_COUNT:
        _verified.clear()
    _verified.add(_hash_file_identity(path, status))


def _hash_file_identity(path: str, status: os.stat_result) -> int:
    return hash((path, status.st_ino, status.st_mtime_ns, status.st_size))
