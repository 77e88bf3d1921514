"""A cached value from the store, with a time to live."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Generic, TypeVar

from mldpfs.errors import AccessDenied, StoreUnavailable
from mldpfs.runtime.pools import submit_task

T = TypeVar("T")

_REFRESH_WAIT_SECONDS = 1.0


class TtlValue(Generic[T]):
    """Reloads its value once that is `ttl_seconds` old. Returns the stale value while the store is slow or down."""

    def __init__(self, value: T, load: Callable[[], T], ttl_seconds: float) -> None:
        self._value = value
        self._load = load
        self._ttl_seconds = ttl_seconds
        self._lock = threading.Lock()
        self._refresh_time = time.monotonic()
        self._refresh: Future[None] | None = None

    def get(self) -> T:
        """Return the value. If it has expired, refresh it in the background and wait briefly for the result."""
        with self._lock:
            has_expired = time.monotonic() - self._refresh_time > self._ttl_seconds
            if has_expired and (self._refresh is None or self._refresh.done()):
                self._refresh_time = time.monotonic()
                self._refresh = submit_task("blocks", self._try_reload)
            refresh = self._refresh
            timeout_seconds = max(self._refresh_time + _REFRESH_WAIT_SECONDS - time.monotonic(), 0)
        if refresh is not None and wait([refresh], timeout_seconds).done:
            refresh.result()  # raises the refresh's error, if any
        return self._value

    def reload(self) -> T:
        """Load and return the current value, regardless of the time to live."""
        self._value = self._load()
        return self._value

    def _try_reload(self) -> None:
        with suppress(StoreUnavailable, AccessDenied):
            self.reload()
