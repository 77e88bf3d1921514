"""flock(2), with an error that names the cause on a filesystem that does not implement it.

NFS emulates flock with byte-range locks: LOCK_EX needs a descriptor that is open for writing, and LOCK_SH needs one
that is open for reading. Open a lock file for both.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mldpfs.errors import MldpfsError

_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class LocksUnsupported(MldpfsError, OSError):
    """The filesystem does not implement flock. Use another directory."""


def lock_file(descriptor: int, operation: int, remedy: str) -> None:
    """Apply the flock `operation` to `descriptor`. `remedy` ends the message of `LocksUnsupported`."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        path = os.path.realpath(f"/proc/self/fd/{descriptor}")
        raise LocksUnsupported(f"the filesystem of {path} does not support flock ({error}): {remedy}") from error


_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.0005, 0.05


def iter_attempts(timeout_seconds: float) -> Iterator[None]:
    """Yield until the timeout, sleeping in between for a tenth of the elapsed time, within the backoff limits."""
    start_time = time.monotonic()
    while (elapsed := time.monotonic() - start_time) < timeout_seconds:
        yield
        time.sleep(min(max(elapsed / 10, _MIN_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS))


def try_lock(descriptor: int) -> bool:
    """Take an exclusive lock without blocking, and return whether that succeeded."""
    try:
        lock_file(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, "the cache needs file locks")
    except BlockingIOError:
        return False
    return True


@contextmanager
def open_lock_file(path: Path, create: bool = True) -> Iterator[int]:
    """Open `path` for locking: for reading and writing, as flock on NFS requires."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDWR, 0o600)
    try:
        yield descriptor
    finally:
        with suppress(OSError):  # a filesystem without flock has no lock to release
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if the process forked meanwhile
        os.close(descriptor)
