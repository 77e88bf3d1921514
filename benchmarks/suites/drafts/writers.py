"""The writer processes. They put Python dicts under existing keys that are scattered across the dataset."""

from __future__ import annotations

import multiprocessing
import time
from typing import Any

import numpy as np

import mldpfs
from benchmarks.suites.platform_ import rows
from mldpfs.drafts.draft import Draft

WRITER_COUNT = 4
_MAX_ROWS_PER_SECOND = 25_000  # per writer; bounds the number of rows generated in advance


def _put_rows(
    draft: Draft, writer_index: int, row_count: int, batch_size: int, seconds: float, barrier: Any, results: Any
) -> None:
    """Put rows for `seconds`, then send the row count, start time and end time to `results`."""
    row_indices = np.arange(writer_index, row_count, WRITER_COUNT)[: int(seconds * _MAX_ROWS_PER_SECOND)]
    template = {"label": 1} if draft.ref.part else rows.generate_rows(0, 1).to_pylist()[0]
    records = [template | {"id": key} for key in rows.compute_ids(row_indices).tolist()]
    barrier.wait()
    start_time, written_count = time.monotonic(), 0
    while time.monotonic() - start_time < seconds and written_count < len(records):
        batch = records[written_count : written_count + batch_size]
        draft.put(batch if batch_size > 1 else batch[0])
        written_count += len(batch)
    results.put((written_count, start_time, time.monotonic()))


def _measure_write_rate(name: str, row_count: int, batch_size: int, seconds: float) -> float:
    """Return the rows per second that all writers together put into the draft `name`."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(WRITER_COUNT), context.Queue()
    with mldpfs.draft(name) as draft:
        # Loads the dataset's key index into the cache, as the first minute of a labelling job would.
        draft.put(
            [{"id": key, "label": 0} for key in rows.compute_ids(np.arange(5000)).tolist()] if draft.ref.part else []
        )
        draft.discard()
        arguments = (row_count, batch_size, seconds, barrier, results)
        writers = [
            context.Process(target=_put_rows, args=(draft, writer_index, *arguments))
            for writer_index in range(WRITER_COUNT)
        ]
        for writer in writers:
            writer.start()
        written_count, start_time, end_time = zip(*(results.get(timeout=120) for _ in writers))
        for writer in writers:
            writer.join()
        rows.check_equal(draft.pending, sum(written_count))
        draft.discard()
    return sum(written_count) / (max(end_time) - min(start_time))


def measure_write_rates(row_count: int, seconds: float) -> dict[str, float]:
    """Return rows per second for dataset rows and for labels, in batches of 1,000 and of 1."""
    names = {"rows": "keyed", "labels": "keyed:drafted"}
    return {
        f"{target_name} {batch_size}": _measure_write_rate(name, row_count, batch_size, seconds)
        for target_name, name in names.items()
        for batch_size in (1000, 1)
    }
