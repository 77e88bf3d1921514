"""Synchronizing a dataset in the training process with its copies in DataLoader workers.

Before each iteration the training process sends its workers the stream's state, and they report their progress.
`StreamingDataLoader` calls the coordinator directly. Any other DataLoader tells its dataset nothing, so its workers are
detected when it forks or pickles the dataset, and its later iterations when it iterates its sampler.
"""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from mldpfs.errors import InvalidArgument
from mldpfs.stream.cursor import StreamPosition, UnfinishedEpoch
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.epoch import Epoch
from mldpfs.stream.skipping.row_log import BatchSkips

from ..call_stack import find_callers
from .trainer_compat import reject_second_split
from .worker import IterationStart, SharedWorkerState, StreamWorker, WorkerReport


class WorkerGroup:
    """The workers that one loader started together, as the training process sees them."""

    def __init__(self, worker_count: int, owner: Any, skips_rows: bool) -> None:
        self.shared_state = SharedWorkerState(worker_count, skips_rows)
        self.iteration = 0
        self.seek_count = self.yielded_count = 0  # of the stream, when the iteration was announced
        self.iterator_attributes: dict[str, Any] | None = None  # of a plain DataLoader's iterator; they outlive it
        self.items_per_batch = 1  # the dataset's items in each batch of a plain DataLoader
        self.start_position = StreamPosition()  # of the announced iteration
        self.get_owner: Callable[[], Any] = weakref.ref(owner)

    def send_start(self, engine: StreamEngine) -> None:
        """Announce the next iteration to the workers."""
        self.iteration += 1
        self.seek_count, self.yielded_count = engine.cursor.seek_count, engine.counters["batches"]
        start = IterationStart(iteration=self.iteration)
        try:
            reject_second_split(engine)
            start.rank_info = engine.resolve_rank()
            self.start_position = engine.plan_next_epoch().get_position_after(0)
            start.state = engine.save_state(self.start_position)
        except InvalidArgument as error:  # Python discards an error in a fork hook, so the workers raise it
            start.error = str(error)
        self.shared_state.start.write(start)

    def read_reports(self) -> list[WorkerReport]:
        """Return the last report of each worker that has made one."""
        return [report for mailbox in self.shared_state.reports if (report := mailbox.read())]

    def read_skips(self) -> list[tuple[int, BatchSkips]]:
        """Return the skips that the workers have recorded since the last call, each with its iteration."""
        return [entry for journal in self.shared_state.journals for entry in journal.read_new()]

    def count_skips(self, engine: StreamEngine, epoch: Epoch, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the workers' `batches` of `epoch`, and add the skips of each to the engine's log as it is yielded."""
        pending: dict[tuple[int, int], BatchSkips] = {}
        current_iteration = self.iteration
        for batch, index in zip(batches, epoch.micro_batches):
            pending.update({(iteration, skips.micro_batch): skips for iteration, skips in self.read_skips()})
            batch_skips = pending.pop((current_iteration, index), None)
            engine.skipped_rows.add_batch(epoch, index, batch_skips, engine.options.max_error_rate, warn=False)
            yield batch

    def sum_counters(self) -> Counter[str]:
        """Return the workers' total counters of objects read."""
        return sum((Counter(report.counters) for report in self.read_reports()), Counter())


class WorkerCoordinator:
    """Tracks the worker groups of one dataset. Its copy in a worker holds that worker's shared state."""

    def __init__(self, engine: StreamEngine, shared_state: SharedWorkerState | None = None) -> None:
        self.engine = engine
        self._shared_state = shared_state  # which a worker that starts now inherits
        self._worker: StreamWorker | None = None
        self._groups_by_owner: weakref.WeakKeyDictionary[Any, WorkerGroup] = weakref.WeakKeyDictionary()
        self._active_groups: list[WorkerGroup] = []
        self._starting_group: WorkerGroup | None = None
        self._finished_counters: Counter[str] = Counter()
        self._untracked_marker: tuple[int, int] | None = None
        _live_coordinators.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self.prepare_child_process()
        return WorkerCoordinator, (self.engine, self._shared_state)

    def get_worker(self) -> StreamWorker:
        """Return the worker side of the dataset. Call this only in a worker process."""
        if self._shared_state is None:
            raise InvalidArgument(
                "make a StreamingDataset in the training process, not in a worker, and read it with a DataLoader"
            )
        self._worker = self._worker or StreamWorker(self.engine, self._shared_state)
        return self._worker

    def start_iteration(self, loader: Any, make_iterator: Callable[[], Iterator[Any]]) -> tuple[Epoch, Iterator[Any]]:
        """Announce an iteration of a StreamingDataLoader, and return its epoch and the result of `make_iterator`."""
        self.apply_reports()
        epoch = self.engine.plan_next_epoch()
        group = self._groups_by_owner.get(loader) if loader.persistent_workers else None
        self._starting_group = group = group or self._add_group(loader, loader.num_workers)
        try:
            group.send_start(self.engine)
            batches = make_iterator()
            return epoch, group.count_skips(self.engine, epoch, batches) if group.shared_state.journals else batches
        finally:
            self._starting_group = None

    def prepare_child_process(self) -> None:
        """Choose the shared state that a process started now inherits: none, unless a DataLoader is starting it."""
        group = self._starting_group
        iterator = None if group else next(find_callers("_BaseDataLoaderIter"), None)
        if iterator is not None and isinstance(iterator._dataset, IterableDataset) and not iterator._num_yielded:
            group = self._groups_by_owner.get(iterator) or self._watch_iterator(iterator)
        self._shared_state = group.shared_state if group else None

    def apply_reports(self) -> None:
        """Bring the stream up to date with what the workers of plain DataLoaders have done."""
        for group in self._active_groups:
            if group.iterator_attributes is not None:
                self._apply_group_reports(group, group.iterator_attributes)
                for _, skips in group.read_skips():
                    self.engine.skipped_rows.add_skips(skips, warn=False)
        for group in [group for group in self._active_groups if group.get_owner() is None]:
            self._finished_counters += group.sum_counters()
            self._active_groups.remove(group)

    def is_position_unknown(self) -> bool:
        """Return whether the last iteration ran in a plain DataLoader's workers, with no seek after it."""
        self.apply_reports()
        return self._untracked_marker == (self.engine.cursor.seek_count, self.engine.counters["batches"])

    def sum_counters(self) -> Counter[str]:
        """Return the total counters of all workers, past and present."""
        return sum((group.sum_counters() for group in self._active_groups), self._finished_counters.copy())

    def _apply_group_reports(self, group: WorkerGroup, iterator_attributes: dict[str, Any]) -> None:
        engine = self.engine
        reports = [report for report in group.read_reports() if report.iteration == group.iteration]
        if not reports:
            return
        latest = max(reports, key=lambda report: report.epoch)
        if group.seek_count == engine.cursor.seek_count:
            self._untracked_marker = group.seek_count, group.yielded_count
            if latest.restored_state:
                engine.apply_state(latest.restored_state)
        # A peek at the first batch does not count as an epoch.
        if iterator_attributes["_num_yielded"] >= min(2, engine.plan_epoch(StreamPosition()).micro_batches.stop):
            unfinished = _find_unfinished_epoch(reports, iterator_attributes, latest.epoch)
            engine.cursor.record_iteration(latest.epoch, group.seek_count, unfinished)
            if engine.is_endless:
                start = latest.restored_state.stream_position if latest.restored_state else group.start_position
                item_count = iterator_attributes["_num_yielded"] * group.items_per_batch
                position = engine.plan_epoch(start).get_position_after(item_count)
                engine.cursor.record_endless_progress(position, group.seek_count)

    def _add_group(self, owner: Any, worker_count: int) -> WorkerGroup:
        if previous_group := self._groups_by_owner.get(owner):
            previous_group.get_owner = lambda: None
        group = self._groups_by_owner[owner] = WorkerGroup(worker_count, owner, self.engine.options.on_error == "skip")
        self._active_groups.append(group)
        return group

    def _watch_iterator(self, iterator: Any) -> WorkerGroup:
        """Add a group for a plain DataLoader's `iterator`, and announce its first and later iterations."""
        self.apply_reports()
        group = self._add_group(iterator, iterator._num_workers)
        group.iterator_attributes = vars(iterator)
        group.items_per_batch = getattr(iterator._index_sampler, "batch_size", 1)
        group.send_start(self.engine)
        iterator._index_sampler = _AnnouncingSampler(iterator._index_sampler, self, group)
        return group


class _AnnouncingSampler:
    """Announces an iteration to persistent workers, which start it just after their loader iterates its sampler."""

    def __init__(self, sampler: Collection[Any], coordinator: WorkerCoordinator, group: WorkerGroup) -> None:
        self._sampler = sampler
        self._get_coordinator, self._get_group = weakref.ref(coordinator), weakref.ref(group)

    def __iter__(self) -> Iterator[Any]:
        coordinator, group = self._get_coordinator(), self._get_group()
        # The first iteration was announced before the workers started, in the iterator's constructor.
        if coordinator and group and next(find_callers("_BaseDataLoaderIter", method="__init__"), None) is None:
            coordinator.apply_reports()
            group.send_start(coordinator.engine)
        return iter(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)


def _find_unfinished_epoch(
    reports: list[WorkerReport], iterator_attributes: dict[str, Any], epoch: int
) -> UnfinishedEpoch | None:
    """Return where a plain DataLoader stopped, or None if it finished `epoch`."""
    batch_count = max(report.epoch_batch_count for report in reports)
    yielded_count = iterator_attributes["_num_yielded"]
    # A wrapping dataset or `batch_size` changes how many items the loader yields for the stream's batches.
    is_consumed = yielded_count >= batch_count or iterator_attributes["_rcvd_idx"] >= iterator_attributes["_send_idx"]
    if is_consumed and sum(report.produced_count for report in reports) >= batch_count:
        return None
    return UnfinishedEpoch(epoch, yielded_count)


def _prepare_fork() -> None:
    if get_worker_info() is None:
        for coordinator in list(_live_coordinators):
            coordinator.prepare_child_process()


_live_coordinators: weakref.WeakSet[WorkerCoordinator] = weakref.WeakSet()
os.register_at_fork(before=_prepare_fork)
