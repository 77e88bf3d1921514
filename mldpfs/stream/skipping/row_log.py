"""The record of the rows that a stream has skipped, and the limit on their number."""

import logging
from typing import Any

import msgspec
from msgspec import Struct

from mldpfs.errors import BadData
from mldpfs.stream.epoch import Epoch

log = logging.getLogger("mldpfs")

# The error rate is measured over at least this many rows, so that one early bad row does not exceed the limit.
_MIN_SAMPLE_ROW_COUNT = 10_000


class SkippedRow(Struct, kw_only=True):
    """A row that a decoder or transform rejected. A packed sequence has no `ref` and no `row_index`."""

    ref: str | None
    row_index: int | None
    epoch: int
    position: int
    message: str


class BatchSkips(Struct, kw_only=True):
    """The rows that were omitted from one batch."""

    micro_batch: int
    rows: list[SkippedRow]
    is_repeated: bool  # the batch would have been empty, and holds a row of another batch


class SkippedRowLog:
    """Counts the skips of one process, and keeps the first record of each distinct row."""

    def __init__(self) -> None:
        self.skipped_count = self.repeated_count = 0
        self.last_batch: BatchSkips | None = None  # None if the last batch was complete
        self._read_row_count = 0.0
        self._rows: dict[tuple[Any, ...], SkippedRow] = {}

    def get_counts(self) -> dict[str, int]:
        """Return the entries of `stats()` that count skips."""
        return {"skipped_rows": self.skipped_count, "repeated_rows": self.repeated_count}

    def get_records(self) -> list[dict[str, Any]]:
        """Return each distinct skipped row as a dict."""
        return [msgspec.structs.asdict(row) for row in self._rows.values()]

    def add_skips(self, skips: BatchSkips, warn: bool = True) -> None:
        """Record the rows of `skips`. With `warn`, also log those that are new."""
        self.skipped_count += len(skips.rows)
        self.repeated_count += skips.is_repeated
        for row in skips.rows:
            key = (row.epoch, row.position) if row.ref is None else (row.ref, row.row_index)
            if self._rows.setdefault(key, row) is row and warn:
                log.warning("Skipped %s: %s", _describe_row(row), row.message)

    def add_batch(
        self, epoch: Epoch, micro_batch: int, skips: BatchSkips | None, max_error_rate: float, warn: bool = True
    ) -> None:
        """Count a batch that is about to be yielded. Raise BadData if the skipped rows exceed `max_error_rate`."""
        schedule = epoch.schedule
        row_count = schedule.get_start_position(micro_batch + 1) - schedule.get_start_position(micro_batch)
        self._read_row_count += row_count / schedule.world_size
        self.last_batch = skips
        if skips is None:
            return
        self.add_skips(skips, warn)
        sample_size = max(round(self._read_row_count), _MIN_SAMPLE_ROW_COUNT)
        if skips.rows[0].ref is not None:  # a row counts once, however many epochs read it
            sample_size = min(sample_size, sum(len(source.view) for source in epoch.inputs.sources))
        if len(self._rows) / sample_size > max_error_rate:
            row = skips.rows[-1]
            raise BadData(
                f"{len(self._rows):,} of {sample_size:,} rows were rejected, which exceeds max_error_rate="
                f"{max_error_rate:g}: fix the rows or the transform, or raise max_error_rate. "
                f"The last was {_describe_row(row)}: {row.message}"
            )


def _describe_row(row: SkippedRow) -> str:
    if row.ref is None:
        return f"the sequence at position {row.position} of epoch {row.epoch}"
    return f"row {row.row_index} of {row.ref}"
