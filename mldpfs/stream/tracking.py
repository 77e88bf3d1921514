"""Advancing a stream's cursor and counters as its batches reach the training loop."""

import sys
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Literal

from mldpfs.stream.agreement import EpochAgreement
from mldpfs.stream.cursor import Cursor, UnfinishedEpoch
from mldpfs.stream.engine import StreamEngine
from mldpfs.stream.epoch import Epoch

_ACCESS_CHECK_INTERVAL_SECONDS = 0.1

# What the ranks must confirm about an unfinished epoch before the next iteration.
StopCheck = Literal["batch", "epoch", "none"]


def track_position(
    engine: StreamEngine, epoch: Epoch, batches: Iterator[Any], stop_check: StopCheck = "batch"
) -> Iterator[Any]:
    """Yield `batches`, which are all that remain of `epoch`, and advance the engine's cursor with each."""
    engine.cursor.current = epoch.get_position_after(0)
    tracked = _advance_cursor(engine, epoch, batches, engine.cursor.seek_count, stop_check)
    if epoch.schedule.world_size == 1:
        return tracked
    return _report_early_stop(tracked, engine.cursor, engine.make_epoch_agreement())


def _report_early_stop(batches: Iterator[Any], cursor: Cursor, agreement: EpochAgreement) -> Iterator[Any]:
    """Yield `batches`. If they are abandoned, tell the other ranks at once: they may start the next epoch first."""
    is_finalizing = sys.is_finalizing  # the module's globals may be cleared by then
    try:
        yield from batches
    finally:
        if cursor.unfinished and not is_finalizing():
            agreement.report_stop(cursor.unfinished)


def _advance_cursor(
    engine: StreamEngine, epoch: Epoch, batches: Iterator[Any], seek_count: int, stop_check: StopCheck
) -> Iterator[Any]:
    """Yield `batches`, updating the cursor and the counters before each, and rechecking access periodically."""
    cursor, counters, schedule = engine.cursor, engine.counters, epoch.schedule
    position, rank, world_size = epoch.get_position_after(0).position, epoch.rank, schedule.world_size
    batch_count, tracks_stop = len(epoch.micro_batches), world_size > 1 and stop_check != "none"
    # An iteration that only peeks at the first batch does not count as an epoch. On several ranks that holds even if
    # the batch is the epoch's only one, or one rank's peek would put it an epoch ahead of the others.
    min_counted_batches = 2 if tracks_stop and schedule.micro_batch_count == 1 else min(2, batch_count)
    request_time, next_check_time = perf_counter(), 0.0
    for yielded_count, batch in enumerate(batches, 1):
        if request_time > next_check_time:
            epoch.inputs.check_access()
            next_check_time = request_time + _ACCESS_CHECK_INTERVAL_SECONDS
        cursor.current = epoch.get_position_after(yielded_count)
        row_count, position = cursor.current.position - position, cursor.current.position
        if cursor.is_endless and yielded_count >= min_counted_batches:
            cursor.record_endless_progress(cursor.current, seek_count)
        elif tracks_stop and min_counted_batches <= yielded_count < batch_count:
            unfinished = UnfinishedEpoch(epoch.number, yielded_count if stop_check == "batch" else None)
            cursor.record_iteration(epoch.number, seek_count, unfinished)
        elif min_counted_batches <= yielded_count and yielded_count in (min_counted_batches, batch_count):
            cursor.record_iteration(epoch.number, seek_count)
        counters["batches"] += 1
        counters["rows"] += row_count * (rank + 1) // world_size - row_count * rank // world_size
        counters["waited_ns"] += int(1e9 * (perf_counter() - request_time))
        yield batch
        request_time = perf_counter()
    cursor.record_iteration(epoch.number, seek_count)
