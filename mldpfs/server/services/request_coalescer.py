"""Coalescing of identical concurrent requests into one blocking call."""

import asyncio
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from mldpfs.runtime.executor import DaemonExecutor

_THREAD_COUNT = 64
_RESULT_RETENTION_SECONDS = 2.0


class RequestCoalescer:
    """Runs blocking calls in a thread pool, once for all concurrent callers with one key. Use it on the event loop."""

    def __init__(self) -> None:
        self._executor = DaemonExecutor(_THREAD_COUNT, "mldpfs-serve")
        self._futures: dict[Hashable, asyncio.Future[Any]] = {}
        self._timed_out_keys: set[Hashable] = set()

    async def run(self, key: Hashable, function: Callable[[], Any], timeout_seconds: float | None = None) -> Any:
        """Return the result of `function`, or None on timeout. After a timeout, the call keeps running."""
        future = self._futures.get(key)
        if future is None:
            future = self._futures[key] = asyncio.get_running_loop().run_in_executor(self._executor, function)
            future.add_done_callback(partial(self._on_done, key))
        await asyncio.wait([future], timeout=timeout_seconds)
        if future.done():
            return future.result()
        self._timed_out_keys.add(key)
        return None

    def _on_done(self, key: Hashable, future: "asyncio.Future[Any]") -> None:
        # Retain the result for a client that will retry, because the disk cache may have had no space for it.
        if not future.exception() and key in self._timed_out_keys:
            future.get_loop().call_later(_RESULT_RETENTION_SECONDS, self._futures.pop, key)
        else:
            del self._futures[key]
        self._timed_out_keys.discard(key)
