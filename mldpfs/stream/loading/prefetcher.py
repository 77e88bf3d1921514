"""Prefetching blocks, and releasing them after use."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from mldpfs.arrow.arrays import compute_offsets
from mldpfs.arrow.hashing import Indices
from mldpfs.errors import InvalidArgument
from mldpfs.runtime.executor import DaemonExecutor
from mldpfs.runtime.pools import submit_task
from mldpfs.store.base import split_large_reads
from mldpfs.stream.order.shuffle import EpochOrder

T = TypeVar("T")

DEFAULT_PREFETCH_BYTES = 2 << 30
MAX_HELD_BLOCKS = 8192  # each has a few mappings, and Linux gives a process 65,530
_MIN_PREFETCH_BLOCKS = 32  # blocks, over all lanes: enough connections to fill a fast link
_END: Any = object()


class PrefetchBudget(NamedTuple):
    """The limits on what one prefetcher holds besides the blocks that are being gathered."""

    size_bytes: int = DEFAULT_PREFETCH_BYTES  # of the blocks after the current windows
    block_count: int = MAX_HELD_BLOCKS  # of all blocks
    min_prefetch_blocks: int = _MIN_PREFETCH_BLOCKS  # prefetched however narrow the windows are, if they fit

    def scale(self, fraction: float) -> "PrefetchBudget":
        """Return `fraction` of this budget, for one source of a mixture."""
        return PrefetchBudget(*(math.ceil(limit * fraction) for limit in self))


class Prefetcher(Generic[T]):
    """Holds each lane's current window, and prefetches the next within a budget. One thread uses it."""

    def __init__(
        self,
        load: Callable[[int], T],
        block_sizes: Indices,
        budget: PrefetchBudget,
        retained: list[dict[int, Future[T]]],
    ) -> None:
        """`block_sizes` has the estimated size in bytes of what `load` returns for each block.

        `retained` passes the last windows of one iteration to the next, which releases those that it does not need.
        """
        self._load = load
        self._block_sizes = block_sizes
        self._budget = budget
        self._retained = retained
        self._futures: dict[int, Future[T]] = {}
        with suppress(IndexError):
            self._futures = retained.pop()
        self._order: EpochOrder | None = None
        self._windows: dict[int, int] = {}

    def get_blocks(self, blocks: list[int], order: EpochOrder, windows: Indices) -> list[T]:
        """Return the loaded `blocks`, which hold positions in `windows`, and prefetch the windows after those."""
        is_first = self._order is None
        if order is not self._order:
            self._order, self._windows = order, {}
        current_windows = self._windows | {
            order.get_lane(window): window for window in find_distinct(windows)[0].tolist()
        }
        if is_first:  # the first batch does not compete with prefetches for bandwidth and cores
            with split_large_reads():
                futures = [self._start_load(block) for block in blocks]
            wait(futures, return_when=FIRST_EXCEPTION)
        else:
            futures = [self._start_load(block, retry=True) for block in blocks]
            if current_windows != self._windows:
                self._windows = current_windows
                self._prefetch_next_windows(order, blocks)
        self._release_excess(blocks)
        return [future.result() for future in futures]

    def close(self, retain: bool = True) -> None:
        """Cancel the pending loads. With `retain`, pass the loaded blocks to the next iteration."""
        loaded = {block for block, future in self._futures.items() if future.done() and not future.exception()}
        self._release(self._futures.keys() - loaded if retain else list(self._futures))
        self._retained[:], self._futures = [self._futures], {}

    def _prefetch_next_windows(self, order: EpochOrder, required_blocks: list[int]) -> None:
        """Start to load each lane's next window, and release the blocks that no lane needs any more."""
        current_blocks, later_by_lane = set(required_blocks), []
        min_lane_blocks = -(-self._budget.min_prefetch_blocks // len(self._windows))
        for window in self._windows.values():
            pieces = order.get_pieces(window)
            current_blocks.update(order.piece_blocks[pieces.start : pieces.stop].tolist())
            if later_pieces := order.get_later_pieces(window):
                later_pieces = later_pieces[: max(len(order.get_pieces(window + 1)), min_lane_blocks)]
                later_by_lane.append(order.piece_blocks[later_pieces.start : later_pieces.stop].tolist())
        later_blocks = [block for block in chain.from_iterable(zip_longest(*later_by_lane)) if block is not None]
        # The last block may overshoot the budget, so that a source with a small fraction of it still prefetches one.
        fitting_count = compute_offsets(self._block_sizes[later_blocks]).searchsorted(self._budget.size_bytes)
        del later_blocks[min(int(fitting_count), max(self._budget.block_count - len(current_blocks), 0)) :]
        self._release(self._futures.keys() - current_blocks.union(later_blocks))
        for block in later_blocks:
            self._start_load(block)

    def _release_excess(self, required_blocks: list[int]) -> None:
        """Release the oldest blocks, except `required_blocks`, while there are more than the budget allows."""
        if (excess_count := len(self._futures) - self._budget.block_count) > 0:
            required = set(required_blocks)
            self._release([block for block in self._futures if block not in required][:excess_count])

    def _start_load(self, block: int, retry: bool = False) -> Future[T]:
        """Return the future of `block`. With `retry`, a failed load starts again: the store may have recovered."""
        future = self._futures.get(block)
        if future is None or (retry and future.done() and future.exception()):
            future = self._futures[block] = submit_task("blocks", self._load, block)
        return future

    def _release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._futures.pop(block).cancel()


def find_distinct(values: Indices) -> tuple[Indices, Callable[[], Indices]]:
    """Return the sorted distinct `values`, and a function that gives each value's index among them.

    This takes linear time if the values lie close together.
    """
    minimum = int(values.min())
    if int(values.max()) - minimum > 8 * len(values):
        unique_values = np.unique(values)
        return unique_values, lambda: unique_values.searchsorted(values)
    shifted = values - minimum
    occurs = np.zeros(int(shifted.max()) + 1, np.bool_)
    occurs[shifted] = True
    return np.flatnonzero(occurs) + minimum, lambda: (np.cumsum(occurs) - 1)[shifted]


def iter_in_background(items: Generator[T, None, None], prefetch_count: int) -> Iterator[T]:
    """Yield `items`, which a thread produces in advance. The thread ends when this is closed or collected."""
    get_pid = os.getpid  # a generator that is closed during interpreter finalization may find its globals cleared
    thread, pid = DaemonExecutor(1, "mldpfs-stream"), get_pid()
    pending = deque(thread.submit(next, items, _END) for _ in range(prefetch_count))
    try:
        while (item := pending.popleft().result()) is not _END:
            pending.append(thread.submit(next, items, _END))
            yield item
            if get_pid() != pid:  # the thread did not survive the fork
                raise InvalidArgument(
                    "a stream's iterator cannot cross a fork: call iter() on the stream again in the child"
                )
    finally:
        if get_pid() == pid:
            thread.shutdown(wait=False, cancel_futures=True)
