"""The side of a `StreamingDataset` that runs in a DataLoader worker, and its messages to and from its parent."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct, field
from torch.utils.data import get_worker_info

from mldpfs.errors import InvalidArgument
from mldpfs.stream.checkpoint import State, StreamState, parse_state, serialize_state, to_json_values
from mldpfs.stream.config.options import Transform
from mldpfs.stream.cursor import StreamPosition
from mldpfs.stream.distributed import RankInfo
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.skipping.row_log import SkippedRowLog

from ..call_stack import find_callers
from .mailbox import Mailbox
from .skip_journal import SkipJournal

_REPORT_INTERVAL_BATCHES = 16


class IterationStart(Struct, kw_only=True):
    """What the training process tells its workers before each iteration: a `state` to start from, or an `error`."""

    iteration: int
    rank_info: RankInfo | None = None  # None if the error precludes any iteration
    state: StreamState | None = None
    error: str = ""


class WorkerReport(Struct, kw_only=True):
    """What a worker tells the training process about its current iteration."""

    iteration: int
    epoch: int
    produced_count: int  # batches of this worker
    epoch_batch_count: int  # batches of all workers in this iteration
    counters: dict[str, int]  # since the worker started
    restored_state: StreamState | None  # if StatefulDataLoader loaded one in the worker, unseen by its parent


class SharedWorkerState:
    """The mailboxes between the training process and one group of workers."""

    def __init__(self, worker_count: int, skips_rows: bool) -> None:
        self.start = Mailbox(IterationStart)
        self.journals = [SkipJournal() for _ in range(worker_count if skips_rows else 0)]
        self.reports = [Mailbox(WorkerReport) for _ in range(worker_count)]


class _WorkerProgress(Struct, kw_only=True):
    """What a worker's state adds to a stream's. The `name` of each field is stored in users' checkpoints."""

    produced_count: int = field(name="taken")
    layout: str = field(name="turn")


class StreamWorker:
    """Yields every n-th batch of the iterations that the training process announces."""

    def __init__(self, engine: StreamEngine, shared_state: SharedWorkerState) -> None:
        self._engine = engine
        self._shared_state = shared_state
        self._inherited_counters = engine.sum_counters()
        self._iteration = 0
        self._get_last_fetcher: Callable[[], Any] = lambda: None
        self._produced_count = 0
        self._is_restored = False
        engine.skipped_rows = SkippedRowLog()  # without the rows that the training process has counted

    def iter_batches(self, worker_index: int, worker_count: int, convert: Transform) -> Iterator[Any]:
        """Start the announced iteration, or the restored one, and return this worker's batches of it."""
        engine, start = self._engine, self._read_start()
        # A restored worker has a position of its own, so an error about its parent's position does not apply.
        if start.rank_info is None or (start.state is None and not self._is_restored):
            return _raise_on_first_batch(InvalidArgument(start.error))
        engine.set_rank(start.rank_info)
        is_repeated = self._detect_repeated_read(start.iteration)
        restored_state = engine.save_state(engine.cursor.current) if self._is_restored else None
        if start.state and not self._is_restored:
            self._produced_count = 0
            if is_repeated:
                engine.cursor.seek(StreamPosition(engine.cursor.next_start.epoch + 1))
            else:
                engine.apply_state(start.state)
                engine.cursor.seek(start.state.stream_position, epoch_was_set=True)
        self._is_restored = False
        epoch = engine.plan_next_epoch()

        def write_report() -> None:
            report = WorkerReport(
                iteration=start.iteration,
                epoch=epoch.number,
                produced_count=self._produced_count,
                epoch_batch_count=len(epoch.micro_batches),
                counters={
                    name: int(count) for name, count in (engine.sum_counters() - self._inherited_counters).items()
                },
                restored_state=restored_state,
            )
            self._shared_state.reports[worker_index].write(report)

        def generate_batches() -> Iterator[Any]:
            micro_batches = epoch.micro_batches[worker_index::worker_count][self._produced_count :]
            for count, batch in enumerate(engine.iter_batches(epoch, micro_batches, convert, allow_views=False), 1):
                self._produced_count += 1
                if skips := engine.skipped_rows.last_batch:
                    self._shared_state.journals[worker_index].append(start.iteration, skips)
                if count % _REPORT_INTERVAL_BATCHES == 1 or count == len(micro_batches):
                    epoch.inputs.check_access()
                    write_report()
                yield batch

        write_report()
        return generate_batches()

    def save_state(self) -> State:
        """Return this worker's state, for torchdata's StatefulDataLoader."""
        progress = _WorkerProgress(produced_count=self._produced_count, layout=self._describe_layout())
        return {**serialize_state(self._engine.save_state(self._engine.cursor.current)), **to_json_values(progress)}

    def load_state(self, state: State) -> None:
        """Make the next iteration continue from `state`, a result of `save_state`."""
        start = self._read_start()
        if start.rank_info is None:
            raise InvalidArgument(start.error)
        self._engine.set_rank(start.rank_info)
        stream_state = parse_state(state)
        try:
            progress = msgspec.convert(to_json_values(state), _WorkerProgress)
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"state is not that of a StatefulDataLoader's worker: {error}") from error
        if progress.layout != self._describe_layout():
            raise InvalidArgument(
                f"the state was saved with {progress.layout}, not {self._describe_layout()}. StatefulDataLoader needs "
                "the same workers, ranks and batch size; mldpfs.loaders.torch.StreamingDataLoader resumes with any"
            )
        self._engine.load_state(stream_state)
        self._engine.cursor.set_epoch(stream_state.epoch)
        self._produced_count, self._is_restored = progress.produced_count, True

    def _read_start(self) -> IterationStart:
        error = "the training process could not write to the temporary directory: check TMPDIR and its free space"
        return self._shared_state.start.read() or IterationStart(iteration=0, error=error)

    def _detect_repeated_read(self, iteration: int) -> bool:
        """Return whether a dataset that wraps this one is reading it again within one iteration of the loader."""
        # A worker that starts late sees the next iteration's message twice, but each iteration has its own fetcher.
        fetcher = next(find_callers("_IterableDatasetFetcher"), self)
        is_repeated = iteration == self._iteration and fetcher is self._get_last_fetcher()
        self._iteration, self._get_last_fetcher = iteration, weakref.ref(fetcher)
        return is_repeated

    def _describe_layout(self) -> str:
        """Return the text, stored in states, that identifies how batches are divided among ranks and workers."""
        schedule = self._engine.make_schedule()
        worker_count = getattr(get_worker_info(), "num_workers", 0)
        return f"{worker_count} workers, {schedule.world_size} x {schedule.batch_size} of {schedule.global_batch_size}"


def _raise_on_first_batch(error: Exception) -> Iterator[Any]:
    """Defer `error`. A persistent worker dies of an error in `__iter__`, but forwards one in `__next__`."""
    yield from ()
    raise error
