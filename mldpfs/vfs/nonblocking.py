"""Threads that must not block on I/O, such as those that receive FUSE requests.

On such a thread, a tree operation that needs the disk or the store raises `WouldBlock`. The caller repeats the
operation on a thread that may block.
"""

import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

from mldpfs.runtime.bounded_cache import BoundedCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_thread_state = threading.local()


class WouldBlock(Exception):
    """The operation needs I/O, and the current thread must not block."""


def forbid_blocking() -> None:
    """Make `require_blocking_allowed` raise on the current thread from now on."""
    _thread_state.is_blocking_forbidden = True


def require_blocking_allowed() -> None:
    """Raise `WouldBlock` if the current thread has called `forbid_blocking`."""
    if getattr(_thread_state, "is_blocking_forbidden", False):
        raise WouldBlock


class GuardedCache(BoundedCache[K, V]):
    """A bounded cache in which a miss raises `WouldBlock` on a thread that must not block."""

    def get_or_load(self, key: K, load: Callable[[K], V]) -> V:
        if (value := self.peek(key)) is not None:
            return value
        require_blocking_allowed()
        return super().get_or_load(key, load)
