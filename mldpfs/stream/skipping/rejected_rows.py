"""Omitting the rows that a decoder or transform rejects.

A skipped row shortens its batch and moves no other row, so the order and the state do not depend on it. A batch is a
function of its own rows alone, unless all are rejected; its replacement is then a function of the epoch's plan.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mldpfs.arrow.hashing import Indices
from mldpfs.errors import BadData, InvalidArgument, RejectedRows
from mldpfs.stream.epoch import Epoch, RawBatch
from mldpfs.stream.loading.prefetcher import iter_in_background
from mldpfs.stream.skipping.row_log import BatchSkips, SkippedRow, SkippedRowLog

BoundTransform = Callable[[Any, RawBatch], Any]

_PREFETCH_BATCHES = 2
_MAX_REPLACEMENT_BATCHES = 64  # searched for a row that can replace an empty batch
_MAX_REPLACEMENT_DISTANCE = 1 << 20  # in batches


@dataclass(frozen=True)
class SkippingPipeline:
    """Reads and transforms the batches of `epoch` without the rows that raise `RejectedRows`."""

    epoch: Epoch
    read: Callable[[Epoch, range], Iterator[RawBatch]]
    decoders: Sequence[BoundTransform]  # pure, so they run in advance on a thread
    transform: BoundTransform
    is_packed: bool

    def iter_batches(self, micro_batches: range, log: SkippedRowLog, max_error_rate: float) -> Iterator[Any]:
        """Yield this rank's batch of each of `micro_batches`, after adding the rows that it omits to `log`."""
        decoded: Any = (self._decode(raw) for raw in self.read(self.epoch, micro_batches))
        if self.decoders:
            decoded = iter_in_background(decoded, _PREFETCH_BATCHES)
        for index, (raw, skipped_rows) in zip(micro_batches, decoded, strict=True):
            batch, positions = self._transform(self.epoch, index, raw, skipped_rows)
            is_empty = not len(positions)
            skips = BatchSkips(micro_batch=index, rows=skipped_rows, is_repeated=is_empty) if skipped_rows else None
            log.add_batch(self.epoch, index, skips, max_error_rate)
            yield self._find_replacement(index, skipped_rows[0]) if is_empty else batch

    def _decode(self, raw: RawBatch) -> tuple[RawBatch, list[SkippedRow]]:
        """Return `raw` decoded, without the rows that a decoder rejects, and the records of those rows."""
        skipped_rows: list[SkippedRow] = []
        remaining_decoders = list(self.decoders)
        while remaining_decoders and len(_get_chunk_indices(raw)):
            try:
                raw = raw._replace(columns=remaining_decoders[0](raw.columns, raw))
                del remaining_decoders[0]
            except RejectedRows as rejection:
                if rejection.batch is not None:
                    raw = raw._replace(columns=rejection.batch)
                    del remaining_decoders[0]
                raw = _take_rows(raw, self._record_rejection(rejection, raw, skipped_rows))
        return raw, skipped_rows

    def _transform(
        self, epoch: Epoch, index: int, raw: RawBatch, skipped_rows: list[SkippedRow]
    ) -> tuple[Any, Indices]:
        """Return the transformed batch of the decoded `raw` and the positions in it. Append to `skipped_rows`."""
        while len(positions := raw.chunk.positions[raw.chunk_slice]):
            try:
                return self.transform(raw.columns, raw), positions
            except RejectedRows as rejection:
                accepted_positions = positions[self._record_rejection(rejection, raw, skipped_rows)]
            if not len(accepted_positions):
                return None, accepted_positions
            # The transforms may have modified the batch in place before they raised, so it is read again.
            raw = self._read_decoded(epoch, index, accepted_positions)
        return None, positions

    def _read_decoded(self, epoch: Epoch, index: int, positions: Indices | None = None) -> RawBatch:
        """Read and decode one batch of `epoch`, or only its rows at `positions`."""
        (raw,) = self.read(replace(epoch, source_counts=None), range(index, index + 1))
        if positions is not None:
            raw = _take_rows(raw, np.flatnonzero(np.isin(raw.chunk.positions[raw.chunk_slice], positions)))
        return self._decode(raw)[0]

    def _find_replacement(self, index: int, rejected_row: SkippedRow) -> Any:
        """Return a batch of one accepted row. Search this rank's earlier batches first, as their blocks are cached."""
        schedule = self.epoch.schedule
        batch_count = min(schedule.micro_batch_count, index + _MAX_REPLACEMENT_DISTANCE)
        total_count = batch_count * schedule.world_size
        max_distance = min(max(total_count - 1, 1), _MAX_REPLACEMENT_DISTANCE)
        for distance in np.unique(np.geomspace(1, max_distance, _MAX_REPLACEMENT_BATCHES).round()).tolist():
            rank, other_index = divmod(
                (self.epoch.rank * batch_count + index - int(distance)) % total_count, batch_count
            )
            epoch = replace(self.epoch, rank=rank)
            batch, positions = self._transform(epoch, other_index, self._read_decoded(epoch, other_index), [])
            if len(positions) > 1:
                raw = self._read_decoded(epoch, other_index, positions[:1])
                batch, positions = self._transform(epoch, other_index, raw, [])
            if len(positions):
                return batch
        raise BadData(
            f"every row of batch {index} was rejected, and so was every row of the batches searched for a replacement: "
            f"fix the rows or the transform. The first cause was: {rejected_row.message}"
        )

    def _record_rejection(self, rejection: RejectedRows, raw: RawBatch, skipped_rows: list[SkippedRow]) -> Indices:
        """Append the rejected rows of `raw` to `skipped_rows`, and return the indices of its other rows."""
        chunk_indices = _get_chunk_indices(raw)
        messages = {int(index): str(message) for index, message in sorted(rejection.messages.items())}
        if not messages or min(messages) < 0 or max(messages) >= len(chunk_indices):
            raise InvalidArgument(
                f"RejectedRows must name at least one index from 0 to {len(chunk_indices) - 1}, the rows of this "
                f"batch, got {list(messages)}"
            ) from rejection
        versions = self.epoch.inputs.versions
        row_indices = None if self.is_packed else raw.get_row_indices()
        for index, message in messages.items():
            chunk_index = chunk_indices[index]
            row = SkippedRow(
                ref=None if row_indices is None else str(versions[raw.chunk.source_indices[chunk_index]].ref),
                row_index=None if row_indices is None else int(row_indices[index]),
                epoch=self.epoch.number,
                position=int(raw.chunk.positions[chunk_index]),
                message=message,
            )
            skipped_rows.append(row)
        return np.delete(np.arange(len(chunk_indices)), list(messages))


def _get_chunk_indices(raw: RawBatch) -> Indices:
    """Return the index in its chunk of each row of `raw`."""
    rows = raw.chunk_slice
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def _take_rows(raw: RawBatch, indices: Indices) -> RawBatch:
    """Return the rows of `raw` at `indices`."""
    chunk_indices: Any = _get_chunk_indices(raw)[indices]  # it indexes the chunk's arrays as a slice does
    return raw._replace(columns=_take_values(raw.columns, indices), chunk_slice=chunk_indices)


def _take_values(values: Any, indices: Indices) -> Any:
    """Return the rows at `indices` of an array, a tensor, a list, or a dict of those."""
    if isinstance(values, Mapping):
        return {name: _take_values(child, indices) for name, child in values.items()}
    return [values[index] for index in indices.tolist()] if isinstance(values, list) else values[indices]
