"""Runs a function over a view block by block, and commits its results as an annotation.

Blocks are independent of each other and of the commit, so other processes or machines may compute them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import compute_offsets, from_indices, to_numpy
from mldpfs.arrow.hashing import Indices
from mldpfs.arrow.ipc import deserialize_table, serialize_table
from mldpfs.arrow.slices import copy_nested_slices
from mldpfs.arrow.spill import concat_with_spill
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.catalog.annotations import commit_annotation, commit_labels
from mldpfs.catalog.label_matching import Labels
from mldpfs.catalog.members import Member
from mldpfs.errors import BadData, InvalidArgument
from mldpfs.runtime.pools import map_with_prefetch
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.refs import Ref
from mldpfs.store.uploader import BULK_RATIO, Uploader
from mldpfs.table.query.view import View
from mldpfs.versions.commit.publisher import Publisher

ROW_INDEX_COLUMN = "\0row"  # replaces the key column if the dataset has no key


class InputBatch(NamedTuple):
    """The rows for one call of the function, and a table of their keys."""

    rows: pa.Table
    keys: pa.Table


@dataclass(frozen=True)
class BlockMapper:
    """Applies `function` to batches of `view`. It can be pickled if `function` can."""

    view: View
    function: Callable[[pa.Table], pa.Table]
    batch_size: int

    def __post_init__(self) -> None:
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise InvalidArgument(f"batch_size must be a positive integer, got {self.batch_size!r}")

    def compute(self, blocks: Sequence[int]) -> Iterator[pa.Table]:
        """Yield the results for `blocks` with the key column, one table per batch. Only the last batch may be short."""
        return (add_keys(self.function(rows), keys) for rows, keys in self._iter_batches(blocks))

    def read_batches(self, batch_indices: Indices) -> Iterator[tuple[int, InputBatch]]:
        """Yield each of the increasing `batch_indices` with that batch of the view, reading only their blocks."""
        block_starts = compute_offsets(self.view.block_row_counts)
        for consecutive in filter(len, np.split(batch_indices, np.flatnonzero(np.diff(batch_indices) > 1) + 1)):
            start, stop = consecutive[0] * self.batch_size, (consecutive[-1] + 1) * self.batch_size
            blocks = np.flatnonzero(
                (self.view.block_row_counts > 0) & (block_starts[1:] > start) & (block_starts[:-1] < stop)
            )
            batches = self._iter_batches(blocks.tolist(), skipped_row_count=int(start - block_starts[blocks[0]]))
            yield from zip(consecutive.tolist(), batches)

    def _iter_batches(self, blocks: Sequence[int], skipped_row_count: int = 0) -> Iterator[InputBatch]:
        """Yield the rows of `blocks` in batches, without the first `skipped_row_count` rows of the first block."""
        inputs = keys = None
        for rows, block_keys in map_with_prefetch("blocks", self._read_block, blocks, max_pending=4):
            inputs = rows[skipped_row_count:] if inputs is None else pa.concat_tables([inputs, rows])
            keys = block_keys[skipped_row_count:] if keys is None else pa.concat_tables([keys, block_keys])
            while len(inputs) >= self.batch_size:
                yield _create_batch(inputs[: self.batch_size], keys[: self.batch_size])
                inputs, keys = inputs[self.batch_size :], keys[self.batch_size :]
        if inputs is not None and len(inputs):
            yield _create_batch(inputs, keys)

    def _read_block(self, block: int) -> tuple[pa.Table, pa.Table]:
        """Return the input rows of `block`, and their keys (row indices, if the dataset has no key)."""
        row_indices, key = self.view.list_block_row_indices(block), self.view.table.manifest.key
        keys = (
            pa.table({ROW_INDEX_COLUMN: from_indices(row_indices)})
            if key is None
            else self.view.table.take(row_indices, [key])
        )
        return self.view.read_block(block), keys


def _create_batch(rows: pa.Table, keys: pa.Table) -> InputBatch:
    return InputBatch(copy_nested_slices(rows.combine_chunks()), keys)


def add_keys(result: pa.Table, keys: pa.Table) -> pa.Table:
    """Return a function's `result` for one batch with the batch's `keys`, unless it has that column."""
    if len(result) != len(keys):
        raise BadData(
            f"`function` received {len(keys):,} rows and returned {len(result):,}: it must return one per input row"
        )
    key = keys.column_names[0]
    return result if key in result.column_names else result.add_column(0, key, keys[0])


def store_results(uploader: Uploader, results: Iterable[pa.Table]) -> str:
    """Upload results that a worker computed, and return the object ID to pass to `load_results`."""
    return str(uploader.put(serialize_table(pa.concat_tables(results, promote_options="permissive")), BULK_RATIO))


def load_results(objects: ObjectReader, object_ids: Iterable[str]) -> Iterator[pa.Table]:
    """Download the results that `store_results` uploaded."""
    return map_with_prefetch(
        "objects",
        lambda object_id: deserialize_table(objects.download(ObjectId.parse(object_id))),
        object_ids,
        max_pending=8,
    )


def commit_results(
    publisher: Publisher, dataset: Member, schema: pa.Schema, results: Iterable[pa.Table], upsert: bool, **fields: Any
) -> Ref:
    """Publish `results`, which may be in any order, as an annotation of `dataset`."""
    if ROW_INDEX_COLUMN not in schema.names:
        return commit_annotation(publisher, dataset, schema, results, upsert, lists=False, **fields)
    rows = concat_with_spill(schema, results)
    labels = Labels.from_row_indices(rows.drop_columns(ROW_INDEX_COLUMN), to_numpy(rows[ROW_INDEX_COLUMN]))
    return commit_labels(publisher, dataset, labels, upsert, lists=False, **fields)
