"""A thread-safe in-process cache with a size limit."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from mldpfs.runtime.single_flight import SingleFlight

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    """Caches values up to a total of `max_size`, in the unit of `get_size` (by default, a number of values).

    Eviction is first in, first out, and never removes the newest value. `peek` takes no lock. No value may be None.
    """

    def __init__(self, max_size: int, get_size: Callable[[V], int] = lambda _: 1) -> None:
        self.max_size = max_size
        self.total_size = 0
        self._get_size = get_size
        self._values: OrderedDict[K, V] = OrderedDict()
        self._loads: SingleFlight[K, V] = SingleFlight()
        self._lock = threading.Lock()
        self.peek = self._values.get

    def get_or_load(self, key: K, load: Callable[[K], V]) -> V:
        """Return the cached value, or cache and return `load(key)`. Concurrent callers share one load."""
        if (value := self.peek(key)) is not None:
            return value

        def load_and_store() -> V:
            if (value := self.peek(key)) is None:
                value = load(key)
                self.put(key, value)
            return value

        return self._loads.run(key, load_and_store)

    def put(self, key: K, value: V) -> None:
        """Cache `value` unless `key` is already cached, and evict the oldest values if the limit is exceeded."""
        evicted = []  # freed outside the lock: unmapping is slow
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self.total_size += self._get_size(value)
            while self.total_size > self.max_size and len(self._values) > 1:
                evicted.append(self._values.popitem(last=False)[1])
                self.total_size -= self._get_size(evicted[-1])

    def pop(self, key: K) -> None:
        """Evict `key` if it is cached."""
        with self._lock:
            if (value := self._values.pop(key, None)) is not None:
                self.total_size -= self._get_size(value)

    def clear(self) -> None:
        """Evict every value."""
        with self._lock:
            self._values.clear()
            self.total_size = 0
