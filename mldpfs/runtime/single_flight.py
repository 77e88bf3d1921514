"""Deduplication of concurrent loads of the same key."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class SingleFlight(Generic[K, V]):
    """Runs at most one load per key at a time. It stores no results, and must not be shared across a fork."""

    def __init__(self) -> None:
        self._pending: dict[K, Future[V] | None] = {}  # a load has a future only once another thread waits for it
        self._lock = threading.Lock()

    def __contains__(self, key: K) -> bool:
        return key in self._pending

    def run(self, key: K, load: Callable[[], V]) -> V:
        """Return `load()`, or wait for the load of `key` that is in progress and share its result or exception.

        To cache results, look up and store them inside `load`, so that no thread misses both the cache and the load.
        """
        with self._lock:
            future = self._pending[key] = (self._pending[key] or Future()) if key in self._pending else None
        if future:
            return future.result()
        try:
            value = load()
        except BaseException as error:
            if future := self._finish_load(key):
                future.set_exception(error)
            raise
        if future := self._finish_load(key):
            future.set_result(value)
        return value

    def _finish_load(self, key: K) -> Future[V] | None:
        with self._lock:
            return self._pending.pop(key)
