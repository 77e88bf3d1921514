"""Shared thread pools that survive a fork and do not delay the process's exit.

Each process starts its pools on first use. To avoid deadlock, a task may wait only for tasks of a pool that is listed
after its own in `POOL_SIZES`.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any, TypeVar

from mldpfs.runtime.executor import DaemonExecutor
from mldpfs.runtime.executor import exiting as exiting
from mldpfs.runtime.fork import ProcessLocal

T = TypeVar("T")
R = TypeVar("R")

# One S3 connection transfers about 90 MB/s or 30 small responses per second, so throughput needs many connections.
POOL_SIZES = {"sources": 64, "chunks": 4, "blocks": 32, "objects": 32, "requests": 64, "parts": 32}


_pools = ProcessLocal(lambda: {name: DaemonExecutor(size, f"mldpfs-{name}") for name, size in POOL_SIZES.items()})


def submit_task(pool: str, function: Callable[..., R], *arguments: Any) -> Future[R]:
    """Run `function(*arguments)` in `pool`, with a copy of the caller's context variables."""
    return _pools.get()[pool].submit(contextvars.copy_context().run, function, *arguments)


def map_all(pool: str, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function` of each item, in order, computed in `pool`. A single item runs on the caller's thread."""
    items = list(items)
    return [function(items[0])] if len(items) == 1 else list(map_with_prefetch(pool, function, items, POOL_SIZES[pool]))


def map_with_prefetch(pool: str, function: Callable[[T], R], items: Iterable[T], max_pending: int = 16) -> Iterator[R]:
    """Yield `function` of each item, in order, with at most `max_pending` results queued, running or unconsumed."""
    futures = (submit_task(pool, function, item) for item in items)
    pending: deque[Future[R]] = deque()
    try:
        while True:
            pending.extend(islice(futures, max_pending - len(pending)))
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
