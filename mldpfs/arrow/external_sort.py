"""External merge sort, for more rows than fit in memory."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import from_indices, to_numpy
from mldpfs.arrow.slices import copy_nested_slices
from mldpfs.arrow.types import get_decoded_type

RUN_BYTES = 128 << 20
_BATCHES_PER_RUN = 128  # a merge holds one batch of each run in memory
_SEQUENCE_COLUMN = "\0arrival"


class ExternalSorter:
    """A stable ascending sort by the columns `by`, with nulls last. Runs of `run_bytes` spill to temporary files."""

    def __init__(self, by: Sequence[str], run_bytes: int = RUN_BYTES) -> None:
        self._by = list(by)
        self._run_bytes = run_bytes
        self._buffered_tables: list[pa.Table] = []
        self._buffered_bytes = self._row_count = 0
        self._run_files: list[IO[bytes]] = []

    def add(self, rows: pa.Table) -> None:
        """Buffer `rows`, and spill a sorted run if the buffer is full."""
        self._buffered_tables.append(
            rows.append_column(_SEQUENCE_COLUMN, from_indices(np.arange(self._row_count, self._row_count + len(rows))))
        )
        self._buffered_bytes += self._buffered_tables[-1].nbytes
        self._row_count += len(rows)
        if self._buffered_bytes >= self._run_bytes:
            self._spill()

    def iter_sorted(self) -> Iterator[pa.Table]:
        """Yield all rows in sorted order. Call it once, after the last `add`."""
        if self._run_files:
            self._spill()
            for rows in merge_sorted_runs(
                [_read_run_file(file) for file in self._run_files], [*self._by, _SEQUENCE_COLUMN]
            ):
                yield rows.drop_columns(_SEQUENCE_COLUMN)
        elif self._buffered_tables:
            yield self._sort_buffered().drop_columns(_SEQUENCE_COLUMN)

    def _sort_buffered(self) -> pa.Table:
        """Empty the buffer, and return its rows sorted."""
        rows, self._buffered_tables, self._buffered_bytes = (
            pa.concat_tables(self._buffered_tables).combine_chunks(),
            [],
            0,
        )
        return copy_nested_slices(rows).take(compute_sort_indices(rows, self._by))

    def _spill(self) -> None:
        if self._buffered_tables:
            rows, file = self._sort_buffered(), tempfile.TemporaryFile()  # noqa: SIM115
            with pa.ipc.new_stream(file, rows.schema) as writer:
                writer.write_table(rows, max_chunksize=len(rows) // _BATCHES_PER_RUN + 1)
            self._run_files.append(file)


def compute_sort_indices(rows: pa.Table, by: Sequence[str]) -> pa.Array:
    """Return the indices that sort `rows` stably by the columns `by`, comparing dictionaries by value."""
    keys = pa.table(
        [rows[column].cast(get_decoded_type(rows[column].type)) for column in by], list(map(str, range(len(by))))
    )
    return pc.sort_indices(keys.combine_chunks(), [(column, "ascending") for column in keys.column_names])


def merge_sorted_runs(runs: Sequence[Iterable[pa.Table]], by: Sequence[str]) -> Iterator[pa.Table]:
    """Merge runs that are each a sorted sequence of tables into one such sequence."""
    sources = [(batch for batch in run if len(batch)) for run in runs]
    pending: dict[int, pa.Table] = {}
    while True:
        for run_index, source in enumerate(sources):
            if run_index not in pending and (batch := next(source, None)) is not None:
                pending[run_index] = batch
        if len(pending) <= 1:
            if not pending:
                return
            yield pending.popitem()[1]
            continue
        # Every row up to the smallest of the batches' last rows has been read.
        last_rows = pa.concat_tables(batch.slice(len(batch) - 1) for batch in pending.values())
        bound = last_rows.take(compute_sort_indices(last_rows, by)[:1])
        ready = []
        for run_index, batch in list(pending.items()):
            count = _count_up_to(batch, bound, by)
            ready.append(batch.slice(0, count))
            pending[run_index] = batch.slice(count)
            if count == len(batch):
                del pending[run_index]
        rows = pa.concat_tables(ready).combine_chunks()
        yield copy_nested_slices(rows).take(compute_sort_indices(rows, by))
        # Extending short batches keeps the next round from ending after a few rows.
        max_length = max(map(len, pending.values()), default=0)
        for run_index, batch in pending.items():
            if 2 * len(batch) < max_length and (next_batch := next(sources[run_index], None)) is not None:
                pending[run_index] = pa.concat_tables([batch, next_batch])


def _count_up_to(batch: pa.Table, bound: pa.Table, by: Sequence[str]) -> int:
    """Return the number of rows in the sorted `batch` that are not greater than the one row of `bound`."""
    order = to_numpy(compute_sort_indices(pa.concat_tables([batch.select(by), bound.select(by)]), by))
    return int(order.argmax())  # where the stable sort put the bound


def _read_run_file(file: IO[bytes]) -> Iterator[pa.Table]:
    """Yield the batches of a spilled run, and close its file."""
    with file:
        file.seek(0)
        for batch in pa.ipc.open_stream(file):
            yield pa.Table.from_batches([batch])
